import doctest
import re
from pathlib import Path

import pytest
import torch

import ppdeep

ROOT = Path(__file__).parents[1]
SNIPPETS = {
    f"{page.name}:{index}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("code", SNIPPETS.values(), ids=SNIPPETS)
def test_snippet_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code, {})


@pytest.mark.parametrize(
    "module", ["dlgm", "gplvm", "deep_gp", "sigmoid_belief_net", "rbm", "dbn", "dbm", "ddm", "autoencoder"]
)
def test_docstring_examples(module):
    results = doctest.testmod(getattr(ppdeep.models, module), extraglobs={"torch": torch})
    assert results.attempted and not results.failed
