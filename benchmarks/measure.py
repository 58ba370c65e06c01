"""Timing, memory and data for the benchmarks."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch


def load(folder: Path | None, name: str) -> Any:
    if folder is None:
        raise SystemExit(f"This benchmark needs {name}.npz: pass its folder as --data.")
    return np.load(folder / f"{name}.npz")


def binarised(folder: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """MNIST's 58,000 training images and its test set. The first 2000 validation images chose the settings."""
    data = load(folder, "binarized_mnist")
    return np.r_[data["train"], data["valid"][2000:]], data["test"]


@contextmanager
def flushed() -> Iterator[None]:
    """Peers run with subnormal floats flushed to zero; ppdeep runs without that help."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def seconds_of(call: Callable[[], Any], repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def race(
    label: str, peer: Callable[[], Any], ours: dict[str, Callable[[], Any]], repeats: int, rounds: int = 7
) -> list[float]:
    """Time the calls in turn, round after round; print and return the median ratios to the peer."""
    peer_times, our_times = [], {name: [] for name in ours}
    for _ in range(rounds):
        with flushed():
            peer_times.append(seconds_of(peer, repeats))
        for name, call in ours.items():
            our_times[name].append(seconds_of(call, repeats))
    ratios = {
        name: statistics.median(theirs / mine for theirs, mine in zip(peer_times, times, strict=True))
        for name, times in our_times.items()
    }
    shown = (
        f"{name} {1e3 * statistics.median(our_times[name]):.2f} ms ({r:.2f}x)" for name, r in ratios.items()
    )
    print(f"  {label}: peer {1e3 * statistics.median(peer_times):.2f} ms; {'; '.join(shown)}", flush=True)
    return list(ratios.values())


def peak_memory() -> float:
    """The most that this process has held, in GB (Linux)."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1e6


def _with_peak(function: Callable[..., Any], threads: int, *arguments: Any) -> tuple[Any, float]:
    torch.set_num_threads(threads)
    return function(*arguments), peak_memory()


def in_new_process(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """The function's result, and the peak resident memory of the whole process, in GB (Linux)."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, function, torch.get_num_threads(), *arguments).result()


def in_processes(function: Callable[..., Any], jobs: list[tuple]) -> Iterator[Any]:
    """The results in order, from as many one-thread processes as there are threads."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(torch.get_num_threads(), context, torch.set_num_threads, (1,)) as pool:
        yield from pool.map(function, *zip(*jobs, strict=True))


def first_budget(
    label: str, run: Callable[[float, int], tuple[float, float]], goal: float, budgets: tuple[float, ...]
) -> None:
    """Fit afresh, in new processes, at growing time budgets, until the median of three seeds reaches the goal."""
    for budget in budgets:
        runs = [in_new_process(run, budget, seed)[0] for seed in range(3)]
        seconds, score = map(statistics.median, zip(*runs, strict=True))
        verdict = f"{300 / seconds:.1f}x sooner" if score >= goal else "not yet"
        print(f"  {label}: ppdeep after {seconds:.1f} s: {score:.3f} ({verdict})", flush=True)
        if score >= goal:
            break
