"""Inference for any Pyro program: losses, the fast step, the training loop and the evaluator."""

from ppdeep.distributions.boltzmann import AIS, AISWarning
from ppdeep.infer.contrastive import (
    ContrastiveDivergence,
    ParallelTempering,
    PersistentContrastiveDivergence,
    UpDown,
)
from ppdeep.infer.denoising import Denoising
from ppdeep.infer.discrete import NVIL, VIMCO, ReweightedWakeSleep, WakeSleep
from ppdeep.infer.history import History
from ppdeep.infer.importance import Estimate, importance_sample
from ppdeep.infer.loop import fit
from ppdeep.infer.losses import ELBO, ImportanceWeighted
from ppdeep.infer.optimizers import NaturalGradient, adam
from ppdeep.infer.penalties import DensityPenalties
from ppdeep.infer.run import DivergenceError
from ppdeep.infer.svi import SVI, EagerWarning

__all__ = [
    "AIS",
    "ELBO",
    "NVIL",
    "SVI",
    "VIMCO",
    "AISWarning",
    "ContrastiveDivergence",
    "Denoising",
    "DensityPenalties",
    "DivergenceError",
    "EagerWarning",
    "Estimate",
    "History",
    "ImportanceWeighted",
    "NaturalGradient",
    "ParallelTempering",
    "PersistentContrastiveDivergence",
    "ReweightedWakeSleep",
    "UpDown",
    "WakeSleep",
    "adam",
    "fit",
    "importance_sample",
]
