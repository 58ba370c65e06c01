"""Each tutorial runs as it is written, but with its budgets cut, and must still show what it sets out to."""

import importlib
import math
import runpy
from pathlib import Path
from types import SimpleNamespace

import jupytext
import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pyro
import pytest
import sklearn.datasets

import ppdeep

ROOT = Path(__file__).parents[1]
TUTORIALS = ROOT / "tutorials"
NAMES = sorted(path.stem for path in TUTORIALS.glob("*.py") if path.stem != "images")
FAMILIES = [item for item in vars(ppdeep).values() if isinstance(item, type) and hasattr(item, "fit")]


@pytest.fixture
def images(monkeypatch):
    monkeypatch.syspath_prepend(TUTORIALS)
    return importlib.import_module("images")


@pytest.fixture
def run(images, tmp_path, monkeypatch):
    """Runs a tutorial and returns its variables. Families train for a ``share`` of their epochs, or for ``epochs``."""
    monkeypatch.chdir(tmp_path)
    inside = []

    def cut(owner, name, change):
        original = getattr(owner, name)

        def shortened(*args, **options):
            if inside:  # only the tutorial's own calls are cut
                return original(*args, **options)
            inside.append(name)
            try:
                return original(*args, **options | change(options))
            finally:
                inside.pop()

        monkeypatch.setattr(owner, name, shortened)

    def run(name, *, share=0.1, epochs=None, program_share=0.3):
        def budget(share, epochs=None):
            return lambda given: {"epochs": epochs or math.ceil(share * given["epochs"]), "max_time": None}

        for family in FAMILIES:
            cut(family, "fit", budget(share, epochs))
        cut(ppdeep, "fit", budget(program_share))
        cut(ppdeep, "compare", lambda _: {"num_samples": 32})
        cut(pyro.infer, "MCMC", lambda _: {"num_samples": 150, "warmup_steps": 100})
        cut(ppdeep.DLGM, "impute", lambda _: {"num_particles": 64})
        cut(ppdeep.DLGM, "surprise", lambda _: {"num_orders": 1})
        for family in (ppdeep.SigmoidBeliefNet, ppdeep.DBN):
            cut(family, "sample_posterior", lambda _: {"num_sweeps": 2})
        for family in (ppdeep.RBM, ppdeep.DBM):
            cut(family, "sample", lambda _: {"num_temperatures": 50})

        script = TUTORIALS / f"{name}.py"
        found = SimpleNamespace(**runpy.run_path(str(script)))
        assert len(list(tmp_path.glob(f"{name}*.png"))) == script.read_text().count(".savefig(") > 0
        return found

    yield run
    plt.close("all")


@pytest.mark.parametrize("name", NAMES)
def test_is_a_notebook_with_a_test_and_a_line_in_the_index(name):
    notebook = jupytext.read(TUTORIALS / f"{name}.py")
    nbformat.validate(notebook)
    assert notebook.metadata["jupytext"]["text_representation"]["format_name"] == "percent"
    assert notebook.cells[0].cell_type == "markdown" and notebook.cells[0].source.startswith("# ")
    for cell in notebook.cells:
        if cell.cell_type == "code":
            compile(cell.source, name, "exec")
            assert "__file__" not in cell.source  # a notebook has none
    assert f"test_{name}" in globals()
    assert f"tutorials/{name}.py" in (ROOT / "docs/tutorials.md").read_text()


def test_quickstart(run):
    found = run("quickstart", epochs=8)
    assert found.density.mean() > found.baseline.mean() + 3


def test_why_depth(run):
    found = run("why_depth", share=0.2)
    assert found.errors[16, 16, 16] < 0.5 * min(found.errors[(width,)] for width in (48, 192, 768))
    assert found.far_errors["a circle, period given"] < 0.05 < 0.9 < found.far_errors["no map"]
    assert found.far_errors["a circle, period learned"] < 0.5
    shared, own = found.transfer.values()
    assert shared[1] < 0.5 * own[1]


def test_belief_nets(run):
    found = run("belief_nets", share=0.15)
    assert found.directed[1, 1] < 0.2 * found.factorised(found.directed)[1, 1]
    np.testing.assert_allclose(found.undirected, found.factorised(found.undirected), atol=1e-5)
    assert found.tied.item() == pytest.approx(found.alone.item(), abs=1e-5)
    assert found.coupling["belief net"] > found.coupling["RBM"]
    assert found.table["mean"].between(-25, -15).all()  # independent pixels score -25.3


def test_deep_gps(run):
    found = run("deep_gps", share=0.25)
    assert found.table.index[-1] == "points"
    bound = found.bounds["deep"]
    assert bound.total == pytest.approx(bound.data_fit + bound.hidden_fit + bound.entropy - bound.kl)
    assert (found.regression["mean"] > 0).all()  # a constant scores -1.2


def test_gaussianisation(run):
    found = run("gaussianisation", share=0.08)
    assert found.masses.pop("sigmoid layers, by penalties") < 1
    for name, mass in found.masses.items():
        assert mass == pytest.approx(1, abs=0.03)
        assert found.scores["sigmoid layers, by penalties"] < found.scores[name] < found.truth


def test_dlgm_and_autoencoder(run):
    found = run("dlgm_and_autoencoder", share=0.12)
    assert max(found.wrong["autoencoder"], found.wrong["DLGM"]) < 0.8 * found.wrong["each pixel's mode"]
    assert found.table.index[-1] == "autoencoder, given a prior"
    assert np.median(found.scores["shuffled"]) < found.scores["held out"].min()


def test_own_program(run):
    found = run("own_program", share=0.2, program_share=0.4)
    assert (found.kl > -0.03).all(axis=None)
    assert found.kl.loc["normal prior", "diagonal"] == pytest.approx(found.least_kl, abs=0.1)
    assert found.kl.loc["normal prior", "full covariance"] < found.least_kl / 2


def test_posterior_diagnostics(run):
    found = run("posterior_diagnostics", share=0.15, program_share=0.5)
    assert found.spreads["diagonal"] < 0.3 and found.spreads["full"] == pytest.approx(1, abs=0.25)
    assert not found.diagnoses["diagonal"]["guide"].ok and found.diagnoses["full"]["guide"].ok
    assert found.ranking.index[0] == "two predictors"
    elpd = found.loo.elpd if hasattr(found.loo, "elpd") else found.loo.elpd_loo  # ArviZ 1.x, and 0.x
    assert elpd == pytest.approx(found.exact_loo, abs=1)


def test_messy_table(run):
    found = run("messy_table", share=0.25)
    assert found.filled.notna().all(axis=None)
    assert found.errors["DLGM"] < 0.7 * found.errors["the median"]
    assert 0.8 < found.coverage <= 1
    assert found.areas["DLGM"] > 0.8


@pytest.mark.filterwarnings("ignore::ppdeep.infer.AISWarning")
def test_side_by_side(run):
    found = run("side_by_side", epochs=8)
    densities = {family.__name__ for family in FAMILIES} - {"DeepGP", "DenoisingAutoencoder"}
    assert {*found.binary.index, *found.continuous.index} == densities
    for table, baseline in [
        (found.binary, found.binary_baseline),
        (found.continuous, found.continuous_baseline),
    ]:
        assert table.notna().all(axis=None)
        assert table["mean"].max() > baseline and table["mean"].min() > baseline - 10


def pixels(*shape):
    return np.random.default_rng(0).integers(256, size=(10, *shape))


def assert_holds(parts, expected):
    assert sorted(np.concatenate(parts).tolist()) == sorted(expected.tolist())


@pytest.mark.parametrize(
    "source, data_id, shape",
    [("mnist", 554, (28, 28)), ("usps", 41082, (16, 16)), ("cifar10", 40927, (32, 32, 3))],
)
def test_images_from_a_mock_of_openml(images, monkeypatch, source, data_id, shape):
    expected = pixels(*shape)
    served = {"mnist": expected, "usps": expected / 127.5 - 1, "cifar10": np.moveaxis(expected, -1, 1)}[
        source
    ]

    def fetch_openml(**options):
        assert options == {"data_id": data_id, "as_frame": False}
        return SimpleNamespace(data=served.reshape(10, -1))

    monkeypatch.setattr(sklearn.datasets, "fetch_openml", fetch_openml)
    *parts, levels = images.load(source)
    assert levels == 256
    assert_holds(parts, expected)
    assert images.load_bits(source)[0].shape == (8, *shape[:2])


@pytest.mark.parametrize("name, shape", [("x", (5, 7)), ("x_train", (6, 6, 3))])
def test_images_from_a_file(images, tmp_path, name, shape):
    np.savez(tmp_path / "own.npz", **{name: pixels(*shape).astype("uint8")})
    assert_holds(images.load(tmp_path / "own.npz")[:2], pixels(*shape))
    assert [len(part) for part in images.load(str(tmp_path / "own.npz"), max_images=5)[:2]] == [4, 1]


@pytest.mark.parametrize(
    "arrays, message",
    [
        ({"pictures": pixels(4, 4)}, "named x"),
        ({"x": pixels(10)}, "shape"),
        ({"x": pixels(4, 4) * np.nan}, "finite"),
    ],
)
def test_images_refuse_a_bad_file(images, tmp_path, arrays, message):
    np.savez(tmp_path / "own.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        images.load(tmp_path / "own.npz")


def test_images_refuse_an_unknown_source(images):
    with pytest.raises(ValueError, match="mnist, usps, cifar10"):
        images.load("svhn")


def test_a_tutorial_takes_colour_images_from_a_file(run, images, tmp_path, monkeypatch):
    np.savez(tmp_path / "own.npz", x=np.tile(pixels(6, 6, 3), (6, 1, 1, 1)))
    load = images.load
    monkeypatch.setattr(images, "load", lambda _: load(tmp_path / "own.npz"))
    found = run("quickstart", epochs=1)
    assert found.sheets["samples"].shape == (12, 6, 6, 3) and np.isfinite(found.density.values).all()
