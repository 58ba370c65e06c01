"""What one call of ``fit`` has to work with, and how a family that trains in stages divides it."""

import copy
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ppdeep.infer.batches import Batch, Loader, Rows

_OF_ONE_PROGRAM = ("loss", "optimizer", "score", "before_score", "history", "discriminative")


@dataclass(frozen=True)
class Job:
    rows: Rows | Loader  # all of the data
    train: Rows | Loader
    held_out: Rows | Loader | None
    options: dict[str, Any]  # the caller's, for `ppdeep.fit`
    seed: int
    is_spare: bool = False  # whether the fit chose to hold rows out, so that it may train on them in the end
    source: "Job | None" = None  # the same job before its batches were last changed

    def mapped(self, change: Callable[[Tensor], Tensor] | None) -> "Job":
        """The same job with each batch's first array changed as it is read."""
        return self if change is None else self._each(lambda x, *others: (change(x), *others))

    def unlabelled(self) -> "Job":
        return self._each(lambda x, *_: (x,))

    def _each(self, change: Callable[..., Batch]) -> "Job":
        held_out = None if self.held_out is None else self.held_out.mapped(change)
        rows, train = self.rows.mapped(change), self.train.mapped(change)
        return replace(self, rows=rows, train=train, held_out=held_out, source=self)

    def stage(self, name: str | None, share: float, **options: Any) -> "Job":
        """A share of the budgets. A named stage keeps a checkpoint of its own, beside the caller's."""
        own = dict(self.options)
        if "epochs" in own:
            own["epochs"] = math.ceil(share * own["epochs"] - 1e-9)
        if "max_time" in own:
            own["max_time"] *= share
        if "checkpoint" in own and name:
            own["checkpoint"] = f"{own['checkpoint']}.{name}"
        # Seeded by its name, a stage does not depend on which earlier ones a resumed fit has skipped.
        seed = zlib.crc32(f"{self.seed} {name}".encode()) if name else self.seed
        return replace(self, options=own | options, seed=seed)

    def only(self, key: str) -> dict[str, Any]:
        return {key: self.options[key]} if key in self.options else {}

    def unshared(self) -> "Job":
        """With a loss and an optimiser of its own: each keeps state about the program that it has trained."""
        return replace(self, options=self.options | copy.deepcopy(self.only("loss") | self.only("optimizer")))

    def for_another_program(self) -> "Job":
        return replace(self, options={k: v for k, v in self.options.items() if k not in _OF_ONE_PROGRAM})
