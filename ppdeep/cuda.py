"""What a GPU needs apart from the same torch code: graphs of launches, larger chunks, and full precision."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_stream = cache(torch.cuda.Stream)  # one for each device, as cuBLAS keeps a workspace for each stream


def room(cells: int, device: torch.device) -> int:
    """A chunk that suits a CPU's cache is too small to fill a GPU."""
    return cells * (32 if device.type == "cuda" else 1)


def capture(call: Callable[[], T], device: torch.device) -> tuple[Callable[[], None], T]:
    """Record a call's launches without running them. Each replay writes into the results returned here."""
    graph = torch.cuda.CUDAGraph()
    with (
        torch.cuda.device(device),
        torch.cuda.graph(graph, stream=_stream(device), capture_error_mode="thread_local"),
    ):
        results = call()
    return graph.replay, results


@contextmanager
def no_waiting() -> Iterator[None]:
    """In this block, a call that would wait for the GPU raises a RuntimeError."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls the switch a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Switch off the caller's autocast and TensorFloat-32, which leave a product three digits."""
    matmul: Any = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        matmul.fp32_precision = before
