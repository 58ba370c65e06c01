"""Imports run one way, and the heavy libraries wait until they are used."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import ppdeep

MAY_IMPORT = {
    "recording": set(),
    "distributions": set(),
    "nn": {"distributions"},
    "infer": {"distributions", "recording"},
    "models": {"distributions", "nn", "infer"},
    "diagnostics": {"distributions", "recording", "nn", "infer", "models"},
    "sklearn": {"distributions", "nn", "infer", "models"},
}


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_only_those_below_it(package):
    source = "".join(path.read_text() for path in (Path(ppdeep.__file__).parent / package).rglob("*.py"))
    named = re.findall(r"^ *(?:from|import) ppdeep(?:\.(\w+)| import (.*))", source, re.MULTILINE)
    imported = {name for pair in named for name in re.findall(r"\w+", " ".join(pair))}
    assert imported and imported & MAY_IMPORT.keys() <= MAY_IMPORT[package] | {package}


def test_importing_loads_no_heavy_library():
    program = (
        "import sys, pyro, gpytorch; old = set(sys.modules); import ppdeep; print(*set(sys.modules) - old)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "ppdeep" in loaded and not {"arviz", "matplotlib", "pandas", "sklearn", "torch._dynamo"} & set(
        loaded
    )
