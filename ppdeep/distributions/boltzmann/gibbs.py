"""Block Gibbs sampling of a `Machine`, at any temperature."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ppdeep import cuda
from ppdeep.bits import plus_times
from ppdeep.distributions.boltzmann.machine import Machine, State

_WARM_STEPS = 2  # after these, what the chains hold keeps its shape
_STEPS_TO_REPAY_CAPTURE = 48


class Gibbs:
    """Chains that redraw the even and the odd layers in turn. Use them without autograd.

    Few units change in a sweep, so each layer keeps its input and adds only what the changes bring.

    Args:
        machine: the target.
        state: the starting values of one side, or of both; [..., n_l].
        base: independent units. With them, `update` can target base^(1 - β) machine^β.
    """

    def __init__(self, machine: Machine, state: State, base: Machine | None = None) -> None:
        self.machine, self.state, self.base = machine, dict(state), base
        self._sent: State = {}  # each layer as its neighbours' inputs last saw it
        self._inputs: dict[int, Any] = {}
        self._matrices = [dict(machine.neighbours(layer)) for layer in range(len(machine.units))]
        self._gaps = (
            [b - a for a, b in zip(base.biases, machine.biases, strict=True)] if base else machine.biases
        )

    def _catch_up(self, parity: int) -> None:
        """Bring one side's inputs up to date with the other side."""
        changes = {}
        for i in self.machine.side(1 - parity):
            if (sent := self._sent.get(i)) is not (now := self.state[i]):
                changes[i], self._sent[i] = now if sent is None else now - sent, now
        for layer in self.machine.side(parity):
            total, matrices = self._inputs.get(layer, self._gaps[layer]), self._matrices[layer]
            for other, matrix in matrices.items():
                if other in changes:
                    if layer in self._inputs:  # a transposed copy pays only if the chains go on
                        matrix = matrices[other] = matrix.contiguous()
                    total = plus_times(total, changes[other], matrix)
            self._inputs[layer] = total

    def update(self, parity: int, beta: Any = 1.0) -> None:
        """Redraw one side. A tensor ``beta`` broadcasts against [..., n_l]."""
        self._catch_up(parity)
        for layer in self.machine.side(parity):
            units, field = self.machine.units[layer], self._inputs[layer]
            if self.base:
                units = self.base.units[layer].toward(units, beta)
                bias = self.base.biases[layer]
                field = bias.addcmul(beta, field) if isinstance(beta, Tensor) else bias.add(field, alpha=beta)
            # A layer without neighbours has one field for all of its chains.
            self.state[layer] = units.sample(
                field if self.machine.weights else field.expand_as(self.state[layer])
            )

    def step(self, beta: Any = 1.0) -> None:
        self.update(0, beta)
        self.update(1, beta)

    def sweep(self, count: int = 1, beta: Any = 1.0) -> State:
        for _ in self.repeat(partial(self.step, beta), [()] * count):
            pass
        return self.state

    def repeat(self, step: Callable[..., None], numbers: Sequence[Sequence[float]]) -> Iterator[int]:
        """Call ``step(*row)`` for each row of numbers, and yield its position afterwards.

        On a GPU a long run replays one CUDA graph, and the numbers come as tensors. So the step may change
        these chains, and anything else only in place.
        """
        like = self.machine.biases[0]
        replays = like.is_cuda and len(numbers) >= _STEPS_TO_REPAY_CAPTURE and not is_in_torch_dispatch_mode()
        for position, row in enumerate(numbers[:_WARM_STEPS] if replays else numbers):
            step(*row)
            yield position
        if replays:
            table = torch.tensor(numbers, dtype=torch.float64, device=like.device)
            slots = table[0].clone()
            replay, _ = cuda.capture(lambda: self._in_place(step, *slots), like.device)
            for position in range(_WARM_STEPS, len(numbers)):
                slots.copy_(table[position])
                replay()
                yield position

    def _in_place(self, step: Callable[..., None], *numbers: Tensor) -> None:
        """Take the step, and move its results to where the chains were, for the next replay to start from."""
        stores = self._sent, self._inputs, self.state  # in this order, as a layer is sent in its old state
        homes = [dict(store) for store in stores]
        step(*numbers)
        for store, home in zip(stores, homes, strict=True):
            store |= {layer: tensor.copy_(store[layer]) for layer, tensor in home.items()}

    def log_ratio(self) -> Tensor:
        """log f(s) of the machine less that of the base, for each chain."""
        assert self.base is not None
        self._catch_up(1)
        total: Any = 0.0
        for layer, state in self.state.items():
            total = total + torch.linalg.vecdot(
                state, self._inputs[layer] if layer % 2 else self._gaps[layer]
            )
            if (units := self.machine.units[layer]) is not self.base.units[layer]:
                total = total + units.log_base(state) - self.base.units[layer].log_base(state)
        return total
