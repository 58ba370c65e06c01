"""Families whose guide is an argument: it can be an autoguide, be replaced, and be fitted on its own."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Self

import torch
from pyro import poutine
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ppdeep import infer
from ppdeep.infer.automatic import Automatic, Imitation, as_factory, guided_sites, name_of
from ppdeep.infer.batches import Batch, Loader, Rows
from ppdeep.infer.particles import generative_parameters, row_dim, sample_sites
from ppdeep.models.estimator import Estimator
from ppdeep.models.job import Job
from ppdeep.nn import Gaussian, GPLayer
from ppdeep.runtime import LOCK, unvalidated

_IMITATION_STEPS = 300


class Guided(Estimator):
    """A family gives `_guide`, and calls `_automate` at the end of its constructor."""

    _guide: Any
    _automates_rows = True  # whether an autoguide takes the local sites too

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.automatic: Automatic | None = None

    def guide(self, x: Tensor | None, y: Tensor | None = None, *, num_data: int | None = None) -> Any:
        """The variational program. It returns the top layer's draw; with ``x=None`` it draws global sites only."""
        local = x is not None and self._is_positional()
        # A recording cannot read values. The eager steps before it have.
        if local and not (num_data in (None, len(x)) and (is_in_torch_dispatch_mode() or self._holds(x))):  # type: ignore[arg-type]
            raise ValueError(
                "An autoguide has parameters for each training row, so it takes exactly those rows, all at once "
                "and in order; from_data or fit sets them. For other rows use log_density, transform or impute."
            )
        with self._automatic_sites(local):
            return self._guide(x, y, num_data=num_data)

    def fit_guide(self, x: Any, y: Any = None, *, guide: Any = None, **options: Any) -> Self:
        """Train the guide alone, with the generative model held fixed.

        Args:
            x, y: the training data.
            guide: a new one, as the constructor takes it. It starts by imitating the old one.
            options: those of `fit`.
        """
        if not self.formats:
            raise ValueError("fit_guide holds the model fixed, so fit the model first.")
        with LOCK:
            before, old = dict(vars(self), arguments=dict(self.arguments)), copy.deepcopy(self)
            try:
                if guide is not None:
                    self._replace_guide(guide, old)
                with self._job([x] if y is None else [x, y], **options) as job:
                    if guide is not None:
                        self._imitate(old.to(self.device), job)
                    with self._model_fixed(job):
                        self._run(job)
            except Exception:
                vars(self).update(before)  # the old guide
                raise
        return self

    # Autoguides

    def _automate(self, guide: Any, num_rows: int | None) -> None:
        """If ``guide`` is a factory, give it the sites, with the shapes that a saved model needs."""
        if factory := as_factory(guide):
            self.arguments["guide"] = name_of(factory)
            blank = (torch.zeros(num_rows or 2, self._columns()["x"].dim),)
            with self._building(), unvalidated():
                self.automatic = Automatic(factory, self._site("automatic"))
                self._build_automatic(blank, shared=True)

    def _build_automatic(self, batch: Batch, *, shared: bool) -> None:
        assert self.automatic is not None
        parts = ["shared"] * shared + ["local"] * self._automates_rows
        self.automatic.build(self.model, self._guide if shared else self._guide_for_any_rows, batch, parts)
        if self._automates_rows:
            self.automatic.rows = self.likelihood.features(batch[0])

    def _automatic_sites(self, local: bool) -> AbstractContextManager[None]:
        return nullcontext() if self.automatic is None else self.automatic.sites(local=local)

    def _guide_for_any_rows(self, *batch: Any, num_data: int | None = None) -> Any:
        with self._automatic_sites(False):
            return self._guide(*batch, num_data=num_data)

    def _is_positional(self) -> bool:
        return self.automatic is not None and self._automates_rows

    def _stand_in(self) -> Callable | None:
        return self._guide_for_any_rows if self._is_positional() else None

    def _holds(self, x: Tensor) -> bool:
        if self.automatic is None or not self._automates_rows:
            return True
        return bool(self.automatic.started) and self.automatic.holds(self.likelihood.features(x))

    def _open_arguments(self) -> list[str]:
        return super()._open_arguments() + ["num_rows"] * self._is_positional()

    def _hold(self, rows: Rows | Loader) -> None:
        if self.automatic is None:
            return
        if self._automates_rows and isinstance(rows, Loader):
            raise ValueError("An autoguide needs all rows at once: pass an array, not a DataLoader.")
        batch = rows.sample(len(rows) if self._automates_rows else 2)[:1]
        if not (self.automatic.started and self._holds(batch[0])):
            self._build_automatic(batch, shared=not self.automatic.started)
            self.automatic.started.fill_(True)
            self.arguments.update({"num_rows": len(rows)} if self._automates_rows else {})

    def _split(self, rows: Rows | Loader, validation: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        if not self._is_positional():
            return super()._split(rows, validation, options)
        if not (validation is None or isinstance(validation, str)) or "batch_size" in options:
            raise ValueError(
                "An autoguide has parameters for each training row, so it takes no batch_size and no validation."
            )
        return rows, None

    def _hooks(self, job: Job) -> dict[str, Any]:
        if not self._is_positional():
            return super()._hooks(job)
        return {"loss": infer.ELBO(), "optimizer": infer.adam(0.01), "batch_size": len(job.train)}

    def _memorises(self) -> bool:
        """Whether only held-out rows keep the generative model from learning its training rows by heart."""
        return False

    def _fit_without_autoguide(self, job: Job) -> None:
        automatic, self.automatic = self.automatic, None
        try:
            train, held_out = self._split(job.rows, "auto", job.options)
            self._run(replace(job, train=train, held_out=held_out, is_spare=held_out is not None))
        finally:
            self.automatic = automatic

    def _run(self, job: Job) -> None:
        if self.automatic and self._memorises() and not job.only("epochs") | job.only("max_time"):
            # An autoguide cannot score held-out rows, so the family's own guide trains the model.
            self._fit_without_autoguide(job.stage("model", 1.0).for_another_program())
            self.automatic.started.fill_(False)
            self.history.held_out = 0.0
            with self._model_fixed(job):
                return self._run(job)
        super()._run(job)
        if self.automatic is not None:  # the family's own guide is the start for other rows
            self._imitate(self, job)

    # Replacing the guide

    def _replace_guide(self, guide: Any, old: "Guided") -> None:
        changes = {"guide": guide} | ({"num_rows": None} if "num_rows" in self.arguments else {})
        if isinstance(self.likelihood, Gaussian):  # a guide may bring a default noise of its own
            changes["likelihood"] = old.likelihood
        history = self.history
        self._remake(**changes)
        self.history, self.formats = history, old.formats
        theirs = dict(old.named_parameters()) | dict(old.named_buffers())
        with torch.no_grad():
            for name, tensor in [*self.named_parameters(), *self.named_buffers()]:
                if (
                    name in theirs
                    and tensor.shape == theirs[name].shape
                    and not name.startswith("automatic.")
                ):
                    tensor.copy_(theirs[name]).requires_grad_(theirs[name].requires_grad)
            for name, layer in self.named_modules():
                if isinstance(layer, GPLayer):
                    layer.follow(old.get_submodule(name))  # type: ignore[arg-type]

    def _imitate(self, other: "Guided", job: Job) -> None:
        """Fit the family's own guide to another model's, at the local sites and at those of an autoguide."""
        whole = (
            isinstance(job.train, Rows)
            and other._stand_in()
            and other._holds(job.train.sample(len(job.train))[0])
        )
        teacher = other.guide if whole else other._stand_in() or other.guide
        train = (
            replace(job.train, batch_size=None if whole else 256)
            if isinstance(job.train, Rows)
            else job.train
        )
        sites = sample_sites(guided_sites(teacher, next(train.batches(False))))
        if names := [name for name, site in sites.items() if other.automatic or row_dim(site) is not None]:
            with self._model_fixed(job):
                infer.fit(
                    self.model,
                    self._guide,
                    train,
                    loss=Imitation(teacher, names),
                    optimizer=infer.adam(0.05 if self._stand_in() and not self.automatic else 0.005),
                    epochs=math.ceil(min(_IMITATION_STEPS, 30 * job.options.get("epochs", 10)) / train.steps),
                    batch_size=len(train) if whole else 256,
                    seed=job.seed,
                    trace=False,
                    distributed=job.options.get("distributed", True),
                    progress=False,
                )

    @contextmanager
    def _model_fixed(self, job: Job) -> Iterator[None]:
        with torch.no_grad():
            if self.automatic is None:
                self._hold(job.train)
        with poutine.block():
            frozen = generative_parameters(self.model, self._guide, job.train.sample(2), self.parameters())
        for parameter in frozen:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in frozen:
                parameter.requires_grad_(True)
