"""What all adapters share: reading X, seeding, and making and fitting a model."""

import copy
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from ppdeep.models import DLGM
from ppdeep.models.directed import Directed


class Adapter(BaseEstimator):
    """An estimator that leaves the work to ppdeep models."""

    fit_options: dict[str, Any] | None
    model_options: dict[str, Any] | None
    random_state: Any

    def __sklearn_is_fitted__(self) -> bool:
        # A refused fit has set n_features_in_ already.
        return hasattr(self, "model_") or hasattr(self, "models_")

    def _read(self, X: Any, *, reset: bool) -> Any:
        """An array of numbers; or a DataFrame as it is, since its column types are the model's business."""
        if reset:
            self._takes_frames = isinstance(X, pd.DataFrame)
        else:
            check_is_fitted(self)
        if self._takes_frames and isinstance(X, pd.DataFrame):
            return validate_data(self, X, reset=reset, skip_check_array=True)
        return validate_data(self, X, reset=reset, ensure_all_finite=self._finiteness(reset))

    def _finiteness(self, training: bool) -> bool | str:
        return "allow-nan" if self.__sklearn_tags__().input_tags.allow_nan else True

    def _draw_seed(self) -> np.random.RandomState:
        """Fix the seed of the fit and of all later answers, so that asking twice gives the same."""
        random = check_random_state(self.random_state)
        self._seed = int(random.randint(2**31))
        return random

    def _trained(self, model: Any, *arrays: Any, **changes: Any) -> Any:
        options = {"seed": self._seed} | (self.fit_options or {}) | changes
        # A loss and an optimiser keep state about the model that they have trained.
        options |= {key: copy.deepcopy(options[key]) for key in ("loss", "optimizer") if key in options}
        return model.fit(*arrays, **options)


class FamilyAdapter(Adapter):
    """An adapter whose ``model`` is any family of rows that has the ``_methods``, or a model to copy."""

    model: Any
    _usual: type = DLGM
    _methods: tuple[str, ...] = ("log_density", "sample")
    _role = "a density family"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = issubclass(self._family(), Directed)
        return tags

    def _finiteness(self, training: bool) -> bool | str:
        # A Boltzmann machine trains on complete rows, and answers for any.
        answers = not training and hasattr(self._family(), "impute")
        return "allow-nan" if answers else super()._finiteness(training)

    def _family(self) -> Any:
        given = self._usual if self.model is None else self.model
        return given if isinstance(given, type) else type(given)

    def _new_model(self, x: Any) -> Any:
        family = self._family()
        if not all(hasattr(family, method) for method in self._methods):
            raise ValueError(f"model must be {self._role} or a model of one, and {family.__name__} is not.")
        if not isinstance(self.model, family):
            return self._build(family, x, copy.deepcopy(self.model_options or {}))
        if self.model_options:
            raise ValueError(f"model_options need a family: pass model=ppdeep.{family.__name__}, uncalled.")
        return copy.deepcopy(self.model)

    def _build(self, family: Any, x: Any, options: dict[str, Any]) -> Any:
        return family.from_data(x, **options)


class DensityAdapter(FamilyAdapter):
    """An adapter that scores rows."""

    density_options: dict[str, Any] | None

    def _log_density(self, model: Any, x: Any) -> np.ndarray:
        options = {"seed": self._seed} | (self.density_options or {})
        return np.array(model.log_density(x, **options).values, float)
