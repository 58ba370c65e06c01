"""`DeepGP` as a scikit-learn regressor and classifier."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_consistent_length, column_or_1d

from ppdeep.models import DeepGP, Prediction
from ppdeep.nn import Categorical
from ppdeep.sklearn.base import Adapter


class _DeepGPAdapter(Adapter):
    def __init__(
        self,
        hidden_dims: int | Sequence[int] | None = None,
        *,
        num_inducing: int = 128,
        kernel: Any = "rbf",
        model_options: dict[str, Any] | None = None,
        fit_options: dict[str, Any] | None = None,
        num_samples: int = 64,
        random_state: Any = None,
    ) -> None:
        self.hidden_dims, self.num_inducing, self.kernel = hidden_dims, num_inducing, kernel
        self.model_options, self.fit_options = model_options, fit_options
        self.num_samples, self.random_state = num_samples, random_state

    def _targets(self, y: Any, dtype: Any) -> np.ndarray:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        return check_array(y, dtype=dtype, ensure_2d=False, input_name="y", estimator=self)

    def _fit(self, x: Any, y: np.ndarray, likelihood: Any) -> None:
        check_consistent_length(x, y)
        self._draw_seed()
        options = {key: getattr(self, key) for key in ("hidden_dims", "num_inducing", "kernel")}
        if twice := options.keys() & (self.model_options or {}).keys():
            raise ValueError(f"Give {min(twice)} as a parameter of its own, and not in model_options.")
        options |= {"likelihood": likelihood} | copy.deepcopy(self.model_options or {})
        self.model_ = self._trained(DeepGP.from_data(x, y, **options), x, y)

    def _prediction(self, X: Any) -> Prediction:
        x = self._read(X, reset=False)
        return self.model_.predict(x, num_samples=self.num_samples, seed=self._seed)


class DeepGPRegressor(MultiOutputMixin, RegressorMixin, _DeepGPAdapter):
    """Regression on one target or several, which share the hidden layers.

    Args:
        hidden_dims, num_inducing, kernel: as for `DeepGP`.
        model_options: its other arguments, such as ``likelihood`` or ``latent_inputs``.
        fit_options: for its ``fit``.
        num_samples: draws through the layers, for each prediction.
        random_state: seeds the fit and the predictions.

    Attributes:
        model_: the fitted `DeepGP`, whose ``predict`` gives quantiles and densities too.
    """

    def fit(self, X: Any, y: Any) -> Self:
        x, y = self._read(X, reset=True), self._targets(y, np.float64)
        self._fit(x, y, "gaussian")
        self._target_shape = y.shape[1:]
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean, shaped as y was; with ``return_std``, also its spread, noise included."""
        prediction = self._prediction(X)
        mean, std = (
            np.array(moment, float).reshape(-1, *self._target_shape)
            for moment in (prediction.mean, prediction.stddev)
        )
        return (mean, std) if return_std else mean


class DeepGPClassifier(ClassifierMixin, _DeepGPAdapter):
    """Classification with any labels: a Bernoulli likelihood for two classes, and a softmax for more.

    The arguments are those of `DeepGPRegressor`.

    Attributes:
        model_: the fitted `DeepGP`, whose targets are positions in ``classes_``.
    """

    def fit(self, X: Any, y: Any) -> Self:
        x, y = self._read(X, reset=True), column_or_1d(self._targets(y, None), warn=True)
        check_classification_targets(y)
        classes, codes = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(
                f"y holds only one class, {classes.tolist()[0]!r}; a classifier needs two or more."
            )
        self._fit(x, codes, "bernoulli" if len(classes) == 2 else Categorical(len(classes)))
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each class's probability, [N, C], in the order of ``classes_``."""
        probs = np.array(self._prediction(X).probs, float)
        probs = np.stack([1 - probs, probs], 1) if probs.ndim == 1 else probs
        return probs / probs.sum(
            1, keepdims=True
        )  # the model's float32 sums miss 1 by more than metrics allow

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]
