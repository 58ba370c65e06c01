"""The deep density model (Rippel and Adams 2013)."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ppdeep import cuda, files, infer
from ppdeep.distributions import DeepDensity, supports
from ppdeep.distributions.boltzmann.annealing import log_mean
from ppdeep.distributions.deep_density import encode
from ppdeep.infer.batches import Loader, Rows
from ppdeep.models.density import LogDensity
from ppdeep.models.job import Job
from ppdeep.models.unsupervised import Unsupervised, blocks, by_block
from ppdeep.nn import sites
from ppdeep.nn.clusters import Clusters
from ppdeep.nn.invertible import Coupling, Mixing, Rescaling, SigmoidPair, Warp
from ppdeep.nn.likelihood import Summary
from ppdeep.nn.marginal import Marginal
from ppdeep.nn.measured import Measured, limits
from ppdeep.nn.stacking import stacked
from ppdeep.nn.transforms import Given
from ppdeep.parts import sizes
from ppdeep.runtime import forked

MOST_COLUMNS = 4096
_BLOCK_CELLS = 2**16
_COMPONENTS = 64
_WARP_OPTIMISM = 15.0  # in nats: about what a column's warp gains on its own rows, and not on new ones


class DDM(Unsupervised):
    """An invertible map from independent codes to the data::

        z_k ~ marginal      x = f(z)      log p(x) = Σ_k log p(z_k) - log |det ∂f/∂z|

    Calling the model gives its distribution, for use as a prior or a likelihood.

    Args:
        dim: columns of data.
        depth: layers; by default 4, or 3 for ``"sigmoid"``.
        marginal: any continuous scalar Pyro distribution; by default N(0, 1), or Beta(2, 2) for ``"sigmoid"``.
        architecture: ``"onto"``, whose layers (a square linear map, a sum of sigmoids for each unit, and a
            coupling) reach the whole space, so that the density is exact; ``"sigmoid"``, the original's separate
            encoder and decoder; or a list of Pyro transforms, from standardised codes to the standardised data.
        hidden_dim: the width of the couplings' networks; 0 leaves them out.
        num_components: the most Gaussians in a last layer that takes their mixture to N(0, I); 0 leaves it out.
            By default 64, on a small table with the default marginal and architecture.
        bounds: (low, high), each ``None``, a number, or one for each column.
        levels: the data is whole grey levels from 0 to ``levels - 1``.
        name: a prefix for the site, the plate and parameters.

    Example:
        >>> x = torch.randn(200, 2).cumsum(1)
        >>> DDM(2).fit(x, epochs=2, seed=0).log_density(x).kind
        'exact'
    """

    likelihood: Measured

    def __init__(
        self,
        dim: int,
        depth: int | None = None,
        marginal: Any = None,
        architecture: Any = "onto",
        *,
        hidden_dim: int | None = None,
        num_components: int | None = None,
        bounds: Sequence[Any] | None = None,
        levels: int | None = None,
        name: str = "",
    ) -> None:
        super().__init__(name)
        (self.dim,) = sizes(dim, "dim")
        if dim > MOST_COLUMNS:
            raise ValueError(
                f"A DDM has square layers, and takes at most {MOST_COLUMNS} columns. Reduce them by PCA."
            )
        if isinstance(architecture, str) and architecture not in ("onto", "sigmoid"):
            raise ValueError(
                f"architecture must be 'onto', 'sigmoid' or a list of transforms, not {architecture!r}."
            )
        self.is_original = architecture == "sigmoid"
        self._is_usual = architecture == "onto" and marginal is None
        if num_components and not self._is_usual:
            raise ValueError("num_components needs the default marginal and architecture.")
        if num_components and (dim > 128 or num_components not in range(2, 257)):
            raise ValueError("A mixture takes at most 128 columns, and num_components from 2 to 256.")
        (depth,) = sizes((3 if self.is_original else 4) if depth is None else depth, "depth")
        hidden_dim = min(256, max(32, 2 * dim)) if hidden_dim is None else hidden_dim
        bounds = None if bounds is None else limits(bounds, dim)
        with self._building():
            self.likelihood = Measured(bounds, levels, plain=self.is_original)
            self.likelihood.build(self.dim)
            usual = dist.Beta(2.0, 2.0) if self.is_original else dist.Normal(0.0, 1.0)
            self.marginal = Marginal(usual if marginal is None else marginal)
            self.marginal.build(self.dim, self.dim)
            stages: list[list[nn.Module]]
            if not isinstance(architecture, str):
                stages = [[Given(copy.deepcopy(transform), dim)] for transform in list(architecture)[::-1]]
            elif self.is_original:
                stages = [[SigmoidPair(dim)] for _ in range(depth)]
            else:
                stages = [self._onto_layer(level, hidden_dim) for level in range(depth)]
            self.stages: Any = nn.ModuleList(map(nn.ModuleList, stages))
            self.clusters = (
                Clusters(dim, *sizes(num_components, "num_components")) if num_components else None
            )
            self.to_marginal = None if self.is_original else Rescaling(*self.marginal.moments)
        self.arguments.update(depth=depth, hidden_dim=hidden_dim, bounds=bounds)

    def _onto_layer(self, level: int, hidden_dim: int) -> list[nn.Module]:
        # Columns have shapes of their own, which are easiest to undo before anything mixes them.
        layers: list[nn.Module] = [Warp(self.dim, 12)] if level == 0 else []
        layers += [Mixing(self.dim), Warp(self.dim)]
        return (
            [*layers, Coupling(self.dim, hidden_dim, level % 2 == 1)]
            if hidden_dim and self.dim > 1
            else layers
        )

    def _distribution(self, layers: Sequence[Any], **options: Any) -> DeepDensity:
        last = options.get("top") or self.to_marginal
        layers = [*layers, last] if last else layers
        return DeepDensity(layers, self.marginal.scalar(), bulk=self.marginal.moments, **options)

    def _layers(self) -> list[Any]:
        return [self.likelihood, *(layer for stage in self.stages for layer in stage)]

    def forward(self, dtype: torch.dtype | None = None) -> DeepDensity:
        """The distribution of rows. Its draws have the type ``dtype``, by default that of the weights."""
        dtype = dtype or self.likelihood.blank.dtype
        return self._distribution(
            self._layers(), support=self.likelihood.support(), dtype=dtype, top=self.clusters
        )

    def model(self, x: Tensor | None, y: None = None, *, num_data: int | None = None) -> Tensor:
        """The generative program. With ``x=None`` it draws ``num_data`` new rows."""
        sites.register(self.name, likelihood=self.likelihood, stages=self.stages, marginal=self.marginal)
        with sites.rows(self.name, self._count(x, y, num_data), num_data, self.device):
            return pyro.sample(self._site("obs"), self(torch.float64), obs=x)

    def guide(self, x: Tensor | None, y: None = None, *, num_data: int | None = None) -> None:
        """The codes follow from the data, so there is nothing to guide."""

    # Training

    @staticmethod
    def _suggested(binary: bool) -> dict[str, Any]:
        return {}

    def _open_arguments(self) -> list[str]:
        return ["num_components"] * (self._is_usual and self.arguments["num_components"] is None)

    def _mixture_rows(self) -> int:
        """The most that the mixture is fitted to. On more rows the other layers do as well alone."""
        return min(10_000, max(2048, 2**23 // self.dim**2))

    def _settle(self, summaries: Sequence[Summary], rows: Rows | Loader) -> dict[str, Any]:
        is_small = self.dim <= 64 and len(rows) <= self._mixture_rows()
        return (
            {"num_components": min(_COMPONENTS, len(rows) + 1)} if is_small and self._open_arguments() else {}
        )

    def _adapt(self, rows: Rows | Loader, summaries: Sequence[Summary]) -> None:
        """Make each column normal, whiten, and shuffle the units so that each coupling splits them anew."""
        (x,) = rows.sample(max(4096, 4 * self.dim))
        x = self.likelihood.encode(self.likelihood.noised(x if len(x) > 1 else x.expand(256, -1)))[0]
        mixings = [layer for stage in self.stages for layer in stage if isinstance(layer, Mixing)]
        if mixings:
            warp = self.stages[0][0]
            warp.start(x, _least_gain(warp, x) if self.clusters else -math.inf)
            mixings[0].start(_whitening(warp.encode(x)[0]))
        for mixing in mixings[1:]:
            mixing.start(mixing.fixed[torch.randperm(self.dim, device=self.device)])
        for warp in (
            [layer for layer in self._layers() if isinstance(layer, Warp)][1:] if self.clusters else ()
        ):
            warp.straighten()  # so that flat clusters stay flat
        if mixings and not isinstance(self.marginal.scalar(), torch.distributions.Normal):
            # What the layers miss of a skewed marginal is alike in all units, and would add up along the
            # mean of the columns. Random signs undo that.
            mixings[-1].start(mixings[-1].fixed * (2 * torch.randint_like(mixings[-1].log_diagonal, 2) - 1))

    def _training_defaults(self, num_rows: int) -> dict[str, Any]:
        if self.is_original:
            return {
                "loss": infer.DensityPenalties(),
                "optimizer": infer.adam(min(0.006, 0.038 / self.dim**0.5)),
            }
        # The decay stands for a prior on the matrices, so it counts for less with more rows.
        optimizer = infer.adam(min(0.015, 0.05 / self.dim**0.5), min(4.0, 600 / num_rows))
        return {"loss": infer.ELBO(), "optimizer": optimizer, "patience": 100}

    def _hooks(self, job: Job) -> dict[str, Any]:
        return {"score": None}  # the loss itself is the best score

    def _run(self, job: Job) -> None:
        """The layers train under a fixed mixture, which is then fitted anew: to the held-out rows too, if spare."""
        if not self.history:
            self._fit_clusters(job)
        self._train(job)
        if any(parameter.requires_grad for parameter in self.parameters()):
            self._fit_clusters(job, on_all=job.is_spare)
        if self.clusters and (path := job.options.get("checkpoint")) and not self._is_copy:
            tree = files.read(path)
            tree["weights"] |= self.clusters.state_dict(prefix="model.clusters.")
            files.write(path, tree)

    @torch.no_grad()
    def _fit_clusters(self, job: Job, on_all: bool = False) -> None:
        if self.clusters and job.source:
            with forked(0):  # not the fit's seed, which a resumed fit need not share
                (x,) = (job.source.rows if on_all else job.source.train).sample(self._mixture_rows())
                self.clusters.start(encode(self._layers(), self.likelihood.noised(x))[0], _copies(x))

    def pretrain(self, x: Any, **options: Any) -> Self:
        """Train one layer at a time, each to take the codes of those below to the marginal.

        Each layer gets ``epochs``, and an equal share of ``max_time``. The options are those of `fit`.
        """
        with self._job([x], **options) as job:
            for level, stage in enumerate(self.stages):
                below = [self.likelihood, *(layer for lower in self.stages[:level] for layer in lower)]
                step = job.stage(f"layer{level + 1}", 1 / len(self.stages), **job.only("epochs"))
                step = step.mapped(lambda x, below=below: encode(below, x)[0])  # type: ignore[misc]
                settings = self._training_defaults(len(step.train)) | step.unshared().options
                program, seed = partial(self._layer_model, stage), int(torch.randint(2**31, (), device="cpu"))
                infer.fit(program, self.guide, step.train, validation=step.held_out, seed=seed, **settings)
            self._fit_clusters(job)
        return self

    def _layer_model(self, stage: nn.ModuleList, codes: Tensor, *, num_data: int | None = None) -> None:
        sites.register(self.name, stage=stage)
        with sites.rows(self.name, len(codes), num_data, self.device):
            pyro.sample("codes", self._distribution(list(stage)), obs=codes)

    # Answers

    def _block_rows(self) -> int:
        return cuda.room(_BLOCK_CELLS, self.device) // (self.dim * (4 if self.clusters else 1))

    def _by_block(self, x: Any, answer: Any, seed: int | None = None, copies: int = 1) -> tuple[Any, Tensor]:
        table = self._table(x)
        with self._running(seed):
            size = max(256 // copies, self._block_rows() // copies, 1)
            return table, by_block(self._rows([table]), partial(answer, self()), size)

    def log_density(self, x: Any, *, num_samples: int = 8, seed: int | None = None) -> LogDensity:
        """log p(x) for each row: exact, or a lower bound for ``"sigmoid"`` and for grey levels.

        Args:
            num_samples: for grey levels, the points in each row's cell at which the density is averaged.
        """
        (count,) = sizes(num_samples, "num_samples")
        if not self.likelihood.levels:
            table, values = self._by_block(x, lambda fn, x: fn.log_prob_bound(x).double())
            kind: Any = "lower_bound" if self.is_original else "exact"
            return LogDensity(table.wrap(values), table.wrap(torch.zeros_like(values)), kind)

        def averaged(fn: DeepDensity, x: Tensor) -> Tensor:
            return torch.stack(
                log_mean(fn.log_prob_bound(self.likelihood.noised(x.expand(count, -1, -1))).double()), 1
            )

        table, results = self._by_block(x, averaged, seed, count)
        values, stderr, ess = map(table.wrap, results.T)
        return LogDensity(values, stderr, "lower_bound", ess)

    def transform(self, x: Any, *, unconstrained: bool = False, seed: int | None = None) -> Any:
        """The codes z, [N, D]. With ``unconstrained``, carried to the whole line: for a Beta, their logits.

        Nothing is drawn; ``seed`` is there so that all families take the same call.
        """
        table, codes = self._by_block(x, lambda _, x: self._codes(x, unconstrained))
        return table.wrap(codes, [f"z1_{k}" for k in range(self.dim)])

    def _codes(self, x: Tensor, unconstrained: bool = False) -> Tensor:
        codes = encode(self().layers, x)[0]
        return codes if unconstrained else supports.onto(self.marginal.scalar().support)(codes)

    def sample(self, num_samples: int = 1, *, seed: int | None = None) -> Any:
        """New rows, held as the training data was."""
        with self._running(seed):
            return self._as_data(self._drawn(*sizes(num_samples, "num_samples")))

    def _drawn(self, count: int) -> Tensor:
        fn, size = self(torch.float64), max(256, self._block_rows())
        return torch.cat(
            [self.likelihood.settle(fn.sample((len(b),))) for b in blocks(np.arange(count), size)]
        )


def _copies(x: Tensor) -> Tensor | None:
    """A number for each distinct row, unless the columns have so few values that rows repeat by chance."""
    values = 1 + (x.sort(0).values.diff(dim=0) != 0).sum(0)
    distinct, groups = x.unique(dim=0, return_inverse=True)
    return groups if values.log().sum() > 2 * math.log(len(distinct)) - 1e-3 else None


def _least_gain(warp: Warp, x: Tensor) -> float:
    """What a column must gain to be warped. Warps undo skew and spikes, but they also bend flat clusters."""

    def score(least_gain: float) -> float:
        bent = warp.start(x, least_gain).sum().item()
        y, log_det = warp.encode(x[:1000])
        whitening = _whitening(y)
        with forked(0):
            found = stacked(y.double() @ whitening, 16)[2]
        return found + (log_det.mean() + whitening.logdet()).item() - _WARP_OPTIMISM * bent / len(x)

    return max((4 / len(x) ** 0.5, 0.7), key=score)


def _whitening(x: Tensor) -> Tensor:
    """The symmetric one, which keeps each output nearest its own column. Few rows shrink it towards none."""
    covariance = x.T.double() @ x.double() / len(x)
    values, vectors = torch.linalg.eigh(covariance)
    ridge = (1e-5 + min(1.0, 0.1 * (x.shape[1] / len(x)) ** 2)) * values.mean().clamp(min=1e-6)
    return (vectors * (values.clamp(min=0) + ridge).rsqrt()) @ vectors.T
