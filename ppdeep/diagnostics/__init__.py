"""Looking into fitted models: ArviZ export, checks, comparison and plots."""

from ppdeep.diagnostics.checks import Check
from ppdeep.diagnostics.codes import Entropy, entropy, plot_marginals
from ppdeep.diagnostics.comparison import compare
from ppdeep.diagnostics.diagnosis import Diagnosis, diagnose
from ppdeep.diagnostics.export import ExportWarning, to_arviz
from ppdeep.diagnostics.pareto import pareto_khat
from ppdeep.diagnostics.plots import (
    plot_comparison,
    plot_density,
    plot_history,
    plot_imputations,
    plot_latents,
    plot_predictions,
    plot_ranks,
    plot_relevances,
    plot_samples,
)
from ppdeep.diagnostics.simulation import Ranks, simulate_ranks

__all__ = [
    "Check",
    "Diagnosis",
    "Entropy",
    "ExportWarning",
    "Ranks",
    "compare",
    "diagnose",
    "entropy",
    "pareto_khat",
    "plot_comparison",
    "plot_density",
    "plot_history",
    "plot_imputations",
    "plot_latents",
    "plot_marginals",
    "plot_predictions",
    "plot_ranks",
    "plot_relevances",
    "plot_samples",
    "simulate_ranks",
    "to_arviz",
]
