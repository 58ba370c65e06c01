"""What is paid besides the arithmetic: starting up, containers, adapters, files, and a second process."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import pandas as pd
import torch

import ppdeep
from benchmarks.interfaces import FAMILIES, SIZES
from benchmarks.measure import race, seconds_of

_IMPORT = (
    "import time, pyro, gpytorch; t = time.perf_counter(); import ppdeep; print(time.perf_counter() - t)"
)
_DEFAULT_FIT = """
import sys, numpy as np, ppdeep
name, seed = sys.argv[1], int(sys.argv[2])
random = np.random.default_rng(10 + seed)
z = random.normal(size=(1000, 4))
x = np.c_[z, z * z[:, ::-1]] @ random.normal(size=(8, 10)) + 0.5 * random.normal(size=(1000, 10))
binary = name in ("SigmoidBeliefNet", "RBM", "DBN", "DBM")
arrays = [x[:, 1:], x[:, 0]] if name == "DeepGP" else [x > 0] if binary else [x]
getattr(ppdeep, name).from_data(*arrays).fit(*arrays, seed=seed)
"""
_EPOCHS = """
import time, torch, ppdeep
x = (torch.rand(32768, 640, generator=torch.Generator().manual_seed(0)) < 0.2).float()
model = ppdeep.DLGM.from_data(x, latent_dims=24, hidden_dims=512).fit(x[:8192], epochs=1, batch_size=4096)
start = time.perf_counter()
model.fit(x, epochs=20, batch_size=4096, loss=ppdeep.infer.ELBO(), precision="float32", compile=False)
if not ppdeep.team.Team.of().rank:
    print(time.perf_counter() - start)
"""


def _python(*arguments: str, threads: int | None = None) -> str:
    settings = os.environ | {"OMP_NUM_THREADS": str(threads or torch.get_num_threads())}
    return subprocess.run(
        [sys.executable, *arguments], env=settings, capture_output=True, check=True
    ).stdout.decode()


def start_up(_: Path | None, families: Iterable[str] = FAMILIES) -> None:
    """importing, and a default fit of 1000 x 10 from the start of a new process to its end; median of 3 seeds"""
    seconds = statistics.median(float(_python("-c", _IMPORT)) for _ in range(5))
    print(f"  import ppdeep, after pyro and gpytorch: {seconds:.2f} s")
    for name in families:
        times = [seconds_of(partial(_python, "-c", _DEFAULT_FIT, name, str(seed))) for seed in range(3)]
        print(f"  {name}: {statistics.median(times):.1f} s; at most {max(times):.1f}", flush=True)


def containers(_: Path | None) -> None:
    """a DLGM of 14 columns. The peer is the same call on an array, or torch's own file of the weights"""
    x = SIZES[0].reals(20_000).numpy()
    frame, options = pd.DataFrame(x).add_prefix("c"), {"num_samples": 100}
    adapter = ppdeep.sklearn.DensityEstimator(fit_options={"epochs": 1}, density_options=options).fit(x)
    model = adapter.model_
    for name, call in {
        "transform": model.transform,
        "log_density": partial(model.log_density, **options),
    }.items():
        for rows in (1, 2000):
            race(
                f"{name}, {rows} rows", partial(call, x[:rows]), {"DataFrame": partial(call, frame[:rows])}, 5
            )
    for rows in (1, 2000):
        direct, adapted = (
            partial(model.log_density, x[:rows], **options),
            partial(adapter.score_samples, x[:rows]),
        )
        race(f"score_samples, {rows} rows", direct, {"adapter": adapted}, 5)
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "ours"), Path(folder, "theirs")
        race("save", lambda: torch.save(model.state_dict(), theirs), {"ppdeep": partial(model.save, ours)}, 5)
        race(
            "load",
            lambda: ppdeep.DLGM(14).load_state_dict(torch.load(theirs)),
            {"ppdeep": partial(ppdeep.load, ours)},
            5,
        )


def two_processes(_: Path | None) -> None:
    """160 steps of a DLGM of 640-512-24 at batch 4096 through fit, on one thread a process"""
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "epochs.py")).write_text(_EPOCHS)
        launch = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2", str(script)]
        pairs = [[float(_python(*call, threads=1)) for call in ([str(script)], launch)] for _ in range(3)]
    one, two = map(statistics.median, zip(*pairs, strict=True))
    print(f"  one process {one:.1f} s; two {two:.1f} s: {statistics.median(a / b for a, b in pairs):.2f}x")


BENCHMARKS = {function.__name__: function for function in (start_up, containers, two_processes)}
