"""Draws as ArviZ takes them."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from pyro.infer import MCMC
from torch import Tensor

from ppdeep.diagnostics import draws as sampling
from ppdeep.diagnostics.draws import Draws
from ppdeep.diagnostics.programs import Program, at_points, evaluating
from ppdeep.infer.particles import row_dim
from ppdeep.models import DDM, DenoisingAutoencoder
from ppdeep.models.estimator import Estimator
from ppdeep.models.undirected import Undirected
from ppdeep.parts import sizes

USUAL_CELLS, MOST_CELLS = 2**25, 2**28
_USUAL_DRAWS, _FEWEST_DRAWS, _PRIOR_DRAWS = 1000, 100, 100
_VARIATIONAL = {
    "inference": "variational",
    "note": "These are independent draws from a guide. Their r-hat and ESS look perfect however wrong it is; "
    "ppdeep.diagnose reads log_p and log_q instead.",
}
_NO_POSTERIOR = (
    "This model has no posterior over parameters that all rows share, so each draw has the same log-likelihood, "
    "and az.loo and az.compare mean nothing for it. Compare on held-out rows with ppdeep.compare; "
    "log_likelihood=False leaves that group out."
)


class ExportWarning(UserWarning):
    """The export is right, but holds less than one might expect."""


def to_arviz(
    model: Any,
    *data: Any,
    guide: Any = None,
    num_draws: int | None = None,
    num_prior_draws: int | None = None,
    log_likelihood: bool = True,
    num_particles: int | None = None,
    kwargs: dict[str, Any] | None = None,
    seed: int | None = None,
) -> Any:
    """An ``InferenceData`` on ArviZ 0.x, or a ``DataTree`` on 1.x.

    Args:
        model: a family; your own model, with its ``guide``; or a ``pyro.infer.MCMC`` that has run.
        data, kwargs: the program's arguments. An MCMC run defaults to its own.
        num_draws: by default 1000, or as many as fit 2²⁵ numbers. For MCMC, the most to keep of each chain.
        num_prior_draws: by default at most 100.
        log_likelihood: whether to add that group.
        num_particles: draws by which each row's latents are integrated out of its log-likelihood: by default
            16 for each draw of the global sites, and 256 if they come from the prior or there are no such sites.
    """
    for name, given in {"num_draws": num_draws, "num_particles": num_particles}.items():
        sizes(1 if given is None else given, name)
    wanted = _Request(num_draws, num_prior_draws, log_likelihood, num_particles)
    if isinstance(model, Estimator):
        return _of_family(model, data, wanted, seed)
    with evaluating(seed):
        if isinstance(model, MCMC):
            return _of_chains(model, data, kwargs, wanted)
        if guide is None:
            raise ValueError("Pass a ppdeep family, an MCMC run, or your own model with guide=.")
        return _of_program(Program.of_user(model, guide, data, kwargs), wanted)


@dataclass(frozen=True)
class _Request:
    num_draws: int | None
    num_prior_draws: int | None
    log_likelihood: bool
    num_particles: int | None

    def counts(self, cells: int) -> tuple[int, int]:
        """Posterior and prior draws, if each holds this many numbers."""
        count = self.num_draws or min(_USUAL_DRAWS, max(_FEWEST_DRAWS, USUAL_CELLS // cells))
        prior_count = min(count, _PRIOR_DRAWS) if self.num_prior_draws is None else self.num_prior_draws
        if (count + prior_count) * cells > MOST_CELLS:
            raise ValueError(
                f"{count + prior_count} draws of {cells} numbers each exceed the export's limit of 2²⁸ numbers. "
                "Pass fewer rows, or a smaller num_draws."
            )
        return count, prior_count

    def particles(self, *, guided_each_draw: bool) -> int:
        return (self.num_particles or (16 if guided_each_draw else 256)) if self.log_likelihood else 0


def _of_program(program: Program, wanted: _Request) -> Any:
    if wanted.log_likelihood:
        program.check_pointwise()
    count, prior_count = wanted.counts(sampling.cells_a_draw(program))
    particles = wanted.particles(guided_each_draw=program.has_globals and program.guides_rows)
    draws = sampling.of_program(program, count, prior_count, particles)
    if particles and not program.has_globals:
        _repeat(draws, program.pointwise(program.probe, particles), count)
    return _wrapped(draws, _VARIATIONAL, plate=program.plate, keep=wanted.log_likelihood)


def _repeat(draws: Draws, pointwise: dict[str, Tensor], count: int) -> None:
    warnings.warn(_NO_POSTERIOR, ExportWarning, stacklevel=4)
    draws.groups["log_likelihood"] = {name: v.cpu().expand(count, *v.shape) for name, v in pointwise.items()}


def _of_family(family: Any, data: tuple, wanted: _Request, seed: int | None) -> Any:
    if isinstance(family, DenoisingAutoencoder):
        raise ValueError("An autoencoder has no posterior to export. Its to_dlgm(x) has.")
    tables = family._scored_tables(data)
    with family._running(seed):
        rows = family._rows(tables)
        each, shared = _size(family, rows.take(slice(1)))
        most = max(1, (USUAL_CELLS // _FEWEST_DRAWS - shared) // each)
        chosen = np.arange(len(rows))
        if wanted.num_draws is None and len(rows) > most:
            chosen = np.linspace(0, len(rows) - 1, most).round().astype(int)
            message = (
                f"Only {most} evenly spaced rows of {len(rows)} are exported. Give num_draws to get all."
            )
            warnings.warn(message, ExportWarning, stacklevel=3)
        batch = rows.take(chosen)
        count, prior_count = wanted.counts(each * len(chosen) + shared)
        draws = sampling.of_family(family, batch, count, prior_count, wanted.particles(guided_each_draw=True))
        obs = family._site("obs")
        if wanted.log_likelihood and "log_likelihood" not in draws.groups:
            _repeat(
                draws, {obs: family._log_density_of(batch, wanted.particles(guided_each_draw=False))}, count
            )
    if len(chosen) < len(rows):  # they are no longer those of the posterior that the guide was fitted to
        draws.groups["sample_stats"] = {k: v for k, v in draws.groups["sample_stats"].items() if "row" in k}
    draws.dims[obs] = ["row", "column"]
    coords = {"row": _labels(tables[0].index, chosen), "column": _labels(tables[-1].format.columns, None)}
    if len(batch) > 1:
        draws.groups["constant_data"], draws.dims["x"] = {"x": batch[0]}, ["row", "input"]
        coords["input"] = _labels(tables[0].format.columns, None)
    attrs = _VARIATIONAL
    if isinstance(family, Undirected | DDM):
        attrs = {"inference": "exact" if isinstance(family, DDM) else "independent chains"}
    return _wrapped(draws, attrs, coords, keep=wanted.log_likelihood)


def _size(family: Any, row: tuple) -> tuple[int, int]:
    """The numbers that one draw holds for each row, and for all rows together."""
    if isinstance(family, Undirected | DDM):
        return family.dim + sum(getattr(family, "latent_dims", [family.dim])), 0
    guide = family._stand_in() or family.guide
    program = Program(family.model, guide, row)
    sites = sampling.exported(program).values()
    shared = sum(site["value"].numel() for site in sites if row_dim(site) is None)
    return sampling.cells_a_draw(program) - shared + 3, shared


def _of_chains(mcmc: MCMC, data: tuple, kwargs: dict[str, Any] | None, wanted: _Request) -> Any:
    if getattr(mcmc, "_samples", None) is None or getattr(mcmc.kernel, "model", None) is None:
        raise ValueError("Run the MCMC first, with a kernel that was built from a model.")
    samples = mcmc.get_samples(group_by_chain=True)
    chains, length = next(iter(samples.values())).shape[:2]
    arguments = (data, kwargs) if data or kwargs else (mcmc._args, mcmc._kwargs)
    first = at_points({name: value[0, 0] for name, value in samples.items()})
    program = Program.of_user(mcmc.kernel.model, first, *arguments)
    if wanted.log_likelihood:
        program.check_pointwise()
    cells = chains * sampling.cells_a_draw(program)
    most = wanted.num_draws or max(_FEWEST_DRAWS, USUAL_CELLS // cells)
    kept = np.arange(0, length, -(-length // most))
    prior_count = replace(wanted, num_draws=len(kept)).counts(cells)[1]
    flat = {name: value[:, kept].flatten(0, 1) for name, value in samples.items()}
    draws = sampling.of_chains(program, flat, prior_count, wanted.particles(guided_each_draw=False))
    if all("divergences" in found for found in mcmc._diagnostics):
        diverging = np.stack([np.isin(kept, found["divergences"]) for found in mcmc._diagnostics])
        draws.groups["sample_stats"]["diverging"] = torch.from_numpy(diverging).flatten()
    return _wrapped(draws, {"inference": "mcmc"}, chains=chains, plate=program.plate)


def _labels(labels: Any, chosen: np.ndarray | None) -> np.ndarray | None:
    """Coordinates that netCDF can hold: distinct integers or texts, and failing that positions."""
    if labels is None:
        return chosen
    picked = list(labels) if chosen is None else [labels[position] for position in chosen]
    values = np.array(
        picked if all(isinstance(v, int | np.integer) for v in picked) else list(map(str, picked))
    )
    return values if len(np.unique(values)) == len(values) else chosen


def _wrapped(
    draws: Draws,
    attrs: dict[str, str],
    coords: dict[str, Any] | None = None,
    *,
    chains: int = 1,
    plate: str = "row",
    keep: bool = True,
) -> Any:
    import arviz
    import xarray

    def dataset(group: str, variables: dict[str, Tensor]) -> Any:
        arrays = {}
        for name, value in variables.items():
            array, dims = value.cpu().numpy(), draws.dims.get(name, [plate])
            if group not in ("observed_data", "constant_data"):
                array = array.reshape(1 if "prior" in group else chains, -1, *array.shape[1:])
                dims = ["chain", "draw", *dims[: array.ndim - 2]]
            # A slash would start a new group in a netCDF file.
            arrays[name.replace("/", ".")] = [dim.replace("/", ".") for dim in dims], array
        found = xarray.Dataset(arrays, attrs=attrs | {"inference_library": "ppdeep"})
        given = {dim: labels for dim, labels in (coords or {}).items() if labels is not None}
        found = found.assign_coords(
            {dim: given.get(str(dim), np.arange(size)) for dim, size in found.sizes.items()}
        )
        for name in variables.keys() & draws.observed.keys() if group == "log_likelihood" else ():
            # ArviZ cannot leave out a row that holds nothing.
            seen = ~torch.atleast_1d(draws.observed[name]).isnan()
            if not (seen := seen.reshape(len(seen), -1).any(1).cpu().numpy()).all():
                found = found.isel({draws.dims[name][0]: seen})
        return found

    groups: dict[str, Any] = (
        draws.groups | {"observed_data": draws.observed} | ({} if keep else {"log_likelihood": {}})
    )
    datasets = {group: dataset(group, variables) for group, variables in groups.items() if variables}
    if int(arviz.__version__.partition(".")[0]) < 1:
        return arviz.InferenceData(**datasets)
    return xarray.DataTree.from_dict(datasets)
