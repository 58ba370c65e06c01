# %% [markdown]
# # Your own program: swapping guides and priors
#
# A prior is part of the model, and changes the posterior. A guide is part of the inference, and changes only how near
# we get to it. We swap both in a program so small that a grid gives the exact answer, and then in a family.

# %%
from functools import partial

import matplotlib.pyplot as plt
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoIAFNormal, AutoMultivariateNormal, AutoNormal
from sklearn.decomposition import FactorAnalysis

import ppdeep

pyro.set_rng_seed(0)

# %% [markdown]
# ## The program
#
# A point in the plane is unknown. One noisy reading measures the sum of its coordinates. It is an ordinary Pyro
# program, which takes its prior as an argument: a function that returns a distribution.


# %%
def sensor(point):
    return dist.Normal(point.sum(-1), 0.5)


def program(prior, reading):
    point = pyro.sample("point", prior())
    with pyro.plate("rows", len(reading)):
        pyro.sample("reading", sensor(point), obs=reading)


reading = torch.tensor([0.0])

# %% [markdown]
# ## Two priors
#
# Earlier points lay along a parabola. One prior is a normal with their mean and spread. The other is a deep density
# model of them: calling a fitted `DDM` gives a Pyro distribution.

# %%
t = torch.randn(3000)
earlier = torch.stack([t, 0.5 * t**2 - 1 + 0.3 * torch.randn(3000)], 1)
ddm = ppdeep.DDM(2, depth=2).fit(earlier, epochs=40, seed=0).requires_grad_(False)
mean, spread = earlier.mean(0), earlier.std(0)
priors = {"normal prior": lambda: dist.Normal(mean, spread).to_event(1), "learned prior": ddm}

# %% [markdown]
# ## Three guides
#
# `ppdeep.fit` trains any pair of model and guide. The ELBO falls short of log p(reading) by KL(guide ‖ posterior), and
# the grid gives us log p(reading), so we can print each guide's KL.

# %%
guides = {
    "diagonal": AutoNormal,
    "full covariance": AutoMultivariateNormal,
    "flow": partial(AutoIAFNormal, hidden_dim=[32], num_transforms=2),
}
line = torch.linspace(-6, 6, 300)
grid, log_cell_area = torch.cartesian_prod(line, line), 2 * (line[1] - line[0]).log()


def elbo(particles):
    return Trace_ELBO(particles, max_plate_nesting=1, vectorize_particles=True)


kl = pd.DataFrame(index=list(priors), columns=list(guides), dtype=float)
figure, axes = plt.subplots(2, 3, figsize=(10, 7), sharex=True, sharey=True, layout="constrained")
for row, (prior_name, prior) in zip(axes, priors.items(), strict=True):
    model = partial(program, prior)
    log_joint = (prior().log_prob(grid) + sensor(grid).log_prob(reading)).detach()
    log_evidence = float(log_joint.logsumexp(0) + log_cell_area)
    for axis, (guide_name, make_guide) in zip(row, guides.items(), strict=True):
        pyro.clear_param_store()  # guides of one class share their parameters' names
        guide = make_guide(model)
        ppdeep.fit(model, guide, reading, epochs=1000, loss=elbo(64), patience=None, compile=False, seed=0)
        kl.loc[prior_name, guide_name] = gap = log_evidence + elbo(50_000).loss(model, guide, reading)

        with torch.no_grad(), pyro.plate("draws", 600, dim=-2):
            draws = guide(reading)["point"]
        axis.scatter(*draws.reshape(-1, 2).T, s=3, color="C1")
        levels = log_joint.max() - torch.tensor([4.5, 2.0, 0.5])
        axis.contour(
            line, line, log_joint.reshape(300, 300).T, levels, colors="k", linestyles="-", linewidths=0.8
        )
        axis.set(title=f"{prior_name}, {guide_name}\nKL {gap:.2f}", xlim=(-4, 3), ylim=(-3, 4))
figure.suptitle("The exact posterior (lines), and draws from each guide")
figure.savefig("own_program_posteriors.png")
print(kl.round(3))

# %% [markdown]
# Down a column, the posterior itself changes. Along a row, only our picture of it does. Under the normal prior the
# posterior is a tilted normal: the diagonal guide is too narrow, and the other two are exact. Under the learned prior
# it has a curved tail, where a full covariance hardly helps, and only the flow starts to follow.
#
# Under the normal prior there is a closed form to check against: the best diagonal guide of a normal posterior with
# precision Λ has a KL of ½ log(Λ₁₁ Λ₂₂ / det Λ).

# %%
precision = torch.diag(spread**-2) + torch.ones(2, 2) / 0.5**2
least_kl = 0.5 * float(precision.diag().log().sum() - precision.logdet())
print(f"The diagonal guide's KL: {kl.iloc[0, 0]:.3f} found, {least_kl:.3f} in closed form")

# %% [markdown]
# ## The same swaps in a family
#
# A family's `model` and `guide` are Pyro programs too, and each swap is one argument. With a linear transition, a DLGM
# is factor analysis, so any shape in its samples must come from its prior. We fit it to five noisy linear readings of
# each earlier point.

# %%
readings = earlier @ torch.randn(2, 5) + 0.3 * torch.randn(3000, 5)
train, test = readings[:2500], readings[2500:]
swaps = {
    "normal prior": {},
    "normal prior, full guide": {"guide": "full"},
    "mixture prior": {"prior": ppdeep.nn.MixturePrior(8)},
}
families = {
    name: ppdeep.DLGM(5, 2, transition="linear", **swap).fit(train, epochs=60, seed=0)
    for name, swap in swaps.items()
}
table = ppdeep.compare(families, test)
print(table.round(2).to_string())
factor_analysis = FactorAnalysis(2, svd_method="lapack", tol=1e-4).fit(train).score(test)
print(f"scikit-learn's factor analysis: {factor_analysis:.2f}")

plane = torch.linalg.svd(train - train.mean(0), full_matrices=False).Vh[:2].T
clouds = {"held-out rows": test} | {name: family.sample(500, seed=0) for name, family in families.items()}
figure, axes = plt.subplots(1, 4, figsize=(11, 3), sharex=True, sharey=True, layout="constrained")
for axis, (name, rows) in zip(axes, clouds.items(), strict=True):
    axis.scatter(*(rows @ plane).T, s=3)
    axis.set(title=name, xlabel="first principal component")
figure.savefig("own_program_family.png")

# %% [markdown]
# With the normal prior, both guides reach the score of exact factor analysis: inference was not the limit, so a
# richer guide gains nothing. The mixture prior changes the model, and finds the bend. When a fit is poor,
# `ppdeep.diagnose` tells which swap to try: if its checks of the guide pass, change the model.
