"""Each family on a GPU, against its results on a CPU. Run them by ``pytest -m cuda``."""

from contextlib import ExitStack

import gpytorch
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from families import BITS, CASES, OTHERS, REAL, SUPERVISED, among, every_family, fitted, outputs, weights
from torch.testing import assert_close

import ppdeep
from ppdeep import cuda, infer
from ppdeep.diagnostics import draws
from ppdeep.distributions import DeepBoltzmann, RestrictedBoltzmann

pytestmark = pytest.mark.cuda
densities = among(CASES | SUPERVISED)


def score(model, case):
    return model.log_density(*case.arrays(), seed=0).mean()


@densities
def test_it_trains_as_on_a_cpu_and_its_file_opens_there(case, tmp_path):
    model = case.make().fit(*case.arrays(), epochs=60, seed=0)
    assert model.device.type == "cuda" and all(np.isfinite(result).all() for result in outputs(model))
    assert score(model, case) == pytest.approx(score(fitted(case), case), abs=0.25)
    model.save(tmp_path / "model")
    assert score(ppdeep.load(tmp_path / "model"), case) == pytest.approx(score(model, case), abs=0.03)


@densities
def test_a_model_from_a_cpu_gives_the_same_answers(case, tmp_path):
    fitted(case).save(tmp_path / "model")
    here, there = fitted(case), ppdeep.load(tmp_path / "model").cuda()
    on_gpu = case.arrays(lambda x: torch.tensor(x[:40], device="cuda"))
    ours, theirs = there.log_density(*on_gpu, seed=0), here.log_density(*(a.cpu() for a in on_gpu), seed=0)
    assert ours.values.is_cuda
    assert (
        (ours.values.cpu() - theirs.values).abs() < 6 * theirs.stderr.hypot(ours.stderr.cpu()) + 0.02
    ).all()
    if isinstance(here, ppdeep.DeepGP):
        means = (m.predict(REAL[:9, 0], num_samples=2000).mean for m in (here, there))
        return np.testing.assert_allclose(*means, atol=0.1 * REAL[:, 1].std())
    x = case.data()
    np.testing.assert_allclose(there.transform(x), here.transform(x), atol=2e-3)
    np.testing.assert_allclose(*(m.sample(8000, seed=0).mean(0) / x.std(0) for m in (here, there)), atol=0.1)
    if "impute" not in case.lacks:
        holed = np.where(np.eye(1, x.shape[1]), np.nan, x[:1])
        means = (m.impute(holed, num_samples=2000, seed=0).mean(0) / x.std(0) for m in (here, there))
        np.testing.assert_allclose(*means, atol=0.2)


def launches_of(monkeypatch, fit):
    """For each step that is no check and reads no loss: was it one CUDA graph? None of them may wait."""
    launched, gradients = [], ppdeep.SVI.gradients
    with ExitStack() as stack:

        def spy(svi, *args, **kwargs):
            stack.close()
            if 17 <= max(svi.calls.values(), default=0) < 25:
                stack.enter_context(cuda.no_waiting())  # until the next step: the update and the batch too
                found = gradients(svi, *args, **kwargs)
                launched.append(svi.on_cuda_graph)
                return found
            return gradients(svi, *args, **kwargs)

        monkeypatch.setattr(ppdeep.SVI, "gradients", spy)
        fit(epochs=4, batch_size=10, validation=None, seed=0)
    return launched


@every_family
def test_steps_are_cuda_graphs_and_never_wait_for_the_gpu(case, monkeypatch):
    launched = launches_of(monkeypatch, lambda **options: case.make().fit(*case.arrays(), **options))
    assert launched and all(launched)


COUNTS = np.random.default_rng(0).poisson(2.0, (300, 2))
PRIOR = gpytorch.priors.LogNormalPrior(0.0, 1.0)
VARIANTS = {
    **{guide: (lambda g=guide: ppdeep.DLGM(2, (2, 2), guide=g), REAL) for guide in ppdeep.nn.guides.GUIDES},
    **{prior: (lambda p=prior: ppdeep.DLGM(2, prior=p), REAL) for prior in ("mixture", "vamp")},
    **{
        name: (lambda n=name: ppdeep.DLGM(2, likelihood=n), COUNTS)
        for name in ("student_t", "categorical", "poisson", "negative_binomial", "grey_levels")
    },
    "gamma prior": (lambda: ppdeep.DLGM(2, prior=dist.Gamma(2.0, 1.0)), REAL),
    "DDM prior": (lambda: ppdeep.DLGM(2, prior=fitted(CASES["DDM"])), REAL),
    "weight prior": (lambda: ppdeep.DLGM(2, weight_prior=1.0, weight_guide="diagonal"), REAL),
    "point": (lambda: ppdeep.GPLVM(2, 1, 8, guide="point"), REAL),
    "free form": (lambda: ppdeep.DeepGPLVM(2, (2, 1), 8, guide="free_form", inducing_guide="full"), REAL),
    "matern": (lambda: ppdeep.GPLVM(3, 1, 8, "matern32", "bernoulli", inducing_guide="diagonal"), BITS),
    "hyper-prior": (lambda: ppdeep.GPLVM(2, 1, 8, gpytorch.kernels.RBFKernel(lengthscale_prior=PRIOR)), REAL),
    "lateral": (lambda: ppdeep.SigmoidBeliefNet(3, 4, "autoregressive", "mlp", lateral=True), BITS),
    "binary RBM": (lambda: ppdeep.RBM(3, 30), BITS),
    "wide DBM": (lambda: ppdeep.DBM(3, (24, 24)), BITS),
    "sigmoid DDM": (lambda: ppdeep.DDM(2, 2, architecture="sigmoid"), REAL),
    "grey DDM": (lambda: ppdeep.DDM(2, 1, dist.Beta(0.5, 3.0), levels=16), COUNTS),
    "float64": (lambda: ppdeep.DLGM(2).double(), REAL),
}


@pytest.mark.parametrize(("make", "x"), VARIANTS.values(), ids=VARIANTS)
def test_options(make, x):
    model = make().fit(x, epochs=50, validation=0.1, seed=0)
    holed = np.where(np.eye(50, x.shape[1]), np.nan, x[:50]) if hasattr(model, "impute") else x[:50]
    results = [model.sample(3), model.transform(holed), getattr(model, "impute", model.transform)(holed)]
    assert all(np.isfinite(result).all() for result in results)
    on_gpu = model.log_density(holed, num_samples=200, seed=0).mean()
    assert model.cpu().log_density(holed, num_samples=200, seed=0).mean() == pytest.approx(on_gpu, abs=0.15)


LOSSES = {
    "CD": ("RBM", infer.ContrastiveDivergence),
    "tempering": ("RBM", infer.ParallelTempering),
    "up-down": ("DBN", infer.UpDown),
    "VIMCO": ("SigmoidBeliefNet", infer.VIMCO),
    "NVIL": ("SigmoidBeliefNet", infer.NVIL),
    "warm-up": ("DLGM", lambda: infer.ELBO(warmup=50)),
    "Pyro's": ("DLGM", pyro.infer.Trace_ELBO),
}


@pytest.mark.parametrize(("family", "loss"), LOSSES.values(), ids=LOSSES)
def test_other_losses_are_cuda_graphs_too(family, loss, monkeypatch):
    case = CASES[family]
    launched = launches_of(
        monkeypatch, lambda **options: case.make().fit(case.data(), loss=loss(), **options)
    )
    assert launched and all(launched)


def test_labels_and_classifiers():
    dbn = ppdeep.DBN(2, (8, 8), 2).fit(BITS[:, :2], BITS[:, 2], epochs=60, discriminative=1.0, seed=0)
    assert (dbn.predict(BITS[:, :2]) == BITS[:, 2]).mean() > 0.7 and dbn.sample(3, label=1).shape == (3, 2)
    assert [layer.shape for layer in dbn.sample_posterior(BITS[:4, :2], 2)] == [(2, 4, 8)] * 2
    labels = REAL[:, 0] > 50
    classifier = ppdeep.sklearn.GenerativeClassifier(fit_options={"epochs": 10}, fine_tune=2, random_state=0)
    assert classifier.fit(REAL, labels).score(REAL, labels) > 0.9


@among(CASES | OTHERS, lambda case: case.family in (ppdeep.DLGM, ppdeep.RBM, ppdeep.DDM, ppdeep.DeepGP))
def test_a_seed_repeats_a_fit_and_a_checkpoint_resumes_it(case, tmp_path):
    def run(stop=None, **options):
        def schedule(step, spent):
            if step == stop:
                raise KeyboardInterrupt
            return 1.0

        return case.make().fit(*case.arrays(), epochs=20, batch_size=50, schedule=schedule, seed=0, **options)

    before = torch.cuda.get_rng_state()
    with pytest.raises(KeyboardInterrupt):
        run(60, checkpoint=tmp_path / "fit")
    assert_close(weights(run(checkpoint=tmp_path / "fit")), weights(run()), rtol=1e-3, atol=1e-3)
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.parametrize("kind", ["binary", "real", "deep"])
def test_replayed_annealing_finds_the_exact_sum_and_draws(kind):
    with torch.device("cuda"):
        first, second, biases = torch.randn(6, 8), torch.randn(8, 4), [torch.randn(n) for n in (6, 8, 4)]
        noise = torch.full((6,), 0.5) if kind == "real" else None
    fn = RestrictedBoltzmann(first, *biases[:2], noise)
    fn = DeepBoltzmann([first, second], biases) if kind == "deep" else fn
    found = fn.log_partition(infer.AIS(512, max_states=1, tolerance=0.05))
    assert found.num_temperatures and found.value == pytest.approx(fn.log_partition().value, abs=0.1)
    exact = fn.sample((20_000,))
    assert_close(fn.gibbs(exact, 200).mean(0), exact.mean(0), atol=0.04, rtol=0)
    assert not torch.equal(fn.gibbs(exact, 200), fn.gibbs(exact, 200))


def test_densities_keep_full_precision_whatever_the_caller_has_set():
    x = torch.randn(512, 64, device="cuda").cumsum(1)
    model = ppdeep.DDM(64).fit(x, epochs=2, seed=0)
    expected = model.log_density(x).values
    torch.set_float32_matmul_precision("high")
    try:
        with torch.autocast("cuda"):
            assert_close(model.log_density(x).values, expected, rtol=0, atol=0)
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_a_replay_follows_a_changed_tensor_and_a_moved_parameter(home):
    weight, loc = torch.ones((), device=home), torch.nn.Parameter(torch.zeros((), device="cuda"))

    def loss(model, guide):
        return weight * (pyro.param("loc", loc) - 3).square()

    svi = ppdeep.SVI(None, None, pyro.optim.SGD({"lr": 0.0}), loss)
    assert [svi.step() for _ in range(20)][-1] == 9 and svi.on_cuda_graph == (home == "cuda")
    weight.fill_(2)
    assert svi.step() == 18
    loc.data = torch.ones_like(loc)
    assert svi.step() == 8


@densities
def test_draws_for_export_and_checks(case):
    model, arrays = fitted(case).cuda(), case.arrays(lambda x: x[:30])
    with model._running(0):
        batch = model._rows(model._tables(arrays)).take(slice(None))
        on_gpu = draws.of_family(model, batch, 50, 5, 4).groups
    with model.cpu()._running(0):
        on_cpu = draws.of_family(model, tuple(part.cpu() for part in batch), 50, 5, 4).groups
    assert {g: {n: v.shape for n, v in held.items()} for g, held in on_gpu.items()} == {
        g: {n: v.shape for n, v in held.items()} for g, held in on_cpu.items()
    }
    assert_close(*(groups["posterior"]["z1"].mean() for groups in (on_gpu, on_cpu)), atol=0.2, rtol=0)
    assert "calibration" in ppdeep.diagnose(model.cuda(), *arrays, num_samples=100).checks


TABLE = pd.DataFrame(
    {
        "size": np.exp(REAL[:, 0] / 10),
        "count": COUNTS[:, 0],
        "kind": np.array(list("abc"))[BITS[:, :2].sum(1).astype(int)],
    }
)


@pytest.mark.parametrize("family", [ppdeep.DLGM, ppdeep.GPLVM, ppdeep.DeepGP])
def test_tables(family, monkeypatch):
    holed = TABLE.mask(np.eye(300, 3, dtype=bool))
    arrays = (holed, REAL[:, 1]) if family is ppdeep.DeepGP else (holed,)
    model = family.from_data(*arrays, num_inducing=8)
    assert all(launches_of(monkeypatch, lambda **options: model.fit(*arrays, **options)))
    if family is not ppdeep.DeepGP:
        assert model.impute(holed).notna().all(axis=None) and model.sample(3).dtypes.equals(holed.dtypes)
        assert np.isfinite(model.surprise(holed[:2], num_orders=1)).all(axis=None)
    on_gpu = model.log_density(*arrays, seed=0).mean()
    assert model.cpu().log_density(*arrays, seed=0).mean() == pytest.approx(on_gpu, abs=0.05)


@pytest.mark.parametrize(
    ("family", "guide"), [("DLGM", "AutoNormal"), ("GPLVM", "amortized"), ("DeepGP", "AutoNormal")]
)
def test_a_guide_is_replaced(family, guide):
    case = (CASES | SUPERVISED)[family]
    model = fitted(case).fit_guide(*case.arrays(), guide=guide, epochs=110, seed=0)
    assert model.device.type == "cuda" and score(model, case) == pytest.approx(
        score(fitted(case), case), abs=0.3
    )
