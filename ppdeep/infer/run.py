"""One run of the training loop: its steps, scores and checkpoints."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler
from tqdm.auto import tqdm

from ppdeep import files, recipes
from ppdeep.infer.batches import Batch, Loader, Rows
from ppdeep.infer.history import History
from ppdeep.infer.particles import draw
from ppdeep.infer.schedule import Plateau, Schedule
from ppdeep.infer.state import State
from ppdeep.infer.structure import RowTerms, global_latents
from ppdeep.infer.svi import SVI, Gradients
from ppdeep.runtime import forked, random_state, set_random_state, unvalidated
from ppdeep.team import Team

_STEPS_BETWEEN_SCORES = 50
_STEPS_BETWEEN_GPU_READS = 64


class DivergenceError(FloatingPointError):
    """The loss stopped being finite. The parameters are back at their last good state."""


@dataclass
class Run:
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
    team: Team
    seed: int  # the same in all processes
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
        self.state = State(self.svi, self._own_rows(batch), self.kwargs)
        if self.team.size > 1:
            self._join_team()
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

    def _join_team(self) -> None:
        if isinstance(getattr(getattr(self.train, "loader", None), "sampler", None), DistributedSampler):
            raise ValueError(
                "The fit divides each batch among the processes: leave out the DistributedSampler."
            )
        tensors = self.state.tensors(of_loss=False)
        self.team.agree(
            self.train.fingerprint() if isinstance(self.train, Rows) else len(self.train), "their data"
        )
        self.team.agree({name: tensor.shape for name, tensor in tensors.items()}, "their models")
        self.team.agree((self.epochs, self.max_time, self.patience), "their budgets")
        self.team.agree(self.checkpoint and self.checkpoint.exists(), "whether they find the checkpoint")
        self.team.copy_first([*tensors.values(), *self.state.read.values()])

    def _own_rows(self, batch: Batch) -> Batch:
        """This process's share. All rows at once stay whole, as a guide may have parameters for each."""
        if self.team.size == 1 or self.train.steps == 1:
            return batch
        start = min(self.team.rank, len(batch[0]) - 1)  # with too few rows, one that counts for nothing
        return tuple(part[start :: self.team.size].contiguous() for part in batch)

    def _gradients(self, batch: Batch) -> Gradients:
        """Where each process's loss stands for all the data, they are averaged: global terms then count once."""
        found, team, size = (
            self.svi.gradients(*self._own_rows(batch), **self.kwargs),
            self.team,
            len(batch[0]),
        )
        if team.size == 1:
            return found
        own = size / team.size if self.train.steps == 1 else len(range(team.rank, size, team.size))
        loss, *values = team.sum([found.loss, *found.values], own / size if self.scaled else float(own > 0))
        return Gradients(loss, found.parameters, values)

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
        return self.team.first(time.perf_counter() - self.started)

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
        order = self.team.size == 1 or torch.Generator().manual_seed(self.seed + 7919 * self.epoch)
        for batch in self.train.batches(order):
            spent = max(
                self.step / planned, self._seconds() / self.max_time if self.max_time < math.inf else 0
            )
            if spent >= 1 and self.step > first:
                break
            gradients = self._gradients(batch)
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
        is_costly = self.held_out is not None and getattr(self.svi.loss, "needs_score", False)
        interval = max(_STEPS_BETWEEN_SCORES * (3 if is_costly else 1), (self.patience or 0) // 6)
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
        self.team.copy_first(self.state.tensors(of_loss=False).values())  # running statistics drift apart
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
        if self.plateau.observe(score, self.step, patience, len(self.train)) and self.plateau.mark < math.inf:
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
        return self.team.first(total / len(held_out))

    def _write(self, path: Path) -> None:
        counters = {"epoch": self.epoch, "step": self.step, "first_epoch": self.first_epoch}
        run: dict[str, Any] = {
            "data": self.train.fingerprint(),
            "counters": counters | {"unscored": self.unscored},
            "seconds": self._seconds(),
            "plateau": asdict(self.plateau),
            "random": random_state(),
            "training": self.state.export(),
        }
        if self.team.size > 1:  # each has noise of its own, and persistent chains
            own = {
                name: t.cpu() for name, t in run["training"]["tensors"].items() if name.startswith("loss.")
            }
            run["processes"] = self.team.gather({"random": run["random"], "tensors": own})
        if self.team.rank == 0:
            files.write(
                path,
                {**self.state.header(), "weights": self.kept, "history": asdict(self.history), "run": run},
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
            processes = run.get("processes", [{"random": run["random"], "tensors": {}}])
            if self.team.rank < len(processes):  # a further process keeps its fresh noise
                set_random_state(processes[self.team.rank]["random"])
                run["training"]["tensors"] |= processes[self.team.rank]["tensors"]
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
