"""Kill fits at random moments, and check that their checkpoints open and resume to the uninterrupted result.

Every other kill lands while a checkpoint is being written. It needs Linux.
"""

import argparse
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch._dynamo  # a fit imports it, and here that is paid for once

import ppdeep
from ppdeep.files import DRAFT_PREFIX

_t = np.random.default_rng(0).normal(size=(400, 6))
REAL = _t + np.sin(2 * _t[:, :1])
BITS = (_t + 2 * _t[:, :1] > 0.5).astype("float32")

FAMILIES: dict[str, Callable[[], tuple[Any, ...]]] = {
    "DLGM": lambda: (ppdeep.DLGM(6, 2, hidden_dims=16), REAL),
    "DBN": lambda: (ppdeep.DBN(6, (6, 6)), BITS),
    "DBM": lambda: (ppdeep.DBM(6, (6, 4)), BITS),
    "DeepGP": lambda: (ppdeep.DeepGP(5, num_inducing=8), REAL[:, 1:], REAL[:, 0]),
    "DDM": lambda: (ppdeep.DDM(6, depth=1), REAL),
}
_ATTEMPTS = 30  # a fit may end before its kill


class Fit(NamedTuple):
    family: str
    epochs: int


def run(fit: Fit, folder: Path, checkpoint: bool) -> None:
    model, *arrays = FAMILIES[fit.family]()
    options = {"epochs": fit.epochs, "batch_size": 32, "validation": 0.1, "device": "cpu", "progress": False}
    model.fit(*arrays, seed=0, checkpoint=folder / "checkpoint" if checkpoint else None, **options)
    model.save(folder / "result")


def start(fit: Fit, folder: Path, checkpoint: bool = True) -> Any:
    # All fits run in children: autograd cannot be used on both sides of a fork.
    child = multiprocessing.get_context("fork").Process(target=run, args=(fit, folder, checkpoint))
    child.start()
    return child


def finish(fit: Fit, folder: Path, checkpoint: bool = True) -> Any:
    child = start(fit, folder, checkpoint)
    child.join()
    if child.exitcode:
        raise RuntimeError(f"The fit of a {fit.family} in {folder} failed.")
    return ppdeep.load(folder / "result")


def holds(folder: Path, prefix: str) -> bool:
    return any(name.startswith(prefix) for name in os.listdir(folder))


def stop_in_a_write(child: Any, folder: Path) -> None:
    """A write takes a millisecond, so the child is stopped before it is known to be in one."""
    while child.is_alive():
        if holds(folder, DRAFT_PREFIX):
            os.kill(child.pid, signal.SIGSTOP)
            os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            if holds(folder, DRAFT_PREFIX):
                return
            os.kill(child.pid, signal.SIGCONT)
        time.sleep(1e-4)


def kill(fit: Fit, folder: Path, delay: float, in_a_write: bool) -> bool:
    """Whether the fit was still running when it was killed, ``delay`` seconds after its first checkpoint."""
    child = start(fit, folder)
    try:
        while child.is_alive() and not holds(folder, "checkpoint"):
            time.sleep(1e-3)
        time.sleep(delay)
        if in_a_write:
            stop_in_a_write(child, folder)
    finally:
        child.kill()
        child.join()
    if child.exitcode > 0:
        raise RuntimeError(f"The fit of a {fit.family} in {folder} failed.")
    return bool(child.exitcode == -signal.SIGKILL)


def is_same(model: Any, expected: Any) -> bool:
    ours, theirs = model.state_dict(), expected.state_dict()
    same_weights = all(np.array_equal(ours[key], theirs[key], equal_nan=True) for key in theirs)
    return same_weights and model.history["loss"] == expected.history["loss"]


def trial(fit: Fit, expected: Any, root: Path, delay: float, in_a_write: bool) -> tuple[bool, bool]:
    """Whether the resumed fit gave the ``expected`` model, and whether the kill left a draft."""
    for _ in range(_ATTEMPTS):
        folder = Path(tempfile.mkdtemp(dir=root))
        if kill(fit, folder, delay, in_a_write):
            # A family that trains in stages keeps a checkpoint for each.
            epochs = {
                path.name: len(ppdeep.load(path).history) for path in sorted(folder.glob("checkpoint*"))
            }
            if epochs.get("checkpoint", 0) < len(expected.history):
                break
        delay *= 0.8
    else:
        raise RuntimeError(f"{_ATTEMPTS} fits of a {fit.family} ended before they could be killed.")
    drafted, same = holds(folder, DRAFT_PREFIX), is_same(finish(fit, folder), expected)
    moment = f"{delay:.2f} s{', in a write' if drafted else ''}"
    print(
        f"{fit.family:7}{moment:19}{'same' if same else 'DIFFERENT':10}resumed from epochs {epochs}",
        flush=True,
    )
    return same, drafted


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kill_fit", description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="for the moments")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    chance, results = random.Random(arguments.seed), []
    with tempfile.TemporaryDirectory() as root:
        for position, family in enumerate(arguments.families):
            fit, began = Fit(family, arguments.epochs), time.perf_counter()
            expected = finish(fit, Path(root), checkpoint=False)
            seconds = time.perf_counter() - began
            count = len(range(position, arguments.kills, len(arguments.families)))
            for number in range(count):
                delay = seconds * (number + chance.random()) / count  # spread out, to reach every stage
                results.append(trial(fit, expected, Path(root), delay, in_a_write=number % 2 == 0))
    same, drafted = map(sum, zip(*results, strict=True))
    print(f"The same result after {same} of {len(results)} kills, {drafted} of them during a write.")
    sys.exit(same < len(results))


if __name__ == "__main__":
    main()
