# %% [markdown]
# # Why depth
#
# A hidden layer can learn a feature on which the rest of a problem is easy. Three experiments show what that buys:
# fewer units, answers far from the data, and a new task from few labels.

# %%
import math
from itertools import pairwise

import gpytorch
import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import torch
from sklearn.linear_model import RidgeCV

import ppdeep

pyro.set_rng_seed(0)

# %% [markdown]
# ## Fewer units
#
# The target is a ripple in four dimensions, cos(0.4 |x|²). It is a composition: a sum of squares, then a wave in one
# variable. A deep net can compute one after the other. With one hidden layer, each unit varies along one direction
# only, and the ripple has to be pieced together from many directions.


# %%
def ripple(x, frequency=0.4, phase=0.0):
    return torch.cos(frequency * x.square().sum(-1, keepdim=True) + phase)


def trained(hidden_dims, x, y, steps=8000):
    """A net of ReLU units, fitted by least squares."""
    pyro.clear_param_store()  # or Pyro would take this net for the last one of its name
    network = torch.nn.Sequential()
    for inputs, outputs in pairwise([x.shape[1], *hidden_dims]):
        network.extend([torch.nn.Linear(inputs, outputs), torch.nn.ReLU()])
    network.append(torch.nn.Linear(hidden_dims[-1], y.shape[1]))

    def model(x, y, num_data):
        with pyro.plate("rows", len(x)), pyro.poutine.scale(scale=num_data / len(x)):
            pyro.sample("y", dist.Normal(pyro.module("net", network)(x), 1.0).to_event(1), obs=y)

    def guide(x, y, num_data):
        pass

    options = {"batch_size": 200, "optimizer": ppdeep.infer.adam(0.02), "patience": None, "compile": False}
    ppdeep.fit(model, guide, (x, y), epochs=steps // math.ceil(len(x) / 200), seed=0, **options)
    return network.requires_grad_(False)


def unexplained(predicted, y):
    return float((torch.as_tensor(predicted).reshape(y.shape) - y).square().mean() / y.var())


x, x_test = 6 * torch.rand(2, 20_000, 4) - 3
networks = {dims: trained(dims, x, ripple(x)) for dims in [(48,), (192,), (768,), (16, 16, 16)]}
errors = {dims: unexplained(network(x_test), ripple(x_test)) for dims, network in networks.items()}

line = torch.linspace(-3, 3, 100)
plane = torch.nn.functional.pad(torch.cartesian_prod(line, line), (0, 2), value=1.0)
panels = {"the target, in a plane": ripple(plane)}
for dims, network in networks.items():
    weights = sum(parameter.numel() for parameter in network.parameters())
    title = f"{len(dims)} x {dims[0]} units, {weights} weights\n{errors[dims]:.1%} of the variance left"
    panels[title] = network(plane)

figure, axes = plt.subplots(1, len(panels), figsize=(13, 3.1), layout="constrained")
for axis, (title, values) in zip(axes, panels.items(), strict=True):
    axis.imshow(values.reshape(100, 100), cmap="RdBu", vmin=-1.2, vmax=1.2)
    axis.set_title(title, fontsize=10)
    axis.set_axis_off()
figure.savefig("why_depth_units.png")

# %% [markdown]
# Three layers of 16 units learn the ripple. One layer improves slowly with its width, and with 16 times as many units
# it is still far behind. All had the same rows and steps, so this shows what training finds, which need not be the
# best that a net can represent.
#
# ## The circuit theorem, and how little it covers
#
# A threshold gate outputs 1 if a weighted sum of its input bits reaches a threshold. A circuit of such gates is
# monotone if no weight is negative. Håstad and Goldmann (1991) proved that for each depth k there are functions that
# a monotone circuit of depth k computes with a number of gates linear in the number of inputs, while every monotone
# threshold circuit of depth k - 1 needs exponentially many, in a root of the number of inputs.
#
# The theorem is often cited as the reason for deep learning. It covers little of it:
#
# - It is about bits, hard thresholds and weights of one sign. No net in this tutorial is such a circuit.
# - It is about some functions, built for the proof. It does not say that your data holds one of them.
# - It counts the gates that represent a function. It does not say that training finds them, or from how many rows.
#
# So the experiment above is an example, and no instance of the theorem.
#
# ## Far from the data
#
# A squared-exponential kernel relates only points that are near each other. A feature map φ inside it,
# k(φ(x), φ(x')), changes what is near. We compare no map; a map onto a circle, with the true period; the same map
# with a period that is learned; and a generic net.


# %%
class Circle(torch.nn.Module):
    def __init__(self, period):
        super().__init__()
        self.frequency = torch.nn.Parameter(torch.tensor(2 * math.pi / period))

    def forward(self, x):
        return torch.cat([(self.frequency * x).cos(), (self.frequency * x).sin()], -1)


def wave(t):
    return (2 * math.pi * t / PERIOD).sin().mul(1.5).exp()


def gp(features=None):
    kernel = gpytorch.kernels.RBFKernel()
    if features is not None:
        kernel = ppdeep.nn.FeatureKernel(features, kernel)
    model = ppdeep.DeepGP(1, hidden_dims=(), num_inducing=40, kernel=gpytorch.kernels.ScaleKernel(kernel))
    return model.fit(t, readings, epochs=500, compile=False, seed=0)


PERIOD = 0.8
t = torch.linspace(-1, 1, 150)
t = t / t.std(correction=0)  # a kernel sees standardised inputs, so these keep their units
readings = wave(t) + 0.2 * torch.randn(150)

# The bound has many local optima in the period, so we start from several and keep the best fit to the training rows.
starts = [gp(Circle(period)) for period in (0.5, 0.7, 1.0, 1.4)]
gps = {
    "no map": gp(),
    "a circle, period given": gp(Circle(PERIOD).requires_grad_(False)),
    "a circle, period learned": min(starts, key=lambda model: model.history["loss"][-1]),
    "a generic net": gp(torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Tanh())),
}

wide = torch.linspace(-5, 5, 600)
far = wide.abs() > 3
far_errors = {}
figure, axes = plt.subplots(4, figsize=(9, 7), sharex=True, sharey=True, layout="constrained")
for axis, (name, model) in zip(axes, gps.items(), strict=True):
    prediction = model.predict(wide)
    far_errors[name] = unexplained(prediction.mean[far], wave(wide[far]))
    axis.fill_between(wide, *prediction.quantile([0.05, 0.95]), alpha=0.3, label="90% band")
    axis.plot(wide, prediction.mean, label="mean")
    axis.plot(wide, wave(wide), "k:", linewidth=1, label="truth")
    axis.plot(t, readings, "k.", markersize=3, label="data")
    axis.set(title=f"{name}: {far_errors[name]:.1%} of the variance left beyond ±3", ylim=(-2, 6))
figure.legend(*axis.get_legend_handles_labels(), loc="outside lower center", ncols=4)
figure.savefig("why_depth_far.png")

# %% [markdown]
# Without a map, the GP returns to its prior just beyond the data. On the circle, every far point is near some
# training point, and the wave goes on. The period can be learned, with the same result. The generic net fits the data
# and does no better beyond it than no map: a learned map reaches far only if its form can continue the pattern.
#
# ## Tasks that share a layer
#
# Four ripples of other frequencies and phases train one net, with an output for each. Our first ripple is then a new
# task. We fit only a linear read-out of the net's last hidden layer to it, and compare that with a whole net trained
# on the same few labels.

# %%
others = torch.cat([ripple(x, 0.3), ripple(x, 0.35, 1.0), ripple(x, 0.45, 2.0), ripple(x, 0.5, 0.5)], 1)
shared = trained((32, 32, 16), x, others)[:-1]

sizes, transfer = [30, 100, 300, 1000], {"a read-out of the shared layer": [], "a net of its own": []}
for size in sizes:
    few, labels = x[:size], ripple(x[:size])
    read_out = RidgeCV(np.logspace(-4, 2, 13)).fit(shared(few).double(), labels)
    own = trained((32, 32, 16), few, labels, steps=1500)
    for curve, predicted in zip(
        transfer.values(), [read_out.predict(shared(x_test)), own(x_test)], strict=True
    ):
        curve.append(unexplained(predicted, ripple(x_test)))

figure, axis = plt.subplots(figsize=(6, 3.8), layout="constrained")
for name, curve in transfer.items():
    axis.loglog(sizes, curve, "o-", label=name)
axis.set(xlabel="labels of the new task", ylabel="share of the variance left")
axis.legend()
figure.savefig("why_depth_tasks.png")

# %% [markdown]
# The other tasks have paid for the feature |x|², and for waves of it. With them, 30 labels do more than 1000 do for a
# net of its own. That works because all five tasks are functions of the same feature; unrelated tasks would have
# nothing to share.
#
# The families in the next tutorials use depth in the same way: their layers map the data to a space in which its
# density is easy.
