"""Each check on a fit that is known to be good, and on one that is known to be bad."""

import copy
from functools import cache

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from families import BITS, CASES, REAL, assert_same, every_family, fitted, weights
from pyro.infer import MCMC, NUTS
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal
from scipy import stats

import ppdeep
from ppdeep.diagnostics import pareto_khat, simulate_ranks

_random = np.random.default_rng(0)
FACTORS = _random.normal(size=(900, 1)) * [1, -1, 1, 0.5, 2] + 0.3 * _random.normal(size=(900, 5))
TRAIN, TEST = FACTORS[:600], FACTORS[600:]


@cache
def _factor_analysis():
    return ppdeep.DLGM(5, 1, "linear").fit(TRAIN, epochs=120, seed=0, compile=False)


@pytest.fixture
def good():
    return copy.deepcopy(_factor_analysis())


@every_family
def test_it_runs_on_every_family_and_changes_nothing(case):
    model = fitted(case)
    before, found = weights(model), ppdeep.diagnose(model, *case.arrays(lambda x: x[:25]), num_samples=100)
    assert len(found.checks) >= 2 and all(name in str(found) for name in found.checks)
    assert ("chains" in found.checks) == hasattr(model, "log_partition")
    assert_same(weights(model), before)


def test_a_good_fit_passes_every_check(good):
    found = ppdeep.diagnose(good, TEST)
    assert set(found.checks) == {"convergence", "rows", "gap", "collapse", "calibration"}
    assert all(check.ok for check in found.checks.values()), found
    assert found.khat.shape == (300,) and np.median(found.khat) < 0.5 and "r-hat" not in str(found)


def test_a_narrow_guide_has_heavy_tailed_weights(good):
    good.heads[0].head.bias.data[1] -= 2.5
    found = ppdeep.diagnose(good, TEST)
    assert not found["rows"].ok and not found.ok and "fit_guide" in str(found)


def test_a_misplaced_encoder_opens_a_gap_that_is_amortisation(good):
    good.heads[0].head.weight.data[0] *= 0.6
    found = ppdeep.diagnose(good, TEST)["gap"]
    assert not found.ok and "encoder is what falls short" in found.advice


def test_a_layer_that_the_data_does_not_need_has_collapsed():
    noise = _random.normal(size=(2000, 3))
    model = ppdeep.DLGM(3, 2, "linear").fit(noise, epochs=15, seed=0)
    model.heads[0].head.weight.data.zero_()
    found = ppdeep.diagnose(model, noise[:200])["collapse"]
    assert not found.ok and "0 of 2 in z1" in found.finding


@pytest.mark.parametrize("options", [{"epochs": 2}, {"epochs": 40, "optimizer": ppdeep.infer.adam(2e-3)}])
def test_a_short_fit_has_not_converged(options):
    model = ppdeep.DLGM(5, 1, "linear").fit(TRAIN, seed=0, **options)
    assert ppdeep.diagnose(model, TEST[:30])["convergence"].ok is False


def test_calibration(good):
    assert (
        "too sure"
        in ppdeep.diagnose(good, TEST + 0.6 * _random.normal(size=TEST.shape))["calibration"].advice
    )
    x = _random.uniform(-2, 2, 500)
    y = np.sin(2 * x) + 0.2 * _random.normal(size=500)
    gp = ppdeep.DeepGP(1, hidden_dims=(), num_inducing=10).fit(x[:200], y[:200], epochs=150, seed=0)
    assert ppdeep.diagnose(gp, x[:200], y[:200])["guide"].ok
    found = ppdeep.diagnose(gp, x[200:], y[200:])
    assert found["calibration"].ok and found["guide"].ok is None
    assert "too unsure" in ppdeep.diagnose(gp, x, np.sin(2 * x))["calibration"].advice


def test_gibbs_chains_and_annealing():
    mixing = fitted(CASES["RBM"], "bernoulli")
    found = ppdeep.diagnose(mixing, BITS)
    assert found["chains"].ok and found["annealing"].ok
    # Two modes, all off and all on, with a high wall between them.
    x = np.repeat(_random.random((200, 1)) < 0.5, 30, 1)
    stuck = ppdeep.RBM.from_data(x, latent_dim=30, centered=False)
    stuck.layers.recenter(torch.tensor(x).float())
    stuck.layers.weights[0].data.fill_(1.0)
    for bias, value in zip(stuck.layers.biases, (-15.0, -14.7), strict=True):
        bias.data.fill_(value)
    found = ppdeep.diagnose(stuck, x[:30], ais=ppdeep.infer.AIS(max_temperatures=5))
    assert found["chains"].ok is False and found["annealing"].ok is False


def regression(x, y):
    slopes = pyro.sample("slopes", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ slopes, 0.5), obs=y)


COLLINEAR = torch.tensor(_random.normal(size=(100, 1)) + 0.05 * _random.normal(size=(100, 2))).float()
TARGETS = COLLINEAR.sum(1) + 0.5 * torch.tensor(_random.normal(size=100)).float()


@pytest.mark.parametrize(("kind", "ok"), [(AutoNormal, False), (AutoMultivariateNormal, True)])
def test_khat_flags_a_mean_field_guide_on_collinear_features(kind, ok):
    guide, data = kind(regression), (COLLINEAR, TARGETS)
    history = ppdeep.fit(
        regression, guide, data, epochs=3000, optimizer=ppdeep.infer.adam(0.03), seed=0, compile=False
    )
    found = ppdeep.diagnose(regression, *data, guide=guide, history=history)
    assert found["guide"].ok is ok and found["calibration"].ok and "chains" not in found.checks


def test_nuts_chains():
    def run(**options):
        mcmc = MCMC(NUTS(regression, **options), 400, 60, disable_progbar=True)
        mcmc.run(torch.randn(100, 2), TARGETS)
        return ppdeep.diagnose(mcmc)["chains"]

    assert run().ok
    assert not run(step_size=1e-3, adapt_step_size=False, adapt_mass_matrix=False, max_tree_depth=1).ok


@pytest.mark.parametrize("shape", [-0.3, 0.2, 0.9])
def test_khat_recovers_the_shape_of_a_pareto_tail(shape):
    drawn = stats.genpareto(shape).rvs((20_000, 30), random_state=0)
    assert pareto_khat(torch.tensor(np.log(drawn))).mean().item() == pytest.approx(shape, abs=0.05)


def test_khat_of_tied_and_of_lone_weights():
    assert pareto_khat(torch.zeros(100)) == 0 and pareto_khat(-1e4 * torch.arange(100.0)) == torch.inf


def test_simulation_based_calibration_of_an_encoder(good):
    good.fit_guide(good.sample(2000, seed=0), epochs=20, loss=ppdeep.infer.ELBO(), seed=0)
    assert simulate_ranks(good, num_simulations=300).ok
    good.heads[0].head.bias.data[1] -= 1
    assert not simulate_ranks(good, num_simulations=300).ok


@pytest.mark.parametrize(("kind", "ok"), [(AutoNormal, False), (NUTS, True)])
def test_simulation_based_calibration_of_a_program(kind, ok):
    def small(x):
        with pyro.plate("rows", 1):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=x)

    program = (small, torch.zeros(1)) if ok else (regression, COLLINEAR, TARGETS)
    found = simulate_ranks(*program, guide=kind, num_simulations=25, steps=10 if ok else 100)
    assert found.ok is ok and not list(pyro.get_param_store().keys())


def test_compare_ranks_by_paired_differences(good):
    models = {"short": ppdeep.DDM(5).fit(TRAIN[:30], epochs=1, seed=0), "good": good}
    table = ppdeep.compare(models, TEST, num_samples=200)
    first, second = (models[name].log_density(TEST, num_samples=200, seed=0) for name in ("good", "short"))
    assert list(table.index) == ["good", "short"] and list(table["kind"]) == ["lower_bound", "exact"]
    expected = [
        second.mean(),
        stats.sem(second.values),
        second.mean() - first.mean(),
        stats.sem(second.values - first.values),
        0,
    ]
    np.testing.assert_allclose(table.iloc[1, :5].astype(float), expected, atol=1e-9)
    repeats = [good.log_density(TEST, num_samples=200, seed=seed).mean() for seed in range(20)]
    assert table.loc["good", "mc_error"] == pytest.approx(np.std(repeats), rel=0.5)


def test_compare_refuses_what_cannot_be_ranked():
    mass, density = fitted(CASES["SigmoidBeliefNet"]), ppdeep.DLGM(3)
    with pytest.raises(ValueError, match="'density' gives a density and 'mass' a probability mass"):
        ppdeep.compare({"density": density, "mass": mass}, BITS)
    for other, reason in [(ppdeep.DeepGP(1), "pass y"), (ppdeep.DenoisingAutoencoder(2), "no density")]:
        with pytest.raises(ValueError, match=reason):
            ppdeep.compare({"other": other}, REAL)
