"""The model families."""

from ppdeep.models.autoencoder import DenoisingAutoencoder
from ppdeep.models.dbm import DBM
from ppdeep.models.dbn import DBN
from ppdeep.models.ddm import DDM
from ppdeep.models.deep_gp import DeepGP
from ppdeep.models.density import LogDensity
from ppdeep.models.dlgm import DLGM
from ppdeep.models.gplvm import GPLVM, DeepGPLVM
from ppdeep.models.prediction import Prediction
from ppdeep.models.rbm import RBM
from ppdeep.models.saving import load
from ppdeep.models.sigmoid_belief_net import SigmoidBeliefNet

__all__ = [
    "DBM",
    "DBN",
    "DDM",
    "DLGM",
    "GPLVM",
    "RBM",
    "DeepGP",
    "DeepGPLVM",
    "DenoisingAutoencoder",
    "LogDensity",
    "Prediction",
    "SigmoidBeliefNet",
    "load",
]
