"""Autoguides that take over sites of a hand-written guide, and a loss that passes one guide on to another."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer import autoguide
from pyro.poutine.guide import GuideMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn

from ppdeep.infer.particles import Site, is_point, row_dim, sample_sites
from ppdeep.runtime import declare

# A file can rebuild these by name.
AUTOGUIDES = (
    "AutoNormal",
    "AutoDelta",
    "AutoDiagonalNormal",
    "AutoLowRankMultivariateNormal",
    "AutoMultivariateNormal",
)
MOST_JOINT_LATENTS = 8192


def as_factory(guide: Any) -> Callable | None:
    """The function from a model to its guide that this argument stands for, if it is one."""
    if isinstance(guide, str):
        return getattr(autoguide, guide) if guide in AUTOGUIDES else None
    return guide if callable(guide) and not isinstance(guide, nn.Module) else None


def name_of(factory: Callable) -> Any:
    """What a file holds for a factory: its name, if that is enough."""
    return next((name for name in AUTOGUIDES if getattr(autoguide, name) is factory), factory)


def guided_sites(guide: Callable, batch: tuple) -> poutine.Trace:
    """A run of a guide, without the sites that it leaves to their prior."""
    with torch.no_grad(), poutine.block():
        trace = poutine.trace(guide).get_trace(*batch)
    drawn = {name for name, site in sample_sites(trace).items() if not site["infer"].get("from_prior")}
    for name in [name for name, site in trace.nodes.items() if site["type"] == "sample"]:
        if name not in drawn or trace.nodes[name]["infer"].get("is_auxiliary"):
            del trace.nodes[name]
    return trace


class _Overrule(Messenger):
    """Give some sites these values, unseen by the handlers outside."""

    def __init__(self, values: dict[str, Tensor]) -> None:
        self.values = values

    def _pyro_sample(self, msg: Site) -> None:
        if msg["name"] in self.values:
            msg.update(value=self.values[msg["name"]], done=True, stop=True)


class _Auxiliary(Messenger):
    """Joint autoguides of one class all give their hidden site one name."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix

    def _pyro_sample(self, msg: Site) -> None:
        if msg["infer"].get("is_auxiliary") and row_dim(msg) is None:
            msg["name"] = f"{self.prefix}.{msg['name']}"


@contextmanager
def _own_parameters() -> Iterator[None]:
    """In Pyro's store an autoguide would take over the weights of any other of its class."""
    store = pyro.get_param_store()
    held = dict(vars(store))  # its own scope() would strip the marks off the parameters of a running step
    store.clear()
    try:
        with poutine.block(hide_fn=lambda msg: msg["type"] == "param" or site_is_subsample(msg)):
            yield
    finally:
        vars(store).update(held)


class Automatic(nn.Module):
    """One autoguide for a program's global sites, and another for the local sites of its training rows.

    They are apart so that the first can serve other rows too.
    """

    rows: Tensor  # what the local sites belong to
    started: Tensor  # whether they have been made from data, and not only for their shapes

    def __init__(self, factory: Callable, name: str) -> None:
        super().__init__()
        self.factory, self.name = factory, name
        self.guides = nn.ModuleDict()
        self.register_buffer("rows", torch.zeros(0))
        self.register_buffer("started", torch.tensor(False))

    def build(self, model: Callable, start: Callable, batch: tuple, parts: Collection[str]) -> None:
        """Make the ``"shared"`` or ``"local"`` guide, or both, centred on a draw of the guide ``start``."""
        trace = guided_sites(start, batch)
        for part in parts:
            sites = {
                n: s for n, s in sample_sites(trace).items() if (row_dim(s) is None) == (part == "shared")
            }
            size = sum(site["value"].numel() for site in sites.values())
            if self.factory is autoguide.AutoMultivariateNormal and size > MOST_JOINT_LATENTS:
                raise ValueError(
                    f"A full covariance takes at most {MOST_JOINT_LATENTS} latents, and here are {size}. "
                    "Use AutoLowRankMultivariateNormal or AutoNormal."
                )
            if sites:
                self.guides[part] = self._made(poutine.replay(model, trace=trace), batch, list(sites))

    def _made(self, model: Callable, batch: tuple, names: list[str]) -> nn.Module:
        def program() -> None:
            with poutine.block(expose=names):
                model(*batch)

        with _own_parameters(), poutine.block(), torch.no_grad():
            guide = self.factory(program)
            if not isinstance(guide, autoguide.AutoGuide) or isinstance(guide, GuideMessenger):
                raise ValueError(
                    "A guide factory must return a pyro.infer.autoguide.AutoGuide, such as AutoNormal, and "
                    f"not {type(guide).__name__}. Pass one of ppdeep's own guides as a name or an object."
                )
            guide()
        return guide

    def holds(self, rows: Tensor) -> bool:
        return rows.shape == self.rows.shape and torch.allclose(rows, self.rows, atol=1e-4)

    @contextmanager
    def sites(self, *, local: bool) -> Iterator[None]:
        """Draw the autoguides' sites. A guide that runs in this block is given them, and draws only the rest."""
        values: dict[str, Tensor] = {}
        for part, guide in self.guides.items():
            if local or part == "shared":
                declare(f"{self.name}.{part}", dict(guide.named_parameters()))
                with _own_parameters(), _Auxiliary(f"{self.name}.{part}"), poutine.trace() as drawn:
                    guide()
                values |= {name: site["value"] for name, site in sample_sites(drawn.trace).items()}
        with _Overrule(values):
            yield


class Imitation:
    """A loss that fits a guide to the draws of a ``teacher``, at the sites with these names."""

    def __init__(self, teacher: Callable, names: Collection[str]) -> None:
        self.teacher, self.names = teacher, names

    def __call__(self, model: Callable, guide: Callable, /, *batch: Tensor, num_data: int) -> Any:
        with poutine.trace() as student, poutine.replay(trace=guided_sites(self.teacher, batch)):
            guide(*batch)
        sites = [site for name, site in sample_sites(student.trace).items() if name in self.names]
        return sum(
            (s["fn"].mean - s["value"]).square().sum()
            if is_point(s["fn"])
            else -s["fn"].log_prob(s["value"]).sum()
            for s in sites
        )
