"""Simulation-based calibration (Talts et al. 2018): does inference recover latents that the model itself drew?"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.infer import MCMC, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor

from ppdeep import infer
from ppdeep.diagnostics.checks import randomised_ranks
from ppdeep.diagnostics.programs import Program, is_data
from ppdeep.infer.particles import draw, row_dim, sample_sites
from ppdeep.models.directed import Directed
from ppdeep.models.estimator import Estimator
from ppdeep.runtime import LOCK, forked, seeded

_DRAWS, _THINNING = 39, 3
_MOST_WINDOWS, _MOST_ROUNDS = 400, 5
_SETTLED = 0.08  # the mean change in the logarithms of a guide's spreads


@dataclass
class Ranks:
    """For each site, where the true values fell among their posterior draws: [simulations, K], from 0 to 1.

    Right inference makes them uniform. Heaps at both ends mean a posterior that is too narrow, a heap in the
    middle one that is too wide, and a slope a bias.
    """

    ranks: dict[str, np.ndarray]

    @property
    def p_values(self) -> dict[str, float]:
        """For each site, a χ² test of uniformity at its worst coordinate, corrected for their number."""
        from scipy.stats import chisquare

        found = {}
        for name, ranks in self.ranks.items():
            bins = 10 if len(ranks) >= 50 else 5
            counts = np.eye(bins)[(ranks * bins).astype(int)].sum(0)
            found[name] = min(1.0, float(chisquare(counts, axis=1).pvalue.min()) * ranks.shape[1])
        return found

    @property
    def ok(self) -> bool:
        return min(self.p_values.values()) * len(self.ranks) > 0.01

    def __repr__(self) -> str:
        shown = ", ".join(f"{name} p={p:.2g}" for name, p in self.p_values.items())
        return f"Ranks({'uniform' if self.ok else 'not uniform'}: {shown})"


def simulate_ranks(
    model: Any,
    *data: Any,
    guide: Any = AutoNormal,
    num_simulations: int = 100,
    steps: int = 300,
    seed: int | None = 0,
) -> Ranks:
    """Draw latents and data from the model, infer the latents again, and rank the true ones.

    Args:
        model: a directed family, whose guide then answers for ``num_simulations`` new rows; or your own model,
            which is fitted anew to each simulated data set, and so has to be small.
        data: your model's arguments. What it observes is replaced by simulated values.
        guide: for your model, an autoguide factory, or an MCMC kernel such as ``pyro.infer.NUTS``.
        steps: for each simulation: of warm-up, or of the first round of SVI once its loss has stopped falling
            fast. Rounds of twice the length follow until the guide's spread has settled, at most four.
    """
    if num_simulations < 25:
        raise ValueError(f"A test of uniformity needs at least 25 simulations, not {num_simulations}.")
    if isinstance(model, Directed):
        with model._running(seed):
            return _of_family(model, num_simulations)
    if isinstance(model, Estimator):
        raise ValueError(
            f"{type(model).__name__} has no guide for each row. For its global sites, pass its .model."
        )
    if isinstance(guide, torch.nn.Module):
        raise ValueError(f"Each simulation needs a new guide: pass guide={type(guide).__name__}, uncalled.")
    ranks = defaultdict(list)
    with LOCK, seeded(seed):
        for _ in range(num_simulations):
            for name, (truth, drawn) in _simulation(model, data, guide, steps).items():
                ranks[name].append(randomised_ranks(drawn, truth).flatten())
    return Ranks({name: torch.stack(found).cpu().numpy() for name, found in ranks.items()})


def _of_family(family: Directed, count: int) -> Ranks:
    truth = draw(family.model, family.guide, (None,), {"num_data": count}, None, purpose="density").model
    program = Program.of_family(family, (truth[family._site("obs")]["value"],))
    runs = [particles for particles, _ in program.weighed(_DRAWS)]
    names = [p["name"] for p, _ in runs[0].latent() if p is not None and row_dim(p) is not None]
    drawn = {name: torch.cat([run.model[name]["value"] for run in runs]) for name in names}
    return Ranks({name: randomised_ranks(drawn[name], truth[name]["value"]).cpu().numpy() for name in names})


def _simulation(model: Any, data: tuple, method: Any, steps: int) -> dict[str, tuple[Tensor, Tensor]]:
    with torch.no_grad():
        observed = [
            n for n, site in sample_sites(poutine.trace(model).get_trace(*data)).items() if is_data(site)
        ]
        sites = sample_sites(poutine.trace(poutine.uncondition(model)).get_trace(*data))
    given = poutine.condition(model, {name: sites[name]["value"] for name in observed})
    # The model's own parameters stay as they are: they made the data.
    program = poutine.block(lambda: given(*data), hide_types=["param"])
    store = pyro.get_param_store()
    with store.scope(store.get_state()):
        if isinstance(method, type) and issubclass(method, MCMCKernel):
            mcmc = MCMC(method(program), _DRAWS * _THINNING, steps, disable_progbar=True)
            mcmc.run()
            drawn = {name: value[::_THINNING] for name, value in mcmc.get_samples().items()}
        else:
            drawn = _variational(program, method, steps)
    return {name: (sites[name]["value"], value) for name, value in drawn.items() if name in sites}


def _variational(program: Any, factory: Any, steps: int) -> dict[str, Tensor]:
    guide = factory(program)
    guide._pyro_name = "simulation"  # or it would take the weights of the user's own autoguide from the store
    svi = infer.SVI(program, guide, infer.adam(0.1), Trace_ELBO(), compile=False)
    last = math.inf
    for _ in range(_MOST_WINDOWS):  # under a wide prior, the posterior can be far from the start
        if (loss := sum(svi.step() for _ in range(25)) / 25) > last - 0.25:
            break
        last = loss
    # Along a narrow ridge a guide widens slowly, and would be blamed for what is a lack of steps.
    seed, spreads = int(torch.randint(2**31, (), device="cpu")), None
    for length in (steps * 2**doubling for doubling in range(_MOST_ROUNDS)):
        for step in range(length):
            svi.apply(svi.gradients(), 1 - step / length)
        with torch.no_grad(), forked(seed):
            runs = [guide() for _ in range(_DRAWS)]
        drawn = {name: torch.stack([run[name] for run in runs]) for name in runs[0]}
        before, spreads = spreads, torch.cat([value.std(0).flatten() for value in drawn.values()]).log()
        if before is not None and not (spreads - before).mean().abs() > _SETTLED:
            break
    return drawn
