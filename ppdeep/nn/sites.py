"""How a module takes part in a Pyro program."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyro
import torch
from pyro.contrib.autoname.scoping import ScopeMessenger
from torch import nn

from ppdeep.runtime import declare, qualified

__all__ = ["declare", "qualified", "register", "rows"]


def register(name: str, **modules: nn.Module | None) -> None:
    """`declare` all the parameters of these modules."""
    for role, module in modules.items():
        if module is not None and torch.is_grad_enabled():
            declare(name, dict(module.named_parameters(role)))


@contextmanager
def rows(name: str, count: int, num_data: int | None, device: torch.device) -> Iterator[None]:
    """The plate of a batch of ``count`` rows that stands for ``num_data``."""
    scale = 1.0 if num_data is None else num_data / count
    # A scope renames sites and not plates, though two calls may differ in their number of rows.
    scopes = [h.prefix for h in pyro.poutine.runtime._PYRO_STACK if isinstance(h, ScopeMessenger)]
    with (
        pyro.plate(".".join([*scopes, qualified(name, "rows")]), count, device=device),
        pyro.poutine.scale(scale=scale),
    ):
        yield
