"""Kernels for binary units: coin flips, summed log-probabilities, and products with mostly zero matrices."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, logsigmoid

from ppdeep import products

_MANY = 2**13  # cells; with fewer, a plain kernel's one call beats several faster ones
_DENSEST = 0.25  # the share of non-zeros up to which adding rows beats a dense product


@torch.no_grad()
def flip(probs: Tensor, shape: Any = None) -> Tensor:
    """Bernoulli draws of this shape, by default that of ``probs``."""
    shape = probs.shape if shape is None else shape
    count = math.prod(shape)
    if not probs.is_cpu or count < _MANY or probs.dtype != torch.float32:
        return probs.new_empty(shape).uniform_().lt_(probs)
    # Random bits are the cost on a CPU. Each cell gets 16 of its own, and shares the next 8 with its row,
    # so each cell's probability is as exact as with torch.rand.
    words = torch.randint(-(2**63), 2**63 - 1, (-(-count // 4),), device="cpu")
    uniform = words.view(torch.int16)[:count].view(shape).to(probs.dtype)
    lowest = probs.new_empty(*shape[:-1], 1).random_(256).mul_(2**-24).add_(0.5)
    return torch.add(lowest, uniform, alpha=2**-16).lt_(probs)


class _LogSigmoidSum(torch.autograd.Function):
    """log σ(t) = min(t, 0) + log σ(|t|). Those σ are at least ½, so 64 of them can share one logarithm."""

    @staticmethod
    def forward(ctx: Any, t: Tensor) -> Tensor:
        ctx.save_for_backward(t)
        group = max(size for size in range(1, 65) if t.shape[-1] % size == 0)
        grouped = t.abs().sigmoid_().unflatten(-1, (group, -1)).prod(-2)
        return t.clamp(max=0).sum(-1) + grouped.log_().sum(-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        # The floor keeps subnormal floats out of the products that follow.
        return ctx.saved_tensors[0].neg().clamp(min=-40).sigmoid() * grad[..., None]


def log_sigmoid_sum(t: Tensor) -> Tensor:
    """Σ log σ(t) over the last dimension."""
    return _LogSigmoidSum.apply(t) if t.is_cpu and t.numel() >= _MANY else logsigmoid(t).sum(-1)


def _sparse_mm(left: Tensor, right: Tensor) -> Tensor:
    nonzero = left.detach().numpy() != 0
    if np.count_nonzero(nonzero) > _DENSEST * nonzero.size:
        return products.linear(left.detach(), right.detach().T)
    cells = torch.from_numpy(np.flatnonzero(nonzero))
    rows = torch.arange(0, left.numel(), left.shape[1], device="cpu")
    offsets = torch.searchsorted(cells, rows)
    columns = cells - rows.repeat_interleave(offsets.diff(append=offsets.new_tensor([len(cells)])))
    values = left.detach().take(cells)
    return embedding_bag(columns, right.detach().contiguous(), offsets, mode="sum", per_sample_weights=values)


# An operator of its own, so that a recorded step sees fixed shapes whatever the number of non-zeros.
torch.library.define("ppdeep::sparse_mm", "(Tensor left, Tensor right) -> Tensor")
torch.library.impl("ppdeep::sparse_mm", "cpu", _sparse_mm)
torch.library.impl("ppdeep::sparse_mm", "meta", lambda left, right: left.new_empty(len(left), right.shape[1]))


class _Times(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return torch.ops.ppdeep.sparse_mm(left, right)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (left, right), needs = ctx.saved_tensors, ctx.needs_input_grad
        return grad @ right.T if needs[0] else None, times(left.T, grad) if needs[1] else None


def times(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right`` for a matrix ``right``; faster on a CPU where most of ``left`` is zero."""
    if not left.is_cpu or left.dtype != torch.float32 or left.numel() * right.shape[1] < 2**23:
        return left @ right
    return _Times.apply(left.flatten(0, -2), right).unflatten(0, left.shape[:-1])
