"""Pyro distributions. They hold tensors and own no parameters."""

from ppdeep.distributions.autoregressive import AutoregressiveBits
from ppdeep.distributions.belief import BeliefNet
from ppdeep.distributions.boltzmann import Boltzmann, DeepBoltzmann, LabelledBoltzmann, RestrictedBoltzmann
from ppdeep.distributions.cells import Bits, Cells
from ppdeep.distributions.coupling import CouplingFlow
from ppdeep.distributions.deep_density import DeepDensity, LogitBeta
from ppdeep.distributions.discretized import DiscretizedLogistic
from ppdeep.distributions.full import FullNormal
from ppdeep.distributions.mixture import DiagonalMixture
from ppdeep.distributions.rank_one import RankOneNormal

__all__ = [
    "AutoregressiveBits",
    "BeliefNet",
    "Bits",
    "Boltzmann",
    "Cells",
    "CouplingFlow",
    "DeepBoltzmann",
    "DeepDensity",
    "DiagonalMixture",
    "DiscretizedLogistic",
    "FullNormal",
    "LabelledBoltzmann",
    "LogitBeta",
    "RankOneNormal",
    "RestrictedBoltzmann",
]
