"""Deep GP regression: speed against GPyTorch, growth, and the UCI sets."""

import statistics
import time
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch

import ppdeep
from benchmarks.gp_peers import PeerDeepGP
from benchmarks.measure import first_budget, flushed, in_new_process, in_processes, load, race, seconds_of
from ppdeep.infer import ELBO, adam

SETS = ("kin8nm", "protein", "naval", "power", "wine_red", "concrete", "energy", "boston")


def synthetic(rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    x = torch.randn(rows, 8)
    y = (x @ torch.randn(8) / 2).sin() + 0.1 * torch.randn(rows)
    return x, (y - y.mean()) / y.std()


def _stepper(model: ppdeep.DeepGP, x: torch.Tensor, y: torch.Tensor, size: int, num_data: int, compile: bool):
    svi = ppdeep.SVI(model.model, model.guide, adam(0.01), ELBO(), compile=compile)
    step = partial(svi.step, x[:size], y[:size], num_data=num_data)
    for _ in range(17):  # past the early checks
        step()
    return step


def gp_step(_: Path | None) -> None:
    """one training step against GPyTorch's DeepGP: width 8, M=128, full covariances"""
    (x, y), ratios = synthetic(8192), []
    for depth in (2, 3):
        for size in (256, 1024, 4096):
            start = partial(ppdeep.DeepGP.from_data, x, y, hidden_dims=(8,) * (depth - 1), guide="full")
            peer = partial(PeerDeepGP(start(), len(x)).step, x[:size], y[:size])
            ours = {
                name: _stepper(start(name=name), x, y, size, len(x), name == "compiled")
                for name in ("replayed", "compiled")
            }
            ratios.append(race(f"{depth} layers, batch {size}", peer, ours, max(2, 2048 // size), rounds=5))
    print(
        "  geometric means: replayed {:.2f}x, compiled {:.2f}x".format(
            *map(statistics.geometric_mean, zip(*ratios, strict=True))
        )
    )


def _predict_many() -> None:
    x, y = synthetic(100_000)
    ppdeep.DeepGP.from_data(x, y, hidden_dims=8, guide="full").predict(x).quantile([0.05, 0.95])


def gp_predict(_: Path | None) -> None:
    """predictive means and variances of 100,000 rows against GPyTorch's: 2 layers, 10 draws a row"""
    x, y = synthetic(100_000)
    ours = ppdeep.DeepGP.from_data(x, y, hidden_dims=8, guide="full")
    peer = PeerDeepGP(ours, len(x))
    chunk = min(
        (128, 256, 512, 1024, 2048), key=lambda rows: seconds_of(partial(peer.components, x[:4096], 10, rows))
    )
    race(
        "100,000 rows",
        partial(peer.components, x, 10, chunk),
        {"ppdeep": lambda: ours.predict(x, num_samples=10).variance},
        1,
        rounds=3,
    )
    print(
        f"  with the default 64 draws, and quantiles: {in_new_process(_predict_many)[1]:.2f} GB for the whole process"
    )


def _growth_run(family: str, rows: int, depth: int) -> float:
    """Milliseconds a step, through ``fit``."""
    x, y = synthetic(rows)
    if family == "DeepGP":
        model, arrays = ppdeep.DeepGP(8, hidden_dims=(8,) * (depth - 1)), (x, y)
    else:
        model, arrays = ppdeep.DeepGPLVM(8, (4,) * depth, guide="amortized"), (x,)
    stamps: list[float] = []

    def schedule(step: int, spent: float) -> float:
        stamps.append(time.perf_counter())
        if step == 120:
            raise KeyboardInterrupt
        return 1.0

    with suppress(KeyboardInterrupt):
        model.fit(*arrays, validation=None, batch_size=500, schedule=schedule, compile=False)
    return 1e3 * np.median(np.diff(stamps))


def gp_growth(_: Path | None) -> None:
    """a step's time, and the process's peak memory, as rows and depth grow"""
    for family in ("DeepGP", "DeepGPLVM"):
        for rows, depth in [(10_000, 2), (1_000_000, 2), (10_000, 4), (10_000, 8)]:
            milliseconds, peak = in_new_process(_growth_run, family, rows, depth)
            print(
                f"  {family}, {rows:,} rows, {depth} layers: {milliseconds:.1f} ms, {peak:.2f} GB", flush=True
            )


def _split(folder: Path | None, name: str, index: int) -> tuple[np.ndarray, ...]:
    data = load(folder, f"uci_regression/{name}")
    train, test = data["train_idx"][index], data["test_idx"][index]
    return data["x"][train], data["y"][train], data["x"][test], data["y"][test]


def _peer_run(folder: Path | None, name: str) -> float:
    x, y, x_test, y_test = map(torch.tensor, _split(folder, name, 0))
    ours = ppdeep.DeepGP.from_data(x, y)
    inputs, targets = ours.inputs.features(x), ours.likelihood.features(y[:, None])[:, 0]
    start, peer = time.perf_counter(), PeerDeepGP(ours, len(x))
    with flushed():
        while time.perf_counter() - start < 300:
            for rows in torch.randperm(len(x)).tensor_split(-(-len(x) // 512)):
                if time.perf_counter() - start < 300:
                    peer.step(inputs[rows], targets[rows])
    means, variances = peer.components(ours.inputs.features(x_test), 200, 64)
    center, spread = ours.likelihood.center, ours.likelihood.spread
    log_probs = torch.distributions.Normal(center + spread * means, spread * variances.sqrt()).log_prob(
        y_test
    )
    return (log_probs.logsumexp(0) - np.log(200)).mean().item()


def _our_run(folder: Path | None, name: str, seconds: float, seed: int) -> tuple[float, float]:
    x, y, x_test, y_test = _split(folder, name, 0)
    start = time.perf_counter()
    model = ppdeep.DeepGP(x.shape[1]).fit(x, y, max_time=seconds, seed=seed)
    return time.perf_counter() - start, model.log_density(x_test, y_test, num_samples=200, seed=0).mean()


def _race_to_quality(folder: Path | None, name: str) -> None:
    goal = in_new_process(_peer_run, folder, name)[0]
    print(f"  {name}: GPyTorch after 300 s: {goal:.3f}", flush=True)
    first_budget(name, partial(_our_run, folder, name), goal, (28, 56))


def gp_time_to_quality(folder: Path | None) -> None:
    """time to the test log-likelihood that GPyTorch's two-layer DeepGP with Adam has after 300 s; one thread"""
    list(in_processes(_race_to_quality, [(folder, "kin8nm"), (folder, "protein")]))


def _uci_run(folder: Path | None, name: str, index: int) -> tuple[float, float, float, str]:
    """The recipe: start two models, and go on with the one whose bound is higher."""
    x, y, x_test, y_test = _split(folder, name, index)
    start, dim = time.perf_counter(), x.shape[1]
    rivals = {
        "deep": ppdeep.DeepGP(dim, hidden_dims=(dim, dim), likelihood="student_t"),
        "latent": ppdeep.DeepGP(dim, latent_inputs=1),
    }
    steps = -(-len(x) // 512)  # in an epoch
    for model in rivals.values():
        model.fit(x, y, epochs=400 // steps + 1, seed=0, compile=False)
    chosen = min(rivals, key=lambda key: np.mean(rivals[key].history["loss"][-(10 // steps + 1) :]))
    model = rivals[chosen]
    model.fit(x, y, epochs=2400 // steps, seed=0, compile=False)
    seconds, (low, high) = time.perf_counter() - start, model.predict(x_test).quantile([0.05, 0.95])
    covered = ((low <= y_test) & (y_test <= high)).mean()
    return model.log_density(x_test, y_test, seed=0).mean(), covered, seconds, chosen


def uci(folder: Path | None) -> None:
    """UCI regression, the first 3 splits; each fit has one thread"""
    jobs = [(folder, name, index) for name in SETS for index in range(3)]
    results = in_processes(_uci_run, jobs)
    for name in SETS:
        scores, covered, seconds, chosen = map(np.array, zip(*islice(results, 3), strict=True))
        print(
            f"  {name}: {scores.mean():.3f} ± {scores.std(ddof=1) / 3**0.5:.3f}; 90% intervals cover "
            f"{covered.mean():.1%}; at most {seconds.max():.0f} s; chose {', '.join(chosen)}",
            flush=True,
        )


BENCHMARKS = {f.__name__: f for f in (gp_step, gp_predict, gp_growth, gp_time_to_quality, uci)}
