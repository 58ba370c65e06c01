"""The restricted Boltzmann machine (Smolensky 1986), and greedy stacks of them."""

import copy
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ppdeep import data
from ppdeep.distributions import Boltzmann
from ppdeep.models.job import Job
from ppdeep.models.undirected import BINARY, Undirected, usual_width, visible_units
from ppdeep.nn import BoltzmannLayers, Gaussian
from ppdeep.parts import sizes
from ppdeep.runtime import forked


class RBM(Undirected):
    """One layer of hidden bits, tied to the data and not to each other::

        p(x) = Σ_h exp(x W h + a·x + b·h) / Z

    Args:
        dim: columns of data.
        latent_dim: hidden units; by default ``2 * dim``, from 16 to 500.
        likelihood: the visible units: ``"bernoulli"``; ``"probabilities"``, to train on bits drawn from grey
            levels in [0, 1]; or ``"gaussian"``, with a learned noise for each column.
        centered: train in centred coordinates, as in `ppdeep.nn.BoltzmannLayers`.
        name: a prefix for the site, the plate and parameters.

    Example:
        >>> x = (torch.rand(200, 8) < 0.3).float()
        >>> RBM(8, latent_dim=4).fit(x, epochs=2, seed=0).log_density(x).kind
        'exact'
    """

    def __init__(
        self,
        dim: int,
        latent_dim: int | None = None,
        likelihood: str = "bernoulli",
        *,
        centered: bool = True,
        name: str = "",
    ) -> None:
        super().__init__(name)
        (self.dim,) = sizes(dim, "dim")
        self.latent_dims = sizes(usual_width(dim) if latent_dim is None else latent_dim, "latent_dim")
        if len(self.latent_dims) > 1:
            raise ValueError("An RBM has one hidden layer; for more, use DBN or DBM.")
        with self._building():
            self.likelihood = visible_units(likelihood, BINARY | {"gaussian": Gaussian}, self.dim)
            self.layers = BoltzmannLayers((self.dim, *self.latent_dims), centered=centered)
        self.arguments["latent_dim"] = self.latent_dims[0]

    @staticmethod
    def _suggested(binary: bool) -> dict[str, Any]:
        return {"likelihood": "bernoulli" if binary else "gaussian"}


def untrained(dims: Sequence[int]) -> list[RBM]:
    """An RBM for each pair of neighbouring layers."""
    with torch.device("cpu"):
        return [RBM(*pair) for pair in pairwise(dims)]


def stack(
    machines: Sequence[RBM],
    given: Sequence[RBM],
    job: Job,
    like: Tensor,
    share: float,
    mirrored: bool = False,
) -> list[RBM]:
    """Train each RBM on hidden states drawn from the one before; the last one gets any labels.

    Args:
        given: trained RBMs, to use in place of the first machines.
        share: of the job's time, for all together. Each has all of its epochs.
        mirrored: an RBM that is wide enough starts as the one below it, upside down. That leaves a deep
            belief net's density as it was, so the new layer can only be trained to improve on it.
    """
    for level, rbm in enumerate(given):
        wanted = machines[level].layers.dims if level < len(machines) else None
        if (
            not isinstance(rbm, RBM)
            or rbm.layers.dims != wanted
            or rbm._noise() is not None
            or not rbm.layers.centered
        ):
            raise ValueError(f"rbms[{level}] must be a binary, centred RBM with layers of {wanted} units.")
    stacked = [*map(copy.deepcopy, given), *machines[len(given) :]]
    for level, rbm in enumerate(stacked):
        rbm.to(like.device, like.dtype if like.dtype == torch.float64 else None)
        if level >= len(given):
            stage = job.stage(f"layer{level + 1}", share / (len(stacked) - len(given)), **job.only("epochs"))
            stage = stage if len(rbm._columns()) > 1 else stage.unlabelled()
            with forked(stage.seed):
                rbm._start(stage.train, [data.Format(shape=(part.dim,)) for part in rbm._columns().values()])
            if mirrored and level and stacked[level - 1].dim <= rbm.latent_dims[0]:
                rbm.layers.mirror(stacked[level - 1].layers)
            rbm._train(stage.unshared())
        with torch.no_grad():
            job = job.mapped(partial(_hidden, rbm.layers()))
    return stacked


def _hidden(fn: Boltzmann, x: Tensor) -> Tensor:
    return fn.hidden_state(x)[1]
