"""Densities, imputations, embeddings and samples, for any family that draws each row from its own latents."""

import math
from typing import Any

import numpy as np
import torch
from pyro import poutine
from torch import Tensor

from ppdeep import infer
from ppdeep.distributions.integrated import Averaged
from ppdeep.infer.batches import Rows
from ppdeep.infer.particles import Particles, draw
from ppdeep.models.density import LogDensity
from ppdeep.models.unsupervised import BLOCK, Latent
from ppdeep.parts import sizes

_RESTARTS = 4


class Directed(Latent):
    """A model whose guide proposes latents for importance sampling. A family adds `_embed` and `_width`."""

    _usual_particles = 1024  # they cost little beside the fitting of a row's proposal

    def _width(self) -> int:
        """The most numbers that the model holds for one particle of one row."""
        raise NotImplementedError

    def _latent(self, particles: Particles, layer: int) -> Tensor:
        """One layer's values in a run of the model."""
        return particles.model[self._site(f"z{layer}")]["value"]

    def _knows(self, x: Tensor) -> Tensor:
        return super()._knows(x) & (self._stand_in() is None)

    def _score(self, num_samples: int, *batch: Tensor) -> Tensor:
        options: dict[str, Any] = {"num_samples": num_samples, "width": self._width()}
        return -infer.importance_sample(
            self.model, self._stand_in() or self.guide, batch, **options
        ).log_density.sum()

    def _estimate(self, rows: Rows, refine: bool, **options: Any) -> infer.Estimate:
        guide = self._stand_in() or self.guide
        options |= {"prior_share": 0.05, "refine": refine, "width": self._width()}
        found = infer.importance_sample(self.model, guide, rows, **options)
        # A row's Gaussians can all settle in a poor mode. Where that is rare, and so cheap to mend, start anew.
        for _ in range(_RESTARTS if refine else 0):
            lost = np.flatnonzero((found.ess < min(5, options["num_samples"] / 50)).cpu())
            if not 0 < len(lost) <= max(8, len(rows) // 4):
                break
            again = infer.importance_sample(self.model, guide, rows.subset(lost), **options)
            better = (again.ess > found.ess[lost]).cpu().numpy()
            for name, values in vars(again).items():
                if values is not None:
                    getattr(found, name)[lost[better]] = values[better]
        return found

    def log_density(
        self, x: Any, *, num_samples: int = 1000, seed: int | None = None, refine: bool = False
    ) -> LogDensity:
        """log p(x) for each row, by importance sampling. Missing cells are integrated out.

        Args:
            refine: fit a proposal to every row, as is always done for rows with missing cells. It is slower,
                and pays where ``ess`` is low.
        """
        table = self._table(x)
        with self._running(seed):
            rows = self._rows([table])
            holes = ~self._which(rows, self._knows) | refine | bool(self._stand_in())
            results = torch.empty(3, len(rows), dtype=torch.float64, device=self.device)
            for refined in np.unique(holes):
                chosen = np.flatnonzero(holes == refined)
                found = self._estimate(rows.subset(chosen), bool(refined), num_samples=num_samples)
                results[:, chosen] = torch.stack([found.log_density, found.stderr, found.ess])
        values, stderr, ess = map(table.wrap, results)
        return LogDensity(values, stderr, "lower_bound", ess)

    def _guess(self, rows: Rows, num_draws: int | None, num_particles: int) -> Tensor:
        def cells(particles: Particles) -> Any:
            return particles.model[self._site("obs")]["fn"]

        def statistic(particles: Particles) -> Tensor:
            if isinstance(found := cells(particles), Averaged):
                return self.likelihood.statistic(found.cells).mean(0)
            return self.likelihood.statistic(found)

        if num_draws is None:
            found: Any = self._estimate(rows, True, num_samples=num_particles, mean_of=statistic)
            return self.likelihood.settle(found.mean)
        found = self._estimate(
            rows, True, num_samples=num_particles, draw_of=lambda p: cells(p).sample(), num_draws=num_draws
        )
        return found.draws.movedim(1, 0)

    def _posterior_mean(self, rows: Rows, layer: int) -> Tensor:
        found: Any = self._estimate(rows, True, num_samples=512, mean_of=lambda p: self._latent(p, layer))
        return found.mean

    def sample(self, num_samples: int = 1, *, seed: int | None = None) -> Any:
        """New rows, held as the training data was."""
        return self._generate(sizes(num_samples, "num_samples")[0], seed, {})

    def _generate(self, count: int, seed: int | None, given: dict[str, Tensor]) -> Any:
        def run(start: int, size: int) -> Tensor:
            model = poutine.condition(
                self.model, {name: v[start : start + size] for name, v in given.items()}
            )
            particles = draw(model, self.guide, (None,), {"num_data": size}, None, purpose="density")
            return particles.model[self._site("obs")]["value"]

        with self._running(seed):
            # Rows that share a draw of the global sites are alike, so such draws are renewed often.
            shared = draw(lambda x: None, self.guide, (None,), {}, None, purpose="density").shares_draws()
            block = min(BLOCK, math.ceil(count / 64) if shared else self._block_size(self._width()))
            blocks = [run(start, min(block, count - start)) for start in range(0, count, block)]
        return self._as_data(torch.cat(blocks))
