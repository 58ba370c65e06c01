"""Filling missing cells from a model of whole rows."""

from typing import Any, Self

from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags

from ppdeep.sklearn.base import FamilyAdapter


class Imputer(OneToOneFeatureMixin, TransformerMixin, FamilyAdapter):
    """Gives each missing cell its posterior mean. A DataFrame comes back as one, with its index and types.

    Args:
        model: a family that has ``impute``, or a model to copy; by default `DLGM`.
        model_options, fit_options: for the family's ``from_data`` and the model's ``fit``.
        sample_posterior: fill each row with one joint draw, in place of the means.
        num_particles: importance samples for each row with missing cells.
        random_state: seeds the fit and the imputations.

    Attributes:
        model_: the fitted model.
    """

    _methods = ("impute",)
    _role = "a family that imputes"

    def __init__(
        self,
        model: Any = None,
        *,
        model_options: dict[str, Any] | None = None,
        fit_options: dict[str, Any] | None = None,
        sample_posterior: bool = False,
        num_particles: int = 256,
        random_state: Any = None,
    ) -> None:
        self.model, self.model_options, self.fit_options = model, model_options, fit_options
        self.sample_posterior, self.num_particles = sample_posterior, num_particles
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        x = self._read(X, reset=True)
        self._draw_seed()
        self.model_ = self._trained(self._new_model(x), x)
        return self

    def transform(self, X: Any) -> Any:
        x, options = self._read(X, reset=False), {"num_particles": self.num_particles, "seed": self._seed}
        if self.sample_posterior:
            return self.model_.impute(x, num_samples=1, **options)[0]
        return self.model_.impute(x, **options)
