"""The DLGM: its evaluator, its time to a given quality, and its likelihood on binarised MNIST."""

import time
from functools import partial
from pathlib import Path

import pyro
import torch

import ppdeep
from benchmarks.measure import (
    binarised,
    first_budget,
    flushed,
    in_new_process,
    load,
    peak_memory,
    race,
    seconds_of,
)
from benchmarks.peers import PlainVAE
from ppdeep.infer import ELBO, ImportanceWeighted, adam


def log_density(_: Path | None) -> None:
    """log_density with 1000 samples a row, against the same estimate in plain Pyro"""
    for dim, hidden, latent, rows in [(784, 400, 50, 48), (64, 128, 8, 200), (20, 64, 4, 400)]:
        x = (torch.rand(rows, dim) < 0.15).float()
        peer = PlainVAE(dim, hidden, latent, name=f"vae{dim}")
        ours = ppdeep.DLGM(dim, latent, likelihood="bernoulli", hidden_dims=hidden)
        chunk = min((seconds_of(partial(peer.log_density, x, 1000, n)), n) for n in (2, 4, 8, 16, 32))[1]
        calls = {"ppdeep": partial(ours.log_density, x, num_samples=1000)}
        race(f"{dim}-{hidden}-{latent}, {rows} rows", partial(peer.log_density, x, 1000, chunk), calls, 1)


def _yardstick(folder: Path | None) -> torch.Tensor:
    """Every tenth test image: the test set is sorted by digit."""
    return torch.tensor(load(folder, "binarized_mnist")["test"][::10]).float()


def _tutorial_run(folder: Path | None) -> float:
    torch.manual_seed(0)
    x, vae = torch.tensor(load(folder, "binarized_mnist")["train"]).float(), PlainVAE(784, 400, 50)
    start = time.perf_counter()
    svi = pyro.infer.SVI(vae.model, vae.guide, pyro.optim.Adam({"lr": 1e-3}), pyro.infer.Trace_ELBO())
    with flushed():
        while time.perf_counter() - start < 300:
            for rows in torch.randperm(len(x)).split(128):
                if time.perf_counter() - start < 300:
                    svi.step(x[rows])
    return vae.log_density(_yardstick(folder), 1000).mean().item()


def _quick_run(folder: Path | None, seconds: float, seed: int) -> tuple[float, float]:
    x = load(folder, "binarized_mnist")["train"]
    start = time.perf_counter()
    model = ppdeep.DLGM(784, 32, likelihood="bernoulli", hidden_dims=(256, 256))
    options = {"loss": ELBO(warmup=500), "optimizer": adam(3e-3, 0.05), "batch_size": 256, "compile": False}
    model.fit(x, validation=None, max_time=seconds, seed=seed, **options)
    return time.perf_counter() - start, model.log_density(_yardstick(folder), seed=0).mean()


def time_to_quality(folder: Path | None) -> None:
    """time to the test likelihood that Pyro's tutorial VAE has after 300 s on binarised MNIST"""
    goal = in_new_process(_tutorial_run, folder)[0]
    print(f"  Pyro after 300 s: {goal:.2f} nats", flush=True)
    first_budget("MNIST", partial(_quick_run, folder), goal, (28, 56))


def mnist(folder: Path | None) -> None:
    """binarised MNIST: the whole test set, 5000 samples"""
    x, test = binarised(folder)
    parts = {"prior": ppdeep.nn.MixturePrior(100), "guide": "ladder", "hidden_dims": (320, 256, 256)}
    model, start = ppdeep.DLGM(784, (32, 16), likelihood="bernoulli", **parts), time.perf_counter()
    fit = partial(model.fit, x, seed=0, compile=True)
    fit(epochs=160, batch_size=256, loss=ELBO(warmup=1000), optimizer=adam(2.5e-3, 0.2))
    fit(epochs=20, loss=ImportanceWeighted(8), optimizer=adam(4e-4, 0.2))
    print(f"  trained for {(time.perf_counter() - start) / 60:.1f} minutes", flush=True)
    print(f"  test: {model.log_density(test, num_samples=5000, seed=0)}")
    print(f"  peak memory of the whole process: {peak_memory():.2f} GB")


BENCHMARKS = {function.__name__: function for function in (log_density, time_to_quality, mnist)}
