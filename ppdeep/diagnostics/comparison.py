"""Ranking fitted models by their density on held-out rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_MEASURES = {True: "a probability mass", False: "a density", None: "a mass at 0 and a density above"}


def compare(models: Mapping[str, Any], x: Any, y: Any = None, *, seed: int | None = 0, **options: Any) -> Any:
    """A DataFrame with a line for each model, best first, in nats a row.

    ``mean`` is the log-density, and ``stderr`` its error as an estimate for further rows. ``difference`` is from
    the best model; its ``difference_stderr`` pairs the rows and includes any error of log Z. ``mc_error`` is
    what sampling adds to the mean, and ``kind`` is that of `LogDensity`: a lower bound is too low on average.

    Args:
        models: by name. None of them may have been trained on ``x``.
        y: targets, for supervised models.
        options: for each model's ``log_density``, such as ``num_samples``.
    """
    import pandas as pd

    _check(models, y)
    data = (x,) if y is None else (x, y)
    found = {name: model.log_density(*data, seed=seed, **options) for name, model in models.items()}
    values = {name: np.array(density.values.tolist()) for name, density in found.items()}
    order = sorted(found, key=lambda name: -np.nan_to_num(values[name].mean(), nan=-np.inf))
    lines = []
    for name in order:
        density, best, gaps = found[name], found[order[0]], values[name] - values[order[0]]
        paired = gaps.var(ddof=1) / len(gaps) + density.log_z_stderr**2 + best.log_z_stderr**2
        sampling = np.square(density.stderr.tolist()).sum() / len(gaps) ** 2 + density.log_z_stderr**2
        lines.append(
            {
                "mean": density.mean(),
                "stderr": density.mean_stderr(),
                "difference": gaps.mean(),
                "difference_stderr": 0.0 if density is best else paired**0.5,
                "mc_error": sampling**0.5,
                "kind": density.kind,
            }
        )
    return pd.DataFrame(lines, pd.Index(order, name="model", tupleize_cols=False))


def _check(models: Mapping[str, Any], y: Any) -> None:
    if not isinstance(models, Mapping) or not models:
        raise ValueError("models must be a dict from names to fitted models.")
    for name, model in models.items():
        if not hasattr(model, "log_density"):
            raise ValueError(f"{name!r} is a {type(model).__name__}, which has no density to compare.")
        if hasattr(model, "sample") != (y is None):
            about = "y given x, so pass y" if y is None else "x alone, so pass no y"
            raise ValueError(f"{name!r} models {about}. The two kinds of model cannot be ranked together.")
    (first, ours), *others = models.items()
    for name, theirs in others:
        for column, a, b in _paired_columns(ours, theirs):
            if a != b:
                raise ValueError(
                    f"For column {column!r}, {first!r} gives {_MEASURES[a]} and {name!r} {_MEASURES[b]}. A density "
                    "depends on the units, so they cannot be ranked: give both the same kind of likelihood."
                )


def _paired_columns(*models: Any) -> list[tuple[Any, Any, Any]]:
    """Each column with whether each of two models takes it as discrete; by name, if both know names."""
    names: list[Any] = [model.formats[-1].columns if model.formats else None for model in models]
    kinds = [model.likelihood.discrete_columns() for model in models]
    keys = names if all(names) else [range(len(own)) for own in kinds]
    ours, theirs = (dict(zip(*pair, strict=True)) for pair in zip(keys, kinds, strict=True))
    return [(column, kind, theirs[column]) for column, kind in ours.items() if column in theirs]
