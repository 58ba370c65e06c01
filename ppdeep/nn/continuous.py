"""Likelihoods for real numbers. They work on standardised columns and answer in the caller's units."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.nn.utils.stateless import _reparametrize_module

from ppdeep.distributions import Cells
from ppdeep.distributions.integrated import Purpose, noisy
from ppdeep.nn.likelihood import Likelihood, Summary
from ppdeep.nn.priors import GivenPrior
from ppdeep.runtime import declare, qualified

LEAST_NOISE = 1e-3


class Gaussian(Likelihood):
    """N(output, noise²), with a learned noise for each column.

    Args:
        heteroscedastic: the network gives each row its own noise too, from D more outputs.
        noise: the starting noise, as a share of each column's spread.
        min_noise: its floor, in the same unit. By default a column recorded in steps of δ has at least the
            rounding error δ/√12, so that ties cannot send its density to infinity, and any column 0.001.
        shared: one scale and one noise for all columns, as suits pixels or like measurements;
            or ``"noise"``, for one noise on columns that keep their own scales.
        noise_prior: a Pyro distribution over positive numbers. The noise above its floor, as a share of the
            spread, then becomes the site ``noise``, with a log-normal guide.
    """

    floor: Tensor

    def __init__(
        self,
        heteroscedastic: bool = False,
        noise: float = 0.5,
        min_noise: float | None = None,
        shared: bool | Literal["noise"] = False,
        noise_prior: Any = None,
    ) -> None:
        super().__init__()
        if not noise > 0 or not (min_noise is None or min_noise > 0):
            raise ValueError("noise and min_noise must be positive.")
        self.heteroscedastic, self.start, self.min_noise = heteroscedastic, noise, min_noise
        self.shared, self.is_random = shared, noise_prior is not None
        self.prior = None if noise_prior is None else _positive(noise_prior)
        if type(self) is Gaussian and not heteroscedastic:
            self.integrates = ("elbo", "weighted", "density")

    def build(self, dim: int) -> None:
        super().build(dim)
        self.num_outputs = dim * (1 + self.heteroscedastic)
        self.log_noise = nn.Parameter(torch.full((1 if self.shared else dim,), math.log(self.start) / 4))
        if self.is_random:
            self.log_doubt = nn.Parameter(torch.full_like(self.log_noise, -2.0))
        self.register_buffer("floor", torch.full((dim,), self.min_noise or LEAST_NOISE))

    def adapt(self, summary: Summary) -> None:
        super().adapt(summary)
        if self.shared is True and summary.std.any():
            self.spread.fill_(summary.std.square().mean().sqrt())
        self._set_floor(summary)

    def _set_floor(self, summary: Summary) -> None:
        if self.min_noise is None:
            ordered = summary.sample.double().sort(0).values
            gaps = ordered.diff(dim=0, prepend=ordered[:1])
            step = gaps.where(gaps > 0, torch.inf).amin(0) / self.spread
            step = step.min() if self.shared is True else step
            self.floor.copy_((step.clamp(max=1) / 12**0.5).clamp(min=LEAST_NOISE))

    def standardised(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The cells as the outputs model them, and the logarithm of that map's slope."""
        return (x - self.center) / self.spread, -self.spread.log()

    def noise(self, shift: Tensor | float = 0.0) -> Tensor:
        """The standardised noise scale. The factor lets it cross decades at the weights' learning rate."""
        return self.floor + (4 * self.log_noise + shift).exp()

    @contextmanager
    def sampled(self, name: str) -> Iterator[dict[str, Tensor]]:
        if self.prior is None:
            yield {}
            return
        noise = pyro.sample(
            qualified(name, "noise"), dist.Independent(self.prior._given().expand(self.log_noise.shape), 1)
        )
        with _reparametrize_module(self, values := {"log_noise": noise.log() / 4}):
            yield values

    def guide(self, name: str) -> None:
        if self.is_random:
            declare(qualified(name, "likelihood"), {"log_noise": self.log_noise, "log_doubt": self.log_doubt})
            pyro.sample(
                qualified(name, "noise"), dist.LogNormal(4 * self.log_noise, self.log_doubt.exp()).to_event(1)
            )

    def _standardised(self, loc: Tensor, scale: Tensor) -> Any:
        return dist.Normal(loc, scale)

    def forward(self, output: Tensor) -> Cells:
        loc = output[..., : self.dim]
        scale = self.noise(output[..., self.dim :].clamp(max=20)) if self.heteroscedastic else self.noise()
        return Cells(self._standardised(loc, scale), output.dtype, self.center, self.spread)

    def integrated(self, mean: Tensor, variance: Tensor, purpose: Purpose | None) -> Any:
        if not self.has_closed_form:
            return super().integrated(mean, variance, purpose)
        return Cells(noisy(mean, variance, self.noise(), purpose), mean.dtype, self.center, self.spread)


def _positive(prior: Any) -> GivenPrior:
    is_scalar = (
        isinstance(prior, torch.distributions.Distribution) and prior.batch_shape + prior.event_shape == ()
    )
    if not is_scalar or prior.support.check(torch.tensor([-1e-9, 1e-9, 1e9])).tolist() != [False, True, True]:
        raise ValueError(
            "noise_prior must be one distribution over all positive numbers, such as HalfNormal(1.0)."
        )
    return GivenPrior(prior)


class Unobserved(Likelihood):
    """The outputs themselves, in the units of the targets that the model started from."""

    def forward(self, output: Tensor) -> Cells:
        return Cells(dist.Delta(output), output.dtype, self.center, self.spread)


class StudentT(Gaussian):
    """Like `Gaussian`, with heavy tails. Each column learns its degrees of freedom, above 1, from ``df``."""

    def __init__(
        self,
        df: float = 5.0,
        heteroscedastic: bool = False,
        noise: float = 0.5,
        min_noise: float | None = None,
        noise_prior: Any = None,
    ) -> None:
        super().__init__(heteroscedastic, noise, min_noise, noise_prior=noise_prior)
        if not df > 1:
            raise ValueError(f"df must be above 1, not {df}.")
        self.start_df = df

    def build(self, dim: int) -> None:
        super().build(dim)
        excess = self.start_df - 1
        self.raw_df = nn.Parameter(torch.full((dim,), (excess + math.log(-math.expm1(-excess))) / 8))

    def adapt(self, summary: Summary) -> None:
        super().adapt(summary)
        # Outliers can own the mean and the standard deviation, but not the quantiles.
        sample = summary.sample.double()
        low, middle, high = sample.nanquantile(sample.new_tensor([0.1, 0.5, 0.9]), dim=0)
        self.center.copy_(middle.where(high > low, self.center))
        self.spread.copy_(((high - low) / 2.56).where(high > low, self.spread))
        self._set_floor(summary)

    def _standardised(self, loc: Tensor, scale: Tensor) -> Any:
        return dist.StudentT(1.001 + softplus(8 * self.raw_df), loc, scale)
