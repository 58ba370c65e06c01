"""Columns that a model is conditioned on."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ppdeep.data import Table
from ppdeep.distributions.columns import Bend
from ppdeep.nn.discrete import outside
from ppdeep.nn.likelihood import Columns, Summary
from ppdeep.nn.skewed import fitted_bend


class Inputs(Columns):
    """Numbers, none of them missing."""

    requirement = (
        "a finite number: inputs can be missing only if from_data was given a DataFrame with such holes"
    )

    def invalid(self, x: Tensor) -> Tensor:
        return ~x.isfinite()

    def feature_names(self, columns: Sequence[str]) -> list[str]:
        return list(columns)


class TableInputs(Inputs):
    """A table's columns: numbers, drawn in where they are skewed; labels, one-hot; and a flag for each hole.

    Args:
        num_categories: for each column; 0 for numbers, ordered labels and pairs.
        has_holes: for each column, whether it may be missing.
    """

    takes_labels = True
    bend: Tensor
    source: Tensor
    code: Tensor
    limits: Tensor

    def __init__(self, num_categories: Sequence[int], has_holes: Sequence[bool]) -> None:
        super().__init__()
        self.num_categories, self.has_holes = tuple(num_categories), tuple(has_holes)

    @classmethod
    def of(cls, table: Table) -> "TableInputs":
        counts = [
            0 if held.get("ordered") else len(held.get("labels", ())) for held in table.format.types or ()
        ]
        has_holes = [bool(np.isnan(table.values[:, column]).any()) for column in range(len(counts))]
        return cls([count * (count > 2) for count in counts], has_holes)

    def build(self, dim: int) -> None:
        if not dim == len(self.num_categories) == len(self.has_holes):
            raise ValueError(f"The inputs describe {len(self.num_categories)} columns, and not {dim}.")
        super().build(dim)
        # Each feature reads a column: its number (-1), whether it is missing (-2), or whether it has a code.
        columns = enumerate(zip(self.num_categories, self.has_holes, strict=True))
        features = [(j, code) for j, (n, holes) in columns for code in [*(range(n) or [-1]), *[-2] * holes]]
        self.num_features, (source, code) = len(features), torch.tensor(features).T
        limits = torch.tensor([self.num_categories, self.has_holes], dtype=torch.long)
        for name, tensor in {"source": source, "code": code, "limits": limits}.items():
            self.register_buffer(name, tensor.contiguous(), persistent=False)
        self.register_buffer("bend", torch.tensor([[0.0], [1e3]], dtype=torch.float64).repeat(1, dim))
        self.spread /= 1e3

    def requirement_of(self, column: int) -> str:
        kind = "one of the training data's labels" if self.num_categories[column] else "a finite number"
        return (
            kind
            if self.has_holes[column]
            else f"{kind}: this input was never missing in training. Fill it, or train with such holes"
        )

    def invalid(self, x: Tensor) -> Tensor:
        counts, has_holes = self.limits
        return x.isinf() | (x.isnan() & (has_holes == 0)) | (outside(x, counts - 1) & (counts > 0))

    def adapt(self, summary: Summary) -> None:
        bent = Bend(*self.bend.copy_(fitted_bend(summary.sample))).forward(summary.sample.double())
        found = Summary.of([bent], bent)
        self.center.copy_(found.mean.nan_to_num())
        self.spread.copy_(found.std.where(found.std > 1e-14, 1e-3))

    def features(self, x: Tensor) -> Tensor:
        numbers, cells = super().features(Bend(*self.bend).forward(x))[..., self.source], x[..., self.source]
        flags = torch.where(self.code == -2, cells.isnan(), cells == self.code)
        return numbers.where(self.code == -1, flags.to(numbers))

    def feature_names(self, columns: Sequence[str]) -> list[str]:
        endings = {-1: "", -2: " is missing"}
        pairs = zip(self.source.tolist(), self.code.tolist(), strict=True)
        return [columns[column] + endings.get(code, f" = label {code}") for column, code in pairs]
