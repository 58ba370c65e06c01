"""The deep Boltzmann machine (Salakhutdinov and Hinton 2009)."""

from collections.abc import Sequence
from typing import Any, Self

import torch

from ppdeep import infer
from ppdeep.models.job import Job
from ppdeep.models.rbm import RBM, stack, untrained
from ppdeep.models.undirected import BINARY, Undirected, usual_width, visible_units
from ppdeep.nn import BoltzmannLayers
from ppdeep.parts import sizes

_UPPER_SHARE = 0.25


class DBM(Undirected):
    """Layers of hidden bits, each tied to its neighbours::

        p(x) = Σ_h exp(x W_1 h_1 + h_1 W_2 h_2 + … + b_0·x + b_1·h_1 + …) / Z

    The first `fit` runs `pretrain`, then trains all layers together, in centred coordinates: mean field and a
    few Gibbs sweeps give the data's term, and persistent chains the model's.

    Args:
        dim: columns of data.
        latent_dims: two hidden layers or more, nearest the data first.
        likelihood, name: as for `RBM`, but binary only.

    Example:
        >>> x = (torch.rand(200, 8) < 0.3).float()
        >>> DBM(8, latent_dims=(6, 4)).fit(x, epochs=2, seed=0).transform(x).shape
        torch.Size([200, 4])
    """

    def __init__(
        self,
        dim: int,
        latent_dims: Sequence[int] | None = None,
        likelihood: str = "bernoulli",
        *,
        name: str = "",
    ) -> None:
        super().__init__(name)
        (self.dim,) = sizes(dim, "dim")
        self.latent_dims = sizes(
            (usual_width(dim),) * 2 if latent_dims is None else latent_dims, "latent_dims"
        )
        if len(self.latent_dims) < 2:
            raise ValueError("A DBM needs two hidden layers or more; with one, use RBM.")
        with self._building():
            self.likelihood = visible_units(likelihood, BINARY, self.dim)
            self.layers = BoltzmannLayers((self.dim, *self.latent_dims))
        self.arguments["latent_dims"] = self.latent_dims

    def pretrain(self, x: Any, *, rbms: Sequence[RBM] = (), **options: Any) -> Self:
        """Replace the weights by those of a greedy stack of RBMs.

        Args:
            rbms: trained RBMs for the lowest layers; the rest are trained here.
            options: those of `fit`.
        """
        with self._job([x], **options) as job:
            self._pretrain(job, 1.0, rbms)
        return self

    def _pretrain(self, job: Job, share: float, given: Sequence[RBM] = ()) -> None:
        machines = untrained(self.layers.dims)
        self._adopt([rbm.layers for rbm in stack(machines, given, job, self.likelihood.blank, share)])

    @torch.no_grad()
    def _adopt(self, stacked: Sequence[BoltzmannLayers]) -> None:
        """The first RBM already holds a prior on its hidden layer, which a whole second one would count twice.

        So upper weights are scaled down. Being centred, they leave the mean input of the layer below as it was.
        """
        layers, first = self.layers, stacked[0]
        layers.rates.copy_(torch.cat([first.rates, *(upper.rates[upper.dims[0] :] for upper in stacked[1:])]))
        layers.starts.copy_(first.starts)
        for own, theirs in zip([*layers.weights[:1], *layers.biases[:2]], first.parameters(), strict=True):
            own.copy_(theirs)
        for level, upper in enumerate(stacked[1:], 1):
            layers.weights[level].copy_(_UPPER_SHARE * upper.weights[0])
            layers.biases[level + 1].copy_(upper.rates[upper.dims[0] :].logit(1e-3))

    def _training_defaults(self, num_rows: int) -> dict[str, Any]:
        loss = infer.PersistentContrastiveDivergence(4, posterior_steps=3)
        return super()._training_defaults(num_rows) | {"loss": loss}

    def _run(self, job: Job) -> None:
        fresh = self.layers.is_fresh()
        if fresh:
            self._pretrain(job.for_another_program(), 0.4)
        self._train(job.stage(None, 0.6, **job.only("epochs")) if fresh else job)
