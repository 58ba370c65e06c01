"""Ranking fitted models by their density on held-out rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np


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
    (first, ours), *others = ((name, model.likelihood.discrete_columns()) for name, model in models.items())
    for name, theirs in others:
        if len(ours) == len(theirs) and ours != theirs:
            column = next(i for i, (a, b) in enumerate(zip(ours, theirs, strict=True)) if a != b)
            mass, density = (first, name) if ours[column] else (name, first)
            held = models[first].formats
            raise ValueError(
                f"For {held[-1].column(column) if held else f'column {column}'}, {mass!r} gives a probability mass "
                f"and {density!r} a density, which depends on the units. Give both the same kind of likelihood."
            )
