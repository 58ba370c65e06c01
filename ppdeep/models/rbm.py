"""The restricted Boltzmann machine (Smolensky 1986), and greedy stacks of them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ppdeep import data
from ppdeep.bits import flip
from ppdeep.models.job import Job
from ppdeep.models.undirected import BINARY, Undirected, usual_width, visible_units
from ppdeep.nn import BoltzmannLayers, Gaussian
from ppdeep.parts import sizes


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


def stack(machines: Sequence[RBM], job: Job, like: Tensor, share: float) -> Iterator[RBM]:
    """Train each RBM on hidden states drawn from the one before; the last one gets any labels.

    Each has all of the job's epochs, and all together ``share`` of its time.
    """
    job = job.for_another_program()
    for level, rbm in enumerate(machines, 1):
        stage = job.stage(f"layer{level}", share / len(machines), **job.only("epochs"))
        stage = stage if len(rbm._columns()) > 1 else stage.unlabelled()
        rbm.to(like.device, like.dtype if like.dtype == torch.float64 else None)
        rbm._start(stage.train, [data.Format(shape=(columns.dim,)) for columns in rbm._columns().values()])
        rbm._train(stage)
        yield rbm
        with torch.no_grad():
            fn = rbm._distribution()
        job = job.mapped(lambda x, fn=fn: flip(fn.machine.field(1, {0: fn.as_units(x)}).sigmoid()))  # type: ignore[misc]
