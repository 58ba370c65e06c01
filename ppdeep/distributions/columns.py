"""Rows whose cells are skewed, whole or of several kinds."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from pyro.distributions import Normal, TorchDistribution, constraints
from torch import Size, Tensor

from ppdeep.distributions.cells import Cells

_FAR = 1e3  # standard deviations: an edge that nothing passes
_TAIL = 3.0


class Bend(NamedTuple):
    """w = asinh((x - pivot) / width) for each column: straight near the pivot, and logarithmic far from it."""

    pivot: Tensor
    width: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.pivot) / self.width).asinh()

    def inverse(self, w: Tensor) -> Tensor:
        return self.pivot + self.width * w.clamp(-600, 600).sinh()

    def log_slope(self, x: Tensor) -> Tensor:
        return -(x - self.pivot).hypot(self.width).log()


class BentCells(Cells):
    """Cells that are normal once they are bent: Johnson's SU distribution."""

    def __init__(self, straight: Cells, bend: Bend) -> None:
        super().__init__(straight.base, straight.dtype, straight.shift, straight.scale)
        self.straight, self.bend = straight, bend

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:
        return type(self)(self.straight.expand(batch_shape), self.bend)

    def in_units(self, value: Tensor) -> Tensor:
        return self.bend.inverse(self.straight.in_units(value))

    @property
    def mean(self) -> Tensor:
        return (
            self.bend.pivot + self.bend.width * self.straight.mean.sinh() * (self.straight.variance / 2).exp()
        )

    @property
    def variance(self) -> Tensor:
        mean, variance = self.straight.mean, self.straight.variance
        return self.bend.width**2 / 2 * variance.expm1() * (variance.exp() * (2 * mean).cosh() + 1)

    def cell_log_prob(self, value: Tensor) -> Tensor:
        seen = ~value.isnan()
        value = torch.where(seen, value, self.bend.pivot)
        return (
            self.straight.cell_log_prob(self.bend.forward(value)) + self.bend.log_slope(value).to(self.dtype)
        ) * seen


class _ByQuantiles(Cells):
    """Cells whose moments have no closed form."""

    def _quantiles(self) -> Tensor:
        levels = (torch.arange(16, dtype=torch.float64, device=self.base.loc.device) + 0.5) / 16
        return self.in_units(self.base.icdf(levels.view(-1, *[1] * self.base.loc.dim())))

    @property
    def mean(self) -> Tensor:
        """From 16 quantiles, as is the variance."""
        return self._quantiles().mean(0)

    @property
    def variance(self) -> Tensor:
        return self._quantiles().var(0, correction=0)


class CensoredCells(_ByQuantiles, BentCells):
    """`BentCells` that are raised to 0 if they fall below it."""

    def in_units(self, value: Tensor) -> Tensor:
        return super().in_units(value).clamp(min=0)

    def cell_log_prob(self, value: Tensor) -> Tensor:
        zero = (self.bend.forward(torch.zeros_like(self.bend.pivot)) - self.shift) / self.scale  # type: ignore[operator]
        below = torch.special.log_ndtr((zero - self.base.loc) / self.base.scale)
        return below.to(self.dtype).where(value == 0, super().cell_log_prob(value))


class Steps(NamedTuple):
    """For each column, the stretch of the real line that stands for each whole number.

    ``edges`` [D, L + 1] bound the numbers from ``first`` on. Beyond them, stretches start ``step`` wide and
    shrink. ``least`` and ``most`` may be infinite; where they are not, those numbers take the tails.
    """

    edges: Tensor
    first: Tensor
    step: Tensor
    least: Tensor
    most: Tensor

    def below(self, number: Tensor) -> Tensor:
        place = (number - self.first).clamp(0, self.edges.shape[1] - 1)
        inside = self.edges[torch.arange(len(self.edges), device=place.device), place.long()]
        return inside + _TAIL * (self.step * (number - self.first - place) / _TAIL).asinh()

    def number_at(self, value: Tensor) -> Tensor:
        within = value.clamp(self.edges[:, 0], self.edges[:, -1])
        columns = within.reshape(-1, len(self.edges)).T.contiguous()
        place = torch.searchsorted(self.edges, columns, right=True).T.reshape(value.shape) - 1
        beyond = (_TAIL * ((value - within) / _TAIL).clamp(-30, 30).sinh() / self.step).floor()
        return (self.first + place + beyond).clamp(self.least, self.most)


class SteppedCells(_ByQuantiles):
    """Whole numbers: a normal variable, cut by `Steps`. It computes in float64, as narrow steps cancel."""

    def __init__(self, base: Normal, steps: Steps, dtype: torch.dtype) -> None:
        super().__init__(base, dtype, inner=torch.float64)
        self.steps, self.has_rsample = steps, False

    @property
    def support(self) -> Any:
        return constraints.independent(constraints.integer, 1)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "SteppedCells":
        return SteppedCells(self.base.expand(Size(batch_shape) + self.event_shape), self.steps, self.dtype)

    def in_units(self, value: Tensor) -> Tensor:
        return self.steps.number_at(value)

    def cell_log_prob(self, value: Tensor) -> Tensor:
        seen, steps = ~value.isnan(), self.steps
        number = torch.where(seen, value, steps.first)
        low, high = (
            steps.below(number).where(number > steps.least, -_FAR),
            steps.below(number + 1).where(number < steps.most, _FAR),
        )
        low, high = ((edge - self.base.loc) / self.base.scale for edge in (low, high))
        # Mirrored into the lower tail, where the logarithm of Φ keeps its digits.
        near, far = map(torch.special.log_ndtr, (high.minimum(-low), low.minimum(-high)))
        return (near + (-(far - near).clamp(max=-1e-300).expm1()).log()).to(self.dtype) * seen


class JoinedCells(Cells):
    """A row made of several `Cells`, each over the columns at its ``places``."""

    support = constraints.real_vector

    def __init__(self, parts: Sequence[Cells], places: Sequence[Tensor], order: Tensor) -> None:
        """``order`` takes the parts' columns, one after another, to their places."""
        self.parts, self.places, self.order, self.dtype = parts, places, order, parts[0].dtype
        shape = torch.broadcast_shapes(*(part.batch_shape for part in parts))
        TorchDistribution.__init__(self, shape, order.shape, validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:
        expanded = copy.copy(self)
        expanded.parts, expanded._batch_shape = (
            [part.expand(batch_shape) for part in self.parts],
            Size(batch_shape),
        )
        return expanded

    def _joined(self, values: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(values), -1).index_select(-1, self.order)

    def sample(self, sample_shape: Any = Size()) -> Tensor:  # noqa: B008
        return self._joined([part.sample(sample_shape).double() for part in self.parts])

    def cell_log_prob(self, value: Tensor) -> Tensor:
        pairs = zip(self.parts, self.places, strict=True)
        return self._joined([part.cell_log_prob(value.index_select(-1, place)) for part, place in pairs])
