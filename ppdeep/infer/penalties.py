"""The three penalties of a deep density model (Rippel and Adams 2013), as one loss."""

import math
from collections.abc import Callable
from typing import Any

import torch
from pyro.distributions import TorchDistribution
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from torch.nn.functional import softplus

from ppdeep.distributions.deep_density import DeepDensity, LogitBeta, decode, encode
from ppdeep.infer.losses import ELBO
from ppdeep.infer.particles import Site

TERMS = ("divergence", "invertibility", "reconstruction", "likelihood")
_LARGEST_SVD = 128
_POWER_STEPS = 8


def beta_divergence(logits: Tensor, a: Tensor, b: Tensor, dim: int) -> Tensor:
    """The symmetrised KL between Beta(a, b) and the Beta with the codes' moments along ``dim``, averaged."""
    z, rest = logits.double().sigmoid(), (-logits).double().sigmoid()
    mean, other = z.mean(dim).clamp(min=1e-12), rest.mean(dim).clamp(min=1e-12)
    # m (1 - m) - v is the mean of z (1 - z), which has no cancellation.
    total = ((z * rest).mean(dim) + 1e-30) / (z.var(dim, correction=0) + 1e-30)
    ours = (mean * total).clamp(1e-6, 1e6), (other * total).clamp(1e-6, 1e6)
    pairs = (ours[0], a), (ours[1], b), (ours[0] + ours[1], a + b)
    first, second, both = ((p - q) * (p.digamma() - q.digamma()) for p, q in pairs)
    return (first + second - both).mean().to(logits)


def normal_divergence(codes: Tensor, dim: int) -> Tensor:
    """The same, between N(0, 1) and the normal with the codes' moments."""
    mean, variance = codes.mean(dim), codes.var(dim, correction=0) + 1e-6
    return (0.5 * (variance + 1 / variance + mean.square() * (1 + 1 / variance)) - 1).mean()


def log_condition(matrix: Tensor) -> Tensor:
    """log(largest / smallest singular value). For a large matrix, power iteration gives a little less."""
    if len(matrix) <= _LARGEST_SVD:
        values = torch.linalg.svdvals(matrix.nan_to_num())
        return values[0].log() - values[-1].log()
    with torch.no_grad():
        lu, pivots, _ = torch.linalg.lu_factor_ex(matrix)
        most, least = torch.randn_like(matrix[:, :2]).split(1, 1)
        for _ in range(_POWER_STEPS):
            most = matrix.T @ (matrix @ most)
            least = torch.linalg.lu_solve(lu, pivots, torch.linalg.lu_solve(lu, pivots, least, adjoint=True))
            most, least = most / most.norm(), least / least.norm()
    stretched = (matrix @ torch.cat([most, least], 1)).norm(dim=0).log()
    return stretched[0] - stretched[1]


class _Penalised(TorchDistribution):
    arg_constraints: dict[str, Any] = {}

    def __init__(self, fn: DeepDensity, loss: "DensityPenalties") -> None:
        self.fn, self.loss = fn, loss
        super().__init__(fn.batch_shape, fn.event_shape, validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "_Penalised":
        return _Penalised(self.fn.expand(batch_shape), self.loss)

    def log_prob(self, value: Tensor) -> Tensor:
        return -self.loss.penalty(self.fn, value.reshape(-1, value.shape[-1])).reshape(value.shape[:-1])


class _Swap(Messenger):
    def __init__(self, loss: "DensityPenalties") -> None:
        self.loss, self.has_swapped = loss, False

    def _pyro_sample(self, msg: Site) -> None:
        if isinstance(msg["fn"], DeepDensity) and msg["is_observed"]:
            msg["fn"], self.has_swapped = _Penalised(msg["fn"], self.loss), True


class DensityPenalties(nn.Module):
    """For each row at an observed `DeepDensity` site, a weighted sum of four terms, each in `fit`'s history.

    Args:
        divergence: how far the codes are from the marginal, for each unit across the batch and for each row
            across its units. Each set gets the Beta with its moments, or if the marginal is no Beta, the normal.
        invertibility: the mean over matrices of log(largest / smallest singular value).
        reconstruction: the KL from a row, as probabilities, to its decoded code. It is 0 for exact inverses.
        likelihood: minus the log-density, or its bound.
        anneal_from, anneal_steps: the concentrations of a Beta from which the target moves to the marginal,
            evenly in their logarithms, over that many training steps.
    """

    steps: Tensor
    sums: Tensor

    def __init__(
        self,
        divergence: float = 10.0,
        invertibility: float = 1.0,
        reconstruction: float = 1.0,
        likelihood: float = 0.0,
        *,
        anneal_from: tuple[float, float] | None = None,
        anneal_steps: int = 1000,
    ) -> None:
        super().__init__()
        self.weights = dict(zip(TERMS, (divergence, invertibility, reconstruction, likelihood), strict=True))
        if min(self.weights.values()) < 0 or not any(self.weights.values()):
            raise ValueError("No weight may be negative, and one must be positive.")
        if anneal_from is not None and not min(*anneal_from, anneal_steps) > 0:
            raise ValueError("anneal_from and anneal_steps must be positive.")
        self.anneal_from, self.anneal_steps, self.bound = anneal_from, anneal_steps, ELBO()
        self.register_buffer("steps", torch.zeros((), device="cpu"))
        self.register_buffer("sums", torch.zeros(1 + len(TERMS), dtype=torch.float64, device="cpu"))

    def forward(self, model: Callable, guide: Callable, /, *args: Any, **kwargs: Any) -> Tensor:
        loss = self.bound((swap := _Swap(self))(model), guide, *args, **kwargs)
        if not swap.has_swapped:
            raise ValueError("DensityPenalties found no observed DeepDensity site in this program. Use ELBO.")
        if torch.is_grad_enabled():
            self.steps.add_(1)
        return loss

    def penalty(self, fn: DeepDensity, x: Tensor) -> Tensor:
        """The weighted sum for each of the rows [N, D]."""
        terms = self.terms(fn, x)
        if torch.is_grad_enabled():
            means = [terms[name].detach().mean() for name in TERMS]
            self.sums += len(x) * torch.stack([torch.ones_like(means[0]), *means]).to(self.sums)
        return sum(weight * terms[name] for name, weight in self.weights.items() if weight).expand(len(x))  # type: ignore[union-attr]

    def terms(self, fn: DeepDensity, x: Tensor) -> dict[str, Tensor]:
        # The layers below the first that is not onto only put the data in logits.
        start = next((i for i, layer in enumerate(fn.layers) if not layer.onto), len(fn.layers))
        inputs, lower = encode(fn.layers[:start], x)
        codes, upper = encode(fn.layers[start:], inputs)
        misfit = codes.new_zeros(())
        if not fn.is_exact:
            target, found = inputs.detach(), decode(fn.layers[start:], codes)
            misfit = (softplus(found) - softplus(target) + target.sigmoid() * (target - found)).sum(-1)
        matrices = [matrix for layer in fn.layers for matrix in getattr(layer, "matrices", list)()]
        return {
            "divergence": self._divergence(fn, codes),
            "invertibility": sum(map(log_condition, matrices), codes.new_zeros(())) / max(1, len(matrices)),
            "reconstruction": misfit,
            "likelihood": -fn.free.log_prob(codes).sum(-1) - lower - upper,
        }

    def _divergence(self, fn: DeepDensity, codes: Tensor) -> Tensor:
        # Two values fix a Beta too wildly to learn from.
        dims, free = [dim for dim in (0, 1) if codes.shape[dim] > 3], fn.free
        if isinstance(free, LogitBeta):
            a, b = free.a.double(), free.b.double()
            if self.anneal_from is not None:
                left = (1 - self.steps / self.anneal_steps).clamp(min=0)
                a, b = (
                    c * (left * (math.log(first) - c.log())).exp()
                    for c, first in zip((a, b), self.anneal_from, strict=True)
                )
            parts = [beta_divergence(codes, *((a.mean(), b.mean()) if dim else (a, b)), dim) for dim in dims]
        elif self.anneal_from is not None:
            raise ValueError("Only a Beta marginal can be annealed.")
        else:
            parts = [normal_divergence((codes - fn.bulk[0]) / fn.bulk[1], dim) for dim in dims]
        return sum(parts, codes.new_zeros(())) / max(1, len(parts))

    def report(self) -> dict[str, float]:
        """Each term's mean since the last report."""
        count, *sums = self.sums.tolist()
        self.sums.zero_()
        return {name: total / count for name, total in zip(TERMS, sums, strict=True)} if count else {}
