"""Label units in a deep belief net's top RBM."""

from collections.abc import Callable
from typing import Any

import pyro
import pyro.distributions as dist
from torch import Tensor, nn

from ppdeep.distributions import Cells
from ppdeep.models.rbm import RBM
from ppdeep.nn import BoltzmannLayers, Categorical, sites
from ppdeep.nn.likelihood import Columns


def label_column(num_classes: int | None) -> Categorical | None:
    if num_classes is None:
        return None
    labels = Categorical(num_classes)
    labels.build(1)
    labels.requirement = f"a class from 0 to {num_classes - 1}, or NaN if it is unknown"
    return labels


def label_given(top: Any, z: Tensor) -> Cells:
    """p(label | z), by each label's free energy."""
    scores = top.class_scores(z).nan_to_num()  # so that a diverged fit fails at its loss, not at a draw
    return Cells(dist.Categorical(logits=scores[..., None, :]), z.dtype)


def observe_label(name: str, top: Any, z: Tensor, y: Tensor) -> None:
    pyro.sample(
        name, label_given(top, z), obs=y if y.dim() == 2 else y[:, None], infer={"guide_reads": False}
    )


class TopRBM(RBM):
    """The last RBM of a greedy stack."""

    def __init__(self, dim: int, latent_dim: int, num_classes: int | None) -> None:
        super().__init__(dim, latent_dim)
        with self._building():
            self.layers, self.labels = (
                BoltzmannLayers((dim, latent_dim), num_classes),
                label_column(num_classes),
            )

    def _columns(self) -> dict[str, Columns]:
        return super()._columns() | ({"y": self.labels} if self.labels else {})

    def model(self, x: Tensor, y: Tensor | None = None, *, num_data: int | None = None) -> Tensor:  # type: ignore[override]
        sites.register(self.name, layers=self.layers)
        with sites.rows(self.name, len(x), num_data, self.device):
            top = self.layers()
            pyro.sample("obs", top, obs=x)
            if y is not None:
                observe_label("label", top, x, y)
        return x


class Hybrid(nn.Module):
    """A generative loss, plus a weighted discriminative one (Larochelle and Bengio 2008)."""

    def __init__(
        self, generative: Callable, label_loss: Callable[[Tensor, Tensor], Tensor], weight: float
    ) -> None:
        super().__init__()
        self.needs_score = getattr(generative, "needs_score", False)
        self.generative, self.label_loss, self.weight = generative, label_loss, weight

    def forward(self, model: Callable, guide: Callable, x: Tensor, y: Tensor, num_data: int) -> Tensor:
        labelled = self.label_loss(x, y) * (self.weight * num_data / len(x))
        return self.generative(model, guide, x, y, num_data=num_data) + labelled
