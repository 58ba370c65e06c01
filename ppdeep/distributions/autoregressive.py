"""Rows of bits that are not independent: chained to each other, or drawn from a mixture."""

from typing import Any

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Size, Tensor

from ppdeep.bits import flip, softplus_sum
from ppdeep.distributions.cells import Bits


class AutoregressiveBits(TorchDistribution):
    """Bits in order, x_j ~ Bernoulli(σ(logits_j + Σ_{i<j} x_i weight_ij)).

    Args:
        logits: [..., D].
        weight: [D, D]; only the part above the diagonal is read.
        given: rows [..., D] whose cells are held, except those that are NaN. Only the NaN ones are scored.
    """

    arg_constraints: dict[str, Any] = {}
    support = constraints.independent(constraints.boolean, 1)

    def __init__(
        self, logits: Tensor, weight: Tensor, given: Tensor | None = None, validate_args: bool | None = None
    ) -> None:
        self.logits, self.weight, self.given = logits, weight, given
        super().__init__(logits.shape[:-1], logits.shape[-1:], validate_args)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "AutoregressiveBits":
        logits = self.logits.expand(*batch_shape, -1)
        return AutoregressiveBits(logits, self.weight, self.given, self._validate_args)

    def logits_at(self, value: Tensor) -> Tensor:
        return self.logits + value.to(self.weight) @ self.weight.triu(1)

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        scored = value if self.given is None else value.where(self.given.isnan(), torch.nan)
        return Bits(self.logits_at(value), complete=self.given is None).log_prob(scored)

    @torch.no_grad()
    def sample(self, sample_shape: Any = Size()) -> Tensor:  # noqa: B008
        # A bit is on if its input passes a logistic threshold. With cells first, each step reads whole rows.
        thresholds = self.logits.new_empty(self.shape(sample_shape)).uniform_().logit_() - self.logits
        if self.given is not None:
            thresholds = thresholds.where(self.given.isnan(), (0.5 - self.given.to(thresholds)) * torch.inf)
        bits, weight = thresholds.reshape(-1, len(self.weight)).T.contiguous(), self.weight.T.contiguous()
        for j in range(len(bits)):
            bits[j].lt_(weight[j, :j] @ bits[:j])
        return bits.T.reshape(thresholds.shape)


class BitsMixture(TorchDistribution):
    """For each of N rows, an even mixture of M sets of independent bits, with logits [N, M, D]."""

    arg_constraints: dict[str, Any] = {}
    support = constraints.independent(constraints.boolean, 1)

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits
        super().__init__(logits.shape[:1], logits.shape[-1:], validate_args=False)

    def sample(self, sample_shape: Any = Size()) -> Tensor:  # noqa: B008
        (rows, count, _), device = self.logits.shape, self.logits.device
        chosen = torch.randint(count, (*sample_shape, rows), device=device)
        return flip(self.logits.sigmoid()[torch.arange(rows, device=device), chosen])

    def log_prob(self, value: Tensor) -> Tensor:
        scores = torch.einsum("...nd,nmd->...nm", value, self.logits) - softplus_sum(self.logits)
        return scores.logsumexp(-1) - scores.new_tensor(self.logits.shape[1]).log()
