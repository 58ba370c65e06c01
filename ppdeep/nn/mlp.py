"""Multilayer perceptrons."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from ppdeep.products import linear


class Dense(nn.Module):
    """An affine map whose outputs start with ``gain`` times the spread of its inputs."""

    def __init__(self, inputs: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__()
        self.gain = gain
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.gain * self.weight.shape[1] ** -0.5)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]} → {self.weight.shape[0]}"


class _SiLU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.silu(x, inplace=not x.requires_grad)


class MLP(nn.Sequential):
    """Affine maps through the ``hidden`` widths, each followed by a SiLU, and a last one to ``outputs``.

    With ``outputs=None`` it ends at its last hidden layer.
    """

    def __init__(self, inputs: int, hidden: Sequence[int], outputs: int | None = None) -> None:
        widths = [inputs, *hidden]
        super().__init__(*(layer for pair in pairwise(widths) for layer in (Dense(*pair), _SiLU())))
        if outputs is not None:
            self.append(Dense(widths[-1], outputs, gain=0.5))


class Residual(MLP):
    """A linear map plus an `MLP` that starts small. With few rows, what is linear is learned first."""

    def __init__(self, inputs: int, hidden: Sequence[int], outputs: int) -> None:
        super().__init__(inputs, hidden)
        self.append(Dense([inputs, *hidden][-1], outputs, gain=0.05))
        # Flat, so that weight decay, which is for matrices, leaves it alone.
        self.shortcut = nn.Parameter(torch.randn(outputs * inputs) * 0.3 * inputs**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + linear(x, self.shortcut.view(-1, x.shape[-1]))


def by_rows(network: nn.Module, x: Tensor) -> Tensor:
    """Call a network that may know of one batch dimension only, and flatten what it gives for each row."""
    if isinstance(network, MLP):
        return network(x)
    return network(x.flatten(0, -2)).reshape(*x.shape[:-1], -1)
