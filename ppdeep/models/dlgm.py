"""The deep latent Gaussian model (Rezende, Mohamed and Wierstra 2014)."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ppdeep import infer
from ppdeep.infer.automatic import as_factory
from ppdeep.infer.batches import Loader, Rows
from ppdeep.infer.particles import Particles
from ppdeep.infer.schedule import SCHEDULES
from ppdeep.models.directed import Directed
from ppdeep.models.guided import Guided
from ppdeep.models.job import Job
from ppdeep.nn import LIKELIHOODS, MLP, GPLayer, Guide, Likelihood, sites
from ppdeep.nn.guides import GUIDES
from ppdeep.nn.likelihood import Summary
from ppdeep.nn.mlp import Residual, by_rows
from ppdeep.nn.pca import whitening
from ppdeep.nn.priors import GivenPrior, as_prior
from ppdeep.nn.weights import WeightPrior
from ppdeep.parts import adopt, choose, sizes
from ppdeep.products import linear
from ppdeep.runtime import mode


class DLGM(Guided, Directed):
    """Layers of Gaussian noise, each added to a learned function of the layer above::

        z_l ~ N(0, I)      h_L = G_L z_L      h_l = T_l(h_{l+1}) + G_l z_l      x ~ p(x | T_0(h_1))

    The sites ``z1``, ``z2``, … are the noise, and a recognition network is their guide. `transform` gives
    ``z_L`` for the top layer, and ``h_l`` for a lower one.

    Args:
        dim: columns of data.
        latent_dims: the size of each stochastic layer, nearest the data first.
        transition: the maps T_l: ``"mlp"``; ``"linear"``, which is factor analysis; ``"residual"``, their
            sum; or ``"gp"``, sparse GP layers, whose inducing values are the sites ``u1``, ``u2``, …
        likelihood: a name in ``ppdeep.nn.LIKELIHOODS``, or a `ppdeep.nn.Likelihood`.
        prior: on the top layer: ``"normal"``, ``"mixture"``, ``"vamp"``, a `ppdeep.nn.Prior`, or any
            continuous Pyro distribution.
        guide: ``"diagonal"``, ``"rank_one"``, ``"full"``, ``"ladder"``, ``"flow"``, a `ppdeep.nn.Guide`, or
            a factory such as ``pyro.infer.autoguide.AutoNormal``, which takes all sites.
        hidden_dims: the hidden widths of the encoder and of T_0, nearest the data first.
        encoder: your module from standardised rows [N, F] to features of any width.
        decoder: your module in place of T_0, from [N, latent_dims[0]] to the likelihood's outputs.
        weight_prior: a scalar Pyro distribution, or a normal's scale, for the entries of the generative
            matrices, which become sites.
        weight_guide: for those sites: ``"point"`` or ``"diagonal"``.
        num_inducing, kernel: for GP transitions, as for `GPLayer`.
        num_rows: the training rows that an autoguide has parameters for. A fit sets it.
        name: a prefix for sites, the plate and parameters.

    Example:
        >>> x = (torch.rand(200, 8) < 0.3).float()
        >>> model = DLGM(8, latent_dims=(4, 2), likelihood="bernoulli").fit(x, epochs=2, seed=0)
        >>> model.sample(5, seed=0).shape
        torch.Size([5, 8])
    """

    def __init__(
        self,
        dim: int,
        latent_dims: int | Sequence[int] | None = None,
        transition: str = "mlp",
        likelihood: str | Likelihood = "gaussian",
        prior: Any = "normal",
        guide: Any = "diagonal",
        *,
        hidden_dims: int | Sequence[int] | None = None,
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
        weight_prior: Any = None,
        weight_guide: str = "point",
        num_inducing: int = 64,
        kernel: Any = "rbf",
        num_rows: int | None = None,
        name: str = "",
    ) -> None:
        super().__init__(name)
        if transition not in ("mlp", "linear", "residual", "gp"):
            raise ValueError(f"transition must be 'mlp', 'linear', 'residual' or 'gp', not {transition!r}.")
        if transition in ("residual", "gp") and weight_prior is not None:
            raise ValueError("A weight_prior needs the transition 'mlp' or 'linear'.")
        (self.dim,) = sizes(dim, "dim")
        self.latent_dims = sizes(min(dim, 32) if latent_dims is None else latent_dims, "latent_dims")
        usual = (min(320, max(64, 4 * dim)),) * 2 if transition != "linear" else ()
        self.hidden_dims = sizes(
            usual if hidden_dims is None else hidden_dims, "hidden_dims", may_be_empty=True
        )
        encoder, decoder = adopt(self, encoder), adopt(self, decoder)
        self.arguments.update(encoder=encoder, decoder=decoder)
        with self._building():
            self.likelihood = choose(likelihood, LIKELIHOODS, Likelihood, "likelihood")
            self.prior = as_prior(prior)
            head = choose(
                "diagonal" if as_factory(guide) else guide, GUIDES, Guide, "guide, if no autoguide,"
            )
            self.likelihood.build(self.dim)
            if self.likelihood.is_open and encoder is not None:
                raise ValueError("With your own encoder, give the likelihood's num_categories.")
            self.prior.build(self.latent_dims[-1], self.likelihood.num_features)
            self._build_layers(transition, decoder, num_inducing, kernel)
            self._build_guide(head, encoder)
            self.weights = (
                None if weight_prior is None else WeightPrior(self.layers, weight_prior, weight_guide)
            )
        self.arguments.update(latent_dims=self.latent_dims, hidden_dims=self.hidden_dims)
        self._automate(guide, num_rows)

    def _build_layers(
        self, transition: str, decoder: nn.Module | None, num_inducing: int, kernel: Any
    ) -> None:
        def make(level: int, inputs: int, outputs: int) -> nn.Module:
            if transition == "gp":
                mean = "identity" if level else "zero"
                return GPLayer(
                    inputs, outputs, num_inducing, kernel, mean, "shared", name=self._site(f"u{level + 1}")
                )
            widths = [max(64, 4 * outputs)] * len(self.hidden_dims) if level else self.hidden_dims[::-1]
            if transition == "residual":
                return Residual(inputs, widths, outputs)
            return MLP(inputs, widths if transition == "mlp" else (), outputs)

        first = make(0, self.latent_dims[0], self.likelihood.num_outputs) if decoder is None else decoder
        rest = [
            make(level, above, below) for level, (below, above) in enumerate(pairwise(self.latent_dims), 1)
        ]
        self.layers = _Layers([first, *rest], self.latent_dims)

    def _build_guide(self, head: Guide, encoder: nn.Module | None) -> None:
        self.encoder = MLP(self.likelihood.num_features, self.hidden_dims) if encoder is None else encoder
        features = _output_width(self.encoder, self.likelihood.num_features, "encoder")
        free_dims = (*self.latent_dims[:-1], self.prior.free_dim)
        heads = [choose(head, GUIDES, Guide, "guide") for _ in free_dims]
        self.heads: Any = nn.ModuleList(heads)
        for level, (guide, size) in enumerate(zip(heads, free_dims, strict=True), 1):
            guide.build(features, size, is_top=level == len(free_dims))

    def model(self, x: Tensor | None, y: None = None, *, num_data: int | None = None) -> Tensor:
        """The generative program. With ``x=None`` it draws ``num_data`` new rows."""
        sites.register(self.name, likelihood=self.likelihood, prior=self.prior)
        sites.declare(self.name, self.layers.weights())
        if self.prior.uses_encoder:
            sites.register(self.name, encoder=self.encoder, heads=self.heads)
        count, depth = self._count(x, y, num_data), len(self.latent_dims)
        weights = self.weights.sampled(self._site("weights"), self.layers) if self.weights else nullcontext()
        gps = {level: layer.model() for level, layer in self.layers.gps().items()}
        with weights, self.likelihood.sampled(self.name), sites.rows(self.name, count, num_data, self.device):
            prior = self.prior(self._top_moments)
            h = self.layers.add_noise(
                depth, None, self.prior.standardised(pyro.sample(self._site(f"z{depth}"), prior))
            )
            for level in range(depth - 1, 0, -1):
                zeros = h.new_zeros(self.latent_dims[level - 1])
                z = pyro.sample(self._site(f"z{level}"), dist.Normal(zeros, zeros + 1).to_event(1))
                predicted = gps[level](h) if level in gps else self.layers.predict(level, h)
                h = pyro.deterministic(
                    self._site(f"h{level}"), self.layers.add_noise(level, predicted, z), event_dim=1
                )
            return pyro.sample(
                self._site("obs"), gps[0].observed(h, self.likelihood) if 0 in gps else self._decode(h), obs=x
            )

    def _decode(self, h: Tensor) -> Any:
        output, wanted = self.layers.predict(0, h), self.likelihood.num_outputs
        if output.shape[-1] != wanted:
            raise ValueError(
                f"The decoder gives {output.shape[-1]} numbers a row; the likelihood takes {wanted}."
            )
        return self.likelihood(output)

    def _guide(self, x: Tensor | None, y: None = None, *, num_data: int | None = None) -> Tensor | None:
        sites.register(self.name, encoder=self.encoder, heads=self.heads, weights=self.weights)
        if self.weights or self.heads[0].top_down:
            sites.declare(self.name, self.layers.weights())
        if self.weights:
            self.weights.guide(self._site("weights"), self.layers)
        closed = {level: () if level else self.likelihood.integrates for level in self.layers.gps()}
        gps = {
            level: gp.guide({"elbo", "density", *closed[level]}) for level, gp in self.layers.gps().items()
        }
        self.likelihood.guide(self.name)
        if x is None:
            return None
        with sites.rows(self.name, self._count(x, y, num_data), num_data, self.device):
            for level, f in gps.items():
                f.noise(closed[level])
            return self._recognise(x, self._draw, self.heads[0].top_down)[-1]

    def _draw(self, level: int, posterior: Any, onto: Any) -> Tensor:
        return pyro.sample(
            self._site(f"z{level}"), dist.TransformedDistribution(posterior, [onto]) if onto else posterior
        )

    def _recognise(self, x: Tensor, pick: Callable[[int, Any, Any], Tensor], top_down: bool) -> list[Tensor]:
        """Pick each layer's latents from their guide, from the top. With ``top_down``, lower layers give h_l."""
        features, depth = by_rows(self.encoder, self.likelihood.features(x)), len(self.latent_dims)
        picked = [pick(depth, self.heads[-1](features), self.prior.onto_support())]
        h = self.layers.add_noise(depth, None, self.prior.standardised(picked[0])) if top_down else None
        for level in range(depth - 1, 0, -1):
            predicted = None if h is None else self.layers.predict(level, h)
            z = pick(level, self.heads[level - 1](features, predicted), None)
            h = None if h is None else self.layers.add_noise(level, predicted, z)
            picked.insert(0, z if h is None else h)
        return picked

    def _top_moments(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return self.heads[-1].moments(by_rows(self.encoder, features))

    def _embed(self, x: Tensor, layer: int) -> Tensor:
        return self._recognise(x, lambda _, q, onto: onto(q.mean) if onto else q.mean, True)[layer - 1]

    def _latent(self, particles: Particles, layer: int) -> Tensor:
        letter = "z" if layer == len(self.latent_dims) else "h"
        return particles.trace.nodes[self._site(f"{letter}{layer}")]["value"]

    def _width(self) -> int:
        own = 0 if self.arguments["decoder"] is None else 16 * self.dim  # a guess at a convolution's maps
        gps = [
            max(layer.width(), self.likelihood.integration_width()) for layer in self.layers.gps().values()
        ]
        return max(self.likelihood.num_outputs, *self.hidden_dims, 4 * max(self.latent_dims), own, *gps, 64)

    def _adapt(self, rows: Rows | Loader, summaries: Sequence[Summary]) -> None:
        self.prior.adapt(self.likelihood.features(summaries[0].sample))
        if self.layers.gps():
            self._start_gps(summaries[0].sample[:8192])
        elif self.arguments["decoder"] is None:
            self.layers.maps[0][-1].bias.copy_(self.likelihood.initial_output())

    def _start_gps(self, x: Tensor) -> None:
        """Start from PCA: a GP that meets meaningless latents settles for calling everything noise."""
        features = self.likelihood.features(x)
        scores, code = features @ whitening(features, max(self.latent_dims)), by_rows(self.encoder, features)
        centred = code - code.mean(0)
        ridge = 1e-3 * len(x) * torch.eye(code.shape[1], device=code.device)
        slopes = torch.linalg.solve(centred.T @ centred + ridge, centred.T @ scores).T
        for guide, above in zip(self.heads, (*self.latent_dims[1:], 0), strict=True):
            # A lower layer's noise takes the components that the layer above has no room for.
            own = slice(0 if guide.top_down else above, guide.dim)
            guide.head.weight[own], guide.head.bias[own] = slopes[own], -slopes[own] @ code.mean(0)
        for level, layer in self.layers.gps().items():
            inputs = scores[:, : self.latent_dims[level]] + 0.1 * torch.randn_like(
                layer.inducing_points[:1].expand(len(x), -1)
            )
            if level:
                layer.initialize(inputs)
            else:
                layer.start_on(inputs, x, self.likelihood)

    @staticmethod
    def _for_tables(options: dict[str, Any]) -> dict[str, Any]:
        return {} if options.get("weight_prior") is not None else {"transition": "residual"}

    def _memorises(self) -> bool:
        decoder = self.layers.maps[0]
        is_flexible = (
            self.arguments["transition"] in ("mlp", "residual") or self.arguments["decoder"] is not None
        )
        return is_flexible and not self.weights and any(p.requires_grad for p in decoder.parameters())

    def _run(self, job: Job) -> None:
        """A table's held-out rows are too dear to waste: a short last stage trains on all."""
        earlier = len(self.history)
        super()._run(job)
        if self.likelihood.keeps_types and job.is_spare and not job.only("max_time"):
            options = {key: value for key, value in job.options.items() if key != "checkpoint"}
            options |= {
                "epochs": max(3, ((self.history.best_epoch or 0) - earlier) // 3),
                "schedule": _gently,
            }
            self._train(replace(job, train=job.rows, held_out=None, options=options))
            self.history.stopped, self.history.held_out = "converged", 0.0

    def _training_defaults(self, num_rows: int) -> dict[str, Any]:
        transition = self.arguments["transition"]
        if transition == "gp":
            return {"loss": infer.ELBO(), "optimizer": infer.adam(0.005)}
        rate = (
            0.02 if transition == "linear" else min(4e-3, 0.04 / math.sqrt(max(self.hidden_dims, default=64)))
        )
        # A prior that learns fast would otherwise fold up a latent before the decoder has found a use for it.
        learns = isinstance(self.prior, GivenPrior) and any(p.requires_grad for p in self.prior.parameters())
        return {
            "loss": infer.ImportanceWeighted(8, warmup=200 * learns),
            "optimizer": infer.adam(
                rate, weight_decay=0.05 if transition != "linear" and not self.weights else 0.0
            ),
            # Rounding a mean to three digits would show beside a narrow noise.
            "tolerates_bfloat16": isinstance(self.likelihood, LIKELIHOODS["bernoulli"]),
        }


def _gently(step: int, spent: float) -> float:
    return SCHEDULES["linear"](step, spent) / 2


class _Layers(nn.Module):
    """The generative networks: the maps T_0, T_1, … and the matrices G_1, G_2, …"""

    def __init__(self, maps: Sequence[nn.Module], latent_dims: Sequence[int]) -> None:
        super().__init__()
        self.maps: Any = nn.ModuleList(maps)
        self.mixing = nn.ParameterList(torch.eye(size) for size in latent_dims)

    def gps(self) -> dict[int, GPLayer]:
        return {level: layer for level, layer in enumerate(self.maps) if isinstance(layer, GPLayer)}

    def weights(self) -> dict[str, Tensor]:
        """All parameters but those of GP layers, which declare their own."""
        theirs = tuple(f"layers.maps.{level}." for level in self.gps())
        return {key: value for key, value in self.named_parameters("layers") if not key.startswith(theirs)}

    def predict(self, level: int, above: Tensor) -> Tensor:
        """T_l, or its posterior mean if it is a GP."""
        if isinstance(self.maps[level], GPLayer):
            return self.maps[level].marginal().moments(above)[0]
        return by_rows(self.maps[level], above)

    def add_noise(self, level: int, predicted: Tensor | None, z: Tensor) -> Tensor:
        noise = linear(z, self.mixing[level - 1])
        return noise if predicted is None else predicted + noise


def _output_width(network: nn.Module, inputs: int, role: str) -> int:
    like = next(network.parameters(), torch.zeros(()))
    try:
        with torch.no_grad(), mode(network, training=False):
            return by_rows(network, like.new_zeros(2, inputs)).shape[-1]
    except (RuntimeError, AttributeError) as error:
        raise ValueError(
            f"The {role} must map a tensor [N, {inputs}] to one tensor of features: {error}"
        ) from error
