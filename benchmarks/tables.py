"""Default settings on real tables that no default was chosen on: those of scikit-learn and statsmodels."""

import itertools
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer
from sklearn.neighbors import KernelDensity

import ppdeep
from benchmarks.ddm import dequantised, mixture
from benchmarks.measure import in_new_process, in_processes, seconds_of

SKLEARN = ("iris", "wine", "breast_cancer", "diabetes")
STATSMODELS = ("anes96", "fair", "star98", "modechoice", "randhie")
CONTINUOUS = ("iris", "wine", "breast_cancer", "diabetes", "star98", "macrodata")


def real_table(name: str, most: int = 1000) -> pd.DataFrame:
    import statsmodels.api as sm

    if name in SKLEARN:
        frame = getattr(datasets, f"load_{name}")(as_frame=True).data
    else:
        frame = getattr(sm.datasets, name).load_pandas().data
    return frame.sample(min(most, len(frame)), random_state=0).astype(float)


def _imputation(name: str, seed: int) -> list[float]:
    frame, random = real_table(name), np.random.default_rng(seed)
    holes, truth = random.random(frame.shape) < 0.2, frame.to_numpy()
    holed = frame.mask(holes)
    center, spread = holed.mean().to_numpy(), holed.std().to_numpy()
    model = ppdeep.DLGM.from_data(holed).fit(holed, seed=seed)
    filled = [model.impute(holed, seed=seed).to_numpy()]
    for peer in (IterativeImputer(random_state=seed), KNNImputer()):
        with warnings.catch_warnings(action="ignore"):
            filled.append(peer.fit_transform((holed - center) / spread) * spread + center)
    errors = [np.mean(((guess - truth) / spread)[holes] ** 2) ** 0.5 for guess in filled]
    # Among 39 draws the true value's rank is uniform, once ties are broken at random.
    draws, truth = np.stack(model.impute(holed[:300], num_samples=39, seed=seed)), truth[:300]
    ranks = (draws < truth).sum(0) + random.random(truth.shape) * ((draws == truth).sum(0) + 1)
    return [*errors, np.mean(np.abs(ranks / 40 - 0.5)[holes[:300]] < 0.45)]


def table_imputation(_: Path | None) -> None:
    """a fifth of the cells, by a default DLGM: root-mean-square error in standard deviations; median of 3 seeds"""
    names = SKLEARN + STATSMODELS
    results = in_processes(_imputation, list(itertools.product(names, range(3))))
    for name in names:
        ours, iterative, nearest, cover = np.median(list(itertools.islice(results, 3)), axis=0)
        print(
            f"  {name}: {ours:.4f}; iterative {iterative:.4f}; neighbours {nearest:.4f}; cover {cover:.1%}",
            flush=True,
        )


def _density(name: str) -> str:
    train, valid, test = dequantised(real_table(name).to_numpy(), fewest=20)
    kernels = (KernelDensity(bandwidth=width).fit(train) for width in np.geomspace(0.05, 2, 20))
    peers = (
        mixture(train, valid).score(test),
        max(kernels, key=lambda kde: kde.score(valid)).score(test) / len(test),
    )
    frames = [pd.DataFrame(part) for part in (train, valid, test)]
    models = {f.__name__: f.from_data(frames[0]) for f in (ppdeep.DDM, ppdeep.DLGM, ppdeep.GPLVM)}
    for model in models.values():
        model.fit(frames[0], seed=0)
    chosen, found = ppdeep.compare(models, frames[1]).index[0], ppdeep.compare(models, frames[2])["mean"]
    shown = ", ".join(
        f"{family} {value:.2f}" + " (chosen)" * (family == chosen) for family, value in found.items()
    )
    return f"  {name} {train.shape}: {shown}; mixture {peers[0]:.2f}; kernel {peers[1]:.2f}"


def table_density(_: Path | None) -> None:
    """held-out log-density of the family that is best on validation rows, against a tuned mixture and kernel"""
    for line in in_processes(_density, [(name,) for name in CONTINUOUS]):
        print(line, flush=True)


def _default_fit(family: str, name: str, seed: int) -> tuple[bool, float]:
    frame, start = real_table(name, 150).iloc[:, :10], time.perf_counter()
    holed = frame.mask(np.random.default_rng(seed).random(frame.shape) < 0.1)
    arrays: Any = {
        **dict.fromkeys(("DLGM", "GPLVM", "DeepGPLVM", "DenoisingAutoencoder"), [holed]),
        **dict.fromkeys(("SigmoidBeliefNet", "RBM", "DBN", "DBM"), [frame > frame.mean()]),
        "DDM": [frame],
        "DeepGP": [holed.iloc[:, 1:], frame.iloc[:, 0]],
    }[family]
    model = getattr(ppdeep, family).from_data(*arrays).fit(*arrays, seed=seed)
    seconds, few = time.perf_counter() - start, [array[:20] for array in arrays]
    results = [model.log_density(*few, num_samples=16).values] if hasattr(model, "log_density") else []
    results += [
        getattr(model, method)(few[0]) for method in ("transform", "impute") if hasattr(model, method)
    ]
    results += [model.sample(20)] if hasattr(model, "sample") else []
    return all(np.isfinite(np.asarray(result, float)).all() for result in results), seconds


def default_fits(_: Path | None) -> None:
    """200 fits on default settings: ten families, eight tables cut to 150 rows of 10 columns, three seeds"""
    slow, names = ("DBN", "DBM"), (*SKLEARN, *STATSMODELS[:4])
    families = [
        name for name in ppdeep.__all__ if hasattr(getattr(ppdeep, name), "from_data") and name not in slow
    ]
    jobs = [(family, name, 0) for name in names[::2] for family in slow]
    jobs += [(family, name, seed) for seed in range(3) for name in names for family in families]
    lines = []
    for job, (finite, seconds) in zip(jobs, in_processes(_default_fit, jobs), strict=True):
        lines.append({"family": job[0], "finite": finite, "seconds": seconds})
        print(f"  {job}: {'finite' if finite else 'NOT FINITE'} after {seconds:.0f} s", flush=True)
    print(pd.DataFrame(lines).groupby("family").agg({"finite": "sum", "seconds": ["median", "max"]}).round())


def _epoch(rows: int) -> tuple[float, float]:
    frame = (
        real_table("fair", 10_000)
        .astype({"occupation": "category"})
        .sample(rows, replace=True, random_state=0)
    )
    ppdeep.DLGM.from_data(frame[:20_000]).fit(frame[:20_000], epochs=1, compile=False)
    model = ppdeep.DLGM.from_data(frame)
    return seconds_of(lambda: model.fit(frame, epochs=1, compile=False)), frame.memory_usage().sum() / 1e9


def table_growth(_: Path | None) -> None:
    """an epoch of a DLGM through fit, on a mixed DataFrame of nine columns"""
    for rows in (100_000, 1_000_000):
        (seconds, data), peak = in_new_process(_epoch, rows)
        print(
            f"  {rows} rows: {seconds:.1f} s; {peak:.2f} GB at most, of which the frame is {data:.2f}",
            flush=True,
        )


BENCHMARKS = {f.__name__: f for f in (table_imputation, table_density, default_fits, table_growth)}
