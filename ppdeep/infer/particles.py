"""Run a guide and its model with several draws for each row, and weigh the draws row by row.

A site is *local* if it lies in the plate ``rows`` (or ``<name>.rows``), and *global* otherwise. Only local
sites get a particle dimension, just left of that plate. So a row's particles share one draw of the globals,
as an importance-weighted bound needs.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from pyro import poutine
from pyro.distributions import Delta, Independent
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ppdeep.distributions.integrated import Purpose, mark_of, placeholder

Site = dict[str, Any]


def sample_sites(trace: poutine.Trace) -> dict[str, Site]:
    """The sites that have a density: no plates, parameters or deterministic values."""
    return {
        name: site
        for name, site in trace.nodes.items()
        if site["type"] == "sample"
        and not site_is_subsample(site)
        and not site["infer"].get("_deterministic")
    }


def row_dim(site: Site) -> int | None:
    """The batch dimension along which a local site's rows lie; ``None`` for a global site."""
    dims = [frame.dim for frame in site["cond_indep_stack"] if frame.vectorized]
    for frame in site["cond_indep_stack"]:
        if frame.vectorized and frame.name.rpartition(".")[2] == "rows":
            if frame.dim != min(dims):
                raise ValueError(f"At site '{site['name']}', give the plate '{frame.name}' the leftmost dim.")
            return frame.dim
    return None


def by_row(site: Site, log_prob: Tensor, *, scaled: bool = False) -> Tensor:
    """Mask and sum a site's terms: to [..., rows] if it is local, else to a scalar."""
    log_prob, dim = scale_and_mask(log_prob, site["scale"] if scaled else 1.0, site["mask"]), row_dim(site)
    if dim is None:
        return log_prob.sum()
    return log_prob if dim == -1 else log_prob.sum(tuple(range(dim + 1, 0)))


def log_prob_of(site: Site, *, scaled: bool = False) -> Tensor:
    return by_row(site, site["fn"].log_prob(site["value"]), scaled=scaled)


def is_root(site: Site) -> bool:
    """Whether a local site's distribution is the same for all of a row's particles."""
    dim = row_dim(site)
    return dim is not None and len(site["fn"].batch_shape) <= -dim


def is_point(fn: Any) -> bool:
    return isinstance(fn, Delta) or (isinstance(fn, Independent) and is_point(fn.base_dist))


class _Spread(Messenger):
    def __init__(self, count: int | None) -> None:
        self.count = count

    def _pyro_sample(self, msg: Site) -> None:
        if self.count and msg["value"] is None and not site_is_subsample(msg) and is_root(msg):
            msg["value"] = msg["fn"](torch.Size([self.count]))


class _Integrate(Messenger):
    def __init__(self, purpose: Purpose | None) -> None:
        self.purpose = purpose

    def _pyro_sample(self, msg: Site) -> None:
        if self.purpose and msg["value"] is None and self.purpose in msg["infer"].get("integrate", ()):
            msg["value"] = placeholder(msg["fn"], self.purpose)


def varies_by_particle(site: Site) -> bool:
    return row_dim(site) is not None and not site["is_observed"] and not mark_of(site["value"])


@dataclass
class Particles:
    """The sites of one run of a guide, and of its model on the guide's draws."""

    model: dict[str, Site]
    guide: dict[str, Site]
    trace: poutine.Trace  # the model's, with its deterministic sites

    @property
    def device(self) -> torch.device:
        return self.observed()[0]["value"].device

    def observed(self) -> list[Site]:
        return [site for site in self.model.values() if site["is_observed"]]

    def latent(self) -> Iterator[tuple[Site | None, Site]]:
        """Each guide site with its model site. A model site that the guide leaves to its prior cancels."""
        for name, site in self.guide.items():
            if name not in self.model and not (site["infer"].get("is_auxiliary") or site["is_observed"]):
                raise ValueError(f"The guide samples '{name}', which the model does not.")
            if not site["infer"].get("from_prior"):
                yield self.model.get(name), site

    def row_scale(self) -> Any:
        """How many rows of the data set each row of this batch stands for."""
        local = [site for site in self.observed() if row_dim(site) is not None]
        if not local:
            raise ValueError("Weighing row by row needs the observed site inside pyro.plate('rows', ...).")
        if len({site["fn"].batch_shape[row_dim(site)] for site in local}) > 1:
            raise ValueError("Weighing row by row needs all plates named 'rows' to hold the same rows.")
        hidden = {row_dim(site) is None for site in self.guide.values() if site["infer"].get("is_auxiliary")}
        if hidden == {True} and any(
            row_dim(s) is not None and is_point(s["fn"]) for s in self.guide.values()
        ):
            raise ValueError(
                "This guide draws all rows jointly, so they cannot be weighed apart. Try AutoNormal."
            )
        return local[0]["scale"]

    def log_likelihood(self) -> Tensor:
        """log p(x | z) for each particle and row: [K, N]."""
        self.row_scale()
        total: Any = sum(log_prob_of(site) for site in self.observed() if row_dim(site) is not None)
        return total

    def log_ratio(self) -> Tensor:
        """log q(z) - log p(z) over the local sites: [K, N]."""
        local = [pair for pair in self.latent() if row_dim(pair[1]) is not None]
        return torch.as_tensor(
            sum(log_prob_of(q) - (log_prob_of(p) if p else 0.0) for p, q in local), device=self.device
        )

    def shares_draws(self) -> bool:
        """Whether a random global value ties the particles together."""
        # The guide's sites go last: an autoguide's points follow from a random site that the model lacks.
        sites = [s for s in (self.model | self.guide).values() if not s["is_observed"] and row_dim(s) is None]
        return any(not (mark_of(site["value"]) or is_point(site["fn"])) for site in sites)


def draw(
    model: Callable,
    guide: Callable,
    args: tuple,
    kwargs: dict[str, Any],
    count: int | None,
    steer: Messenger | None = None,
    purpose: Purpose | None = None,
) -> Particles:
    """Draw ``count`` particles a row (``None``: one, with no extra dimension).

    With ``steer``, the guide gives only the globals; local sites take that handler's values or the prior's.
    With a ``purpose``, the sites that the guide offers for it are integrated out.
    """
    with poutine.trace() as proposal, _Spread(count if steer is None else None), _Integrate(purpose):
        guide(*args, **kwargs)
    if steer is not None:
        for name, site in sample_sites(proposal.trace).items():
            if varies_by_particle(site):
                del proposal.trace.nodes[name]
    with (
        poutine.trace() as joint,
        _Spread(count),
        poutine.replay(trace=proposal.trace),
        steer or nullcontext(),
    ):
        model(*args, **kwargs)
    particles = Particles(sample_sites(joint.trace), sample_sites(proposal.trace), joint.trace)
    for name, site in particles.model.items() if count else ():
        declared = max((-frame.dim for frame in site["cond_indep_stack"] if frame.vectorized), default=0)
        if row_dim(site) is None and site["fn"].batch_shape[: -declared or None].numel() > 1:
            raise ValueError(f"Site '{name}' varies with the rows' particles: put it in the plate 'rows'.")
    return particles


@torch.enable_grad()
def generative_parameters(
    model: Callable, guide: Callable, batch: tuple, among: Iterable[Tensor]
) -> list[Tensor]:
    """The trainable tensors that the model's density depends on, once its sites are given."""
    candidates = [tensor for tensor in among if tensor.requires_grad]
    particles = draw(model, torch.no_grad()(guide), batch, {}, None)
    log_joint: Any = sum(log_prob_of(site).sum() for site in particles.model.values())
    if not log_joint.requires_grad:
        return []
    gradients = torch.autograd.grad(log_joint, candidates, allow_unused=True)
    return [tensor for tensor, gradient in zip(candidates, gradients, strict=True) if gradient is not None]
