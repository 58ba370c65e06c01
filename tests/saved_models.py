"""The saved models in ``fixtures/``, and the answers that they must give in every later release.

``python tests/saved_models.py`` adds the files that the present format lacks. It never replaces one.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyro.distributions as dist
from gpytorch import kernels, priors

import ppdeep

FIXTURES = Path(__file__).parent / "fixtures"

_t = np.random.default_rng(0).normal(size=(120, 4))
REAL = np.stack([50 + 10 * _t[:, 0], 0.01 * (np.sin(_t[:, 0]) + 0.4 * _t[:, 1]), _t[:, 0] + _t[:, 2]], 1)
BITS = (_t + 2 * _t[:, :1] > 0.5).astype("float32")
CODES = np.digitize(_t[:, :2] + _t[:, :1], [-1, 1])
FRAME = pd.DataFrame(REAL, columns=["mass", "drift", "tilt"])
TABLE = FRAME.assign(
    tilt=np.exp(FRAME.tilt), kind=pd.Categorical(CODES[:, 0]), count=CODES.sum(1), on=BITS[:, 0] > 0
)


def _kernel():
    smooth = kernels.MaternKernel(1.5, lengthscale_prior=priors.GammaPrior(3.0, 3.0))
    return kernels.ScaleKernel(smooth) + kernels.LinearKernel()


# Between them: each family, each kind of recipe, both float types, and a DataFrame's columns.
MODELS = {
    "DLGM": lambda: (ppdeep.DLGM(3, (2, 1), hidden_dims=8, guide="rank_one"), FRAME),
    "DLGM-categorical": lambda: (
        ppdeep.DLGM(2, 1, likelihood="categorical", prior=dist.Laplace(0.0, 1.0), hidden_dims=8),
        CODES,
    ),
    "DLGM-table": lambda: (ppdeep.DLGM.from_data(TABLE, latent_dims=2, hidden_dims=8), TABLE),
    "GPLVM": lambda: (ppdeep.GPLVM(3, 1, num_inducing=6), REAL),
    "DeepGPLVM": lambda: (ppdeep.DeepGPLVM(3, (2, 1), num_inducing=6, guide="free_form"), REAL),
    "DeepGP": lambda: (ppdeep.DeepGP(2, num_inducing=6), REAL[:, :2], REAL[:, 2]),
    "DeepGP-kernel": lambda: (
        ppdeep.DeepGP(2, hidden_dims=(), num_inducing=6, kernel=_kernel()).double(),
        REAL[:, :2],
        REAL[:, 2],
    ),
    "SigmoidBeliefNet": lambda: (ppdeep.SigmoidBeliefNet(4, (4, 2)), BITS),
    "RBM": lambda: (ppdeep.RBM(4, 5), BITS),
    "DBN": lambda: (ppdeep.DBN(4, (4, 4)), BITS),
    "DBM": lambda: (ppdeep.DBM(4, (4, 2)), BITS),
    "DDM": lambda: (ppdeep.DDM(3, depth=1, hidden_dim=4, bounds=((0, None, None), None)), REAL),
    "DenoisingAutoencoder": lambda: (ppdeep.DenoisingAutoencoder(3, 2, hidden_dims=8), REAL),
}


def answers(model, rows):
    """Values with their standard errors. A later release may draw other random numbers for the same seed."""
    found = {}
    if hasattr(model, "log_density"):
        density = model.log_density(*rows, num_samples=2000, seed=0)
        found["log_density"] = density.values, density.stderr
    if hasattr(model, "sample"):
        draws = np.asarray(model.sample(2000, seed=0), float)
        found["mean of samples"] = draws.mean(0), draws.std(0) / len(draws) ** 0.5
    for method in ("transform", "reconstruct"):
        if hasattr(model, method):
            found[method] = getattr(model, method)(*rows), 0.0
    return {
        key: {"value": np.asarray(value).tolist(), "stderr": np.asarray(stderr).tolist()}
        for key, (value, stderr) in found.items()
    }


def add(path):
    model, *arrays = MODELS[path.stem]()
    model.fit(*arrays, epochs=10, batch_size=None if "GP" in path.stem else 10, seed=0).save(path)
    rows = [np.asarray(array, float)[:3] for array in arrays]
    record = {
        "family": type(model).__name__,
        "losses": model.history["loss"],
        "columns": [held.columns for held in model.formats],
        "rows": [array.tolist() for array in rows],
        "answers": answers(model, rows),
    }
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in record.items())
    path.with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    folder = FIXTURES / f"format{ppdeep.files.FORMAT_VERSION}"
    folder.mkdir(exist_ok=True)
    for name in MODELS:
        if not (folder / f"{name}.ppdeep").exists():
            add(folder / f"{name}.ppdeep")
