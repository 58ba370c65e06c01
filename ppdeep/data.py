"""Users' arrays, tensors and DataFrames: read as rows of numbers, and given back as they came."""

import sys
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

_READABLE = tuple(map(np.dtype, ("uint8", "int8", "int16", "int32", "int64", "float32", "float64")))
_MOST_COPIED_CELLS = 2**21


class ByColumn:
    """A large frame of mixed types. Its numbers stay where they are, and rows become float64 as they are read."""

    def __init__(self, columns: list[np.ndarray]) -> None:
        self.columns, self.shape = columns, (len(columns[0]), len(columns))
        self.nbytes = 8 * self.shape[0] * self.shape[1]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> np.ndarray:
        """Some rows, or ``[rows, column]``."""
        if isinstance(key, tuple):
            return np.asarray(self.columns[key[1]][key[0]], float)
        return np.stack([column[key] for column in self.columns], 1, dtype=float)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self[:]


@dataclass
class Format:
    """How some data was held."""

    container: str = "tensor"  # or "numpy", "frame", "series"
    dtype: str = "float32"
    shape: tuple[int, ...] = ()  # of one row
    columns: list[Any] | None = None
    types: list[dict[str, Any]] | None = None  # a `frames.ColumnType` for each of them

    def column(self, position: int) -> str:
        return f"column {self.columns[position]!r}" if self.columns else f"column {position}"

    def wrap(self, values: Tensor, index: Any = None, columns: list[Any] | None = None) -> Any:
        """Results with a row for each row of data, in this container."""
        if self.container == "tensor":
            return values
        array = values.cpu().numpy()
        if self.container == "numpy" or array.ndim > 2:
            return array
        import pandas as pd

        return pd.Series(array, index) if array.ndim == 1 else pd.DataFrame(array, index, columns)

    def like_data(self, values: Tensor, *, whole: bool, index: Any = None) -> Any:
        """Rows [..., D] in this container, shape and type. Only ``whole`` numbers go back to integers."""
        if whole and self.types and any(held["dtype"] != self.dtype for held in self.types):
            import pandas as pd

            from ppdeep import frames

            columns = map(frames.restored, values.cpu().double().numpy().T, self.types)
            return pd.DataFrame(dict(enumerate(columns)), index).set_axis(self.columns, axis=1)
        dtype = getattr(torch, self.dtype)
        if not dtype.is_floating_point and not (whole and torch.equal(values.to(dtype).to(values), values)):
            dtype = torch.int64 if whole else torch.get_default_dtype()
        values = values.to(dtype).reshape(*values.shape[:-1], *self.shape)
        return self.wrap(values, index, self.columns)


@dataclass
class Table:
    """Rows of numbers [N, D], in the caller's own memory where that can be."""

    values: Any  # an array, a tensor, or `ByColumn`
    format: Format
    index: Any = None
    order: list[int] | None = None  # where each of the caller's columns went
    frame: Any = None  # the caller's own

    def wrap(self, values: Tensor, columns: list[Any] | None = None) -> Any:
        return self.format.wrap(self._home(values), self.index, columns)

    def like_data(self, values: Tensor, *, whole: bool) -> Any:
        result = self.format.like_data(self._home(values), whole=whole, index=self.index)
        if self.frame is None:
            return result
        return result.iloc[:, self.order or slice(None)].set_axis(self.frame.columns, axis=1)

    def filled(self, values: Tensor) -> Any:
        """The caller's data, with its missing cells taken from these rows."""
        if self.frame is None or self.format.types is None:
            return self.like_data(values, whole=True)
        from ppdeep import frames

        result, array = self.frame.copy(), values.cpu().double().numpy()
        for position, ours in enumerate(self.order or range(array.shape[1])):
            if (holes := np.isnan(self.values[:, ours])).any():
                column = frames.filled(
                    result.iloc[:, position], holes, array[holes, ours], self.format.types[ours]
                )
                result.isetitem(position, column)
        return result

    def unlabelled(self, values: Tensor) -> Any:
        """Results whose first axis is not the rows: a tensor for a tensor, and otherwise an array."""
        return self._home(values) if isinstance(self.values, Tensor) else values.cpu().numpy()

    def copy(self) -> "Table":
        return replace(
            self, values=self.values.clone() if isinstance(self.values, Tensor) else np.array(self.values)
        )

    def _home(self, values: Tensor) -> Tensor:
        return values.to(self.values.device) if isinstance(self.values, Tensor) else values

    def row(self, position: int) -> str:
        return f"row {position}" if self.index is None else f"row {self.index[position]!r}"


def read(
    data: Any, dim: int | None = None, known: Format | None = None, name: str = "x", *, labels: bool = False
) -> Table:
    """Read rows of ``dim`` numbers. A DataFrame is matched by name to the ``known`` columns.

    With ``labels``, its columns of text and categories become codes.
    """
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(data, pandas.Series) and len(data) == dim != 1:
        raise ValueError(
            f"{name} is a Series, which counts as one column. For a single row, pass frame.iloc[[i]]."
        )
    if pandas and isinstance(data, pandas.DataFrame | pandas.Series):
        table = _read_frame(data, known, name, labels)
    elif isinstance(data, Tensor):
        table = _read_tensor(data, name)
    else:
        table = _read_array(data, name)
    shape = tuple(table.values.shape)
    if not shape or 0 in shape:
        raise ValueError(f"{name} needs at least one row and one column; its shape is {shape}.")
    table.format.shape = shape[1:]
    if len(shape) != 2:
        table.values = table.values.reshape(shape[0], -1)
    if dim is not None and table.values.shape[1] != dim:
        hint = f" For a single row, pass {name}[None]." if np.prod(shape) == dim else ""
        raise ValueError(f"{name} has shape {shape}, but the model takes rows of {dim} values.{hint}")
    return table


def is_binary(values: Any) -> bool:
    blocks = (values[start : start + 4096] for start in range(0, len(values), 4096))
    return all(((block == 0) | (block == 1) | (block != block)).all() for block in blocks)


def _read_tensor(data: Tensor, name: str) -> Table:
    if data.is_complex() or data.layout != torch.strided:
        raise ValueError(f"{name} must be a dense tensor of real numbers.")
    dtype, values = str(data.dtype).removeprefix("torch."), data.detach()
    if dtype not in map(str, _READABLE):
        values = values.view(torch.uint8) if dtype == "bool" else values.double()
    return Table(values, Format("tensor", dtype))


def _read_array(data: Any, name: str) -> Table:
    if hasattr(data, "toarray"):
        raise ValueError(f"{name} is sparse; pass {name}.toarray().")
    array = (
        np.ma.filled(data.astype(float), np.nan) if isinstance(data, np.ma.MaskedArray) else np.asarray(data)
    )
    if array.dtype == object:
        try:
            pandas = sys.modules.get("pandas")  # None becomes NaN by itself, and pd.NA does not
            array = (np.where(pandas.isna(array), np.nan, array) if pandas else array).astype(float)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must hold numbers only ({error}).") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}.")
    dtype = array.dtype.name if hasattr(torch, array.dtype.name) else "float64"
    if array.dtype not in _READABLE:
        array = array.view(np.uint8) if dtype == "bool" else array.astype(float)
    return Table(array, Format("numpy", dtype))


def _read_frame(data: Any, known: Format | None, name: str, takes_labels: bool) -> Table:
    frame = data.to_frame() if data.ndim == 1 else data
    # Labels that a file cannot hold, such as tuples and dates, are known by their text.
    labels = [
        label if isinstance(label, str | int | float) else str(label) for label in frame.columns.tolist()
    ]
    order = None
    if data.ndim == 2 and known and known.columns and labels != known.columns:
        if sorted(map(repr, labels)) != sorted(map(repr, known.columns)) or len(set(labels)) < len(labels):
            lacks, adds = (
                [c for c in a if c not in b] for a, b in ((known.columns, labels), (labels, known.columns))
            )
            raise ValueError(
                f"{name} must have the training data's columns; it lacks {lacks} and adds {adds}."
            )
        order = [known.columns.index(label) for label in labels]
        frame, labels = frame.iloc[:, np.argsort(order)], known.columns
    values, types = _numbers(frame, labels, known, name, takes_labels)
    table = (
        Table(values, Format(dtype="float64")) if isinstance(values, ByColumn) else _read_array(values, name)
    )
    if data.ndim == 1:
        return Table(table.values[:, 0], Format("series", table.format.dtype), data.index)
    return Table(
        table.values, Format("frame", table.format.dtype, (), labels, types), data.index, order, data
    )


def _numbers(
    frame: Any, labels: list[Any], known: Format | None, name: str, takes_labels: bool
) -> tuple[np.ndarray | ByColumn, list[dict[str, Any]]]:
    """A frame's cells, and its columns' types: those of the training data, if they are known."""
    dtypes, types = (
        set(frame.dtypes),
        known.types if known and len(known.types or ()) == len(labels) else None,
    )
    plain = len(dtypes) == 1 and all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes)
    if plain and not any("labels" in held for held in types or ()):
        return frame.to_numpy(), types or [{"dtype": str(*dtypes)}] * len(labels)
    from ppdeep import frames

    columns, found = [], []
    for position, label in enumerate(labels):
        column, where = frame.iloc[:, position], f"Column {label!r} of {name}"
        found.append(held := types[position] if types else frames.type_of(column, where))
        if "labels" in held and not types and (known or not takes_labels):
            raise ValueError(
                f"{where} holds labels, which this model does not take. DLGM, GPLVM, DeepGPLVM and the inputs of "
                "DeepGP do, when from_data builds them from a DataFrame. Otherwise convert it to numbers."
            )
        columns.append(frames.numbers(column, held, where))
    if not columns:
        return np.empty(frame.shape), found
    values = ByColumn(columns)
    return values if len(columns) > 1 and frame.size > _MOST_COPIED_CELLS else values[:], found
