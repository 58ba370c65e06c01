"""The tail of importance weights (Vehtari et al. 2024, with the estimator of Zhang and Stephens 2009)."""

import math

import torch
from torch import Tensor


def pareto_khat(log_weights: Tensor) -> Tensor:
    """The shape of a generalised Pareto fit to the largest weights along the first axis, for each of the others.

    Above 0.7, averages of the weights converge too slowly to be of use. Weights whose largest values are tied
    have no tail, and give 0.
    """
    size = math.ceil(min(len(log_weights) / 5, 3 * len(log_weights) ** 0.5))
    if size < 5:
        raise ValueError(f"k-hat needs at least 25 weights, not {len(log_weights)}.")
    top = log_weights.double().topk(size + 1, dim=0).values.flip(0).movedim(0, -1)
    tail = (top[..., 1:] - top[..., -1:]).exp() - (top[..., :1] - top[..., -1:]).exp()
    count = 30 + int(size**0.5)
    grid = 1 - (count / (torch.arange(count, dtype=tail.dtype, device=tail.device) + 0.5)).sqrt()
    slopes = 1 / tail[..., -1:] + grid / (3 * tail[..., int(size / 4 + 0.5) - 1, None])
    shapes = (-slopes[..., None] * tail[..., None, :]).log1p().mean(-1)
    shares = (size * ((-slopes / shapes).log() - shapes - 1)).softmax(-1)
    shape = (-(shares * slopes).sum(-1, keepdim=True) * tail).log1p().mean(-1)
    khat = (size * shape + 5) / (size + 10)  # shrunk towards 0.5, as by ten more weights
    # The fit also fails if the largest weight is so far above the rest that they underflow.
    return khat.where(khat.isfinite(), torch.where(top[..., -1] - top[..., 0] < 50, 0.0, math.inf))


def effective_share(log_weights: Tensor) -> Tensor:
    """The effective number of draws along the first axis, as a share of all."""
    return 1 / (len(log_weights) * log_weights.double().softmax(0).square().sum(0))
