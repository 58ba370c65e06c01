"""The ArviZ export, on whichever of ArviZ 0.x and 1.x is installed."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from families import BITS, CASES, REAL, SUPERVISED, among, fitted
from pyro.infer import MCMC, NUTS
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal
from scipy import stats

import ppdeep
from ppdeep.diagnostics import ExportWarning

OLD = az.__version__.startswith("0.")
pytestmark = pytest.mark.filterwarnings("ignore::ppdeep.diagnostics.ExportWarning")


def elpd(idata):
    found = az.loo(idata)
    return found.elpd_loo if OLD else found.elpd


def plot_checks(idata):
    (az.plot_ppc(idata, num_pp_samples=3) if OLD else az.plot_ppc_dist(idata, num_samples=3))
    plt.close("all")


@among(CASES | SUPERVISED)
def test_every_family_gives_all_groups_with_names_that_arviz_can_use(case, tmp_path):
    model, arrays = fitted(case), case.arrays(lambda x: x[:12] * 1.0)
    frames = [pd.DataFrame(a, index=[f"r{k}" for k in range(12)]) for a in arrays]
    idata = ppdeep.to_arviz(model, *frames, num_draws=40, num_prior_draws=10, seed=0)
    shape = arrays[-1].shape
    assert idata.posterior["z1"].dims == ("chain", "draw", "row", "z1_dim")
    assert set(idata.prior.data_vars) == set(idata.posterior.data_vars)
    assert idata.posterior_predictive["obs"].shape == (1, 40, *shape)
    assert idata.prior_predictive["obs"].shape == (1, 10, *shape)
    assert idata.log_likelihood["obs"].dims == ("chain", "draw", "row")
    assert list(idata.posterior["row"].values) == list(frames[0].index)
    np.testing.assert_array_equal(idata.observed_data["obs"], arrays[-1])
    assert idata.posterior_predictive["obs"].std("draw").mean() > 0
    if "guide" not in case.lacks:
        assert idata.posterior.attrs["inference"] == "variational"
        assert np.isfinite(idata.sample_stats["log_p"] - idata.sample_stats["log_q"]).all()
    # Averaged over the draws, the likelihood is the density.
    averaged = np.log(np.exp(idata.log_likelihood["obs"].values[0]).mean(0))
    assert averaged.mean() == pytest.approx(model.log_density(*arrays, seed=0).mean(), abs=0.1)
    assert len(az.summary(idata, var_names=["z1"], kind="stats")) == idata.posterior["z1"][0, 0].size
    plot_checks(idata)
    idata.to_netcdf(str(tmp_path / "fit.nc"))
    np.testing.assert_array_equal(
        az.from_netcdf(str(tmp_path / "fit.nc")).posterior["z1"], idata.posterior["z1"]
    )


@pytest.mark.parametrize("family", ["DLGM", "SigmoidBeliefNet", "DBN"])
def test_log_p_and_log_q_weigh_the_draws_to_the_density(family):
    model, x = fitted(CASES[family]), CASES[family].data()[:6]
    found = ppdeep.to_arviz(model, x, num_draws=4000, log_likelihood=False, seed=0).sample_stats
    estimate = np.log(np.exp(found["row_log_p"] - found["row_log_q"]).mean("draw")).values[0]
    np.testing.assert_allclose(estimate, model.log_density(x, seed=0).values, atol=0.15)


def test_without_a_global_posterior_it_says_so():
    with pytest.warns(ExportWarning, match="ppdeep.compare"):
        ppdeep.to_arviz(fitted(CASES["DLGM"]), REAL[:5], num_draws=5)


def test_unseen_rows_and_rows_with_holes_get_their_own_posterior():
    x = np.array([[45.0, np.nan], [60.0, 0.008], [np.nan, np.nan]])
    model = fitted(CASES["GPLVM"])
    idata = ppdeep.to_arviz(model, x, num_draws=200, num_prior_draws=0, seed=0)
    np.testing.assert_allclose(idata.posterior["z1"].mean("draw")[0], model.transform(x), atol=0.3)
    assert list(idata.log_likelihood["row"].values) == [0, 1]


def test_the_size_is_bounded(monkeypatch):
    model = fitted(CASES["SigmoidBeliefNet"])
    with pytest.raises(ValueError, match="fewer rows"):
        ppdeep.to_arviz(model, BITS, num_draws=10**6)
    monkeypatch.setattr(ppdeep.diagnostics.export, "USUAL_CELLS", 100_000)
    with pytest.warns(ExportWarning, match="evenly spaced rows of 300"):
        idata = ppdeep.to_arviz(model, BITS, log_likelihood=False)
    assert idata.posterior["z1"].size < 100_000 and idata.posterior["row"].values[-1] == 299


def effects(y):
    """Each row has a latent of its own: y ~ N(mean, 1 + 0.25) once that is integrated out."""
    mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("effect", dist.Normal(mean, 1.0)), 0.5), obs=y)


Y = torch.tensor(np.random.default_rng(0).normal(2, 1.25**0.5, 30), dtype=torch.float32)
OTHERS = (Y.sum() - Y) / 29
EXACT_LOO = stats.norm.logpdf(Y, OTHERS, (1.25 * 30 / 29) ** 0.5).sum()


@pytest.mark.parametrize("kind", [AutoNormal, AutoMultivariateNormal])
def test_loo_of_a_users_program_integrates_the_rows_latents_out(kind):
    guide = kind(effects)
    ppdeep.fit(effects, guide, Y, epochs=1500, optimizer=ppdeep.infer.adam(0.05), seed=0, compile=False)
    idata = ppdeep.to_arviz(effects, Y.numpy(), guide=guide, num_draws=300, num_particles=400, seed=0)
    assert idata.posterior["effect"].dims == idata.log_likelihood["y"].dims == ("chain", "draw", "data")
    assert elpd(idata) == pytest.approx(EXACT_LOO, abs=1.2)
    assert 8 < idata.prior["mean"].std() < 12 and idata.sample_stats["log_q"].shape == (1, 300)


def test_a_nuts_run():
    mcmc = MCMC(NUTS(effects), 120, 60, disable_progbar=True)
    mcmc.run(Y)
    idata = ppdeep.to_arviz(mcmc, num_particles=1000, seed=0)
    assert elpd(idata) == pytest.approx(EXACT_LOO, abs=1.2)
    np.testing.assert_array_equal(idata.posterior["effect"][0], mcmc.get_samples()["effect"])
    assert not idata.sample_stats["diverging"].any() and idata.posterior.attrs["inference"] == "mcmc"
    assert az.summary(idata, var_names=["mean"])["mean"].astype(float).item() == pytest.approx(
        Y.mean().item(), abs=0.15
    )
    plot_checks(idata)


def test_arviz_ranks_gps_by_loo():
    x = np.linspace(-2, 2, 60)
    y = np.sin(2 * x) + 0.2 * np.random.default_rng(0).normal(size=60)
    exports = {}
    for kernel in ("linear", "rbf"):
        model = ppdeep.DeepGP(1, hidden_dims=(), num_inducing=8, kernel=kernel).fit(x, y, epochs=90, seed=0)
        exports[kernel] = ppdeep.to_arviz(model, x, y, num_draws=200, seed=0)
    assert list(az.compare(exports).index) == ["rbf", "linear"]
    assert exports["rbf"].constant_data["x"].dims == ("row", "input")


def test_a_subsampling_plate_is_refused():
    def model(y):
        with pyro.plate("rows", len(y), subsample_size=5) as index:
            pyro.sample("y", dist.Normal(pyro.param("mean", torch.zeros(())), 1.0), obs=y[index])

    with pytest.raises(ValueError, match="subsamples"):
        ppdeep.to_arviz(model, Y, guide=lambda y: None)


def test_several_plates_masks_and_deterministic_sites():
    def model(y, w):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("a", len(y)):
            z = pyro.sample("z", dist.Normal(mean, 1.0))
            pyro.sample("y", dist.Normal(pyro.deterministic("twice", 2 * z) / 2, 1.0), obs=y)
        with pyro.plate("b", len(w)), pyro.poutine.mask(mask=w > 0):
            pyro.sample("w", dist.Normal(mean, 1.0), obs=w)

    def guide(y, w):
        mean = pyro.sample("mean", dist.Normal(1.0, 0.1))
        with pyro.plate("a", len(y)):
            pyro.sample("z", dist.Normal((mean + y) / 2, 0.5**0.5))  # the exact posterior

    idata = ppdeep.to_arviz(model, Y[:4], torch.tensor([1.0, 0.0, 2.0]), guide=guide, num_draws=120)
    means = idata.posterior["mean"].values[..., None]
    np.testing.assert_allclose(
        idata.log_likelihood["y"], stats.norm.logpdf(Y[:4].numpy(), means, 2**0.5), rtol=1e-4
    )
    np.testing.assert_allclose(idata.log_likelihood["w"], stats.norm.logpdf([1, 2], means), rtol=1e-4)
    np.testing.assert_array_equal(idata.observed_data["w"], [1, np.nan, 2])
    np.testing.assert_array_equal(idata.prior["twice"], 2 * idata.prior["z"])
    assert idata.prior["twice"].dims == ("chain", "draw", "a")
    terms = (
        stats.norm.logpdf(means[..., 0])
        + idata.log_likelihood["y"].sum("a")
        + idata.log_likelihood["w"].sum("b")
    )
    np.testing.assert_allclose(idata.sample_stats["log_p"], terms, rtol=1e-4)


def test_nuts_with_a_site_that_it_sums_out():
    def mixture(y):
        gap = pyro.sample("gap", dist.LogNormal(1.5, 0.2))
        with pyro.plate("rows", len(y)):
            side = pyro.sample("side", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
            pyro.sample("y", dist.Normal(gap * (2 * side - 1), 0.5), obs=y)

    y, mcmc = torch.tensor([-5.0, 5.0] * 5), MCMC(NUTS(mixture), 20, 20, disable_progbar=True)
    mcmc.run(y)
    np.testing.assert_allclose(ppdeep.to_arviz(mcmc).posterior_predictive["y"].mean("draw")[0], y, atol=0.7)
