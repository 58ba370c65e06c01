"""Whether a fit can be trusted: the checks that suit it, gathered and put in words."""

import copy
import textwrap
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from pyro.infer import MCMC
from torch import Tensor

from ppdeep import infer
from ppdeep.diagnostics import checks
from ppdeep.diagnostics.checks import Check
from ppdeep.diagnostics.codes import codes_of
from ppdeep.diagnostics.draws import exported, of_program
from ppdeep.diagnostics.programs import Program, evaluating
from ppdeep.distributions import Boltzmann
from ppdeep.distributions.boltzmann import AIS, AISWarning, Gibbs
from ppdeep.infer.batches import Batch, Rows
from ppdeep.infer.particles import generative_parameters, row_dim
from ppdeep.models import DBN, DDM, DeepGP, DenoisingAutoencoder
from ppdeep.models.estimator import Estimator
from ppdeep.models.undirected import Undirected
from ppdeep.nn.pca import principal_axes
from ppdeep.runtime import isolated, unvalidated

_MOST_ROWS, _TUNED_ROWS, _HIDDEN_ROWS = 1000, 32, 200
_MOST_ROWS_FOR_GLOBALS = 5000
_RANKED = 19  # draws, among which 5% and 95% are exact ranks
_ENCODERS = ("encoder.", "heads.", "latents.", "layers.recognition.")


@dataclass
class Diagnosis:
    """Print it. ``diagnosis["gap"]`` is one `Check`, and ``ok`` says whether none has failed.

    Attributes:
        khat: the guide's Pareto k-hat for each row, if it has latents for each; NaN for rows that were not read.
    """

    checks: dict[str, Check] = field(default_factory=dict)
    khat: Any = None

    @property
    def ok(self) -> bool:
        return all(check.ok is not False for check in self.checks.values())

    def __getitem__(self, name: str) -> Check:
        return self.checks[name]

    def __repr__(self) -> str:
        failed = [name for name, check in self.checks.items() if check.ok is False]
        lines = [
            f"Take care: see {', '.join(failed)}."
            if failed
            else "No check found a reason to distrust this fit."
        ]
        if all(check.ok is None for check in self.checks.values()):
            lines = ["Nothing could be checked."]
        for name, check in self.checks.items():
            label = f"  {({True: 'ok', False: 'FAIL', None: '-'})[check.ok]:<5}{name:<13}"
            lines.append(
                textwrap.fill(str(check), 110, initial_indent=label, subsequent_indent=" " * len(label))
            )
        return "\n".join(lines)


def diagnose(
    model: Any,
    *data: Any,
    guide: Any = None,
    history: infer.History | None = None,
    num_samples: int = 400,
    ais: AIS | None = None,
    kwargs: dict[str, Any] | None = None,
    seed: int | None = 0,
) -> Diagnosis:
    """Check a family, your own model with its ``guide``, or a ``pyro.infer.MCMC`` that has run.

    Args:
        data, kwargs: the program's arguments. For a family, held-out rows are the better test of calibration;
            the guide of global latents is checked on the training rows only. For your own model, pass the latter.
        history: of your own program's fit.
        num_samples: draws from the guide, at least 100.
        ais: how to find log Z.
    """
    if num_samples < 100:
        raise ValueError(f"k-hat needs num_samples of at least 100, not {num_samples}.")
    found = Diagnosis()
    if isinstance(model, MCMC):
        found.checks["chains"] = _nuts(model)
    elif isinstance(model, Estimator):
        _of_family(found, model, data, num_samples, ais, seed)
    elif guide is None:
        raise ValueError("Pass a ppdeep family, an MCMC run, or your own model with guide=.")
    else:
        with evaluating(seed):
            _of_program(found, Program.of_user(model, guide, data, kwargs), history, num_samples)
    return found


def _nuts(mcmc: MCMC) -> Check:
    if getattr(mcmc, "_samples", None) is None:
        raise ValueError("Run the MCMC first.")
    samples = mcmc.get_samples(group_by_chain=True).values()
    values = torch.cat([value.reshape(*value.shape[:2], -1).double() for value in samples], -1)
    divergences = sum(len(chain.get("divergences", ())) for chain in mcmc._diagnostics)
    advice = "Run longer, or reparameterise; for divergences, raise target_accept_prob."
    return checks.chains(values, type(mcmc.kernel).__name__, advice, divergences)


def _of_program(found: Diagnosis, program: Program, history: infer.History | None, count: int) -> None:
    observed = next(iter(of_program(program, 1, 0, None).observed.values()))
    dim = observed[0].numel() if observed.dim() else 1
    if history is not None:
        found.checks["convergence"] = checks.convergence(history, dim)
    if program.has_globals:
        found.checks["guide"] = _globals(program, count)
    if program.guides_rows:
        log_weights, layers = _weights_and_spreads(program, count)
        found.checks["rows"], found.khat = checks.guide_of_rows(log_weights)
        found.checks |= {"gap": checks.gap(log_weights, 1, None, dim), "collapse": checks.collapse(layers)}
    elif program.has_locals:
        found.checks["rows"] = checks.skipped(
            "The guide has no distribution for each row's latents on their own."
        )
    else:  # with latents of its own, a row's prediction would have seen the row
        draws = of_program(program, _RANKED, 0, None)
        pairs = [(draws.groups["posterior_predictive"][name], x.cpu()) for name, x in draws.observed.items()]
        drawn = torch.cat([d.double().reshape(_RANKED, -1, 1) for d, _ in pairs], 1)
        truth = torch.cat([x.double().reshape(-1, 1) for _, x in pairs])
        found.checks["calibration"] = checks.calibration(drawn, truth, "observations")


def _globals(program: Program, count: int) -> Check:
    stats = [chunk["sample_stats"] for chunk in program.global_draws(count, 8)]
    return checks.guide_of_globals(torch.cat([found["log_p"] - found["log_q"] for found in stats]))


def _weights_and_spreads(program: Program, count: int) -> tuple[Tensor, dict[str, tuple[Tensor, Tensor]]]:
    """Log weights [K, N], and for each local site what `checks.collapse` takes."""
    names = [
        n for n, site in exported(program).items() if row_dim(site) is not None and not site["is_observed"]
    ]
    weights, sums = [], dict.fromkeys(names, torch.zeros((), device="cpu"))
    for particles, log_weight in program.weighed(count):
        weights.append(log_weight)
        for name in names:
            z = particles.model[name]["value"].double().reshape(*log_weight.shape, -1)
            sums[name] = sums[name] + torch.stack([z.sum(0), z.square().sum(0)]) / count
    return torch.cat(weights), {
        name: _spreads(mean, square - mean**2, count) for name, (mean, square) in sums.items()
    }


def _spreads(means: Tensor, variances: Tensor, count: float) -> tuple[Tensor, Tensor]:
    within = variances.mean(0)
    between = means.var(0, correction=0) - within / count
    # A bit that is nearly always off tells nothing, though what little it varies is across rows.
    is_bit = ((means >= 0) & (means <= 1) & ((means * (1 - means) - variances).abs() < 1e-6)).all(0)
    return between, (between + within).where(~is_bit, 0.25)


def _of_family(
    found: Diagnosis, family: Any, data: tuple, count: int, ais: AIS | None, seed: int | None
) -> None:
    rows = family._rows(tables := family._scored_tables(data))
    loss = family._training_defaults(len(rows))["loss"]
    has_likelihood = not getattr(loss, "needs_score", False)
    found.checks["convergence"] = checks.convergence(
        family.history, family.likelihood.dim, has_likelihood=has_likelihood
    )
    with family._running(seed):
        chosen = np.sort(np.random.default_rng(0).permutation(len(rows))[:_MOST_ROWS])
        batch = rows.take(chosen)
        complete = ~batch[-1].isnan().any(1).cpu().numpy()
        if isinstance(family, Undirected | DenoisingAutoencoder):
            found.checks["collapse"] = _collapse_of_means(family, batch[0][complete])
        elif not isinstance(family, DDM):
            if (
                family._stand_in()
                and len(rows) <= _MOST_ROWS_FOR_GLOBALS
                and family._holds(rows.sample(len(rows))[0])
            ):
                chosen, batch = np.arange(len(rows)), rows.take(slice(None))
                complete = np.ones(len(rows), bool)  # the guide was fitted to these very rows
            khat = torch.full((len(rows),), torch.nan, dtype=torch.float64, device=family.device)
            kept = complete if complete.sum() >= 20 else np.ones_like(complete)
            group = getattr(getattr(loss, "bound", loss), "num_particles", 1)
            if (each := _of_guide(found, family, rows, rows.take(chosen[kept]), group, count)) is not None:
                khat[chosen[kept]] = each
                found.khat = tables[0].wrap(khat)
        if not isinstance(family, DenoisingAutoencoder):
            found.checks["calibration"] = _calibration(family, batch)
        if isinstance(family, Undirected | DBN):
            found.checks["chains"] = _gibbs(
                family.top() if isinstance(family, DBN) else family._distribution()
            )
            with warnings.catch_warnings(action="ignore", category=AISWarning):
                found.checks["annealing"] = checks.annealing(family.log_partition(ais))


def _collapse_of_means(family: Any, x: Tensor) -> Check:
    if len(x) < 2:
        return checks.skipped("There are too few complete rows to find collapsed units.")
    embed = family.networks._embed if isinstance(family, DenoisingAutoencoder) else family._embed
    spreads = [embed(x, level).var(0) for level in range(1, len(family.latent_dims) + 1)]
    unit = 0.25 if isinstance(family, Undirected) else 0.01
    return checks.collapse({f"z{level}": (s, torch.full_like(s, unit)) for level, s in enumerate(spreads, 1)})


def _of_guide(
    found: Diagnosis, family: Any, rows: Rows, batch: Batch, group: int, count: int
) -> Tensor | None:
    """Adds the checks of the guide, and returns each row's k-hat if it has one."""
    program = Program.of_family(family, batch)
    if program.has_globals:
        trained = family.history.training_rows(rows)
        if trained is None or len(trained) > _MOST_ROWS_FOR_GLOBALS:
            found.checks["guide"] = checks.skipped(
                f"The guide of the global latents is checked on its training rows, if at most {_MOST_ROWS_FOR_GLOBALS}."
            )
        else:
            found.checks["guide"] = _globals(
                Program.of_family(family, trained.take(slice(None))), max(100, count // 4)
            )
    if not program.guides_rows or len(batch[0]) < 2:
        return None
    log_weights, layers = _weights_and_spreads(program, count)
    found.checks["rows"], khat = checks.guide_of_rows(log_weights)
    amortises = program.guide == family.guide and family._stand_in() is None
    amortised = _amortisation(family, batch, log_weights, group) if amortises else None
    found.checks["gap"] = checks.gap(log_weights, group, amortised, family.likelihood.dim)
    found.checks["collapse"] = checks.collapse(layers)
    return khat


def _amortisation(family: Any, batch: Batch, log_weights: Tensor, group: int) -> float:
    """What the bound of a few rows gains once a copy of the encoder has been fitted to them alone."""
    tuned, batch = copy.deepcopy(family), tuple(part[:_TUNED_ROWS] for part in batch)
    program = Program.of_family(tuned, batch)
    fixed = set(generative_parameters(program.model, program.guide, program.batch, tuned.parameters()))
    for name, parameter in tuned.named_parameters():
        parameter.requires_grad_(name.startswith(_ENCODERS) and parameter not in fixed)
    is_smooth = all(site["fn"].has_rsample for site in program.probe.guide.values())
    loss = infer.ImportanceWeighted(group) if is_smooth else infer.VIMCO(max(2, group))
    options: dict[str, Any] = {"optimizer": infer.adam(2e-3), "trace": False, "progress": False, "seed": 0}
    with isolated(tuned, training=False), unvalidated():
        infer.fit(
            program.model, program.guide, program.batch, loss=loss, epochs=100, distributed=False, **options
        )
    after = torch.cat([log_weight for _, log_weight in program.weighed(len(log_weights))])
    return max(0.0, checks.bound(after, group) - checks.bound(log_weights[:, :_TUNED_ROWS], group))


def _calibration(family: Any, batch: Batch) -> Check:
    x = batch[0]
    if isinstance(family, DeepGP):
        components = family._components(batch[:1], 1 if family._is_closed_form() else _RANKED)
        drawn = components.sample((_RANKED // components.batch_shape[0],)).flatten(0, 1)
        return checks.calibration(drawn.double(), batch[1].double(), "targets")
    if isinstance(family, DDM):
        codes = codes_of(family, x)[0]
        return checks.calibration(family().free.sample((_RANKED, len(x))).cpu().double(), codes, "codes")
    x = x[:_HIDDEN_ROWS].double()
    hidden = torch.rand_like(x).argsort(1) < max(1, min(10, x.shape[1] // 5))
    drawn = family._guess(Rows((x.masked_fill(hidden, torch.nan),), x.device), _RANKED, 128)
    return checks.calibration(
        drawn.double(), x.masked_fill(~hidden, torch.nan), "cells that were hidden and imputed"
    )


def _gibbs(fn: Boltzmann) -> Check:
    """Chains from training rows, watched along the main axes of those rows and by their energy."""
    assert fn.starts is not None
    axes = principal_axes(fn.starts, 3)[0]
    chains, seen = Gibbs(fn.machine, fn.hidden_state(fn.as_data(fn.starts[::8]))), []
    chains.sweep(200)
    for _ in range(200):
        state = chains.sweep(5)
        energy = fn.machine.marginal({i: state[i] for i in fn.machine.side(0)})[0]
        seen.append(torch.cat([state[0] @ axes, energy[:, None]], 1))
    advice = (
        "They stay near where they start. sample and log_density anneal, and so depend on this less than training "
        "does: try ParallelTempering, more sweeps, or more weight decay."
    )
    return checks.chains(torch.stack(seen, 1), "Gibbs", advice)
