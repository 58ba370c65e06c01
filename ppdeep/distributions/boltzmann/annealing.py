"""Annealed importance sampling (Neal 2001), forward and in reverse (Burda, Grosse and Salakhutdinov 2015)."""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppdeep import files
from ppdeep.distributions.boltzmann.gibbs import Gibbs
from ppdeep.distributions.boltzmann.machine import MOST_STATES, Machine, State
from ppdeep.runtime import LOCK, forked
from ppdeep.team import Team

_STRETCHES = 25  # of the path, each with its own spacing of temperatures
_CHAINS_A_START = 4
_REMEMBERED = 16


class AISWarning(UserWarning):
    """The budget ended before the forward and reverse estimates of log Z agreed."""


@dataclass(frozen=True)
class LogPartition:
    """log Z, in nats.

    Attributes:
        value: the larger of ``forward`` and ``reverse``, which gives the lower density; or a mean-field
            bound, if that shows that both have missed a mode.
        stderr: the larger of their standard errors, combined with half of their gap.
        num_temperatures: 0 for an exact sum.
        agreed: whether the estimates came within the tolerance before the budget ended.
        least: that mean-field bound.
    """

    value: float
    stderr: float
    forward: float
    reverse: float
    num_temperatures: int = 0
    agreed: bool = True
    least: float = field(default=-math.inf, repr=False)


def independent(machine: Machine, means: State) -> Machine:
    """The machine without weights whose layers have these means."""
    units, biases = zip(*(u.independent(means[i]) for i, u in enumerate(machine.units)), strict=True)
    return Machine(units, biases)


def _log_weights(chains: Gibbs, betas: np.ndarray) -> Tensor:
    """Lead the chains along ``betas``; returns what each stretch of the way adds to their log weights."""
    total = torch.zeros_like(chains.log_ratio(), dtype=torch.float64)

    def step(beta: Any, rise: Any) -> None:
        total.add_(rise * chains.log_ratio().double())
        chains.step(beta)

    count, sums = len(betas) - 1, [total.clone()]
    ends = {stretch[-1] for stretch in np.array_split(np.arange(count), min(_STRETCHES, count))}
    for position in chains.repeat(step, np.stack([betas[1:], np.diff(betas)], 1).tolist()):
        if position in ends:
            sums.append(total.clone())
    return torch.stack(sums).diff(dim=0)


def _from_base(machine: Machine, base: Machine, count: int) -> Gibbs:
    return Gibbs(machine, base.draw(dict(enumerate(base.biases)), (count, *machine.batch_shape)), base)


@torch.no_grad()
def anneal(machine: Machine, base: Machine, count: int, num_temperatures: int) -> State:
    """``count`` chains, led from the base to the machine."""
    chains = _from_base(machine, base, count)
    betas = np.linspace(0, 1, num_temperatures + 1)[1:, None].tolist()
    for _ in chains.repeat(chains.step, betas):
        pass
    return chains.state


@torch.no_grad()
def annealed_log_weights(machine: Machine, base: Machine, count: int, num_temperatures: int) -> Tensor:
    """One for each of ``count`` such chains. Their exponentials have the mean Z."""
    betas = np.linspace(0, 1, num_temperatures + 1)
    return _log_weights(_from_base(machine, base, count), betas).sum(0) + base.log_sum()


def least_log_z(machine: Machine, base: Machine, count: int = 64) -> float:
    """The best mean-field bound on log Z, from starts that range from all units off to all on.

    Training can leave a narrow, heavy mode far from the data, which short annealing misses in both directions.
    """
    shifts = torch.linspace(-8, 8, count, device=base.biases[0].device).to(base.biases[0])[:, None]
    even = base.draw({i: base.biases[i] + shifts for i in base.side(0)})
    fields = machine.mean_field({i: machine.field(i, even).sigmoid() for i in machine.side(1)}, 20)
    return float(machine.mean_field_bound({i: fields[i] for i in machine.side(1)}).max())


def log_mean(log_weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The log of the weights' mean along the first dimension, its standard error, and the effective count."""
    count = len(log_weights)
    ess = 1 / log_weights.softmax(0).square().sum(0)
    stderr = ((count / ess - 1).clamp(min=0) / (count - 1)).sqrt().nan_to_num(math.inf, math.inf)
    return log_weights.logsumexp(0) - math.log(count), stderr, ess


@dataclass(frozen=True)
class AIS:
    """How to find log Z: by an exact sum if one side is small, and otherwise by annealing both ways.

    Each round has four times the temperatures of the last, spaced by where that one's weights varied most.

    Args:
        num_chains: in each direction.
        tolerance: stop once the two estimates, and their standard errors, are within this many nats.
        min_temperatures, max_temperatures: of the first round, and of the last that may be run.
        max_states: the most terms of an exact sum.
        distributed: divide the chains among the processes of the default group, which must all make the call.
    """

    num_chains: int = 128
    tolerance: float = 0.2
    min_temperatures: int = 250
    max_temperatures: int = 16_000
    max_states: int = MOST_STATES
    seed: int = 0
    distributed: bool = False

    def __post_init__(self) -> None:
        if self.num_chains < 2 * _CHAINS_A_START or min(self.min_temperatures, self.max_temperatures) < 1:
            raise ValueError(f"AIS needs at least {2 * _CHAINS_A_START} chains and one temperature.")

    @torch.no_grad()
    def __call__(self, machine: Machine, base: Callable[[], Machine], starts: Tensor | None) -> LogPartition:
        """Results are remembered by the machine's values, so none outlives the weights that it belongs to.

        Args:
            starts: typical values of the lowest layer, where reverse chains begin. Without them they
                begin where the forward ones end, and cannot find a mode that those missed.
        """
        held = [*machine.tensors(), *([] if starts is None else [starts])]
        settings = f"{self} {machine.biases[0].device} {[type(units).__name__ for units in machine.units]}"
        key = files.digest(settings, {str(i): t.detach().cpu().contiguous() for i, t in enumerate(held)})
        with LOCK, forked(self.seed):
            if not all(Team.of(self.distributed).gather(key in _known)):
                if machine.num_states <= self.max_states:
                    value = float(machine.log_sum())
                    _known[key] = LogPartition(value, 0.0, value, value)
                else:
                    team, independent_units = Team.of(self.distributed), base()
                    with forked(team.seed(self.seed) if team.rank else None):
                        _known[key] = self._estimate(machine, independent_units, starts, team)
            _known.move_to_end(key)
            while len(_known) > _REMEMBERED:
                _known.popitem(last=False)
            return _known[key]

    def _estimate(self, machine: Machine, base: Machine, starts: Tensor | None, team: Team) -> LogPartition:
        betas = np.linspace(0, 1, min(self.min_temperatures, self.max_temperatures) + 1)
        least = team.first(least_log_z(machine, base))
        while True:
            chains = _from_base(machine, base, math.ceil(self.num_chains / team.size))
            ahead = team.joined(_log_weights(chains, betas), 1)
            forward, forward_error, _ = log_mean(ahead.sum(0))
            begin = chains.state[0] if starts is None else starts
            reverse, reverse_error, back = self._reverse(machine, base, begin, betas, team)
            both = [float(estimate + base.log_sum()) for estimate in (forward, reverse)]
            value = max(*both, least)
            gap, error = value - min(both), float(forward_error.maximum(reverse_error))
            count = len(betas) - 1
            agreed = not max(gap, error) > self.tolerance
            if agreed or count >= self.max_temperatures:
                return LogPartition(value, math.hypot(error, gap / 2), both[0], both[1], count, agreed, least)
            betas = _respaced(
                betas, ahead.var(1) + back.var(1).flip(0), min(4 * count, self.max_temperatures)
            )

    def _reverse(
        self, machine: Machine, base: Machine, starts: Tensor, betas: np.ndarray, team: Team
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each start's own estimate counts alike: pooling the weights would hide a start in a missed mode."""
        groups = math.ceil(self.num_chains // _CHAINS_A_START / team.size)
        own = torch.arange(groups, device=starts.device) * team.size + team.rank
        x = starts[own * len(starts) // (groups * team.size)].repeat(_CHAINS_A_START, 1)
        upper = machine.given(x)[0]
        above = anneal(upper, Machine(base.units[1:], base.biases[1:]), 1, 100 if upper.weights else 1)
        chains = Gibbs(machine, {0: x} | {i + 1: state[0] for i, state in above.items()}, base)
        stretches = _log_weights(chains, betas[::-1])
        estimates = team.joined(-log_mean(stretches.sum(0).view(_CHAINS_A_START, groups))[0], 0)
        return estimates.mean(), estimates.std() / len(estimates) ** 0.5, team.joined(stretches, 1)


_known: OrderedDict[str, LogPartition] = OrderedDict()


def _respaced(betas: np.ndarray, variances: Tensor, count: int) -> np.ndarray:
    """A stretch's variance falls as 1 / its steps, so the total is least with steps ∝ √(variance · steps)."""
    steps = np.array([len(part) for part in np.array_split(betas[1:], len(variances))])
    shares = np.sqrt(variances.cpu().numpy() * steps) + 1e-12
    marks = np.r_[0, np.cumsum(shares + 0.1 * shares.mean())]
    return np.interp(np.linspace(0, marks[-1], count + 1), marks, betas[np.r_[0, np.cumsum(steps)]])
