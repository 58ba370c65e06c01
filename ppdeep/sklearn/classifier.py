"""Classifying by Bayes' rule, with a density for each class."""

import copy
from typing import Any, Self

import numpy as np
from scipy.special import log_softmax
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from ppdeep.data import is_binary
from ppdeep.models import DDM
from ppdeep.nn.likelihood import Summary
from ppdeep.sklearn.base import DensityAdapter
from ppdeep.sklearn.tuning import check_tunable, tune


class GenerativeClassifier(ClassifierMixin, DensityAdapter):
    """p(class | x) ∝ p(class) p(x | class), with one ppdeep model fitted to each class.

    Args:
        model: a family, such as ``ppdeep.GPLVM``, or a model to copy for each class; by default `DDM`.
        model_options: for the family's constructor.
        fit_options, density_options: for each model's ``fit`` and ``log_density``.
        priors: the classes' probabilities; by default their shares of the training rows.
        reject: the share of each class's own rows to call unexplained. Thresholds are set on a fifth of
            the rows, which the models then do not train on.
        reject_label: what `predict` gives for a row that no class explains.
        fine_tune: epochs of discriminative training, of all the models together.
        generative_weight: how much the densities count in those epochs, beside the labels.
        random_state: seeds the fits and any sampling.

    Attributes:
        models_: the model of each class in ``classes_``.
        thresholds_: the log-density below which each class does not explain a row.
        temperature_: what log-densities are divided by in Bayes' rule; 1 unless they were fine-tuned.
    """

    _usual = DDM

    def __init__(
        self,
        model: Any = None,
        *,
        model_options: dict[str, Any] | None = None,
        fit_options: dict[str, Any] | None = None,
        density_options: dict[str, Any] | None = None,
        priors: Any = None,
        reject: float = 0.0,
        reject_label: Any = -1,
        fine_tune: int = 0,
        generative_weight: float = 0.01,
        random_state: Any = None,
    ) -> None:
        self.model, self.model_options = model, model_options
        self.fit_options, self.density_options = fit_options, density_options
        self.priors, self.reject, self.reject_label = priors, reject, reject_label
        self.fine_tune, self.generative_weight, self.random_state = fine_tune, generative_weight, random_state

    def _build(self, family: Any, x: Any, options: dict[str, Any]) -> Any:
        # The likelihood follows all the rows, so that it is the same for each class; the start does not.
        return family(x.shape[1], **family._suggested(is_binary(x)) | options)

    def fit(self, X: Any, y: Any) -> Self:
        x, y = validate_data(self, X, y, ensure_all_finite=self._finiteness(True))
        check_classification_targets(y)
        self.classes_, codes, counts = np.unique(y, return_inverse=True, return_counts=True)
        template = self._new_model(x)
        self._check(counts, template)
        priors = counts if self.priors is None else np.asarray(self.priors, float)
        self.class_log_prior_ = np.log(priors / priors.sum())
        random, held = self._draw_seed(), np.zeros(len(x), bool)
        for code, count in enumerate(counts) if self.reject else ():
            held[random.choice(np.flatnonzero(codes == code), count // 5, replace=False)] = True
        pooled = template._summaries(template._batches([x])[0])[0]
        self.models_ = [
            self._fitted(copy.deepcopy(template), x[(codes == code) & ~held], code, pooled)
            for code in range(len(counts))
        ]
        self.temperature_ = 1.0
        if self.fine_tune:
            settings = self.fine_tune, self.generative_weight, self._seed
            self.temperature_ = tune(self.models_, np.log(counts / len(x)), x[~held], codes[~held], *settings)
        self.thresholds_ = np.full(len(counts), -np.inf)
        for code, model in enumerate(self.models_) if self.reject else ():
            # With n rows held out, the k-th lowest leaves k / (n + 1) of new rows below it.
            own = self._log_density(model, x[(codes == code) & held])
            self.thresholds_[code] = np.quantile(own, self.reject, method="weibull")
        return self

    def _fitted(self, model: Any, x: np.ndarray, code: int, pooled: Summary) -> Any:
        given = self.fit_options or {}
        own = {"seed": given.get("seed", self._seed + code)}
        if given.get("checkpoint"):
            own["checkpoint"] = f"{given['checkpoint']}.class{code}"
        try:
            # With a resolution of its own, a class in which a column is constant would win on that alone.
            return self._trained(model if model.formats else model._started_on([x], pooled), x, **own)
        except ValueError as error:
            raise ValueError(f"Among the rows of class {self.classes_.tolist()[code]!r}: {error}") from error

    def _check(self, counts: np.ndarray, model: Any) -> None:
        if self.priors is not None and (np.shape(self.priors) != counts.shape or not np.min(self.priors) > 0):
            raise ValueError(f"priors must be {len(counts)} positive numbers, one for each class.")
        if not 0 <= self.reject < 1:
            raise ValueError(f"reject must be a share below 1, not {self.reject}.")
        if 0 < self.reject < (least := 1 / (counts.min() // 5 + 1)):
            raise ValueError(f"With {counts.min()} rows in a class, reject cannot be set below {least:.3g}.")
        if self.reject and self.reject_label in self.classes_.tolist():
            raise ValueError(f"reject_label={self.reject_label!r} is one of the classes. Choose another.")
        if self.fine_tune:
            check_tunable(model)

    def class_log_density(self, X: Any) -> np.ndarray:
        """log p(x | class), [N, C]."""
        check_is_fitted(self)
        x = validate_data(self, X, reset=False, ensure_all_finite=self._finiteness(False))
        return np.stack([self._log_density(model, x) for model in self.models_], 1)

    def _log_proba(self, densities: np.ndarray) -> np.ndarray:
        return log_softmax(densities / self.temperature_ + self.class_log_prior_, 1)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        return self._log_proba(self.class_log_density(X))

    def predict_proba(self, X: Any) -> np.ndarray:
        return np.exp(self.predict_log_proba(X))

    def score_samples(self, X: Any) -> np.ndarray:
        """log p(x) under the mixture of all classes."""
        return np.logaddexp.reduce(self.class_log_density(X) + self.class_log_prior_, 1)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class, or ``reject_label`` for a row below every class's threshold."""
        densities = self.class_log_density(X)
        labels = self.classes_[self._log_proba(densities).argmax(1)]
        if not self.reject:
            return labels
        alike = isinstance(self.reject_label, int | float) and labels.dtype.kind in "iuf"
        labels = labels.astype(np.result_type(labels, np.asarray(self.reject_label)) if alike else object)
        labels[(densities < self.thresholds_).all(1)] = self.reject_label
        return labels
