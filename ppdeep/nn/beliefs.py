"""The directed layers of a belief net, their recognition network, and priors over bits."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from ppdeep.bits import flip
from ppdeep.distributions import AutoregressiveBits, BeliefNet, Bits
from ppdeep.nn.mlp import MLP
from ppdeep.nn.priors import Encode, GivenPrior, Prior
from ppdeep.parts import choose

GUIDES = ("linear", "mlp")
_LATERAL_GAIN = 3.0  # an arrow that rules a state out has far to go at the shared learning rate


class BeliefLayers(nn.Module):
    """Maps between layers of bits, from the data up. Each reads its input less that layer's usual rate."""

    rates: Tensor

    def __init__(self, dims: Sequence[int], guide: str) -> None:
        super().__init__()
        if guide not in GUIDES:
            raise ValueError(
                f"guide must be one of {', '.join(map(repr, GUIDES))}, not {guide!r}: the latents are bits, "
                "which neither an autoguide nor a Gaussian guide can draw."
            )
        self.dims = tuple(dims)
        self.generative: Any = nn.ModuleList(MLP(above, (), below) for below, above in pairwise(dims))
        self.recognition: Any = nn.ModuleList(
            MLP(below, [max(64, 2 * above)] if guide == "mlp" and not level else (), above)
            for level, (below, above) in enumerate(pairwise(dims))
        )
        self.register_buffer("rates", torch.full((sum(dims[1:]),), 0.5))

    def rate(self, level: int) -> Tensor:
        return self.rates.split(self.dims[1:])[level - 1]

    def down(self, level: int, above: Tensor) -> Tensor:
        """The logits of layer ``level`` in the model."""
        return self.generative[level](above - self.rate(level + 1))

    def up(self, level: int, below: Tensor) -> Tensor:
        """The logits of layer ``level`` in the guide. For layer 1, ``below`` is the centred data."""
        return self.recognition[level - 1](below - self.rate(level - 1) if level > 1 else below)

    def distribution(self, top: Any, lateral: Tensor | float = 0.0) -> BeliefNet:
        weights = [layer[0].weight.T for layer in self.generative]
        biases = [self.down(level, torch.zeros_like(weight[:, 0])) for level, weight in enumerate(weights)]
        return BeliefNet(top, weights, [biases[0] + lateral, *biases[1:]])

    @torch.no_grad()
    def recenter(self, features: Tensor) -> Tensor:
        """Take the rates from the guide's draws for some rows, and return its highest. No density changes."""
        z = features
        for level in range(1, len(self.dims)):
            probs = self.up(level, z).sigmoid()
            z, shift = flip(probs), probs.mean(0) - self.rate(level)
            for reader in (self.generative[level - 1], *self.recognition[level : level + 1]):
                reader[0].bias += reader[0].weight @ shift
            self.rate(level).add_(shift)
        return z

    @torch.no_grad()
    def tie(self, level: int, rbm: Any, below: Tensor) -> None:
        """Make both maps between ``level`` and the layer above those of an RBM; ``below`` is the lower rate."""
        (weight,), (visible, hidden) = rbm.machine.weights, rbm.machine.biases
        down, up = self.generative[level][0], self.recognition[level][0]
        above = self.rate(level + 1).copy_(rbm.rates[1])
        for dense, matrix, bias, rate in [(down, weight, visible, above), (up, weight.T, hidden, below)]:
            dense.weight.copy_(matrix)
            dense.bias.copy_(bias + matrix @ rate)


class IndependentBits(Prior):
    """Independent bits with learned rates."""

    def build(self, dim: int, num_features: int) -> None:
        super().build(dim, num_features)
        self.logits = nn.Parameter(torch.zeros(dim))

    def forward(self, encode: Encode | None = None) -> Any:
        return Bits(self.logits, complete=True)


class Lateral(nn.Module):
    """Arrows within a layer, from each bit to the later ones."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(dim, dim))

    def forward(self, logits: Tensor, rate: Tensor, given: Tensor | None = None) -> AutoregressiveBits:
        weight = _LATERAL_GAIN * self.weight
        return AutoregressiveBits(logits - rate.to(logits) @ weight.triu(1), weight, given)

    def log_prior(self) -> Tensor:
        """A double Pareto prior, up to a constant: it holds weak arrows at 0 and leaves strong ones alone."""
        return -2 * (_LATERAL_GAIN * self.weight.abs() / 0.2).log1p().sum()


class AutoregressivePrior(IndependentBits):
    """Each bit depends on those before it, by a learned logistic regression."""

    def build(self, dim: int, num_features: int) -> None:
        super().build(dim, num_features)
        self.lateral = Lateral(dim)

    def forward(self, encode: Encode | None = None) -> Any:
        return self.lateral(self.logits, torch.full_like(self.logits, 0.5))


class GivenBits(GivenPrior):
    """Any Pyro distribution over bits, or a module that returns one. A scalar one is repeated."""

    def _inspect(self, given: Any) -> None:
        support = given.support
        while hasattr(support, "base_constraint"):
            support = support.base_constraint
        if not isinstance(support, type(torch.distributions.constraints.boolean)):
            raise ValueError(f"The prior must be over bits, and {type(given).__name__} is not.")


PRIORS: dict[str, type[Prior]] = {"bernoulli": IndependentBits, "autoregressive": AutoregressivePrior}


def as_prior(given: Any) -> Prior:
    if isinstance(given, Distribution | nn.Module) and not isinstance(given, IndependentBits):
        return GivenBits(given)
    return choose(given, PRIORS, Prior, "prior, if it is no Pyro distribution,")
