"""Tables as people hold them."""

from decimal import Decimal
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import ppdeep
from ppdeep.nn import Mixed, Ordinal, Warped
from ppdeep.nn.likelihood import Summary


def table(count=400, seed=0):
    random = np.random.default_rng(seed)
    t, noise = random.normal(size=count), lambda scale=0.3: scale * random.normal(size=count)
    columns = {
        "height": (170 + 10 * (t + noise())).astype("float32"),
        "income": 1e12 * np.exp(2 * (t + noise())),
        "dose": 1e-9 * (t + noise()),
        "visits": random.poisson(np.exp(1 + t / 2)),
        "age": pd.array((40 + 8 * (t + noise())).round(), "Int64"),
        "smoker": pd.array(t + noise() > 0, "boolean"),
        "member": t + noise() > 0.5,
        "size": pd.cut(t + noise(), [-9, -1, 0, 1, 9]),
        "grade": pd.Categorical.from_codes(
            np.digitize(t + noise(), [-0.5, 0.5]), ["low", "mid", "high"], True
        ),
        "city": np.array(["Oslo", "Lima", "Pune"])[np.digitize(t + noise(), [-0.5, 0.5])],
        "side": pd.array(np.where(t + noise() > 0, "left", "right"), "string"),
        "constant": 2.5,
    }
    return pd.DataFrame(columns, index=pd.RangeIndex(count)[::-1] + 1000)


def with_holes(frame, seed=1):
    holes = np.random.default_rng(seed).random(frame.shape) < 0.15
    holes[:, [dtype in (bool, int) for dtype in frame.dtypes]] = False  # these types cannot hold one
    return frame.mask(holes)


FULL, TEST = table(), table(40, 5)
OPTIONS = {
    ppdeep.DLGM: {"latent_dims": 2},
    ppdeep.GPLVM: {"latent_dim": 2, "num_inducing": 12},
    ppdeep.DeepGPLVM: {"latent_dims": (2, 2), "num_inducing": 12},
}


@cache
def fitted(family):
    return family.from_data(with_holes(FULL), **OPTIONS[family]).fit(with_holes(FULL), epochs=80, seed=0)


def test_each_column_gets_a_likelihood_that_can_be_seen_and_overridden():
    assert list(fitted(ppdeep.DLGM).likelihoods.values()) == [
        *["warped"] * 3, *["integer"] * 2, *["bernoulli"] * 2, *["ordinal"] * 2, "categorical", "bernoulli", "warped"
    ]  # fmt: skip
    chosen = {"visits": "poisson", "grade": "categorical", "height": ppdeep.nn.StudentT(df=3)}
    model = ppdeep.DLGM.from_data(FULL, likelihood=chosen).fit(FULL, epochs=1)
    assert all(repr(model.likelihoods[name]) == repr(kind) for name, kind in chosen.items())
    assert np.isfinite(model.log_density(TEST).mean())
    for wrong, reason in [({"city": "gaussian"}, "'city' holds labels"), ({"town": "warped"}, "town")]:
        with pytest.raises(ValueError, match=reason):
            ppdeep.DLGM.from_data(FULL, likelihood=wrong)


@pytest.mark.parametrize("family", OPTIONS)
def test_samples_and_imputations_keep_columns_types_and_index(family, tmp_path):
    fitted(family).save(tmp_path / "model")
    model, holed = ppdeep.load(tmp_path / "model"), with_holes(TEST).iloc[:, ::-1]
    drawn, before = model.sample(3000, seed=0), holed.copy()
    pd.testing.assert_series_equal(drawn.dtypes, FULL.dtypes)
    assert (drawn.income >= 0).all() and (drawn.visits >= 0).all() and (drawn.constant == 2.5).all()
    assert drawn.income.median() == pytest.approx(1e12, rel=0.5) and drawn.age.mean() == pytest.approx(
        40, abs=2
    )
    assert drawn.height[drawn.city == "Pune"].mean() > drawn.height[drawn.city == "Oslo"].mean() + 10
    filled = model.impute(holed, seed=0)
    for result in (filled, *model.impute(holed.iloc[:5], num_samples=2, seed=0)):
        given = holed.iloc[: len(result)]
        assert result.notna().all(axis=None) and result.dtypes.equals(given.dtypes)
        pd.testing.assert_frame_equal(result.mask(given.isna()), given)
    pd.testing.assert_frame_equal(holed, before)
    assert (filled.height - TEST.height)[holed.height.isna()].abs().mean() < 5
    assert (filled.grade == TEST.grade).mean() > 0.88


def test_later_frames_are_read_by_value_whatever_their_types():
    model = fitted(ppdeep.DLGM)
    other = TEST.astype(
        {"city": "category", "grade": object, "age": float, "smoker": object, "visits": "UInt8"}
    )
    other["height"] = [Decimal(float(value)) for value in TEST.height]
    np.testing.assert_allclose(*(model.log_density(x, num_samples=20, seed=0).values for x in (TEST, other)))
    empty = TEST.iloc[:2].assign(city=np.nan, side="", grade=pd.Categorical([None, "mid"]), member=None)
    filled = model.impute(empty, seed=0)
    assert set(filled.city) <= set(FULL.city) and set(filled.side) <= set(FULL.side)
    assert filled.grade.notna().all() and set(map(type, filled.member)) == {bool}


@pytest.mark.parametrize(
    ("column", "cure"),
    [
        ([f"id-{k}" for k in range(400)], "identifier. Drop it"),
        (pd.date_range("2020", periods=400), "dates or times"),
        (pd.date_range("2020", periods=400).strftime("%d.%m.%Y"), "dates or times"),
        (pd.period_range("2020", periods=400, freq="D"), "dates or times"),
        ([f"{k % 7},5" for k in range(400)], "'0,5'.*decimal="),
        ([str(k % 5) if k % 4 == 0 else "?" for k in range(400)], r"'\?'.*na_values="),
        (["a", "A "] * 200, "case, spaces"),
        (["\u00e3", "a\u0303"] * 200, "encoding"),
        ([[1]] * 400, "type list"),
        (pd.Categorical(range(400), range(1001)), "limit is 1000"),
    ],
)
def test_a_column_that_cannot_be_modelled_is_named_with_its_cure(column, cure):
    with pytest.raises(ValueError, match=f"Column 'odd' of x.*{cure}"):
        ppdeep.DLGM.from_data(FULL.assign(odd=column))


def test_later_frames_that_do_not_match_are_refused_by_name():
    for frame, reason in [
        (TEST.assign(city="Rome"), "'city' of x holds 'Rome' at row 1039.*pd.Categorical"),
        (TEST.drop(columns="dose"), r"lacks \['dose'\]"),
        (TEST.assign(dose="1,5"), "'dose' of x holds numbers as text"),
        (TEST.assign(visits=-1), "column 'visits'. Each cell must be a whole number"),
    ]:
        with pytest.raises(ValueError, match=reason):
            fitted(ppdeep.DLGM).log_density(frame)
    for refusing in (ppdeep.DDM.from_data, ppdeep.DLGM(12).fit):
        with pytest.raises(ValueError, match="'size' of x holds labels.*from_data"):
            refusing(FULL)


def test_an_odd_row_is_broken_down_by_column():
    model, rows = fitted(ppdeep.DLGM), TEST.iloc[:2].copy()
    rows.iloc[0, 2] = 6e-9
    shares, density = model.surprise(rows, num_orders=2), model.log_density(rows, seed=0).values
    assert shares.iloc[0].idxmax() == "dose" and shares.iloc[0].dose > 5 * shares.iloc[1].abs().max()
    assert shares.sum(axis=1).diff().iloc[1] == pytest.approx(-density.diff().iloc[1], abs=1.0)


def test_a_deep_gp_takes_the_table_as_inputs(tmp_path):
    def target(frame):
        return np.log(frame.income) + 3.0 * (frame.city == "Lima")

    x = with_holes(FULL[["income", "city", "grade"]]).assign(income=FULL.income)
    ppdeep.DeepGP.from_data(x, target(FULL), num_inducing=24).fit(x, target(FULL), epochs=150, seed=0).save(
        tmp_path / "m"
    )
    model, later = ppdeep.load(tmp_path / "m"), TEST[["grade", "city", "income"]]
    assert (model.predict(later).mean - target(TEST)).abs().mean() < 0.5
    assert model.predict(later.assign(city=None)).stddev.notna().all()
    with pytest.raises(ValueError, match="column 'income'.*never missing"):
        model.predict(later.assign(income=np.nan))


def test_the_adapters_pass_tables_through():
    holed = with_holes(FULL[:60])
    filled = (
        ppdeep.sklearn.Imputer(fit_options={"epochs": 1}, num_particles=8).fit(holed).transform(holed[:4])
    )
    assert filled.dtypes.equals(holed.dtypes) and filled.notna().all(axis=None)


def adapted(likelihood, x):
    likelihood.build(x.shape[1])
    likelihood.adapt(Summary.of([x], x))
    return likelihood.requires_grad_(False)


def test_the_warped_likelihood_is_johnsons_and_tames_skew_and_outliers():
    x = torch.randn(1000, 2, dtype=torch.float64)
    x[:, 0], x[0, 1] = (2 * x[:, 0]).exp(), 1e9
    likelihood = adapted(Warped(), x)
    assert (
        likelihood.features(x)[1:].std(0).min() > 0.5 and abs(stats.skew(likelihood.features(x)[:, 0])) < 0.3
    )
    cells = likelihood(torch.full((2,), 0.3))
    mean, sd = (v.numpy() for v in (cells.straight.mean, cells.straight.variance.sqrt()))
    peer = stats.johnsonsu(-mean / sd, 1 / sd, *likelihood.bend.numpy())
    np.testing.assert_allclose(cells.cell_log_prob(x[1:9]), peer.logpdf(x[1:9]), rtol=1e-4)
    np.testing.assert_allclose([cells.mean, cells.variance], peer.stats(), rtol=1e-5)


@pytest.mark.parametrize("output", [-5.0, 0.2, 4.5])
def test_whole_numbers_have_mass_one_and_follow_it(output):
    x = torch.stack([torch.poisson(torch.full((300,), 3.0)), torch.randint(-200, 200, (300,)).float()], 1)
    cells, numbers = adapted(Ordinal(), x)(torch.full((2,), output)), torch.arange(-20_000.0, 20_000)
    mass = cells.cell_log_prob(numbers[:, None]).double().exp() * torch.stack(
        [numbers >= 0, numbers == numbers], 1
    )
    np.testing.assert_allclose(mass.sum(0), 1, atol=1e-5)
    drawn = cells.sample((20_000,))
    for k in range(2):
        found = torch.bincount(drawn[:, k].long() + 20_000, minlength=40_000).cumsum(0) / 20_000
        assert (found - mass[:, k].cumsum(0)).abs().max() < 0.015


def test_the_collapsed_bound_of_a_warped_gplvm_is_its_programs():
    x = FULL[["height", "income"]][:60].mask(np.eye(60, 2, dtype=bool))
    model = ppdeep.GPLVM.from_data(x, latent_dim=1, num_inducing=8).fit(x, epochs=20, seed=0)
    with torch.no_grad():
        sampled = -ppdeep.infer.ELBO(2000)(model.model, model.guide, torch.tensor(x.to_numpy(float)))
    assert model.bound(x).total == pytest.approx(sampled.item(), abs=1.5)


def test_a_mixed_row_is_its_columns_in_their_places():
    x = torch.tensor([[2.0, 0.5, 1.0, np.nan], [0.0, -1.0, 0.0, 3.0]])
    likelihood = Mixed(["categorical", "gaussian", "bernoulli", "gaussian"], [3, 0, 0, 0])
    likelihood.build(4)
    found = likelihood(torch.zeros(6)).cell_log_prob(x).detach()
    normal = stats.norm(0, 0.501).logpdf
    np.testing.assert_allclose(
        found,
        [[-np.log(3), normal(0.5), -np.log(2), 0], [-np.log(3), normal(-1), -np.log(2), normal(3)]],
        rtol=1e-5,
    )


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(list(OPTIONS)),
    st.lists(st.sampled_from(list(FULL)), min_size=1, max_size=4, unique=True),
    st.sampled_from([1, 2, 3, 7, 30]),
    st.integers(-9, 12),
    st.sampled_from([0.0, 0.3, 0.8]),
    st.integers(0, 99),
)
def test_any_small_table_gives_finite_answers_in_its_own_types(family, columns, rows, power, share, seed):
    frame = table(rows, seed)[columns]
    frame = frame.apply(lambda column: column * 10.0**power if column.dtype == "float64" else column)
    holes = np.random.default_rng(seed).random(frame.shape) < share
    holes[0] = False
    frame = frame.mask(holes)
    model = family.from_data(frame, **OPTIONS[family]).fit(frame, epochs=2, seed=0)
    filled = model.impute(frame[:3], num_particles=8, seed=0)
    assert filled.notna().all(axis=None) and filled.dtypes.equals(frame.dtypes)
    assert np.isfinite(model.log_density(filled, num_samples=8).values).all()
    assert np.isfinite(model.log_density(model.sample(3, seed=0), num_samples=8).values).all()


def test_numbers_that_stand_for_labels_are_never_mixed():
    t = FULL.height - 170
    frame = pd.DataFrame(
        {"t": t, "sign": np.where(t > 0, 1, -1), "zip": np.array([94111, 10001, 60601])[FULL.visits % 3]}
    )
    model = ppdeep.DLGM.from_data(frame, likelihood={"zip": "categorical"}).fit(frame, epochs=2, seed=0)
    for found in (
        model.sample(200, seed=0),
        model.impute(frame[:20].mask(np.eye(20, 3) + np.eye(20, 3, -1) > 0), seed=0),
    ):
        assert set(found.sign) == {-1, 1} and set(found.zip) <= set(frame.zip)
    with pytest.raises(ValueError, match="ordered=True"):
        ppdeep.DLGM.from_data(FULL, likelihood={"city": "ordinal"})


def test_amounts_that_are_often_zero():
    frame = pd.DataFrame({"t": FULL.height, "claim": FULL.income.where(FULL.height > 174, 0) / 1e12})
    model = ppdeep.DLGM.from_data(frame, latent_dims=1).fit(frame, epochs=60, seed=0)
    assert model.likelihoods["claim"] == "censored"
    assert (model.sample(4000, seed=0).claim == 0).mean() == pytest.approx(
        (frame.claim == 0).mean(), abs=0.12
    )
    cells, grid = (
        model.likelihood.parts[1](torch.zeros(1)),
        torch.logspace(-8, 6, 5000, dtype=torch.float64)[:, None],
    )
    above = torch.trapezoid(cells.log_prob(grid).exp(), grid[:, 0])
    assert (above + cells.log_prob(torch.zeros(1)).exp()).item() == pytest.approx(1, abs=1e-3)


def test_compare_matches_columns_by_name():
    first, second = FULL[["visits", "age"]], FULL[["age", "visits"]]
    model = ppdeep.DLGM.from_data(first, likelihood={"age": "warped"})
    assert (
        len(
            ppdeep.compare(
                {"a": model, "b": ppdeep.DLGM.from_data(second, likelihood={"age": "warped"})}, first[:3]
            )
        )
        == 2
    )
    with pytest.raises(ValueError, match="'visits', 'a' gives a probability mass"):
        ppdeep.compare(
            {"a": model, "b": ppdeep.DLGM.from_data(second, likelihood={"visits": "warped"})}, first
        )


@pytest.mark.parametrize(("validation", "rows"), [("auto", 60), (0.1, 54)])
def test_a_default_fit_ends_on_all_rows_unless_the_caller_held_some_out(validation, rows, monkeypatch):
    frame, sizes, fit = FULL[["height", "grade"]][:60], [], ppdeep.infer.fit
    monkeypatch.setattr(ppdeep.infer, "fit", lambda *a, **k: sizes.append(len(a[2])) or fit(*a, **k))
    model = ppdeep.DLGM.from_data(frame, hidden_dims=8).fit(frame, validation=validation, patience=1, seed=0)
    assert (sizes[0], sizes[-1]) == (54, rows) and model.history.stopped == "converged"


def test_a_large_mixed_frame_is_not_copied_and_gives_the_same(monkeypatch):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "real": random.normal(size=200).astype("float32"),
            "count": random.poisson(3, 200),
            "flag": random.random(200) < 0.3,
            "text": random.choice(["a", "b", "c", None], 200),
            "nullable": pd.array([None, *random.integers(5, size=199)], "Int64"),
        }
    )

    def results():
        model = ppdeep.DLGM.from_data(frame).fit(frame, epochs=2, seed=0)
        gp = ppdeep.DeepGP.from_data(frame.iloc[:, 1:], frame["real"], num_inducing=8)
        return (
            model.impute(frame[:9], seed=0),
            model.transform(frame[:9]),
            gp.predict(frame.iloc[:9, 1:]).mean,
        )

    copied = results()
    monkeypatch.setattr(ppdeep.data, "_MOST_COPIED_CELLS", 0)
    monkeypatch.setattr("ppdeep.frames._BLOCK", 64)
    assert np.shares_memory(ppdeep.data.read(frame, labels=True).values.columns[0], frame["real"].to_numpy())
    assert all(ours.equals(theirs) for ours, theirs in zip(results(), copied, strict=True))
