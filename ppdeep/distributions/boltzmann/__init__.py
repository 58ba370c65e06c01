"""Boltzmann machines: their units, sums, Gibbs chains, annealing and distributions."""

from ppdeep.distributions.boltzmann.annealing import AIS, AISWarning, LogPartition
from ppdeep.distributions.boltzmann.distribution import (
    Boltzmann,
    DeepBoltzmann,
    LabelledBoltzmann,
    RestrictedBoltzmann,
)
from ppdeep.distributions.boltzmann.gibbs import Gibbs
from ppdeep.distributions.boltzmann.machine import Machine

__all__ = [
    "AIS",
    "AISWarning",
    "Boltzmann",
    "DeepBoltzmann",
    "Gibbs",
    "LabelledBoltzmann",
    "LogPartition",
    "Machine",
    "RestrictedBoltzmann",
]
