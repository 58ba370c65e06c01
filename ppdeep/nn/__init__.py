"""Layers that own parameters and return distributions."""

from ppdeep.nn.boltzmann import BoltzmannLayers
from ppdeep.nn.continuous import Gaussian, StudentT
from ppdeep.nn.discrete import Bernoulli, Categorical, GreyLevels, NegativeBinomial, Poisson
from ppdeep.nn.gp import Conditional, FeatureKernel, GPLayer
from ppdeep.nn.guides import DiagonalGuide, FlowGuide, FullGuide, Guide, LadderGuide, RankOneGuide
from ppdeep.nn.likelihood import Likelihood
from ppdeep.nn.mixed import LIKELIHOODS, Mixed
from ppdeep.nn.mlp import MLP
from ppdeep.nn.priors import MixturePrior, NormalPrior, Prior, VampPrior
from ppdeep.nn.skewed import Censored, Ordinal, Warped

__all__ = [
    "LIKELIHOODS",
    "MLP",
    "Bernoulli",
    "BoltzmannLayers",
    "Categorical",
    "Censored",
    "Conditional",
    "DiagonalGuide",
    "FeatureKernel",
    "GPLayer",
    "FlowGuide",
    "FullGuide",
    "Gaussian",
    "GreyLevels",
    "Guide",
    "LadderGuide",
    "Likelihood",
    "Mixed",
    "MixturePrior",
    "NegativeBinomial",
    "NormalPrior",
    "Ordinal",
    "Poisson",
    "Prior",
    "RankOneGuide",
    "StudentT",
    "VampPrior",
    "Warped",
]
