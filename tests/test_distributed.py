"""Two real processes under torchrun. One run is killed; the next resumes it, and does all the rest."""

import os
import subprocess
import sys

import in_a_team
import numpy as np
import pytest
import torch
from families import CASES, OTHERS, assert_same

import ppdeep


def torchrun(folder, task):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=localhost:0", "--local-addr=localhost", in_a_team.__file__, folder, task]
    return subprocess.run(
        command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True, timeout=900
    )


def test_two_processes(tmp_path):
    assert torchrun(tmp_path, "die").returncode
    assert 0 < len(ppdeep.load(tmp_path / "fit").history) < 40
    done = torchrun(tmp_path, "work")
    assert not done.returncode, done.stderr[-3000:]
    first, second = (torch.load(tmp_path / f"rank{rank}", weights_only=False) for rank in range(2))

    # Each step has the gradient of one process on the whole batch, with the prior counted once.
    (loc, ours), (_, theirs) = first["descents"][7], second["descents"][7]
    batches = [torch.cat(pair) for pair in zip(ours, theirs, strict=True)]
    assert (len(ours[0]), len(theirs[0])) == (4, 3)
    assert_same(torch.cat(batches).sort().values, in_a_team.X.sort().values)
    assert loc == pytest.approx(descended(batches), rel=1e-5)
    assert first["descents"][1][0] == pytest.approx(descended(first["descents"][1][1]), rel=1e-5)

    for name in [*CASES, *OTHERS, "timed", "whole"]:  # unseeded, and yet of one mind
        assert_same(first[name], second[name])
    assert not torch.equal(first["chains"], second["chains"])
    assert_same(first["resumed"], first["whole"])
    assert [path.name for path in tmp_path.glob("saved*")] == ["saved by 0"]

    shared, exact = first["density"]
    assert shared.kind == "ais" and exact.kind == "exact"
    assert_same(shared.values, second["density"][0].values)
    np.testing.assert_allclose(shared.values, exact.values, atol=0.05)
    np.testing.assert_allclose(second["one row"], exact.values[:1], rtol=1e-5)
    assert "differ in their data" in first["refusal"] and (first["alone"], second["alone"]) == (1, 2)


def descended(batches):
    loc = 0.0
    for x in batches:
        loc -= 0.01 * (loc / 0.3**2 + len(in_a_team.X) * (loc - x.mean().item()))
    return loc
