"""Minibatches from arrays, memory maps and DataLoaders."""

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ppdeep.runtime import forked

Batch = tuple[Tensor, ...]


def is_blank(x: Tensor) -> Tensor:
    """Which rows have no observed cell."""
    return x.isnan().reshape(len(x), -1).view(torch.uint8).amin(1).bool()  # faster than all


def _then(first: Callable[[Batch], Batch] | None, change: Callable[..., Batch]) -> Callable[[Batch], Batch]:
    return torch.no_grad()(lambda batch: change(*(first(batch) if first else batch)))


@dataclass
class Rows:
    """Arrays that share their first dimension. Rows are read only when a batch takes them."""

    arrays: tuple[Any, ...]
    device: torch.device
    index: np.ndarray | None = None  # the rows in use, if not all
    batch_size: int | None = None
    dtype: torch.dtype | None = None  # for NumPy floats, if not their own
    convert: Callable[[Batch], Batch] | None = None  # applied afresh to each batch, so it may add noise

    def __len__(self) -> int:
        return len(self.arrays[0] if self.index is None else self.index)

    @property
    def steps(self) -> int:
        # A last row left on its own joins the batch before it: batch norm cannot take a batch of one.
        size = self.batch_size or len(self)
        return max(1, math.ceil((len(self) - (size > 1)) / size))

    def take(self, rows: slice | np.ndarray) -> Batch:
        return self._at(rows if self.index is None else self.index[rows])

    def _at(self, rows: Any) -> Batch:
        batch = tuple(self._read(array, rows) for array in self.arrays)
        return self.convert(batch) if self.convert else batch

    def mapped(self, change: Callable[..., Batch]) -> "Rows":
        return replace(self, convert=_then(self.convert, change))

    def _read(self, array: Any, rows: slice | np.ndarray) -> Tensor:
        queued = self.device.type == "cuda"  # a copy to a GPU need not wait for the steps before it
        if isinstance(array, Tensor):
            return array[rows].to(self.device, non_blocking=queued and not array.is_pinned()).contiguous()
        # A slice is copied too: torch cannot wrap a read-only array.
        tensor = torch.from_numpy(np.require(array[rows], requirements=["C", "W", "O", "E"]))
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else None, non_blocking=queued)

    @cached_property
    def _whole(self) -> Batch:
        return self.take(slice(None))

    def batches(self, shuffle: bool | torch.Generator) -> Iterator[Batch]:
        if self.steps == 1:
            # In order, so that a guide may keep parameters for each row.
            yield self.take(slice(None)) if self.convert else self._whole
            return
        size = self.batch_size or len(self)
        generator = None if isinstance(shuffle, bool) else shuffle
        order: Any = torch.randperm(len(self), generator=generator, device="cpu").numpy() if shuffle else None
        if self.index is not None:
            order = self.index if order is None else self.index[order]
        if order is not None and all(getattr(array, "is_cuda", False) for array in self.arrays):
            order = torch.from_numpy(order).to(self.arrays[0].device)
        for start, stop in pairwise([*range(0, self.steps * size, size), len(self)]):
            yield self._at(slice(start, stop) if order is None else order[start:stop])

    def subset(self, rows: np.ndarray) -> "Rows":
        return replace(self, index=rows if self.index is None else self.index[rows])

    def split(self, fraction: float) -> tuple["Rows", "Rows"]:
        """Training and validation rows. The split is fixed, so a later fit never trains on held-out rows."""
        held = max(1, round(fraction * len(self)))
        if not 0 < fraction < 1 or held >= len(self):
            raise ValueError(
                f"validation={fraction} leaves no training or no validation rows of {len(self)}."
            )
        order = np.random.RandomState(0).permutation(len(self))
        return self.subset(np.sort(order[held:])), self.subset(np.sort(order[:held]))

    def sample(self, most: int) -> Batch:
        """At most this many rows, the same ones each time."""
        if len(self) <= most:
            return self.take(slice(None))
        return self.take(np.sort(np.random.default_rng(0).choice(len(self), most, replace=False)))

    def fingerprint(self) -> str:
        digest = hashlib.sha256(str((len(self), self.steps)).encode())
        for tensor in replace(self, convert=None).sample(1024):
            digest.update(tensor.cpu().double().numpy().data)
        return digest.hexdigest()

    def matches(self, fingerprint: Any) -> bool:
        return fingerprint == self.fingerprint()

    def resident(self) -> "Rows":
        """The same rows, kept on a GPU if they take under a quarter of its free memory."""
        size = sum(array.nbytes for array in self.arrays)
        if self.device.type != "cuda" or 4 * size > torch.cuda.mem_get_info(self.device)[0]:
            return self
        return replace(self, arrays=tuple(self._read(array, slice(None)) for array in self.arrays))


@dataclass
class Loader:
    """A DataLoader, which does its own batching and shuffling."""

    loader: DataLoader
    device: torch.device
    convert: Callable[[Batch], Batch] = lambda batch: batch

    @cached_property
    def _sizes(self) -> list[int]:
        # Counted by a pass: a sampler or an iterable data set can make len(dataset) wrong or absent.
        sizes = [len(batch[0]) for batch in self.batches(False)]
        if not sizes:
            raise ValueError("The DataLoader yields no batch.")
        return sizes

    def __len__(self) -> int:
        return sum(self._sizes)

    @property
    def steps(self) -> int:
        return len(self._sizes)

    def batches(self, shuffle: bool | torch.Generator) -> Iterator[Batch]:
        for item in self.loader:
            batch = self.convert(tuple(item) if isinstance(item, tuple | list) else (item,))
            yield tuple(tensor.to(self.device) for tensor in batch)

    def mapped(self, change: Callable[..., Batch]) -> "Loader":
        def moved(*batch: Tensor) -> Batch:
            return change(*(tensor.to(self.device) for tensor in batch))

        return replace(self, convert=_then(self.convert, moved))

    def split(self, fraction: float) -> tuple["Rows", "Rows"]:
        raise ValueError("A DataLoader cannot be split: pass validation data in place of a fraction.")

    def sample(self, most: int) -> Batch:
        taken, count = [], 0
        for batch in self.batches(False):
            taken.append(batch)
            if (count := count + len(batch[0])) >= most:
                break
        return tuple(map(torch.cat, zip(*taken, strict=True)))

    @cached_property
    def _moments(self) -> list[float]:
        with forked(0):
            values = (torch.cat([part.flatten().double() for part in batch]) for batch in self.batches(False))
            sums = sum(torch.stack([v.nansum(), v.square().nansum(), v.isfinite().sum()]) for v in values)
        total, squares, count = sums.tolist()  # type: ignore[union-attr]
        return [total / count, max(0.0, squares / count - (total / count) ** 2) ** 0.5]

    def fingerprint(self) -> list[float]:
        return [len(self), self.steps, *self._moments]

    def matches(self, fingerprint: Any) -> bool:
        """Roughly: a loader may shuffle and augment its rows."""
        ours = self.fingerprint()
        return isinstance(fingerprint, list) and np.allclose(
            ours, fingerprint, 0, [0, 0, *[0.1 * ours[3]] * 2]
        )

    def resident(self) -> "Loader":
        return self


def as_rows(data: Any, device: torch.device | None = None) -> Rows:
    """A user's array, tensor or tuple of them. NumPy floats become torch's default type."""
    if isinstance(data, Rows):
        return data
    given = data if isinstance(data, tuple) else (data,)
    given = tuple(np.ma.filled(a.astype(float), np.nan) if np.ma.is_masked(a) else a for a in given)
    arrays = tuple(a.detach() if isinstance(a, Tensor) else np.asanyarray(a) for a in given)
    lengths = {len(array) for array in arrays}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            f"The data needs at least one row, and as many in each array; got {sorted(lengths)}."
        )
    device = device or torch.device(arrays[0].device if isinstance(arrays[0], Tensor) else "cpu")
    return Rows(arrays, device, dtype=torch.get_default_dtype())


def as_batches(data: Any, device: torch.device | None) -> Rows | Loader:
    if isinstance(data, DataLoader):
        return Loader(data, device or torch.device("cpu"))
    return data if isinstance(data, Loader) else as_rows(data, device)
