"""The importance-sampling evaluator behind every directed model's densities and imputations."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ppdeep import cuda
from ppdeep.infer.batches import as_rows, is_blank
from ppdeep.infer.particles import Particles, draw, varies_by_particle
from ppdeep.infer.proposal import RowProposal, defended, rerun
from ppdeep.runtime import unvalidated

_CELLS = 2**22  # rows x particles x width in one chunk: small enough to stay in a CPU's last cache
_GLOBAL_DRAWS = 32

Statistic = Callable[[Particles], Tensor]


@dataclass
class Estimate:
    """For each row: log p(x), its standard error, and the effective number of samples behind it."""

    log_density: Tensor
    stderr: Tensor
    ess: Tensor
    mean: Tensor | None = None  # [N, ...]
    draws: Tensor | None = None  # [N, num_draws, ...]


@torch.no_grad()
def importance_sample(
    model: Callable,
    guide: Callable,
    data: Any,
    *,
    num_samples: int = 1000,
    prior_share: float = 0.0,
    refine: bool = False,
    mean_of: Statistic | None = None,
    draw_of: Statistic | None = None,
    num_draws: int = 0,
    width: int = 512,
) -> Estimate:
    """Estimate log p(x) for each row of ``data`` as log mean_k p(x, z_k) / q(z_k | x), in bounded memory.

    Rows lie in the program's plate ``rows``. Global sites are drawn from the guide and enter no weight.

    Args:
        data: an array or tensor, or a tuple of them; a few rows at a time become the program's arguments.
        prior_share: draw this share of the particles from the prior. That bounds the weights, whose variance
            is infinite under a narrow guide. The guide must be able to score any value of its sites.
        refine: fit a proposal to each row, where the guide alone would be poor.
        mean_of: a function of the particles, [K, N, ...], whose posterior mean to return.
        draw_of, num_draws: such a function, to return at ``num_draws`` resampled particles.
        width: the most numbers that the program holds for one particle of one row; it sizes the chunks.
    """
    if num_samples < 1:
        raise ValueError(f"num_samples must be at least 1, not {num_samples}.")
    rows = as_rows(data)
    from_prior = 0 if refine or prior_share * num_samples < 2 else int(prior_share * num_samples)
    with unvalidated():
        tally = _Tally(
            len(rows),
            rows.device,
            draw(model, guide, rows.take(slice(1)), {}, 1, purpose="density").shares_draws(),
        )
        room = max(64, cuda.room(_CELLS, rows.device) // width)
        for source, total in enumerate([num_samples - from_prior, from_prior][: 1 + bool(from_prior)]):
            most = min(room, math.ceil(total / _GLOBAL_DRAWS)) if tally.shared else max(64, room // len(rows))
            chunks = math.ceil(total / most)
            counts = [total // chunks + (chunk < total % chunks) for chunk in range(chunks)]
            size = max(1, room // max(counts[0], num_draws, 128 if refine else 1))
            tally.begin(counts)
            for block in (slice(start, start + size) for start in range(0, len(rows), size)):
                batch = rows.take(block)
                propose: Callable = partial(
                    defended, model, guide, batch, from_prior / num_samples, source == 1
                )
                if refine:
                    propose = RowProposal(model, guide, batch, is_blank(batch[-1])).sample
                for count in counts:
                    particles, log_weight = propose(count)
                    share, shares = tally.add(block, log_weight.double())
                    if mean_of:
                        tally.average(block, share, shares, mean_of(particles))
                    if draw_of:
                        tally.replace(
                            block, share, draw_of(_resample(model, particles, batch, shares, num_draws))
                        )
    return tally.result(num_samples)


def _resample(model: Callable, particles: Particles, batch: tuple, shares: Tensor, count: int) -> Particles:
    chosen = torch.multinomial(shares.T, count, replacement=True).T
    rows = torch.arange(chosen.shape[1], device=chosen.device)
    local = [site for site in particles.model.values() if varies_by_particle(site)]
    return rerun(model, particles, batch, {site["name"]: site["value"][chosen, rows] for site in local})


class _Tally:
    """Running sums over chunks of particles, kept apart for each source of particles."""

    def __init__(self, rows: int, device: torch.device, shared: bool) -> None:
        self.shared = shared  # if so, whole chunks are the independent units, not particles
        self.total, self.squares = torch.full((2, rows), -math.inf, dtype=torch.float64, device=device)
        self.sources: list[
            tuple[int, Tensor]
        ] = []  # the number of units; the log sums of them and their squares
        self.extras: dict[str, Tensor] = {}

    def begin(self, counts: list[int]) -> None:
        sums = self.total.new_full((2, len(self.total)), -math.inf)
        self.sources.append((len(counts) if self.shared else sum(counts), sums))

    def add(self, block: slice, log_weight: Tensor) -> tuple[Tensor, Tensor]:
        """Returns this chunk's share of all weight so far [N], and the shares within it [K, N]."""
        peak = log_weight.amax(0).nan_to_num(neginf=0)
        weights = (log_weight - peak).exp_()
        total, squares = weights.sum(0).log() + peak, weights.square().sum(0).log() + 2 * peak
        own = self.sources[-1][1]
        terms = total, squares, total, 2 * total if self.shared else squares
        for sums, term in zip((self.total, self.squares, *own), terms, strict=True):
            sums[block] = sums[block].logaddexp(term)
        return (total - self.total[block]).exp().nan_to_num(1.0), (weights / weights.sum(0)).nan_to_num(
            1 / len(weights)
        )

    def _extra(self, name: str, like: Tensor) -> Tensor:
        if name not in self.extras:
            self.extras[name] = like.new_zeros(len(self.total), *like.shape[1:])
        return self.extras[name]

    def average(self, block: slice, share: Tensor, shares: Tensor, values: Tensor) -> None:
        ones = (1,) * (values.dim() - 2)
        shares = shares.to(values.dtype).reshape(shares.shape + ones)
        mean = torch.where(shares > 0, shares * values, 0).sum(0)
        self._extra("mean", mean)[block].lerp_(mean, share.to(mean).reshape(-1, *ones))

    def replace(self, block: slice, share: Tensor, draws: Tensor) -> None:
        draws = draws.movedim(0, 1)
        taken = torch.rand(draws.shape[:2], device=draws.device) < share[:, None]
        taken = taken.reshape(taken.shape + (1,) * (draws.dim() - 2))
        kept = self._extra("draws", draws)
        kept[block] = torch.where(taken, draws, kept[block])

    def result(self, num_samples: int) -> Estimate:
        # The delta method: the error of log(mean) is the relative error of the mean.
        # The prior's few draws may all miss the posterior, and so hide the error that one hit would make.
        variance = torch.full_like(self.total, (len(self.sources) - 1) / num_samples**2)
        for units, (total, squares) in self.sources:
            spread = units * (squares - 2 * self.total).exp() - (2 * (total - self.total)).exp()
            variance += spread.clamp(min=0) / (units - 1) if units > 1 else math.inf
        ess = (2 * self.total - self.squares).exp()
        return Estimate(self.total - math.log(num_samples), variance.sqrt(), ess, **self.extras)
