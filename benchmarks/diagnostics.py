"""The ArviZ export against Pyro's Predictive, and the time of a diagnosis against that of its fit."""

import math
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.infer import Predictive
from pyro.infer.autoguide import AutoNormal
from sklearn.datasets import load_digits

import ppdeep
from benchmarks.deep_gp import synthetic
from benchmarks.measure import in_new_process, race, seconds_of
from benchmarks.peers import hierarchical_regression

DRAWS, PRIOR_DRAWS = 1000, 100


@torch.no_grad()
def plain_export(model: Any, guide: Any, *data: torch.Tensor, particles: int = 1, draws: int = DRAWS) -> None:
    """The same groups by Predictive, and a loop for the likelihood. With several particles it redraws GP noise."""
    with pyro.validation_enabled(False):
        drawn = Predictive(guide, num_samples=draws)(*data)
        shapes = {
            n: site["value"].shape
            for n, site in poutine.trace(guide).get_trace(*data).iter_stochastic_nodes()
        }
        posterior = {n: v.view(draws, *shapes[n]) for n, v in drawn.items() if "unconstrained" not in n}
        Predictive(poutine.uncondition(model), posterior)(*data)
        Predictive(poutine.uncondition(model), num_samples=PRIOR_DRAWS)(*data)
        for draw in range(draws):
            values = {name: value[draw] for name, value in posterior.items()}
            if particles > 1:
                values |= {n: torch.randn(particles, *shapes[n]) for n in values if n.endswith("_noise")}
            trace = poutine.trace(poutine.condition(model, values)).get_trace(*data)
            log_likelihood = trace.nodes["obs"]["fn"].log_prob(trace.nodes["obs"]["value"])
            torch.atleast_2d(log_likelihood).logsumexp(0).sub(math.log(particles))


@torch.no_grad()
def vectorised_export(model: Any, guide: Any, x: torch.Tensor, draws: int = DRAWS, at_once: int = 20) -> None:
    """The same with a plate of draws, which a program without global sites allows."""
    with pyro.validation_enabled(False):
        for done in range(0, draws, at_once):
            with pyro.plate("draws", at_once, dim=-2):
                proposed = poutine.trace(guide).get_trace(x)
                cells = poutine.trace(poutine.replay(model, trace=proposed)).get_trace(x).nodes["obs"]["fn"]
                cells.log_prob(x), cells.sample()
                if done < PRIOR_DRAWS:
                    poutine.uncondition(model)(x)


def _case(name: str) -> tuple[Any, Any]:
    torch.manual_seed(0)
    warnings.simplefilter("ignore", ppdeep.diagnostics.ExportWarning)
    export = partial(ppdeep.to_arviz, num_draws=DRAWS)
    if name == "DLGM":
        x = torch.tensor(load_digits().data[:1000] > 7).float()
        model = ppdeep.DLGM.from_data(x, latent_dims=8).fit(x, epochs=5, seed=0)
        return partial(plain_export, model.model, model.guide, x), partial(export, model, x)
    x, y = synthetic(1000)
    if name == "DeepGP":
        gp = ppdeep.DeepGP.from_data(x, y, hidden_dims=4, num_inducing=32).fit(x, y, epochs=5, seed=0)
        return partial(plain_export, gp.model, gp.guide, x, y, particles=16), partial(export, gp, x, y)
    data, guide = (x, torch.randint(20, (1000,)), y), AutoNormal(hierarchical_regression)
    ppdeep.fit(hierarchical_regression, guide, data, epochs=50, seed=0)
    return partial(plain_export, hierarchical_regression, guide, *data), partial(
        export, hierarchical_regression, *data, guide=guide
    )


def _export_once(name: str) -> None:
    _case(name)[1]()


def export(_: Path | None) -> None:
    """1000 draws of 1000 rows, against Predictive with a loop for the likelihood"""
    import arviz  # noqa: F401  (the peer would need it too)

    for name in ("DLGM", "DeepGP", "hierarchical regression"):
        peer, ours = _case(name)
        race(name, peer, {"ppdeep": ours}, 1, 3)
        if name == "DLGM":
            race(
                "DLGM, with a plate of draws", partial(vectorised_export, *peer.args), {"ppdeep": ours}, 1, 3
            )
        print(f"    the whole process takes {in_new_process(_export_once, name)[1]:.2f} GB", flush=True)


def diagnosis(_: Path | None) -> None:
    """diagnose against the default fit, both on 1000 rows of 10 columns"""
    random = np.random.default_rng(0)
    x = np.tanh(random.normal(size=(1000, 3)) @ random.normal(size=(3, 10))) + 0.2 * random.normal(
        size=(1000, 10)
    )
    cases = {name: [x] for name in ("DLGM", "GPLVM", "DeepGPLVM", "DDM", "DenoisingAutoencoder")}
    cases |= {name: [x > 0] for name in ("SigmoidBeliefNet", "RBM", "DBN", "DBM")} | {
        "DeepGP": [x[:, 1:], x[:, 0]]
    }
    for name, arrays in cases.items():
        start = time.perf_counter()
        model = getattr(ppdeep, name).from_data(*arrays).fit(*arrays, seed=0)
        fitting = time.perf_counter() - start
        checking = seconds_of(lambda: print(ppdeep.diagnose(model, *arrays)))  # noqa: B023
        print(f"  {name}: fit {fitting:.1f} s; diagnose {checking:.1f} s", flush=True)


BENCHMARKS = {"export": export, "diagnosis": diagnosis}
