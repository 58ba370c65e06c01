"""The distribution of a deep density model's codes."""

from typing import Any

import torch
from torch import Tensor

from ppdeep.distributions.deep_density import unconstrained
from ppdeep.nn.priors import GivenPrior


class Marginal(GivenPrior):
    """Any continuous scalar Pyro distribution, repeated for each unit."""

    moments: Tensor  # its centre and spread on the whole line, [2, D]

    def _inspect(self, given: Any) -> None:
        if given.event_shape or given.support.is_discrete or isinstance(given, torch.distributions.VonMises):
            raise ValueError(f"marginal must be a continuous scalar distribution, not {given!r}.")
        with torch.no_grad():
            draws = unconstrained(given).sample((16384 // given.batch_shape.numel() + 256,)).double()
        # A tail without moments is cut off, so that it does not set the scale.
        low, middle, high = draws.quantile(draws.new_tensor([0.1, 0.5, 0.9]), dim=0)
        kept = draws.clamp(middle - 4 * (high - low), middle + 4 * (high - low))
        moments = torch.stack([kept.mean(0), kept.std(0)]).reshape(2, -1).expand(2, self.dim)
        self.register_buffer("moments", moments.to(torch.get_default_dtype()).contiguous())

    def scalar(self) -> Any:
        return self._given().expand([self.dim])
