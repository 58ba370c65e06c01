import numpy as np
import pyro.distributions as dist
import pytest
import scipy.stats
import torch
from pyro.infer import Trace_ELBO
from sklearn.datasets import load_diabetes

import ppdeep
from ppdeep import GPLVM, DeepGPLVM
from ppdeep.infer import ELBO
from ppdeep.models import gplvm_bounds
from ppdeep.nn import Gaussian
from ppdeep.nn.gp.psi import psi_statistics

RNG = np.random.default_rng(0)
T = RNG.uniform(-1.5, 1.5, 140)
CURVE = np.stack([T, np.sin(T), T**2 / 2, np.tanh(2 * T), np.cos(T)], 1) + 0.03 * RNG.normal(size=(140, 5))
X, FRESH = CURVE[:100], CURVE[100:]
HOLED = np.where(RNG.random(X.shape) < 0.2, np.nan, X)


@pytest.fixture(scope="module")
def fitted():
    return GPLVM(5, 3, num_inducing=12).fit(X, epochs=400, seed=0)


def test_a_spare_dimension_switches_off_and_unseen_rows_land_on_the_curve(fitted):
    (relevances,) = fitted.relevances()
    assert relevances.min() < 0.02 * relevances.max()
    seen, unseen = (fitted.transform(x) * relevances.sqrt().numpy() for x in (X, FRESH))
    nearest = ((unseen[:, None] - seen) ** 2).sum(-1).argmin(1)
    assert np.abs(T[nearest] - T[100:]).max() < 0.15


def test_unseen_rows_get_their_own_posteriors(fitted):
    column = fitted.relevances()[0].argmax()
    np.testing.assert_allclose(
        fitted.transform(FRESH[:1])[0, column], fitted.transform(FRESH)[0, column], atol=0.02
    )
    np.testing.assert_array_equal(fitted.transform(X[::-1]), fitted.transform(X)[::-1])
    with pytest.raises(ValueError, match="training rows only"):
        fitted.bound(FRESH)
    halved = np.where([True, False, False, False, True], np.nan, FRESH)
    assert np.abs(fitted.impute(halved, seed=0) - FRESH).max() < 0.25


@pytest.mark.parametrize("guide", ["free_form", "point"])
def test_density_of_unseen_rows_equals_quadrature(guide):
    t = np.random.default_rng(1).normal(size=(110, 2))
    sheet = np.c_[np.sin(t), t**2] + 0.05 * np.random.default_rng(2).normal(size=(110, 4))
    model = GPLVM(4, 2, 20, guide=guide).fit(sheet[:100], epochs=300, seed=0)
    reach = 1.3 * model.latents.table.locs[0].abs().amax(0).detach()
    axes = [torch.linspace(-r, r, 1200) for r in reach]
    z = torch.cartesian_prod(*axes)
    with torch.no_grad():
        cells = model.likelihood.integrated(*model.layers[0].marginal().moments(z), "density")
        joint = cells.log_prob(torch.tensor(sheet[101:106])[:, None]) + dist.Normal(0, 1).log_prob(z).sum(1)
    exact = (joint.logsumexp(1) + (2 * reach / 1199).log().sum()).numpy()
    errors = np.abs(model.log_density(sheet[101:106], seed=0).values - exact)
    assert errors.max() < 0.25


def test_a_refused_fit_leaves_the_table_alone(fitted):
    with pytest.raises(ValueError, match="epochs"):
        fitted.fit(FRESH, epochs=-1)
    assert len(fitted.latents.table.features) == len(X)


def test_collapsed_bound_equals_the_formula_of_titsias_and_lawrence():
    model = (
        GPLVM.from_data(X, latent_dim=2, num_inducing=6, likelihood=Gaussian(shared=True))
        .double()
        .fit(X, epochs=5)
    )
    layer, table, likelihood = model.layers[0], model.latents.table, model.likelihood
    loc, spread, z = table.locs[0], (2 * table.log_scales[0]).exp(), layer.inducing_points
    variance, beta = layer.kernel.outputscale, likelihood.noise()[0] ** -2
    first, second = psi_statistics(loc, spread, z, variance, layer.kernel.base_kernel.lengthscale[0])
    gram, y = (
        layer.kernel(z).to_dense() + 1e-6 * variance * torch.eye(6),
        likelihood.features(torch.tensor(X)),
    )
    w = beta * torch.eye(100) - beta**2 * first @ torch.linalg.solve(beta * second + gram, first.T)
    each = 100 * (beta / (2 * torch.pi)).log() + gram.logdet() - (beta * second + gram).logdet()
    each = each - beta * (100 * variance - torch.linalg.solve(gram, second).trace())
    kl = 0.5 * (loc**2 + spread - spread.log() - 1).sum()
    exact = 0.5 * (5 * each - (y.T @ w @ y).trace()) - kl - 100 * likelihood.spread.log().sum()
    assert model.bound(X).total == pytest.approx(exact.item(), abs=1e-3)
    loss = gplvm_bounds.ClosedFormBound()(model.model, model.guide, torch.tensor(X))
    parameters = [loc, z, likelihood.log_noise, layer.kernel.raw_outputscale]
    torch.testing.assert_close(
        *(torch.autograd.grad(v, parameters) for v in (loss, -exact)), rtol=1e-4, atol=1e-3
    )


@pytest.mark.parametrize("guide", ["free_form", "point"])
@pytest.mark.parametrize("inducing_guide", ["shared", "full"])
def test_closed_form_terms_equal_the_programs_own(guide, inducing_guide):
    model = DeepGPLVM(5, (3, 2), 8, guide=guide, inducing_guide=inducing_guide).fit(HOLED, epochs=10, seed=0)
    closed = model.bound(HOLED)
    with torch.no_grad():
        sampled = gplvm_bounds.sampled(model, model._rows(model._tables([HOLED])), 1000)
    assert vars(sampled) == pytest.approx(vars(closed), abs=2.0)
    elbo = Trace_ELBO(1000, max_plate_nesting=1, vectorize_particles=True)
    assert -elbo.loss(model.model, model.guide, torch.tensor(HOLED)) == pytest.approx(closed.total, abs=4.0)


def test_amortized_bound_sums_to_the_loss():
    model = DeepGPLVM(5, (3, 2), 8, guide="rank_one").fit(X, epochs=20, seed=0)
    with torch.no_grad():
        assert model.bound(X, num_samples=1000).total == pytest.approx(
            -ELBO(1000)(model.model, model.guide, torch.tensor(X)), abs=2
        )


def test_the_default_guide_suits_the_data():
    guides = [GPLVM.from_data(x, num_inducing=4).arguments["guide"] for x in (X, np.tile(X, (30, 1)), X > 0)]
    assert guides == ["free_form", "amortized", "amortized"]


def test_a_second_fit_takes_other_rows(tmp_path):
    model = GPLVM(5, 1, num_inducing=12).fit(X, epochs=100, seed=0).fit(FRESH, epochs=20, seed=0)
    assert abs(scipy.stats.spearmanr(model.transform(FRESH)[:, 0], T[100:]).statistic) > 0.99
    model.save(tmp_path / "model")
    for into in (None, GPLVM(5, 1, num_inducing=12)):
        assert ppdeep.load(tmp_path / "model", into).bound(FRESH) == model.bound(FRESH)


def test_sampling_from_a_chosen_layer():
    model = DeepGPLVM(5, (2, 1), 12, guide="free_form").fit(X, epochs=200, seed=0)
    for layer in (1, 2):
        assert (
            np.abs(model.sample(latents=model.transform(X, layer=layer), layer=layer, seed=0) - X).mean()
            < 0.12
        )
    assert model.log_density(FRESH[:10], seed=0).mean() > 3


COUNTS = RNG.poisson(np.exp(X + 1))
DATA = {
    "student_t": X,
    "bernoulli": X > 0.3,
    "categorical": np.digitize(X, [-0.3, 0.6]),
    "poisson": COUNTS,
    "negative_binomial": COUNTS,
    "grey_levels": np.round(128 + 60 * X),
}


@pytest.mark.parametrize("likelihood", DATA)
def test_every_likelihood_learns_to_impute(likelihood):
    x = np.where(np.isnan(HOLED), np.nan, DATA[likelihood])
    guide = "free_form" if likelihood in ("bernoulli", "poisson") else "auto"
    model = GPLVM(5, 1, 8, likelihood=likelihood, guide=guide).fit(x, epochs=120, seed=0)
    error, blind = (
        ((guess - DATA[likelihood]) ** 2).sum()
        for guess in (model.impute(x, seed=0), np.where(np.isnan(x), np.nanmedian(x, 0), x))
    )
    assert error < 0.9 * blind


@pytest.mark.parametrize("guide", ["point", "free_form", "flow"])
def test_other_priors_and_kernels(guide):
    model = DeepGPLVM(5, (2, 1), 8, "matern32", prior=dist.Beta(2.0, 2.0), guide=guide).fit(
        X, epochs=30, seed=0
    )
    embedded = model.transform(CURVE[95:105])
    assert model.history["loss"][-1] < model.history["loss"][0] and ((embedded > 0) & (embedded < 1)).all()


def test_unseen_rows_find_a_thin_posterior_far_from_their_neighbours():
    x = load_diabetes().data[:130, [2, 4, 5, 6, 8]]  # one column all but follows from three others
    model = GPLVM(5, 4, 20).fit(x[:100], epochs=400, seed=0)
    first, second = (model.log_density(x[100:], seed=seed) for seed in (0, 1))
    assert np.quantile(first.ess, 0.1) > 100 and np.abs(first.values - second.values).mean() < 0.2
