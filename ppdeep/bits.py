"""Kernels for binary units: coin flips, summed log-probabilities, and products with mostly zero matrices."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ppdeep import products

_MANY = 2**13  # cells; with fewer, a plain kernel's one call beats several faster ones
_DENSEST = 0.25  # the share of non-zeros up to which adding rows beats a dense product


def _define(schema: str, kernel: Callable, shapes: Callable, *tags: torch.Tag) -> None:
    """Make a CPU kernel one operator, so that a recorded step does not see it branch on values."""
    name, bracket, signature = f"ppdeep::{schema}".partition("(")
    torch.library.define(name, bracket + signature, tags=tags)
    torch.library.impl(name, "cpu", kernel)
    torch.library.impl(name, "meta", shapes)


def _flip(probs: Tensor) -> Tensor:
    # Random bits are the cost on a CPU. Each cell gets 16 of its own, and shares the next 8 with its row,
    # so each cell's probability is as exact as with torch.rand.
    words = probs.new_empty(-(-probs.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    uniform = words.view(torch.int16)[: probs.numel()].view(probs.shape).to(probs.dtype)
    lowest = probs.new_empty(*probs.shape[:-1], 1).random_(256).mul_(2**-24).add_(0.5)
    return torch.add(lowest, uniform, alpha=2**-16, out=uniform).lt_(probs)


_define(
    "flip(Tensor probs) -> Tensor",
    _flip,
    lambda probs: probs.new_empty(probs.shape),
    torch.Tag.nondeterministic_seeded,
)


def flip(probs: Tensor, shape: Any = None) -> Tensor:
    """Bernoulli draws of this shape, by default that of ``probs``."""
    probs = probs.detach() if shape is None else probs.detach().expand(shape)
    if probs.is_cpu and probs.numel() >= _MANY and probs.dtype == torch.float32:
        return torch.ops.ppdeep.flip(probs)
    return torch.rand_like(probs, memory_format=torch.contiguous_format).lt_(probs)


def _chances(logits: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
    """Σ log σ(signs · logits), and those σ. Logarithms are the cost, so up to 8 factors share one."""
    products = chances = torch.mul(signs, logits).contiguous().sigmoid_()
    while products.shape[-1] % 2 == 0 and 8 * products.shape[-1] > chances.shape[-1]:
        products = torch.mul(*products.chunk(2, -1))
    return (products.log() if products.amin() > 1e-35 else logsigmoid(signs * logits)).sum(-1), chances


def _chances_shape(logits: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
    shape = torch.broadcast_shapes(logits.shape, signs.shape)
    return logits.new_empty(shape[:-1]), logits.new_empty(shape)


_define("chances(Tensor logits, Tensor signs) -> (Tensor, Tensor)", _chances, _chances_shape)


class _LogSigmoidSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, signs: Tensor) -> Tensor:
        total, chances = torch.ops.ppdeep.chances(logits, signs)
        ctx.save_for_backward(logits, signs, chances)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        logits, signs, chances = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative
            chances = (signs * logits).sigmoid()
        return (chances - 1) * signs * -grad[..., None], None


def log_sigmoid_sum(logits: Tensor, signs: Tensor) -> Tensor:
    """Σ log σ(signs · logits) over the last dimension."""
    if logits.is_cpu and max(logits.numel(), signs.numel()) >= _MANY and not signs.requires_grad:
        return _LogSigmoidSum.apply(logits, signs)
    return logsigmoid(signs * logits).sum(-1)


def softplus_sum(logits: Tensor) -> Tensor:
    """Σ log(1 + exp(logits)) over the last dimension."""
    return -log_sigmoid_sum(logits, logits.new_full((), -1.0))


def _sparse_mm(left: Tensor, right: Tensor) -> Tensor:
    left, right = left.detach(), right.detach()
    array = left.numpy()  # NumPy finds and gathers non-zeros in a third of torch's time
    nonzero = array != 0
    # Transposing a matrix costs as much as a dense product with 80 rows.
    if np.count_nonzero(nonzero) > _DENSEST * (len(left) - 80 * (not right.is_contiguous())) * left.shape[1]:
        return products.linear(left, right.T)
    cells, rows = np.flatnonzero(nonzero), np.arange(0, array.size + 1, array.shape[1])
    offsets = cells.searchsorted(rows)
    columns = cells - rows[:-1].repeat(np.diff(offsets))
    indices, starts, values = map(torch.from_numpy, (columns, offsets, array.ravel().take(cells)))
    return torch.embedding_bag(right.contiguous(), indices, starts, False, 0, False, values, True)[0]


_define(
    "sparse_mm(Tensor left, Tensor right) -> Tensor",
    _sparse_mm,
    lambda left, right: left.new_empty(len(left), right.shape[1]),
)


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


def plus_times(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """``bias + times(left, right)``, with no third tensor where the shapes allow."""
    product = times(left, right)
    fits = bias.dim() == 1 or bias.shape == product.shape
    return product.add_(bias) if fits and not torch.is_grad_enabled() else bias + product
