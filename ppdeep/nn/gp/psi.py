"""Expectations of the RBF kernel under Gaussian inputs (Titsias and Lawrence 2010), and the bound they give."""

from typing import Any

import torch
from torch import Tensor

from ppdeep.nn.gp.layer import GPLayer


def _exponents(loc: Tensor, widths: Tensor, log_heights: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """A and B such that (A Bᵀ)_np = log_heights_n - Σ_q (loc_nq - centres_pq)² / widths_nq."""
    weights = 1 / widths
    left = torch.cat(
        [2 * loc * weights, -weights, log_heights[:, None] - (loc**2 * weights).sum(1, keepdim=True)], 1
    )
    return left, torch.cat([centres, centres**2, torch.ones_like(centres[:, :1])], 1)


class _SumOfBumps(torch.autograd.Function):
    """Σ_n exp(A Bᵀ)_np. Its gradient is two products, with no further pass over the N x P bumps."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        bumps = (left @ right.T).exp_()
        ctx.save_for_backward(right, bumps, moments := left.T @ bumps)
        return moments.new_ones(len(left)) @ bumps

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        right, bumps, moments = ctx.saved_tensors
        return bumps @ (grad[:, None] * right), (grad * moments).T


def psi_statistics(
    loc: Tensor, spread: Tensor, z: Tensor, variance: Tensor, lengthscale: Tensor, seen: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """ψ1 = E k(x_n, Z) as [N, M], and ψ2 = Σ_n E k(Z, x_n) k(x_n, Z), for x_n ~ N(loc_n, diag spread_n).

    ψ2 is [M, M]; or [D, M, M], each over the rows that ``seen`` [N, D] marks for that output.
    """
    size, squares = len(z), lengthscale.square()
    heights = variance.log() - 0.5 * (spread / squares).log1p().sum(1)
    first = torch.inner(*_exponents(loc, 2 * (squares + spread), heights, z)).exp()
    # ψ2 is symmetric, so only one triangle is computed.
    row, column = torch.tril_indices(size, size, device=z.device)
    heights = 2 * variance.log() - 0.5 * (2 * spread / squares).log1p().sum(1)
    pairs = _exponents(loc, squares + 2 * spread, heights, (z[row] + z[column]) / 2)
    sums = _SumOfBumps.apply(*pairs) if seen is None else seen.T @ torch.inner(*pairs).exp()
    sums = sums * (-((z[row] - z[column]) ** 2 / squares).sum(1) / 4).exp()
    index = torch.arange(size, device=z.device)
    high, low = index.maximum(index[:, None]), index.minimum(index[:, None])
    return first, sums.index_select(-1, (high * (high + 1) // 2 + low).flatten()).unflatten(-1, (size, size))


def expected_squares(
    layer: GPLayer, loc: Tensor, spread: Tensor, y: Tensor, seen: Tensor | None, noise: Tensor | None
) -> Tensor:
    """Σ_n E (y_nd - f_d(x_n))² for each output, over x_n ~ N(loc_n, diag spread_n), q(u) and f. In float64.

    Given the ``noise`` variances [D], q(u) is first set to its optimum. That collapses the bound: at an
    optimum, the gradient with q(u) held fixed is the whole gradient.
    """
    f: Any = layer.marginal()
    (variance, lengthscale), z = (value.double() for value in f.rbf), layer.inducing_points.double()
    first, second = psi_statistics(loc, spread, z, variance, lengthscale, seen)
    mask = torch.ones_like(y[:, :1]) if seen is None else seen
    weight, gaps = f.process.mean.weight, y - f.process.mean.bias
    gaps = (gaps if weight is None else gaps - loc @ weight.double()) * mask
    pull, squares = first.T @ gaps, gaps.square().sum(0) + variance * mask.sum(0)
    if weight is not None:
        # A linear mean varies with x, and covaries with the kernel: E (x - loc) k(x, z) = ψ1 r (z - loc).
        ratio = spread / (lengthscale.square() + spread)
        pull = pull - (first.T @ ratio * z - first.T @ (ratio * loc)) @ weight.double()
        squares = squares + spread.sum(0) @ weight.double().square()
    phi, pull = f.whitener @ second @ f.whitener.T, (f.whitener @ pull).T
    if noise is not None:
        with torch.no_grad():
            layer.posterior.assign(phi, pull, noise[:, None])
    posterior = layer.posterior()
    u = posterior.mean.double()
    fit = ((u @ phi if seen is None else (u[:, None] @ phi).squeeze(1)) - 2 * pull) * u
    doubt = posterior.double().traces(phi) if hasattr(posterior, "traces") else 0.0
    return squares + fit.sum(1) + doubt - phi.diagonal(0, -2, -1).sum(-1)
