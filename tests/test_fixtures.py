"""A saved model opens whole in every later release. If this fails, mend the loader and not the files."""

import json

import numpy as np
import pytest
import torch
from saved_models import FIXTURES, answers

import ppdeep
from ppdeep import files
from ppdeep.models.estimator import Estimator

PATHS = sorted(FIXTURES.glob("format*/*.ppdeep"))


@pytest.mark.parametrize("path", PATHS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_saved_model_gives_the_answers_that_it_gave(path):
    model, record = ppdeep.load(path), json.loads(path.with_suffix(".json").read_text())
    assert type(model).__name__ == record["family"] and model.history["loss"] == record["losses"]
    assert [held.columns for held in model.formats] == record["columns"]
    assert next(model.parameters()).dtype == getattr(torch, files.read(path)["dtype"])
    found = answers(model, [np.array(rows) for rows in record["rows"]])
    for key, then in record["answers"].items():
        # The file's own errors only: an estimate that has grown noisy must not excuse itself.
        room = 6 * np.array(then["stderr"]) + 1e-3 * np.abs(then["value"]) + 1e-4
        np.testing.assert_array_less(np.abs(np.subtract(found[key]["value"], then["value"])), room, key)


def test_each_family_has_a_file_of_the_present_format():
    exported = {name: getattr(ppdeep, name) for name in ppdeep.__all__}
    families = {
        name for name, kind in exported.items() if isinstance(kind, type) and issubclass(kind, Estimator)
    }
    assert families <= {path.stem for path in PATHS if path.parent.name == f"format{files.FORMAT_VERSION}"}
