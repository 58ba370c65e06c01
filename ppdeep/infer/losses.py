"""Variational bounds for programs with reparameterised guides.

A loss is a callable ``loss(model, guide, *args, **kwargs)`` whose value is the negated bound and whose
gradient is its estimator's. Both ``pyro.infer.SVI`` and ``ppdeep.SVI`` accept one.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from pyro.distributions.util import detach
from torch import Tensor, nn
from torch.distributions import kl_divergence

from ppdeep.distributions.integrated import Purpose
from ppdeep.infer.particles import Particles, Site, by_row, draw, is_point, is_root, log_prob_of, row_dim


def with_gradient_of(surrogate: Tensor, value: Tensor) -> Tensor:
    return value.detach() + (surrogate - surrogate.detach())


class _Bound(nn.Module):
    purpose: Purpose
    steps: Tensor

    def __init__(self, num_particles: int, warmup: int) -> None:
        super().__init__()
        if num_particles < 1 or warmup < 0:
            raise ValueError("num_particles must be at least 1, and warmup at least 0.")
        self.num_particles, self.warmup = num_particles, warmup
        self.register_buffer("steps", torch.zeros((), device="cpu"))

    def _kl_weight(self) -> Tensor | None:
        """Rises from 0 to 1 over the first training steps; a tensor, so that a recording follows it."""
        if not self.warmup or not torch.is_grad_enabled():
            return None
        return (self.steps.add_(1) / self.warmup).clamp(max=1)

    def _draw(
        self, model: Callable, guide: Callable, args: tuple, kwargs: dict, count: int | None
    ) -> Particles:
        particles = draw(model, guide, args, kwargs, count, purpose=self.purpose)
        for name, site in particles.guide.items():
            if not (site["fn"].has_rsample or site["is_observed"]):
                raise ValueError(
                    f"{type(self).__name__} needs reparameterised draws, and site '{name}' has none. "
                    "Use ReweightedWakeSleep, VIMCO or pyro.infer.TraceEnum_ELBO."
                )
        return particles


def _weighed_alike(prior: Site, posterior: Site) -> bool:
    pairs = [(prior[key], posterior[key]) for key in ("scale", "mask")]
    return all(a is b or not (isinstance(a, Tensor) or isinstance(b, Tensor) or a != b) for a, b in pairs)


def divergence(particles: Particles, prior: Site | None, posterior: Site) -> Tensor:
    """KL(q ‖ p) at one site, scaled: in closed form where there is one, else from the draw."""
    if prior is None:
        return log_prob_of(posterior, scaled=True)
    name, drawn = posterior["name"], list(particles.guide)
    parents = list(particles.model)[: list(particles.model).index(name)]
    # The closed form holds the prior's parents fixed, so the guide must not draw them from this site.
    ordered = not set(parents) & set(drawn[drawn.index(name) :])
    # Pyro's KL for a point mass drops its log_density, which carries an autoguide's Jacobian.
    if ordered and not is_point(posterior["fn"]) and _weighed_alike(prior, posterior):
        with suppress(NotImplementedError):
            return by_row(posterior, kl_divergence(posterior["fn"], prior["fn"]), scaled=True)
    return log_prob_of(posterior, scaled=True) - log_prob_of(prior, scaled=True)


def _total(term: Tensor) -> Tensor:
    """Sum over rows, and average over particles."""
    return term.sum() if term.dim() < 2 else term.sum() / len(term)


def global_terms(particles: Particles) -> Any:
    """The part of a negated bound that belongs to no row."""
    observed = [site for site in particles.observed() if row_dim(site) is None]
    latent = [pair for pair in particles.latent() if row_dim(pair[1]) is None]
    kl = sum(_total(divergence(particles, *pair)) for pair in latent)
    return kl - sum(_total(log_prob_of(site, scaled=True)) for site in observed)


class ELBO(_Bound):
    """The evidence lower bound, E_q log p(x | z) - KL(q ‖ p), with each KL in closed form where there is one.

    Args:
        num_particles: draws of the local latents for each row.
        warmup: training steps over which the local KL's weight rises to 1. It shapes the gradient only;
            the value is always the bound itself.
    """

    purpose = "elbo"

    def __init__(self, num_particles: int = 1, *, warmup: int = 0) -> None:
        super().__init__(num_particles, warmup)

    def forward(self, model: Callable, guide: Callable, /, *args: Any, **kwargs: Any) -> Tensor:
        particles = self._draw(
            model, guide, args, kwargs, self.num_particles if self.num_particles > 1 else None
        )
        loss: Any = -sum(_total(log_prob_of(site, scaled=True)) for site in particles.observed())
        local: Any = 0.0
        for prior, posterior in particles.latent():
            kl = _total(divergence(particles, prior, posterior))
            if row_dim(posterior) is None:
                loss = loss + kl
            else:
                local = local + kl
        weight = self._kl_weight()
        return loss + local if weight is None else with_gradient_of(loss + weight * local, loss + local)


class ImportanceWeighted(_Bound):
    """The importance-weighted bound (Burda et al. 2016), log mean_k p(x, z_k) / q(z_k | x), row by row.

    Minibatch scaling and the KL of global sites stay outside the logarithm, so it is a bound at any batch
    size. The guide gets doubly reparameterised gradients (Tucker et al. 2019) at each site that depends on no
    other local draw, and ordinary pathwise gradients at the rest; both are unbiased.

    Args:
        num_particles: draws for each row.
        warmup: as for `ELBO`.
    """

    purpose = "weighted"

    def __init__(self, num_particles: int = 8, *, warmup: int = 0) -> None:
        super().__init__(num_particles, warmup)

    def forward(self, model: Callable, guide: Callable, /, *args: Any, **kwargs: Any) -> Tensor:
        particles = self._draw(model, guide, args, kwargs, self.num_particles)
        scale = particles.row_scale()
        fit: Any = 0.0
        kl: Any = 0.0
        for site in particles.observed():
            if row_dim(site) is not None:
                fit = fit + log_prob_of(site) * (site["scale"] / scale)
        pathwise = []
        for prior, posterior in particles.latent():
            if row_dim(posterior) is None:
                continue
            share = posterior["scale"] / scale
            # A transform's cache would survive detaching, and cut the path through the draw.
            law = getattr(posterior["fn"], "base_dist", None), posterior["fn"]
            cached = any(isinstance(fn, torch.distributions.TransformedDistribution) for fn in law)
            if is_root(posterior) and posterior["value"].requires_grad and not (cached or is_point(law[1])):
                posterior = {**posterior, "fn": detach(posterior["fn"])}
                pathwise.append((posterior["value"], share))
            kl = kl + log_prob_of(posterior) * share
            if prior:
                kl = kl - log_prob_of(prior) * (prior["scale"] / scale)

        weight = self._kl_weight()
        log_weight = torch.atleast_2d(fit - kl)
        tempered = log_weight if weight is None else torch.atleast_2d(fit - weight * kl)
        shares = tempered.detach().softmax(0)
        # A negligible share would fill the backward pass with subnormal floats.
        shares = torch.where(shares > 1e-8, shares, 0.0)
        for value, share in pathwise:
            strength = share if weight is None else share * weight
            factor = (1 - strength + strength * shares).reshape(shares.shape + (1,) * (value.dim() - 2))
            value.register_hook(factor.mul)
        bound = log_weight.logsumexp(0) - math.log(len(log_weight))
        local = with_gradient_of((scale * shares * tempered).sum(), (scale * bound).sum())
        return global_terms(particles) - local
