"""The fast step's recording, for many calls of a function that needs no gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ppdeep.recording import rewrite, runners
from ppdeep.recording.graph import Untraceable, record
from ppdeep.runtime import forked

_CALLS_TO_REPAY = 30


def replayed(function: Callable, calls: int, *examples: Any, same_noise: bool = False) -> Callable:
    """The function's recording, if that many calls repay one and it gives the same; else the function itself.

    Arguments and results are tensors, in any nesting of lists and dicts, and keep their shapes from call to call.
    Any other tensor that the function reads must stay as it is.

    Args:
        same_noise: each call will be made under ``forked(0)``, so what follows from the noise alone is kept too.
    """
    if calls < _CALLS_TO_REPAY:
        return function
    leaves, layout = tree_flatten(examples)

    def flat(*tensors: Tensor) -> list[Tensor]:
        return tree_leaves(function(*tree_unflatten(tensors, layout)))

    try:
        with forked(0):
            graph = record(flat, leaves, same_noise)
    except Untraceable:
        return function
    rewrite.simplify(graph.nodes)
    run = runners.interpret(rewrite.with_fast_products(graph.nodes, bfloat16=False), graph.captured)
    with forked(0):
        expected, results = tree_flatten(function(*examples))
    with forked(0):  # they differ if the function has other noise or state
        pairs = zip(run(*leaves, *graph.captured), expected, strict=True)
    if not all(torch.allclose(a, b, rtol=1e-3, atol=1e-4, equal_nan=True) for a, b in pairs):
        return replayed(function, calls, *examples) if same_noise else function
    return lambda *given: tree_unflatten(run(*tree_leaves(given), *graph.captured), results)
