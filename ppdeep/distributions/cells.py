"""The distribution of a row of data whose cells may be missing."""

import math
from typing import Any

import torch
from pyro.distributions import Bernoulli, TorchDistribution, constraints
from torch import Size, Tensor
from torch.nn.functional import logsigmoid

from ppdeep.bits import flip, log_sigmoid_sum


class Cells(TorchDistribution):
    """A row of independent cells, ``shift + scale * base``, in which a NaN is integrated out.

    Args:
        base: a distribution with batch shape [..., D], which must give 0 a finite density.
        dtype: the type of its log-densities.
        shift, scale: [D], in float64, so that large offsets lose no digits.
        inner: the type in which ``base`` computes, if not ``dtype``.
    """

    arg_constraints: dict[str, Any] = {}

    def __init__(
        self,
        base: Any,
        dtype: torch.dtype,
        shift: Tensor | None = None,
        scale: Tensor | None = None,
        inner: torch.dtype | None = None,
    ) -> None:
        self.base, self.dtype, self.shift, self.scale = base, dtype, shift, scale
        self.inner = inner or dtype
        self.has_rsample = base.has_rsample
        super().__init__(base.batch_shape[:-1], base.batch_shape[-1:], validate_args=False)

    @property
    def support(self) -> Any:
        return constraints.independent(self.base.support, 1)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Cells":
        if Size(batch_shape) == self.batch_shape:
            return self
        base = self.base.expand(Size(batch_shape) + self.event_shape)
        return Cells(base, self.dtype, self.shift, self.scale, self.inner)

    def in_units(self, value: Tensor) -> Tensor:
        return value if self.shift is None or self.scale is None else self.shift + self.scale * value

    @property
    def mean(self) -> Tensor:
        return self.in_units(self.base.mean)

    @property
    def variance(self) -> Tensor:
        return self.base.variance if self.scale is None else self.base.variance * self.scale.square()

    def sample(self, sample_shape: Any = Size()) -> Tensor:  # noqa: B008
        return self.in_units(self.base.sample(sample_shape).to(self.inner))

    def rsample(self, sample_shape: Any = Size()) -> Tensor:  # noqa: B008
        return self.in_units(self.base.rsample(sample_shape))

    def cell_log_prob(self, value: Tensor) -> Tensor:
        """The log-density of each cell, 0 where it is missing: [..., D]."""
        seen = ~value.isnan() if value.is_floating_point() else None
        if self.shift is not None and self.scale is not None:
            value = (value - self.shift) / self.scale
        if seen is not None:
            value = torch.where(seen, value, 0)  # masking afterwards would leave NaN in the gradient
        log_prob = self.base.log_prob(value.to(self.inner)).to(self.dtype)
        if self.scale is not None:
            log_prob = log_prob - self.scale.log().to(self.dtype)
        return log_prob if seen is None else log_prob * seen.to(log_prob.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.cell_log_prob(value).sum(-1)


class Bits(Cells):
    """`Cells` of Bernoulli variables, scored with few passes over their logits [..., D].

    Args:
        complete: no cell will be missing, as for latents. That saves some passes.
    """

    def __init__(self, logits: Tensor, complete: bool = False) -> None:
        super().__init__(Bernoulli(logits=logits), logits.dtype)
        self.complete = complete

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Bits":
        if Size(batch_shape) == self.batch_shape:
            return self
        return Bits(self.base.logits.expand(*batch_shape, -1), self.complete)

    def sample(self, sample_shape: Any = Size()) -> Tensor:  # noqa: B008
        return flip(self.base.logits.detach().sigmoid(), self.shape(sample_shape))

    def _has_holes(self, value: Tensor) -> bool:
        return value.is_floating_point() and not self.complete

    def _signs(self, value: Tensor) -> Tensor:
        """1 for a one, -1 for a zero and 0 for a missing cell."""
        if self.base._validate_args:
            self.base._validate_sample(value.nan_to_num() if self._has_holes(value) else value)
        signs = 2 * value.to(self.dtype) - 1
        return signs.nan_to_num() if self._has_holes(value) else signs

    def cell_log_prob(self, value: Tensor) -> Tensor:
        signs = self._signs(value)
        return logsigmoid(signs * self.base.logits) * signs.abs()

    def log_prob(self, value: Tensor) -> Tensor:
        signs = self._signs(value)
        log_prob = log_sigmoid_sum(self.base.logits, signs)
        if not self._has_holes(value):
            return log_prob
        seen = signs.abs().sum(-1)
        return (log_prob + (signs.shape[-1] - seen) * math.log(2)) * (seen > 0)  # each hole added log ½
