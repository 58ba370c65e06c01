"""The columns of a DataFrame as numbers, and back: labels become codes, and every column keeps its type."""

import re
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from ppdeep.limits import MOST_CATEGORIES

# What a file holds of a column: its "dtype"; for labels, those in order, and whether they are "ordered".
ColumnType = dict[str, Any]

_NUMBER = re.compile(r"[-+−(]?[$€£]?\s?[-+]?(?=[.,]?\d)[\d.,'’\s]+([eE][-+]?\d+)?\s?[%$€£)-]?")
_DATE = re.compile(
    r"(\d{4}-\d\d|\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d?:\d\d"
    r"|\d\d?[ -]\w{3,9}[ -]\d{2,4}|\w{3,9}\.? \d\d?, \d{4})([ T:-].*)?"
)
_BLOCK = 2**16  # rows
_AS_CATEGORY = "If they are labels, say so by .astype('category')."


def _without_blanks(column: pd.Series) -> pd.Series:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.remove_categories(
            [v for v in column.dtype.categories if isinstance(v, str) and not v.strip()]
        )
    if pd.api.types.infer_dtype(column) not in ("string", "mixed", "mixed-integer"):
        return column
    return column.mask(np.array([isinstance(v, str) and not v.strip() for v in column.tolist()]))


def _holds_numbers(column: pd.Series) -> bool:
    if isinstance(column.dtype, pd.CategoricalDtype) or column.dtype.kind in "mMc":
        return False
    return column.dtype.kind in "biuf" or all(
        isinstance(v, Real | Decimal | np.bool_) for v in column.dropna()
    )


def type_of(column: pd.Series, where: str) -> ColumnType:
    """``where`` names the column in errors."""
    column = _without_blanks(column)
    if _holds_numbers(column):
        boxed = {"boolean": "boolean", "integer": "Int64"}.get(pd.api.types.infer_dtype(column), "float64")
        return {"dtype": str(column.dtype) if column.dtype.kind in "biuf" else boxed}
    if isinstance(column.dtype, pd.CategoricalDtype):
        found, labels = {"dtype": "category", "ordered": bool(column.dtype.ordered)}, column.dtype.categories
    elif pd.api.types.infer_dtype(column) == "string":
        found, labels = {"dtype": str(column.dtype)}, pd.Index(sorted(column.dropna().unique()))
        _check_text(column.dropna(), labels, where)
    else:
        raise ValueError(_why_not_numbers(column, where))
    if len(labels) > MOST_CATEGORIES:
        raise ValueError(
            f"{where} has {len(labels)} labels; the limit is {MOST_CATEGORIES}. Merge rare ones, or drop it."
        )
    if isinstance(labels, pd.IntervalIndex) and labels.left.dtype.kind in "iuf":  # as from pd.cut
        return found | {"labels": [[label.left, label.right] for label in labels], "closed": labels.closed}
    if not all(isinstance(label, str | int | float) for label in labels.tolist()):
        raise ValueError(
            f"{where} has labels that are neither text nor numbers. Convert them by .astype(str)."
        )
    return found | {"labels": labels.tolist()}


def _check_text(text: pd.Series, labels: pd.Index, where: str) -> None:
    """Text that is no set of labels would be modelled without complaint, and to no purpose."""
    if _share_like(text, _DATE) > 0.5 or _share_like(text, _NUMBER) > 0.5:
        raise ValueError(f"{_why_not_numbers(text, where)} {_AS_CATEGORY}")
    if len(labels) > max(20, len(text) / 2):
        raise ValueError(
            f"{where} has {len(labels)} different values in {len(text)} rows, like an identifier. Drop it, or make "
            f"it the index. {_AS_CATEGORY}"
        )
    if (alike := labels[labels.str.normalize("NFKC").str.strip().str.casefold().duplicated(keep=False)]).size:
        raise ValueError(
            f"{where} has labels that differ only in case, spaces or encoding, such as {alike[0]!r}. Merge them by "
            ".str.normalize('NFKC').str.strip().str.lower(), or keep them apart by .astype('category')."
        )


def _share_like(column: pd.Series, pattern: re.Pattern) -> float:
    """By rows or by distinct values, whichever is more: a marker for missing cells may fill most rows."""
    counts = column.dropna().iloc[:10_000].astype(str).value_counts()
    like = np.array([bool(pattern.fullmatch(value.strip())) for value in counts.index])
    return max(like.mean(), counts[like].sum() / counts.sum())


def _why_not_numbers(column: pd.Series, where: str) -> str:
    values = column.dropna()
    if not len(values) or column.dtype.kind in "mM" or _share_like(values, _DATE) > 0.5:
        return (
            f"{where} holds dates or times. Turn them into numbers, such as days since a start, or drop it."
        )
    if _share_like(values, _NUMBER) > 0.5:
        odd = values[pd.to_numeric(values.astype(object), errors="coerce").isna()]
        return (
            f"{where} holds numbers as text, such as {(odd if len(odd) else values).iloc[0]!r}. Read the file "
            "with decimal=, thousands= or na_values=, or convert it by pd.to_numeric."
        )
    kinds = " and ".join(sorted({type(value).__name__ for value in values.iloc[:1000]}))
    return f"{where} holds values of type {kinds}, such as {values.iloc[0]!r}. Convert it to numbers, or drop it."


def _labels(kind: ColumnType) -> pd.Index:
    if "closed" in kind:
        return pd.IntervalIndex.from_tuples(list(map(tuple, kind["labels"])), kind["closed"])
    return pd.Index(kind["labels"])


def numbers(column: pd.Series, kind: ColumnType, where: str) -> np.ndarray:
    """The column's numbers, or the codes of its labels, with NaN where it is missing."""
    if "labels" in kind:
        starts = range(0, max(1, len(column)), _BLOCK)
        return np.concatenate(
            [_codes(_without_blanks(column.iloc[i : i + _BLOCK]), kind, where) for i in starts]
        )
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return column.to_numpy()
    column = _without_blanks(column)
    column = column.astype(object) if isinstance(column.dtype, pd.CategoricalDtype) else column
    if not _holds_numbers(column):
        raise ValueError(_why_not_numbers(column, where))
    column = column.mask(column.isna(), np.nan) if column.dtype.kind == "O" else column
    return column.to_numpy(float, na_value=np.nan)


def _codes(column: pd.Series, kind: ColumnType, where: str) -> np.ndarray:
    seen = column.notna().to_numpy()
    codes = _labels(kind).get_indexer(column[seen]) if seen.any() else np.empty(0)
    if (codes < 0).any() and column.dtype.kind in "iuf":  # a file whose text labels happen to be all digits
        texts = [f"{value:g}" if value % 1 else str(int(value)) for value in column[seen]]
        codes = np.maximum(codes, pd.Index(list(map(str, kind["labels"]))).get_indexer(texts))
    for position in np.flatnonzero(seen)[codes < 0][:1]:
        raise ValueError(
            f"{where} holds {column.tolist()[position]!r} at row {column.index[position]!r}, a label that "
            "training did not see. Set it to NaN, or train on a pd.Categorical that lists every label."
        )
    found = np.full(len(column), np.nan, np.float16)  # exact up to 2048
    found[seen] = codes
    return found


def restored(values: np.ndarray, kind: ColumnType) -> Any:
    """The inverse of `numbers`, for complete values. Integers are rounded."""
    if "labels" in kind:
        column = pd.Categorical.from_codes(
            values.round().astype(int), _labels(kind), kind.get("ordered", False)
        )
        return column if kind["dtype"] == "category" else pd.Series(column).astype(kind["dtype"]).array
    dtype = pd.api.types.pandas_dtype(kind["dtype"])
    if dtype.kind in "biu":
        plain = getattr(dtype, "numpy_dtype", dtype)
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(plain).min, min(np.iinfo(plain).max, 2**62))
        values = values.round().clip(low, high).astype(plain)
    return pd.Series(values).astype(dtype).array


def filled(column: pd.Series, holes: np.ndarray, values: np.ndarray, kind: ColumnType) -> pd.Series:
    """A copy of the column in its own type, with these values in its holes."""
    new = pd.Series(restored(values, kind))
    if isinstance(column.dtype, pd.CategoricalDtype):
        new = new.astype(object)
        column = column.cat.add_categories([v for v in new.unique() if v not in column.dtype.categories])
    elif "labels" in kind and (
        holes.all() or column.dtype.kind in "iuf" and _labels(kind).dtype.kind not in "iuf"
    ):
        column = (
            column.astype(object) if not holes.all() else new.set_axis(column.index)
        )  # it had no type to keep
    elif holes.all() and new.dtype.kind == "b" and column.dtype.kind == "f":
        column = column.astype(object)
    elif "labels" not in kind and column.dtype.kind in "biuf":
        new = pd.Series(restored(new.to_numpy(float), {"dtype": str(column.dtype)}))
    column = column.copy()
    column.iloc[np.flatnonzero(holes)] = new.tolist()
    return column
