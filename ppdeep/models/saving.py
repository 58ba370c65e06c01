"""Opening saved models. Anyone can recompute a checksum, so nothing in a file's tree is taken on trust."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ppdeep import files, recipes
from ppdeep.allowance import Allowance, Exceeded
from ppdeep.data import Format
from ppdeep.infer import History
from ppdeep.models.estimator import Estimator
from ppdeep.runtime import LOCK, forked

_ENTRIES = {"recipe": dict, "dtype": str, "formats": list, "weights": dict, "history": dict}


def load(path: files.PathLike, into: Any = None) -> Any:
    """Open a saved model, or a checkpoint of its fit, on the CPU. No code from the file is run.

    Args:
        into: a model built as the saved one was, to take its weights. A model with parts that you wrote
            needs it.

    Raises:
        ValueError: if the file is cut short, altered, foreign or newer. ``into`` is then left as it was.
    """
    tree = files.read(path)
    if "recipe" not in tree and "run" in tree:
        raise ValueError(
            f"{path} is a checkpoint of your own program. Resume it with ppdeep.fit(checkpoint=)."
        )
    with _interpreting(path):
        for key, kind in _ENTRIES.items():
            _expect(isinstance(tree.get(key), kind), key)
        own, weights = recipes.own_parts(tree["recipe"]), _weights(tree["weights"])
        formats, history = list(map(_format, tree["formats"])), _history(tree["history"])
        _expect(_dtype(tree["dtype"]).is_floating_point, "dtype")
    if into is None and own:
        raise ValueError(
            f"{path} holds only the weights of your own {', '.join(own):.300}. "
            "Build the model as before, and call ppdeep.load(path, into=model)."
        )
    with LOCK, forked(0):
        model = _built(tree, weights, path) if into is None else _matched(into, tree, weights, path)
        if tree["dtype"] == "float64":
            model.double()
        with _interpreting(path):
            model.load_state_dict(weights)
    model.formats, model.history = formats, history
    return model


@contextmanager
def _interpreting(path: files.PathLike) -> Iterator[None]:
    """Constructors meet a file's values in this block, and may refuse them with an error of any kind."""
    try:
        yield
    except recipes.Unknown as error:
        raise ValueError(f"This ppdeep has {error}, which {path} needs. Upgrade ppdeep.") from None
    except Exception as error:
        reason = str(error) if isinstance(error, ValueError | Exceeded) else repr(error)
        raise ValueError(
            f"{path} has been altered, or comes from a newer ppdeep: {reason.rstrip('.'):.300}."
        ) from error


def _expect(holds: bool, entry: str) -> None:
    if not holds:
        raise ValueError(f"its entry '{entry}' is missing or invalid")


def _dtype(name: str) -> torch.dtype:
    found = vars(torch).get(name)  # getattr would import any of torch's lazy modules
    _expect(isinstance(found, torch.dtype), "dtype")
    return found  # type: ignore[return-value]


def _weights(held: dict[str, Any]) -> dict[str, Tensor]:
    _expect(all(isinstance(value, Tensor) for value in held.values()), "weights")
    return {key.removeprefix("model."): value for key, value in held.items() if key.startswith("model.")}


def _format(held: dict[str, Any]) -> Format:
    held = held | {"shape": tuple(held["shape"])}
    found = Format(**held)
    _dtype(found.dtype)
    _expect(isinstance(found.container, str) and isinstance(found.columns, list | None), "formats")
    _expect(all(isinstance(size, int) and size > 0 for size in found.shape), "formats")
    _expect(found.types is None or len(found.types) == len(found.columns or ()), "formats")
    for kind in found.types or ():
        _expect(isinstance(kind["dtype"], str) and isinstance(kind.get("labels", []), list), "formats")
    return found


def _history(held: dict[str, Any]) -> History:
    found = History(**held)
    _expect(isinstance(found.records, list) and isinstance(found.best_epoch, int | None), "history")
    _expect(all(isinstance(v, int | float) for record in found.records for v in record.values()), "history")
    return found


def _built(tree: dict[str, Any], weights: dict[str, Tensor], path: files.PathLike) -> Estimator:
    with _interpreting(path):
        with Allowance(tree):
            model = recipes.rebuild(tree["recipe"])
        _expect(isinstance(model, Estimator), "recipe")
        _expect(len(tree["formats"]) in (0, len(model._columns())), "formats")
        if key := _misfit(model, weights):
            raise ValueError(f"its weights do not fit its arguments at {key}")
    return model


def _matched(model: Any, tree: dict[str, Any], weights: dict[str, Tensor], path: files.PathLike) -> Any:
    """Refuse a model that the weights do not belong to, before anything of its own is changed."""
    recipe = tree["recipe"]
    if recipes.describe(model).get("part") != recipe.get("part"):
        raise ValueError(
            f"{path} holds a {recipe.get('part', 'subclass')!s:.100}, not a {type(model).__name__}."
        )
    unsettled = model._open_arguments()
    trial = copy.deepcopy(model) if unsettled else model
    with _interpreting(path):
        saved = recipe.get("arguments", {})
        with Allowance(tree):
            if changes := {key: recipes.rebuild(saved[key]) for key in unsettled if key in saved}:
                trial._remake(**changes)
        argument = recipes.difference(recipe, recipes.describe(trial))
    if argument:
        raise ValueError(f"The model is not built like the one in {path}: they differ in {argument}.")
    if key := _misfit(trial, weights):
        raise ValueError(f"The model is not built like the one in {path}: they differ at {key:.300}.")
    if changes:
        model._remake(**changes)
    return model


def _misfit(model: Any, weights: dict[str, Tensor]) -> str | None:
    """In quotes, the first tensor that only one side has, or that differs in shape or in its kind of number."""
    ours, saved = (
        {(key, t.shape, t.is_floating_point(), t.is_complex()) for key, t in found.items()}
        for found in (model.state_dict(), weights)
    )
    return min((repr(key) for key, *_ in ours ^ saved), default=None)
