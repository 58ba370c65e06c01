"""The families that the contract suite runs over, and small fitted models of each. A family joins here."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import pytest
import torch
from new_family import SparseCoding
from pyro.infer import Trace_ELBO

import ppdeep

_t = np.random.default_rng(0).normal(size=(300, 3))
REAL = np.stack([50 + 10 * _t[:, 0], 0.01 * (np.sin(_t[:, 0]) + 0.4 * _t[:, 1])], 1)
BITS = (_t + 2 * _t[:, :1] > 0.5).astype("float32")


@dataclass(eq=False)
class Case:
    family: type
    options: dict = field(default_factory=dict)
    likelihoods: tuple = ("gaussian", "bernoulli")  # the first is its usual one
    loss: Callable = Trace_ELBO  # for plain SVI
    lacks: tuple = ()  # of "guide", "holes" (in training) and "impute"

    def data(self, likelihood=None):
        return BITS if (likelihood or self.likelihoods[0]) == "bernoulli" else REAL

    def make(self, likelihood=None, **options):
        if self.family is ppdeep.DeepGP:
            return self.family(1, **self.options | options)
        if len(self.likelihoods) > 1:
            options["likelihood"] = likelihood or self.likelihoods[0]
        return self.family(self.data(likelihood).shape[1], **self.options | options)

    def arrays(self, convert=np.asarray, likelihood=None):
        """The program's arguments: a supervised family predicts the second column from the first."""
        x = convert(self.data(likelihood))
        return (x[:, :1], x[:, 1:]) if self.family is ppdeep.DeepGP else (x,)


BINARY, CONTRASTIVE = ("bernoulli",), ppdeep.infer.PersistentContrastiveDivergence
CASES = {
    "DLGM": Case(ppdeep.DLGM, {"latent_dims": (2, 2), "hidden_dims": 16}),
    "DLGM of GPs": Case(
        ppdeep.DLGM, {"latent_dims": (2, 1), "hidden_dims": 16, "transition": "gp", "num_inducing": 8}
    ),
    "GPLVM": Case(ppdeep.GPLVM, {"latent_dim": 1, "num_inducing": 8}),
    "DeepGPLVM": Case(ppdeep.DeepGPLVM, {"latent_dims": (2, 1), "num_inducing": 8, "guide": "amortized"}),
    "SigmoidBeliefNet": Case(ppdeep.SigmoidBeliefNet, {"latent_dims": (6, 2)}, BINARY, ppdeep.infer.VIMCO),
    "RBM": Case(ppdeep.RBM, {"latent_dim": 6}, loss=CONTRASTIVE, lacks=("guide", "holes")),
    "DBN": Case(ppdeep.DBN, {"latent_dims": (4, 4)}, BINARY, ppdeep.infer.UpDown),
    "DBM": Case(ppdeep.DBM, {"latent_dims": (4, 2)}, BINARY, CONTRASTIVE, ("guide", "holes")),
    "DDM": Case(ppdeep.DDM, {"depth": 1}, ("gaussian",), lacks=("guide", "holes", "impute")),
    "SparseCoding": Case(SparseCoding, {"latent_dim": 2}),
}
SUPERVISED = {"DeepGP": Case(ppdeep.DeepGP, {"num_inducing": 8, "latent_inputs": 1})}

AUTOENCODER = Case(
    ppdeep.DenoisingAutoencoder, {"latent_dims": 2, "hidden_dims": 16}, loss=ppdeep.infer.Denoising
)
OTHERS = SUPERVISED | {"DenoisingAutoencoder": AUTOENCODER}


def among(cases, keep=lambda case: True):
    chosen = {name: case for name, case in cases.items() if keep(case)}
    return pytest.mark.parametrize("case", chosen.values(), ids=chosen)


models_of_rows, every_family = among(CASES), among(CASES | OTHERS)
models_of_reals = among(CASES, lambda case: "gaussian" in case.likelihoods)
models_of_bits = among(CASES, lambda case: "bernoulli" in case.likelihoods)
imputers = among(CASES, lambda case: "impute" not in case.lacks)


@cache
def _fitted(case, likelihood):
    return case.make(likelihood).fit(*case.arrays(likelihood=likelihood), epochs=60, seed=0, device="cpu")


def fitted(case, likelihood=None):
    return copy.deepcopy(_fitted(case, likelihood or case.likelihoods[0]))


def weights(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)


def outputs(model):
    if isinstance(model, ppdeep.DeepGP):
        x, y = REAL[:4].T
        return [model.log_density(x, y, num_samples=20, seed=1).values, model.predict(x).sample(2, seed=1)]
    if isinstance(model, ppdeep.DenoisingAutoencoder):
        return [model.transform(REAL[:4]), model.reconstruct(REAL[:4])]
    x = (BITS if model.likelihood.discrete else REAL)[:4]
    holed = np.where(np.eye(*x.shape, 0), np.nan, x) if hasattr(model, "impute") else x
    density, filled = (
        model.log_density(holed, num_samples=20, seed=1),
        getattr(model, "impute", model.transform),
    )
    return [density.values, model.sample(5, seed=1), model.transform(x), filled(holed, seed=1)]
