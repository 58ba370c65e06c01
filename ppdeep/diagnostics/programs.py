"""A model and its guide on given data, seen alike whether they are a family's or a user's own."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ppdeep import cuda
from ppdeep.infer.batches import Batch, as_rows
from ppdeep.infer.particles import Particles, Site, draw, is_point, log_prob_of, row_dim, varies_by_particle
from ppdeep.infer.proposal import fitted_guide
from ppdeep.models.beliefs import Beliefs
from ppdeep.models.directed import Directed
from ppdeep.recording.replay import replayed
from ppdeep.runtime import LOCK, forked, seeded, unvalidated

_CELLS = 2**22

Group = dict[str, Tensor]


class _DrawGlobals(Messenger):
    def _pyro_sample(self, msg: Site) -> None:
        if row_dim(msg) is None:
            msg["infer"] = {**msg["infer"], "integrate": ()}


class _AsRows(Messenger):
    """Call one plate ``rows``, and refuse a plate that would leave rows out."""

    def __init__(self, plate: str | None) -> None:
        self.plate = plate

    def _pyro_sample(self, msg: Site) -> None:
        if site_is_subsample(msg) and (msg["fn"].subsample_size or msg["fn"].size) < msg["fn"].size:
            raise ValueError(
                f"The plate '{msg['name']}' subsamples. Call the program so that it takes all rows."
            )
        frames = msg["cond_indep_stack"]
        msg["cond_indep_stack"] = tuple(
            f._replace(name="rows") if f.name == self.plate else f for f in frames
        )


def at_points(values: dict[str, Tensor]) -> Callable:
    """A guide that gives its sites these values."""

    def guide(*_: Any, **__: Any) -> None:
        for name, value in values.items():
            pyro.sample(name, dist.Delta(value, event_dim=value.dim()))

    return guide


def is_data(site: Site) -> bool:
    return site["is_observed"] and not isinstance(site["fn"], dist.Unit)


def plates_of(site: Site) -> tuple[str, ...]:
    return tuple(sorted(frame.name for frame in site["cond_indep_stack"]))


@contextmanager
def evaluating(seed: int | None) -> Iterator[None]:
    """For a user's program, whose parameters stay in Pyro's store."""
    with LOCK, unvalidated(), torch.no_grad(), seeded(seed):
        yield


@dataclass
class Program:
    model: Callable
    guide: Callable
    batch: tuple
    kwargs: dict[str, Any] = field(default_factory=dict)
    width: int = 512  # the most numbers that it holds for one particle of one row
    plate: str = "row"  # what to call the rows

    @classmethod
    def of_family(cls, family: Any, batch: Batch) -> "Program":
        """Rows that the guide does not know, or with holes, get one that is fitted to each."""
        model, guide, holes = family.model, family.guide, bool(batch[0].isnan().any())
        if isinstance(family, Beliefs):
            return cls(partial(family._scored, holes), guide, batch[:1], width=family._width())
        if isinstance(family, Directed) and (
            not family._holds(batch[0]) or (holes and not family._stand_in())
        ):
            guide = fitted_guide(model, family._stand_in() or guide, batch, family._width())
        return cls(model, guide, batch, width=family._width())

    @classmethod
    def of_user(
        cls, model: Callable, guide: Callable, data: tuple, kwargs: dict[str, Any] | None
    ) -> "Program":
        """Unless a plate is named so, the rows are the one that holds data and latents, or else all the data."""
        batch = tuple(
            as_rows(a).take(slice(None))[0] if hasattr(a, "__array__") and np.ndim(a) else a for a in data
        )
        probe = cls(_AsRows(None)(model), guide, batch, kwargs or {}).probe
        plates = {plates_of(site) for site in probe.observed() if is_data(site)}
        if not plates:
            raise ValueError("The model observes nothing. Pass the data that its obs= takes.")
        plates = (
            plates & {plates_of(site) for site in probe.model.values() if not site["is_observed"]} - {()}
            or plates
        )
        named = any(row_dim(site) is not None for site in probe.observed())
        name = min(plates)[0] if len(plates) == 1 and len(min(plates)) == 1 and not named else None
        return cls(_AsRows(name)(model), _AsRows(name)(guide), batch, kwargs or {}, plate=name or "rows")

    def run(self, count: int | None = None, guide: Callable | None = None) -> Particles:
        """One draw of the global sites, and ``count`` of each row's."""
        drawn = _DrawGlobals()(guide or self.guide)
        return draw(self.model, drawn, self.batch, self.kwargs, count, purpose="density")

    @cached_property
    def probe(self) -> Particles:
        with forked(0):
            return self.run()

    @property
    def has_globals(self) -> bool:
        """Whether there is a posterior, and no mere point, over something that all rows share."""
        return self.probe.shares_draws()

    @property
    def has_locals(self) -> bool:
        return any(map(varies_by_particle, self.probe.model.values()))

    @property
    def guides_rows(self) -> bool:
        """Whether the guide has a distribution for each row's own latents, apart from the other rows'."""
        sites = [site for _, site in self.probe.latent() if not is_point(site["fn"])]
        return any(row_dim(site) is not None for site in sites)

    def counts(self, total: int) -> list[int]:
        """A number of particles, in chunks that fit a cache."""
        site = next(site for site in self.probe.observed() if is_data(site))
        rows = site["fn"].batch_shape[row_dim(site)] if row_dim(site) is not None else 1
        most = max(1, cuda.room(_CELLS, self.probe.device) // (rows * self.width))
        return [min(most, total - done) for done in range(0, total, most)]

    def given_globals(self, values: Group) -> Callable:
        """The guide with its global sites at these values. If it has none for rows, they keep their prior."""
        if not (
            self.guides_rows or any(site["infer"].get("from_prior") for site in self.probe.guide.values())
        ):
            return at_points({name: value for name, value in values.items() if name in self.probe.model})
        held = poutine.Trace()
        for name in values.keys() & self.probe.guide.keys():
            held.add_node(name, **self.probe.guide[name] | {"value": values[name]})
        return poutine.replay(self.guide, trace=held)

    def weighed(self, total: int) -> Iterator[tuple[Particles, Tensor]]:
        """Chunks of particles with their log weights [K, N]. Global sites are integrated out, or else held."""
        run = partial(draw, self.model, args=self.batch, kwargs=self.kwargs, purpose="density")
        first = run(guide=self.guide, count=None)
        guide = self.given_globals(self.global_values(first)) if first.shares_draws() else self.guide
        for count in self.counts(total):
            particles = run(guide=guide, count=count)
            yield particles, _log_weights(particles, count)

    def global_values(self, particles: Particles) -> Group:
        sites = (self.probe.guide | self.probe.model).items()
        drawn = particles.guide | particles.model
        return {
            name: drawn[name]["value"]
            for name, site in sites
            if not site["is_observed"] and row_dim(site) is None
        }

    def _in_rows(self) -> list[str]:
        """The data that has latents of its own."""
        return [
            s["name"]
            for s in self.probe.observed()
            if self.has_locals and is_data(s) and row_dim(s) is not None
        ]

    def _plain_terms(self, particles: Particles) -> Group:
        data = [
            site for site in particles.observed() if is_data(site) and site["name"] not in self._in_rows()
        ]
        return {
            s["name"]: dist.util.scale_and_mask(s["fn"].log_prob(s["value"]), mask=s["mask"]) for s in data
        }

    def _integrated(self, num_particles: int, values: Group) -> Group:
        """Call it on the same noise for each draw, so that the draws differ by the global sites alone."""
        guide = self.given_globals(values)
        weights = [_log_weights(self.run(count, guide), count) for count in self.counts(num_particles)]
        return {"+".join(self._in_rows()): torch.cat(weights).logsumexp(0) - math.log(num_particles)}

    def pointwise(self, particles: Particles, num_particles: int) -> Group:
        """Each observation's log-likelihood given a run's global sites, with the rows' latents integrated out."""
        with forked(0):
            rows = self._integrated(num_particles, self.global_values(particles)) if self._in_rows() else {}
        return rows | self._plain_terms(particles)

    def global_draws(
        self,
        count: int,
        num_particles: int | None,
        read: Callable[[Particles], dict[str, Group]] = lambda _: {},
    ) -> Iterator[dict[str, Group]]:
        """What ``read`` makes of each run, with its `pointwise` terms, and log p and log q of its global sites.

        A guide that draws all latents jointly gives log p and log q of them all. Without ``num_particles``,
        whatever needs the rows' latents integrated out is left out.
        """
        points = any(row_dim(site) is not None and is_point(site["fn"]) for site in self.probe.guide.values())
        apart = self.has_locals and (self.guides_rows or not points)

        def log_prob(sites: dict[str, Site]) -> Tensor:
            kept = (
                s
                for s in sites.values()
                if (row_dim(s) is None if apart else not s["infer"].get("from_prior"))
            )
            return torch.stack([log_prob_of(site).double().sum() for site in kept]).sum(0, keepdim=True)

        def first() -> tuple[dict[str, Group], Group]:
            chunk = read(particles := self.run())
            chunk["log_likelihood"] = {
                name: term[None] for name, term in self._plain_terms(particles).items()
            }
            if num_particles or not apart:
                chunk.setdefault("sample_stats", {}).update(
                    log_p=log_prob(particles.model), log_q=log_prob(particles.guide)
                )
            return chunk, self.global_values(particles)

        run, integrate = replayed(first, count), None
        if num_particles and self._in_rows():
            integrate = replayed(
                partial(self._integrated, num_particles),
                count,
                self.global_values(self.probe),
                same_noise=True,
            )
        for _ in range(count):
            chunk, values = run()
            if integrate:
                with forked(0):
                    ((name, term),) = integrate(values).items()
                chunk["log_likelihood"][name] = term[None]
                chunk["sample_stats"]["log_p"] = chunk["sample_stats"]["log_p"] + apart * term.double().sum()
            yield chunk

    def check_pointwise(self) -> None:
        """A likelihood given an observation's own latents would flatter az.loo."""
        sites = self.probe.model.values()
        plates = {plates_of(site) for site in sites if is_data(site)} - {()}
        for site in sites:
            if not site["is_observed"] and row_dim(site) is None and plates_of(site) in plates:
                raise ValueError(
                    f"Each observation has its own '{site['name']}', which can be integrated out only in the one "
                    "leftmost plate named 'rows'. Name it so, or pass log_likelihood=False."
                )


def _log_weights(particles: Particles, count: int) -> Tensor:
    return (particles.log_likelihood() - particles.log_ratio()).expand(count, -1)
