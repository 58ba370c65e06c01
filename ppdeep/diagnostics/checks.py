"""The checks behind `diagnose`. Each gives a verdict, a figure, and what to try if it fails."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pyro.ops.stats import effective_sample_size, split_gelman_rubin
from torch import Tensor

from ppdeep.diagnostics.pareto import effective_share, pareto_khat
from ppdeep.distributions.boltzmann import LogPartition
from ppdeep.infer import History

KHAT = 0.7
_EVEN = 0.6  # weights with this effective share are harmless, whatever the shape of their tail


@dataclass(frozen=True)
class Check:
    """``ok`` is ``None`` if the check could not be made. ``advice`` is empty unless it failed."""

    ok: bool | None
    value: float
    finding: str
    advice: str = ""

    def __str__(self) -> str:
        return f"{self.finding} {self.advice}".strip()


def _verdict(ok: Any, value: Any, finding: str, advice: str) -> Check:
    return Check(bool(ok), float(value), finding, "" if ok else advice)


def skipped(reason: str) -> Check:
    return Check(None, math.nan, reason)


def convergence(history: History, dim: int, *, has_likelihood: bool = True) -> Check:
    """How much the last run gained in its second half, in nats a row."""
    advice = "Train for longer, or give no budget, so that the fit stops by itself."
    if not history.records:
        return Check(False, math.nan, "The model has no training history.", "Fit it.")
    if history.stopped in ("diverged", "interrupted"):
        more = "Lower the learning rate." if history.stopped == "diverged" else "Fit again: it will go on."
        return Check(False, math.nan, f"The last fit ended as {history.stopped}.", more)
    steps = np.array(history["step"])
    first = np.flatnonzero(np.diff(steps, prepend=np.inf) <= 0)[-1]
    if history.stopped == "converged":
        return Check(True, 0.0, f"Training stopped by itself after {steps[-1]:.0f} steps.")
    if steps.max() < 100:
        return Check(False, math.nan, f"Training took only {steps.max():.0f} steps.", advice)
    scores = np.array(history["validation"][first:])
    scores = scores[np.isfinite(scores)]
    if len(scores) >= 4:
        scores = np.minimum.accumulate(scores)  # the best state is the one that is kept
    elif has_likelihood and len(steps) - first >= 4:
        scores = np.array(history["loss"][first:])
    else:
        return skipped("The last run left too few likelihoods to show whether it had converged.")
    tenth, half = max(1, len(scores) // 10), (len(scores) - 1) // 2
    gain = scores[half : half + tenth].mean() - scores[-tenth:].mean()
    finding = f"The second half of training gained {gain:.2f} nats a row."
    return _verdict(gain < 0.1 * dim**0.5, gain, finding, f"It was still improving. {advice}")


def guide_of_rows(log_weights: Tensor) -> tuple[Check, Tensor]:
    """The share of rows whose weights [K, N] have a heavy tail, and each row's k-hat."""
    khat = pareto_khat(log_weights)
    share = ((khat > KHAT) & (effective_share(log_weights) < _EVEN)).double().mean()
    finding = f"The guide misses part of the posterior at {share:.0%} of the rows (median k-hat {khat.median():.2f})."
    advice = (
        "Their latents look surer than they are, and log_density is too low. Pass refine=True or more samples "
        "to it, or fit a richer guide by fit_guide(x, guide=...)."
    )
    return _verdict(share < 0.5, share, finding, advice), khat


def guide_of_globals(log_weights: Tensor) -> Check:
    """k-hat of log p - log q at draws [S] of the global sites."""
    khat = pareto_khat(log_weights)
    advice = (
        "The guide is no stand-in for the posterior: its spread and az.loo are unreliable, though predictions can "
        "still be good. A full covariance, fewer global latents, or NUTS would do better."
    )
    # k-hat is noisy: alone it passes a mean-field guide on collinear features, whose spread is 1, too often.
    spread = log_weights.std()
    finding = f"Over the latents that all rows share, k-hat is {khat:.2f}, and log p - log q varies by {spread:.2f}."
    return _verdict(spread < (0.75 if khat < KHAT else 0.3), khat, finding, advice)


def bound(log_weights: Tensor, group: int) -> float:
    """The importance-weighted bound with ``group`` particles, in nats a row."""
    groups = log_weights[: len(log_weights) // group * group].double().unflatten(0, (-1, group))
    return float(groups.logsumexp(1).mean()) - math.log(group)


def gap(log_weights: Tensor, group: int, amortised: float | None, dim: int) -> Check:
    total = bound(log_weights, len(log_weights)) - bound(log_weights, group)
    name = "ELBO" if group == 1 else f"{group}-sample bound"
    finding = f"The {name} lies {total:.2f} nats a row below the estimate from {len(log_weights)} samples"
    advice = "The model is being bent to suit its guide. Try a richer guide, or an importance-weighted loss."
    if amortised is not None:
        finding += f"; fitting the guide to single rows wins {amortised:.2f}"
        if amortised > total / 2:
            advice = "The encoder is what falls short. Train it further by fit_guide, or widen it."
    return _verdict(total < max(1.0, 0.25 * dim**0.5), total, f"{finding}.", advice)


def collapse(layers: dict[str, tuple[Tensor, Tensor]]) -> Check:
    """From each layer's variances [K]: of the posterior means across rows, and of the draws in all."""
    active = {name: (between > 0.01 * total) & (between > 0) for name, (between, total) in layers.items()}
    counts = ", ".join(f"{int(units.sum())} of {len(units)} in {name}" for name, units in active.items())
    dead = [name for name, units in active.items() if not units.any()]
    advice = (
        f"Nothing passes through {' and '.join(dead)}. Remove that layer; or, if the data has structure for it, "
        "try guide='ladder' or a loss with warmup=."
    )
    share = torch.cat(list(active.values())).double().mean()
    return _verdict(not dead, share, f"Units that tell rows apart: {counts}.", advice)


def randomised_ranks(draws: Tensor, truth: Tensor) -> Tensor:
    """Where the truth falls among draws [S, ...]: uniform on (0, 1) if they are calibrated, ties or not."""
    below, tied = (draws < truth).sum(0), (draws == truth).sum(0)
    return (below + torch.rand_like(truth, dtype=torch.float64) * (tied + 1)) / (len(draws) + 1)


def calibration(draws: Tensor, truth: Tensor, what: str) -> Check:
    """How many of the cells [N, D] that are not NaN lie in the central 90% of their draws."""
    seen = ~truth.isnan()
    if seen.sum() < 20:
        return skipped("There are too few cells to check calibration.")
    inside = ((randomised_ranks(draws, truth) - 0.5).abs() < 0.45) & seen
    cover = inside.sum() / seen.sum()
    error = (inside.sum(1) - cover * seen.sum(1)).norm() / seen.sum()  # the cells of a row go together
    advice = (
        "The model is too sure: it has overfitted, or these rows differ from the training rows. Try a smaller "
        "model, more data, or heavier tails."
        if cover < 0.9
        else "The model is too unsure. Train it further, or lower its floor on the noise."
    )
    ok = abs(cover - 0.9) < 0.03 + 2 * max(float(error), 0.3 / float(seen.sum()) ** 0.5)
    return _verdict(ok, cover, f"90% intervals cover {cover:.0%} of the {what}.", advice)


def chains(values: Tensor, kind: str, advice: str, divergences: int = 0) -> Check:
    """Split r-hat and ESS, at their worst over the statistics [chains, draws, K] that vary."""
    values = values.double()[..., values.flatten(0, 1).std(0) > 0]
    if not values.numel() or values.shape[1] < 8:
        return skipped(f"The {kind} chains are too short, or never move.")
    rhat = split_gelman_rubin(values).nan_to_num(math.inf, math.inf).max()
    ess = effective_sample_size(values).nan_to_num(0).abs().min()
    finding = (
        f"Over the {kind} chains ({len(values)}), r-hat is at most {rhat:.2f} and the ESS at least {ess:.0f}"
    )
    finding += f", with {divergences} divergences." if divergences else "."
    return _verdict(rhat < 1.05 and ess > 100 and not divergences, rhat, finding, advice)


def annealing(log_z: LogPartition) -> Check:
    if not log_z.num_temperatures:
        return Check(True, 0.0, "log Z is an exact sum.")
    finding = f"log Z is {log_z.forward:.2f} by forward annealing and {log_z.reverse:.2f} in reverse."
    advice = (
        "All densities share that doubt. Pass ais=ppdeep.infer.AIS(max_temperatures=...) for a longer run."
    )
    return _verdict(log_z.agreed, abs(log_z.forward - log_z.reverse), finding, advice)
