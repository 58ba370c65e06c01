"""The lowest layer of a deep density model: from columns as they were measured to numbers near the unit scale."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import constraints
from torch.nn.functional import logsigmoid

from ppdeep.nn.discrete import outside
from ppdeep.nn.likelihood import Likelihood, Summary

_LEAST_STEP = 12**0.5 * 1e-3  # of a column's spread: the noise that the Gaussian likelihood's floor has too
_ATOM_STEP = 0.03
_MARGIN = 1e-3  # of a bounded range, on each side


class Measured(Likelihood):
    """Frees bounded columns by a logit or a logarithm, standardises, and draws in the tails by an asinh.

    A flow would pile unbounded density on tied values. So in training each cell is spread evenly over a
    ``step``: the column's resolution, a small width for one with a single common value, and never zero.

    Args:
        bounds, levels: as for `DDM`.
        plain: learn nothing, and leave the logit of a column with two bounds as it is, for a sigmoid to undo.
    """

    onto = True
    step: Tensor
    low: Tensor
    high: Tensor
    edge: Tensor

    def __init__(
        self, bounds: Sequence[Any] | None = None, levels: int | None = None, plain: bool = False
    ) -> None:
        super().__init__()
        if levels is not None and (bounds is not None or levels < 2):
            raise ValueError("levels must be at least 2, and sets the bounds itself.")
        self.plain = plain
        self.bounds, self.levels, self.discrete = bounds, levels, levels is not None
        self.requirement = "a finite number, as a DDM cannot integrate out missing cells (DLGM can)"
        if bounds is not None:
            self.requirement = "a number within the bounds, and not missing"
        if levels is not None:
            self.requirement = f"a whole grey level from 0 to {levels - 1}, and not missing"

    def build(self, dim: int) -> None:
        super().build(dim)
        given = (0, self.levels - 1) if self.levels else self.bounds
        low, high = torch.tensor(limits((None, None) if given is None else given, dim), dtype=torch.float64)
        self.sides = list(zip(low.isfinite().tolist(), high.isfinite().tolist(), strict=True))
        self.is_bounded = any(map(any, self.sides))
        step = torch.full_like(low, 1.0 if self.levels else 0.0)
        for name, tensor in {"low": low, "high": high, "step": step, "edge": step / 2}.items():
            self.register_buffer(name, tensor)
        bend = torch.full((dim,), -0.5)
        if self.plain:
            self.register_buffer("log_bend", bend - 1)
        else:
            self.log_bend = nn.Parameter(bend)

    def invalid(self, x: Tensor) -> Tensor:
        if self.levels:
            return outside(x, self.levels - 1) | x.isnan()
        if not self.is_bounded:
            return ~x.isfinite()
        low, high = (side.to(x) if x.is_floating_point() else side for side in (self.low, self.high))
        return ~x.isfinite() | (x < low) | (x > high)

    def adapt(self, summary: Summary) -> None:
        x = summary.sample.double()
        if not self.levels:
            super().adapt(summary)
            self.step.copy_(_steps(x, _bulk(x, self.spread)[1]))
            self.edge.copy_(self.step / 2)
        free = self._freed(self.noised(x))[0]
        center, spread = _bulk(free, free.std(0, correction=0))
        if not self.is_bounded:  # a constant column has only its step to go by
            spread = spread.maximum(self.step / 4)
        kept = (self.high - self.low).isfinite() & self.plain
        self.center.copy_(center.masked_fill(kept, 0.0))
        self.spread.copy_(spread.masked_fill(kept | ~(spread > 0), 1.0))

    def noised(self, x: Tensor) -> Tensor:  # type: ignore[override]
        x = x.to(self.step)
        return x + self.step * (torch.rand_like(x) - 0.5)

    def _walls(self) -> tuple[Tensor, Tensor]:
        """Where the density ends: a little beyond the bounds, so that it is finite on them."""
        margin = self.edge + _MARGIN * (self.high - self.low).nan_to_num(posinf=0.0).maximum(self.step).clamp(
            min=1e-30
        )
        return self.low - margin, self.high + margin

    def support(self) -> Any:
        if not self.is_bounded:
            return constraints.real_vector
        kinds, lengths = zip(*((kind, len(list(run))) for kind, run in groupby(self.sides)), strict=True)
        walls = (wall.to(self.blank).split(lengths) for wall in self._walls())
        parts = [_between(kind[0], kind[1], low, high) for kind, low, high in zip(kinds, *walls, strict=True)]
        return constraints.independent(
            parts[0] if len(parts) == 1 else constraints.cat(parts, -1, lengths), 1
        )

    def _freed(self, x: Tensor) -> tuple[Tensor, Any]:
        if not self.is_bounded:
            return x, 0.0
        low, high = self._walls()
        has_low, has_high = low.isfinite(), high.isfinite()
        above, below = (x - low).where(has_low, 1.0).log(), (high - x).where(has_high, 1.0).log()
        log_width = (high - low).where(has_low & has_high, 1.0).log()
        return (above - below).where(has_low | has_high, x), (log_width - above - below).sum(-1)

    def _bend(self) -> Tensor:
        return (3 * self.log_bend).exp() + 1e-2

    def encode(self, x: Tensor) -> tuple[Tensor, Any]:
        # In float64 until the asinh, so that offsets lose no digits and no finite value overflows.
        free, log_det = self._freed(x.to(self.center))
        bend = self._bend()
        largest = torch.finfo(free.dtype).max / 4
        scaled = ((free - self.center) * (bend / self.spread)).clamp(-largest, largest)
        log_det = log_det - torch.hypot(scaled, scaled.new_ones(())).log().sum(-1) - self.spread.log().sum()
        return (scaled.asinh() / bend).to(self.blank), log_det.to(self.blank)

    def decode(self, y: Tensor) -> Tensor:
        bend = self._bend()
        free = self.center + self.spread * (y.to(self.center) * bend).clamp(-300, 300).sinh() / bend
        if not self.is_bounded:
            return free
        low, high = self._walls()
        has_low, has_high = low.isfinite(), high.isfinite()
        low, high = low.where(has_low, 0.0), high.where(has_high, 0.0)
        reach = free.where(has_low, -free).where(has_low ^ has_high, 0.0).exp()
        one_sided = torch.where(has_low, low + reach, high - reach).where(has_low | has_high, free)
        return low.lerp(high, logsigmoid(free).exp()).where(has_low & has_high, one_sided)

    def settle(self, mean: Tensor) -> Tensor:
        """Rows as they would be recorded: within the bounds, and whole if they are grey levels."""
        return super().settle(mean).clamp(self.low, self.high)


def limits(bounds: Any, dim: int) -> list[list[float]]:
    """Each column's lower and upper bound."""
    try:
        sides = [np.broadcast_to(np.asarray(side, dtype=float), dim) for side in bounds]  # None becomes NaN
        low, high = (np.where(np.isnan(s), none, s) for s, none in zip(sides, (-np.inf, np.inf), strict=True))
    except (TypeError, ValueError):
        raise ValueError(f"bounds must be (low, high), each None, a number, or {dim} of those.") from None
    if not (low < high).all():
        raise ValueError("Each low bound must lie below its high bound.")
    return [low.tolist(), high.tolist()]


def _between(has_low: bool, has_high: bool, low: Tensor, high: Tensor) -> Any:
    if has_low:
        return constraints.interval(low, high) if has_high else constraints.greater_than(low)
    return constraints.less_than(high) if has_high else constraints.real


def _bulk(x: Tensor, fallback: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's centre and spread. Outliers can own the mean and the deviation, but not the quantiles."""
    ordered = x.sort(0).values
    low, middle, high = (ordered[round(share * (len(x) - 1))] for share in (0.05, 0.5, 0.95))
    return middle, ((high - low) / 3.29).where(high > low, fallback)


def _steps(x: Tensor, spread: Tensor) -> Tensor:
    steps = []
    for column, scale in zip(x.T, spread, strict=True):
        values, counts = column.unique(return_counts=True)
        gaps = nn.functional.pad(values.diff(), (1, 1), value=math.inf)
        nearest = gaps[:-1].minimum(gaps[1:]).nan_to_num(posinf=0.0)
        # The resolution is the gap beside a typical cell, if that is tied. The commonest value may be a code apart.
        others = counts.index_fill(0, counts.argmax(), len(values) == 1)
        resolution = (nearest * (counts > 1)).repeat_interleave(others).median()
        has_atom = len(values) > 1 and counts.max() > max(2, 0.05 * len(x))
        steps.append(resolution.maximum(scale * (_ATOM_STEP if has_atom else _LEAST_STEP)))
    return torch.stack(steps)
