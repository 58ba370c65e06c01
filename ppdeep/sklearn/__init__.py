"""scikit-learn adapters."""

from ppdeep.sklearn.classifier import GenerativeClassifier
from ppdeep.sklearn.deep_gp import DeepGPClassifier, DeepGPRegressor
from ppdeep.sklearn.density import DensityEstimator
from ppdeep.sklearn.imputer import Imputer

__all__ = ["DeepGPClassifier", "DeepGPRegressor", "DensityEstimator", "GenerativeClassifier", "Imputer"]
