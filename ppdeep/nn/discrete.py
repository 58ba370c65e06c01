"""Likelihoods for bits, categories, counts and grey levels."""

from collections.abc import Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from ppdeep.bits import flip
from ppdeep.distributions import Bits, Cells, DiscretizedLogistic
from ppdeep.limits import MOST_CATEGORIES
from ppdeep.nn.likelihood import Likelihood, Summary
from ppdeep.parts import sizes


def outside(x: Tensor, largest: Tensor | float) -> Tensor:
    """The observed cells that are not whole numbers from 0 to ``largest``."""
    if not x.is_floating_point():
        # Against a float: an integer bound would wrap around in a narrow type.
        return (x < 0) | (x > (largest if isinstance(largest, Tensor) else float(largest)))
    return (x < 0) | (x > largest) | (x.frac() > 0)


class Bernoulli(Likelihood):
    """Bits; the outputs are logits."""

    discrete = classifies = True
    requirement = (
        "0 or 1. Threshold the data, or use likelihood='grey_levels' for 0 to 255, "
        "'categorical' for codes or 'gaussian' for real numbers"
    )

    def build(self, dim: int) -> None:
        super().build(dim)
        self.center.fill_(0.5)

    def invalid(self, x: Tensor) -> Tensor:
        # Arithmetic is several times as fast as comparing.
        return (x - 1).mul_(x).abs_() > 0 if x.is_floating_point() else outside(x, 1)

    def adapt(self, summary: Summary) -> None:
        self.center.copy_((summary.mean * summary.count + 0.5) / (summary.count + 1))

    def features(self, x: Tensor) -> Tensor:
        centred = x.to(self.blank) - self.center.to(self.blank)
        return centred.nan_to_num_() if x.is_floating_point() else centred

    def initial_output(self) -> Tensor:
        return self.center.logit()

    def rough_output(self, x: Tensor) -> Tensor:
        return 4 * self.features(x)

    def forward(self, output: Tensor) -> Cells:
        return Bits(output)


class BinaryUnits(Bernoulli):
    """The data of a family that is binary throughout."""

    requirement = (
        "0 or 1. Threshold the data; or scale grey levels to [0, 1] and pass likelihood='probabilities', "
        "to train on bits drawn from them; or model real numbers by RBM(likelihood='gaussian')"
    )


class Probabilities(BinaryUnits):
    """Grey levels from 0 to 1, as the chances of bits that are drawn afresh for each training batch."""

    requirement = "a probability from 0 to 1. Divide grey levels by their largest value"

    def invalid(self, x: Tensor) -> Tensor:
        return (x < 0) | (x > 1)

    def noised(self, x: Tensor) -> Tensor:  # type: ignore[override]
        x = x.to(self.blank)
        return flip(x) + 0 * x  # a missing cell stays NaN

    def scorable(self) -> Bernoulli:
        bits = Bernoulli()
        bits.dim, bits.requirement = (
            self.dim,
            "0 or 1 here: grey levels have no probability. Draw bits from them",
        )
        return bits


class Categorical(Likelihood):
    """Codes 0, 1, …; the outputs are each column's logits in turn.

    Args:
        num_categories: for all columns or for each. By default the first fit reads them off the data.
    """

    discrete = classifies = True
    requirement = f"a code from 0 to one less than its column's num_categories (at most {MOST_CATEGORIES})"
    counts: Tensor
    column: Tensor
    code: Tensor
    slots: Tensor
    shares: Tensor

    def __init__(self, num_categories: int | Sequence[int] | None = None) -> None:
        super().__init__()
        self.num_categories = None if num_categories is None else sizes(num_categories, "num_categories")
        self.is_open = num_categories is None

    def build(self, dim: int) -> None:
        super().build(dim)
        given = self.num_categories or (2,)
        if len(given) not in (1, dim) or max(given) > MOST_CATEGORIES:
            raise ValueError(
                f"num_categories needs 1 or {dim} entries of at most {MOST_CATEGORIES}: {given}."
            )
        counts = torch.tensor(given).expand(dim).clone()
        self.num_outputs = self.num_features = int(counts.sum())
        used = torch.arange(max(given)) < counts[:, None]
        column, code = used.nonzero().T
        # Slots past a column's last category point at one extra, impossible logit.
        slots = (used.flatten().cumsum(0) - 1).where(used.flatten(), self.num_outputs)
        for name, tensor in {"counts": counts, "column": column, "code": code, "slots": slots}.items():
            self.register_buffer(name, tensor.contiguous(), persistent=False)
        self.register_buffer("shares", 1 / counts[column])

    def invalid(self, x: Tensor) -> Tensor:
        return outside(x, self.counts.to(x.device) - 1 if self.num_categories else MOST_CATEGORIES - 1)

    def resized(self, summary: Summary) -> "Categorical":
        return Categorical((summary.largest + 1).clamp(min=2).long().tolist())

    def _one_hot(self, x: Tensor) -> tuple[Tensor, Tensor]:
        cells = x[..., self.column]
        return (cells == self.code).to(self.blank), ~cells.isnan()

    def adapt(self, summary: Summary) -> None:
        hits, seen = self._one_hot(summary.sample)
        self.shares.copy_((hits.sum(0) + 0.5) / (seen.sum(0) + 0.5 * self.counts[self.column]))

    def features(self, x: Tensor) -> Tensor:
        hits, seen = self._one_hot(x)
        return (hits - self.shares) * seen

    def initial_output(self) -> Tensor:
        return self.shares.log()

    def rough_output(self, x: Tensor) -> Tensor:
        return 4 * self.features(x)

    def forward(self, output: Tensor) -> Cells:
        logits = output
        if len(self.slots) > self.num_outputs:
            logits = nn.functional.pad(output, (0, 1), value=-1e30).index_select(-1, self.slots)
        return Cells(dist.Categorical(logits=logits.unflatten(-1, (self.dim, -1))), output.dtype)

    def moments(self, cells: Any) -> tuple[Tensor, Tensor]:
        probs = cells.base.probs
        codes = torch.arange(probs.shape[-1], dtype=probs.dtype, device=probs.device)
        return probs @ codes, probs @ codes**2 - (probs @ codes) ** 2

    def statistic(self, cells: Any) -> Tensor:
        return cells.base.probs

    def settle(self, mean: Tensor) -> Tensor:
        return mean.argmax(-1)


class Poisson(Likelihood):
    """Counts; the outputs are log rates. Scored in float64, as large counts cancel in float32."""

    discrete = True
    requirement = "a count: 0, 1, 2, … For other numbers use likelihood='gaussian'"
    log_mean: Tensor

    def build(self, dim: int) -> None:
        super().build(dim)
        self.register_buffer("log_mean", torch.zeros(dim))

    def invalid(self, x: Tensor) -> Tensor:
        return outside(x, 2**53)

    def adapt(self, summary: Summary) -> None:
        self.log_mean.copy_((summary.mean + 0.5 / summary.count).log())
        logs = summary.sample.double().log1p()
        self.center.copy_(logs.nanmean(0).nan_to_num())
        self.spread.copy_((logs - self.center).square().nanmean(0).sqrt().nan_to_num(1.0).clamp(min=0.1))

    def features(self, x: Tensor) -> Tensor:
        return super().features(x.double().log1p())

    def initial_output(self) -> Tensor:
        return self.log_mean

    def rough_output(self, x: Tensor) -> Tensor:
        return self.features(x) * self.spread.to(self.blank)

    def _counts(self, log_mean: Tensor) -> Any:
        return dist.Poisson(log_mean.exp())

    def forward(self, output: Tensor) -> Cells:
        return Cells(self._counts(output.double().clamp(-40, 40)), output.dtype, inner=torch.float64)


class NegativeBinomial(Poisson):
    """Overdispersed counts; the outputs are log means, and each column learns its dispersion."""

    def build(self, dim: int) -> None:
        super().build(dim)
        self.log_shape = nn.Parameter(torch.full((dim,), 0.25))

    def _counts(self, log_mean: Tensor) -> Any:
        log_shape = (4 * self.log_shape.double()).clamp(max=16)
        return dist.NegativeBinomial(log_shape.exp(), logits=log_mean - log_shape)


class GreyLevels(Likelihood):
    """Levels 0 to ``levels - 1``, as a rounded logistic; the outputs are its locations, then its log scales."""

    discrete = True

    def __init__(self, levels: int = 256) -> None:
        super().__init__()
        (self.levels,) = sizes(levels, "levels")
        self.requirement = f"a whole grey level from 0 to {levels - 1}. Undo any scaling of the images"

    def build(self, dim: int) -> None:
        super().build(dim)
        self.num_outputs = 2 * dim
        self.center.fill_((self.levels - 1) / 2)
        self.spread.fill_(self.levels / 4)

    def invalid(self, x: Tensor) -> Tensor:
        return outside(x, self.levels - 1)

    def adapt(self, summary: Summary) -> None:
        self.center.copy_(summary.mean)
        self.spread.fill_(summary.std.square().mean().sqrt().clamp(min=0.5))

    def forward(self, output: Tensor) -> Cells:
        loc, log_scale = output.chunk(2, -1)
        center, spread = self.center.to(output), self.spread.to(output)
        scale = 0.05 + spread * (log_scale - 1).clamp(max=8).exp()
        return Cells(DiscretizedLogistic(center + spread * loc, scale, self.levels), output.dtype)

    def statistic(self, cells: Any) -> Tensor:
        """The mean of the clipped logistic, before it is rounded."""
        loc, scale = cells.base.loc, cells.base.scale
        return scale * (softplus(loc / scale) - softplus((loc - self.levels + 1) / scale))
