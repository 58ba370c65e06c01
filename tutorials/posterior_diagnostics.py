# %% [markdown]
# # Posterior diagnostics with ArviZ
#
# A variational fit can have the right means and be far too sure of them, and the usual MCMC checks will not notice.
# We make such a fit on purpose, and see which checks do.

# %%
import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS, Trace_ELBO
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal
from sklearn.datasets import load_wine

import ppdeep
from ppdeep.diagnostics import plot_ranks, simulate_ranks

pyro.set_rng_seed(0)

# %% [markdown]
# ## One regression, three posteriors
#
# Two predictors are nearly the same, so the data fixes the sum of their weights and hardly their difference. With a
# known noise, the posterior is a normal that we can write down.

# %%
NOISE = 0.5
x = torch.randn(80, 1) + 0.15 * torch.randn(80, 2)
y = x @ torch.tensor([1.0, 0.5]) + NOISE * torch.randn(80)
exact_covariance = torch.linalg.inv(x.T @ x / NOISE**2 + torch.eye(2))
exact_sd = exact_covariance.diag().sqrt().numpy()


def model(x, y):
    weights = pyro.sample("weights", dist.Normal(torch.zeros(x.shape[1]), 1.0).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal((weights * x).sum(-1), NOISE), obs=y)


def fitted(make_guide, x):
    pyro.clear_param_store()  # guides of one class share their parameters' names
    guide, loss = make_guide(model), Trace_ELBO(32, max_plate_nesting=1, vectorize_particles=True)
    options = {"loss": loss, "optimizer": ppdeep.infer.adam(0.03), "patience": None, "compile": False}
    return guide, ppdeep.fit(model, guide, (x, y), epochs=2000, seed=0, **options)


fits = {"diagonal": fitted(AutoNormal, x), "full": fitted(AutoMultivariateNormal, x)}
mcmc = MCMC(NUTS(model, full_mass=True), num_samples=1000, warmup_steps=200, disable_progbar=True)
mcmc.run(x, y)

# %% [markdown]
# `to_arviz` exports either kind of fit, and from there on everything is ArviZ.

# %%
exports = {name: ppdeep.to_arviz(model, x, y, guide=guide, seed=0) for name, (guide, _) in fits.items()}
exports["NUTS"] = ppdeep.to_arviz(mcmc, seed=0)

spreads = {}
figure, axes = plt.subplots(1, 3, figsize=(10, 3.6), sharex=True, sharey=True, layout="constrained")
for axis, (name, idata) in zip(axes, exports.items(), strict=True):
    print(f"\n{name}\n{az.summary(idata, var_names=['weights'], kind='stats')}")
    print("Effective sample sizes:", az.ess(idata, var_names=["weights"])["weights"].values.round())
    draws = idata.posterior["weights"].values.reshape(-1, 2)
    spreads[name] = (draws.std(0) / exact_sd).mean()
    axis.scatter(*draws.T, s=3)
    axis.set(title=f"{name}: {spreads[name]:.2f} of the exact spread", xlabel="first weight")
axes[0].set_ylabel("second weight")
figure.savefig("posterior_diagnostics_draws.png")

az.plot_trace(exports["diagonal"], var_names=["weights"])
plt.savefig("posterior_diagnostics_trace.png")

# %% [markdown]
# The diagonal guide has the right means and about a fifth of the right spread. Yet its trace looks perfect, and its
# effective sample size is higher than that of NUTS. Draws from a guide are independent, whatever they are draws of,
# so checks of mixing say nothing about them.
#
# ## What does notice
#
# Under a perfect guide, log p - log q is the same for every draw. A guide that is too narrow gives these importance
# weights a heavy tail, which the Pareto shape k-hat measures: from 0.7 on, they cannot even correct the guide.
# `diagnose` runs that check for a guide, and r-hat and ESS for NUTS, where they do mean something.

# %%
diagnoses = {
    name: ppdeep.diagnose(model, x, y, guide=guide, history=history, num_samples=2000)
    for name, (guide, history) in fits.items()
}
diagnoses["NUTS"] = ppdeep.diagnose(mcmc)
for name, diagnosis in diagnoses.items():
    print(f"\n{name}\n{diagnosis}")

# %% [markdown]
# The diagonal guide fails, and the other two fits pass. Read its line closely: k-hat is itself an estimate from a few
# draws in the tail, and here it falls short of 0.7. So `diagnose` also limits the spread of log p - log q, and that
# catches it. The intervals for y pass all the same, as predictions need only the sum of the weights.
#
# ## Comparing models
#
# An export holds each row's log-likelihood, so `az.loo` and `az.compare` work. We set the regression against one
# whose only input is a constant, and check the leave-one-out estimate against its closed form.

# %%
constant = torch.ones(80, 1)
null = ppdeep.to_arviz(model, constant, y, guide=fitted(AutoNormal, constant)[0], seed=0)
ranking = az.compare({"two predictors": exports["full"], "a constant": null})
print(ranking.to_string())
loo = az.loo(exports["full"])
print(loo)

precision = torch.linalg.inv(x @ x.T + NOISE**2 * torch.eye(80))  # of y, with the weights integrated out
exact_loo = dist.Normal(0.0, precision.diag() ** -0.5).log_prob(precision @ y / precision.diag()).sum().item()
print(f"Exact leave-one-out log-density with two predictors: {exact_loo:.1f}")

# %% [markdown]
# ## A family
#
# The same two functions take a family and some rows. A DLGM has latents for each row, so each row has its own k-hat.
# Its weights are points, which leaves `az.loo` no posterior to work with: rank such models by `ppdeep.compare` on
# held-out rows.
#
# We add two checks by simulation. `simulate_ranks` draws latents and rows from the model, and ranks the true latents
# among the guide's draws: right inference gives uniform ranks. The export's `prior_predictive` group holds data sets
# drawn from the model, to set beside the real one.

# %%
wine = load_wine(as_frame=True).data.sample(frac=1, random_state=0)
train, test = wine[:130], wine[130:]
dlgm = ppdeep.DLGM(13, latent_dims=4, transition="linear").fit(train, epochs=1500, seed=0)
diagnosis = ppdeep.diagnose(dlgm, test)
print(diagnosis)

idata = ppdeep.to_arviz(dlgm, test, num_draws=200, log_likelihood=False, seed=0)
column = wine.columns.get_loc("flavanoids")
figure, (left, middle, right) = plt.subplots(1, 3, figsize=(13, 3.5), layout="constrained")
left.hist(np.asarray(diagnosis.khat), 15)
left.axvline(0.7, color="k", linestyle=":")
left.set(xlabel="k-hat", ylabel="held-out rows")
ranks = simulate_ranks(dlgm, num_simulations=1000)
plot_ranks(ranks, ax=middle).set_title(f"uniform ranks? p = {ranks.p_values['z1']:.2g}")
for replica in idata.prior_predictive["obs"].values[0, :40, :, column]:
    right.ecdf(replica, color="C0", alpha=0.2)
right.ecdf(test["flavanoids"], color="k")
right.set(xlabel="flavanoids", title="held-out rows (black), and the model's")
figure.savefig("posterior_diagnostics_family.png")

# %% [markdown]
# The guide is sound: no row's k-hat reaches 0.7, and the ranks are uniform. The last panel shows what checks of
# inference cannot: the model draws negative amounts of flavanoids, which no wine has. That is a fault of its Gaussian
# likelihood. `DLGM.from_data` would pick a likelihood for each column, as the next tutorial shows.
