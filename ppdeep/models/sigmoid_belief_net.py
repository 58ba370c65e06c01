"""The sigmoid belief net (Neal 1992), with a recognition network."""

from collections.abc import Sequence
from typing import Any, Self

import pyro
import torch
from torch import Tensor

from ppdeep import infer
from ppdeep.distributions import Bits
from ppdeep.models.beliefs import Beliefs
from ppdeep.models.guided import Guided
from ppdeep.models.rbm import RBM
from ppdeep.models.undirected import BINARY, visible_units
from ppdeep.nn import sites
from ppdeep.nn.beliefs import BeliefLayers, IndependentBits, Lateral, as_prior
from ppdeep.parts import sizes

_SURE = 30.0  # a logit


class SigmoidBeliefNet(Beliefs, Guided):
    """Directed layers of bits::

        z_L ~ prior      z_l ~ Bernoulli(σ(W_l z_{l+1} + b_l))      x ~ Bernoulli(σ(W_0 z_1 + b_0))

    Args:
        dim: columns of data.
        latent_dims: the size of each layer, nearest the data first.
        prior: ``"bernoulli"`` for independent bits, ``"autoregressive"``, any Pyro distribution over bits, or a
            module that returns one.
        guide: the first recognition map, ``"linear"`` or ``"mlp"``. Those above it are linear.
        likelihood, name: as for `RBM`, but binary only.
        lateral: add an arrow from each column to every later one. It suits tables, above all one-hot codes.
            Such a net trains on complete rows only.

    Example:
        >>> x = (torch.rand(200, 8) < 0.3).float()
        >>> SigmoidBeliefNet(8, latent_dims=(4, 2)).fit(x, epochs=2, seed=0).sample(5).shape
        torch.Size([5, 8])
    """

    _prior_share = 0.05
    _guide = Beliefs.guide

    def __init__(
        self,
        dim: int,
        latent_dims: int | Sequence[int] | None = None,
        prior: Any = "bernoulli",
        guide: str = "linear",
        likelihood: str = "bernoulli",
        *,
        lateral: bool = False,
        name: str = "",
    ) -> None:
        super().__init__(name)
        (self.dim,) = sizes(dim, "dim")
        width = min(200, max(8, dim // 2))
        self.latent_dims = sizes((width, width // 2) if latent_dims is None else latent_dims, "latent_dims")
        with self._building():
            self.likelihood, self.prior = visible_units(likelihood, BINARY, self.dim), as_prior(prior)
            self.prior.build(self.latent_dims[-1], self.dim)
            self.layers = BeliefLayers((self.dim, *self.latent_dims), guide)
            self.lateral = Lateral(self.dim) if lateral else None
        self.arguments["latent_dims"] = self.latent_dims

    def model(self, x: Tensor | None, y: None = None, *, num_data: int | None = None) -> Tensor:
        """The generative program. With ``x=None`` it draws ``num_data`` new rows."""
        parts = {"layers.generative": self.layers.generative, "prior": self.prior, "lateral": self.lateral}
        sites.register(self.name, **parts)
        if self.lateral is not None:
            pyro.factor(self._site("lateral"), self.lateral.log_prior())
        with sites.rows(self.name, self._count(x, y, num_data), num_data, self.device):
            return self._downward(self._highest(self.prior()), x)

    def pretrain(self, x: Any, *, rbms: Sequence[RBM] = (), **options: Any) -> Self:
        """Replace the layers and the guide by a greedy stack of RBMs, as `DBN.pretrain` does.

        `fit` does not need it, but gets further from there when the layers are wide.
        """
        if self.arguments["guide"] != "linear":
            raise ValueError("An RBM can only start a linear recognition map: use guide='linear'.")
        with self._job([x], **options) as job:
            self._stack(job, 1.0, rbms)
        if isinstance(self.prior, IndependentBits):
            self.prior.logits.data.copy_(self.layers.rate(self._depth).logit(1e-3))
        return self

    def _top(self) -> Any:
        return self.prior()

    def _cells(self, logits: Tensor, x: Tensor | None, holes: bool) -> Any:
        if self.lateral is None:
            return Bits(logits)
        if not holes or x is None:
            return self.lateral(logits, self.likelihood.center)
        # Later cells depend on a missing one, so it has to be drawn like any latent.
        chained = self.lateral(logits, self.likelihood.center, x)
        filled = pyro.sample(self._site("holes"), chained)
        return Bits(chained.logits_at(filled).where(~x.isnan(), _SURE * (2 * filled - 1)))

    def _net(self, x: Tensor) -> Any:
        if self.lateral is None:
            return super()._net(x)
        if x.isnan().any():
            raise ValueError("With lateral=True, Gibbs sampling takes complete rows only. Impute them first.")
        zeros = torch.zeros_like(self.lateral.weight[0])
        return self.layers.distribution(
            self.prior(), self.lateral(zeros, self.likelihood.center).logits_at(x)
        )

    def _why_complete(self) -> str | None:
        return None if self.lateral is None else "lateral=True trains on complete rows only. Leave it out"

    def _training_defaults(self, num_rows: int) -> dict[str, Any]:
        rate = min(0.01, 0.08 / self.dim**0.5)
        return {
            "loss": infer.ReweightedWakeSleep(10, sleep=0.5),
            "optimizer": infer.adam(rate),
            "tolerates_bfloat16": True,
        }
