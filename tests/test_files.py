import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import ppdeep
from ppdeep import files


@pytest.fixture
def path(tmp_path):
    ppdeep.DLGM(3).save(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-10], "cut short"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "checksum"),
        (lambda content: content.replace(b'"ppdeep":"1"', b'"ppdeep":"9"'), "Upgrade"),
        (lambda content: content.replace(b'"ppdeep":"1"', b'"ppdeed":"1"'), "not written by ppdeep"),
        (lambda content: b"", "not a ppdeep file"),
    ],
)
def test_a_damaged_file_gets_a_clear_error(path, damage, message):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        ppdeep.load(path)


def test_a_pickle_is_never_opened(path):
    torch.save(ppdeep.DLGM(3), path)
    with pytest.raises(ValueError, match="not a ppdeep file"):
        ppdeep.load(path)


def test_only_listed_classes_are_rebuilt(path):
    tree = files.read(path)
    tree["recipe"]["arguments"]["prior"] = {"distribution": "enable_validation", "arguments": {}}
    files.write(path, tree)
    with pytest.raises(ValueError, match="no 'enable_validation'"):
        ppdeep.load(path)


def test_a_failed_write_leaves_the_old_file_whole(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        ppdeep.DLGM(5).save(path)
    assert ppdeep.load(path).dim == 3 and list(path.parent.iterdir()) == [path]


def test_a_disk_that_fills_half_way_leaves_the_old_file_whole(path):
    resource, content = pytest.importorskip("resource"), path.read_bytes()
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(content) // 2, before[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            ppdeep.DLGM(5).save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert path.read_bytes() == content and list(path.parent.iterdir()) == [path]


def test_a_write_removes_abandoned_drafts_and_nothing_else(path):
    abandoned, live, other = (
        path.with_name(files.DRAFT_PREFIX + end) for end in ("a" * 32, "b" * 32, "notes")
    )
    for file, age in (abandoned, 3600), (live, 5), (other, 3600):
        file.touch()
        os.utime(file, (time.time() - age,) * 2)
    ppdeep.DLGM(3).save(path)
    assert set(path.parent.iterdir()) == {path, live, other}


def test_a_name_may_be_as_long_as_the_file_system_allows(tmp_path):
    ppdeep.DLGM(3).save(tmp_path / ("m" * 250))
    assert ppdeep.load(tmp_path / ("m" * 250)).dim == 3


@pytest.mark.skipif(sys.platform != "linux", reason="forks and signals a process")
def test_a_fit_that_is_killed_while_it_writes_resumes_exactly():
    command = [sys.executable, "-m", "benchmarks.kill_fit", "--kills=1", "--epochs=4", "--families=DBM"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    assert "1 of 1 kills, 1 of them during a write" in printed


def test_import_changes_no_global_state():
    program = """
import sys, gpytorch, pyro, torch
def state():
    flags = torch.distributions.Distribution._validate_args, torch.get_default_dtype(), torch.get_num_threads()
    return torch.get_rng_state().tolist(), pyro.settings.get(), flags, {"pandas", "matplotlib"} & set(sys.modules)
before = state()
import ppdeep
assert state() == before
"""
    subprocess.run([sys.executable, "-c", program], check=True)
