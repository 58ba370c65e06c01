"""The deep density model as a distribution: independent codes, and layers between them and the data."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

import pyro.distributions as dist
import torch
from pyro.distributions import TorchDistribution, constraints
from pyro.ops.provenance import ProvenanceTensor
from torch import Size, Tensor
from torch.distributions import Transform
from torch.nn.functional import logsigmoid

from ppdeep.distributions import supports


class Layer(Protocol):
    """A map of rows [..., D]. ``decode`` is the inverse of ``encode``, exactly if the layer is ``onto``."""

    onto: bool

    def encode(self, x: Tensor) -> tuple[Tensor, Any]:
        """The layer's output, and log |det ∂output/∂x|."""

    def decode(self, y: Tensor) -> Tensor: ...


class LogitBeta(TorchDistribution):
    """The logit of a Beta variable. A sparse Beta's own draws would round to 0."""

    arg_constraints = {"a": constraints.positive, "b": constraints.positive}
    support = constraints.real
    has_rsample = True

    def __init__(self, a: Tensor, b: Tensor, validate_args: bool | None = None) -> None:
        self.a, self.b = torch.broadcast_tensors(a, b)
        super().__init__(self.a.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self.a.digamma() - self.b.digamma()

    @property
    def variance(self) -> Tensor:
        return self.a.polygamma(1) + self.b.polygamma(1)

    def rsample(self, sample_shape: Any = Size()) -> Tensor:  # noqa: B008
        # Gamma(a) = Gamma(a + 1) U^(1/a), whose logarithm cannot underflow.
        both = torch.stack([self.a, self.b], -1).expand(*self.shape(sample_shape), 2)
        logs = (
            dist.Gamma(both + 1, torch.ones_like(both)).rsample().log()
            - torch.empty_like(both).exponential_() / both
        )
        return logs[..., 0] - logs[..., 1]

    def log_prob(self, value: Tensor) -> Tensor:
        log_beta = self.a.lgamma() + self.b.lgamma() - (self.a + self.b).lgamma()
        return (self.a + self.b) * logsigmoid(value) - self.b * value - log_beta


def unconstrained(marginal: Any) -> Any:
    """A scalar distribution, carried from its support to the whole line."""
    if isinstance(marginal, torch.distributions.Beta):
        return LogitBeta(marginal.concentration1, marginal.concentration0)
    if supports.is_whole_space(marginal.support):
        return marginal
    return dist.TransformedDistribution(marginal, [supports.onto(marginal.support).inv])


def encode(layers: Sequence[Layer], x: Tensor) -> tuple[Tensor, Any]:
    total: Any = 0.0
    for layer in layers:
        x, log_det = layer.encode(x)
        total = total + log_det
    return x, total


def decode(layers: Sequence[Layer], y: Tensor) -> Tensor:
    for layer in reversed(layers):
        y = layer.decode(y)
    return y


class Bijection(Transform):
    """Layers as a transform, from codes on the whole line to data."""

    domain = codomain = constraints.real_vector
    bijective = True

    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__()
        self.layers = layers

    def _call(self, codes: Tensor) -> Tensor:
        return decode(self.layers, codes)

    def _inverse(self, x: Tensor) -> Tensor:
        return encode(self.layers, x)[0]

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -encode(self.layers, y)[1]


class DeepDensity(TorchDistribution):
    """x = f(z), with independent z_k ~ marginal::

        log p(x) = Σ_k log p(z_k) - log |det ∂f/∂z|

    Args:
        layers: from the data up. The last one's output is z carried to the whole line; for a Beta, its logit.
        marginal: a continuous distribution with batch shape [D].
        support: of the rows, if it is not the whole space.
        bulk: the marginal's mean and spread on the whole line, for the divergence penalty.
        dtype: of draws, if not that of the lowest layer.
        top: the distribution of the last layer's input, if it is known. Densities and draws then skip that layer.
    """

    arg_constraints: dict[str, Any] = {}

    def __init__(
        self,
        layers: Sequence[Layer],
        marginal: Any,
        *,
        support: Any = constraints.real_vector,
        bulk: Any = (0.0, 1.0),
        dtype: torch.dtype | None = None,
        top: Any = None,
    ) -> None:
        self.layers, self.marginal, self.free = layers, marginal, unconstrained(marginal)
        self._support, self.bulk, self.dtype, self.top = support, bulk, dtype, top
        self.has_rsample = self.free.has_rsample
        self.is_exact = all(layer.onto for layer in layers)
        super().__init__(Size(), marginal.batch_shape)

    @property
    def support(self) -> Any:
        return self._support

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:
        expanded = copy.copy(self)
        expanded._batch_shape = Size(batch_shape)
        return expanded

    def _require_exact(self, name: str) -> None:
        if not self.is_exact:
            raise NotImplementedError(
                f"These layers do not reach the whole space, so there is no {name}. Read log_prob_bound, whose "
                "mass is at most 1, and train with ppdeep.infer.DensityPenalties."
            )

    @property
    def bijection(self) -> Transform:
        """f, from z to x."""
        self._require_exact("bijection")
        return dist.transforms.ComposeTransform(
            [supports.onto(self.marginal.support).inv, Bijection(self.layers)]
        )

    def rsample(self, sample_shape: Any = Size()) -> Tensor:  # noqa: B008
        return self._drawn(self.free.rsample, sample_shape)

    @torch.no_grad()
    def sample(self, sample_shape: Any = Size()) -> Tensor:  # noqa: B008
        return self._drawn(self.free.sample, sample_shape)

    def _drawn(self, codes: Callable[[Size], Tensor], sample_shape: Any) -> Tensor:
        layers, draw = (self.layers, codes) if self.top is None else (self.layers[:-1], self.top.sample)
        return decode(layers, draw(self.shape(sample_shape)[:-1])).to(dtype=self.dtype)

    def log_prob_bound(self, value: Tensor) -> Tensor:
        """The density that the encoder's own Jacobian gives. It is `log_prob` if every layer is onto."""
        if self._validate_args:
            self._validate_sample(value)
        if self.top is not None:
            inputs, log_det = encode(self.layers[:-1], value)
            return self.top.log_prob(inputs) + log_det
        codes, log_det = encode(self.layers, value)
        log_prob = self.free.log_prob(codes)
        if isinstance(self.free, dist.TransformedDistribution):  # far out, the code itself rounds to 0 or inf
            log_prob = log_prob.nan_to_num(-torch.inf, -torch.inf, -torch.inf)
        return log_prob.sum(-1) + log_det

    def log_prob(self, value: Tensor) -> Tensor:
        if not isinstance(value, ProvenanceTensor):  # render_model asks only what the result depends on
            self._require_exact("log_prob")
        return self.log_prob_bound(value)
