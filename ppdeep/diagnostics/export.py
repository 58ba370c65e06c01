"""Draws as ArviZ takes them."""

import warnings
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
_VARIATIONAL = (
    "These are independent draws from a variational guide. Their r-hat and ESS look perfect however wrong the "
    "guide is; ppdeep.diagnose reads log_p and log_q instead."
)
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
    settings = num_draws, num_prior_draws, log_likelihood, num_particles, seed
    if isinstance(model, Estimator):
        return _of_family(model, data, *settings)
    if isinstance(model, MCMC):
        return _of_chains(model, data, kwargs, *settings)
    if guide is None:
        raise ValueError("Pass a ppdeep family, an MCMC run, or your own model with guide=.")
    with evaluating(seed):
        program = Program.of_user(model, guide, data, kwargs)
        if log_likelihood:
            program.check_pointwise()
        count, prior_count = _counts(sampling.cells_a_draw(program), num_draws, num_prior_draws)
        particles = (
            num_particles or (16 if program.has_globals and program.guides_rows else 256)
        ) * log_likelihood
        draws = sampling.of_program(program, count, prior_count, particles)
        if log_likelihood and not program.has_globals:
            _repeat(draws, program.pointwise(program.probe, particles), count)
    return _wrapped(
        draws, {"inference": "variational", "note": _VARIATIONAL}, plate=program.plate, keep=log_likelihood
    )


def _counts(cells: int, num_draws: int | None, num_prior_draws: int | None) -> tuple[int, int]:
    count = num_draws or min(_USUAL_DRAWS, max(_FEWEST_DRAWS, USUAL_CELLS // cells))
    prior_count = min(count, _PRIOR_DRAWS) if num_prior_draws is None else num_prior_draws
    if (count + prior_count) * cells > MOST_CELLS:
        raise ValueError(
            f"{count + prior_count} draws of {cells} numbers each exceed the export's limit of 2²⁸ numbers. "
            "Pass fewer rows, or a smaller num_draws."
        )
    return count, prior_count


def _repeat(draws: Draws, pointwise: dict[str, Tensor], count: int) -> None:
    warnings.warn(_NO_POSTERIOR, ExportWarning, stacklevel=4)
    draws.groups["log_likelihood"] = {name: v.cpu().expand(count, *v.shape) for name, v in pointwise.items()}


def _of_family(
    family: Any,
    data: tuple,
    num_draws: int | None,
    num_prior_draws: int | None,
    log_likelihood: bool,
    num_particles: int | None,
    seed: int | None,
) -> Any:
    if isinstance(family, DenoisingAutoencoder):
        raise ValueError("An autoencoder has no posterior to export. Its to_dlgm(x) has.")
    tables = family._scored_tables(data)
    with family._running(seed):
        rows = family._rows(tables)
        each, shared = _size(family, rows.take(slice(1)))
        most = max(1, (USUAL_CELLS // _FEWEST_DRAWS - shared) // each)
        chosen = np.arange(len(rows))
        if num_draws is None and len(rows) > most:
            chosen = np.linspace(0, len(rows) - 1, most).round().astype(int)
            message = (
                f"Only {most} evenly spaced rows of {len(rows)} are exported. Give num_draws to get all."
            )
            warnings.warn(message, ExportWarning, stacklevel=3)
        batch = rows.take(chosen)
        count, prior_count = _counts(each * len(chosen) + shared, num_draws, num_prior_draws)
        draws = sampling.of_family(family, batch, count, prior_count, (num_particles or 16) * log_likelihood)
        obs = family._site("obs")
        if log_likelihood and "log_likelihood" not in draws.groups:
            _repeat(draws, {obs: family._log_density_of(batch, num_particles or 256)}, count)
    if len(chosen) < len(rows):  # they are no longer those of the posterior that the guide was fitted to
        draws.groups["sample_stats"] = {k: v for k, v in draws.groups["sample_stats"].items() if "row" in k}
    draws.dims[obs] = ["row", "column"]
    coords = {"row": _labels(tables[0].index, chosen), "column": _labels(tables[-1].format.columns, None)}
    if len(batch) > 1:
        draws.groups["constant_data"], draws.dims["x"] = {"x": batch[0]}, ["row", "input"]
        coords["input"] = _labels(tables[0].format.columns, None)
    attrs = {"inference": "variational", "note": _VARIATIONAL}
    if isinstance(family, Undirected | DDM):
        attrs = {"inference": "exact" if isinstance(family, DDM) else "independent chains"}
    return _wrapped(draws, attrs, coords, keep=log_likelihood)


def _size(family: Any, row: tuple) -> tuple[int, int]:
    """The numbers that one draw holds for each row, and for all rows together."""
    if isinstance(family, Undirected | DDM):
        return family.dim + sum(getattr(family, "latent_dims", [family.dim])), 0
    guide = family._stand_in() or family.guide
    program = Program(family.model, guide, row)
    sites = sampling.exported(program).values()
    shared = sum(site["value"].numel() for site in sites if row_dim(site) is None)
    return sampling.cells_a_draw(program) - shared + 3, shared


def _of_chains(
    mcmc: MCMC,
    data: tuple,
    kwargs: dict[str, Any] | None,
    num_draws: int | None,
    num_prior_draws: int | None,
    log_likelihood: bool,
    num_particles: int | None,
    seed: int | None,
) -> Any:
    if getattr(mcmc, "_samples", None) is None or getattr(mcmc.kernel, "model", None) is None:
        raise ValueError("Run the MCMC first, with a kernel that was built from a model.")
    samples = mcmc.get_samples(group_by_chain=True)
    chains, length = next(iter(samples.values())).shape[:2]
    arguments = (data, kwargs) if data or kwargs else (mcmc._args, mcmc._kwargs)
    with evaluating(seed):
        first = at_points({name: value[0, 0] for name, value in samples.items()})
        program = Program.of_user(mcmc.kernel.model, first, *arguments)
        if log_likelihood:
            program.check_pointwise()
        cells = chains * sampling.cells_a_draw(program)
        most = num_draws or max(_FEWEST_DRAWS, USUAL_CELLS // cells)
        kept = np.arange(0, length, -(-length // most))
        prior_count = _counts(cells, len(kept), num_prior_draws)[1]
        flat = {name: value[:, kept].flatten(0, 1) for name, value in samples.items()}
        draws = sampling.of_chains(program, flat, prior_count, (num_particles or 256) * log_likelihood)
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
