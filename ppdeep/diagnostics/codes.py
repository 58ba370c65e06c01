"""How near a deep density model's codes are to independent draws from its marginal."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ppdeep.diagnostics.plots import axes
from ppdeep.distributions import supports
from ppdeep.distributions.deep_density import encode
from ppdeep.models import DDM

_MOST_ROWS = 20_000


@dataclass(frozen=True)
class Entropy:
    """H(x) = Σ_k H(z_k) - dependence + E log |det ∂f/∂z|, in nats.

    Attributes:
        marginals: H(z_k) for each unit, from the spacings of its codes.
        dependence: the KL from the codes' joint to the product of its marginals, as far as the correlations
            of their ranks show it. Dependence of other shapes goes unseen, so `total` errs high.
        log_jacobian: the mean of log |det ∂f/∂z|.
    """

    marginals: np.ndarray
    dependence: float
    log_jacobian: float

    @property
    def total(self) -> float:
        return float(self.marginals.sum()) - self.dependence + self.log_jacobian


def codes_of(model: DDM, x: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes on the whole line, and the encoder's log-determinants. Ties are broken as in training."""
    table = model._table(x)
    with model._running(0):
        rows = model.likelihood.noised(model._rows([table]).sample(_MOST_ROWS)[0])
        parts = [encode(model().layers, block) for block in rows.split(1024)]
    codes, log_det = (torch.cat(part).double().cpu() for part in zip(*parts, strict=True))
    return codes, log_det


def entropy(model: DDM, x: Any) -> Entropy:
    """Split the entropy of rows ``x`` by the model's codes. It reads at most 20,000 of them."""
    from scipy.stats import differential_entropy

    codes, log_det = codes_of(model, x)
    count, dim = codes.shape
    if count < max(10, dim + 2):
        raise ValueError(f"The entropy of {dim} columns needs at least {max(10, dim + 2)} rows.")
    onto = supports.onto(model.marginal.scalar().support)
    stretch = onto.log_abs_det_jacobian(codes, onto(codes)).mean(0)
    scores = torch.special.ndtri((codes.argsort(0).argsort(0).double() + 0.5) / count)
    # What the log-determinant of a correlation matrix comes to for independent columns.
    halves = (count - 1 - torch.arange(dim, dtype=torch.float64)) / 2
    by_chance = (halves.digamma() - halves[0].digamma()).sum()
    dependence = float(by_chance - torch.atleast_2d(scores.T.corrcoef()).logdet()) / 2
    marginals = differential_entropy(codes.numpy()) + stretch.numpy()
    return Entropy(marginals, max(0.0, dependence), -float(log_det.mean() + stretch.sum()))


def plot_marginals(model: DDM, x: Any, *, ax: Any = None) -> Any:
    """Plot the quantiles of each unit's codes against the marginal's, on the whole line; returns the axes."""
    codes, shares = codes_of(model, x)[0].numpy(), np.linspace(0.01, 0.99, 99)
    with model._running(0):
        drawn = model().free.sample((max(2000, 2**20 // model.dim),)).double().cpu().numpy()
    target, found = np.quantile(drawn, shares, axis=0), np.quantile(codes, shares, axis=0)
    ax = axes(ax, (4.5, 4.5))
    lines = ax.plot(target, found, color="tab:blue", linewidth=1, alpha=max(0.03, model.dim**-0.5))
    lines[0].set_label("a unit")
    ax.axline((target.mean(),) * 2, slope=1, color="black", linestyle="--", label="the target")
    ax.set(
        xlabel="quantile of the marginal", ylabel="quantile of the codes", title="Codes, on the whole line"
    )
    ax.legend()
    return ax
