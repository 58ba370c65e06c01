"""`fit`, the way into the one training loop."""

import inspect
import math
import numbers
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyro
import torch
from pyro.optim import PyroLRScheduler, PyroOptim
from torch import Tensor

from ppdeep import files
from ppdeep.infer.batches import Loader, Rows, as_batches
from ppdeep.infer.history import History
from ppdeep.infer.optimizers import adam
from ppdeep.infer.run import Run
from ppdeep.infer.schedule import SCHEDULES, Schedule
from ppdeep.infer.state import owner_of
from ppdeep.infer.svi import SVI, Precision
from ppdeep.runtime import LOCK, forked, unused_seed
from ppdeep.team import Team

BATCH_SIZE = 128
_STEPS_TO_REPAY_RECORDING = 50


def fit(
    model: Callable,
    guide: Callable,
    data: Any,
    *,
    validation: Any = None,
    epochs: int | None = None,
    max_time: float | None = None,
    batch_size: int | None = None,
    loss: Any = None,
    optimizer: PyroOptim | None = None,
    schedule: str | Schedule = "linear",
    patience: int | None = 300,
    score: Callable[..., Tensor] | None = None,
    before_score: Callable[[], Any] | None = None,
    device: str | torch.device = "auto",
    precision: Precision = "float32",
    compile: bool | None = None,
    trace: bool = True,
    cuda_graph: bool = True,
    distributed: bool = True,
    seed: int | None = None,
    progress: bool | None = None,
    checkpoint: files.PathLike | None = None,
    history: History | None = None,
) -> History:
    """Train any Pyro program. Each batch's arrays are its arguments, with ``num_data=`` if it takes that.

    Args:
        data: an array, tensor or memory map, a tuple of them, or a DataLoader.
        validation: data, or the fraction of rows to hold out. The best state on it is kept.
        epochs, max_time: budgets, the second in seconds. With neither, the fit ends when the score stalls.
        batch_size: by default 128 if the model takes ``num_data``, and otherwise all rows.
        loss, optimizer: as for `SVI`; by default ``Trace_ELBO`` and Adam at 0.01.
        schedule: ``"linear"``, ``"cosine"``, ``"constant"``, or ``f(step, share_of_budget_spent)``, a
            factor on the learning rate.
        patience: steps without progress before the rate is cut; ``None`` never cuts it or stops early.
        score: the summed validation loss of a batch, in place of ``loss``.
        before_score: called without autograd whenever the state is about to be scored and kept.
        device: ``"auto"`` is where the program's modules are, or else the data.
        precision, compile, trace, cuda_graph: as for `SVI`.
        distributed: divide each batch among the processes of a ``torch.distributed`` group, if there is one.
        progress: show a bar; by default only in a terminal or notebook.
        checkpoint: a file to keep up to date, and to resume from if it exists.
        history: an earlier history to extend.
    """
    started = time.perf_counter()
    check_settings(
        epochs=epochs,
        max_time=max_time,
        batch_size=batch_size,
        patience=patience,
        schedule=schedule,
        optimizer=optimizer,
    )
    team = Team.of(distributed)
    seed = team.gather(unused_seed() if seed is None else seed)[0]
    loss = pyro.infer.Trace_ELBO() if loss is None else loss
    modules = [owner for owner in map(owner_of, (model, guide, loss)) if owner is not None]
    held = (parameter.device for module in modules for parameter in module.parameters())
    train = as_batches(data, next(held, None) if device == "auto" else torch.device(device))
    torch.empty(0, device=train.device)  # a GPU has no generator to seed until it is first used
    with LOCK, forked(team.seed(seed)):
        for module in modules:
            module.to(train.device)
        takes_size = "num_data" in inspect.signature(getattr(model, "forward", model)).parameters
        train = train.resident()
        held_out: Rows | Loader | None = None
        if isinstance(validation, numbers.Real):
            train, held_out = train.split(float(validation)) if validation else (train, None)
        elif validation is not None:
            held_out = as_batches(validation, train.device).resident()
        if isinstance(train, Rows):
            train = replace(train, batch_size=batch_size or (BATCH_SIZE if takes_size else None))
        if isinstance(held_out, Rows):
            held_out = replace(held_out, batch_size=4096 if score else math.ceil(len(train) / train.steps))
        trace = trace and (epochs or math.inf) * train.steps >= _STEPS_TO_REPAY_RECORDING
        options: dict[str, Any] = {"trace": trace, "compile": compile, "cuda_graph": cuda_graph}
        svi = SVI(model, guide, optimizer or adam(0.01), loss, precision=precision, **options)
        # A budget with nothing to validate on is spent in full.
        watched = held_out is not None or (epochs is None and max_time is None)
        if watched and getattr(loss, "needs_score", False) and (held_out is None or score is None):
            raise ValueError(
                f"{type(loss).__name__}'s value is no likelihood, so it cannot end a fit or choose its best "
                "state. Give epochs or max_time without validation, or validation with a score function."
            )
        return Run(
            svi,
            train,
            held_out,
            {"num_data": len(train)} if takes_size else {},
            SCHEDULES[schedule] if isinstance(schedule, str) else schedule,
            epochs or math.inf,
            max_time or math.inf,
            patience if watched else None,
            score,
            before_score,
            Path(checkpoint) if checkpoint is not None else None,
            History() if history is None else history,
            started,
            team,
            seed,
        ).run(progress if team.rank == 0 else False)


def check_settings(**given: Any) -> None:
    """Refuse settings that `fit` cannot take."""
    inspect.signature(fit).bind_partial(**given)
    for name in ("epochs", "max_time", "batch_size"):
        if given.get(name) is not None and not given[name] > 0:
            raise ValueError(f"{name} must be positive, not {given[name]}.")
    if given.get("patience", 1) is None and not (given.get("epochs") or given.get("max_time")):
        raise ValueError("With patience=None nothing ends the fit: give epochs or max_time.")
    if isinstance(schedule := given.get("schedule"), str) and schedule not in SCHEDULES:
        raise ValueError(f"schedule must be a function or one of {', '.join(SCHEDULES)}, not {schedule!r}.")
    if isinstance(given.get("optimizer"), PyroLRScheduler):
        raise ValueError("fit sets learning rates itself: pass a plain optimiser, and schedule=.")
