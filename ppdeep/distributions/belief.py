"""A sigmoid belief net as one distribution over its lowest layer."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Size, Tensor

from ppdeep.bits import flip, log_sigmoid_sum, softplus_sum
from ppdeep.distributions.boltzmann import Boltzmann
from ppdeep.distributions.boltzmann.units import Binary
from ppdeep.distributions.cells import Bits

MOST_UNITS = 12  # in a layer that is summed over


class BeliefNet(TorchDistribution):
    """z_L ~ top, and z_l ~ Bernoulli(σ(z_{l+1} W_l + b_l)) down to the data z_0. NaN cells are integrated out.

    Args:
        top: any distribution over the top layer's bits. With an RBM, this is a deep belief net.
        weights: W_0, W_1, …, each [n_{l+1}, n_l].
        biases: b_0, b_1, …; b_0 may have batch dimensions.
    """

    arg_constraints: dict[str, Any] = {}
    support = constraints.independent(constraints.boolean, 1)

    def __init__(self, top: Any, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> None:
        if (
            top.batch_shape
            or top.event_shape != weights[-1].shape[:1]
            or any(b.dim() > 1 for b in biases[1:])
        ):
            raise ValueError(
                f"top must be one distribution over vectors of {len(weights[-1])} bits (see .to_event), "
                "and only the lowest bias may have batch dimensions."
            )
        self.top, self.weights, self.biases = top, weights, biases
        super().__init__(biases[0].shape[:-1], biases[0].shape[-1:], validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:
        expanded = copy.copy(self)
        expanded._batch_shape = Size(batch_shape)
        return expanded

    def _logits(self, level: int, above: Tensor) -> Tensor:
        return above @ self.weights[level] + self.biases[level]

    @torch.no_grad()
    def sample(self, sample_shape: Any = Size()) -> Tensor:  # noqa: B008
        z = self.top.sample(self.shape(sample_shape)[:-1])
        for level in reversed(range(len(self.weights))):
            z = flip(self._logits(level, z).sigmoid())
        return z

    def log_prob(self, value: Tensor) -> Tensor:
        """Exact, by a sum over each layer in turn."""
        if max(map(len, self.weights)) > MOST_UNITS:
            raise NotImplementedError(
                f"log_prob sums over layers of at most {MOST_UNITS} units. Make larger layers sites of their "
                "own, as ppdeep.SigmoidBeliefNet.model does, and train with ppdeep.infer.ReweightedWakeSleep."
            )
        states = [
            Binary().states(torch.arange(2 ** len(w), device=w.device), len(w)).to(w) for w in self.weights
        ]
        log_mass = self.top.log_prob(states[-1])
        for level in range(len(self.weights) - 1, 0, -1):
            logits = self._logits(level, states[level])
            log_mass = (states[level - 1] @ logits.T - softplus_sum(logits) + log_mass).logsumexp(-1)
        logits = states[0] @ self.weights[0] + self.biases[0][..., None, :]
        return (Bits(logits).log_prob(value[..., None, :]) + log_mass).logsumexp(-1)

    @torch.no_grad()
    def gibbs(self, x: Tensor, layers: Sequence[Tensor], num_sweeps: int = 1) -> list[Tensor]:
        """Neal's sampler of the posterior: redraw each unit in turn, given its parents and children.

        Args:
            x: [..., D], with NaN where it is missing.
            layers: where z_1, z_2, … start, each [..., n_l].
        """
        state = [x.to(layers[0]), *(layer.clone() for layer in layers)]
        for _ in range(num_sweeps):
            for level in range(1, len(state)):
                z, weight = state[level], self.weights[level - 1]
                prior, signs = self._prior_odds(level, state), (2 * state[level - 1] - 1).nan_to_num()
                below = self._logits(level - 1, z)
                fit, noise = log_sigmoid_sum(below, signs), torch.rand_like(z).logit_()
                for unit, row in enumerate(weight):
                    toward = 1 - 2 * z[..., unit]  # 1 if a flip turns the unit on
                    other_fit = log_sigmoid_sum(below.addcmul(toward[..., None], row), signs)
                    flips = other_fit - fit + toward * prior(unit) > noise[..., unit]
                    z[..., unit] += toward * flips
                    below.addcmul_((toward * flips)[..., None], row)
                    fit = other_fit.where(flips, fit)
        return state[1:]

    def _prior_odds(self, level: int, state: Sequence[Tensor]) -> Callable[[int], Tensor]:
        """The log-odds of each unit of a layer, given all but the layers below."""
        z = state[level]
        if level < len(self.weights):
            logits = self._logits(level, state[level + 1])
        elif isinstance(self.top, Bits):
            logits = self.top.base.logits
        elif isinstance(self.top, Boltzmann) and len(self.top.machine.weights) == 1:
            logits = self.top.machine.field(0, self.top.hidden_state(z))
        else:
            score = getattr(self.top, "unnormalized_log_prob", self.top.log_prob)

            def odds(unit: int) -> Tensor:
                on, off = (score(z.index_fill(-1, z.new_tensor([unit]).long(), bit)) for bit in (1, 0))
                return on - off

            return odds
        return lambda unit: logits[..., unit]
