"""The one training loop, behind every ``fit``."""

import inspect
import math
import numbers
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import pyro
import torch
from pyro.optim import PyroLRScheduler, PyroOptim
from torch import Tensor
from tqdm.auto import tqdm

from ppdeep import files, recipes
from ppdeep.infer.batches import Batch, Loader, Rows, as_batches
from ppdeep.infer.history import History
from ppdeep.infer.optimizers import adam
from ppdeep.infer.particles import draw
from ppdeep.infer.schedule import SCHEDULES, Plateau, Schedule
from ppdeep.infer.state import State, owner_of
from ppdeep.infer.structure import RowTerms, global_latents
from ppdeep.infer.svi import SVI, Precision
from ppdeep.runtime import LOCK, forked, random_state, set_random_state, unused_seed, unvalidated

BATCH_SIZE = 128
_STEPS_TO_REPAY_RECORDING = 100
_STEPS_BETWEEN_SCORES = 50
_STEPS_BETWEEN_GPU_READS = 64


class DivergenceError(FloatingPointError):
    """The loss stopped being finite. The parameters are back at their last good state."""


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
    loss = pyro.infer.Trace_ELBO() if loss is None else loss
    modules = [owner for owner in map(owner_of, (model, guide, loss)) if owner is not None]
    held = (parameter.device for module in modules for parameter in module.parameters())
    train = as_batches(data, next(held, None) if device == "auto" else torch.device(device))
    torch.empty(0, device=train.device)  # a GPU has no generator to seed until it is first used
    with LOCK, forked(unused_seed() if seed is None else seed):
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
        return _Run(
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
        ).run(progress)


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


@dataclass
class _Run:
    svi: SVI
    train: Rows | Loader
    held_out: Rows | Loader | None
    kwargs: dict[str, int]
    schedule: Schedule
    epochs: float
    max_time: float
    patience: int | None
    score: Callable[..., Tensor] | None
    before_score: Callable[[], Any] | None
    checkpoint: Path | None
    history: History
    started: float
    epoch: int = 0
    step: int = 0
    plateau: Plateau = field(default_factory=Plateau)
    unscored: list[float] = field(default_factory=list)  # the losses of the epochs since the last score

    def run(self, progress: bool | None) -> History:
        self._prepare()
        total = None if math.isinf(self.epochs) else self.epochs
        hidden = None if progress is None else not progress
        next_write = 0.0
        try:
            with unvalidated(), tqdm(total=total, initial=self.epoch, unit=" epochs", disable=hidden) as bar:
                while not (reason := self._reason_to_stop()):
                    record = self._train_epoch()
                    self._judge(record)
                    self.history.records.append(record)
                    if self.checkpoint and ((now := self._seconds()) >= next_write or self._reason_to_stop()):
                        self._write(self.checkpoint)
                        next_write = now + 20 * (self._seconds() - now)  # at most a twentieth of the time
                    shown = {"loss": record["loss"], "best": self.plateau.best}
                    bar.set_postfix({k: f"{v:.3f}" for k, v in shown.items() if v < math.inf}, refresh=False)
                    bar.update()
            self.history.stopped = reason
        except BaseException as error:
            self.history.stopped = "diverged" if isinstance(error, DivergenceError) else "interrupted"
            raise
        finally:
            self.state.restore(self.kept)
        return self.history

    def _prepare(self) -> None:
        """Run the program once, so that lazy parameters exist, and take up a checkpoint if there is one."""
        batch = next(self.train.batches(False))
        self.state = State(self.svi, batch, self.kwargs)
        getattr(self.svi.loss, "report", dict)()  # that run belongs to no epoch
        self.scaled = self._read_structure(batch)
        self.kept = self.state.snapshot()  # what the fit leaves behind if it ends now
        self.first_epoch = int(self.history.records[-1]["epoch"]) if self.history.records else 0
        self.history.best_epoch = None
        if self.checkpoint and self.checkpoint.exists():
            self._resume(self.checkpoint)
        elif self.held_out is not None:
            # The starting state competes too, so that a second fit cannot undo the first.
            self.plateau.best = min(math.inf, self._validate(self.held_out))
            self.history.best_epoch = self.first_epoch
        if self.checkpoint and not self.checkpoint.parent.is_dir():
            raise FileNotFoundError(f"The checkpoint's folder {self.checkpoint.parent} does not exist.")

    def _read_structure(self, batch: Batch) -> bool:
        """Whether a batch's loss stands for the whole data set. With global latents, it has to."""
        if self.train.steps == 1 and (self.held_out is None or self.score):
            return True
        with self.state.evaluating():
            self.row_terms = RowTerms(global_latents(self.svi.model, self.svi.guide, batch, self.kwargs))
            with torch.no_grad(), self.row_terms:
                draw(self.svi.model, self.svi.guide, batch, self.kwargs, None)
        scaled = self.train.steps == 1 or self.row_terms.scale != 1
        for name in () if scaled else self.row_terms.global_names:
            raise ValueError(
                f"Site '{name}' is shared by all rows, so a minibatch would overweigh its prior. "
                "Give the model and guide a num_data argument, and scale the rows by num_data / len(batch)."
            )
        return scaled

    def _seconds(self) -> float:
        return time.perf_counter() - self.started

    def _reason_to_stop(self) -> str:
        if self.plateau.converged:
            return "converged"
        if self.epoch >= self.epochs:
            return "epochs"
        return "max_time" if self.step and self._seconds() >= self.max_time else ""

    def _train_epoch(self) -> dict[str, float]:
        planned = self.epochs * self.train.steps
        window = 1 if self.train.device.type == "cpu" else _STEPS_BETWEEN_GPU_READS
        pending: list[Tensor] = []
        total, rows, rate, first, began = 0.0, 0, 0.0, self.step, self._seconds()
        for batch in self.train.batches(True):
            spent = max(self.step / planned, self._seconds() / self.max_time)
            if spent >= 1 and self.step > first:
                break
            gradients = self.svi.gradients(*batch, **self.kwargs)
            size = len(batch[0])
            pending.append(gradients.loss * (size / len(self.train)) if self.scaled else gradients.loss)
            self.step, rows = self.step + 1, rows + size
            if len(pending) == window:
                total += self._read(pending, batch)
            rate = self.schedule(self.step - 1, min(spent, 1.0)) * self.plateau.rate
            self.svi.apply(gradients, rate)
        total += self._read(pending, batch)
        self.epoch += 1
        now = self._seconds()
        affordable = (self.max_time - now) * (self.step - first) / (now - began)
        if min(planned, affordable) < math.inf and self.step > 100:
            # A fit that may stop early cannot count on its whole budget.
            self.svi.expected_steps = min(planned - self.step, affordable) / (4 if self.patience else 1)
        epoch = self.first_epoch + self.epoch
        record = {"epoch": epoch, "step": self.step, "seconds": now, "rate": rate, "loss": total / rows}
        return record | getattr(self.svi.loss, "report", dict)()

    def _read(self, pending: list[Tensor], batch: Batch) -> float:
        losses = [loss.item() for loss in pending] if len(pending) < 2 else torch.stack(pending).tolist()
        pending.clear()
        for position, loss in enumerate(losses):
            if not math.isfinite(loss):
                raise self._divergence(self.step - len(losses) + position + 1, batch)
        return sum(losses)

    def _divergence(self, step: int, batch: Batch | None) -> DivergenceError:
        return DivergenceError(
            f"The fit diverged at step {step}: {self.state.blame(batch)}. The last good state is kept. "
            "Try a lower learning rate."
        )

    def _judge(self, record: dict[str, float]) -> None:
        """Score the epoch, keep its state if it is the one to return, and let the plateau rule see it."""
        self.unscored.append(record["loss"])
        record["validation"] = math.nan
        interval = max(_STEPS_BETWEEN_SCORES, (self.patience or 0) // 6)
        if len(self.unscored) * self.train.steps < interval and not self._reason_to_stop():
            return
        if self.train.steps == 1 and hasattr(self.svi.loss, "settle"):
            with torch.no_grad():
                self.svi.loss.settle(
                    self.svi.model, self.svi.guide, *next(self.train.batches(False)), **self.kwargs
                )
        if not self.state.is_finite():
            raise self._divergence(self.step, None)
        if self.before_score:
            with torch.no_grad():
                self.before_score()
        if self.held_out is None:
            score = sum(self.unscored) / len(self.unscored)
            self.kept = self.state.snapshot()
        else:
            score = record["validation"] = self._validate(self.held_out)
            if not (math.isfinite(score) or math.isfinite(self.plateau.best)):
                raise ValueError(
                    "The validation score is not finite. Look for NaN or huge values in its data."
                )
            if score < self.plateau.best:
                self.kept, self.history.best_epoch = self.state.snapshot(), int(record["epoch"])
        self.unscored = []
        patience = self.patience or 2**62
        if self.plateau.observe(score, self.step, patience) and self.plateau.mark < math.inf:
            self.state.restore(self.kept)

    def _validate(self, held_out: Rows | Loader) -> float:
        total = 0.0
        # The same noise each time, so that scores differ by the parameters alone.
        with forked(0), torch.no_grad(), unvalidated(), self.state.evaluating():
            for batch in held_out.batches(False):
                if self.score:
                    total += float(self.score(*batch))
                else:
                    with self.row_terms:
                        total += self.svi.evaluate_loss(*batch, **self.kwargs) / self.row_terms.scale
        return total / len(held_out)

    def _write(self, path: Path) -> None:
        counters = {"epoch": self.epoch, "step": self.step, "first_epoch": self.first_epoch}
        run = {
            "data": self.train.fingerprint(),
            "counters": counters | {"unscored": self.unscored},
            "seconds": self._seconds(),
            "plateau": asdict(self.plateau),
            "random": random_state(),
            "training": self.state.export(),
        }
        files.write(
            path, {**self.state.header(), "weights": self.kept, "history": asdict(self.history), "run": run}
        )

    def _resume(self, path: Path) -> None:
        tree = files.read(path)
        run = tree.get("run", {})
        if not self.train.matches(run.get("data")):
            raise ValueError(
                f"{path} is no checkpoint of a fit on this data and batch size. Use another path."
            )
        if argument := recipes.difference(tree.get("recipe"), self.state.header().get("recipe")):
            raise ValueError(f"{path} is a checkpoint of another model: they differ in {argument}.")
        try:
            ours, theirs = (
                {name: t.shape for name, t in kept.items()} for kept in (self.kept, tree["weights"])
            )
            plateau, history = Plateau(**run["plateau"]), History(**tree["history"])
            counters = [int(run["counters"][key]) for key in ("epoch", "step", "first_epoch")]
            unscored, seconds = list(map(float, run["counters"]["unscored"])), float(run["seconds"])
            set_random_state(run["random"])
            self.state.load(run["training"], path)
            if ours != theirs:
                raise KeyError("weights")
        except (AttributeError, KeyError, RuntimeError, TypeError) as error:
            self.state.restore(self.kept)
            raise ValueError(f"{path} has been altered: {error!r:.200}. Use another path.") from error
        self.kept, self.plateau, self.unscored = tree["weights"], plateau, unscored
        self.epoch, self.step, self.first_epoch = counters
        vars(self.history).update(vars(history))
        self.started -= seconds
