"""The denoising autoencoder: a DLGM's networks under another loss."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ppdeep import infer
from ppdeep.infer.batches import Loader, Rows
from ppdeep.infer.denoising import AtMeans
from ppdeep.infer.particles import Particles, draw
from ppdeep.models.dlgm import DLGM
from ppdeep.models.job import Job
from ppdeep.models.unsupervised import BLOCK, Unsupervised, by_block
from ppdeep.nn import Bernoulli, Likelihood
from ppdeep.nn.likelihood import Summary

_START_SCALE = -1.0  # before its softplus: a guide with a fifth of the prior's spread


class DenoisingAutoencoder(Unsupervised):
    """Learns to restore rows from corrupted copies, by minimising -log p(x | code(x̃)). It has no density.

    Args:
        dim, latent_dims, likelihood, hidden_dims, name: as for `DLGM`, whose networks it trains.
        corruption: ``"masking"`` or ``"gaussian"``.
        level: the share of cells that is masked, or the noise's scale as a share of each column's spread.

    Example:
        >>> x = torch.randn(200, 8)
        >>> DenoisingAutoencoder(8, latent_dims=3).fit(x, epochs=2, seed=0).reconstruct(x).shape
        torch.Size([200, 8])
    """

    def __init__(
        self,
        dim: int,
        latent_dims: int | Sequence[int] | None = None,
        corruption: str = "masking",
        likelihood: str | Likelihood = "gaussian",
        *,
        level: float = 0.3,
        hidden_dims: int | Sequence[int] | None = None,
        name: str = "",
    ) -> None:
        super().__init__(name)
        infer.Denoising(corruption, level)
        with self._building():
            self.networks = DLGM(dim, latent_dims, likelihood=likelihood, hidden_dims=hidden_dims, name=name)
        if (
            corruption == "gaussian"
            and self.likelihood.discrete
            and not isinstance(self.likelihood, Bernoulli)
        ):
            raise ValueError("Gaussian noise suits real numbers and bits. Use corruption='masking'.")
        if self.likelihood.keeps_types:
            raise ValueError("The autoencoder takes no likelihood for tables: 'warped', 'integer' or Mixed.")
        self.dim, self.latent_dims = self.networks.dim, self.networks.latent_dims
        self.arguments.update(latent_dims=self.latent_dims, hidden_dims=self.networks.hidden_dims)

    @property
    def likelihood(self) -> Likelihood:  # type: ignore[override]
        return self.networks.likelihood

    def model(self, x: Tensor | None, y: None = None, *, num_data: int | None = None) -> Tensor:
        """The decoder: the DLGM's model."""
        return self.networks.model(x, y, num_data=num_data)

    def guide(self, x: Tensor | None, y: None = None, *, num_data: int | None = None) -> Tensor | None:
        """The encoder: the DLGM's guide, of which `ppdeep.infer.Denoising` reads only the means."""
        return self.networks.guide(x, y, num_data=num_data)

    def _adapt(self, rows: Rows | Loader, summaries: Sequence[Summary]) -> None:
        self.networks._adapt(rows, summaries)

    def _training_defaults(self, num_rows: int) -> dict[str, Any]:
        loss = infer.Denoising(self.arguments["corruption"], self.arguments["level"], self.likelihood.spread)
        return self.networks._training_defaults(num_rows) | {"loss": loss}

    def _hooks(self, job: Job) -> dict[str, Any]:
        return {"score": None}  # the loss itself is the only score

    def _pass(self, x: Tensor) -> Particles:
        return draw(self.model, AtMeans()(self.guide), (x,), {}, None)

    def _by_block(self, x: Any, answer: Any) -> tuple[Any, Tensor]:
        table = self._table(x)
        with self._running(None):
            return table, by_block(self._rows([table]), answer)

    def transform(self, x: Any, *, layer: int | None = None) -> Any:
        """The codes [N, K] of a layer, by default the top one. Missing cells count as masked."""
        level = self.networks._layer(layer)
        table, codes = self._by_block(x, lambda x: self.networks._embed(x, level))
        return table.wrap(codes, [f"z{level}_{k}" for k in range(codes.shape[1])])

    def reconstruct(self, x: Any) -> Any:
        """Each cell as the decoder restores it: its mean, or for categories the likeliest code."""

        def restored(x: Tensor) -> Tensor:
            mean = self.likelihood.statistic(self._pass(x).model[self._site("obs")]["fn"])
            return mean if mean.shape == x.shape else self.likelihood.settle(mean)

        table, rows = self._by_block(x, restored)
        return table.like_data(rows, whole=False)

    def to_dlgm(self, x: Any) -> DLGM:
        """A `DLGM` that starts from these weights, with the codes of ``x`` scaled to suit its prior."""
        table, model = self._table(x), copy.deepcopy(self.networks)
        with self._running(None):
            guide = self._pass(self._rows([table]).sample(BLOCK)[0]).guide
            for level, (head, mixing) in enumerate(zip(model.heads, model.layers.mixing, strict=True), 1):
                size = guide[self._site(f"z{level}")]["value"].square().mean(0).sqrt().clamp(min=1e-3)
                (means, scales), (mean_bias, scale_bias) = head.head.weight.chunk(2), head.head.bias.chunk(2)
                means /= size[:, None]
                mean_bias /= size
                mixing *= size
                scales.zero_()
                scale_bias.fill_(_START_SCALE)
        model.formats = list(self.formats)
        return model
