"""When the learning rate falls, and when a fit ends."""

import math
from collections.abc import Callable
from dataclasses import dataclass

# The factor on the learning rate, from the number of steps taken and the share of the budget spent.
Schedule = Callable[[int, float], float]


def _linear(step: int, spent: float) -> float:
    return min(1.0, (step + 1) / 20, (1 - spent) / 0.8)


def _cosine(step: int, spent: float) -> float:
    return min(1.0, (step + 1) / 20) * (1 + math.cos(math.pi * spent)) / 2


SCHEDULES: dict[str, Schedule] = {"linear": _linear, "cosine": _cosine, "constant": lambda step, spent: 1.0}


@dataclass
class Plateau:
    """Cuts the rate to a quarter when the score stalls, and ends the fit when a cut no longer helps."""

    best: float = math.inf
    mark: float = math.inf  # the last score that was better by enough to count as progress
    marked_step: int = 0
    stale_scores: int = 0
    mark_at_cut: float = math.inf
    cuts: int = 0
    converged: bool = False

    @property
    def rate(self) -> float:
        return 0.25**self.cuts

    def observe(self, score: float, step: int, patience: int, num_rows: int, is_noisy: bool = False) -> bool:
        """Take a score in nats a row; returns whether the rate was cut."""
        self.best = min(self.best, score)
        self.stale_scores += 1
        # A gain far below the sampling error of a mean over the rows is not worth waiting for.
        if score < self.mark - max(1e-3, 0.3 / num_rows**0.5):
            self.mark, self.marked_step, self.stale_scores = score, step, 0
        # Progress slows as a fit goes on, so patience grows with it.
        if self.stale_scores < 3 or step - self.marked_step < max(patience, step // 10):
            return False
        # A noisy score can set a lucky mark that one cut does not beat.
        self.converged = self.cuts == 3 or (self.cuts > is_noisy and self.mark == self.mark_at_cut)
        self.cuts, self.mark_at_cut, self.marked_step, self.stale_scores = self.cuts + 1, self.mark, step, 0
        return True
