"""Looking into fitted models."""

from ppdeep.diagnostics.codes import Entropy, entropy, plot_marginals

__all__ = ["Entropy", "entropy", "plot_marginals"]
