"""Discriminative fine-tuning of the models of a `GenerativeClassifier`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ppdeep import infer
from ppdeep.infer.particles import draw
from ppdeep.models import DDM, DLGM, DeepGPLVM
from ppdeep.models.gplvm_guides import FreeForm
from ppdeep.nn import sites
from ppdeep.runtime import forked, isolated, unvalidated

_RATE = 1e-3
_PARTICLES = 4
_CALIBRATION_ROWS = 5000


def check_tunable(model: Any) -> None:
    amortized = isinstance(model, DeepGPLVM) and not (
        isinstance(model.latents, FreeForm) or model._open_arguments()
    )
    if not (amortized or isinstance(model, DDM | DLGM)):
        raise ValueError(
            "fine_tune needs a density that is differentiable row by row: a DDM, a DLGM, or a GP-LVM with "
            "guide='amortized'."
        )


class _Contest(nn.Module):
    """log p(y | x) + weight · log p(x | y), with each log-density taken from its model's own program."""

    def __init__(self, models: Sequence[Any], log_priors: np.ndarray, weight: float) -> None:
        super().__init__()
        self.models: Any = nn.ModuleList(models)
        self.weight, like = weight, models[0].likelihood.blank
        self.log_priors = like.new_tensor(log_priors)
        self.temperature = 1.0

    @torch.no_grad()
    def calibrate(self, x: Tensor, y: Tensor) -> None:
        """Set the temperature at which some rows' labels are likeliest. It is never below 1."""
        chosen = torch.randperm(len(x), device="cpu")[:_CALIBRATION_ROWS]
        x, y = x[chosen].to(self.log_priors.device), y[chosen].to(self.log_priors.device)
        densities = torch.cat([self._densities(block) for block in x.split(256)])
        grid = torch.logspace(0, 3, 61, device=x.device)
        losses = [cross_entropy(densities / temperature + self.log_priors, y) for temperature in grid]
        self.temperature = grid[torch.stack(losses).argmin()].item()

    def _densities(self, x: Tensor) -> Tensor:
        with poutine.block():
            return torch.stack([_log_density(model, x) for model in self.models], 1)

    def model(self, x: Tensor, y: Tensor, *, num_data: int | None = None) -> None:
        densities = self._densities(x)
        sites.register("", contest=self)
        log_proba = (densities / self.temperature + self.log_priors).log_softmax(1)
        with sites.rows("", len(x), num_data, x.device):
            pyro.factor("label", (log_proba + self.weight * densities).gather(1, y[:, None])[:, 0])


def _log_density(model: Any, x: Tensor) -> Tensor:
    x = model.likelihood.noised(x) if model.likelihood.noised else x
    if isinstance(model, DDM):
        return model().log_prob_bound(x)
    with pyro.get_param_store().scope():  # the classes' parameters share their names
        particles = draw(model.model, model.guide, (x,), {}, _PARTICLES, purpose="density")
    return (particles.log_likelihood() - particles.log_ratio()).logsumexp(0)


def tune(
    models: Sequence[Any],
    log_priors: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    epochs: int,
    weight: float,
    seed: int,
) -> float:
    """Train the models in place, and return the temperature that goes with them."""
    contest = _Contest(models, log_priors, weight)
    data = torch.tensor(x, dtype=torch.float64), torch.tensor(y, dtype=torch.long)
    with isolated(contest, training=True), unvalidated(), forked(seed):
        contest.calibrate(*data)
        options: dict[str, Any] = {"optimizer": infer.adam(_RATE), "loss": infer.ELBO(), "batch_size": 256}
        infer.fit(
            contest.model, lambda *_, **__: None, data, epochs=epochs, distributed=False, seed=seed, **options
        )
        contest.calibrate(*data)
    return contest.temperature
