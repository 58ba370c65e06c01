"""Run benchmarks by name, or all of those that need no GPU."""

import argparse
import platform
from pathlib import Path

import torch

from benchmarks import (
    binary,
    binary_speed,
    cuda,
    ddm,
    ddm_images,
    deep_gp,
    diagnostics,
    dlgm,
    gplvm,
    interfaces,
    overheads,
    svi,
    tables,
)

MODULES = (
    svi,
    dlgm,
    deep_gp,
    gplvm,
    binary_speed,
    binary,
    ddm,
    ddm_images,
    diagnostics,
    tables,
    interfaces,
    overheads,
    cuda,
)
BENCHMARKS = {name: run for module in MODULES for name, run in module.BENCHMARKS.items()}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="name", help=", ".join(BENCHMARKS))
parser.add_argument("--data", type=Path, help="the folder of data sets; see docs/results.md")
parser.add_argument("--threads", type=int, default=torch.get_num_threads())
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(BENCHMARKS):
    parser.error(f"no benchmark is called {min(unknown)}")

torch.set_num_threads(arguments.threads)
cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
print(f"{cpu}, {arguments.threads} threads, torch {torch.__version__}")
for name in arguments.names or [name for name in BENCHMARKS if name not in cuda.BENCHMARKS]:
    print(f"\n{name}: {BENCHMARKS[name].__doc__}", flush=True)
    BENCHMARKS[name](arguments.data)
