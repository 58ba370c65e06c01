"""What the RBM and the DBM share: a program with one Boltzmann site, and answers from its posterior."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor

from ppdeep import cuda, infer
from ppdeep.distributions import Boltzmann
from ppdeep.distributions.boltzmann import AIS, LogPartition
from ppdeep.distributions.boltzmann.distribution import SAMPLING_TEMPERATURES
from ppdeep.distributions.boltzmann.posterior import Posterior
from ppdeep.infer.batches import Batch, Loader, Rows, is_blank
from ppdeep.models.density import LogDensity
from ppdeep.models.job import Job
from ppdeep.models.unsupervised import BLOCK, Latent, blocks, has_holes
from ppdeep.nn import BoltzmannLayers, Gaussian, Likelihood, sites
from ppdeep.nn.discrete import BinaryUnits, Probabilities
from ppdeep.nn.likelihood import Summary
from ppdeep.parts import sizes

BINARY: dict[str, type[Likelihood]] = {"bernoulli": BinaryUnits, "probabilities": Probabilities}
TYPICAL_ROWS = 1024
_CHAIN_CELLS = 2**18
_QUICK = AIS(num_chains=64, tolerance=0.2, min_temperatures=100, max_temperatures=400, max_states=2**14)


def usual_width(dim: int) -> int:
    return min(500, max(16, 2 * dim))


def usual_patience(dim: int) -> int:
    """In steps. It is long, as a score that rests on AIS is noisy; but few weights settle sooner."""
    return min(1500, max(450, 40 * dim))


def visible_units(given: Any, named: dict[str, type[Likelihood]], dim: int) -> Likelihood:
    if given not in named:
        raise ValueError(f"likelihood must be one of {', '.join(map(repr, named))}, not {given!r}.")
    likelihood = named[given]()
    likelihood.build(dim)
    return likelihood


def rough_log_z(fn: Boltzmann) -> float:
    """For validation scores. A fit keeps its best one, so this must not err low where chains miss a mode.

    Short runs are biased both ways by about as much. So their mean serves, unless the forward run, which tends
    to be too low, or the mean-field bound exceeds it.
    """
    found = _QUICK(fn.machine, fn.base, fn.starts)
    return max((found.forward + found.reverse) / 2, found.forward, found.least)


class Undirected(Latent):
    """A Boltzmann machine over the data. Its hidden layers are summed out, so its guide is empty."""

    layers: BoltzmannLayers

    def _noise(self) -> Tensor | None:
        return self.likelihood.noise() if isinstance(self.likelihood, Gaussian) else None

    def _distribution(self, **options: Any) -> Boltzmann:
        if isinstance(self.likelihood, Gaussian):
            options |= {"shift": self.likelihood.center, "scale": self.likelihood.spread}
        return self.layers(self._noise(), **options)

    def model(self, x: Tensor | None, y: None = None, *, num_data: int | None = None) -> Tensor:
        """The generative program. With ``x=None`` it draws ``num_data`` new rows."""
        sites.register(self.name, likelihood=self.likelihood, layers=self.layers)
        with sites.rows(self.name, self._count(x, y, num_data), num_data, self.device):
            return pyro.sample(self._site("obs"), self._distribution(), obs=x)

    def guide(self, x: Tensor | None, y: Tensor | None = None, *, num_data: int | None = None) -> None:
        """There is no latent site to guide."""

    # Training

    def _why_complete(self) -> str | None:
        others = "SigmoidBeliefNet, DBN or DLGM"
        return f"{type(self).__name__} trains on complete rows only. Drop or fill such rows, or use {others}"

    def _adapt(self, rows: Rows | Loader, summaries: Sequence[Summary]) -> None:
        self.layers.start(self._distribution().as_units(summaries[0].sample), real=self._noise() is not None)

    def _typical(self, rows: Rows | Loader) -> Tensor:
        return self._distribution().as_units(rows.sample(TYPICAL_ROWS)[0])

    def _hold(self, rows: Rows | Loader) -> None:
        if not self.history:
            self.layers.recenter(self._typical(rows), self._noise())

    def _hooks(self, job: Job) -> dict[str, Any]:
        typical = self._typical(job.train)
        return {"before_score": lambda: self.layers.recenter(typical, self._noise())}

    def _training_defaults(self, num_rows: int) -> dict[str, Any]:
        return {
            "loss": infer.PersistentContrastiveDivergence(4),
            "optimizer": infer.adam(min(0.02, 0.08 / self.dim**0.5), weight_decay=0.02, momentum=0),
            "patience": usual_patience(self.dim),
        }

    def _score(self, num_samples: int, *batch: Tensor) -> Tensor:
        fn = self._distribution()
        return (rough_log_z(fn) - Posterior(fn, batch[0]).log_mass(1)[0]).sum()

    # Answers

    def log_partition(self, ais: AIS | None = None) -> LogPartition:
        """log Z with its error, and the forward and reverse estimates behind it."""
        with self._running(None):
            return self._distribution().log_partition(ais)

    def _posteriors(self, rows: Rows, num_chains: int) -> Iterator[tuple[np.ndarray, Posterior]]:
        fn, holes = self._distribution(), self._which(rows, has_holes)
        for holed in np.unique(holes):
            chains = num_chains if holed or len(self.latent_dims) > 1 else 1
            size = max(1, cuda.room(_CHAIN_CELLS, self.device) // (chains * max(self.layers.dims)))
            for chosen in blocks(np.flatnonzero(holes == holed), size):
                yield chosen, Posterior(fn, rows.take(chosen)[0])

    def log_density(
        self, x: Any, *, num_samples: int = 16, seed: int | None = None, ais: AIS | None = None
    ) -> LogDensity:
        """log p(x) for each row. Missing cells are integrated out.

        Args:
            num_samples: annealed chains for each row whose hidden layers and missing cells are too many to sum.
            ais: how to find log Z. It has a seed of its own, and is found once for given weights.
        """
        table, (num_samples,) = self._table(x), sizes(num_samples, "num_samples")
        log_z, exact = self.log_partition(ais), True
        with self._running(seed):
            rows = self._rows([table])
            results = torch.empty(3, len(rows), dtype=torch.float64, device=self.device)
            for chosen, posterior in self._posteriors(rows, num_samples):
                results[:, chosen], exact = posterior.log_mass(num_samples), exact and posterior.is_exact
            results[0] -= log_z.value
            results[:2, self._which(rows, is_blank)] = 0
        values, stderr, ess = map(table.wrap, results)
        kind: Any = "ais" if log_z.num_temperatures else "exact" if exact else "lower_bound"
        return LogDensity(values, stderr, kind, None if exact else ess, log_z.stderr)

    def sample(
        self, num_samples: int = 1, *, seed: int | None = None, num_temperatures: int = SAMPLING_TEMPERATURES
    ) -> Any:
        """New rows: exact if one side is small, else each from its own chain, annealed from the base rates."""
        count, num_temperatures = sizes((num_samples, num_temperatures), "num_samples and num_temperatures")
        with self._running(seed):
            return self._as_data(self._drawn(count, num_temperatures))

    def _drawn(self, count: int, num_temperatures: int = SAMPLING_TEMPERATURES) -> Tensor:
        fn = self._distribution()
        return torch.cat(
            [fn.sample((len(block),), num_temperatures) for block in blocks(np.arange(count), BLOCK)]
        )

    def sample_posterior(self, x: Any, num_samples: int = 1, *, seed: int | None = None) -> list[Any]:
        """Draws of each hidden layer given ``x``, from the data up: [num_samples, N, K] each."""
        table, (count,) = self._table(x), sizes(num_samples, "num_samples")
        with self._running(seed):
            return list(map(table.unlabelled, self._layers_given(table.values, count)))

    def _layers_given(self, x: Any, count: int) -> list[Tensor]:
        layers = [self.likelihood.blank.new_empty(count, len(x), size) for size in self.latent_dims]
        for chosen, posterior in self._posteriors(Rows((x,), self.device), count):
            for layer, drawn in zip(layers, posterior.draws(count)[1:], strict=True):
                layer[:, chosen] = drawn
        return layers

    def _log_density_of(self, batch: Batch, num_samples: int) -> Tensor:
        return self.log_density(*batch).values  # its samples are whole chains, of which few are needed

    def _embed(self, x: Tensor, layer: int) -> Tensor:
        return Posterior(self._distribution(), x).means(1)[layer]

    def _posterior_mean(self, rows: Rows, layer: int, num_chains: int = 16) -> Tensor:
        return torch.cat(
            [posterior.means(num_chains)[layer] for _, posterior in self._posteriors(rows, num_chains)]
        )

    def _guess(self, rows: Rows, num_draws: int | None, num_particles: int) -> Tensor:
        if num_draws is None:
            return self.likelihood.settle(self._posterior_mean(rows, 0, max(1, num_particles // 16)))
        return torch.cat(
            [posterior.draws(num_draws)[0] for _, posterior in self._posteriors(rows, num_draws)], 1
        )
