"""The binary families' likelihood on binarised MNIST and on tables, and the DBN as a classifier."""

import time
from pathlib import Path
from typing import Any

import numpy as np

import ppdeep
from benchmarks.measure import binarised, load
from ppdeep.infer import AIS, ReweightedWakeSleep, UpDown, adam
from ppdeep.infer import PersistentContrastiveDivergence as Chains

TABLES = ("adult", "dna", "mushrooms", "nips", "nltcs", "plants")


def binary_tables(folder: Path | None) -> None:
    """six binary tables: three models for at most 2000 steps each; the test score of the best on validation rows"""
    for name in TABLES:
        data, scores = load(folder, f"binary_density/{name}"), {}
        dim, epochs = data["train"].shape[1], 2000 * 128 // len(data["train"])
        models = {
            "belief net": ppdeep.SigmoidBeliefNet(dim),
            "lateral belief net": ppdeep.SigmoidBeliefNet(dim, lateral=True),
            "RBM": ppdeep.RBM(dim),
        }
        for label, model in models.items():
            start = time.perf_counter()
            model.fit(data["train"], validation=data["valid"], epochs=epochs, seed=0, compile=False)
            scores[label] = model.log_density(data["valid"], num_samples=100, seed=0).mean()
            print(
                f"  {name}, {label}: validation {scores[label]:.2f}, {time.perf_counter() - start:.0f} s",
                flush=True,
            )
        best = max(scores, key=scores.__getitem__)
        print(
            f"  {name}: {best}, test {models[best].log_density(data['test'], num_samples=500, seed=0)}",
            flush=True,
        )


def one_hot_tables(folder: Path | None) -> None:
    """the two tables on which 2000 steps leave the lateral belief net unconverged: 6000 steps at a higher rate"""
    for name in ("adult", "mushrooms"):
        data = load(folder, f"binary_density/{name}")
        model = ppdeep.SigmoidBeliefNet(data["train"].shape[1], 24, lateral=True)
        options = {"loss": ReweightedWakeSleep(10), "optimizer": adam(0.02), "seed": 0, "compile": False}
        model.fit(data["train"], validation=data["valid"], epochs=6000 * 128 // len(data["train"]), **options)
        valid, test = (model.log_density(data[part], num_samples=200, seed=0) for part in ("valid", "test"))
        print(f"  {name}: validation {valid.mean():.2f}, test {test}", flush=True)


def _options(epochs: int, rate: float, loss: Any, seed: int = 0) -> dict[str, Any]:
    optimizer = adam(rate, 0.02, momentum=0)
    return {
        "epochs": epochs,
        "loss": loss,
        "optimizer": optimizer,
        "validation": None,
        "seed": seed,
        "compile": False,
    }


def report(model: Any, test: np.ndarray, **options: Any) -> None:
    ais = AIS(min_temperatures=1000)
    print(f"  {type(model).__name__}: {model.log_density(test, seed=0, ais=ais, **options)}")
    print(f"    {model.log_partition(ais)}", flush=True)


def boltzmann_mnist(folder: Path | None) -> None:
    """binarised MNIST: an RBM with 500 hidden units, and a DBN and a DBM that are stacked on such RBMs"""
    x, test = binarised(folder)
    rbm = ppdeep.RBM(784, 500).fit(x, **_options(130, 3e-3, Chains(4, 96)))
    dbn = ppdeep.DBN(784, (500, 1000)).pretrain(x, rbms=[rbm], **_options(25, 1.5e-3, Chains(4, 96)))
    dbn.up_down(x, **_options(12, 5e-4, Chains(4, 96, bound=ReweightedWakeSleep(5, sleep=0.5))))
    report(dbn, test, num_samples=200)
    rbm = ppdeep.RBM(784, 500).fit(x, **_options(280, 3e-3, Chains(4, 96)))
    dbm = ppdeep.DBM(784, (500, 500)).pretrain(
        x, rbms=[rbm], epochs=3, validation=None, seed=0, compile=False
    )
    dbm.fit(x, **_options(40, 1.2e-3, Chains(4, 96, posterior_steps=3)))
    report(dbm.fit(x, **_options(18, 7e-4, Chains(10, 128, posterior_steps=3), seed=1)), test, num_samples=8)
    rbm.fit(x, **_options(30, 8e-4, Chains(10, 128), seed=1))
    report(rbm.fit(x, **_options(10, 4e-4, Chains(20, 128), seed=2)), test)


def belief_mnist(folder: Path | None) -> None:
    """binarised MNIST: a belief net of 200-200-200, scored with 1000 samples"""
    (x, test), model = binarised(folder), ppdeep.SigmoidBeliefNet(784, (200,) * 3)
    model.pretrain(x, epochs=5, loss=Chains(2, 64), validation=None, seed=0, compile=False)
    model.fit(x, epochs=36, batch_size=64, optimizer=adam(4e-3), seed=0, compile=True)
    loss = ReweightedWakeSleep(25, sleep=0.3)
    model.fit(x, epochs=14, batch_size=64, loss=loss, optimizer=adam(2e-3), seed=1, compile=True)
    print(f"  {model.log_density(test, seed=0)}")


def dbn_digits(folder: Path | None) -> None:
    """MNIST's test error by free energy: a DBN of 500-500-2000 with labels, and a discriminative term"""
    data, start = load(folder, "mnist"), time.perf_counter()
    x, y, shared = data["x_train"] / np.float32(255), data["y_train"], {"validation": None, "compile": False}
    model = ppdeep.DBN(784, (500, 500, 2000), 10, "probabilities")
    model.pretrain(x[:55_000], y[:55_000], epochs=15, loss=Chains(2, 64), seed=0, **shared)
    stages = [
        (model.up_down, 55_000, 10, 300, 1e-3),
        (model.up_down, 55_000, 10, 10_000, 1e-3),
        (model.finish, 60_000, 20, 10_000, 1e-3),
    ]
    for seed, (step, rows, epochs, weight, rate) in enumerate(stages):
        print(f"  validation: {(model.predict(x[55_000:]) != y[55_000:]).mean():.2%}", flush=True)
        options = {"discriminative": weight, "loss": UpDown(1), "optimizer": adam(rate, 0.02)}
        step(x[:rows], y[:rows], epochs=epochs, seed=seed, **options, **shared)
    print(f"  trained for {(time.perf_counter() - start) / 60:.1f} minutes")
    print(f"  test: {(model.predict(data['x_test'] / np.float32(255)) != data['y_test']).mean():.2%}")


BENCHMARKS = {
    f.__name__: f for f in (binary_tables, one_hot_tables, boltzmann_mnist, belief_mnist, dbn_digits)
}
