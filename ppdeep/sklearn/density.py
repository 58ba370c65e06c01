"""Any density family as a scikit-learn density estimator."""

from typing import Any, Self

import numpy as np
from sklearn.base import DensityMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from ppdeep.sklearn.base import DensityAdapter


class DensityEstimator(DensityMixin, DensityAdapter):
    """Normalised log p(x), and new rows, as from ``GaussianMixture``.

    Args:
        model: a family, such as ``ppdeep.DDM``, or a model to copy; by default `DLGM`.
        model_options: for the family's ``from_data``.
        fit_options, density_options: for the model's ``fit`` and ``log_density``.
        random_state: seeds the fit and the scores.

    Attributes:
        model_: the fitted model.
    """

    def __init__(
        self,
        model: Any = None,
        *,
        model_options: dict[str, Any] | None = None,
        fit_options: dict[str, Any] | None = None,
        density_options: dict[str, Any] | None = None,
        random_state: Any = None,
    ) -> None:
        self.model, self.model_options, self.fit_options = model, model_options, fit_options
        self.density_options, self.random_state = density_options, random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        x = self._read(X, reset=True)
        self._draw_seed()
        self.model_ = self._trained(self._new_model(x), x)
        return self

    def score_samples(self, X: Any) -> np.ndarray:
        """log p(x) for each row. ``model_.log_density`` also gives its kind and its error."""
        x = self._read(X, reset=False)
        return self._log_density(self.model_, x)

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log-density of a row."""
        return float(self.score_samples(X).mean())

    def sample(self, n_samples: int = 1, random_state: Any = None) -> Any:
        """New rows, held as the training data was. Without a ``random_state`` each call gives other ones."""
        check_is_fitted(self)
        return self.model_.sample(n_samples, seed=check_random_state(random_state).randint(2**31))
