"""What all families share: reading data, starting from it, fitting and saving."""

import numbers
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Self

import torch
from gpytorch.kernels import Kernel
from torch import Tensor
from torch.utils.data import DataLoader

from ppdeep import cuda, data, files, infer, products, recipes
from ppdeep.infer.batches import Batch, Loader, Rows
from ppdeep.infer.loop import check_settings
from ppdeep.models.job import Job
from ppdeep.nn.likelihood import Columns, Likelihood, Summary
from ppdeep.nn.mlp import Dense
from ppdeep.nn.sites import qualified
from ppdeep.parts import Part
from ppdeep.runtime import LOCK, forked, isolated, seeded, unused_seed, unvalidated
from ppdeep.team import Team

_CHUNK_CELLS = 2**17
_SAMPLE_CELLS = 2**21
_MOST_HELD_OUT = 2000


class Estimator(Part):
    """A Pyro ``model`` and ``guide`` that can fit and save themselves.

    A family gives those two, its `_columns`, and its `_training_defaults`.
    """

    likelihood: Likelihood
    _is_copy = False  # whether another process has fitted the same model, and writes its files
    _fewest_to_split = 2  # rows; with none held out, a network learns the others by heart
    model: Any
    guide: Any

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.history = infer.History()
        self.formats: list[data.Format] = []  # of the training data; empty until the model has seen some

    @contextmanager
    def _building(self) -> Iterator[None]:
        """Make the layers in this block: the same ones each time, from none of the caller's random numbers."""
        with forked(0):
            yield
        self._untouched = self._digests()

    def _columns(self) -> dict[str, Columns]:
        """What reads each of the program's arguments."""
        return {"x": self.likelihood}

    def _training_defaults(self, num_rows: int) -> dict[str, Any]:
        raise NotImplementedError

    def _open_arguments(self) -> list[str]:
        """The constructor arguments that are still left for the data to decide."""
        return ["likelihood"] if self.likelihood.is_open else []

    def _settle(self, summaries: Sequence[Summary], rows: Rows | Loader) -> dict[str, Any]:
        """Values for the `_open_arguments`."""
        return {"likelihood": self.likelihood.resized(summaries[-1])} if self.likelihood.is_open else {}

    def _adapt(self, rows: Rows | Loader, summaries: Sequence[Summary]) -> None:
        """Take starting values from the training data, once its scaling is set."""

    def _hold(self, rows: Rows | Loader) -> None:
        """Get ready to train on these rows."""

    def _stand_in(self) -> Callable | None:
        """A rough guide for unseen rows, if `guide` knows its training rows only."""
        return None

    def _holds(self, x: Tensor) -> bool:
        """Whether `guide` itself can answer for these rows."""
        return True

    def _why_complete(self) -> str | None:
        """If the family cannot train with missing cells in x: a sentence that says so, and the way out."""
        return None

    def _site(self, name: str) -> str:
        return qualified(self.name, name)

    @property
    def device(self) -> torch.device:
        return self.likelihood.blank.device

    @contextmanager
    def _running(self, seed: int | None) -> Iterator[None]:
        with (
            isolated(self, training=False),
            unvalidated(),
            torch.no_grad(),
            seeded(seed),
            cuda.full_precision(self.device),
        ):
            yield

    def _remake(self, **changes: Any) -> None:
        """Build the model anew, untrained, with some constructor arguments changed."""
        blank = self.likelihood.blank
        self.arguments.update(changes)
        with torch.device("cpu"):
            type(self).__init__(self, **self.arguments)
        self.to(blank.device, torch.float64 if blank.dtype == torch.float64 else None)

    # Reading data

    def _tables(self, arrays: Sequence[Any], readers: dict[str, Columns] | None = None) -> list[data.Table]:
        """Read the program's arguments, or those with these ``readers``, and refuse any cell that is invalid."""
        why = None if readers else self._why_complete()
        readers = readers or self._columns()
        if len(arrays) != len(readers):
            raise ValueError(f"{type(self).__name__} takes ({', '.join(readers)}); got {len(arrays)} arrays.")
        tables = []
        for position, (name, columns) in enumerate(readers.items()):
            known = self.formats[position] if self.formats else None
            tables.append(
                table := data.read(arrays[position], columns.dim, known, name, labels=columns.takes_labels)
            )
            done = 0
            for (chunk,) in _chunks(Rows((table.values,), self.device)):
                if (bad := columns.invalid(chunk)).view(torch.uint8).max():
                    row, column = bad.nonzero()[0].tolist()
                    raise ValueError(
                        f"{name} holds {chunk[row, column].item():g} at {table.row(done + row)}, "
                        f"{table.format.column(column)}. Each cell must be {columns.requirement_of(column)}."
                    )
                if why and not position and chunk.amax().isnan():
                    row, column = chunk.isnan().nonzero()[0].tolist()
                    raise ValueError(
                        f"{name} is missing at {table.row(done + row)}, {table.format.column(column)}: {why}."
                    )
                done += len(chunk)
        if len(lengths := {len(table.values) for table in tables}) > 1:
            raise ValueError(f"{' and '.join(readers)} must have as many rows; got {sorted(lengths)}.")
        return tables

    def _scored_tables(self, arrays: Sequence[Any]) -> list[data.Table]:
        """Read the arguments of ``log_density``."""
        return self._tables(arrays)

    def _log_density_of(self, batch: Batch, num_samples: int) -> Tensor:
        return self.log_density(*batch, num_samples=num_samples).values  # type: ignore[operator]

    def _rows(self, tables: Sequence[data.Table]) -> Rows:
        return Rows(tuple(table.values for table in tables), self.device)

    def _batches(self, arrays: Sequence[Any]) -> tuple[Rows | Loader, list[data.Format]]:
        if not isinstance(arrays[0], DataLoader):
            tables = self._tables(arrays)
            return self._rows(tables), [table.format for table in tables]
        count = len(self._columns())  # anything further in a batch, such as labels, is not ours

        def convert(batch: Batch) -> Batch:
            return self._rows(self._tables(batch[:count])).take(slice(None))

        first = next(Loader(arrays[0], self.device).batches(False))
        formats = [table.format for table in self._tables(first[:count])]
        return Loader(arrays[0], self.device, convert), formats

    # Starting and fitting

    def _digests(self) -> dict[str, str]:
        return {name: files.digest("", {"": p.detach().float().cpu()}) for name, p in self.named_parameters()}

    def _summaries(self, rows: Rows | Loader) -> list[Summary]:
        samples = rows.sample(max(1000, _SAMPLE_CELLS // sum(c.dim for c in self._columns().values())))
        return [Summary.of((b[i] for b in _chunks(rows)), sample) for i, sample in enumerate(samples)]

    @torch.no_grad()
    def _start(self, rows: Rows | Loader, formats: list[data.Format], among: Summary | None = None) -> None:
        """Set scaling and starting values from the first data, unless the weights were trained by hand.

        Args:
            among: a summary of wider data, whose other models' densities must compare with this one's.
        """
        summaries = self._summaries(rows)
        scales = summaries if among is None else [summaries[0].measured_as(among)]
        for name, summary, held in zip(self._columns(), summaries, formats, strict=True):
            for empty in (summary.count == 0).nonzero()[:1]:
                raise ValueError(f"In {name}, {held.column(int(empty))} has no observed value. Drop it.")
        now = self._digests()
        edited = {
            name: p.clone() for name, p in self.named_parameters() if now[name] != self._untouched.get(name)
        }
        stepped = any(hasattr(p, "unconstrained") for p in self.parameters())  # Pyro has seen them
        if len(edited) <= len(now) * (0.5 if stepped else 0.8):
            frozen = {name for name, p in self.named_parameters() if not p.requires_grad}
            if changes := self._settle(scales, rows):
                self._remake(**changes)
            for columns, summary in zip(self._columns().values(), scales, strict=True):
                columns.adapt(summary)
            theirs = [*self.arguments.values(), *(m for m in self.modules() if isinstance(m, Kernel))]
            given = {m for value in theirs if isinstance(value, torch.nn.Module) for m in value.modules()}
            for module in self.modules():
                if isinstance(module, Dense) and module not in given:
                    module.reset_parameters()
            self._adapt(rows, summaries)
            for name, parameter in self.named_parameters():
                parameter.requires_grad_(name not in frozen)
                if name in edited and edited[name].shape == parameter.shape:
                    parameter.copy_(edited[name])
        self.formats = formats

    def _started_on(self, arrays: Sequence[Any], among: Summary | None = None) -> Self:
        with self._running(0):
            rows, formats = self._batches(arrays)
            self._start(rows, formats, among)
            self._hold(rows)
        return self

    def _fit(
        self, arrays: Sequence[Any], validation: Any, device: Any, seed: int | None, **options: Any
    ) -> Self:
        with self._job(arrays, validation, device, seed, **options) as job:
            self._run(job)
        return self

    @contextmanager
    def _job(
        self,
        arrays: Sequence[Any],
        validation: Any = "auto",
        device: Any = "auto",
        seed: int | None = None,
        **options: Any,
    ) -> Iterator[Job]:
        """Check the settings, read and split the data, and start from it if it is the first."""
        team = Team.of(options.get("distributed", True))  # first: it picks this process's GPU
        if device == "auto":
            device = "cuda" if self.device.type == "cpu" and torch.cuda.is_available() else self.device
        options = {key: value for key, value in options.items() if value is not None or key == "patience"}
        check_settings(**options)
        seed, self._is_copy = team.gather(unused_seed() if seed is None else seed)[0], team.rank > 0
        with LOCK:
            self.to(device)  # first: a GPU has no generator to seed until it is used
        with isolated(self, training=True), unvalidated(), forked(seed):
            rows, formats = self._batches(arrays)
            if not self.formats:
                self._start(rows, formats)
            job = Job(rows, *self._split(rows, validation, options), options, seed + 1)
            job = replace(job, is_spare=isinstance(validation, str) and job.held_out is not None)
            if isinstance(rows, Rows):
                self.history.data, self.history.held_out = rows.fingerprint(), 1 - len(job.train) / len(rows)
            yield job.mapped(self.likelihood.noised)

    def _run(self, job: Job) -> None:
        """All that ``fit`` does with its data. A family that trains in stages adds them here."""
        self._train(job)

    def _train(self, job: Job) -> infer.History:
        """One run of the shared loop."""
        with forked(job.seed):
            with torch.no_grad():
                self._hold(job.train)
            options: dict[str, Any] = self._training_defaults(len(job.train)) | {"history": self.history}
            if options.pop("tolerates_bfloat16", False) and products.has_bfloat16(self.device):
                options["precision"] = "bfloat16"
            held_out, budget = job.held_out, job.only("epochs") | job.only("max_time")
            if (
                held_out is None
                and not budget
                and getattr((options | job.options)["loss"], "needs_score", False)
            ):
                held_out = Rows(
                    job.train.sample(_MOST_HELD_OUT), self.device
                )  # only a score can end this fit
            if held_out is not None:
                # Scoring should cost about a tenth of the training between two scores.
                count = max(len(job.train), 6400) // (2 * len(held_out))
                options["score"] = partial(self._score, min(64, max(4, count)))
            options |= {"seed": int(torch.randint(2**31, (), device="cpu")), "device": self.device}
            options |= self._hooks(job) | job.options
            return infer.fit(self.model, self.guide, job.train, validation=held_out, **options)

    def _hooks(self, job: Job) -> dict[str, Any]:
        """Options of the loop that need the training rows themselves."""
        return {}

    def _split(self, rows: Rows | Loader, validation: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        """The training rows, and the validation rows if there are any."""
        if isinstance(validation, str) and validation == "auto":
            validation = self._held_out_share(rows, options)
        if validation is None or isinstance(validation, numbers.Real):
            return rows.split(float(validation)) if validation else (rows, None)
        return rows, self._batches(validation if isinstance(validation, tuple) else (validation,))[0]

    def _held_out_share(self, rows: Rows | Loader, options: dict[str, Any]) -> float | None:
        if "epochs" in options or isinstance(rows, Loader) or len(rows) < self._fewest_to_split:
            return None
        return min(max(0.1, min(2, len(rows) // 2) / len(rows)), _MOST_HELD_OUT / len(rows))

    def _score(self, num_samples: int, *batch: Tensor) -> Tensor:
        """Minus the summed log-density of some validation rows."""
        raise NotImplementedError

    # Saving

    def _file_header(self) -> dict[str, Any]:
        dtype = str(self.likelihood.blank.dtype).removeprefix("torch.")
        return {"recipe": recipes.describe(self), "dtype": dtype, "formats": list(map(asdict, self.formats))}

    def save(self, path: files.PathLike) -> None:
        """Write the whole model to one file, atomically; `ppdeep.load` opens it.

        After a fit on several processes, rank 0 alone writes.
        """
        if self._is_copy:
            return
        with isolated(self, training=False):
            weights = {f"model.{name}": tensor for name, tensor in self.state_dict().items()}
            files.write(path, self._file_header() | {"weights": weights, "history": asdict(self.history)})


def _chunks(rows: Rows | Loader) -> Iterator[Batch]:
    if isinstance(rows, Rows):
        rows = replace(
            rows,
            batch_size=max(
                1, cuda.room(_CHUNK_CELLS, rows.device) // sum(array.shape[1] for array in rows.arrays)
            ),
        )
    return rows.batches(False)
