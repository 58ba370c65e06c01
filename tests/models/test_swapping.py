"""Every family with each of its guides, priors and losses: it trains, saves and loads, or says why not."""

import copy
import pickle
from functools import partial

import gpytorch
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from families import BITS, CASES, REAL, SUPERVISED, assert_same, fitted, outputs, weights
from pyro.infer import Trace_ELBO, TraceMeanField_ELBO, autoguide
from pyro.infer.autoguide import AutoDelta, AutoLowRankMultivariateNormal, AutoMultivariateNormal, AutoNormal
from scipy.stats import multivariate_normal

import ppdeep
from ppdeep import infer, nn

ALL = CASES | SUPERVISED
HEADS = ["diagonal", "rank_one", "full", "flow", nn.FlowGuide(depth=2, width=8)]
AUTO = [AutoNormal, AutoDelta, AutoLowRankMultivariateNormal]
GUIDES = {
    "DLGM": [*HEADS, "ladder", *AUTO],
    "DLGM of GPs": ["ladder", "flow", AutoNormal],
    "GPLVM": ["free_form", "point", *HEADS, *AUTO],
    "DeepGPLVM": ["free_form", "point", "rank_one", AutoNormal],
    "DeepGP": ["full", "natural", "shared", "diagonal", "point", *AUTO, AutoMultivariateNormal],
    "SigmoidBeliefNet": ["linear", "mlp"],
}
REALS = ["mixture", dist.Laplace(0.0, 1.0), dist.Gamma(2.0, 2.0), ppdeep.DDM(2, 1)]
PRIORS = {
    "DLGM": [*REALS, "vamp"],
    "GPLVM": REALS[:3],
    "DeepGPLVM": REALS[:3],
    "SigmoidBeliefNet": ["autoregressive", dist.Bernoulli(0.3)],
}
BOUNDS = [infer.ELBO, infer.ImportanceWeighted, Trace_ELBO, TraceMeanField_ELBO, infer.ReweightedWakeSleep]
CHAINS = [infer.ContrastiveDivergence, infer.PersistentContrastiveDivergence, infer.ParallelTempering]
LOSSES = {
    **dict.fromkeys(["DLGM", "GPLVM", "DeepGPLVM", "DeepGP"], BOUNDS),
    "SigmoidBeliefNet": [infer.WakeSleep, infer.ReweightedWakeSleep, infer.VIMCO, infer.NVIL, Trace_ELBO],
    "RBM": [*CHAINS, infer.ELBO],
    "DBM": CHAINS,
    "DBN": [infer.UpDown],
    "DDM": [infer.ELBO, infer.DensityPenalties, Trace_ELBO],
}


def label(value):
    return value if isinstance(value, str) else getattr(value, "__name__", type(value).__name__)


def pairs(table):
    return [(family, choice) for family, choices in table.items() for choice in choices]


def assert_trains_saves_and_loads(case, path, loss=None, **options):
    model = case.family.from_data(*case.arrays(lambda x: x[:60]), **case.options | options)
    before = weights(model)
    model.fit(*case.arrays(lambda x: x[:60]), epochs=2, loss=loss, seed=0).save(path)
    assert any(not torch.equal(before[name], tensor) for name, tensor in weights(model).items())
    results = outputs(model)
    assert all(np.isfinite(result).all() for result in results)
    assert_same(outputs(ppdeep.load(path)), results)


@pytest.mark.parametrize(("family", "guide"), pairs(GUIDES), ids=label)
def test_guides(family, guide, tmp_path):
    assert_trains_saves_and_loads(ALL[family], tmp_path / "model", guide=guide)


@pytest.mark.parametrize(("family", "prior"), pairs(PRIORS), ids=label)
def test_priors(family, prior, tmp_path):
    assert_trains_saves_and_loads(ALL[family], tmp_path / "model", prior=prior)


@pytest.mark.parametrize(("family", "loss"), pairs(LOSSES), ids=label)
def test_losses(family, loss, tmp_path):
    assert_trains_saves_and_loads(ALL[family], tmp_path / "model", loss=loss())


@pytest.mark.parametrize("family", [f for f in PRIORS if f != "DeepGPLVM"])
def test_each_prior_goes_with_each_guide(family):
    case, rows = ALL[family], ALL[family].arrays(lambda x: x[:20])
    for prior in PRIORS[family]:
        for guide in GUIDES[family]:
            model = case.family.from_data(*rows, **case.options | {"guide": guide, "prior": prior})
            loss = model._training_defaults(20)["loss"] if model.automatic is None else infer.ELBO()
            value = loss(model.model, model.guide, torch.tensor(rows[0]))
            value.backward()
            assert value.isfinite() and all(
                p.grad.isfinite().all() for p in model.parameters() if p.grad is not None
            )


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("SigmoidBeliefNet", {"guide": AutoNormal}, "latents are bits"),
        ("SigmoidBeliefNet", {"prior": dist.Normal(0.0, 1.0)}, "over bits"),
        ("DLGM", {"prior": dist.Poisson(1.0)}, "continuous"),
        ("DLGM", {"guide": autoguide.AutoNormalMessenger}, "AutoGuide, such as"),
        ("DLGM", {"guide": "free_form"}, "must be one of"),
        ("GPLVM", {"prior": "vamp"}, "no VampPrior"),
        ("DeepGP", {"guide": "flow"}, "inducing values"),
    ],
)
def test_a_pairing_that_cannot_work_is_refused_at_construction(family, options, reason):
    with pytest.raises(ValueError, match=reason):
        ALL[family].make(**options)


@pytest.mark.parametrize(
    ("family", "loss", "reason"),
    [
        ("SigmoidBeliefNet", infer.ELBO(), "reparameterised"),
        ("DLGM", infer.PersistentContrastiveDivergence(), "no Boltzmann"),
        ("RBM", infer.DensityPenalties(), "no observed DeepDensity"),
    ],
)
def test_a_loss_that_does_not_fit_is_refused_before_it_trains(family, loss, reason):
    model = fitted(ALL[family])
    before = weights(model)
    with pytest.raises(ValueError, match=reason):
        model.fit(ALL[family].data(), loss=loss, epochs=1)
    assert_same(weights(model), before)


def test_an_autoguide_finds_the_linear_gaussian_density_and_never_answers_by_position():
    x = np.random.default_rng(0).multivariate_normal([0, 5], [[1, 0.8], [0.8, 1]], 260)
    train, test = x[:200], x[200:]
    model = ppdeep.DLGM(2, 1, "linear", guide=AutoNormal).fit(train, seed=0)
    best = multivariate_normal(train.mean(0), np.cov(train.T, bias=True))
    assert model.log_density(test, seed=0).mean() == pytest.approx(best.logpdf(test).mean(), abs=0.06)
    np.testing.assert_allclose(model.transform(train[::-1])[::-1], model.transform(train), atol=0.15)
    model.guide(torch.tensor(train))
    for other in (train[::-1].copy(), test):
        with pytest.raises(ValueError, match="exactly those rows"):
            model.guide(torch.tensor(other))
    with pytest.raises(ValueError, match="no batch_size"):
        model.fit(train, batch_size=10)
    assert np.isfinite(model.fit(test, epochs=2).log_density(train[:2]).values).all()


def test_autoguides_own_their_parameters_and_a_users_factory_loads_into_a_model(tmp_path):
    make = partial(ALL["GPLVM"].make, guide=partial(AutoNormal, init_scale=0.3))
    first = make().fit(REAL[:40], epochs=2, seed=0)
    second, before = copy.deepcopy(first), weights(first)
    for model, lr in [(first, 0.0), (second, 0.1)]:
        pyro.infer.SVI(model.model, model.guide, pyro.optim.Adam({"lr": lr}), Trace_ELBO()).step(
            torch.tensor(REAL[:40])
        )
    assert_same(weights(first), before)
    assert not torch.equal(*(m.automatic.guides["local"].locs.z1 for m in (first, second)))
    first.save(tmp_path / "model")
    with pytest.raises(ValueError, match="into=model"):
        ppdeep.load(tmp_path / "model")
    assert_same(outputs(ppdeep.load(tmp_path / "model", into=make())), outputs(first))
    assert_same(outputs(pickle.loads(pickle.dumps(first))), outputs(first))


def test_an_autoguide_on_a_sparse_gp_predicts_as_its_own_guide_does():
    x = np.linspace(-2, 2, 100)
    y = np.sin(2 * x) + 0.2 * np.random.default_rng(0).normal(size=100)
    own = ppdeep.DeepGP(1, hidden_dims=(), num_inducing=10).fit(x, y, epochs=300, seed=0)
    auto = copy.deepcopy(own).fit_guide(x, y, guide=AutoMultivariateNormal, epochs=600, seed=0)
    np.testing.assert_allclose(auto.predict(x, num_samples=256).mean, own.predict(x).mean, atol=0.08)
    np.testing.assert_allclose(
        *(m.sample_functions(x, 200, seed=0).std(0).mean() for m in (auto, own)), rtol=0.3
    )
    assert auto.log_density(x, y, seed=0).mean() == pytest.approx(own.log_density(x, y).mean(), abs=0.03)


@pytest.mark.parametrize(
    ("family", "guide"),
    [
        *[("DLGM", guide) for guide in (None, "flow", "ladder", AutoNormal)],
        *[("GPLVM", guide) for guide in ("amortized", "point")],
        ("DeepGPLVM", "free_form"),
        ("DeepGP", "full"),
        ("SigmoidBeliefNet", "mlp"),
    ],
    ids=label,
)
def test_a_replaced_guide_is_fitted_with_the_model_held_fixed(family, guide, tmp_path):
    case = ALL[family]
    old, model, rows = fitted(case), fitted(case), case.arrays(torch.tensor)
    model.fit_guide(*case.arrays(), guide=guide, epochs=10, seed=0).save(tmp_path / "model")
    run = pyro.poutine.trace(old.guide).get_trace(*rows)
    joints = [
        pyro.poutine.trace(pyro.poutine.replay(m.model, run)).get_trace(*rows).log_prob_sum()
        for m in (old, model)
    ]
    torch.testing.assert_close(*joints, rtol=1e-5, atol=1e-3)
    scores = [
        m.log_density(*case.arrays(lambda x: x[:60]), num_samples=300, seed=0).mean() for m in (old, model)
    ]
    assert scores[1] == pytest.approx(scores[0], abs=0.15)
    assert all(parameter.requires_grad for parameter in model.parameters()) and len(model.history) == 70
    assert_same(outputs(ppdeep.load(tmp_path / "model")), outputs(model))


def test_a_failed_replacement_keeps_the_old_guide():
    model = fitted(ALL["SigmoidBeliefNet"])
    before = outputs(model)
    for x, guide in [(BITS, "flow"), (BITS * 2, "mlp")]:
        with pytest.raises(ValueError, match="must be"):
            model.fit_guide(x, guide=guide)
    assert model.arguments["guide"] == "linear"
    assert_same(outputs(model), before)


@pytest.mark.parametrize("family", ["DLGM", "GPLVM", "DeepGP"])
def test_noise_weights_and_kernels_become_sites(family, tmp_path):
    kernel = gpytorch.kernels.RBFKernel(lengthscale_prior=gpytorch.priors.LogNormalPrior(0.0, 1.0))
    options = {"weight_prior": 1.0, "weight_guide": "diagonal"} if family == "DLGM" else {"kernel": kernel}
    options["likelihood"] = nn.Gaussian(noise_prior=dist.HalfNormal(1.0))
    assert_trains_saves_and_loads(ALL[family], tmp_path / "model", **options)
    model, rows = ppdeep.load(tmp_path / "model"), ALL[family].arrays(torch.tensor)
    for program in (model.model, model.guide):
        sites = set(pyro.poutine.trace(program).get_trace(*rows).stochastic_nodes)
        assert {"noise", "weights.maps.0.0.weight" if family == "DLGM" else "u1_kernel.lengthscale"} <= sites


def test_the_posterior_of_the_noise_is_the_conjugate_one():
    x, y = np.linspace(0, 1, 200), np.random.default_rng(0).normal(size=200)
    likelihood = nn.Gaussian(noise_prior=dist.LogNormal(0.0, 3.0), min_noise=1e-6)
    model = ppdeep.DeepGP(1, hidden_dims=(), num_inducing=4, likelihood=likelihood).fit(
        x, y, epochs=600, seed=0
    )
    # Under a flat prior, log σ has a standard deviation of 1 / √(2N).
    assert model.likelihood.log_doubt.exp().item() == pytest.approx(400**-0.5, rel=0.3)
    np.testing.assert_allclose(model.predict(x).stddev, y.std(), rtol=0.07)
    assert len(model._components((torch.zeros(1, 1),), 8).base.scale.unique()) == 8


def test_a_default_fit_with_an_autoguide_does_not_learn_its_rows_by_heart():
    random = np.random.default_rng(0)
    x = random.normal(size=(160, 1)) * np.ones(6) + random.normal(size=(160, 6))
    model = ppdeep.DLGM(6, guide=AutoNormal).fit(x[:60], seed=0)
    truth = dist.MultivariateNormal(torch.zeros(6), torch.eye(6) + 1).log_prob(torch.tensor(x[60:]).float())
    assert model.log_density(x[60:], num_samples=200, seed=0).mean() > truth.mean() - 1
    assert model.guide(torch.tensor(x[:60])).shape == (60, 6)
