"""The deep density model's known cases, its awkward columns, and its penalties."""

import copy
import math
from functools import cache

import matplotlib
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import integrate, stats
from torch.autograd.functional import jacobian

import ppdeep
from ppdeep import DDM
from ppdeep.distributions import LogitBeta
from ppdeep.distributions.deep_density import encode
from ppdeep.infer import DensityPenalties, adam, penalties
from ppdeep.nn.clusters import Clusters

matplotlib.use("agg")
_t = np.random.default_rng(0).normal(size=(1000, 2))
BANANA = np.stack([_t[:, 0], 0.5 * _t[:, 0] ** 2 + 0.3 * _t[:, 1]], 1)
BANANA_ENTROPY = math.log(2 * math.pi * math.e * 0.3)
MARGINALS = [dist.Normal(3.0, 2.0), dist.Beta(0.015, 0.8), dist.Gamma(2.0, 1.0), dist.StudentT(4.0)]


def shaken(model, size=0.15):
    for parameter in model.parameters():
        parameter.data += size * torch.randn_like(parameter)
    return model


@cache
def _banana():
    return DDM(2, depth=3).fit(BANANA, epochs=30, seed=0)


def mass(model, reach=9.0, count=500):
    """By quadrature on a grid that widens in the tails."""
    steps = np.linspace(-reach, reach, count)
    axis, widths = 0.5 * np.sinh(steps), 0.5 * np.cosh(steps) * (steps[1] - steps[0])
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    return np.exp(model.log_density(grid).values) @ np.outer(widths, widths).ravel()


@pytest.mark.parametrize("marginal", MARGINALS, ids=str)
def test_the_density_integrates_to_one_and_is_finite_everywhere(marginal):
    model = shaken(DDM(2, depth=2, marginal=marginal), 0.05)
    assert mass(model, count=900) == pytest.approx(1, abs=0.005)
    if not isinstance(marginal, dist.Gamma):  # whose logarithm has a tail too thin for any float
        assert np.isfinite(model.log_density([[1e308, -1e308], [0, 5e-324], [-1e30, 1]]).values).all()


def test_the_original_has_mass_of_at_most_one_and_says_so():
    model = DDM(2, depth=2, architecture="sigmoid").fit(BANANA, epochs=10, seed=0)
    assert 0.1 < mass(model) < 1.001 and model.log_density(BANANA).kind == "lower_bound"
    with pytest.raises(NotImplementedError, match="DensityPenalties"):
        model().log_prob(torch.zeros(2))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"architecture": "sigmoid", "depth": 2},
        {"bounds": ((-3, -3, -math.inf), (3, math.inf, 3))},
        {"architecture": [dist.transforms.spline_coupling(3), dist.transforms.affine_coupling(3)]},
    ],
)
def test_the_log_determinant_equals_autograds(options):
    layers, x = shaken(DDM(3, **options)).double()().layers, torch.tensor([0.3, -1.2, 2.0]).double()
    expected = jacobian(lambda x: encode(layers, x)[0], x).slogdet().logabsdet
    torch.testing.assert_close(encode(layers, x)[1], expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-4), (torch.float64, 1e-11)])
def test_the_bijection_inverts_to_float_precision_and_gives_the_density(dtype, tolerance):
    fn, x = shaken(DDM(3, depth=3, marginal=dist.Beta(2.0, 3.0))).to(dtype)(), torch.randn(500, 3).to(dtype)
    z = fn.bijection.inv(x)
    assert 0 < z.min() < z.max() < 1
    assert (fn.bijection(z) - x).abs().quantile(0.99) < tolerance
    built = dist.TransformedDistribution(fn.marginal.to_event(1), fn.bijection)
    torch.testing.assert_close(built.log_prob(x).median(), fn.log_prob(x).median(), atol=1e-3, rtol=0)


def test_sharp_units_are_inverted_too():
    warp = shaken(ppdeep.nn.invertible.Warp(20), 0.8).double()
    y = torch.randn(2000, 20).double() * torch.logspace(-1, 4, 2000)[:, None]
    with torch.no_grad():
        torch.testing.assert_close(warp.encode(warp.decode(y))[0], y, atol=1e-9, rtol=1e-9)


def test_draws_carry_the_gradient_of_the_inverse():
    model = shaken(DDM(2, depth=1)).double()
    parameter = model.stages[0][2].log_slopes

    def draw(step=0.0):
        torch.manual_seed(0)
        parameter.data[3] += step
        return model().rsample((5,)).sum()

    slope = torch.autograd.grad(draw(), parameter)[0][3]
    torch.testing.assert_close(slope, (draw(1e-6) - draw(-2e-6)) / 2e-6)


def test_a_sparse_beta_stays_in_logits():
    fn = LogitBeta(torch.tensor(0.015), torch.tensor(0.8))
    logits = fn.sample((5000,)).double()
    assert logits.isfinite().all() and logits.median() < -40
    assert stats.kstest(logits.sigmoid(), stats.beta(0.015, 0.8).cdf).pvalue > 0.01
    expected = stats.beta.logpdf(0.25, 0.015, 0.8) + math.log(0.25 * 0.75)
    assert fn.log_prob(torch.tensor(0.25).logit()).item() == pytest.approx(expected, abs=1e-5)


def test_likelihood_training_finds_a_curved_density():
    assert _banana().log_density(BANANA).mean() == pytest.approx(-BANANA_ENTROPY, abs=0.1)


# The mixture layer


def _clustered(count, seed):
    """Three flat clusters in six dimensions, and each row's true log-density."""
    shapes, random = np.random.default_rng(0), np.random.default_rng(seed)
    parts = [
        stats.multivariate_normal(shapes.normal(size=6), root @ root.T + 0.05**2 * np.eye(6))
        for root in shapes.normal(size=(3, 6, 2))
    ]
    x = random.permutation(np.concatenate([part.rvs(count // 3, random) for part in parts]))
    return x, np.log(np.mean([part.pdf(x) for part in parts], 0))


def test_a_default_fit_of_few_clustered_rows_is_near_the_truth():
    x, truth = _clustered(600, 1)
    model = DDM(6).fit(_clustered(150, 0)[0], seed=0)
    assert truth.mean() - 1.2 < model.log_density(x).mean() < truth.mean() + 0.1
    assert DDM.from_data(np.resize(x, (10_001, 6))).clusters is None


def test_copies_of_rows_do_not_make_the_mixture_learn_them_by_heart():
    x, new = np.split(np.random.default_rng(0).normal(size=(1100, 5)), [100])
    model = DDM(5).fit(np.repeat(x, 10, 0), epochs=1, seed=0)
    assert model.log_density(new).mean() > stats.norm.logpdf(new).sum(1).mean() - 0.8


def test_a_few_more_rows_replace_the_mixture_only_if_it_does_not_suit_them():
    (x, _), (new, _) = _clustered(300, 0), _clustered(300, 1)
    model = DDM(6).fit(x, epochs=1, seed=0)
    before = model.log_density(new).mean()
    model.fit(new[:12], epochs=1, optimizer=ppdeep.infer.adam(1e-9))
    assert model.log_density(new).mean() == pytest.approx(before, abs=1e-3)
    model.fit(new[:60] + 3, epochs=1, optimizer=ppdeep.infer.adam(1e-9))
    assert model.log_density(new + 3).mean() > model.log_density(new).mean()


def test_an_unseeded_fit_ends_as_its_finished_checkpoint_did(tmp_path):
    x = _clustered(90, 0)[0]
    first, again = (DDM(6).fit(x, epochs=2, checkpoint=tmp_path / "fit").log_density(x) for _ in range(2))
    assert np.array_equal(first.values, again.values)


def test_a_single_row_is_likely_under_its_own_fit():
    row = np.array([[1.0, 2.0, 3.0]])
    assert DDM(3).fit(row, epochs=2, seed=0).log_density(row).mean() > 0


def test_the_mixture_layer_has_the_mixtures_density_and_normal_codes():
    layer = Clusters(6, 20).double()
    layer.start(torch.tensor(_clustered(300, 0)[0]))
    x, roots = layer.sample((4000,)), layer.maps[..., :-1].inverse()
    parts = dist.MultivariateNormal(-(roots @ layer.maps[..., -1:])[..., 0], scale_tril=roots.tril())
    expected = (parts.log_prob(x[:, None]) + layer.weights.log()).logsumexp(1)
    torch.testing.assert_close(layer.log_prob(x), expected)
    z, log_det = layer.encode(x)
    assert min(stats.kstest(column, "norm").pvalue for column in z.T) > 1e-3
    assert (z.T.cov() - torch.eye(6)).abs().max() < 0.08
    for row in (0, 1):
        slopes = jacobian(lambda x: layer.encode(x)[0], x[row])
        torch.testing.assert_close(slopes.slogdet().logabsdet, log_det[row])
        torch.testing.assert_close(jacobian(layer.decode, z[row]), slopes.inverse(), atol=1e-5, rtol=1e-5)
    far = torch.randn(200, 6).double() * torch.logspace(-1, 2, 200)[:, None]
    torch.testing.assert_close(layer.encode(layer.decode(far))[0], far, atol=1e-5, rtol=1e-6)


def test_with_a_mixture_the_density_integrates_to_one_and_is_finite_everywhere():
    extremes = [[1e308, -1e308], [0, 5e-324], [-1e30, 1]]
    assert _banana().clusters and mass(_banana()) == pytest.approx(1, abs=0.005)
    assert np.isfinite(np.c_[_banana().log_density(extremes).values, _banana().transform(extremes)]).all()


# Awkward columns


def test_ties_constants_copies_and_heavy_tails_do_not_run_off():
    random = np.random.default_rng(0)
    normal = random.normal(size=800)
    columns = [random.integers(0, 4, 800), np.full(800, 7.0), normal, normal, random.standard_cauchy(800)]
    x = np.stack([*columns, np.maximum(random.normal(size=800), 0)], 1)
    model = DDM(6, depth=2).fit(x[:600], epochs=150, seed=0)
    step = model.likelihood.step.numpy()
    assert step[0] == 1
    # A cell that is spread over its step cannot have more density than 1 / step.
    ceiling = (
        -math.log(4) - math.log(step[1] * step[2]) - 1.42 - math.log(4 * math.pi) - 0.5 * math.log(step[5])
    )
    assert ceiling - 4 < model.log_density(x[600:]).mean() < ceiling + 1
    assert np.abs(np.median(model.sample(1000, seed=0), 0)[1] - 7) < 0.02


def test_bounded_columns_hold_their_mass_and_their_samples():
    x = np.random.default_rng(0).beta(0.6, 2.0, (500, 1)).round(3)
    model, grid = DDM(1, depth=1, bounds=(0, 1)).fit(x, epochs=30, seed=0), np.linspace(0, 1, 5001)[:, None]
    assert 0.97 < integrate.trapezoid(np.exp(model.log_density(grid).values), grid[:, 0]) < 1.001
    drawn = model.sample(2000, seed=0)
    assert 0 <= drawn.min() < drawn.max() <= 1
    with pytest.raises(ValueError, match="1.5 at row 0.*within the bounds"):
        model.log_density([[1.5]])


def test_grey_levels_get_a_probability_mass():
    x = np.random.default_rng(0).choice(4, (1000, 1), p=[0.5, 0.1, 0.1, 0.3]).astype("uint8")
    model = DDM(1, depth=2, levels=4).fit(x, epochs=30, seed=0)
    masses = np.exp(model.log_density(np.arange(4)[:, None], num_samples=20_000, seed=0).values)
    drawn = model.sample(10_000, seed=0)
    assert masses.sum() == pytest.approx(1, abs=0.02) and drawn.dtype == np.uint8
    np.testing.assert_allclose(np.bincount(drawn[:, 0]) / 10_000, masses, atol=0.02)
    assert (
        0 < model.log_density(x, seed=0).bits_per_dim(1) - stats.entropy(np.bincount(x[:, 0]), base=2) < 0.12
    )


# The penalties


def integrated_divergence(ours, target):
    return integrate.quad(
        lambda z: (ours.pdf(z) - target.pdf(z)) * (ours.logpdf(z) - target.logpdf(z)), 0, 1
    )[0]


def test_each_penalty_against_a_direct_computation():
    model = shaken(DDM(5, depth=1, marginal=dist.Beta(2.0, 3.0), architecture="sigmoid", bounds=(0, 1)), 0.03)
    x, layer = 0.3 + 0.4 * torch.rand(12, 5), model.stages[0][0]
    with torch.no_grad():
        terms, u = DensityPenalties().terms(model(), x), model.likelihood.encode(x)[0].sigmoid()
        up, down = (matrix.numpy() for matrix in layer.matrices())
        z = ((u - 0.5) @ torch.tensor(up).T + 4 * layer.up_bias).sigmoid()
        restored = ((z - 0.5) @ torch.tensor(down).T + 4 * layer.down_bias).sigmoid()
    torch.testing.assert_close(model.transform(x), z)

    def divergence(values):
        mean, total = values.mean(), values.mean() * (1 - values.mean()) / values.var() - 1
        return integrated_divergence(stats.beta(mean * total, (1 - mean) * total), stats.beta(2, 3))

    expected = np.mean([np.mean([divergence(v) for v in side]) for side in (z.numpy(), z.numpy().T)])
    assert terms["divergence"].item() == pytest.approx(expected, rel=1e-3)
    assert terms["invertibility"].item() == pytest.approx(
        np.log([np.linalg.cond(up), np.linalg.cond(down)]).mean(), rel=1e-4
    )
    misfit = torch.distributions.kl_divergence(dist.Bernoulli(u), dist.Bernoulli(restored)).sum(1)
    torch.testing.assert_close(terms["reconstruction"], misfit)
    torch.testing.assert_close(-terms["likelihood"].double(), model.log_density(x).values, atol=1e-5, rtol=0)
    weights = dict(zip(penalties.TERMS, (2.0, 3.0, 5.0, 7.0), strict=True))
    total = sum(weight * terms[name].mean() for name, weight in weights.items())
    torch.testing.assert_close(DensityPenalties(**weights)(model.model, model.guide, x), 12 * total)


def test_large_matrices_get_their_condition_by_power_iteration():
    values = torch.linspace(1, 2, 200)
    values[0], values[-1] = 0.1, 9.0
    matrix = torch.linalg.qr(torch.randn(200, 200)).Q * values @ torch.linalg.qr(torch.randn(200, 200)).Q
    assert penalties.log_condition(matrix).item() == pytest.approx(math.log(90), abs=1e-3)


def test_the_target_is_annealed():
    start, end = (DDM(2, 1, dist.Beta(*pair), "sigmoid") for pair in [(1.0, 1.0), (0.1, 0.8)])
    loss, x = DensityPenalties(anneal_from=(1, 1), anneal_steps=3), torch.tensor(BANANA)
    found = [loss(end.model, end.guide, x) for _ in range(4)]
    torch.testing.assert_close(
        [found[0], found[3]], [DensityPenalties()(m.model, m.guide, x) for m in (start, end)]
    )


@pytest.mark.parametrize("architecture", ["sigmoid", "onto"])
def test_pretraining_and_penalties_match_the_marginal_and_fill_the_history(architecture):
    model = DDM.from_data(BANANA, depth=2, marginal=dist.Beta(2.0, 5.0), architecture=architecture)

    options = {"loss": DensityPenalties(likelihood=0.1), "optimizer": adam(0.01), "seed": 0}
    model.pretrain(BANANA, epochs=8, **options).fit(BANANA, epochs=15, **options)
    z, target = model.transform(BANANA), stats.beta(2, 5)
    np.testing.assert_allclose([z.mean(0), z.std(0)], [[target.mean()] * 2, [target.std()] * 2], atol=0.02)
    terms = model.history.to_frame()[list(penalties.TERMS)]
    np.testing.assert_allclose(terms @ [10, 1, 1, 0.1], model.history["loss"], rtol=1e-4)


# Diagnostics, and other programs


@pytest.mark.parametrize("marginal", [None, dist.Beta(0.5, 3.0)], ids=str)
def test_the_entropy_identity_holds_for_a_gaussian(marginal):
    covariance = np.array([[4, 1.8], [1.8, 1]])
    x = np.random.default_rng(0).multivariate_normal([0, 0], covariance, 10_000)
    found = ppdeep.diagnostics.entropy(DDM(2, 1, marginal, hidden_dim=0), x)  # its map leaves columns apart
    assert found.dependence == pytest.approx(-0.5 * math.log(1 - 0.81), abs=0.03)
    assert found.total == pytest.approx(stats.multivariate_normal(cov=covariance).entropy(), abs=0.05)


def test_a_fitted_models_codes_follow_the_target():
    assert ppdeep.diagnostics.entropy(_banana(), BANANA).total == pytest.approx(BANANA_ENTROPY, abs=0.15)
    for line in ppdeep.diagnostics.plot_marginals(_banana(), BANANA).lines[:2]:
        np.testing.assert_allclose(*line.get_data(), atol=0.35)  # three standard errors at the ends
    plain = DDM(2, depth=3, num_components=0).fit(BANANA, epochs=30, seed=0)
    for line in ppdeep.diagnostics.plot_marginals(plain, BANANA).lines[:2]:
        np.testing.assert_allclose(*line.get_data(), atol=0.25)


@pytest.mark.parametrize(
    ("family", "options"), [(ppdeep.DLGM, {"latent_dims": 2}), (ppdeep.GPLVM, {"latent_dim": 2})]
)
def test_it_is_a_prior_that_is_copied_and_saved(family, options, tmp_path):
    prior = copy.deepcopy(_banana()).requires_grad_(False)
    model = family(2, prior=prior, **options).fit(BANANA[:100], epochs=5, seed=0)
    model.save(tmp_path / "model")
    z = torch.tensor(BANANA[:5]).float()
    torch.testing.assert_close(ppdeep.load(tmp_path / "model").prior().log_prob(z), prior().log_prob(z))
    assert np.isfinite(model.log_density(BANANA[:3], num_samples=50).values).all()
    assert model.prior.distribution is not prior and np.isfinite(model.sample(3)).all()


def test_it_is_a_likelihood():
    noise = copy.deepcopy(_banana()).requires_grad_(False)

    def model(x):
        loc = pyro.sample("loc", dist.Normal(torch.zeros(2), 5.0).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample(
                "obs", dist.TransformedDistribution(noise(), dist.transforms.AffineTransform(loc, 1.0)), obs=x
            )

    guide = pyro.infer.autoguide.AutoDelta(model, init_loc_fn=pyro.infer.autoguide.init_to_mean)
    ppdeep.fit(model, guide, BANANA[:200] + [0.5, -1], epochs=150, optimizer=adam(0.05), seed=0)
    torch.testing.assert_close(guide.median()["loc"], torch.tensor([0.5, -1]), atol=0.1, rtol=0)


def test_a_sentinel_value_is_not_taken_for_the_resolution():
    x = np.where(np.arange(1000) % 5 < 3, 0, 100 + 2 * _t[:, 0])[:, None]
    assert DDM.from_data(x, depth=1).likelihood.step < 1


def test_own_transforms_are_trained_and_saved_whole(tmp_path):
    def make():
        parts = dist.transforms
        composed = parts.ComposeTransform([parts.spline(5), parts.affine_coupling(5)])
        return DDM(
            5,
            marginal=dist.Normal(100.0, 0.1),
            architecture=[composed, parts.permute(5), parts.affine_autoregressive(5).inv],
        )

    model, x = make(), torch.randn(300, 5)
    before = copy.deepcopy(model.stages.state_dict())
    model.fit(x, epochs=10, seed=0).save(tmp_path / "model")
    assert sum(not torch.equal(before[key], value) for key, value in model.stages.state_dict().items()) >= 12
    torch.testing.assert_close(
        ppdeep.load(tmp_path / "model", into=make()).log_density(x).values, model.log_density(x).values
    )
    assert model.log_density(x).mean() > -11
    with pytest.raises(ValueError, match="Planar has no inverse"):
        DDM(2, architecture=[dist.transforms.planar(2)])


def test_an_outlier_is_never_the_likeliest_row():
    model = DDM.from_data(_t, depth=1, marginal=dist.Gamma(0.1, 1.0))
    assert (model.log_density([[-1e9, 0], [1e30, 0]]).values < -30).all()


def test_mixed_bounds_in_float32_and_in_a_prior():
    x = np.abs(_t[:200] / 20).clip(max=0.1).astype("float32")
    model = DDM(2, 1, bounds=([0, 0], [0.1, None])).fit(x, epochs=1, seed=0)
    assert np.isfinite(model.log_density(model.sample(2000, seed=0)).values).all()
    dlgm = ppdeep.DLGM(2, 2, prior=model).fit(BANANA[:100], epochs=1, seed=0)
    assert (dlgm.transform(BANANA[:9]) > -1e-3).all()


def test_a_skewed_marginal_does_not_shift_the_samples_of_many_correlated_columns():
    x = torch.randn(3000, 1) + 0.3 * torch.randn(3000, 100)
    model = ppdeep.DDM(100, 2, dist.Beta(0.5, 3.0)).fit(x, epochs=1, seed=0)
    brightness = model.sample(2000, seed=0).mean(1)
    assert abs(brightness.mean()) < 0.4


def test_as_a_learned_prior_it_keeps_both_latents_of_a_curve():
    torch.manual_seed(3)
    t = torch.randn(3000)
    x = torch.stack([t, 0.5 * t**2 - 1 + 0.3 * torch.randn(3000)], 1) @ torch.randn(2, 5) + 0.3 * torch.randn(
        3000, 5
    )
    model = ppdeep.DLGM(5, 2, "linear", prior=ppdeep.DDM(2, depth=2)).fit(x[:2500], epochs=30, seed=0)
    best_gaussian = dist.MultivariateNormal(x.mean(0), x.T.cov()).log_prob(x[2500:]).mean()
    assert model.log_density(x[2500:], num_samples=100, seed=0).mean() > best_gaussian + 0.3
