import numpy as np
import pandas as pd
import pyro
import pytest
import scipy.integrate
import scipy.stats
import torch
from gpytorch import constraints, kernels, priors
from pyro.infer import Predictive, Trace_ELBO
from torch import nn

import ppdeep
from ppdeep import DeepGP
from ppdeep.infer import ELBO, ImportanceWeighted

RNG = np.random.default_rng(0)
X = RNG.uniform(0, 1, (200, 1))
Y = 100 + 10 * np.sin(6 * X[:, 0]) + RNG.normal(size=200)


def small(*arguments, **options):
    return DeepGP(*arguments or (1,), **{"num_inducing": 12} | options)


@pytest.fixture(scope="module")
def fitted():
    return small().fit(X, Y, epochs=250, seed=0)


def test_predictions_are_calibrated_in_the_callers_units(fitted):
    x = RNG.uniform(0, 1, (2000, 1))
    y = 100 + 10 * np.sin(6 * x[:, 0]) + RNG.normal(size=2000)
    low, high = fitted.predict(x).quantile([0.05, 0.95])
    assert 0.86 < ((low < y) & (y < high)).mean() < 0.95
    assert fitted.log_density(x, y, num_samples=50, seed=0).mean() == pytest.approx(-1.42, abs=0.1)


def test_a_predictions_statistics_agree_with_its_density(fitted):
    grid, at = np.linspace(70, 130, 1201), np.array([[1.3]])
    density = np.exp(fitted.log_density(at.repeat(1201, 0), grid, num_samples=2000, seed=0).values)
    cdf = scipy.integrate.cumulative_trapezoid(density, grid, initial=0)
    mean = (density * grid).sum() / density.sum()
    spread = np.sqrt((density * (grid - mean) ** 2).sum() / density.sum())
    prediction = fitted.predict(at, num_samples=4000)
    draws = prediction.sample(20_000, seed=0)
    assert cdf[-1] == pytest.approx(1, abs=0.01) and draws.shape == (20_000, 1)
    np.testing.assert_allclose([prediction.mean[0], draws.mean()], mean, atol=0.06 * spread)
    np.testing.assert_allclose([prediction.stddev[0], draws.std()], spread, rtol=0.05)
    assert np.interp(prediction.quantile(0.9)[0], grid, cdf) == pytest.approx(0.9, abs=0.015)
    assert np.exp(prediction.log_prob([mean]))[0] == pytest.approx(np.interp(mean, grid, density), rel=0.08)


def test_function_draws_are_smooth_and_have_the_predicted_moments(fitted):
    x = np.linspace(0.5, 1.3, 41)
    draws, prediction = fitted.sample_functions(x, 200, seed=0), fitted.predict(x, num_samples=1000)
    noise = (fitted.likelihood.noise() * fitted.likelihood.spread).item()
    assert np.corrcoef(draws[:, -1], draws[:, -2])[0, 1] > 0.95
    assert (np.abs(draws.mean(0) - prediction.mean) < 0.3 * prediction.stddev).all()
    np.testing.assert_allclose(np.hypot(draws.std(0), noise), prediction.stddev, rtol=0.25)


def test_a_prediction_outlives_further_training_and_spans_blocks():
    model, x = small().fit(X, Y, epochs=2, seed=0), np.tile(X, (30, 1))
    prediction, expected = model.predict(x), model.predict(x).mean
    model.fit(X, -Y, epochs=5)
    x += 1
    assert len(prediction._blocks) > 1 and (prediction.mean == expected).all()


def test_an_offset_in_the_inputs_and_the_shape_of_y_change_nothing():
    results = [
        small().fit(x, y, epochs=10, seed=0).predict(x).mean
        for x, y in [(X, Y), (X + 500, Y), (X[:, 0], Y[:, None])]
    ]
    np.testing.assert_allclose(results[1], results[0], atol=0.02)
    np.testing.assert_array_equal(results[2], results[0])


def test_it_follows_a_step_with_a_mixture():
    x = np.linspace(-1, 1, 50)
    model = DeepGP(1, num_inducing=25).fit(x, np.sign(x), epochs=600, seed=0)
    assert np.abs(model.predict(x).mean - np.sign(x))[np.abs(x) > 0.05].max() < 0.1
    # Away from the data the components disagree, which one Gaussian would not show.
    draws = model.predict([2.0], num_samples=2000).sample(4000, seed=0)
    assert scipy.stats.normaltest(draws[:, 0]).pvalue < 1e-6


def test_noise_free_targets_and_fewer_rows_than_inducing_points():
    x = np.repeat(np.linspace(0, 1, 6), 3)
    model = DeepGP(1, hidden_dims=(), num_inducing=16, kernel="matern52").fit(x, x**2, epochs=300, seed=0)
    prediction = model.predict(x)
    assert (prediction.variance > 0).all() and np.abs(prediction.mean - x**2).max() < 0.02
    assert model.log_density(x, x**2).kind == "exact"


def test_latent_inputs_follow_two_branches():
    x, branch = RNG.uniform(-1, 1, 400), RNG.choice([-1, 1], 400)
    model = small(latent_inputs=1, num_inducing=24).fit(
        x, x / 2 + branch + 0.1 * RNG.normal(size=400), epochs=400, seed=0
    )
    left, middle, right = model.log_density(np.zeros(3), [-1, 0, 1], seed=0).values
    assert min(left, right) > middle + 1.5
    assert (np.abs(model.predict([0.0], num_samples=500).sample(500, seed=0)) > 0.5).mean() > 0.85


@pytest.mark.parametrize(("likelihood", "classes"), [("bernoulli", 2), ("categorical", 3)])
def test_classification(likelihood, classes):
    y = (X[:, 0] * 4).astype(int) % classes
    model = small(likelihood=likelihood).fit(X, y, epochs=200, seed=0)
    probs = model.predict(X, num_samples=500).probs
    probs = np.stack([1 - probs, probs], 1) if classes == 2 else probs
    assert (probs.argmax(1) == y).mean() > 0.93
    np.testing.assert_allclose(
        np.exp(model.log_density(X, y, seed=0).values), probs[np.arange(200), y], atol=0.08
    )


def test_outputs_share_layers_and_may_be_missing():
    y = pd.DataFrame({"often": Y, "seldom": np.where(np.arange(200) < 25, -Y, np.nan)})
    model = small(1, 2).fit(pd.DataFrame({"x": X[:, 0]}), y, epochs=200, seed=0)
    mean = model.predict(pd.DataFrame({"x": X[:, 0]})).mean
    assert list(mean.columns) == ["often", "seldom"] and np.abs(mean["seldom"] + Y).mean() < 1.5
    assert model.log_density(X[:1], [[np.nan, np.nan]]).values[0] == pytest.approx(0, abs=1e-6)
    with pytest.raises(ValueError, match="row 0, column 0.*inputs can be missing only"):
        model.predict([[np.nan]])


def test_losses_equal_or_exceed_pyros_monte_carlo_bound():
    x, y = torch.tensor(X[:20]), torch.tensor(Y[:20])
    model = DeepGP.from_data(X, Y, num_inducing=6, latent_inputs=1)
    expected = Trace_ELBO(4000, max_plate_nesting=1, vectorize_particles=True).loss(
        model.model, model.guide, x, y, num_data=200
    )
    with torch.no_grad():
        elbo, one, many = (
            np.mean([loss(model.model, model.guide, x, y, num_data=200) for _ in range(repeats)])
            for loss, repeats in [(ELBO(2000), 1), (ImportanceWeighted(1), 200), (ImportanceWeighted(50), 10)]
        )
    assert (
        elbo == pytest.approx(expected, rel=0.01) and one == pytest.approx(expected, rel=0.02) and many < elbo
    )


def test_it_is_a_plain_pyro_program():
    model, x, y = DeepGP.from_data(X, Y, num_inducing=8), torch.tensor(X), torch.tensor(Y)
    svi = pyro.infer.SVI(model.model, model.guide, pyro.optim.Adam({"lr": 0.01}), Trace_ELBO())
    losses = [svi.step(x, y) for _ in range(80)]
    assert np.mean(losses[-20:]) < np.mean(losses[:20])
    draws = Predictive(model.model, guide=model.guide, num_samples=50)(x)["obs"]
    assert (draws.mean(0)[:, 0] - y).abs().mean() < 2


def test_kernels_with_priors_and_constraints_are_saved(tmp_path):
    matern = kernels.MaternKernel(1.5, lengthscale_prior=priors.LogNormalPrior(0.0, 1.0))
    periodic = kernels.PeriodicKernel(period_length_constraint=constraints.Interval(1.0, 5.0))
    model = small(kernel=kernels.ScaleKernel(matern * periodic) + kernels.LinearKernel()).fit(
        X, Y, epochs=3, seed=0
    )
    model.save(tmp_path / "model")
    results = [
        m.predict(X[:5], num_samples=3).quantile(0.3) for m in (model, ppdeep.load(tmp_path / "model"))
    ]
    np.testing.assert_array_equal(*results)


def test_predictions_make_no_tensor_on_the_default_device(fitted):
    with torch.device("meta"):
        results = fitted.predict(X[:3]).quantile(0.5), fitted.sample_functions(X[:3])
    assert all(np.isfinite(result).all() for result in results)


def test_starting_values_set_by_hand_keep_the_scaling(tmp_path):
    kernel = kernels.ScaleKernel(kernels.RBFKernel(), outputscale_prior=priors.UniformPrior(0.1, 3.0))
    model = small(hidden_dims=(), kernel=kernel)
    layer = model.layers[0]
    layer.kernel.outputscale, layer.kernel.base_kernel.lengthscale = 1.0, 0.7
    layer.inducing_points.data = torch.linspace(-2, 2, 12)[:, None]
    nn.init.constant_(model.likelihood.log_noise, -0.5)
    model.fit(X + 500, Y, epochs=3).save(tmp_path / "model")
    assert np.abs(ppdeep.load(tmp_path / "model").predict(X + 500).mean - Y).mean() < Y.std() / 1.5
