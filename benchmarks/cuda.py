"""Training steps and annealing on a GPU, against their peers on the same card."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pyro
import torch

import ppdeep
from benchmarks.deep_gp import synthetic
from benchmarks.gp_peers import PeerDeepGP
from benchmarks.measure import race
from benchmarks.peers import PlainBeliefNet, PlainVAE
from ppdeep.infer import AIS, ELBO, ReweightedWakeSleep, adam


def _steps(
    make: Callable[..., Any], loss: Callable, *batch: torch.Tensor, **size: int
) -> dict[str, Callable]:
    steps = {}
    for name in ("replayed", "compiled"):
        model = make(name=name).cuda()
        svi = ppdeep.SVI(model.model, model.guide, adam(1e-3), loss(), compile=name == "compiled")
        steps[name] = partial(svi.step, *batch, **size)
        for _ in range(130):  # past the early checks; the later ones are in the timings
            steps[name]()
        assert svi.on_cuda_graph
    return steps


def cuda_step(_: Path | None) -> None:
    """one training step in float32, against Pyro and GPyTorch"""
    inputs, targets = synthetic(8192)
    for rows in (128, 1024):
        pyro.clear_param_store()
        x, optimizer = (torch.rand(rows, 784, device="cuda") < 0.13).float(), pyro.optim.Adam({"lr": 1e-3})
        vae = PlainVAE(784, 400, 50).cuda()
        peer = pyro.infer.SVI(vae.model, vae.guide, optimizer, pyro.infer.Trace_ELBO())
        ours = _steps(partial(ppdeep.DLGM, 784, 50, likelihood="bernoulli", hidden_dims=400), ELBO, x)
        race(f"DLGM 784-400-50, batch {rows}", partial(peer.step, x), ours, 100, 3)

        net = PlainBeliefNet().cuda()
        loss = pyro.infer.ReweightedWakeSleep(5, insomnia=1.0, vectorize_particles=True, max_plate_nesting=1)
        peer = pyro.infer.SVI(net.model, net.guide, optimizer, loss)
        ours = _steps(partial(ppdeep.SigmoidBeliefNet, 784, (200,) * 3), ReweightedWakeSleep, x)
        race(f"belief net, batch {rows}", partial(peer.step, observations={"obs": x}), ours, 100, 3)

        start = partial(ppdeep.DeepGP.from_data, inputs, targets, hidden_dims=8, guide="full")
        batch = inputs[:rows].cuda(), targets[:rows].cuda()
        peer = PeerDeepGP(start(), len(inputs)).cuda()
        ours = _steps(start, ELBO, *batch, num_data=len(inputs))
        race(f"deep GP, 2 layers, batch {rows}", partial(peer.step, *batch), ours, 50, 3)


@torch.no_grad()
def _plain_ais(weight: torch.Tensor, visible: torch.Tensor, hidden: torch.Tensor, count: int) -> float:
    """128 chains from uniform bits, forward only, as it is usually written."""
    x, total = torch.bernoulli(torch.full_like(visible, 0.5).expand(128, -1)), 0.0
    for step in range(count):
        low, high, field = step / count, (step + 1) / count, torch.addmm(hidden, x, weight)
        gain = torch.nn.functional.softplus(high * field) - torch.nn.functional.softplus(low * field)
        total = total + gain.sum(1) + (high - low) * (x @ visible)
        h = torch.bernoulli((high * field).sigmoid())
        x = torch.bernoulli((high * torch.addmm(visible, h, weight.T)).sigmoid())
    return float(total.logsumexp(0))


def cuda_ais(_: Path | None) -> None:
    """4000 temperatures of a 784 x 500 RBM in each direction, against two forward runs in plain torch"""
    rbm, seeds = ppdeep.RBM(784, 500).cuda(), iter(range(100))
    race(
        "log_partition",
        lambda: [_plain_ais(*rbm.layers().machine.tensors(), 4000) for _ in range(2)],
        {"ppdeep": lambda: rbm.log_partition(AIS(min_temperatures=4000, seed=next(seeds)))},
        1,
        3,
    )


BENCHMARKS = {function.__name__: function for function in (cuda_step, cuda_ais)}
