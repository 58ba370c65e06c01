"""What ``log_density`` returns."""

import math
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class LogDensity:
    """The normalised log-density of each row, in nats and in the data's own units.

    Attributes:
        values: [N].
        stderr: the Monte Carlo standard error of each value.
        kind: ``"lower_bound"`` for a sampled estimate, which is too low on average; ``"exact"``; or
            ``"ais"``, if it rests on an estimate of log Z.
        ess: each row's effective number of samples. Below about 10, its ``stderr`` is too small.
        log_z_stderr: the error of that estimate. All rows share it, so it does not average out.
    """

    values: Any
    stderr: Any
    kind: Literal["exact", "lower_bound", "ais"]
    ess: Any = None
    log_z_stderr: float = 0.0

    def mean(self) -> float:
        return float(self.values.mean())

    def bits_per_dim(self, dim: int) -> float:
        """Minus the `mean`, in bits for each of a row's ``dim`` cells."""
        return -self.mean() / (dim * math.log(2))

    def mean_stderr(self) -> float:
        """The standard error of `mean` as an estimate for further rows from the same source."""
        count = len(self.values)
        squares = float(((self.values - self.mean()) ** 2).sum())
        return (squares / (count * (count - 1))) ** 0.5 if count > 1 else float("inf")

    def __repr__(self) -> str:
        kind = f"ais, log Z ± {self.log_z_stderr:.2f}" if self.kind == "ais" else self.kind
        return (
            f"LogDensity({self.mean():.2f} ± {self.mean_stderr():.2f} over {len(self.values)} rows, {kind})"
        )
