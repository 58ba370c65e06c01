"""A likelihood for each column of a table, and which one a column calls for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppdeep.data import Table
from ppdeep.distributions import Cells
from ppdeep.distributions.columns import JoinedCells
from ppdeep.limits import MOST_CATEGORIES
from ppdeep.nn.continuous import Gaussian, StudentT
from ppdeep.nn.discrete import Bernoulli, Categorical, GreyLevels, NegativeBinomial, Poisson
from ppdeep.nn.likelihood import Likelihood, Summary
from ppdeep.nn.skewed import USUAL_LEVELS, Censored, Ordinal, Warped
from ppdeep.parts import choose

LIKELIHOODS: dict[str, type[Likelihood]] = {
    "gaussian": Gaussian,
    "student_t": StudentT,
    "warped": Warped,
    "censored": Censored,
    "bernoulli": Bernoulli,
    "categorical": Categorical,
    "integer": Ordinal,
    "poisson": Poisson,
    "negative_binomial": NegativeBinomial,
    "grey_levels": GreyLevels,
}
_CODED: dict[str, Callable[..., Likelihood]] = {"categorical": Categorical, "ordinal": Ordinal}


class Mixed(Likelihood):
    """Each column has its own likelihood. ``from_data`` builds one for a DataFrame.

    Args:
        likelihoods: for each column, a name, ``"ordinal"``, or a `Likelihood`.
        num_categories: for each column; it is read where the name is ``"categorical"`` or ``"ordinal"``.
    """

    takes_labels = keeps_types = True
    order: Tensor
    places: Tensor

    def __init__(
        self, likelihoods: Sequence[str | Likelihood], num_categories: Sequence[int] | None = None
    ) -> None:
        super().__init__()
        for column, count in enumerate(num_categories or ()):
            if not 0 <= count <= MOST_CATEGORIES:
                raise ValueError(f"Column {column} has {count} categories; the limit is {MOST_CATEGORIES}.")
        self.likelihoods, groups = tuple(likelihoods), {}  # type: ignore[var-annotated]
        for column, given in enumerate(self.likelihoods):
            groups.setdefault(given if isinstance(given, str) else column, []).append(column)
        self.groups: list[list[int]] = list(groups.values())
        self.parts: Any = nn.ModuleList()
        for group in self.groups:
            if (given := self.likelihoods[group[0]]) in _CODED and num_categories:
                self.parts.append(_CODED[given]([num_categories[column] for column in group]))  # type: ignore[index]
            else:
                self.parts.append(choose(given, LIKELIHOODS, Likelihood, "A column's likelihood"))
        for part, group in zip(self.parts, self.groups, strict=True):
            if part.is_open or part.is_random or isinstance(part, Mixed):
                fault = (
                    "needs its num_categories" if part.is_open else "cannot have a noise_prior, or be Mixed"
                )
                raise ValueError(f"In a table of several likelihoods, that of column {group[0]} {fault}.")
        self.discrete = all(part.discrete for part in self.parts)

    def build(self, dim: int) -> None:
        if dim != len(self.likelihoods):
            raise ValueError(f"There are {len(self.likelihoods)} likelihoods for {dim} columns.")
        super().build(dim)
        for part, group in zip(self.parts, self.groups, strict=True):
            part.build(len(group))
        self.num_features = sum(part.num_features for part in self.parts)
        self.num_outputs = sum(part.num_outputs for part in self.parts)
        self.register_buffer(
            "places", torch.tensor([c for group in self.groups for c in group]), persistent=False
        )
        self.register_buffer("order", self.places.argsort(), persistent=False)

    def _places(self) -> Sequence[Tensor]:
        return self.places.split([len(group) for group in self.groups])

    def _each(self, method: str, x: Tensor) -> Tensor:
        pairs = zip(self.parts, self._places(), strict=True)
        return torch.cat([getattr(part, method)(x.index_select(-1, place)) for part, place in pairs], -1)

    def _part_of(self, column: int) -> Likelihood:
        return next(part for part, group in zip(self.parts, self.groups, strict=True) if column in group)

    def requirement_of(self, column: int) -> str:
        part = self._part_of(column)
        cure = "" if type(part) is Warped else ". For other numbers, train with likelihood={column: 'warped'}"
        return part.requirement.partition(". ")[0] + cure

    def discrete_columns(self) -> list[bool | None]:
        return [self._part_of(column).discrete_columns()[0] for column in range(self.dim)]

    def invalid(self, x: Tensor) -> Tensor:
        return self._each("invalid", x)[..., self.order]

    def clipped(self, x: Tensor) -> Tensor:
        return self._each("clipped", x)[..., self.order]

    def features(self, x: Tensor) -> Tensor:
        return self._each("features", x)

    def rough_output(self, x: Tensor) -> Tensor:
        return self._each("rough_output", x)

    def adapt(self, summary: Summary) -> None:
        for part, place in zip(self.parts, self._places(), strict=True):
            part.adapt(summary.columns(place))

    def initial_output(self) -> Tensor:
        return torch.cat([part.initial_output().to(self.blank) for part in self.parts])

    def forward(self, output: Tensor) -> Cells:
        outputs = output.split([part.num_outputs for part in self.parts], -1)
        return JoinedCells(
            [part(own) for part, own in zip(self.parts, outputs, strict=True)], self._places(), self.order
        )

    def statistic(self, cells: Any) -> Tensor:
        pairs = zip(self.parts, cells.parts, strict=True)
        return torch.cat(
            [part.statistic(own).flatten(len(own.batch_shape)).double() for part, own in pairs], -1
        )

    def settle(self, mean: Tensor) -> Tensor:
        widths = [len(part.slots) if isinstance(part, Categorical) else part.dim for part in self.parts]
        settled = [
            part.settle(own.unflatten(-1, (part.dim, -1)) if isinstance(part, Categorical) else own).double()
            for part, own in zip(self.parts, mean.split(widths, -1), strict=True)
        ]
        return torch.cat(settled, -1)[..., self.order]


def _kind(values: np.ndarray, held: Mapping[str, Any]) -> str:
    if "labels" in held:
        return (
            "bernoulli" if len(held["labels"]) == 2 else "ordinal" if held.get("ordered") else "categorical"
        )
    if np.isin(values, (0, 1)).all():
        return "bernoulli"
    zeros = np.mean(values == 0) > 0.05 and np.sum(values == 0) > 2 and values.min() == 0
    if not (np.isfinite(values).all() and (values % 1 == 0).all() and np.abs(values).max() < 2**53):
        return "censored" if zeros else "warped"
    if np.ptp(values) < USUAL_LEVELS:
        return "integer"
    if values.min() in (0, 1) and np.median(values[values > 0]) < USUAL_LEVELS / 4:
        return "negative_binomial"
    return "censored" if zeros else "warped"


def _as_labels(values: np.ndarray, held: dict[str, Any], wanted: Any, name: Any) -> dict[str, Any]:
    """The type of a frame's column of numbers, if they stand for labels: by request, or as just two far apart."""
    distinct = np.unique(values)
    is_pair = len(distinct) == 2 and len(values) >= 20 and np.ptp(distinct) != 1 and wanted is None
    if not held or "labels" in held or not np.isfinite(distinct).all() or not (is_pair or wanted in _CODED):
        return held
    if len(distinct) > MOST_CATEGORIES:
        raise ValueError(f"Column {name!r} has {len(distinct)} labels; the limit is {MOST_CATEGORIES}.")
    return held | {"labels": distinct.tolist(), "ordered": wanted == "ordinal"}


def likelihood_for(table: Table, overrides: Mapping[Any, Any]) -> str | Likelihood:
    """What suits each column of a table, but for the ``overrides``, which go by its name or position.

    Numbers that stand for labels are marked as such in the table's format.
    """
    dim, cells = (
        table.values.shape[1],
        table.values.cpu().numpy() if isinstance(table.values, Tensor) else table.values,
    )
    names, types = table.format.columns or list(range(dim)), table.format.types or [{}] * dim
    if unknown := [key for key in overrides if key not in names]:
        raise ValueError(f"likelihood names {unknown}, and the columns are {names}.")
    kinds, counts = [], []
    for position, name in enumerate(names):
        values = np.asarray(cells[:, position], float)
        if (holes := np.isnan(values)).any():
            values = values[~holes]
        held = types[position] = _as_labels(values, types[position], overrides.get(name), name)
        kinds.append(kind := overrides.get(name, _kind(values, held)))
        if "labels" in held and kind not in (
            "categorical",
            _kind(values, held),
            *["ordinal"] * held.get("ordered", 0),
        ):
            raise ValueError(
                f"Column {name!r} holds labels, so its likelihood is 'categorical'; or 'ordinal', if it is a "
                "pd.Categorical with ordered=True."
            )
        largest = values[np.isfinite(values)].max(initial=1)
        counts.append((len(held.get("labels", ())) or int(largest) + 1) if kind in _CODED else 0)
    alike = len(set(kinds)) == 1 and kinds[0] in ("warped", "bernoulli")
    return kinds[0] if alike and not any("labels" in held for held in types) else Mixed(kinds, counts)
