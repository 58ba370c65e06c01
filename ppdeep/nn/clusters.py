"""The top layer of a small deep density model: from a mixture of Gaussians to independent normals."""

import math

import torch
from torch import Size, Tensor, nn
from torch.special import erfcx, log_ndtr, ndtri

from ppdeep.nn.stacking import stacked

_LOG_ROOT_TAU = math.log(2 * math.pi) / 2
_HALVINGS = 40


class Clusters(nn.Module):
    """z_d = Φ⁻¹(F(x_d | x_1 … x_{d-1})), where F is the mixture's conditional (Rosenblatt 1952).

    It is the identity until `start` fits the mixture. No gradient trains it.
    """

    onto = True
    num_rows: Tensor
    weights: Tensor
    maps: Tensor  # [K, D, D + 1]: each component's lower-triangular whitening, then its offset

    def __init__(self, dim: int, num_components: int) -> None:
        super().__init__()
        self.register_buffer("num_rows", torch.tensor(0))
        self.register_buffer("weights", torch.full((num_components,), 1 / num_components))
        self.register_buffer("maps", torch.eye(dim, dim + 1).repeat(num_components, 1, 1))

    def start(self, x: Tensor, groups: Tensor | None = None) -> None:
        """Fit the mixture. A few rows replace one that was fitted to many only if it does not suit them."""
        weights, maps, score = stacked(x, len(self.weights), groups)
        if 2 * len(x) >= self.num_rows or score > self.log_prob(x).mean():
            self.weights.zero_()[: len(weights)] = weights
            self.maps[: len(maps)] = maps
            self.num_rows.fill_(len(x))

    def _whitened(self, x: Tensor) -> Tensor:
        """[..., K, D]"""
        maps = self.maps.flatten(0, 1)
        return nn.functional.linear(x, maps[:, :-1], maps[:, -1]).unflatten(-1, self.maps.shape[:2])

    def _slopes(self) -> Tensor:
        return self.maps.diagonal(dim1=1, dim2=2)

    def log_prob(self, x: Tensor) -> Tensor:
        heights = self.weights.log() + (self._slopes().log() - _LOG_ROOT_TAU).sum(1)
        joint = heights.add(self._whitened(x).square().sum(-1), alpha=-0.5)
        peak = joint.detach().amax(-1, keepdim=True).nan_to_num()
        # Far components would get subnormal gradients, which slow a CPU's products tenfold.
        return (joint - peak).clamp(min=-40).exp().sum(-1).log() + peak.squeeze(-1)

    def sample(self, shape: Size) -> Tensor:
        bounds = self.weights.cumsum(0)
        chosen = torch.searchsorted(bounds, bounds.new_empty(shape).uniform_() * bounds[-1])
        noise = bounds.new_empty(*shape, self.maps.shape[1]).normal_() - self.maps[chosen, :, -1]
        eye = torch.eye(noise.shape[-1], device=noise.device, dtype=noise.dtype)
        roots = torch.linalg.solve_triangular(self.maps[..., :-1], eye, upper=False)
        return (roots[chosen] * noise[..., None, :]).sum(-1)

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        e = self._whitened(x)
        terms = self._slopes().log() - e.square() / 2
        before = nn.functional.pad(terms[..., :-1], (1, 0)).cumsum(-1)
        z = _normal_score(e, (self.weights.log()[:, None] + before).log_softmax(-2), -2)
        return z, self.log_prob(x) + (z.square() / 2 + _LOG_ROOT_TAU).sum(-1)

    def decode(self, y: Tensor) -> Tensor:
        """A column at a time, by bisection. `sample` needs none of this."""
        x, logits = y[..., :0], self.weights.log()
        for column, (z, slope) in enumerate(zip(y[..., None].unbind(-2), self._slopes().T, strict=True)):
            offset = x @ self.maps[:, column, :column].T + self.maps[:, column, -1]
            shares = logits.log_softmax(-1)
            with torch.no_grad():
                low, high = ((z - offset) / slope).aminmax(dim=-1, keepdim=True)
                for _ in range(_HALVINGS):
                    root = (low + high) / 2
                    is_low = _normal_score(offset + slope * root, shares, -1)[..., None] < z
                    low, high = root.where(is_low, low), high.where(is_low, root)
                log_rise = shares + slope.log() + (z.square() - (offset + slope * root).square()) / 2
            # A Newton step of no length carries the inverse's gradient.
            error = _normal_score(offset + slope * root, shares, -1)[..., None] - z
            root = root - (error - error.detach()) / log_rise.logsumexp(-1, True).clamp(-60, 60).exp()
            x = torch.cat([x, root], -1)
            logits = shares + slope.log() - (offset + slope * root).square() / 2
        return x


def _normal_score(e: Tensor, log_shares: Tensor, dim: int) -> Tensor:
    """Φ⁻¹(Σ share Φ(e)). It works on the logarithm of the lighter tail, which keeps its digits."""
    side = 1 - 2 * ((log_shares.exp() * e.clamp(-1, 1)).sum(dim, keepdim=True) > 0).to(e)
    log_tail = (log_shares + log_ndtr(side * e)).logsumexp(dim)
    with torch.no_grad():
        far = -(-2 * log_tail - (-4 * math.pi * log_tail).log()).sqrt()
        z = ndtri(log_tail.exp()).where(log_tail > -60, far)
    for _ in range(2):  # Newton's method, which also carries the gradient
        z = z.detach()
        z = z - (log_ndtr(z) - log_tail) * erfcx(-z / 2**0.5) * (math.pi / 2) ** 0.5
    return side.squeeze(dim) * z
