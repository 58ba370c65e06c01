"""What a family's methods do, by Pyro's stock tools on any program, and in plain torch for Boltzmann machines."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from torch import Tensor


def train(step: Callable, arrays: tuple, epochs: int, batch_size: int, **kwargs: Any) -> None:
    with pyro.validation_enabled(False):
        for _ in range(epochs):
            for rows in torch.randperm(len(arrays[0])).split(batch_size):
                step(*(array[rows] for array in arrays), **kwargs)


def svi_step(program: Any, loss: Any = None) -> Callable:
    return SVI(program.model, program.guide, pyro.optim.Adam({"lr": 1e-3}), loss or Trace_ELBO()).step


@torch.no_grad()
def in_blocks(call: Callable, x: Tensor, size: int = 2048) -> list:
    with pyro.validation_enabled(False):
        return [call(block) for block in x.split(size)]


def _is_local(site: dict) -> bool:
    return site["type"] == "sample" and bool(site["cond_indep_stack"])


@torch.no_grad()
def weighed(
    model: Callable, guide: Callable, x: Tensor, count: int, globals_too: bool = False
) -> tuple[Any, Tensor]:
    """A run of the model with a plate of particles, and their log weights [K, N]."""
    with pyro.validation_enabled(False):
        sites = poutine.trace(guide).get_trace(x[:1]).iter_stochastic_nodes() if globals_too else ()
        given = {name: site["value"] for name, site in sites if not _is_local(site) and "rows" not in name}
        model, guide = (
            poutine.block(poutine.condition(f, given), hide=list(given)) if given else f
            for f in (model, guide)
        )
        with pyro.plate("particles", count, dim=-2):
            proposed = poutine.trace(guide).get_trace(x)
            joint = poutine.trace(poutine.replay(model, trace=proposed)).get_trace(x)
    log_p, log_q = (
        sum(
            site["fn"].log_prob(site["value"])
            for site in trace.nodes.values()
            if _is_local(site) and "fn" in site
        )
        for trace in (joint, proposed)
    )
    return joint, log_p - log_q


def log_density(model: Callable, guide: Callable, x: Tensor, count: int, rows_at_once: int) -> list:
    draws = partial(
        weighed, model, guide, count=count, globals_too="u1" in poutine.trace(guide).get_trace(x[:1]).nodes
    )
    return [draws(b)[1].logsumexp(0) - math.log(count) for b in x.split(rows_at_once)]


def impute_by_svi(family: Any, x: Tensor, steps: int = 200, draws: int = 16) -> Tensor:
    """A guide is fitted to each row's latents, and the cells' means are averaged over its draws."""
    with torch.no_grad():
        first = poutine.trace(family.guide).get_trace(x)
    shared = {n: site["fn"].mean for n, site in first.iter_stochastic_nodes() if n[0] == "u" and "_" not in n}
    model = poutine.block(poutine.condition(family.model, shared), hide=list(shared))
    start = pyro.infer.autoguide.init_to_value(
        values={n: site["value"] for n, site in first.iter_stochastic_nodes()}
    )
    family.requires_grad_(False)
    with pyro.get_param_store().scope(), pyro.validation_enabled(False):
        guide = AutoNormal(model, init_loc_fn=start)
        svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())
        for _ in range(steps):
            svi.step(x)
        with torch.no_grad():
            runs = (poutine.replay(model, trace=poutine.trace(guide).get_trace(x)) for _ in range(draws))
            mean = sum(poutine.trace(run).get_trace(x).nodes["obs"]["fn"].mean for run in runs) / draws
    family.requires_grad_(True)
    return mean


@torch.no_grad()
def impute_by_resampling(model: Callable, guide: Callable, x: Tensor, rounds: int = 10) -> list:
    """For discrete latents: draw the holes from the weighted particles, again and again, in 8 chains."""

    def block(holed: Tensor) -> Tensor:
        filled = (holed := holed.repeat(8, 1)).nan_to_num()
        for _ in range(rounds):
            joint, log_weights = weighed(model, guide, filled, 32)
            mean = (log_weights.softmax(0)[..., None] * joint.nodes["obs"]["fn"].mean).sum(0)
            filled = holed.where(~holed.isnan(), torch.bernoulli(mean.clamp(0, 1)))
        return mean

    return [block(rows) for rows in x.split(8)]


class PlainMachine:
    """Layers of bits, sampled a layer at a time."""

    def __init__(self, machine: Any) -> None:
        self.weights, self.biases = ([t.detach() for t in part] for part in (machine.weights, machine.biases))

    def field(self, state: list[Tensor], i: int) -> Tensor:
        field = torch.addmm(self.biases[i], state[i - 1], self.weights[i - 1]) if i else self.biases[0]
        return torch.addmm(field, state[i + 1], self.weights[i].T) if i < len(self.weights) else field

    def start(self, x: Tensor) -> list[Tensor]:
        return [x, *(bias.sigmoid().expand(len(x), -1) for bias in self.biases[1:])]

    def gibbs(self, x: Tensor, sweeps: int) -> Tensor:
        """NaN cells are drawn, and the others held."""
        free, state = x.isnan(), self.start(x.nan_to_num())
        for _ in range(sweeps):
            for i in [*range(1, len(state)), 0]:
                state[i] = torch.bernoulli(self.field(state, i).sigmoid())
            state[0] = state[0].where(free, x)
        return state[0]

    def mean_field(self, x: Tensor, iterations: int = 30) -> list[Tensor]:
        state, below = self.start(x), torch.addmm(self.biases[1], x, self.weights[0])
        for _ in range(iterations):
            state[1] = torch.addmm(below, state[2], self.weights[1].T).sigmoid()
            state[2] = self.field(state, 2).sigmoid()
        return state

    def log_mass(self, x: Tensor, chains: int = 16, temperatures: int = 20) -> Tensor:
        """log p(x) + log Z: exact for one hidden layer, and annealed for two."""
        below, softplus = torch.addmm(self.biases[1], x, self.weights[0]), torch.nn.functional.softplus
        if len(self.weights) == 1:
            return x @ self.biases[0] + softplus(below).sum(1)
        first = torch.bernoulli(below.sigmoid().expand(chains, -1, -1))
        total = softplus(below).sum(1) + softplus(self.biases[2]).sum()
        for step in range(temperatures):
            low, high, up = step / temperatures, (step + 1) / temperatures, first @ self.weights[1]
            total = total + (softplus(self.biases[2] + high * up) - softplus(self.biases[2] + low * up)).sum(
                -1
            )
            second = torch.bernoulli((self.biases[2] + high * up).sigmoid())
            first = torch.bernoulli((below + high * second @ self.weights[1].T).sigmoid())
        return x @ self.biases[0] + total.logsumexp(0) - math.log(chains)
