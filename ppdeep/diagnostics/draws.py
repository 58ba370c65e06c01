"""Prior, posterior and predictive draws of a program or a family, in the groups that ArviZ has."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from pyro import poutine
from pyro.infer import config_enumerate, infer_discrete
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ppdeep.diagnostics.programs import Group, Program, at_points, is_data
from ppdeep.distributions.integrated import mark_of
from ppdeep.infer.batches import Batch
from ppdeep.infer.particles import Particles, Site, draw, is_point, log_prob_of, row_dim
from ppdeep.infer.replay import replayed
from ppdeep.models import DBN, DDM
from ppdeep.models.undirected import Undirected

_POOL = 2048  # rows that an annealed sampler makes, for prior draws to be picked from


@dataclass
class Draws:
    """Each group's variables, with the draws along the first axis, and the names of their other axes."""

    groups: dict[str, Group] = field(default_factory=lambda: defaultdict(dict))
    dims: dict[str, list[str]] = field(default_factory=dict)
    observed: Group = field(default_factory=dict)

    def collect(self, total: int, chunks: Iterable[dict[str, Group]]) -> None:
        """Write chunks of draws into their places, so that none is ever held twice."""
        done = 0
        for chunk in chunks:
            for group, variables in chunk.items():
                for name, value in variables.items():
                    if not done:
                        self.groups[group][name] = value.new_empty(total, *value.shape[1:], device="cpu")
                    self.groups[group][name][done : done + (count := len(value))] = value
            done += count


def _dims(site: Site, plate: str) -> list[str]:
    """Batch axes are named after their plates, and the others after the site."""
    rank, event = site["value"].dim(), site["fn"].event_dim
    if site["infer"].get("_deterministic") and event == rank:  # its default, which says nothing of the plates
        event = max(0, rank - len(site["cond_indep_stack"]))
    plates = {rank - event + frame.dim: frame for frame in site["cond_indep_stack"] if frame.vectorized}
    names = {
        axis: plate if frame.dim == row_dim(site) else frame.name
        for axis, frame in plates.items()
        if axis >= 0 and site["value"].shape[axis] == frame.size
    }
    others = [axis for axis in range(rank) if axis not in names]
    suffixes = [""] if len(others) == 1 else [f"_{k}" for k in range(len(others))]
    names |= {axis: f"{site['name']}_dim{suffix}" for axis, suffix in zip(others, suffixes, strict=True)}
    return [names[axis] for axis in range(rank)]


def exported(program: Program) -> dict[str, Site]:
    """The latent and deterministic sites that a posterior is about: no noise left to its prior, no fixed point."""
    probe = program.probe
    fixed = not program.has_globals
    latent = {
        name: site
        for name, site in probe.model.items()
        if name in probe.guide
        and not (
            probe.guide[name]["infer"].get("from_prior") or site["is_observed"] or mark_of(site["value"])
        )
        and not (fixed and row_dim(site) is None and is_point(probe.guide[name]["fn"]))
    }
    nodes = probe.trace.nodes.items()
    return latent | {name: site for name, site in nodes if site.get("infer", {}).get("_deterministic")}


def cells_a_draw(program: Program) -> int:
    sites = [*exported(program).values(), *filter(is_data, program.probe.observed())]
    return sum(site["value"].numel() for site in sites)


class _Reader:
    """Turns runs of a program into chunks of draws."""

    def __init__(self, program: Program, draws: Draws) -> None:
        self.program, self.latent = program, exported(program)
        self.data = {site["name"]: site for site in program.probe.observed() if is_data(site)}
        draws.dims |= {name: _dims(site, program.plate) for name, site in (self.latent | self.data).items()}
        draws.observed |= {name: _unmasked(site) for name, site in self.data.items()}

    def values(self, particles: Particles, sites: dict[str, Site], count: int | None) -> Group:
        def each(value: Tensor, like: Tensor) -> Tensor:
            spread = value.expand(torch.broadcast_shapes(value.shape, like.shape)).reshape(-1, *like.shape)
            return _compact(spread, like).expand(count or 1, *like.shape)

        return {
            name: each(particles.trace.nodes[name]["value"], site["value"]) for name, site in sites.items()
        }

    def posterior(self, particles: Particles, count: int | None) -> dict[str, Group]:
        chunk, predicted = {"posterior": self.values(particles, self.latent, count)}, {}
        for name, site in self.data.items():
            fn, shape = particles.model[name]["fn"], site["value"].shape
            batch_shape = ((count,) if count else ()) + shape[: len(shape) - fn.event_dim]
            drawn = fn.expand(torch.broadcast_shapes(batch_shape, fn.batch_shape)).sample()
            predicted[name] = _compact(drawn.reshape(count or 1, *shape), site["value"])
        chunk["posterior_predictive"] = predicted
        if self.program.guides_rows:
            log_q = sum(log_prob_of(site) for _, site in particles.latent() if row_dim(site) is not None)
            log_p = particles.log_likelihood() - particles.log_ratio() + log_q
            chunk["sample_stats"] = {
                "row_log_p": torch.atleast_2d(log_p),
                "row_log_q": torch.atleast_2d(log_q),
            }
        return chunk

    def prior(self, total: int) -> Iterable[dict[str, Group]]:
        program = self.program
        shared = any(
            row_dim(site) is None and not site["is_observed"] for site in program.probe.model.values()
        )

        def chunk(count: int | None = None) -> dict[str, Group]:
            run = draw(_Unobserve()(program.model), at_points({}), program.batch, program.kwargs, count)
            return {
                "prior": self.values(run, self.latent, count),
                "prior_predictive": self.values(run, self.data, count),
            }

        if program.has_locals and not shared:
            return map(chunk, program.counts(total))
        one = replayed(chunk, total)
        return (one() for _ in range(total))


class _Unobserve(Messenger):
    """Pyro's ``uncondition`` would draw deterministic sites too, broadcast by their plates."""

    def _pyro_sample(self, msg: Site) -> None:
        if is_data(msg) and not msg["infer"].get("_deterministic"):
            msg.update(is_observed=False, value=None, done=False)


def _unmasked(site: Site) -> Tensor:
    """The data, with NaN where a mask hides it."""
    value, mask = site["value"], site["mask"]
    if not isinstance(mask, Tensor):
        return value
    return value.double().where(mask.reshape(mask.shape + (1,) * site["fn"].event_dim), torch.nan)


def _compact(value: Tensor, like: Tensor) -> Tensor:
    """Draws in the precision of the data. A narrow integer type might not hold them."""
    return (
        value.to(like.dtype)
        if like.is_floating_point()
        else value.float()
        if like.element_size() < 4
        else value
    )


def of_program(program: Program, count: int, prior_count: int, num_particles: int | None) -> Draws:
    """Without ``num_particles``, the log-likelihood is left out."""
    draws = Draws()
    reader = _Reader(program, draws)

    if program.has_globals:
        draws.collect(
            count, program.global_draws(count, num_particles, lambda run: reader.posterior(run, None))
        )
    else:
        draws.collect(count, (reader.posterior(program.run(k), k) for k in program.counts(count)))
        stats = draws.groups["sample_stats"]
        stats |= {name.removeprefix("row_"): value.double().sum(1) for name, value in stats.items()}
    draws.collect(prior_count, reader.prior(prior_count))
    return draws


def of_chains(program: Program, samples: Group, prior_count: int, num_particles: int | None) -> Draws:
    """For an MCMC run's samples [S, ...]. Each row's latents are integrated out by draws from their prior."""
    draws, count = Draws(), len(next(iter(samples.values())))
    reader = _Reader(program, draws)
    reader.latent |= {name: program.probe.model[name] for name in samples}
    draws.dims |= {name: _dims(site, program.plate) for name, site in reader.latent.items()}

    sites = program.probe.model
    summed = [name for name, site in sites.items() if not site["is_observed"] and name not in samples]
    depth = max((-frame.dim for site in sites.values() for frame in site["cond_indep_stack"]), default=0)

    def one(index: int) -> dict[str, Group]:
        values = {name: value[index] for name, value in samples.items()}
        if summed:  # the discrete sites, which the chain has summed out
            given = infer_discrete(config_enumerate(poutine.condition(program.model, values)), -1 - depth)
            drawn = poutine.trace(given).get_trace(*program.batch, **program.kwargs).nodes
            values |= {name: drawn[name]["value"] for name in summed}
        particles = program.run(guide=at_points(values))
        chunk = reader.posterior(particles, None)
        log_p: Any = sum(log_prob_of(site).double().sum() for site in particles.model.values())
        chunk["sample_stats"] = {"lp": log_p[None]}
        if num_particles:
            chunk["log_likelihood"] = {
                n: v[None] for n, v in program.pointwise(particles, num_particles).items()
            }
        return chunk

    draws.collect(count, map(one, range(count)))
    draws.collect(prior_count, reader.prior(prior_count))
    return draws


def of_family(family: Any, batch: Batch, count: int, prior_count: int, num_particles: int | None) -> Draws:
    if isinstance(family, Undirected | DDM):
        return _without_guide(family, batch[0], count, prior_count)
    program = Program.of_family(family, batch)
    if not isinstance(family, DBN):
        draws = of_program(program, count, prior_count, num_particles)
        for drawn in (draws.groups[group] for group in ("prior_predictive", "posterior_predictive")):
            for part in (part for values in drawn.values() for part in values.split(64)):
                part.copy_(family.likelihood.clipped(part.to(family.device)))  # as `sample` gives them
        return draws
    draws = of_program(program, count, 0, num_particles)
    stats, log_z = draws.groups["sample_stats"], family.log_partition().value
    stats["row_log_p"] -= log_z
    stats["log_p"] -= log_z * len(batch[0])
    if prior_count:
        pool = poutine.trace(family.model).get_trace(None, num_data=_POOL).nodes
        _pick(draws, {name: pool[name]["value"] for name in draws.dims}, prior_count, len(batch[0]))
    return draws


def _pick(draws: Draws, pool: Group, count: int, rows: int) -> None:
    chosen = torch.randint(len(next(iter(pool.values()))), (count, rows), device="cpu")
    for name, value in pool.items():
        draws.groups["prior_predictive" if name in draws.observed else "prior"][name] = value.cpu()[chosen]


def _without_guide(family: Any, x: Tensor, count: int, prior_count: int) -> Draws:
    """A Boltzmann machine's hidden layers are summed out of its program, and a DDM's codes follow from the data."""
    obs = family._site("obs")

    def latents(rows: Tensor, count: int) -> Group:
        is_ddm = isinstance(family, DDM)
        layers = [family._codes(rows).expand(count, -1, -1)] if is_ddm else family._layers_given(rows, count)
        return {family._site(f"z{level}"): layer for level, layer in enumerate(layers, 1)}

    def chunk(count: int) -> dict[str, Group]:
        found = latents(x, count)
        if isinstance(family, DDM):
            again = family._drawn(count * len(x)).view(count, *x.shape)
        else:
            fn = family._distribution()
            again = fn.as_data(
                fn.machine.units[0].sample(fn.machine.field(0, {1: found[family._site("z1")]}))
            )
        return {"posterior": found, "posterior_predictive": {obs: _compact(again, x)}}

    draws, size = Draws(observed={obs: x}), max(1, 2**20 // x.numel())
    draws.collect(count, (chunk(min(size, count - done)) for done in range(0, count, size)))
    draws.dims = {name: ["row", f"{name}_dim"] for name in [obs, *draws.groups["posterior"]]}
    if prior_count:
        pool = family._drawn(prior_count * len(x) if isinstance(family, DDM) else _POOL)
        _pick(
            draws,
            {obs: _compact(pool, x)} | {n: z[0] for n, z in latents(pool, 1).items()},
            prior_count,
            len(x),
        )
    return draws
