"""Proposals for importance sampling: the guide with some draws from the prior, or one fitted to each row."""

import math
from collections.abc import Callable
from functools import partial

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import MultivariateNormal

from ppdeep import cuda
from ppdeep.distributions import supports
from ppdeep.infer.batches import is_blank
from ppdeep.infer.particles import (
    Particles,
    Site,
    draw,
    log_prob_of,
    row_dim,
    sample_sites,
    varies_by_particle,
)

# The starting Gaussians' widths, as shares of the guide's spread; the last two start at the prior's draws.
_WIDTHS = (0.02, 0.1, 0.3, 1.0, 0.1, 0.5)
# Factors on their steps. Bold ones get far along a thin posterior; careful ones suit a rough one.
_BOLDNESS = (100.0, 1.0, 100.0, 30.0, 1.0, 30.0)
COMPONENTS = len(_WIDTHS)
_SLACK = 2.0  # in nats: the noise in a component's bound
_DRAWS = 16  # for each component, in each round
_ROUNDS = 20
_SCOUTS = 128  # draws from the guide, and from the prior, among which the Gaussians start
_PRIOR_SHARE = 0.1  # drawing some particles from the prior bounds every weight by the likelihood

_draw = partial(draw, purpose="density")


class _Steer(Messenger):
    """Give local sites these values, except at the particles that are to come from the prior."""

    def __init__(self, values: dict[str, Tensor], from_prior: Tensor | None = None) -> None:
        self.values, self.from_prior = values, from_prior

    def _pyro_sample(self, msg: Site) -> None:
        if (value := self.values.get(msg["name"])) is not None:
            if self.from_prior is not None:
                fresh = msg["fn"].expand(value.shape[: value.dim() - msg["fn"].event_dim]).sample()
                value = torch.where(_pad(self.from_prior, value), fresh, value)
            msg["value"] = value


def _pad(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor.reshape(tensor.shape + (1,) * (like.dim() - tensor.dim()))


def _pick(first: Tensor, one: tuple[Tensor, Tensor], other: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    return one[0].where(_pad(first, one[0]), other[0]), one[1].where(_pad(first, one[1]), other[1])


def rerun(model: Callable, particles: Particles, batch: tuple, values: dict[str, Tensor]) -> Particles:
    """The same run of the model, globals included, with other values at these local sites."""
    held = {
        name: site["value"]
        for name, site in particles.model.items()
        if not (varies_by_particle(site) or site["is_observed"])
    }
    count = len(next(iter(values.values()))) if values else None
    return _draw(model, lambda *_: None, batch, {}, count, _Steer(held | values))


def defended(
    model: Callable, guide: Callable, batch: tuple, prior_share: float, from_prior: bool, count: int
) -> tuple[Particles, Tensor]:
    """Particles from the guide or from the prior, weighed as draws from a mixture of the two."""
    particles = _draw(model, guide, batch, {}, count, _Steer({}) if from_prior else None)
    if from_prior:
        with poutine.trace() as scored, poutine.replay(trace=particles.trace):
            guide(*batch)
        particles.guide = sample_sites(scored.trace)
    log_ratio = particles.log_ratio()
    if prior_share:
        log_ratio = log_ratio.nan_to_num(-math.inf) + math.log1p(-prior_share)
        log_ratio = log_ratio.logaddexp(log_ratio.new_full((), math.log(prior_share)))
    return particles, (particles.log_likelihood() - log_ratio).expand(count, -1)


class RowProposal:
    """For each row, a mixture of the prior and a few full-covariance Gaussians over its continuous latents.

    The Gaussians start at the best draws of the guide and of the prior, and follow the batch-and-match
    update (Cai et al. 2024), which has no learning rate and is exact for a Gaussian posterior.
    """

    def __init__(self, model: Callable, guide: Callable, batch: tuple, empty: Tensor) -> None:
        self.model, self.guide, self.batch = model, guide, batch
        guided = _draw(model, guide, batch, {}, _SCOUTS)
        sites = [p for p, _ in guided.latent() if p is not None and row_dim(p) is not None]
        for site in (site for site in sites if site["fn"].support.is_discrete):
            raise ValueError(
                f"Site '{site['name']}' is discrete, so no Gaussian proposal can be fitted to a row with missing "
                "cells. A family with such latents needs an _estimate of its own, as the belief nets have."
            )
        self.maps = {site["name"]: supports.onto(site["fn"].support) for site in sites}
        self.shapes = {s["name"]: self.maps[s["name"]].inverse_shape(s["value"].shape)[2:] for s in sites}
        self.dtype = sites[0]["value"].dtype
        self.prior_share = torch.where(empty, 1.0, _PRIOR_SHARE)

        starts, variances = [], []
        for particles, wanted in (
            (guided, COMPONENTS - 2),
            (_draw(model, guide, batch, {}, _SCOUTS, _Steer({})), 2),
        ):
            points = self._flatten(particles)
            best = self._log_joint(points).nan_to_num(-math.inf).topk(wanted, dim=0).indices
            starts.append(points.take_along_dim(best[..., None], 0))
            variances.append(points.var(0) + 1e-8)
        self.loc = torch.cat(starts)  # [C, N, d]
        # Several widths, as a peak can be far narrower than the guide that found it.
        self.root = (
            self.loc.new_tensor(_WIDTHS)[:, None, None, None] * torch.minimum(*variances).sqrt().diag_embed()
        )
        # A component stuck far from the mass gets few draws; those near it share the rest evenly.
        self.bounds = self._fit()
        self.log_shares = (self.bounds / 4).log_softmax(0)  # [C, N]

    def _fit(self) -> Tensor:
        """Match, and take back each step that lowered a component's bound. Returns the bounds [C, N]."""
        kept, bound = (self.loc, self.root), self.loc.new_full(self.loc.shape[:2], -math.inf)
        caution, undone = torch.ones_like(bound), torch.zeros_like(bound, dtype=torch.bool)
        pull = _DRAWS * bound.new_tensor(_BOLDNESS)[:, None]
        for done in range(_ROUNDS + 1):
            points = self._draw_components(_DRAWS).requires_grad_()
            with torch.enable_grad():
                log_joint = self._log_joint(points)
                (scores,) = torch.autograd.grad(log_joint.sum(), points)
            found = (log_joint - self._components().log_prob(points)).mean(0).nan_to_num(-1e30, -1e30, -1e30)
            undone = (found < bound - _SLACK) & ~undone
            bound, caution = bound.where(undone, found), (caution * torch.where(undone, 8, 0.5)).clamp(min=1)
            kept = _pick(undone, kept, (self.loc, self.root))
            moved = kept if done == _ROUNDS else self._match(points, scores, pull / (1 + done) / caution)
            self.loc, self.root = _pick(undone, kept, moved)
        return bound

    def sample(self, count: int) -> tuple[Particles, Tensor]:
        """``count`` particles for each row, and their log weights [K, N]."""
        chosen = torch.multinomial(self.log_shares.T.exp(), count, replacement=True).T
        points = self._draw_components(count).take_along_dim(chosen[:, None, :, None], 1).squeeze(1)
        from_prior = torch.rand(chosen.shape, device=chosen.device) < self.prior_share
        steer = _Steer(self._unflatten(points), from_prior)
        particles = _draw(self.model, self.guide, self.batch, {}, count, steer)
        points = self._flatten(particles)
        fitted = (self._components().log_prob(points[:, None]) + self.log_shares).logsumexp(1)
        ratio = (fitted - self._log_prior(particles, points)).nan_to_num(-math.inf)
        mixture = torch.logaddexp(self.prior_share.log(), (-self.prior_share).log1p() + ratio)
        return particles, particles.log_likelihood() - mixture

    def _components(self) -> MultivariateNormal:
        return MultivariateNormal(self.loc, scale_tril=self.root, validate_args=False)

    def _draw_components(self, count: int) -> Tensor:
        noise = self.loc.new_empty(*self.loc.shape, count).normal_()
        return self.loc + (self.root @ noise).permute(3, 0, 1, 2)  # [K, C, N, d]

    def _match(self, points: Tensor, scores: Tensor, pull: Tensor) -> tuple[Tensor, Tensor]:
        """Each Gaussian, moved towards the one whose score matches the posterior's at its own draws."""
        pull = pull[..., None, None]
        # In the present Gaussian's whitened coordinates, where its mean is 0 and its covariance I.
        z = torch.linalg.solve_triangular(self.root, (points - self.loc).permute(1, 2, 3, 0), upper=False)
        g = self.root.mT @ scores.nan_to_num(0, 0, 0).clamp(-1e30, 1e30).permute(1, 2, 3, 0)
        share = pull / (1 + pull)

        def moment(v: Tensor) -> Tensor:
            mean = v.mean(-1, keepdim=True)
            return torch.cat([(v - mean) * (pull / _DRAWS) ** 0.5, mean * share**0.5], -1)

        eye = torch.eye(z.shape[-2], dtype=z.dtype, device=z.device)
        wide = torch.linalg.cholesky(eye + moment(z) @ moment(z).mT)
        # The new covariance is W f(A Aᵀ) Wᵀ with f(s) = 2 / (1 + √(1 + 4s)), and A has few columns.
        a = wide.mT @ moment(g)
        s, vectors = torch.linalg.eigh(a.mT @ a)
        root = (1 + 4 * s.clamp(min=0)).sqrt()
        narrow = wide @ a @ vectors * (2 / (1 + root)).unsqueeze(-2)
        covariance = wide @ wide.mT - narrow @ narrow.mT
        factor, failed = torch.linalg.cholesky_ex(covariance + 1e-9 * eye)
        shift = share * (covariance @ g.mean(-1, keepdim=True) + z.mean(-1, keepdim=True))
        loc = self.loc + (self.root @ shift).squeeze(-1)
        return _pick((failed == 0) & loc.isfinite().all(-1), (loc, self.root @ factor), (self.loc, self.root))

    def _log_joint(self, points: Tensor) -> Tensor:
        flat = points.flatten(0, -3)
        particles = _draw(self.model, self.guide, self.batch, {}, len(flat), _Steer(self._unflatten(flat)))
        return (particles.log_likelihood() + self._log_prior(particles, flat)).reshape(points.shape[:-1])

    def _log_prior(self, particles: Particles, points: Tensor) -> Tensor:
        """The prior's density in unconstrained coordinates."""
        total = points.new_zeros(points.shape[:2])
        for name, free in self._split(points).items():
            site = particles.model[name]
            jacobian = self.maps[name].log_abs_det_jacobian(free, site["value"])
            total = total + log_prob_of(site) + jacobian.reshape(*points.shape[:2], -1).sum(-1)
        return total

    def _split(self, points: Tensor) -> dict[str, Tensor]:
        pieces = points.to(self.dtype).split([shape.numel() for shape in self.shapes.values()], -1)
        return {
            name: piece.reshape(points.shape[:-1] + shape)
            for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)
        }

    def _unflatten(self, points: Tensor) -> dict[str, Tensor]:
        return {name: self.maps[name](free) for name, free in self._split(points).items()}

    def _flatten(self, particles: Particles) -> Tensor:
        free = [to.inv(particles.model[name]["value"]) for name, to in self.maps.items()]
        return torch.cat([value.reshape(*value.shape[:2], -1) for value in free], -1).double()


class _Fitted(Messenger):
    """Replace a guide's local sites by one draw from a mixture of Gaussians for each row."""

    def __init__(self, proposals: list[RowProposal]) -> None:
        loc, root, bounds = (
            torch.cat([getattr(p, key) for p in proposals], 1) for key in ("loc", "root", "bounds")
        )
        components = dist.MultivariateNormal(loc.movedim(0, 1), scale_tril=root.movedim(0, 1))
        self.mixture = dist.MixtureSameFamily(dist.Categorical(logits=bounds.T), components)
        self.layout, self.free = proposals[0], {}  # type: ignore[var-annotated]

    def _pyro_sample(self, msg: Site) -> None:
        if (onto := self.layout.maps.get(msg["name"])) is not None:
            if not self.free:
                points = pyro.sample("fitted_rows", self.mixture, infer={"is_auxiliary": True})
                self.free, self.rows = self.layout._split(points), points.shape[:-1]
            value = onto(free := self.free.pop(msg["name"]))
            jacobian = onto.log_abs_det_jacobian(free, value).reshape(*self.rows, -1).sum(-1)
            msg["fn"] = dist.Delta(value, -jacobian, value.dim() - len(self.rows))


def fitted_guide(model: Callable, guide: Callable, batch: tuple, width: int) -> Callable:
    """A guide for exactly these rows: the Gaussians of their `RowProposal`s, weighed by their bounds."""
    size = max(1, cuda.room(2**22, batch[0].device) // (width * _SCOUTS))
    blocks = zip(*(part.split(size) for part in batch), strict=True)
    return _Fitted([RowProposal(model, guide, block, is_blank(block[-1])) for block in blocks])(guide)
