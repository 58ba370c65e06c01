"""A mixture of Gaussian mixtures, weighted by cross-validation (Smyth and Wolpert 1999).

On few rows this is far better than the best single mixture, and needs no held-out rows.
"""

import math

import torch
from torch import Tensor

_SIZES = (1, 2, 4, 8, 16, 32)
# In rows: how far a covariance is drawn towards that within all clusters, and towards the identity.
_PULLS = ((0.1, 0.003), (1.0, 0.3), (10.0, 0.03), (10.0, 2.0))
_FOLDS = 3
_ROUNDS = 5
_ROWS_A_COMPONENT = 6
_BROAD = 2.5


def stacked(x: Tensor, most: int, groups: Tensor | None = None) -> tuple[Tensor, Tensor, float]:
    """Fit at most ``most`` components to whitened rows [N, D]. Rows of one group, numbered below N, share a fold.

    Returns:
        Their weights [K]; their maps to N(0, I), as for `Clusters`; and the cross-validated log-density of a row.
    """
    x, rows = x.double(), torch.arange(len(x), device=x.device)
    fold = torch.randperm(len(x), device=x.device)[rows if groups is None else groups] % _FOLDS
    # Each fold is left out once, and the last fit has all rows.
    seen = (fold != torch.arange(_FOLDS + 1, device=x.device)[:, None]).to(x)
    scores: list[Tensor] = []
    fits: list[tuple[Tensor, Tensor]] = []
    for size in _SIZES:
        if size <= min(most - 1, max(1, len(x) // _ROWS_A_COMPONENT)):
            log_probs, weights, maps = _mixtures(x, seen, size)
            scores += log_probs[:, fold, rows]
            fits += zip(weights[:, -1], maps[:, -1], strict=True)
    held_out = torch.stack(scores)
    shares = _shares(held_out, x.new_tensor([len(weights) for weights, _ in fits]), most - 1)
    chosen = [
        (share * weights, maps) for share, (weights, maps) in zip(shares, fits, strict=True) if share > 0
    ]
    # No fold can show how odd the next row may be, so a broad component gets half of a row's weight.
    broad = torch.eye(*fits[0][1].shape[1:], dtype=x.dtype, device=x.device) / _BROAD
    chosen.append((x.new_tensor([0.5 / len(x)]), broad[None]))
    weights, maps = map(torch.cat, zip(*chosen, strict=True))
    return weights / weights.sum(), maps, (held_out + shares.log()[:, None]).logsumexp(0).mean().item()


def _shares(scores: Tensor, sizes: Tensor, most: int) -> Tensor:
    """The best weights for mixtures with these log-densities [M, N], less those that give least for their size."""
    likelihoods, shares = scores.softmax(0) + 1e-200, torch.ones_like(sizes)
    for _ in sizes:
        for _ in range(20):
            shares = shares * (likelihoods @ (1 / (shares @ likelihoods))) / scores.shape[1]
        shares = shares * (shares > 0.005)
        if sizes @ shares.sign() <= most:
            break
        shares[(shares / sizes).where(shares > 0, math.inf).argmin()] = 0
    return shares / shares.sum()


def _mixtures(x: Tensor, seen: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """EM for each pull and each set of ``seen`` rows at once: all rows' log-densities, the weights, the maps."""
    dim, eye = x.shape[1], torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    # With the products of each row's cells at hand, either step is one matrix product.
    i, j = torch.tril_indices(dim + 1, dim + 1, device=x.device)
    padded = torch.nn.functional.pad(x, (0, 1), value=1.0)
    products = padded[:, i] * padded[:, j]
    within, ridge = x.new_tensor(_PULLS).T[..., None, None, None, None]
    members = _k_means(x.float(), seen.float().expand(len(_PULLS), -1, -1), size).to(x)
    for _ in range(_ROUNDS if size > 1 else 1):
        sums = x.new_empty(*members.shape[:-1], dim + 1, dim + 1)
        sums[..., i, j] = sums[..., j, i] = members @ products
        counts = sums[..., -1:, -1:] + 1e-6
        means, total = sums[..., :-1, -1:] / counts, counts.sum(2, keepdim=True)
        scatter = sums[..., :-1, :-1] - counts * means * means.mT
        covariance = (scatter + within * scatter.sum(2, keepdim=True) / total + ridge * eye) / (
            counts + within
        )
        # New rows lie further out than those that a component was fitted to.
        root = torch.linalg.cholesky(covariance * (1 + (dim + 2) / (counts + within + dim)))
        maps = torch.linalg.solve_triangular(root, torch.cat([eye.expand_as(root), -means], -1), upper=False)
        weights = ((counts + 0.5) / (total + size / 2))[..., 0, 0]
        heights = weights.log() + (maps.diagonal(dim1=-2, dim2=-1).log() - math.log(2 * math.pi) / 2).sum(-1)
        factors = (maps.mT @ maps)[..., i, j] * ((i == j) / 2 - 1)
        factors[..., -1] += heights
        joint = torch.matmul(factors, products.T, out=members)
        peak = joint.amax(-2, keepdim=True)
        members = joint.sub_(peak).clamp_(min=-100).exp_()  # subnormal numbers would slow the next product
        mass = members.sum(-2, keepdim=True)
        members *= seen[:, None] / mass
    return (peak + mass.log()).squeeze(-2), weights, maps


def _k_means(x: Tensor, seen: Tensor, size: int) -> Tensor:
    """Which cluster each seen row is in, [..., size, N], after a few rounds from random rows."""
    centers = x[(torch.rand_like(seen) + seen).topk(size).indices]
    members = x.new_empty(*centers.shape[:-1], len(x))
    for _ in range(4):
        torch.matmul(centers, x.T, out=members).sub_(centers.square().sum(-1, keepdim=True) / 2)
        members.eq_(members.amax(-2, keepdim=True)).mul_(seen[..., None, :])
        centers = members @ x / members.sum(-1, keepdim=True).clamp(min=1)
    return members
