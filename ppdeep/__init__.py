"""Deep density models for Pyro and GPyTorch."""

from ppdeep import distributions, infer, nn
from ppdeep.infer import SVI, fit
from ppdeep.models import (
    DBM,
    DBN,
    DLGM,
    GPLVM,
    RBM,
    DeepGP,
    DeepGPLVM,
    LogDensity,
    Prediction,
    SigmoidBeliefNet,
    load,
)

__version__ = "0.1.0"

__all__ = [
    "DBM",
    "DBN",
    "DLGM",
    "GPLVM",
    "RBM",
    "SVI",
    "DeepGP",
    "DeepGPLVM",
    "LogDensity",
    "Prediction",
    "SigmoidBeliefNet",
    "distributions",
    "fit",
    "infer",
    "load",
    "nn",
]
