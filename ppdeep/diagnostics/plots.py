"""Plots of fitted models. Each draws on ``ax``, or on a new figure, and returns the axes."""

import math
from typing import Any

import numpy as np
import torch

from ppdeep.diagnostics.programs import Program
from ppdeep.diagnostics.simulation import Ranks
from ppdeep.models import DeepGP
from ppdeep.models.directed import Directed

_MOST_POINTS, _MOST_ELLIPSES = 5000, 150


def axes(ax: Any, size: tuple[float, float] = (5.5, 4)) -> Any:
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=size, layout="constrained")[1] if ax is None else ax


def _text(label: Any) -> str:
    """A user's label, which matplotlib must not read as mathematics."""
    return str(label).replace("$", r"\$")


def _array(values: Any) -> np.ndarray:
    return values.detach().cpu().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)


def _names(model: Any, position: int, count: int, letter: str) -> list[str]:
    columns = model.formats[position].columns if model.formats else None
    return list(map(_text, columns or ([letter] if count == 1 else [f"{letter}{k}" for k in range(count)])))


def plot_history(fitted: Any, *, ax: Any = None) -> Any:
    """The training loss and the validation score of a model or a `History`, by epoch."""
    history, ax = getattr(fitted, "history", fitted), axes(ax)
    if not len(history):
        raise ValueError("There is no history yet: fit the model first.")
    epochs, scores = np.array(history["epoch"]), np.array(history["validation"])
    ax.plot(epochs, history["loss"], label="training loss", linewidth=1)
    if (scored := np.isfinite(scores)).any():
        ax.plot(epochs[scored], scores[scored], ".-", label="validation")
    if history.best_epoch is not None:
        ax.axvline(history.best_epoch, color="grey", linestyle=":", label="state kept")
    later = np.r_[history["loss"][len(epochs) // 20 :], scores[scored][1:]]
    if np.ptp(later) > 0:  # the first epochs would flatten the rest
        ax.set_ylim(later.min() - 0.05 * np.ptp(later), later.max() + 0.2 * np.ptp(later))
    ax.set(xlabel="epoch", ylabel="nats a row")
    ax.legend()
    return ax


def plot_latents(
    model: Any, x: Any, *, color: Any = None, layer: int | None = None, dims: Any = None, ax: Any = None
) -> Any:
    """Rows in two dimensions of a layer, with the posterior's one-σ ellipses for some, if the model has a guide.

    Args:
        color: a label or a number for each row, or the name of a column.
        dims: by default the two along which the rows vary most.
    """
    from matplotlib.collections import EllipseCollection

    rows = model._rows([model._table(x, scored=False)])
    if isinstance(color, str):
        color = x[color]
    if color is not None and len(color) != len(rows):
        raise ValueError(f"color needs {len(rows)} entries, not {len(color)}.")
    chosen = np.random.default_rng(0).permutation(len(rows))[:_MOST_POINTS]
    batch, draws = rows.take(chosen), None
    level = model._layer(layer) if hasattr(model, "_layer") else layer
    if isinstance(model, Directed) and level is not None:
        with model._running(0):
            program = Program.of_family(model, batch)
            draws = _array(torch.cat([model._latent(run, level) for run, _ in program.weighed(64)]))
        means = draws.mean(0)
    else:
        means = _array(model.transform(x, **({} if layer is None else {"layer": layer})))[chosen]
    if means.shape[1] < 2:
        raise ValueError("This layer has one dimension, and the plot needs two.")
    dims = list(np.argsort(-means.var(0))[:2] if dims is None else dims)
    ax, points = axes(ax, (5.5, 5)), means[:, dims]
    if draws is not None:
        gaps = draws[:, :_MOST_ELLIPSES, dims] - points[:_MOST_ELLIPSES]
        spreads, bases = np.linalg.eigh(np.einsum("sni,snj->nij", gaps, gaps) / len(gaps))
        angles = np.degrees(np.arctan2(bases[:, 1, 0], bases[:, 0, 0]))
        place: dict[str, Any] = {"offsets": points[: len(angles)], "offset_transform": ax.transData}
        widths, heights = 2 * np.sqrt(spreads.clip(0)).T
        ax.add_collection(
            EllipseCollection(widths, heights, angles, units="xy", color="grey", alpha=0.12, **place)
        )
    _scatter(ax, points, None if color is None else _array(color)[chosen])
    ax.set(xlabel=f"latent {dims[0]}", ylabel=f"latent {dims[1]}")
    return ax


def _scatter(ax: Any, points: np.ndarray, color: np.ndarray | None) -> None:
    if color is None or (color.dtype.kind in "iuf" and len(np.unique(color)) > 10):
        dots = ax.scatter(*points.T, c=color, s=10)
        if color is not None:
            ax.figure.colorbar(dots, ax=ax)
        return
    labels = color.astype(str)
    names = np.unique(labels)
    ax.legend([ax.scatter(*points[labels == name].T, s=10) for name in names], map(_text, names))


def plot_relevances(model: Any, *, layer: int = 0, ax: Any = None) -> Any:
    """1 / lengthscale² for each input of a GP layer. ``layer`` is a position in ``model.relevances()``."""
    values, ax = np.atleast_2d(_array(model.relevances()[layer])).mean(0), axes(ax)
    names = [str(k) for k in range(len(values))]
    if isinstance(model, DeepGP) and layer % len(model.layers) == 0:
        names = [
            *model.inputs.feature_names(_names(model, 0, model.inputs.dim, "x")),
            *["latent"] * model.latent_inputs,
        ]
    ax.barh(range(len(values)), values, tick_label=names)
    ax.invert_yaxis()
    ax.set(xlabel="relevance (1 / lengthscale²)", ylabel="input of the layer")
    return ax


def _sheet(model: Any, lines: list[np.ndarray], shape: Any, ax: Any) -> Any:
    """Lines of images on one canvas. Missing cells are red, and the gaps grey."""
    import matplotlib

    held, side = model.formats[0].shape if model.formats else (), math.isqrt(model.dim)
    shape = tuple(shape or (held if len(held) > 1 else (side, side)))
    if math.prod(shape) != model.dim or shape[2:] not in ((), (1,), (3,)):
        raise ValueError(
            f"Give the shape of an image of {model.dim} cells: (height, width) or (height, width, 3)."
        )
    images = np.stack(lines).astype(float).reshape(len(lines), -1, *shape[:2], math.prod(shape[2:]))
    low, high = np.nanpercentile(images, [0.5, 99.5])
    scaled = ((images - low) / ((high - low) or 1)).clip(0, 1)
    colours = np.where(np.isnan(scaled).any(-1, keepdims=True), matplotlib.colors.to_rgb("tab:red"), scaled)
    padded = np.pad(colours, [(0, 0), (0, 0), (1, 0), (1, 0), (0, 0)], constant_values=0.6)
    canvas = np.concatenate(list(np.concatenate(list(padded), 1)), 1)[1:, 1:]
    ax = axes(ax, (8, 0.2 + 7.5 * canvas.shape[0] / canvas.shape[1]))
    ax.imshow(canvas, interpolation="nearest")
    ax.set(xticks=[], yticks=[], frame_on=False)
    return ax


def plot_samples(
    model: Any, grid: tuple[int, int] = (4, 12), *, shape: Any = None, seed: int | None = 0, ax: Any = None
) -> Any:
    """A sheet of new images. ``shape`` defaults to that of the training rows, or to a square."""
    return _sheet(model, np.split(_array(model.sample(math.prod(grid), seed=seed)), grid[0]), shape, ax)


def plot_imputations(
    model: Any, x: Any, *, num_samples: int = 3, shape: Any = None, seed: int | None = 0, ax: Any = None
) -> Any:
    """The first 12 images of ``x`` with their holes, then as `impute` fills them, then posterior draws."""
    rows = model._rows([model._table(x)]).take(slice(12))[0].double()
    lines = [rows, model.impute(rows, seed=seed), *model.impute(rows, num_samples=num_samples, seed=seed)]
    ax = _sheet(model, list(map(_array, lines)), shape, ax)
    height = (ax.get_ylim()[0] + 1.5) / len(lines)
    ax.set_yticks((np.arange(len(lines)) + 0.5) * height - 1, ["given", "filled", *["draw"] * num_samples])
    ax.tick_params(length=0)
    return ax


def plot_predictions(
    model: DeepGP, x: Any, y: Any = None, *, along: Any = 0, output: int = 0, ax: Any = None
) -> Any:
    """The predictive median with its 50% and 90% bands along one input, and the data. Others sit at a central row."""
    inputs = _array(
        model._rows(model._tables([x], {"x": model._columns()["x"]})).take(slice(None))[0]
    ).astype(float)
    known = (model.formats and model.formats[0].columns) or []
    along = known.index(along) if isinstance(along, str) else along
    low, high = np.nanmin(inputs[:, along]), np.nanmax(inputs[:, along])
    line = np.linspace(
        max(1.15 * low - 0.15 * high, 0 if low >= 0 else -np.inf), 1.15 * high - 0.15 * low, 200
    )
    if known and "labels" in (model.formats[0].types or [{}] * len(known))[along]:
        line = np.arange(high + 1)
    grid = np.tile(np.nanquantile(inputs, 0.5, axis=0, method="lower"), (len(line), 1))
    grid[:, along] = line
    levels = model.predict(grid, num_samples=256).quantile([0.05, 0.25, 0.5, 0.75, 0.95])
    bands, ax = levels.reshape(5, len(grid), -1)[..., output], axes(ax)
    for k, label in enumerate(["90%", "50%"]):
        ax.fill_between(
            grid[:, along], bands[k], bands[4 - k], color="C0", alpha=0.15 + 0.15 * k, lw=0, label=label
        )
    ax.plot(grid[:, along], bands[2], color="C0", label="median")
    if y is not None:
        targets = _array(model._rows(model._tables([x, y])).take(slice(None))[1])
        ax.scatter(inputs[:, along], targets[:, output], s=6, color="black", label="data")
    names = _names(model, 0, inputs.shape[1], "x")[along], _names(model, 1, model.likelihood.dim, "y")[output]
    ax.set(xlabel=names[0], ylabel=names[1])
    ax.legend()
    return ax


def plot_density(model: Any, x: Any = None, *, resolution: int = 60, ax: Any = None, **options: Any) -> Any:
    """The density of a model of two real columns, under the rows ``x``. ``options`` go to ``log_density``."""
    if model.dim != 2 or any(model.likelihood.discrete_columns()):
        raise ValueError("plot_density takes a model of two real columns.")
    table = model._table(model.sample(2000, seed=0) if x is None else x)
    points = _array(model._rows([table]).sample(_MOST_POINTS)[0]).astype(float)
    low, high = np.nanquantile(points, [0.002, 0.998], axis=0)
    lines = np.linspace(1.15 * low - 0.15 * high, 1.15 * high - 0.15 * low, resolution).T
    grid = np.stack(np.meshgrid(*lines), -1).reshape(-1, 2)
    inside = ~_array(model.likelihood.invalid(torch.tensor(grid, device=model.device))).any(1)
    density, ax = np.zeros(len(grid)), axes(ax, (5.5, 4.5))
    density[inside] = np.exp(model.log_density(grid[inside], **{"seed": 0} | options).values)
    mesh = ax.pcolormesh(*lines, density.reshape(resolution, -1), cmap="Blues", shading="gouraud")
    ax.figure.colorbar(mesh, ax=ax, label="density")
    if x is not None:
        ax.scatter(*points.T, s=2, color="black", alpha=0.3, linewidths=0)
    first, second = _names(model, 0, 2, "x")
    ax.set(xlabel=first, ylabel=second, xlim=lines[0, [0, -1]], ylim=lines[1, [0, -1]])
    return ax


def plot_comparison(table: Any, *, ax: Any = None) -> Any:
    """What `compare` returned: each mean with two standard errors, of its own and of its gap to the best."""
    ax, places = axes(ax, (6.5, 1.5 + 0.5 * len(table))), np.arange(len(table))
    ax.errorbar(table["mean"], places, xerr=2 * table["stderr"], fmt="o", color="black", label="mean")
    paired = 2 * table["difference_stderr"].iloc[1:]
    ax.errorbar(
        table["mean"].iloc[1:], places[1:] - 0.25, xerr=paired, fmt="^", color="C0", label="gap to the best"
    )
    ax.axvline(table["mean"].iloc[0], color="grey", linestyle=":")
    kinds = table["kind"].str.replace("_", " ")
    ax.set_yticks(places, [f"{_text(name)} ({kind})" for name, kind in zip(table.index, kinds, strict=True)])
    ax.set(xlabel="held-out log-density, nats a row (± 2 standard errors)", ylim=(len(table) - 0.5, -0.7))
    ax.legend(loc="upper left")
    return ax


def plot_ranks(ranks: Ranks, *, ax: Any = None) -> Any:
    """A histogram of each site's ranks from `simulate_ranks`. Right inference makes it flat."""
    ax, edges = axes(ax), np.linspace(0, 1, 11)
    steps = [
        ax.stairs(np.histogram(r, edges, density=True)[0], edges, linewidth=2) for r in ranks.ranks.values()
    ]
    ax.axhline(1, color="grey", linestyle=":")
    ax.set(xlabel="rank of the true value among posterior draws", ylabel="density")
    ax.legend(steps, map(_text, ranks.ranks))
    return ax
