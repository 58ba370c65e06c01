"""The denoising autoencoder's loss (Vincent et al. 2008), for any amortised program."""

from collections.abc import Callable
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn

from ppdeep.infer.losses import global_terms
from ppdeep.infer.particles import Site, draw, log_prob_of, row_dim

CORRUPTIONS = ("masking", "gaussian")


class AtMeans(Messenger):
    """Give each local latent its distribution's mean in place of a draw."""

    def _pyro_sample(self, msg: Site) -> None:
        if msg["value"] is None and row_dim(msg) is not None and not site_is_subsample(msg):
            msg["value"] = msg["fn"].mean


class Denoising(nn.Module):
    """-log p(x | z), with z the guide's mean for a corrupted x. The program's first argument is x.

    Args:
        corruption: ``"masking"`` hides cells from the guide, as NaN; ``"gaussian"`` adds noise to them.
        level: the share of cells that is hidden, or the noise's scale.
        scale: the unit of that noise, for all columns or for each.
    """

    def __init__(self, corruption: str = "masking", level: float = 0.3, scale: Tensor | float = 1.0) -> None:
        super().__init__()
        if corruption not in CORRUPTIONS:
            raise ValueError(f"corruption must be 'masking' or 'gaussian', not {corruption!r}.")
        if not 0 <= level < (1 if corruption == "masking" else torch.inf):
            raise ValueError(f"level must be at least 0, and for masking below 1; got {level}.")
        self.corruption, self.level, self.scale = corruption, level, scale

    def corrupt(self, x: Tensor) -> Tensor:
        x = x if x.is_floating_point() else x.to(torch.get_default_dtype())
        if self.corruption == "masking":
            return x.masked_fill(torch.rand_like(x) < self.level, torch.nan)
        return x + (self.level * self.scale * torch.randn_like(x)).to(x)

    def forward(self, model: Callable, guide: Callable, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        def encoder(x: Tensor, *args: Any, **kwargs: Any) -> Any:
            with AtMeans():
                return guide(self.corrupt(x), *args, **kwargs)

        particles = draw(model, encoder, (x, *args), kwargs, None)
        local = [site for site in particles.observed() if row_dim(site) is not None]
        return global_terms(particles) - sum(log_prob_of(site, scaled=True).sum() for site in local)
