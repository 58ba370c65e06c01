"""The deep density model against zuko's neural spline flow and a Gaussian mixture."""

import copy
import itertools
import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.mixture import GaussianMixture

import ppdeep
from benchmarks.measure import flushed, load, race

TABLES = ("wine_red", "wine_white", "parkinsons", "ionosphere", "oil_flow")


def table(folder: Path | None, name: str) -> list[np.ndarray]:
    if name == "oil_flow":
        x = np.concatenate([load(folder, name)[key] for key in ("x", "x_valid", "x_test")])
    else:
        x = load(folder, f"tabular_density/{name}")["x"]
    return dequantised(x)


def dequantised(x: np.ndarray, fewest: int = 50) -> list[np.ndarray]:
    """Standardised training, validation and test rows (70, 10 and 20%), the same for all models.

    Columns with at most ``fewest`` values are dropped, and so is one of each pair that is nearly collinear.
    """
    x, random = np.unique(x, axis=0), np.random.default_rng(0)
    x = x[:, [len(np.unique(column)) > fewest for column in x.T]]
    x = x[:, ~(np.triu(np.abs(np.corrcoef(x.T)), 1) > 0.98).any(0)]
    for column in x.T:
        values, where, counts = np.unique(column, return_inverse=True, return_counts=True)
        # A tied value is spread over its cell: half of the way to each neighbour.
        edges = np.r_[
            1.5 * values[0] - values[1] / 2, (values[1:] + values[:-1]) / 2, 1.5 * values[-1] - values[-2] / 2
        ]
        half = np.maximum(np.diff(edges) / 2, 0.015 * column.std() * (counts > 0.05 * len(x)))
        column += (half * (counts > 1))[where] * random.uniform(-1, 1, len(x))
    parts = np.split(random.permutation(x), [int(0.7 * len(x)), int(0.8 * len(x))])
    return [((part - parts[0].mean(0)) / parts[0].std(0)).astype("float32") for part in parts]


def mixture(train: np.ndarray, valid: np.ndarray) -> GaussianMixture:
    grid = itertools.product((1, 2, 4, 8, 16, 32), (1e-4, 1e-3, 1e-2, 1e-1))
    fits = (
        GaussianMixture(k, reg_covar=ridge, random_state=0).fit(train.astype(float))
        for k, ridge in grid
        if k < len(train)
    )
    return max(fits, key=lambda fit: fit.score(valid))


def _nsf_runs(train: np.ndarray, valid: np.ndarray) -> Iterator[tuple[float, float, Any]]:
    """For each setting, the best validation score, the seconds that it took to reach, and that flow."""
    import zuko

    x, held = torch.tensor(train), torch.tensor(valid)
    for transforms, width, rate in [(3, 64, 3e-3), (3, 32, 1e-3), (5, 128, 1e-3)]:
        torch.manual_seed(0)
        start, flow = (
            time.perf_counter(),
            zuko.flows.NSF(x.shape[1], transforms=transforms, hidden_features=(width,) * 2),
        )
        optimizer, best, stale = (
            torch.optim.AdamW(flow.parameters(), rate, fused=True),
            (-np.inf, 0.0, flow),
            0,
        )
        with flushed():
            while stale < 16:
                for rows in torch.randperm(len(x)).split(128):
                    optimizer.zero_grad()
                    (-flow().log_prob(x[rows]).mean()).backward()
                    optimizer.step()
                with torch.no_grad():
                    score, stale = flow().log_prob(held).mean().item(), stale + 1
                if score > best[0]:
                    best, stale = (score, time.perf_counter() - start, copy.deepcopy(flow)), 0
                elif stale in (5, 10):
                    flow.load_state_dict(best[2].state_dict())
                    optimizer.param_groups[0]["lr"] /= 3
        yield best


def nsf(train: np.ndarray, valid: np.ndarray) -> tuple[float, float, Any]:
    return max(_nsf_runs(train, valid), key=lambda run: run[0])


def _time_to(goal: float, train: np.ndarray, test: np.ndarray, limit: float) -> str:
    """Fits of more and more epochs, until the median of three seeds reaches the goal."""
    for epochs in (3, 5, 8, 12, 18, 27, 40, 60):
        runs = []
        for seed in range(3):
            start = time.perf_counter()
            model = ppdeep.DDM(train.shape[1]).fit(train, epochs=epochs, seed=seed)
            runs.append((time.perf_counter() - start, model.log_density(test).mean()))
        seconds, score = map(statistics.median, zip(*runs, strict=True))
        if score >= goal or seconds > limit:
            break
    return (
        f"{seconds:.1f} s, {limit / seconds:.1f}x sooner"
        if score >= goal
        else f"not reached in {seconds:.1f} s"
    )


def ddm_tables(folder: Path | None) -> None:
    """held-out log-likelihood on default settings, time to NSF's figure, and the speed of both on 100,000 rows"""
    for name in TABLES:
        train, valid, test = table(folder, name)
        (_, seconds, flow), start = nsf(train, valid), time.perf_counter()
        model = ppdeep.DDM(train.shape[1]).fit(train, validation=valid, seed=0)
        spent, theirs = time.perf_counter() - start, flow().log_prob(torch.tensor(test)).mean().item()
        print(
            f"  {name} {train.shape}: DDM {model.log_density(test).mean():.2f} in {spent:.0f} s; NSF {theirs:.2f} in "
            f"{seconds:.1f} s; mixture {mixture(train, valid).score(test):.2f}; "
            f"DDM at NSF's figure: {_time_to(theirs, train, test, seconds)}",
            flush=True,
        )
        if name in ("wine_white", "parkinsons"):
            _race(model, flow(), torch.tensor(np.resize(test, (100_000, test.shape[1]))))


@torch.no_grad()
def _race(model: ppdeep.DDM, flow: Any, x: torch.Tensor) -> None:
    """The peer works in blocks of 2048 rows, which is faster than all at once."""
    blocks = x.split(2048)
    race(
        "log_density",
        lambda: [flow.log_prob(b) for b in blocks],
        {"ppdeep": partial(model.log_density, x)},
        1,
        3,
    )
    race(
        "sample",
        lambda: [flow.sample((len(b),)) for b in blocks],
        {"ppdeep": partial(model.sample, len(x))},
        1,
        1,
    )


BENCHMARKS = {"ddm_tables": ddm_tables}
