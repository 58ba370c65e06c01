"""The deep belief net (Hinton, Osindero and Teh 2006)."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ppdeep import data, infer
from ppdeep.bits import flip
from ppdeep.distributions import Boltzmann
from ppdeep.distributions.boltzmann import AIS, LogPartition
from ppdeep.infer.batches import Loader, Rows, is_blank
from ppdeep.infer.loop import BATCH_SIZE
from ppdeep.infer.schedule import SCHEDULES
from ppdeep.models.beliefs import Beliefs
from ppdeep.models.density import LogDensity
from ppdeep.models.job import Job
from ppdeep.models.labels import Hybrid, TopRBM, label_column, label_given, observe_label
from ppdeep.models.rbm import RBM
from ppdeep.models.undirected import BINARY, rough_log_z, usual_patience, usual_width, visible_units
from ppdeep.nn import BoltzmannLayers, sites
from ppdeep.nn.beliefs import BeliefLayers
from ppdeep.nn.likelihood import Columns, Summary
from ppdeep.parts import sizes

_RATES = (0.5, 0.15, 0.05)  # what `select` tries by default, as factors on the learning rate


class DBN(Beliefs):
    """An RBM over the top two layers, and directed layers below::

        z_{L-1} ~ RBM(z_{L-1}, z_L)      z_l ~ Bernoulli(σ(W_l z_{l+1} + b_l))      x ~ Bernoulli(σ(W_0 z_1 + b_0))

    z_L is summed out, and is no site. `fit` runs `pretrain`, `up_down`, `select` and `finish` in turn.

    Args:
        dim: columns of data.
        latent_dims: two layers or more, nearest the data first.
        num_classes: adds a label to the top RBM, the site ``label``. Training then takes ``y``, codes from 0.
        likelihood, name: as for `RBM`, but binary only.

    Example:
        >>> x = (torch.rand(200, 8) < 0.3).float()
        >>> model = DBN(8, latent_dims=(6, 6), num_classes=2).fit(x, x[:, 0], epochs=2, seed=0)
        >>> model.predict(x).shape, model.sample(5, label=1).shape
        (torch.Size([200]), torch.Size([5, 8]))
    """

    def __init__(
        self,
        dim: int,
        latent_dims: Sequence[int] | None = None,
        num_classes: int | None = None,
        likelihood: str = "bernoulli",
        *,
        name: str = "",
    ) -> None:
        super().__init__(name)
        (self.dim,) = sizes(dim, "dim")
        usual = (usual_width(dim), 2 * usual_width(dim))
        self.latent_dims = sizes(usual if latent_dims is None else latent_dims, "latent_dims")
        if len(self.latent_dims) < 2:
            raise ValueError("A DBN needs two hidden layers or more; with one, use RBM.")
        with self._building():
            self.likelihood = visible_units(likelihood, BINARY, self.dim)
            self.layers = BeliefLayers((self.dim, *self.latent_dims[:-1]), "linear")
            self.top = BoltzmannLayers(self.latent_dims[-2:], num_classes)
            self.labels = label_column(num_classes)
        self.arguments["latent_dims"] = self.latent_dims

    def model(self, x: Tensor | None, y: Tensor | None = None, *, num_data: int | None = None) -> Tensor:
        """The generative program. With ``x=None`` it draws ``num_data`` new rows; a NaN in ``y`` is unknown."""
        sites.register(self.name, **{"layers.generative": self.layers.generative, "top": self.top})
        count = self._count(x, None if self.labels else y, num_data)
        with sites.rows(self.name, count, num_data, self.device):
            top = self.top()
            z = self._highest(top)
            if y is not None:
                observe_label(self._site("label"), top, z, y)
            return self._downward(z, x)

    def _top(self) -> Boltzmann:
        return self.top(log_z=0.0)

    def _columns(self) -> dict[str, Columns]:
        return {"x": self.likelihood} | ({"y": self.labels} if self.labels else {})

    @classmethod
    def from_data(cls, x: Any, y: Any = None, **options: Any) -> Self:
        """An untrained model with the dimension and starting values of ``x``, and the classes of ``y``."""
        if y is None:
            return super().from_data(x, **options)
        codes = data.read(y, 1, name="y").values
        options.setdefault("num_classes", max(2, int(codes[codes == codes].max()) + 1))
        return cls(data.read(x).values.shape[1], **options)._started_on([x, y])

    # The four steps of training

    @contextmanager
    def _given(self, x: Any, y: Any, options: dict[str, Any]) -> Iterator[Job]:
        settings = {key: value for key, value in options.items() if key != "discriminative"}
        if options.get("discriminative") and not self.labels:
            raise ValueError("discriminative needs labels: build the DBN with num_classes.")
        with self._job([x] if y is None else [x, y], **settings) as job:
            yield replace(job, options=job.options | {"discriminative": options.get("discriminative")})

    def _train(self, job: Job) -> infer.History:
        options = dict(job.options)
        if weight := options.pop("discriminative", None):
            generative = options.get("loss") or self._training_defaults(len(job.train))["loss"]
            options["loss"] = Hybrid(generative, self._label_loss, weight)
        return super()._train(replace(job, options=options))

    def fit(self, x: Any, y: Any = None, **options: Any) -> Self:  # type: ignore[override]
        """Run the four steps. A second call skips the first, and without held-out rows the third is skipped.

        Args:
            options: those of `DLGM.fit`, and ``discriminative``: the weight of a further term,
                log p(y | x) through the recognition maps, in all steps but the first.
                Each greedy layer gets ``epochs``, and the later steps share as many. A tenth of the rows, at
                most 2000, is held out until the last step, even if ``epochs`` is given.
        """
        with self._given(x, y, options) as job:
            if self.top.is_fresh():
                self._pretrain(job.for_another_program(), 0.4)
                job = job.stage(None, 0.6, **job.only("epochs"))
            total = job.options.get("epochs")
            if job.held_out is None:
                self._train(job)
            elif total == 1:
                self._finish(job)
            else:
                self._last_three_steps(job, total)
        return self

    def pretrain(self, x: Any, y: Any = None, *, rbms: Sequence[RBM] = (), **options: Any) -> Self:
        """Step 1: replace the weights by those of a greedy stack of RBMs, tied in both directions.

        Args:
            rbms: trained RBMs for the lowest layers; the rest are trained here.
        """
        options.pop("discriminative", None)  # it belongs to the later steps
        with self._job([x] if y is None else [x, y], **options) as job:
            self._pretrain(job, 1.0, rbms)
        return self

    def up_down(self, x: Any, y: Any = None, **options: Any) -> Self:
        """Step 2: train all layers with the two directions untied, and keep the best state on held-out rows."""
        with self._given(x, y, options) as job:
            self._train(job)
        return self

    def select(self, x: Any, y: Any = None, *, candidates: Sequence[dict], **options: Any) -> dict[str, Any]:
        """Step 3: try each candidate's options of `up_down` from the present state, and return the best.

        The model is left as it was. With labels the score is their log-loss, and otherwise the log-density.
        """
        with self._given(x, y, options) as job:
            return self._select(job, candidates)

    def finish(self, x: Any, y: Any = None, *, epochs: int, **options: Any) -> Self:
        """Step 4: go on with `up_down` on all rows. Nothing is left to stop it, so it needs ``epochs``."""
        with self._given(x, y, options | {"epochs": epochs, "validation": None}) as job:
            self._finish(job)
        return self

    def _pretrain(self, job: Job, share: float, given: Sequence[RBM] = ()) -> None:
        with torch.device("cpu"):
            top = TopRBM(self.latent_dims[-2], self.latent_dims[-1], self.arguments["num_classes"])
        self.top.load_state_dict(self._stack(job, share, given, [top])[-1].layers.state_dict())

    def _last_three_steps(self, job: Job, epochs: int | None) -> None:
        first = {"epochs": int(0.7 * epochs)} if epochs else {}
        steps = self._train(job.stage("up_down", 0.6, **first))["step"][-1]
        size = job.options.get("batch_size", BATCH_SIZE)
        run = steps / (job.train.steps if isinstance(job.train, Loader) else math.ceil(len(job.train) / size))
        schedule = job.options.get("schedule", "linear")
        candidates = [{"schedule": partial(_scaled, schedule, rate)} for rate in _RATES]
        best = self._select(job.stage("select", 0.1, epochs=math.ceil(run / 20)), candidates)
        left = epochs - first["epochs"] if epochs else math.ceil(run / 4)
        self._finish(job.stage(None, 0.3, epochs=left, **best))

    def _select(self, job: Job, candidates: Sequence[dict]) -> dict[str, Any]:
        if job.held_out is None or not candidates:
            raise ValueError("Selection needs validation rows and at least one candidate.")
        start, scores = copy.deepcopy(self.state_dict()), []
        for number, settings in enumerate(candidates):
            trial = job.stage(str(number), 1 / len(candidates), **job.only("epochs"))
            trial = replace(trial, options=trial.options | {"history": infer.History()} | settings)
            try:
                scores.append(np.nanmin(self._train(trial)["validation"]))
            except infer.DivergenceError:
                scores.append(math.inf)
            finally:
                self.load_state_dict(start)
        return candidates[int(np.argmin(scores))]

    def _finish(self, job: Job) -> None:
        self._train(replace(job, train=job.rows, held_out=None))

    def _held_out_share(self, rows: Rows | Loader, options: dict[str, Any]) -> float | None:
        return super()._held_out_share(rows, {})

    def _adapt(self, rows: Rows | Loader, summaries: Sequence[Summary]) -> None:
        super()._adapt(rows, summaries)
        self.top.start(super()._embed(summaries[0].sample, self._depth))

    def _recenter(self, features: Tensor) -> None:
        self.top.recenter(self.layers.recenter(features))

    def _training_defaults(self, num_rows: int) -> dict[str, Any]:
        wake_sleep = infer.ReweightedWakeSleep(5, sleep=0.5)
        return {
            "loss": infer.PersistentContrastiveDivergence(4, bound=wake_sleep),
            "optimizer": infer.adam(min(0.005, 0.03 / self.dim**0.5), weight_decay=0.02, momentum=0),
            "patience": usual_patience(self.dim),
        }

    def _label_loss(self, x: Tensor, y: Tensor) -> Tensor:
        """-log p(y | x), summed. In training, units are drawn as bits and pass gradients as if they were not."""
        z = self.likelihood.features(x)
        for level in range(1, self._depth + 1):
            z = self.layers.up(level, z).sigmoid()
            z = z + (flip(z) - z).detach() if torch.is_grad_enabled() else z
        return -label_given(self.top(validate_args=False), z).log_prob(y.reshape(-1, 1)).sum()

    def _score(self, num_samples: int, *batch: Tensor) -> Tensor:
        if self.labels:
            return sum(map(self._label_loss, *(part.split(256) for part in batch)))  # type: ignore[return-value]
        found = infer.importance_sample(
            partial(self._scored, False), self.guide, batch, num_samples=num_samples, width=self._width()
        )
        return (rough_log_z(self.top()) - found.log_density).sum()

    # Answers

    def log_partition(self, ais: AIS | None = None) -> LogPartition:
        """The top RBM's log Z, with its error, and the forward and reverse estimates behind it."""
        with self._running(None):
            return self.top().log_partition(ais)

    def log_density(  # type: ignore[override]
        self, x: Any, *, num_samples: int = 1000, seed: int | None = None, ais: AIS | None = None
    ) -> LogDensity:
        """log p(x) for each row, by importance sampling, with log Z as in `RBM.log_density`."""
        found, log_z = super().log_density(x, num_samples=num_samples, seed=seed), self.log_partition(ais)
        table = self._table(x)
        seen = torch.from_numpy(~self._which(self._rows([table]), is_blank))
        kind: Any = "ais" if log_z.num_temperatures else found.kind
        values = found.values - table.wrap(seen.double() * log_z.value)
        return replace(found, values=values, kind=kind, log_z_stderr=log_z.stderr)

    def sample(self, num_samples: int = 1, *, label: int | None = None, seed: int | None = None) -> Any:
        """New rows, of the class ``label`` if one is given."""
        if label is None:
            return super().sample(num_samples, seed=seed)
        if not self.labels or label not in range(self.arguments["num_classes"]):
            raise ValueError(f"There is no class {label!r}; num_classes is {self.arguments['num_classes']}.")
        (count,) = sizes(num_samples, "num_samples")
        with self._running(seed):
            z = self.top().of_class(torch.tensor(int(label), device=self.device)).sample((count,))
            return self._generate(count, None, {self._site(f"z{self._depth}"): z})

    def predict_proba(self, x: Any, *, seed: int | None = 0) -> Any:
        """Class probabilities [N, C], from each label's free energy at the recognition maps' means."""
        table, probs = self._class_probs(x, seed)
        return table.wrap(probs)

    def predict(self, x: Any, *, seed: int | None = 0) -> Any:
        """The label of lowest free energy, [N]."""
        table, probs = self._class_probs(x, seed)
        return table.wrap(probs.argmax(1))

    def _class_probs(self, x: Any, seed: int | None) -> Any:
        if not self.labels:
            raise ValueError("This DBN has no labels: build it with num_classes, and fit it with y.")
        return self._means(x, "label", self._embed, self._posterior_mean, seed)

    def _above(self, z: Tensor, what: Any) -> Tensor:
        """The class probabilities, or the top layer's mean, given the layer below it."""
        top, flat, parts = self.top(), z.flatten(0, -2), []
        for chunk in flat.split(256):
            field = top.machine.given(chunk)[0].biases[0]
            if not self.labels:
                parts.append(field.sigmoid())
                continue
            probs = top.class_scores(chunk).softmax(-1)
            hidden = (field[:, None] + top.machine.weights[1].T).sigmoid() if what != "label" else None
            parts.append(probs if hidden is None else (probs[..., None] * hidden).sum(1))
        return torch.cat(parts).unflatten(0, z.shape[:-1])

    def _embed(self, x: Tensor, layer: Any) -> Tensor:
        if layer in range(self._depth + 1):
            return super()._embed(x, layer)
        return self._above(super()._embed(x, self._depth), layer)

    def _latent(self, particles: Any, layer: Any) -> Tensor:
        if layer in range(self._depth + 1):
            return super()._latent(particles, layer)
        return self._above(super()._latent(particles, self._depth), layer)

    def _gibbs(self, x: Tensor, count: int, num_sweeps: int) -> list[Tensor]:
        layers = super()._gibbs(x, count, num_sweeps)
        top: Any = self.top()
        if self.labels:
            top = top.of_class(label_given(top, layers[-1]).sample()[..., 0].long())
        return [*layers, top.hidden_state(layers[-1])[1]]

    def _width(self) -> int:
        return max(super()._width(), self.latent_dims[-1] * (self.arguments["num_classes"] or 1))


def _scaled(schedule: Any, factor: float, step: int, spent: float) -> float:
    return factor * (SCHEDULES[schedule] if isinstance(schedule, str) else schedule)(step, spent)
