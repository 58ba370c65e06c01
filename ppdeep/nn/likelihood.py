"""What every likelihood does: check data, adapt to it, and turn a network's outputs into a distribution."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ppdeep.distributions import Cells
from ppdeep.distributions.integrated import Averaged, Purpose
from ppdeep.parts import Part

_DRAWS_OF_F = 4


@dataclass
class Summary:
    """Statistics of the observed cells of each column, in float64, and some of the rows."""

    count: Tensor
    mean: Tensor
    std: Tensor
    smallest: Tensor
    largest: Tensor
    sample: Tensor

    @classmethod
    def of(cls, chunks: Iterable[Tensor], sample: Tensor) -> "Summary":
        # Sums are taken about a value from the data, or a large offset would cancel every digit.
        origin = sample[:64].double().nanmedian(0).values.nan_to_num()
        count, total, squares = origin.new_zeros(3, len(origin))
        smallest, largest = torch.full_like(origin, torch.inf), torch.full_like(origin, -torch.inf)
        for chunk in chunks:
            gap, count = chunk.to(torch.float64, copy=True).sub_(origin), count + len(chunk)
            lows, highs = chunk.amin(0), chunk.amax(0)
            if lows.isnan().any():
                count, gap = count - chunk.isnan().sum(0), gap.nan_to_num_()
                lows, highs = chunk.nan_to_num(torch.inf).amin(0), chunk.nan_to_num(-torch.inf).amax(0)
            smallest, largest = smallest.minimum(lows), largest.maximum(highs)
            total = total + gap.sum(0)
            squares = squares + gap.square_().sum(0)
        shift = total / count
        return cls(
            count, origin + shift, (squares / count - shift**2).clamp(min=0).sqrt(), smallest, largest, sample
        )

    def columns(self, places: Tensor) -> "Summary":
        return Summary(*(held[..., places] for held in vars(self).values()))

    def measured_as(self, wider: "Summary") -> "Summary":
        """These rows' centre and spread, with the resolution and the range of wider data."""
        return replace(
            self,
            std=self.std.where(self.std > 0, wider.std),
            smallest=wider.smallest,
            largest=wider.largest,
            sample=wider.sample,
        )


class Columns(Part):
    """Columns of data as a network reads them: centred, scaled, and 0 where a cell is missing."""

    requirement = "a finite number"
    noised: Callable[[Tensor], Tensor] | None = None  # makes the rows of a training batch from the data's
    is_open = False  # whether its tensors' shapes wait for the data
    takes_labels = False  # whether a DataFrame may have columns of text or categories
    center: Tensor
    spread: Tensor
    blank: Tensor  # follows the module's device and floating-point type

    def build(self, dim: int) -> None:
        """Make the tensors for ``dim`` columns."""
        self.dim = self.num_features = dim
        self.register_buffer("center", torch.zeros(dim, dtype=torch.float64))
        self.register_buffer("spread", torch.ones(dim, dtype=torch.float64))
        self.register_buffer("blank", torch.zeros(()), persistent=False)

    def requirement_of(self, column: int) -> str:
        return self.requirement

    def invalid(self, x: Tensor) -> Tensor:
        """Which cells break the `requirement`."""
        return x.isinf()

    def resized(self, summary: Summary) -> Any:
        """A replacement for this part, if it `is_open`, with the shapes that the data calls for."""
        raise NotImplementedError

    def adapt(self, summary: Summary) -> None:
        """Take scaling and starting values from the training data."""
        varies = summary.std > 1e-14 * summary.mean.abs()
        self.center.copy_(summary.mean)
        self.spread.copy_(summary.std.where(varies, summary.mean.abs().where(summary.mean != 0, 1.0)))

    def features(self, x: Tensor) -> Tensor:
        return ((x - self.center) / self.spread).to(self.blank).nan_to_num()


class Likelihood(Columns):
    """A distribution for each cell of a row, given a network's outputs [..., num_outputs].

    A subclass needs only `forward`, if it takes one output a column and accepts any finite number.
    """

    discrete = False
    classifies = False
    keeps_types = False  # whether new rows are rounded to suit a DataFrame's integer columns
    is_random = False  # whether it has sites of its own
    integrates: tuple[Purpose, ...] = ("density",)  # what `integrated` can serve

    @property
    def has_closed_form(self) -> bool:
        """Whether `integrated` needs no draws."""
        return "elbo" in self.integrates

    def build(self, dim: int) -> None:
        super().build(dim)
        self.num_outputs = dim

    def features(self, x: Tensor) -> Tensor:
        return super().features(x).clamp(-20, 20)  # an outlier must not throw the encoder

    def initial_output(self) -> Tensor:
        """The output that fits the training data best without knowing the row."""
        return self.blank.new_zeros(self.num_outputs)

    def discrete_columns(self) -> list[bool | None]:
        """For each column, whether it gets a probability mass, and not a density; ``None`` for some of each."""
        return [self.discrete] * self.dim

    def scorable(self) -> Columns:
        """What reads rows that are to be scored, if that is stricter than for training."""
        return self

    def forward(self, output: Tensor) -> Cells:
        raise NotImplementedError

    @contextmanager
    def sampled(self, name: str) -> Iterator[dict[str, Tensor]]:
        """Run the model's side of its own sites. In this block they replace the parameters that it yields."""
        yield {}

    def guide(self, name: str) -> None:
        """Run the guide's side of its own sites."""

    def rough_output(self, x: Tensor) -> Tensor:
        """A first guess at the outputs for these rows, less `initial_output`."""
        return torch.nn.functional.pad(self.features(x), (0, self.num_outputs - self.num_features))

    def integrated(self, mean: Tensor, variance: Tensor, purpose: Purpose | None) -> Any:
        """The distribution when the outputs are independent Gaussians.

        Here each cell averages a few antithetic draws of its own, which is unbiased for the row too.
        """
        noise = mean.new_empty(_DRAWS_OF_F // 2, *mean.shape).normal_() * variance.sqrt()
        return Averaged(self(torch.cat([mean + noise, mean - noise])))

    def integration_width(self) -> int:
        return self.num_outputs * (1 if self.has_closed_form else _DRAWS_OF_F)

    def moments(self, cells: Any) -> tuple[Tensor, Tensor]:
        return cells.mean, cells.variance

    def statistic(self, cells: Any) -> Tensor:
        """What to average over the posterior, for `settle` to make a point imputation of."""
        return cells.mean

    def clipped(self, x: Tensor) -> Tensor:
        """New cells, within what the training data suggests that they can be."""
        return x

    def settle(self, mean: Tensor) -> Tensor:
        return mean.round() if self.discrete else mean
