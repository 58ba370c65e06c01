"""The parameters of a Boltzmann machine."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ppdeep.bits import flip
from ppdeep.distributions import Boltzmann, DeepBoltzmann, LabelledBoltzmann, RestrictedBoltzmann
from ppdeep.parts import Part, sizes

NUM_STARTS = 128


class BoltzmannLayers(Part):
    """Layers of units, from the data up. Calling it gives the distribution of the lowest.

    With ``centered``, the energy is written in s - rate (Montavon and Müller 2012). That is the same family of
    models, in coordinates where a step in the weights leaves the mean fields alone, so it trains far better.

    Args:
        dims: the size of each layer.
        num_classes: adds a one-hot label, which the hidden layer of an RBM sees.
    """

    starts: Tensor
    rates: Tensor
    first_row: Tensor

    def __init__(self, dims: Sequence[int], num_classes: int | None = None, centered: bool = True) -> None:
        super().__init__()
        self.dims, self.labelled, self.centered = sizes(dims, "dims"), num_classes is not None, centered
        if len(self.dims) < 2 or (self.labelled and len(self.dims) > 2):
            raise ValueError("A Boltzmann machine needs two layers or more, and exactly two to take labels.")
        rates = [torch.full((size,), 0.5) for size in self.dims]
        if num_classes is not None:
            self.dims += sizes(num_classes, "num_classes")
            rates.append(torch.full((num_classes,), 1 / num_classes))
        self.weights: Any = nn.ParameterList(0.01 * torch.randn(pair) for pair in pairwise(self.dims))
        self.biases: Any = nn.ParameterList(torch.zeros(size) for size in self.dims)
        self.register_buffer("rates", torch.cat(rates))
        self.register_buffer("first_row", torch.full_like(self.weights[-1][0], torch.inf))
        self.register_buffer("starts", flip(torch.full((NUM_STARTS, self.dims[0]), 0.5)))

    def _plain(self, noise: Tensor | None) -> tuple[list[Tensor], list[Tensor]]:
        """The weights and biases of the uncentred energy."""
        weights, biases, rates = list(self.weights), list(self.biases), self.rates.split(self.dims)
        if noise is not None:
            weights[0] = weights[0] / noise[:, None]  # so that one learning rate suits any noise
        for i, weight in enumerate(weights if self.centered else ()):
            below, above = _Pulls.apply(weight, rates[i], rates[i + 1])
            biases[i], biases[i + 1] = biases[i] - below, biases[i + 1] - above
        return weights, biases

    def forward(self, noise: Tensor | None = None, **options: Any) -> Boltzmann:
        """With a ``noise`` [D], the lowest layer of an RBM is real. ``options`` go to the distribution."""
        weights, biases = self._plain(noise)
        options = {"rates": self.rates.split(self.dims), "starts": self.starts} | options
        if len(weights) == 1:
            return RestrictedBoltzmann(weights[0], biases[0], biases[1], noise, **options)
        return (LabelledBoltzmann if self.labelled else DeepBoltzmann)(weights, biases, **options)

    @torch.no_grad()
    def start(self, x: Tensor, *, real: bool = False, hidden_rate: float = 0.2) -> None:
        """Fresh small weights, and biases at the base rates of some rows ``x``, which may be probabilities."""
        rates = self.rates.split(self.dims)
        rates[0].copy_(x.mean(0) if real else (x.sum(0) + 0.5) / (len(x) + 1))
        for rate in rates[1 : len(rates) - self.labelled]:
            rate.fill_(hidden_rate)
        for i, (bias, rate) in enumerate(zip(self.biases, rates, strict=True)):
            bias.copy_(rate if real and not i else rate.logit())
        for weight in self.weights:
            weight.normal_(std=0.1 / len(weight) ** 0.5 if real else 0.01)
        self.first_row.copy_(self.weights[-1][0])

    @torch.no_grad()
    def mirror(self, below: "BoltzmannLayers") -> None:
        """Let the first hidden units take the place of another RBM's visible ones; both must be centred."""
        size, rates, theirs = below.dims[0], self.rates.split(self.dims), below.rates.split(below.dims)
        self.weights[0][:, :size] = below.weights[0].T
        self.biases[0].copy_(below.biases[1])
        self.biases[1][:size] = below.biases[0]
        rates[0].copy_(theirs[1])
        rates[1][:size] = theirs[0]

    def is_fresh(self) -> bool:
        """Whether nothing has trained or set the weights since `start`."""
        return torch.equal(self.first_row, self.weights[-1][0])

    @torch.no_grad()
    def recenter(self, x: Tensor, noise: Tensor | None = None) -> None:
        """Take the rates from some typical values of the lowest layer. The distribution stays as it is.

        The first rows are kept, for reverse annealing to start from.
        """
        fn, before = self(noise), [bias.clone() for bias in self._plain(noise)[1]]
        x = x.to(self.rates)
        upper = fn.machine.given(x)[0]
        means = [x, *(upper.units[i].mean(field) for i, field in sorted(fn.hidden_fields(upper).items()))]
        self.rates.copy_(torch.cat([mean.mean(0) for mean in means]))
        self.starts.copy_(x[torch.linspace(0, len(x) - 1, NUM_STARTS, device=x.device).long()])
        for bias, old, new in zip(self.biases, before, self._plain(noise)[1], strict=True):
            bias += old - new


class _Pulls(torch.autograd.Function):
    """W above and below W, with one pass over the gradient where autograd would make three."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, below: Tensor, above: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(below, above)
        return weight @ above, below @ weight

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        below, above = ctx.saved_tensors
        return torch.stack([grads[0], below], 1) @ torch.stack([above, grads[1]]), None, None
