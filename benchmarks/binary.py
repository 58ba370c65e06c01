"""The binary families' likelihood on binarised MNIST and on tables, and the DBN as a classifier."""

import time
from pathlib import Path

import ppdeep
from benchmarks.measure import load

TABLES = ("adult", "dna", "mushrooms", "nips", "nltcs", "plants")


def binary_tables(folder: Path | None) -> None:
    """six binary tables: default fits of three models, and the test score of the best on validation rows"""
    for name in TABLES:
        data, scores = load(folder, f"binary_density/{name}"), {}
        dim = data["train"].shape[1]
        models = {
            "belief net": ppdeep.SigmoidBeliefNet(dim),
            "lateral belief net": ppdeep.SigmoidBeliefNet(dim, lateral=True),
            "RBM": ppdeep.RBM(dim),
        }
        for label, model in models.items():
            start = time.perf_counter()
            model.fit(data["train"], validation=data["valid"], seed=0)
            scores[label] = model.log_density(data["valid"], num_samples=300, seed=0).mean()
            print(
                f"  {name}, {label}: validation {scores[label]:.2f}, {time.perf_counter() - start:.0f} s",
                flush=True,
            )
        best = max(scores, key=scores.__getitem__)
        print(f"  {name}: {best}, test {models[best].log_density(data['test'], seed=0)}", flush=True)


BENCHMARKS = {function.__name__: function for function in (binary_tables,)}
