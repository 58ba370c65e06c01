# %% [markdown]
# # From the GP-LVM to the deep GP
#
# A GP latent variable model explains each row as a Gaussian process of a latent point: x = f(z) + noise. If z is
# itself the output of a GP, the model is a deep GP. We fit both, and then use the same stack for regression.

# %%
import gpytorch
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.datasets import load_wine
from sklearn.model_selection import train_test_split

import ppdeep
from ppdeep.diagnostics import plot_latents, plot_predictions, plot_relevances

wine = load_wine()  # 13 measurements of 178 wines; the models never see the three cultivars
train, test, cultivar, _ = train_test_split(wine.data, wine.target, test_size=0.25, random_state=0)

# %% [markdown]
# ## Points, then distributions
#
# The first GP-LVM optimised a point z for each row. The Bayesian one keeps a Gaussian for each row, and pays a KL for
# each dimension that it uses. We give both eight dimensions. A relevance, 1 / lengthscale², near 0 means that the GP
# ignores that dimension.

# %%
models = {
    "points": ppdeep.GPLVM(13, latent_dim=8, num_inducing=24, guide="point").fit(train, epochs=600, seed=0),
    "Bayesian": ppdeep.GPLVM(13, latent_dim=8, num_inducing=24).fit(train, epochs=1000, seed=0),
}

figure, axes = plt.subplots(2, 2, figsize=(9, 6.5), layout="constrained")
for (left, right), (name, model) in zip(axes, models.items(), strict=True):
    plot_relevances(model, ax=left).set_title(name)
    plot_latents(
        model, train, color=cultivar, dims=np.argsort(-np.asarray(model.relevances()[0]))[:2], ax=right
    )
figure.savefig("deep_gps_latents.png")

# %% [markdown]
# The points use all eight dimensions. The Bayesian model switches most of them off, and its first dimension orders
# the cultivars. The ellipses show how unsure it is of each wine.
#
# Note the axes: the points huddle in a small part of their N(0, I) prior. Most of that prior's mass then decodes to
# rows unlike the data, which the held-out scores below will show.
#
# ## A GP as the prior of a GP
#
# `DeepGPLVM` puts a second GP over those latents, so that their prior need not be a normal. Its bound has four terms:
# the fit to the data, the fit of the hidden layer, that layer's entropy, and the KL of the top layer.

# %%
deep = ppdeep.DeepGPLVM(13, latent_dims=(5, 2), num_inducing=24).fit(train, epochs=800, seed=0)
models["deep"] = deep
terms = ["data_fit", "hidden_fit", "entropy", "kl", "total"]
bounds = {name: models[name].bound(train) for name in ("Bayesian", "deep")}
print("The bound, in nats a training row")
print(
    pd.DataFrame({name: {k: getattr(b, k) / len(train) for k in terms} for name, b in bounds.items()}).round(
        2
    )
)

table = ppdeep.compare(models, test)
print(table.round(2).to_string())

figure, axes = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
for layer, axis in enumerate(axes, 1):
    plot_latents(deep, train, color=cultivar, layer=layer, ax=axis).set_title(f"layer {layer}")
figure.savefig("deep_gps_layers.png")

# %% [markdown]
# Both layers keep the cultivars apart, and the top one is less sure of each wine. But the second GP improves neither
# the bound nor the held-out density: on so few rows, one layer is enough. The points are far behind both. Use them
# for a picture, and not for a density.
#
# ## Deep GP regression
#
# With observed inputs at the top, the stack is a regression model. One GP with a stationary kernel has one
# lengthscale everywhere, which suits a staircase badly: the jumps want a short one, and the treads a long one. A
# hidden layer can stretch the inputs at the jumps and squeeze them between.

# %%
random = np.random.default_rng(0)
x, x_test = random.uniform(-1.5, 1.5, (2, 300))
y, y_test = (np.round(inputs) + 0.05 * random.normal(size=300) for inputs in (x, x_test))

# From its default start, one layer is slow to find the short lengthscale that suits it best, so we start it there.
short = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel().initialize(lengthscale=0.1))
regressors = {
    "one layer": ppdeep.DeepGP(1, hidden_dims=(), num_inducing=96, kernel=short),
    "three layers": ppdeep.DeepGP(1, hidden_dims=(1, 1), num_inducing=32),
}
for model in regressors.values():
    model.fit(x, y, epochs=1000, seed=0)
regression = ppdeep.compare(regressors, x_test, y_test)
print(regression.round(2).to_string())

line = np.linspace(-1.5, 1.5, 400)
figure, axes = plt.subplots(2, 2, figsize=(10, 6), sharex=True, sharey=True, layout="constrained")
for (top, bottom), (name, model) in zip(axes.T, regressors.items(), strict=True):
    plot_predictions(model, x, y, ax=top).set_title(name)
    bottom.plot(line, model.sample_functions(line, 5, seed=0).T, linewidth=1)
    bottom.set(title="five functions from the posterior", xlabel="x")
figure.savefig("deep_gps_regression.png")

# %% [markdown]
# One layer needs a short lengthscale for the jumps, so it overshoots at them and wiggles along the treads. Three
# layers have sharp jumps and nearly flat treads, and the higher held-out density.
#
# Look beyond the data too. One layer returns to its prior there, and says that it does not know. The deep model
# carries its treads on, and is far surer of that than the data warrants: the true staircase has its next steps there.
