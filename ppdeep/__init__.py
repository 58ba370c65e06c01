"""Deep density models for Pyro and GPyTorch."""

import importlib
from typing import Any

from ppdeep import diagnostics, distributed, distributions, infer, nn
from ppdeep.diagnostics import compare, diagnose, to_arviz
from ppdeep.infer import SVI, fit
from ppdeep.models import (
    DBM,
    DBN,
    DDM,
    DLGM,
    GPLVM,
    RBM,
    DeepGP,
    DeepGPLVM,
    DenoisingAutoencoder,
    LogDensity,
    Prediction,
    SigmoidBeliefNet,
    load,
)

__version__ = "0.1.0"

__all__ = [
    "DBM",
    "DBN",
    "DDM",
    "DLGM",
    "GPLVM",
    "RBM",
    "SVI",
    "DeepGP",
    "DeepGPLVM",
    "DenoisingAutoencoder",
    "LogDensity",
    "Prediction",
    "SigmoidBeliefNet",
    "compare",
    "diagnose",
    "diagnostics",
    "distributed",
    "distributions",
    "fit",
    "infer",
    "load",
    "nn",
    "to_arviz",
]


def __getattr__(name: str) -> Any:
    if name == "sklearn":  # imported at first use, as scikit-learn takes most of a second
        return importlib.import_module("ppdeep.sklearn")
    raise AttributeError(f"module 'ppdeep' has no attribute {name!r}")
