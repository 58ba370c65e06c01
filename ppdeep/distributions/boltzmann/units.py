"""The kinds of unit in a Boltzmann machine. Given its field f, a layer has p(s) = exp(f·s + base(s) - A(f))."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ppdeep.bits import flip, softplus_sum

_OFF = -1e4  # a bias that no input overcomes
_RIGID = 1e30  # a precision that holds a unit at 0


class Binary:
    """Bits. The other kinds of unit have the same methods."""

    def mean(self, field: Tensor) -> Tensor:
        return field.sigmoid()

    def sample(self, field: Tensor) -> Tensor:
        return flip(field.sigmoid())

    def log_normalizer(self, field: Tensor) -> Tensor:
        """A(f), summed over the layer."""
        return softplus_sum(field)

    def log_base(self, state: Tensor) -> Any:
        return 0.0

    def num_states(self, size: int) -> float:
        return 2**size

    def states(self, index: Tensor, size: int) -> Tensor:
        """The states with these numbers, [n, size]."""
        return (index[:, None] >> torch.arange(size, device=index.device)) & 1

    def independent(self, mean: Tensor) -> tuple["Binary", Tensor]:
        """Units and a bias that have about this mean, and leave no state very unlikely."""
        return self, mean.logit(1e-3)

    def toward(self, other: Any, beta: Any) -> "Binary":
        """The units whose base measure lies a share ``beta`` of the way to the other's."""
        return self

    def switched_off(self, bias: Tensor, off: Tensor) -> tuple["Binary", Tensor]:
        """Units and a bias under which the cells marked ``off`` stay at 0 and add nothing to A."""
        return self, bias.masked_fill(off, _OFF)


class OneHot(Binary):
    """A layer in which exactly one unit is on, as for a label."""

    def mean(self, field: Tensor) -> Tensor:
        return field.softmax(-1)

    def sample(self, field: Tensor) -> Tensor:
        winner = (field - torch.empty_like(field).exponential_().log()).argmax(-1, keepdim=True)
        return torch.zeros_like(field).scatter_(-1, winner, 1.0)

    def log_normalizer(self, field: Tensor) -> Tensor:
        return field.logsumexp(-1)

    def num_states(self, size: int) -> float:
        return size

    def states(self, index: Tensor, size: int) -> Tensor:
        return one_hot(index, size)

    def independent(self, mean: Tensor) -> tuple[Binary, Tensor]:
        return self, (mean + 1e-3).log()


class Real(Binary):
    """Gaussian units, N(f / precision, 1 / precision), for data of about unit spread."""

    def __init__(self, precision: Tensor) -> None:
        self.precision = precision

    def mean(self, field: Tensor) -> Tensor:
        return field / self.precision

    def sample(self, field: Tensor) -> Tensor:
        return (field + torch.randn_like(field) * self.precision.sqrt()) / self.precision

    def log_normalizer(self, field: Tensor) -> Tensor:
        width = (math.log(2 * math.pi) - self.precision.log()) * (self.precision < _RIGID)
        return 0.5 * (field.square() / self.precision + width).sum(-1)

    def log_base(self, state: Tensor) -> Tensor:
        return -0.5 * (self.precision * (self.precision < _RIGID) * state.square()).sum(-1)

    def num_states(self, size: int) -> float:
        return math.inf

    def independent(self, mean: Tensor) -> tuple[Binary, Tensor]:
        precision = self.precision.clamp(max=1)
        return Real(precision), mean * precision

    def toward(self, other: Any, beta: Any) -> Binary:
        return Real(self.precision + beta * (other.precision - self.precision))

    def switched_off(self, bias: Tensor, off: Tensor) -> tuple[Binary, Tensor]:
        return Real(self.precision.masked_fill(off, _RIGID)), bias.masked_fill(off, 0.0)
