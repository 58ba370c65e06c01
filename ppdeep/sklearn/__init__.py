"""scikit-learn adapters."""

from ppdeep.sklearn.classifier import GenerativeClassifier

__all__ = ["GenerativeClassifier"]
