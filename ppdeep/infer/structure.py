"""How a user's program depends on its batch, read off two runs with different numbers of rows."""

from collections.abc import Callable
from typing import Any

import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger

from ppdeep.infer.batches import Batch
from ppdeep.infer.particles import Site, draw


@torch.no_grad()
def global_latents(model: Callable, guide: Callable, batch: Batch, kwargs: dict[str, int]) -> list[str]:
    """The latent sites that all rows share: those whose shape stays as the batch changes."""

    def shapes(rows: Batch) -> dict[str, torch.Size]:
        with poutine.block():
            particles = draw(model, guide, rows, kwargs, None)
        for site in particles.observed():
            # Fails if a guide has kept its first number of rows.
            torch.broadcast_shapes(site["fn"].batch_shape + site["fn"].event_shape, site["value"].shape)
        sites = particles.model | particles.guide
        return {name: site["value"].shape for name, site in sites.items() if not site["is_observed"]}

    whole = shapes(batch)
    try:
        other = shapes(tuple(part[:-1] if len(part) > 1 else torch.cat([part, part]) for part in batch))
    except (AssertionError, IndexError, RuntimeError, ValueError) as error:
        raise ValueError(
            "The program fails on another number of rows, so it cannot take minibatches or validation data. A "
            "guide with parameters for each row, as an autoguide has for local latents, needs all rows at once: "
            "pass batch_size=len(data), or use an amortised guide."
        ) from error
    return [name for name, shape in whole.items() if other.get(name) == shape]


class RowTerms(Messenger):
    """Masks the global latents out of a loss, and notes the factor by which the program scales its data."""

    def __init__(self, global_names: list[str]) -> None:
        self.global_names, self.scale = global_names, 1.0

    def _pyro_sample(self, msg: Site) -> None:
        if msg["name"] in self.global_names:
            msg["mask"] = False
        elif msg["is_observed"] and not msg["infer"].get("_deterministic"):
            scale: Any = msg["scale"]
            self.scale = float(scale.float().mean() if isinstance(scale, torch.Tensor) else scale)
