# %% [markdown]
# # Deep density models and Gaussianisation
#
# A deep density model (DDM) looks for an invertible map x = f(z) under which the codes z are independent, each with a
# given marginal. The density then needs no inference:
#
#     log p(x) = Σ_k log p(z_k) - log |det ∂f/∂z|,  at z = f⁻¹(x)
#
# With a normal marginal, f⁻¹ turns the data into white noise, which is called Gaussianisation. We watch it in two
# dimensions, on a spiral whose true density we know.

# %%
import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch

import ppdeep
from ppdeep.diagnostics import entropy, plot_marginals

pyro.set_rng_seed(0)
angles = torch.linspace(1.5, 9.0, 200)
centres = 0.3 * angles[:, None] * torch.stack([angles.cos(), angles.sin()], 1)
spiral = dist.MixtureSameFamily(dist.Categorical(torch.ones(200)), dist.Normal(centres, 0.15).to_event(1))
train, test = spiral.sample((2, 4000))
truth = spiral.log_prob(test).mean().item()
along = torch.cdist(test, centres).argmin(1)  # a colour for each point

# %% [markdown]
# ## Layer upon layer
#
# The model begins with a monotone curve for each column, which can make that column's marginal normal. Each layer then
# mixes the units by a linear map, and applies such curves again. We leave out the couplings that a layer has by
# default (`hidden_dim=0`), to see what those two steps do alone, and then put them back. The last model has all the
# defaults, which on a small table add a layer that takes a mixture of Gaussians to N(0, I).

# %%
models = {
    "1 layer": ppdeep.DDM(2, depth=1, hidden_dim=0, num_components=0),
    "3 layers": ppdeep.DDM(2, depth=3, hidden_dim=0, num_components=0),
    "4 layers with couplings": ppdeep.DDM(2, depth=4, num_components=0),
    "and a mixture layer": ppdeep.DDM(2),
}
for model in models.values():
    model.fit(train, epochs=80, seed=0)

line = torch.linspace(-4, 4, 240)
grid, cell_area = torch.cartesian_prod(line, line), (line[1] - line[0]).item() ** 2


def draw_density(axis, log_density, title):
    values = log_density.exp().reshape(240, 240).T
    axis.imshow(values, origin="lower", extent=(-4, 4, -4, 4), cmap="Blues", vmin=0, vmax=0.4)
    axis.set_title(title, fontsize=10)


def draw_points(axis, points, title, limits=(-4, 4)):
    axis.scatter(*points.T, c=along, s=2)
    axis.set(xlim=limits, ylim=limits, aspect=1)
    axis.set_title(title, fontsize=10)


scores, masses = {}, {}
figure, axes = plt.subplots(2, 5, figsize=(13.5, 5.8), layout="constrained")
draw_density(axes[0, 0], spiral.log_prob(grid), f"the truth\n{truth:.2f} nats")
draw_points(axes[1, 0], test, "held-out rows")
for (top, bottom), (name, model) in zip(axes.T[1:], models.items(), strict=True):
    on_grid = model.log_density(grid).values
    scores[name], masses[name] = model.log_density(test).mean(), on_grid.exp().sum().item() * cell_area
    draw_density(top, on_grid, f"{name}\n{scores[name]:.2f} nats, mass {masses[name]:.3f}")
    draw_points(bottom, model.transform(test), "their codes")
figure.savefig("gaussianisation_depth.png")

# %% [markdown]
# One layer leaves corners and stray mass; the deeper models follow the spiral more closely, and score nearer the
# truth. Every density sums to 1 on the grid, since each layer maps the whole plane onto itself. The colours show
# where the spiral goes: it is thickened until its turns almost touch. The gap that stays between them is what a
# model has failed to Gaussianise, and the mixture layer closes it.
#
# ## Normal marginals are not enough

# %%
figure, axes = plt.subplots(1, 2, figsize=(8, 4), layout="constrained")
for axis, name in zip(axes, ["1 layer", "4 layers with couplings"], strict=True):
    plot_marginals(models[name], test, ax=axis).set_title(name)
    parts = entropy(models[name], test)
    print(
        f"{name}: entropy {parts.total:.2f} nats, with a dependence of {parts.dependence:.2f} seen in the codes"
    )
print(f"the truth: entropy {-truth:.2f} nats")
figure.savefig("gaussianisation_marginals.png")

# %% [markdown]
# Both models have nearly normal marginals, so this plot cannot tell the better from the worse. What separates them is
# the dependence that is left in the codes. It is a term of the entropy,
#
#     H(x) = Σ_k H(z_k) - KL(joint of z ‖ product of its marginals) + E log |det ∂f/∂z|
#
# and `entropy` sees only the part that shows in rank correlations. A gap shows in none, so both totals lie above the
# truth, and the shallow model's more so.
#
# ## The original: sigmoid layers, a Beta marginal and penalties
#
# Rippel and Adams (2013) stack layers σ(Ω · + ω), and train an encoder and a separate decoder with three penalties:
# on the codes' divergence from a Beta marginal, on the matrices' condition numbers, and on the reconstruction. We
# fit that model, and give the same marginal to the default layers, trained by likelihood.

# %%
beta = dist.Beta(2.0, 2.0)
with_beta = {
    "sigmoid layers, by penalties": ppdeep.DDM(2, marginal=beta, architecture="sigmoid"),
    "default layers, by likelihood": ppdeep.DDM(2, marginal=beta),
}
figure, axes = plt.subplots(2, 2, figsize=(6.5, 6.8), layout="constrained")
for (top, bottom), (name, model) in zip(axes.T, with_beta.items(), strict=True):
    density, on_grid = model.fit(train, epochs=80, seed=0).log_density(test), model.log_density(grid).values
    scores[name], masses[name] = density.mean(), on_grid.exp().sum().item() * cell_area
    draw_density(top, on_grid, f"{name}\n{scores[name]:.2f} nats ({density.kind}), mass {masses[name]:.3f}")
    draw_points(bottom, model.transform(test), "codes of the held-out rows", limits=(0, 1))
figure.savefig("gaussianisation_beta.png")

# %% [markdown]
# The penalties ask for each code's mean and variance, and nothing in them asks for independence: the codes are still
# a spiral, and the density is poor. Sigmoid layers also need not reach the whole square, so their mass can fall short
# of 1, and `log_density` calls itself a lower bound. Under the likelihood, the codes fill the square and the density
# is exact. It scores about as it did with normal codes: here the marginal matters little.
