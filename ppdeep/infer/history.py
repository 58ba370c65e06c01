"""What a fit did, epoch by epoch."""

import math
from dataclasses import dataclass, field
from typing import Any

from ppdeep.infer.batches import Rows


@dataclass
class History:
    """One record an epoch. ``history["loss"]`` is a column; ``to_frame()`` gives them all.

    The columns are ``epoch``, ``step``, ``seconds``, ``rate`` (the schedule's factor), ``loss`` and
    ``validation``. Losses are in nats a row; ``validation`` is NaN where it was not measured.
    """

    records: list[dict[str, float]] = field(default_factory=list)
    best_epoch: int | None = None  # the epoch whose state was kept, where validation chose it
    stopped: str = ""  # "epochs", "max_time", "converged", "diverged" or "interrupted"
    data: str = ""  # a fingerprint of the rows that a family's last fit was given
    held_out: float = 0.0  # the share of them that it did not train on

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, column: str) -> list[float]:
        if self.records and not any(column in record for record in self.records):
            raise KeyError(f"{column!r} is none of the history's columns: {', '.join(self.records[0])}.")
        return [record.get(column, math.nan) for record in self.records]

    def __repr__(self) -> str:
        return f"History({len(self)} epochs, best_epoch={self.best_epoch}, stopped={self.stopped!r})"

    def training_rows(self, rows: Rows) -> Rows | None:
        """Those of these rows that the last fit trained on, if they are the data that it was given."""
        if not rows.matches(self.data):
            return None
        return rows.split(self.held_out)[0] if self.held_out else rows

    def to_frame(self) -> Any:
        import pandas as pd

        return pd.DataFrame(self.records)
