"""Losses for programs with discrete latents, whose draws have no pathwise gradient.

All weigh row by row, in the plate ``rows``. Each one's value is minus the importance-weighted bound with its
number of particles. Global sites must be reparameterised, and their KL stays outside the logarithm.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn

from ppdeep.infer.losses import global_terms, with_gradient_of
from ppdeep.infer.particles import Particles, Site, draw, log_prob_of, row_dim, varies_by_particle
from ppdeep.parts import sizes
from ppdeep.runtime import declare


@dataclass
class _Terms:
    """The log-densities [K, N] of the local sites, by name."""

    particles: Particles
    model: dict[str, Tensor]
    guide: dict[str, Tensor]  # in the order of drawing; a site left to its prior has the model's own term

    @classmethod
    def of(cls, model: Callable, guide: Callable, args: tuple, kwargs: dict, count: int) -> "_Terms":
        particles = draw(model, guide, args, kwargs, count, purpose="weighted")
        scale = particles.row_scale()

        def term(site: Site) -> Tensor:
            log_prob = torch.atleast_2d(log_prob_of(site))
            return log_prob if site["scale"] is scale else log_prob * (site["scale"] / scale)

        for name, site in (particles.model | particles.guide).items():
            if row_dim(site) is None and not (site["is_observed"] or site["fn"].has_rsample):
                raise ValueError(
                    f"Site '{name}' is discrete and outside the plate 'rows', so no row can weigh it."
                )
        own = {name: term(site) for name, site in particles.model.items() if row_dim(site) is not None}
        guided = {q["name"]: term(q) for _, q in particles.latent() if row_dim(q) is not None}
        left = [name for name in own if varies_by_particle(particles.model[name]) and name not in guided]
        return cls(particles, own, guided | {name: own[name] for name in left})

    def site(self, name: str) -> Site:
        return self.particles.guide.get(name) or self.particles.model[name]

    def scored(self) -> dict[str, Tensor]:
        """The guide's terms at the sites that need a score-function gradient."""
        return {name: term for name, term in self.guide.items() if not self.site(name)["fn"].has_rsample}

    def log_weight(self) -> Tensor:
        return _total(self.model) - _total(self.guide)

    def loss(self, surrogate: Tensor) -> Tensor:
        """Minus the bound, with minus the gradient of a surrogate [..., N]."""
        log_weight, scale = self.log_weight().detach(), self.particles.row_scale()
        bound = log_weight.logsumexp(0) - math.log(len(log_weight))
        return global_terms(self.particles) - with_gradient_of(
            (scale * surrogate).sum(), (scale * bound).sum()
        )


def _total(terms: dict[str, Tensor]) -> Any:
    return sum(terms.values())


def _shares(log_weight: Tensor) -> Tensor:
    shares = log_weight.detach().softmax(0)
    return shares.where(shares > 1e-8, 0.0)  # a negligible share would fill the backward pass with subnormals


class _Detach(Messenger):
    def _pyro_post_sample(self, msg: Site) -> None:
        if isinstance(msg["value"], Tensor) and varies_by_particle(msg) and msg["value"].requires_grad:
            msg["value"] = msg["value"].detach()


class ReweightedWakeSleep(nn.Module):
    """Reweighted wake-sleep (Bornschein and Bengio 2015). Model and guide both fit the weighted particles.

    Args:
        num_particles: draws for each row.
        sleep: the share of the guide's gradient that comes from the model's dreams instead. Dreams need each
            observed site's value to be an argument of the program, as it was passed.
    """

    def __init__(self, num_particles: int = 5, *, sleep: float = 0.0) -> None:
        super().__init__()
        (self.num_particles,), self.sleep = sizes(num_particles, "num_particles"), sleep
        if not 0 <= sleep <= 1 or (num_particles == 1 and not sleep):
            raise ValueError(
                "sleep must lie between 0 and 1, and with one particle only dreams train the guide."
            )

    def forward(self, model: Callable, guide: Callable, /, *args: Any, **kwargs: Any) -> Tensor:
        with _Detach():
            terms = _Terms.of(model, guide, args, kwargs, self.num_particles)
        fitted = _total(terms.model)
        if self.sleep < 1:
            guided = {name: term for name, term in terms.guide.items() if term is not terms.model.get(name)}
            fitted = fitted + (1 - self.sleep) * _total(guided)
        surrogate = (_shares(terms.log_weight()) * fitted).sum(0)
        if self.sleep and torch.is_grad_enabled():
            surrogate = surrogate + self.sleep * _dream(model, guide, args, kwargs, terms.particles)
        return terms.loss(surrogate)


def _dream(model: Callable, guide: Callable, args: tuple, kwargs: dict, wake: Particles) -> Any:
    """log q(z | x) for rows (x, z) that the model draws, with the holes that the real rows have."""
    shared = {name: s["value"].detach() for name, s in wake.guide.items() if row_dim(s) is None}
    with torch.no_grad(), poutine.trace() as dreamt, poutine.condition(data=shared), poutine.uncondition():
        model(*args, **kwargs)
    dreams = {}
    for site in (site for site in wake.observed() if row_dim(site) is not None):
        if not site["infer"].get("guide_reads", True):
            continue
        real, dream = site["value"], dreamt.trace.nodes[site["name"]]["value"]
        if not any(real is given for given in (*args, *kwargs.values())):
            raise ValueError(
                f"The sleep phase gives the guide dreams of site '{site['name']}', so its obs= must be one of "
                "the program's arguments, unchanged. Otherwise use ReweightedWakeSleep(sleep=0)."
            )
        dreams[id(real)] = (
            real.where(real.isnan(), dream.to(real)) if real.is_floating_point() else dream.to(real)
        )
    drawn = {name: dreamt.trace.nodes[name]["value"] for name in wake.guide if name in dreamt.trace}
    with poutine.trace() as scored, poutine.condition(data=drawn):
        guide(*(dreams.get(id(a), a) for a in args), **{k: dreams.get(id(v), v) for k, v in kwargs.items()})
    return sum(log_prob_of(scored.trace.nodes[name]) for name in drawn if name not in shared)


class WakeSleep(ReweightedWakeSleep):
    """Wake-sleep (Hinton et al. 1995): the model fits the guide's draws, and the guide the model's dreams."""

    def __init__(self) -> None:
        super().__init__(1, sleep=1.0)


class VIMCO(nn.Module):
    """An unbiased gradient of the importance-weighted bound (Mnih and Rezende 2016).

    Each particle's baseline is the bound with that particle's weight replaced by the others' geometric mean.
    """

    def __init__(self, num_particles: int = 5) -> None:
        super().__init__()
        if sizes(num_particles, "num_particles")[0] < 2:
            raise ValueError("VIMCO needs at least two particles; NVIL takes one.")
        self.num_particles = num_particles

    def forward(self, model: Callable, guide: Callable, /, *args: Any, **kwargs: Any) -> Tensor:
        count = self.num_particles
        terms = _Terms.of(model, guide, args, kwargs, count)
        log_weight = terms.log_weight().expand(count, -1)
        fixed = log_weight.detach() - log_weight.detach().amax(0)
        others = (fixed.sum(0) - fixed) / (count - 1)
        own = torch.eye(count, dtype=torch.bool, device=fixed.device)[..., None]
        signal = fixed.logsumexp(0) - others.where(own, fixed[:, None]).logsumexp(0)
        signal = signal.where(signal.abs() > 1e-8, 0.0)
        return terms.loss(_shares(log_weight) * log_weight + signal * _total(terms.scored()))


class NVIL(nn.Module):
    """An unbiased gradient of the one-particle bound (Mnih and Gregor 2014), with learned baselines.

    Each discrete site's signal leaves out the guide's earlier terms, and any model site whose
    ``infer={"parents": (...)}`` shows it to be upstream. Its baseline is a small network of the data and the
    site drawn before it, in units of the signal's running spread. The loss object holds those networks.
    """

    def __init__(self, hidden_dim: int = 100) -> None:
        super().__init__()
        (self.hidden_dim,) = sizes(hidden_dim, "hidden_dim")
        self.baselines = nn.ModuleDict()

    def forward(self, model: Callable, guide: Callable, /, *args: Any, **kwargs: Any) -> Tensor:
        terms = _Terms.of(model, guide, args, kwargs, 1)
        surrogate, order = terms.log_weight(), list(terms.guide)
        seen = [site for site in terms.particles.observed() if row_dim(site) is not None]
        for name, log_q in terms.scored().items():
            position = order.index(name)
            later = set(order[position:])
            signal: Any = -sum(terms.guide[other] for other in order[position:])
            for other, term in terms.model.items():
                if later & {other, *terms.particles.model[other]["infer"].get("parents", later)}:
                    signal = signal + term
            known = [*seen, *(terms.site(other) for other in order[:position][-1:])]
            features = torch.cat([_by_row(site).to(log_q) for site in known], -1).nan_to_num()
            advantage, misfit = self._baseline(name, features)(features, signal.detach().reshape(-1))
            surrogate = surrogate + advantage * log_q - misfit
        return terms.loss(surrogate)

    def _baseline(self, name: str, features: Tensor) -> nn.Module:
        key = name.replace(".", "/")
        if key not in self.baselines:
            self.baselines[key] = _Baseline(features, self.hidden_dim)
        declare("", dict(self.baselines[key].named_parameters(f"nvil.{key}")))
        return self.baselines[key]


def _by_row(site: Site) -> Tensor:
    """A site's values for one particle, [N, F]."""
    value, dim = site["value"].detach(), row_dim(site) - site["fn"].event_dim  # type: ignore[operator]
    return value.movedim(dim, 0).reshape(value.shape[dim], -1)


class _Baseline(nn.Module):
    moments: Tensor

    def __init__(self, features: Tensor, hidden_dim: int) -> None:
        super().__init__()
        like: dict[str, Any] = {"device": features.device, "dtype": features.dtype}
        self.network = nn.Sequential(
            nn.Linear(features.shape[1], hidden_dim, **like), nn.Tanh(), nn.Linear(hidden_dim, 1, **like)
        )
        self.register_buffer("moments", features.new_tensor([0.0, 1.0]))

    def forward(self, features: Tensor, signal: Tensor) -> tuple[Tensor, Tensor]:
        """The signal less its baseline, and the baseline's own loss."""
        # The moments are those of earlier steps: a baseline must not depend on the draw that it serves.
        mean, spread = self.moments.clone()
        residual = (signal - mean) / spread - self.network(features)[:, 0]
        if torch.is_grad_enabled():
            self.moments.lerp_(torch.stack([signal.mean(), (signal - mean).abs().mean() + 0.1]), 0.1)
        return residual.detach() * spread, (1 + residual.square()).sqrt()
