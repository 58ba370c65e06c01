"""Likelihoods that take their shape from each column's own distribution."""

import math
from collections.abc import Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ppdeep.distributions import Cells
from ppdeep.distributions.columns import Bend, BentCells, CensoredCells, SteppedCells, Steps
from ppdeep.distributions.integrated import Purpose
from ppdeep.nn.continuous import LEAST_NOISE, Gaussian
from ppdeep.nn.likelihood import Likelihood, Summary
from ppdeep.parts import sizes

USUAL_LEVELS = 256
_STRAIGHT = 1e3  # a bend this many spreads wide is no bend
_ROWS = 2000


def _observed(sample: Tensor) -> list[Tensor]:
    return [column[~column.isnan()] for column in sample.double().T]


def _resolution(values: Tensor) -> Tensor:
    gaps = values.unique().diff()
    return gaps.min() if len(gaps) else values.new_zeros(())


def _bend_of(values: Tensor) -> Tensor:
    """The pivot and width under which the values are most nearly normal; straight, unless that clearly pays."""
    if len(values) > _ROWS:  # evenly through the ranks, so that the extremes stay
        values = values.sort().values[torch.linspace(0, len(values) - 1, _ROWS, device=values.device).long()]
    if len(values) < 2 or values.min() == values.max():
        value = values.nanmean().nan_to_num()
        return torch.stack([value, _STRAIGHT * value.abs().where(value != 0, 1.0)])
    marks = values.quantile(values.new_tensor([0, 0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99, 1]))
    scale = marks[6] - marks[2] if marks[6] > marks[2] else values.std()
    # A narrow bend at a common value would win by that value alone.
    has_atom = values.unique(return_counts=True)[1].max() > max(2, 0.05 * len(values))
    widths = scale * torch.logspace(-1 if has_atom else -4, 1, 11, dtype=values.dtype, device=values.device)
    grid = torch.cartesian_prod(torch.cat([marks, marks[:1] * 0]), widths.maximum(_resolution(values)))
    bends = Bend(*grid.T[..., None])
    gains = bends.log_slope(values).mean(1) - (bends.forward(values).std(1) / values.std()).log()
    gain, best = gains.nan_to_num(-1.0, -1.0).max(0)
    pays = gain > 0.05 + math.log(len(values)) / len(values)
    return grid[best] if pays else torch.stack([marks[4], _STRAIGHT * values.std()])


def fitted_bend(sample: Tensor) -> Tensor:
    """A `Bend` for each column of some rows, as [2, D]."""
    return torch.stack([_bend_of(values) for values in _observed(sample)], 1)


class Warped(Gaussian):
    """A `Gaussian` of each column once an asinh has drawn in its skew and its outliers.

    New rows are clipped at 0 in a column that was never negative, and repeat a constant one.
    """

    keeps_types = True
    bend: Tensor
    extremes: Tensor

    def __init__(self, noise: float = 0.5, min_noise: float | None = None, noise_prior: Any = None) -> None:
        super().__init__(noise=noise, min_noise=min_noise, noise_prior=noise_prior)
        self.integrates = ("elbo", "weighted", "density")

    def build(self, dim: int) -> None:
        super().build(dim)
        for name, pair in {"bend": (0.0, _STRAIGHT), "extremes": (-math.inf, math.inf)}.items():
            self.register_buffer(name, torch.tensor(pair, dtype=torch.float64)[:, None].repeat(1, dim))
        self.spread /= _STRAIGHT

    def adapt(self, summary: Summary) -> None:
        bend, x = Bend(*self.bend.copy_(fitted_bend(summary.sample))), summary.sample.double()
        self.extremes.copy_(torch.stack([summary.smallest, summary.largest]))
        bent = Summary.of([bend.forward(x)], bend.forward(x))
        self.center.copy_(bent.mean.nan_to_num())
        self.spread.copy_(bent.std.where(bent.std > 1e-14, 1 / _STRAIGHT))
        if self.min_noise is None:
            steps = (
                torch.stack(list(map(_resolution, _observed(x))))
                * bend.log_slope(x).nanmedian(0).values.exp()
            )
            self.floor.copy_(
                ((steps / self.spread).nan_to_num().clamp(max=1) / 12**0.5).clamp(min=LEAST_NOISE)
            )

    def features(self, x: Tensor) -> Tensor:
        return super().features(Bend(*self.bend).forward(x))

    def standardised(self, x: Tensor) -> tuple[Tensor, Tensor]:
        value, log_slope = super().standardised(Bend(*self.bend).forward(x))
        return value, log_slope + Bend(*self.bend).log_slope(x)

    def forward(self, output: Tensor) -> Cells:
        return BentCells(super().forward(output), Bend(*self.bend))

    def integrated(self, mean: Tensor, variance: Tensor, purpose: Purpose | None) -> Any:
        return BentCells(super().integrated(mean, variance, purpose), Bend(*self.bend))

    def statistic(self, cells: Any) -> Tensor:
        """One far particle of a bent column would own the mean, so each stays near the training range."""
        low, high = self.extremes
        return cells.mean.clamp(low - (high - low) / 4, high + (high - low) / 4)

    def clipped(self, x: Tensor) -> Tensor:
        low, high = self.extremes
        return torch.where(low == high, low, x.clamp(min=torch.where(low >= 0, 0.0, -math.inf).to(x)))


class Censored(Warped):
    """Amounts that are often exactly 0: a `Warped` variable, of which all that lies below 0 counts as 0."""

    requirement = "a finite number, and not negative"

    def __init__(self, noise: float = 0.5, min_noise: float | None = None) -> None:
        super().__init__(noise, min_noise)
        self.integrates = ("density",)

    def invalid(self, x: Tensor) -> Tensor:
        return x.isinf() | (x < 0)

    def discrete_columns(self) -> list[bool | None]:
        return [None] * self.dim

    def forward(self, output: Tensor) -> Cells:
        return CensoredCells(Gaussian.forward(self, output), Bend(*self.bend))

    integrated = Likelihood.integrated


def _shares(codes: Tensor, size: int) -> Tensor:
    """How often each code occurs, smoothed by the bandwidth that predicts left-out rows best."""
    counts = torch.bincount(codes, minlength=size).double()
    places = torch.arange(size, device=codes.device)
    widths = counts.new_tensor([0.1, 0.4, 0.7, 1, 2, 4, 8, 16, 32])[:, None, None]
    kernels = (-0.5 * ((places - places[:, None]) / widths).square()).softmax(-1)
    smoothed = counts @ kernels + 1 / size
    best = ((smoothed - kernels.diagonal(0, 1, 2)).clamp(min=1e-12).log() @ counts).argmax()
    return smoothed[best] / smoothed[best].sum()


class Ordinal(Likelihood):
    """Whole numbers, as a normal variable cut into steps that give each column its own distribution.

    Args:
        num_categories: for ordered codes from 0, in all columns or in each. Without it the columns are counts,
            or any integers if they have been negative. Their first 256 values get steps of their own.
    """

    discrete = keeps_types = True
    steps: Tensor
    edges: Tensor

    def __init__(self, num_categories: int | Sequence[int] | None = None) -> None:
        super().__init__()
        self.num_categories = None if num_categories is None else sizes(num_categories, "num_categories")
        self.requirement = (
            "a code from 0 to one less than its column's num_categories"
            if self.num_categories
            else "a whole number, and not negative if none in training was. For other numbers use 'warped'"
        )

    def build(self, dim: int) -> None:
        super().build(dim)
        if self.num_categories and len(self.num_categories) not in (1, dim):
            raise ValueError(f"num_categories needs 1 or {dim} entries: {self.num_categories}.")
        size = max(self.num_categories or (USUAL_LEVELS,))
        steps = torch.tensor([0, 1, -math.inf, math.inf], dtype=torch.float64)[:, None].repeat(1, dim)
        if self.num_categories:
            steps[2], steps[3] = 0, torch.tensor(self.num_categories) - 1
        self.register_buffer("steps", steps)  # the fields of `Steps` after its edges
        self.register_buffer("edges", torch.arange(size + 1, dtype=torch.float64).repeat(dim, 1) - 0.5)
        self.log_noise = nn.Parameter(torch.full((dim,), math.log(0.5) / 4))

    def _steps(self) -> Steps:
        return Steps(self.edges, *self.steps)

    def invalid(self, x: Tensor) -> Tensor:
        x, steps = x.double(), self._steps()
        return (x < steps.least) | (x > steps.most) | (x.frac().abs() > 0) | (x.abs() > 2**53)

    def adapt(self, summary: Summary) -> None:
        steps = self._steps()
        if not self.num_categories:
            steps.first.copy_(summary.smallest)
            steps.least.copy_(torch.where(summary.smallest >= 0, 0.0, -math.inf))
        steps.step.copy_(1 / (summary.std + 0.5))
        last = steps.most if self.num_categories else summary.largest
        for edges, values, first, end, step in zip(
            self.edges, _observed(summary.sample), steps.first, last, steps.step, strict=True
        ):
            size, codes = min(int(end - first) + 1, len(edges) - 1), (values - first).long()
            outside = 0.5 / (len(values) + 1)
            held = 1 - 2 * outside - (codes >= size).sum() / (len(values) + 1)
            shares = nn.functional.pad(_shares(codes[codes < size], size).cumsum(0), (1, 0))
            edges[: size + 1] = torch.special.ndtri(outside + held * shares)
            edges[size:] = (
                edges[size] + 3 * (step * torch.arange(len(edges) - size, device=step.device) / 3).asinh()
            )

    def features(self, x: Tensor) -> Tensor:
        number, steps = x.double().nan_to_num(), self._steps()
        middle = (steps.below(number) + steps.below(number + 1)).clamp(-40, 40) / 2
        return middle.masked_fill(x.isnan(), 0.0).to(self.blank)

    def forward(self, output: Tensor) -> Cells:
        noise = 0.01 + (4 * self.log_noise).exp()
        return SteppedCells(dist.Normal(output.double(), noise.double()), self._steps(), output.dtype)
