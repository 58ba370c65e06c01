"""Layers that own parameters and return distributions."""

from ppdeep.nn.boltzmann import BoltzmannLayers
from ppdeep.nn.continuous import Gaussian, StudentT
from ppdeep.nn.discrete import Bernoulli, Categorical, GreyLevels, NegativeBinomial, Poisson
from ppdeep.nn.gp import Conditional, FeatureKernel, GPLayer
from ppdeep.nn.guides import DiagonalGuide, FlowGuide, FullGuide, Guide, LadderGuide, RankOneGuide
from ppdeep.nn.likelihood import Likelihood
from ppdeep.nn.mlp import MLP
from ppdeep.nn.priors import MixturePrior, NormalPrior, Prior, VampPrior

LIKELIHOODS: dict[str, type[Likelihood]] = {
    "gaussian": Gaussian,
    "student_t": StudentT,
    "bernoulli": Bernoulli,
    "categorical": Categorical,
    "poisson": Poisson,
    "negative_binomial": NegativeBinomial,
    "grey_levels": GreyLevels,
}

__all__ = [
    "MLP",
    "Bernoulli",
    "BoltzmannLayers",
    "Categorical",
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
    "MixturePrior",
    "NegativeBinomial",
    "NormalPrior",
    "Poisson",
    "Prior",
    "RankOneGuide",
    "StudentT",
    "VampPrior",
]
