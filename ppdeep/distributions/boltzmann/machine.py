"""Layers of units in a chain, each tied to its neighbours: what an RBM, a DBM and a DBN's top all are."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ppdeep import cuda
from ppdeep.bits import plus_times
from ppdeep.distributions.boltzmann.units import Binary

MOST_STATES = 2**20
_CHUNK_CELLS = 2**19

State = dict[int, Tensor]  # the values of some layers, by their index


@dataclass(frozen=True, eq=False)
class Machine:
    """log f(s) = Σ_l (b_l·s_l + base_l(s_l)) + Σ_l s_l W_l s_{l+1}, and p(s) = f(s) / Z.

    Given the even layers, the odd ones are independent, and the reverse. Each half is called a *side*.
    Biases may have batch dimensions, for one machine a row. With no weights, all units are independent.
    """

    units: Sequence[Binary]
    biases: Sequence[Tensor]  # [..., n_l]
    weights: Sequence[Tensor] = ()  # [n_l, n_{l+1}]

    @cached_property
    def sizes(self) -> list[int]:
        return [bias.shape[-1] for bias in self.biases]

    @cached_property
    def batch_shape(self) -> torch.Size:
        return torch.broadcast_shapes(*(bias.shape[:-1] for bias in self.biases))

    def tensors(self) -> list[Tensor]:
        return [*self.weights, *self.biases, *(t for units in self.units for t in vars(units).values())]

    def side(self, parity: int) -> range:
        return range(parity, len(self.units), 2)

    def neighbours(self, layer: int) -> Iterator[tuple[int, Tensor]]:
        """Each layer next to this one, with the matrix that carries its values here."""
        if layer > 0 and self.weights:
            yield layer - 1, self.weights[layer - 1]
        if layer < len(self.weights):
            yield layer + 1, self.weights[layer].T

    def field(self, layer: int, state: Mapping[int, Tensor]) -> Tensor:
        field = self.biases[layer]
        for other, matrix in self.neighbours(layer):
            field = plus_times(field, state[other], matrix)
        return field

    def own_terms(self, state: State) -> Any:
        """The part of log f that involves no other layer."""
        return sum(_dot(s, self.biases[i]) + self.units[i].log_base(s) for i, s in state.items())

    def marginal(self, side: State) -> tuple[Tensor, State]:
        """log f of one side with the other summed out, and the fields on that other side."""
        fields = {i: self.field(i, side) for i in range(len(self.units)) if i not in side}
        summed = sum(self.units[i].log_normalizer(field) for i, field in fields.items())
        return self.own_terms(side) + summed, fields

    def draw(self, fields: State, shape: Sequence[int] = ()) -> State:
        return {
            i: self.units[i].sample(field.expand(*shape, -1) if shape else field)
            for i, field in fields.items()
        }

    def means(self) -> list[Tensor]:
        """Each layer's mean under its bias alone."""
        return [units.mean(bias) for units, bias in zip(self.units, self.biases, strict=True)]

    def given(self, x: Tensor) -> tuple["Machine", Tensor]:
        """The machine of the upper layers once the lowest is at ``x``, and the term of log f that it lacks."""
        biases = [plus_times(self.biases[1], x, self.weights[0]), *self.biases[2:]]
        return Machine(self.units[1:], biases, self.weights[1:]), self.own_terms({0: x})

    def given_some(self, x: Tensor) -> tuple["Machine", Tensor]:
        """Like `given`, but the lowest layer stays: its NaN cells are free, and the others sit at 0."""
        upper, term = self.given(x.nan_to_num())
        units, bias = self.units[0].switched_off(self.biases[0], ~x.isnan())
        return replace(self, units=[units, *upper.units], biases=[bias, *upper.biases]), term

    def mean_field(self, start: State, iterations: int) -> State:
        """Every layer's field, after the sides have taken turns at their means. ``start`` has odd layers."""
        means, fields = dict(start), {}
        for _ in range(iterations):
            for i in [*self.side(0), *self.side(1)]:
                fields[i] = self.field(i, means)
                means[i] = self.units[i].mean(fields[i])
        return fields

    def mean_field_bound(self, fields: State) -> Tensor:
        """A lower bound on log Z, from independent bits with these fields on one side, entropy included."""
        means = {i: field.sigmoid() for i, field in fields.items()}
        entropy = sum(Binary().log_normalizer(fields[i]) - (m * fields[i]).sum(-1) for i, m in means.items())
        return self.marginal(means)[0] + entropy

    # Sums over all states

    def _counts(self, parity: int) -> dict[int, Any]:
        return {i: self.units[i].num_states(self.sizes[i]) for i in self.side(parity)}

    @cached_property
    def _small_side(self) -> dict[int, Any]:
        # Capped, as a product of huge integers and inf would overflow.
        sides = ({i: min(n, 2**62) for i, n in self._counts(parity).items()} for parity in (0, 1))
        return min(sides, key=lambda counts: math.prod(counts.values())) if self.weights else {}

    @property
    def num_states(self) -> int:
        """How many terms an exact sum has."""
        return math.prod(self._small_side.values())

    def _states(self, index: Tensor) -> State:
        state = {}
        for i, count in self._small_side.items():
            values = self.units[i].states(index.flatten() % count, self.sizes[i])
            state[i], index = values.to(self.biases[i]).unflatten(0, index.shape), index // count
        return state

    def _chunks(self) -> tuple[Tensor, ...]:
        """The small side's state numbers, [n, 1, …] so that they broadcast with the batch."""
        numbers = torch.arange(self.num_states, device=self.biases[0].device)
        size = max(1, cuda.room(_CHUNK_CELLS, numbers.device) // (self.batch_shape.numel() * max(self.sizes)))
        return numbers.reshape(-1, *[1] * len(self.batch_shape)).split(size)

    def _log_masses(self, index: Tensor) -> Tensor:
        return self.marginal(self._states(index))[0].expand(len(index), *self.batch_shape)

    def log_sum(self) -> Tensor:
        """The exact log Z, with its gradient."""
        if not self.weights:
            return self.marginal({})[0]

        def part(index: Tensor) -> Tensor:
            return self._log_masses(index).logsumexp(0)

        chunks = self._chunks()
        if len(chunks) > 8 and torch.is_grad_enabled():
            return torch.stack([checkpoint(part, index, use_reentrant=False) for index in chunks]).logsumexp(
                0
            )
        return torch.stack([part(index) for index in chunks]).logsumexp(0)

    @torch.no_grad()
    def exact_sample(self, count: int) -> State:
        """Independent draws of every layer, [count, ..., n_l]."""
        masses = torch.cat([self._log_masses(index) for index in self._chunks()])
        state = self._states(torch.distributions.Categorical(logits=masses.movedim(0, -1)).sample((count,)))
        return state | self.draw(self.marginal(state)[1], (count, *self.batch_shape))

    @torch.no_grad()
    def exact_means(self) -> State:
        if not self.weights:
            return {i: mean.expand(*self.batch_shape, -1) for i, mean in enumerate(self.means())}
        log_z, means = self.log_sum(), dict.fromkeys(range(len(self.units)), torch.zeros((), device="cpu"))
        for index in self._chunks():
            state = self._states(index)
            log_mass, fields = self.marginal(state)
            shares = (log_mass - log_z).exp().expand(len(index), *self.batch_shape)[..., None]
            for i, value in (state | {i: self.units[i].mean(f) for i, f in fields.items()}).items():
                means[i] = means[i] + (shares * value).sum(0)
        return means


def _dot(state: Tensor, bias: Tensor) -> Tensor:
    return state @ bias if bias.dim() == 1 else (state * bias).sum(-1)
