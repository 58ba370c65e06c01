"""The methods of any model of rows ``x``, and of any that gives each row layers of latents."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ppdeep import cuda, data, files
from ppdeep.infer.batches import Loader, Rows
from ppdeep.models.estimator import Estimator
from ppdeep.nn.mixed import LIKELIHOODS, Mixed, likelihood_for
from ppdeep.parts import sizes

BLOCK = 4096  # rows
_BLOCK_CELLS = 2**19
_TYPICAL_ROWS = 32


def blocks(chosen: np.ndarray, size: int = BLOCK) -> Iterator[np.ndarray]:
    return (chosen[start : start + size] for start in range(0, len(chosen), size))


def by_block(rows: Rows, answer: Callable[[Tensor], Tensor], size: int = BLOCK) -> Tensor:
    """The answers for all rows, found for ``size`` of them at a time."""
    return torch.cat(
        [answer(rows.take(slice(start, start + size))[0]) for start in range(0, len(rows), size)]
    )


def has_holes(x: Tensor) -> Tensor:
    return x.amax(1).isnan()  # a fifth of the time of isnan and any


class Unsupervised(Estimator):
    """A model of rows ``x``."""

    dim: int

    def _count(self, x: Tensor | None, y: Tensor | None, num_data: int | None) -> int:
        """How many rows a call of the program is about."""
        if y is not None:
            raise ValueError(f"{type(self).__name__} models x alone; it takes no y.")
        if x is not None and (x.dim() != 2 or x.shape[1] != self.dim):
            raise ValueError(f"x must have shape (rows, {self.dim}), not {tuple(x.shape)}.")
        return (num_data or 1) if x is None else len(x)

    @staticmethod
    def _suggested(binary: bool) -> dict[str, Any]:
        return {"likelihood": "bernoulli"} if binary else {}

    @staticmethod
    def _for_tables(options: dict[str, Any]) -> dict[str, Any] | None:
        """Defaults for a table with a likelihood for each column; ``None`` if the family takes no such table."""
        return None

    @classmethod
    def from_data(cls, x: Any, **options: Any) -> Self:
        """An untrained model with the dimension, scaling and starting values of ``x``.

        Unless ``options`` name a likelihood, data of zeros and ones gets a Bernoulli one. In a DLGM or a GP-LVM,
        each column of a DataFrame gets what suits it; a dict as ``likelihood=`` overrides that by column, and
        does the same for an array.
        """
        given, is_frame, usual = options.get("likelihood"), hasattr(x, "columns"), cls._for_tables(options)
        if usual is not None and (
            isinstance(given, Mapping) or (is_frame and given in (None, "categorical"))
        ):
            table = data.read(x, labels=True)
            overrides = dict.fromkeys(table.format.columns or (), given) if isinstance(given, str) else given
            options["likelihood"] = likelihood_for(table, overrides or {})
            model = cls(table.values.shape[1], **usual | options)
            model.formats = [table.format]
            return model._started_on([x])
        loader = isinstance(x, DataLoader)
        chunks = (b[0] for b in Loader(x, torch.device("cpu")).batches(False)) if loader else [x]
        tables = (data.read(chunk, labels=True).values for chunk in chunks)
        kinds = {(v.shape[1], data.is_binary(v)) for v in tables}
        options = cls._suggested(all(binary for _, binary in kinds)) | options
        return cls(min(kinds)[0], **options)._started_on([x])  # type: ignore[arg-type]

    @property
    def likelihoods(self) -> dict[Any, Any]:
        """Each column's likelihood: its name, or the object if it has none."""
        named = {kind: name for name, kind in LIKELIHOODS.items()}.get(type(self.likelihood), self.likelihood)
        kinds = self.likelihood.likelihoods if isinstance(self.likelihood, Mixed) else [named] * self.dim
        return dict(zip((self.formats and self.formats[0].columns) or range(self.dim), kinds, strict=True))

    def fit(
        self,
        x: Any,
        *,
        validation: Any = "auto",
        epochs: int | None = None,
        max_time: float | None = None,
        batch_size: int | None = None,
        loss: Any = None,
        optimizer: Any = None,
        device: str | torch.device = "auto",
        seed: int | None = None,
        progress: bool | None = None,
        checkpoint: files.PathLike | None = None,
        **options: Any,
    ) -> Self:
        """Train on ``x``, in which NaN means missing. A second call goes on from the first.

        Args:
            x: an array, tensor, DataFrame, memory map or DataLoader.
            validation: data, a fraction of ``x``, or ``None``. By default a tenth is held out, from 2 to 2000
                rows, unless ``epochs`` is given, ``x`` is a DataLoader, or a GP has under 20 rows.
            device: ``"auto"`` takes a GPU if there is one. The model stays there.
            options: these and the other arguments are those of `ppdeep.fit`.
        """
        budgets = {"epochs": epochs, "max_time": max_time, "batch_size": batch_size}
        parts = {"loss": loss, "optimizer": optimizer, "progress": progress, "checkpoint": checkpoint}
        return self._fit([x], validation, device, seed, **budgets, **parts, **options)

    def _table(self, x: Any, *, scored: bool = True) -> data.Table:
        return self._tables([x], {"x": self.likelihood.scorable() if scored else self.likelihood})[0]

    def _scored_tables(self, arrays: Sequence[Any]) -> list[data.Table]:
        return self._tables(arrays, {"x": self.likelihood.scorable()})

    def _block_size(self, width: int) -> int:
        """How many rows of this many numbers stay in the cache."""
        return max(256, cuda.room(_BLOCK_CELLS, self.device) // width)

    def _which(self, rows: Rows, test: Callable[[Tensor], Tensor]) -> np.ndarray:
        return by_block(rows, test).cpu().numpy()

    def _as_data(self, rows: Tensor) -> Any:
        """New rows, held as the training data was."""
        dtype = str(self.likelihood.blank.dtype).removeprefix("torch.")
        held = self.formats[0] if self.formats else data.Format(dtype=dtype, shape=(self.dim,))
        typed = self.likelihood.keeps_types and held.container == "frame"
        return held.like_data(self.likelihood.clipped(rows), whole=self.likelihood.discrete or typed)


class Latent(Unsupervised):
    """A model with layers of latents. A family adds the hooks that come first here."""

    latent_dims: tuple[int, ...]
    sample: Callable
    _usual_particles = 256  # for `impute`

    def _embed(self, x: Tensor, layer: int) -> Tensor:
        """The guide's mean of one layer, for rows that it `_knows`."""
        raise NotImplementedError

    def _posterior_mean(self, rows: Rows, layer: int) -> Tensor:
        """The mean of one layer, for any other rows."""
        raise NotImplementedError

    def _guess(self, rows: Rows, num_draws: int | None, num_particles: int) -> Tensor:
        """Every cell's posterior mean [N, D], or draws [num_draws, N, D]."""
        raise NotImplementedError

    def _knows(self, x: Tensor) -> Tensor:
        """For which rows `guide` has a good posterior."""
        return ~has_holes(x)

    def impute(
        self,
        x: Any,
        *,
        num_samples: int | None = None,
        num_particles: int | None = None,
        seed: int | None = None,
    ) -> Any:
        """Fill the missing cells of ``x``; observed cells are untouched.

        Each gets its posterior mean: rounded if the data is discrete, the likeliest code if categorical.

        Args:
            num_samples: return this many joint posterior draws instead, stacked on a new first axis (for a
                DataFrame, a list).
            num_particles: importance samples for each row: by default 1024, or 256 for binary latents. At least
                four are taken for each draw.
        """
        table = self._table(x)
        count = 1 if num_samples is None else sizes(num_samples, "num_samples")[0]
        with self._running(seed):
            rows = self._rows([table])
            filled = rows.take(slice(None))[0].repeat(count, 1, 1)
            for chosen in blocks(np.flatnonzero(self._which(rows, has_holes))):
                guesses = self._guess(
                    rows.subset(chosen), num_samples, max(num_particles or self._usual_particles, 4 * count)
                )
                filled[:, chosen] = torch.where(
                    filled[:, chosen].isnan(), self.likelihood.clipped(guesses).to(filled), filled[:, chosen]
                )
        give = [table.filled(version) for version in filled]
        if num_samples is None or table.index is not None:
            return give[0] if num_samples is None else give
        return torch.stack(give) if isinstance(give[0], Tensor) else np.stack(give)

    def surprise(self, x: Any, *, num_orders: int = 4, seed: int | None = 0) -> Any:
        """How much each cell adds to its row's oddness, in nats: [N, D].

        A row's cells add up to how far its log-density lies below that of a typical row with the same holes. A
        cell's part is what it loses, against a typical cell, given those revealed before it, averaged over
        ``num_orders`` orders of the columns. So two cells that contradict each other share the blame.
        """
        table, (count,) = self._table(x), sizes(num_orders, "num_orders")
        with self._running(seed):
            rows = self._rows([table]).take(slice(None))[0].double()
            typical = self._rows([self._table(self.sample(_TYPICAL_ROWS))]).take(slice(None))[0].double()
            both, shares = torch.cat([rows, typical]), torch.zeros_like(rows)
            orders = [torch.randperm(self.dim, device=self.device) for _ in range(count)]
            # Each order is followed by its reverse, which evens out who comes first.
            for ranks in [r for order in orders for r in (order, self.dim - 1 - order)][:count]:
                hidden = ranks > torch.arange(self.dim, device=self.device)[:, None]
                revealed = both[:, None].masked_fill(hidden, torch.nan).flatten(0, 1)
                found = self._log_density_of((revealed,), 256).view(len(both), -1)
                gains = found.diff(prepend=found.new_zeros(len(both), 1))[:, ranks]
                shares += (gains[len(rows) :].mean(0) - gains[: len(rows)]) / count
        result = table.wrap(shares.masked_fill(rows.isnan(), 0.0), table.format.columns)
        return result if table.frame is None else result.iloc[:, table.order or slice(None)]

    def _layer(self, layer: int | None) -> int:
        depth = len(self.latent_dims)
        if layer is not None and not 1 <= abs(layer) <= depth:
            raise ValueError(f"Layers count from 1, nearest the data, to {depth}; there is no layer {layer}.")
        return depth if layer is None else layer if layer > 0 else depth + 1 + layer

    def transform(self, x: Any, *, layer: int | None = None, seed: int | None = 0) -> Any:
        """The posterior mean of a layer of latents, [N, K]: by default the top one; 1 is nearest the data.

        This is the guide's mean. Rows with missing cells, and rows that a free-form guide has not seen, are
        sampled from ``seed``.
        """
        level = self._layer(layer)
        table, means = self._means(x, level, self._embed, self._posterior_mean, seed)
        return table.wrap(means, [f"z{level}_{k}" for k in range(means.shape[1])])

    def _means(
        self, x: Any, what: Any, direct: Callable, sampled: Callable, seed: int | None
    ) -> tuple[data.Table, Tensor]:
        """``direct(x, what)`` for the rows that the guide knows, and ``sampled(rows, what)`` for the rest."""
        table = self._table(x, scored=False)
        with self._running(seed):
            rows = self._rows([table])
            means, known = None, np.empty(len(rows), bool)
            size = min(BLOCK, self._block_size(self.dim))
            for block in (slice(start, start + size) for start in range(0, len(rows), size)):
                (cells,) = rows.take(block)
                known[block] = self._knows(cells).cpu().numpy()
                found = direct(cells if known[block].all() else cells.nan_to_num(), what)
                means = self.likelihood.blank.new_empty(len(rows), found.shape[1]) if means is None else means
                means[block] = found
            assert means is not None
            if noised := self.likelihood.noised:  # only bits can be conditioned on, so they are drawn
                rows = rows.mapped(lambda x: (noised(x),))
            for chosen in blocks(np.flatnonzero(~known)):
                means[chosen] = sampled(rows.subset(chosen), what).to(means)
        return table, means
