import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from families import BITS, CASES, REAL, SUPERVISED, fitted

import ppdeep
from ppdeep import diagnostics as plots

NAMES = ["cost in $, of $\\oops", "_b"]  # no valid mathematics, and a name that a legend would skip


@pytest.fixture(autouse=True)
def rendered():
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")


def test_history_and_comparison():
    model = fitted(CASES["DDM"])
    np.testing.assert_array_equal(plots.plot_history(model).lines[0].get_ydata(), model.history["loss"])
    table = ppdeep.compare(dict(zip(NAMES, [model, fitted(CASES["DLGM"])], strict=True)), REAL[:20])
    np.testing.assert_array_equal(plots.plot_comparison(table).lines[0].get_xdata(), table["mean"])


@pytest.mark.parametrize("family", ["DLGM", "DeepGPLVM", "RBM", "DBN", "DDM"])
def test_latents(family):
    model, x = fitted(CASES[family]), CASES[family].data()[:40]
    options = {} if family in ("DDM", "DBN", "DLGM") else {"layer": 1}
    ax = plots.plot_latents(model, x, color=NAMES * 20, dims=(0, 1), **options)
    assert len(ax.get_legend().get_texts()) == 2
    points = np.concatenate([dots.get_offsets() for dots in ax.collections[-2:]])
    np.testing.assert_allclose(points.mean(0), model.transform(x, **options).mean(0)[:2], atol=0.2)


def test_sheets():
    model = fitted(CASES["SigmoidBeliefNet"])
    canvas = plots.plot_samples(model, (2, 3), shape=(1, 3)).images[0].get_array()
    np.testing.assert_array_equal(canvas[2, 4:7, 0], model.sample(6, seed=0)[4])
    canvas = (
        plots.plot_imputations(model, np.where(np.eye(3), np.nan, BITS[:3]), shape=(1, 3))
        .images[0]
        .get_array()
    )
    assert (canvas[..., 0] != canvas[..., 1]).sum() == 3
    with pytest.raises(ValueError, match="shape of an image"):
        plots.plot_samples(model)


def test_density_bands_and_relevances_keep_the_users_names():
    frame = pd.DataFrame(REAL, columns=NAMES)
    ax = plots.plot_density(ppdeep.DDM(2).fit(frame, epochs=5, seed=0), frame)
    area = np.ptp(ax.get_xlim()) * np.ptp(ax.get_ylim())
    assert (
        ax.collections[0].get_array().mean() * area == pytest.approx(1, abs=0.1) and ax.get_ylabel() == "_b"
    )
    gp = SUPERVISED["DeepGP"].make().fit(frame[NAMES[:1]], frame[NAMES[1:]], epochs=30, seed=0)
    grid, median = plots.plot_predictions(gp, frame[NAMES[:1]], frame[NAMES[1:]]).lines[0].get_data()
    np.testing.assert_allclose(median, gp.predict(grid).mean, atol=0.005)
    np.testing.assert_allclose(
        [bar.get_width() for bar in plots.plot_relevances(gp).patches], gp.relevances()[0]
    )


def test_ranks():
    ranks = plots.Ranks({NAMES[0]: np.linspace(0, 1, 200, endpoint=False)[:, None] + 1e-9})
    np.testing.assert_allclose(plots.plot_ranks(ranks).patches[0].get_data().values, 1)
