"""What sigmoid belief nets and deep belief nets share: directed layers of bits under some top distribution."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor

from ppdeep import cuda, infer
from ppdeep.bits import flip
from ppdeep.distributions import Bits
from ppdeep.distributions.autoregressive import BitsMixture
from ppdeep.infer.batches import Loader, Rows, is_blank
from ppdeep.models.directed import Directed
from ppdeep.models.job import Job
from ppdeep.models.rbm import RBM, stack, untrained
from ppdeep.models.undirected import TYPICAL_ROWS
from ppdeep.models.unsupervised import Latent, blocks
from ppdeep.nn import sites
from ppdeep.nn.beliefs import BeliefLayers
from ppdeep.nn.likelihood import Summary
from ppdeep.parts import sizes

# For a row with holes: completions in its proposal, rounds in which they improve, and particles in each round.
_COMPLETIONS, _ROUNDS, _TRIES = 7, 10, 4
_REPEATS = 8


class Beliefs(Directed):
    """A family gives `_top` and, in `model`, calls `_downward` from it."""

    layers: BeliefLayers
    _usual_particles = Latent._usual_particles
    _prior_share = 0.0  # of the particles that score a complete row

    def _top(self) -> Any:
        """The distribution of the highest directed layer, for scoring: it may lack a constant."""
        raise NotImplementedError

    @property
    def _depth(self) -> int:
        return len(self.layers.generative)

    def _downward(self, z: Tensor, x: Tensor | None, holes: bool = False) -> Tensor:
        for level in range(self._depth - 1, 0, -1):
            below = Bits(self.layers.down(level, z), complete=True)
            z = pyro.sample(self._site(f"z{level}"), below, infer={"parents": [self._site(f"z{level + 1}")]})
        cells = self._cells(self.layers.down(0, z), x, holes)
        return pyro.sample(self._site("obs"), cells, obs=x, infer={"parents": [self._site("z1")]})

    def _cells(self, logits: Tensor, x: Tensor | None, holes: bool) -> Any:
        return Bits(logits)

    def _highest(self, top: Any) -> Tensor:
        return pyro.sample(self._site(f"z{self._depth}"), top, infer={"parents": []})

    def guide(
        self, x: Tensor | None, y: Tensor | None = None, *, num_data: int | None = None
    ) -> Tensor | None:
        """The recognition program; it returns its highest layer's draw."""
        sites.register(self.name, **{"layers.recognition": self.layers.recognition})
        if x is None:
            return None
        return self._upward(Bits(self.layers.up(1, self.likelihood.features(x)), complete=True), num_data)

    def _upward(self, first: Any, num_data: int | None = None) -> Tensor:
        with sites.rows(self.name, first.batch_shape[-1], num_data, self.device):
            z = pyro.sample(self._site("z1"), first)
            for level in range(2, self._depth + 1):
                z = pyro.sample(self._site(f"z{level}"), Bits(self.layers.up(level, z), complete=True))
        return z

    def _embed(self, x: Tensor, layer: int) -> Tensor:
        means = self.likelihood.features(x)
        for level in range(1, layer + 1):
            means = self.layers.up(level, means).sigmoid()
        return means

    def _width(self) -> int:
        return 2 * max(self.dim, *self.latent_dims)

    def _adapt(self, rows: Rows | Loader, summaries: Sequence[Summary]) -> None:
        self.layers.generative[0][0].bias.copy_(self.likelihood.initial_output())

    def _stack(self, job: Job, share: float, given: Sequence[RBM], above: Sequence[RBM] = ()) -> list[RBM]:
        """Train an RBM for each directed layer, and any ``above`` them, and tie both of a layer's maps to it."""
        rate = self.likelihood.center.to(self.likelihood.blank)
        machines = [*untrained(self.layers.dims), *above]
        # An RBM takes no holes, so in this stage they get bits at their column's rate.
        job = job.mapped(lambda x: x.where(~x.isnan(), flip(rate, x.shape)) if x.is_floating_point() else x)
        stacked = stack(machines, given, job, self.likelihood.blank, share, mirrored=True)
        with torch.no_grad():
            for level, rbm in enumerate(stacked[: self._depth]):
                self.layers.tie(level, rbm.layers(), self.layers.rate(level) if level else rate)
        return stacked

    def _hooks(self, job: Job) -> dict[str, Any]:
        features = self.likelihood.features(job.train.sample(TYPICAL_ROWS)[0])
        return {"before_score": lambda: self._recenter(features)}

    def _recenter(self, features: Tensor) -> None:
        self.layers.recenter(features)

    # Importance sampling

    def _scored(self, holes: bool, *batch: Tensor) -> Tensor:
        """`model` without labels or constants; the rows come last in the batch."""
        with sites.rows(self.name, len(batch[-1]), None, self.device):
            return self._downward(self._highest(self._top()), batch[-1], holes)

    def _estimate(self, rows: Rows, refine: bool, **options: Any) -> infer.Estimate:
        if not refine:
            options |= {"prior_share": self._prior_share, "width": self._width()}
            return infer.importance_sample(partial(self._scored, False), self.guide, rows, **options)
        if "mean_of" not in options and "draw_of" not in options:
            return self._with_holes(rows, **options)
        # In a large net one particle takes nearly all the weight, so each draw gets a proposal of its own.
        draws = options.get("num_draws")
        repeats = draws or _REPEATS
        options |= {"num_samples": max(32, options["num_samples"] // repeats), "num_draws": 1 if draws else 0}
        found = self._with_holes(rows.subset(np.arange(len(rows)).repeat(repeats)), **options)
        return infer.Estimate(
            found.log_density[::repeats],
            found.stderr[::repeats],
            found.ess[::repeats],
            None if found.mean is None else found.mean.unflatten(0, (-1, repeats)).mean(1),
            None if found.draws is None else found.draws[:, 0].unflatten(0, (-1, repeats)),
        )

    def _with_holes(self, rows: Rows, **options: Any) -> infer.Estimate:
        """The proposal is a mixture of the guide at several completions of the row."""
        model, width = partial(self._scored, True), self._width()

        def guide(logits: Tensor, x: Tensor) -> Tensor:
            return self._upward(BitsMixture(logits))

        proposed = rows.mapped(lambda x: (self._explanations(x), x))
        found = infer.importance_sample(model, guide, proposed, width=width, **options)
        empty = np.flatnonzero(self._which(rows, is_blank))
        if len(empty) and ("mean_of" in options or "draw_of" in options):
            prior = infer.importance_sample(model, lambda x: None, rows.subset(empty), width=width, **options)
            for name in ("mean", "draws"):
                if getattr(found, name) is not None:
                    getattr(found, name)[empty] = getattr(prior, name)
        found.log_density[empty], found.stderr[empty], found.ess[empty] = 0, 0, options["num_samples"]
        return found

    def _explanations(self, x: Tensor) -> Tensor:
        """The first layer's logits [N, M, K] at likely completions of each row, and at its usual rates."""
        holed = x.to(self.likelihood.blank).repeat_interleave(_COMPLETIONS, 0)

        def logits(filled: Tensor) -> Tensor:
            return self.layers.up(1, self.likelihood.features(holed.where(~holed.isnan(), filled)))

        def guide(first: Tensor, x: Tensor) -> Tensor:
            return self._upward(Bits(first, complete=True))

        options: dict[str, Any] = {"num_samples": _TRIES, "num_draws": 1, "width": self._width()}
        filled = holed
        for _ in range(_ROUNDS if holed.isnan().any() else 0):
            found: Any = infer.importance_sample(
                partial(self._scored, True),
                guide,
                (logits(filled), holed),
                draw_of=lambda particles: particles.model[self._site("obs")]["fn"].sample(),
                **options,
            )
            filled = found.draws[:, 0]
        usual = self.layers.rate(1).logit(0.01).expand(len(x), 1, -1)
        return torch.cat([logits(filled).unflatten(0, (len(x), -1)), usual], 1)

    # Gibbs sampling

    def _net(self, x: Tensor) -> Any:
        return self.layers.distribution(self._top())

    def _gibbs(self, x: Tensor, count: int, num_sweeps: int) -> list[Tensor]:
        starts = [self.likelihood.features(x).expand(count, -1, -1)]
        for level in range(1, self._depth + 1):
            starts.append(Bits(self.layers.up(level, starts[-1])).sample())
        return self._net(x).gibbs(x, starts[1:], num_sweeps)

    def sample_posterior(
        self, x: Any, num_samples: int = 1, *, num_sweeps: int = 10, seed: int | None = None
    ) -> list[Any]:
        """Draws of each layer given ``x``, from the data up: [num_samples, N, K] each.

        Each is the end of a Gibbs chain of its own, which starts from the guide.
        """
        table, (count, num_sweeps) = (
            self._table(x),
            sizes((num_samples, num_sweeps), "num_samples and num_sweeps"),
        )
        with self._running(seed):
            rows, parts = self._rows([table]), []
            for chosen in blocks(
                np.arange(len(rows)), max(1, cuda.room(2**19, self.device) // (count * self._width()))
            ):
                parts.append(self._gibbs(rows.take(chosen)[0], count, num_sweeps))
        return [table.unlabelled(torch.cat(layer, 1)) for layer in zip(*parts, strict=True)]
