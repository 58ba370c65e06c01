"""Every method of every family, small and large, beside its peer."""

import copy
import statistics
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyro
import torch
from sklearn.neural_network import BernoulliRBM
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

import ppdeep
from benchmarks import stock
from benchmarks.diagnostics import plain_export, vectorised_export
from benchmarks.gp_peers import PeerDeepGP, PeerGPLVM
from benchmarks.measure import flushed, seconds_of
from benchmarks.peers import PlainBeliefNet, PlainVAE
from ppdeep.infer import ELBO, PersistentContrastiveDivergence, ReweightedWakeSleep

Row = tuple[str, Callable, str, Callable | None]  # the method, our call, the peer's name, and its call
OWN = "Pyro, same program"


@dataclass(frozen=True)
class Size:
    name: str
    dim: int
    hidden: int
    latent: int
    inducing: int
    batch_size: int
    steps: int
    rows: int  # of a method that takes one pass; those that sample take a share

    def reals(self, rows: int, dim: int | None = None) -> Tensor:
        noise = torch.Generator().manual_seed(0)
        mixing = torch.randn(4, dim or self.dim, generator=noise)
        codes, errors = (torch.randn(rows, size, generator=noise) for size in mixing.shape)
        return (codes @ mixing).tanh() + 0.3 * errors

    def bits(self, rows: int) -> Tensor:
        return (self.reals(rows) > 0.7).float()

    @property
    def training_rows(self) -> int:
        return self.batch_size * self.steps // 4


SIZES = Size("small", 14, 48, 3, 24, 96, 400, 2000), Size("large", 640, 512, 24, 160, 768, 100, 10_000)


def _holed(x: Tensor) -> Tensor:
    return x.masked_fill(torch.rand(x.shape, generator=torch.Generator().manual_seed(1)) < 0.2, torch.nan)


def _fit(model: Any, size: Size, arrays: tuple, name: str, peer: Callable, **options: Any) -> Row:
    """Four epochs from the same start. Each call records its step anew."""
    start = copy.deepcopy(model)
    options |= {"epochs": 4, "batch_size": size.batch_size, "validation": None}
    return "fit", lambda **more: copy.deepcopy(start).fit(*arrays, **options | more), name, peer


def _both_precisions(row: Row) -> Iterator[Row]:
    """For a family whose default is bfloat16, where the machine has that."""
    yield row
    yield "fit, float32", partial(row[1], precision="float32"), *row[2:]


def _epochs(step: Callable, size: Size, *arrays: Tensor, **kwargs: Any) -> Callable:
    return partial(stock.train, step, arrays, 4, size.batch_size, **kwargs)


def _own_epochs(model: Any, size: Size, x: Tensor, loss: Any = None) -> Callable:
    return _epochs(stock.svi_step(copy.deepcopy(model), loss), size, x, num_data=len(x))


def _export(model: Any, *arrays: Tensor, program: Any = None, particles: int = 1) -> Row:
    few, ours = [array[:200] for array in arrays], partial(ppdeep.to_arviz, model, num_draws=200)
    export = vectorised_export if particles == 1 else partial(plain_export, particles=particles)
    peer = program and partial(export, program.model, program.guide, *few, draws=200)
    return "to_arviz", partial(ours, *few), ("Pyro" if program is not model else OWN) if peer else "", peer


def _density(model: Any, x: Tensor, name: str, program: Callable, guide: Callable) -> Row:
    """The peer runs at its best chunk size."""
    peer = partial(stock.log_density, program, guide)
    best = min((seconds_of(partial(peer, x[:32], 250, rows)), rows) for rows in (4, 8, 16, 32))[1]
    return "log_density", partial(model.log_density, x, num_samples=250), name, partial(peer, x, 250, best)


def dlgm(size: Size) -> Iterator[Row]:
    x, many = size.bits(size.training_rows), size.bits(size.rows)
    model = ppdeep.DLGM.from_data(x, latent_dims=size.latent, hidden_dims=size.hidden)
    peer = PlainVAE(size.dim, size.hidden, size.latent)
    yield from _both_precisions(
        _fit(model, size, (x,), "Pyro", _epochs(stock.svi_step(peer), size, x), loss=ELBO())
    )
    model.fit(x, epochs=2, seed=0)
    yield _density(model, x[:200], "Pyro", peer.model, peer.guide)
    yield "sample", partial(model.sample, size.rows), "Pyro", partial(stock.in_blocks, peer.generate, many)
    yield "transform", partial(model.transform, many), "Pyro", partial(stock.in_blocks, peer.embed, many)
    yield (
        "impute",
        partial(model.impute, holed := _holed(x[:100])),
        OWN,
        partial(stock.impute_by_svi, model, holed),
    )
    yield _export(model, x, program=peer)


def autoencoder(size: Size) -> Iterator[Row]:
    x, many = size.bits(size.training_rows), size.bits(size.rows)
    model = ppdeep.DenoisingAutoencoder.from_data(x, latent_dims=size.latent, hidden_dims=size.hidden)
    yield from _both_precisions(
        _fit(model, size, (x,), OWN, _own_epochs(model, size, x, ppdeep.infer.Denoising()))
    )
    embed = PlainVAE(size.dim, size.hidden, size.latent).embed
    yield "transform", partial(model.transform, many), "Pyro", partial(stock.in_blocks, embed, many)


def _gplvm(depth: int, size: Size) -> Iterator[Row]:
    x, many = (size.reals(rows, min(size.dim, 40)) for rows in (size.training_rows, size.rows))
    latents = (min(size.latent, 8),) * depth
    model = ppdeep.DeepGPLVM.from_data(x, latent_dims=latents, num_inducing=size.inducing, guide="amortized")
    if depth == 1:
        peer = PeerGPLVM(*x.shape, latents[0], size.inducing)
        yield _fit(model, size, (x,), "GPyTorch", _epochs(peer.step, size, x, torch.arange(len(x))))
    else:
        yield _fit(model, size, (x,), OWN, _own_epochs(model, size, x))
    model.fit(x[:2000], epochs=4, seed=0)
    yield _density(model, x[:200], OWN, model.model, model.guide)
    draws = partial(stock.in_blocks, lambda block: model.model(None, num_data=len(block)), many)
    yield "sample", partial(model.sample, size.rows), OWN, draws
    yield "transform", partial(model.transform, many), OWN, partial(stock.in_blocks, model.guide, many)
    yield (
        "impute",
        partial(model.impute, holed := _holed(x[:100])),
        OWN,
        partial(stock.impute_by_svi, model, holed),
    )
    yield _export(model, x, program=model, particles=16)


def deep_gp(size: Size) -> Iterator[Row]:
    data, many = (size.reals(rows, min(size.dim, 24)) for rows in (size.training_rows, size.rows // 4))
    x, y, options = data[:, 1:], data[:, 0], {"hidden_dims": min(size.latent, 6), "guide": "full"}
    model = ppdeep.DeepGP.from_data(x, y, num_inducing=size.inducing, **options)
    peer = PeerDeepGP(model, len(x))
    yield _fit(model, size, (x, y), "GPyTorch", _epochs(peer.step, size, x, y))
    inputs, targets = many[:, 1:], many[:, 0]

    def mixture() -> Tensor:
        means, variances = peer.components(inputs, 16)
        return torch.distributions.Normal(means, variances.sqrt()).log_prob(targets).logsumexp(0)

    yield "log_density", partial(model.log_density, inputs, targets, num_samples=16), "GPyTorch", mixture
    yield "predict", lambda: model.predict(inputs, num_samples=16).variance, "GPyTorch", mixture
    yield _export(model, x, y, program=model, particles=16)


def belief_net(size: Size) -> Iterator[Row]:
    x, many, widths = (
        size.bits(size.training_rows),
        size.bits(size.rows),
        (size.hidden // 2, size.hidden // 4),
    )
    model, peer = (
        ppdeep.SigmoidBeliefNet.from_data(x, latent_dims=widths),
        PlainBeliefNet((size.dim, *widths)),
    )
    loss = pyro.infer.ReweightedWakeSleep(5, insomnia=1.0, vectorize_particles=True, max_plate_nesting=1)
    step = stock.svi_step(peer, loss)
    epochs = _epochs(lambda batch: step(observations={"obs": batch}), size, x)
    yield from _both_precisions(_fit(model, size, (x,), "Pyro", epochs, loss=ReweightedWakeSleep(5)))
    program = (lambda x: peer.model({"obs": x})), (lambda x: peer.guide({"obs": x}))
    yield _density(model, x[:200], "Pyro", *program)
    yield "sample", partial(model.sample, size.rows), "Pyro", partial(stock.in_blocks, peer.generate, many)
    yield "transform", partial(model.transform, many), "Pyro", partial(stock.in_blocks, peer.embed, many)
    holed = _holed(x[:100])
    yield "impute", partial(model.impute, holed), "Pyro", partial(stock.impute_by_resampling, *program, holed)
    yield _export(model, x, program=model)


def _machine(model: Any, size: Size, x: Tensor) -> Iterator[Row]:
    """Given log Z, which `ais` times. The peer takes as many sweeps and chains, but a small RBM samples exactly."""
    model.fit(x[:4000], epochs=1, seed=0).log_partition(ais := ppdeep.infer.AIS(max_temperatures=250))
    plain, rows = (
        stock.PlainMachine(model.layers().machine),
        size.bits(size.rows if len(model.latent_dims) < 2 else 200),
    )
    yield (
        "log_density",
        partial(model.log_density, rows, ais=ais),
        "torch",
        partial(stock.in_blocks, plain.log_mass, rows),
    )
    yield "sample", partial(model.sample, 100), "torch", partial(plain.gibbs, x[:100] * torch.nan, 1100)
    holed = _holed(x[:16])
    yield "impute", partial(model.impute, holed), "torch", partial(plain.gibbs, holed.repeat(16, 1), 390)
    yield (
        "to_arviz",
        partial(ppdeep.to_arviz, model, x[:50], num_draws=20, log_likelihood=False, num_prior_draws=0),
        "",
        None,
    )


def rbm(size: Size) -> Iterator[Row]:
    x, many = size.bits(size.training_rows), size.bits(size.rows)
    model = ppdeep.RBM.from_data(x, latent_dim=size.hidden)
    peer = BernoulliRBM(size.hidden, batch_size=size.batch_size, n_iter=4)
    loss = PersistentContrastiveDivergence(1, size.batch_size)
    yield _fit(model, size, (x,), "scikit-learn", partial(peer.fit, x.numpy()), loss=loss)
    peer.set_params(n_iter=4).partial_fit(x[: size.batch_size].numpy())
    yield "transform", partial(model.transform, many), "scikit-learn", partial(peer.transform, many.numpy())
    yield from _machine(model, size, x)


def dbm(size: Size) -> Iterator[Row]:
    x, many = size.bits(size.training_rows), size.bits(size.rows // 8)
    model = ppdeep.DBM.from_data(x, latent_dims=(size.hidden, size.hidden // 2)).fit(x[:200], epochs=1)
    loss = partial(PersistentContrastiveDivergence, 4, posterior_steps=3)
    yield _fit(model, size, (x,), OWN, _own_epochs(model, size, x, loss()))
    means = partial(stock.in_blocks, stock.PlainMachine(model.layers().machine).mean_field, many, 512)
    yield "transform", partial(model.transform, many), "torch", means
    yield from _machine(model, size, x)


def dbn(size: Size) -> Iterator[Row]:
    x, many = size.bits(size.training_rows), size.bits(size.rows)
    model = ppdeep.DBN.from_data(x, latent_dims=(size.hidden // 2, size.hidden)).pretrain(x[:4000], epochs=1)
    loss = PersistentContrastiveDivergence(4, bound=ReweightedWakeSleep(5, sleep=0.5))
    yield _fit(model, size, (x,), OWN, _own_epochs(model, size, x, loss))
    model.log_partition()
    program = partial(model._scored, False), model.guide
    yield _density(model, x[:200], OWN, *program)
    top = stock.PlainMachine(model.top().machine)
    yield (
        "sample",
        partial(model.sample, 100),
        "torch",
        partial(top.gibbs, torch.full((100, size.hidden // 2), torch.nan), 1100),
    )
    embed = PlainBeliefNet((size.dim, *model.latent_dims)).embed
    yield "transform", partial(model.transform, many), "Pyro", partial(stock.in_blocks, embed, many)
    holed = _holed(x[:100])
    yield "impute", partial(model.impute, holed), OWN, partial(stock.impute_by_resampling, *program, holed)
    yield "to_arviz", partial(ppdeep.to_arviz, model, x[:200], num_draws=200, num_prior_draws=0), "", None


def ddm(size: Size) -> Iterator[Row]:
    import zuko

    x, many = (size.reals(rows, min(size.dim, 48)) for rows in (size.training_rows, size.rows))
    model, flow = ppdeep.DDM.from_data(x), zuko.flows.NSF(x.shape[1], transforms=3, hidden_features=(64, 64))
    optimizer = torch.optim.AdamW(flow.parameters(), fused=True)

    def step(batch: Tensor) -> None:
        optimizer.zero_grad()
        (-flow().log_prob(batch).mean()).backward()
        optimizer.step()

    yield _fit(model, size, (x,), "zuko", _epochs(step, size, x))
    yield (
        "log_density",
        partial(model.log_density, many),
        "zuko",
        partial(stock.in_blocks, flow().log_prob, many, 512),
    )
    yield "sample", partial(model.sample, 500), "zuko", torch.no_grad()(partial(flow().sample, (500,)))
    yield (
        "transform",
        partial(model.transform, many),
        "zuko",
        partial(stock.in_blocks, flow().transform, many, 512),
    )
    yield _export(model, x)


FAMILIES = {
    "DLGM": dlgm,
    "DenoisingAutoencoder": autoencoder,
    "GPLVM": partial(_gplvm, 1),
    "DeepGPLVM": partial(_gplvm, 2),
    "DeepGP": deep_gp,
    "SigmoidBeliefNet": belief_net,
    "RBM": rbm,
    "DBM": dbm,
    "DBN": dbn,
    "DDM": ddm,
}


def product_rate() -> float:
    """Floating-point operations a second, in a large float32 product."""
    a = torch.randn(2048, 2048)
    return 2 * 2048**3 / min(seconds_of(partial(ppdeep.products.linear, a, a)) for _ in range(8))


def _operations(method: str, call: Callable) -> float:
    """Those of all matrix products; a sparse one counts as dense."""
    dense = {
        torch.ops.ppdeep.sparse_mm: lambda a, b, **_: 2 * a.numel() * b[1],
        torch.ops.mkldnn._linear_pointwise: lambda a, weight, *_, **__: 2 * a.numel() * weight[0],
    }
    with FlopCounterMode(display=False, custom_mapping=dense) as counter:
        call(trace=False, epochs=1) if "fit" in method else call()
    return counter.get_total_flops() * (4 if "fit" in method else 1)


def _warm_seconds(call: Callable) -> float:
    """A short call is repeated, as the other library's idle threads still spin during the first ones."""
    times = [seconds_of(call)]
    while sum(times) < 0.4:
        times.append(seconds_of(call))
    return statistics.median(times[len(times) // 2 :])


def _measured(row: Row, rate: float | None, rounds: int) -> list[str]:
    (method, ours, _, peer), pairs = row, []
    for _ in range(rounds):
        with flushed():
            theirs = _warm_seconds(peer) if peer else 0.0
        pairs.append((_warm_seconds(ours), theirs))
        if sum(pairs[0]) > 5:  # so long a pair varies little
            break
    seconds, ratio = statistics.median(a for a, _ in pairs), statistics.median(b / a for a, b in pairs)
    cells = [f"{1e3 * seconds:.0f}" if seconds > 0.01 else f"{1e3 * seconds:.1f}"]
    cells += ["" if not peer else f"{ratio:.1f}x" if ratio >= 1.95 else f"**{ratio:.1f}x**"]
    return cells + ([f"{_operations(method, ours) / seconds / rate:.0%}"] if rate else [])


def interfaces(_: Path | None, families: Any = FAMILIES, methods: Any = None, rounds: int = 3) -> None:
    """each method, in ms: small, its ratio to the peer, large, its ratio, and its share of the product rate"""
    import arviz  # noqa: F401  (the peers would need it too)

    print(f"  products run at {(rate := product_rate()) / 1e9:.0f} GFLOP/s")
    with threadpool_limits(torch.get_num_threads()), warnings.catch_warnings(action="ignore"):
        for family in families:
            lines: dict[str, list[str]] = {}
            for size in SIZES:
                pyro.clear_param_store()
                for row in FAMILIES[family](size):
                    if methods is None or row[0] in methods:
                        cells = _measured(row, rate if size.name == "large" else None, rounds)
                        lines.setdefault(row[0], [row[2]]).extend(cells)
            for method, cells in lines.items():
                print(f"| `{family}` | `{method}` | {' | '.join(cells)} |", flush=True)


BENCHMARKS = {"interfaces": interfaces}
