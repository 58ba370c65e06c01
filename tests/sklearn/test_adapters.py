import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
from joblib.externals.loky import get_reusable_executor
from scipy import stats
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks as checks
from sklearn.utils.validation import check_is_fitted

import ppdeep
from ppdeep.sklearn import DeepGPClassifier, DeepGPRegressor, DensityEstimator, GenerativeClassifier, Imputer

_random = np.random.default_rng(0)
COVARIANCE = np.array([[1, 0.9, 0.5], [0.9, 1, 0.5], [0.5, 0.5, 1]])
X = _random.multivariate_normal(np.zeros(3), COVARIANCE, 200)
FRAME = pd.DataFrame(X, index=np.arange(200) + 1000, columns=["a", "b", "c"])
LABELS = np.array(["low", "middle", "top"])[np.digitize(X[:, 0], [-0.5, 0.5])]
HOLED = np.where(np.arange(200)[:, None] % 10 == [-1, 0, -1], np.nan, X)

TINY = {"latent_dims": 1, "hidden_dims": 4}
FACTORS = {"latent_dims": 2, "transition": "linear"}
FLOW = {"depth": 1, "hidden_dim": 0}


def budget(epochs, **options):
    return {"fit_options": {"epochs": epochs, "trace": False} | options, "random_state": 0}


SMALL = [
    DensityEstimator(model_options=TINY, density_options={"num_samples": 8}, **budget(1)),
    GenerativeClassifier(model_options=FLOW, **budget(1)),
    DeepGPRegressor(num_inducing=32, num_samples=8, **budget(8)),
    DeepGPClassifier(2, num_inducing=8, num_samples=8, **budget(3)),
    Imputer(model_options=TINY, **budget(1)),
]
each_adapter = pytest.mark.parametrize("adapter", SMALL, ids=lambda adapter: type(adapter).__name__)

ORDER, SUBSET = "check_methods_sample_order_invariance", "check_methods_subset_invariance"
SAMPLED = dict.fromkeys((ORDER, SUBSET), "a row's random numbers depend on its place in the batch")
EXCEPTIONS = {
    DensityEstimator: SAMPLED,
    DeepGPRegressor: SAMPLED,
    DeepGPClassifier: SAMPLED,
    GenerativeClassifier: {SUBSET: "float32 products round differently for one row than for many"},
}


@each_adapter
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_scikit_learns_checks(adapter):
    results = checks.check_estimator(adapter, expected_failed_checks=EXCEPTIONS.get(type(adapter)))
    assert sum(result["status"] == "passed" for result in results) > 30
    checks.check_dataframe_column_names_consistency(type(adapter).__name__, adapter)
    assert type(adapter)().get_params().keys() == adapter.get_params().keys()


@pytest.mark.parametrize("kind", [DensityEstimator, GenerativeClassifier])
@pytest.mark.parametrize("check", [ORDER, SUBSET])
def test_an_exact_model_in_float64_needs_no_exception(kind, check):
    getattr(checks, check)(kind.__name__, kind(ppdeep.DDM(3, **FLOW).double(), **budget(1)))


@pytest.mark.parametrize(
    "check",
    [
        checks.check_set_output_transform,
        checks.check_set_output_transform_pandas,
        checks.check_global_output_transform_pandas,
        checks.check_transformer_get_feature_names_out,
        checks.check_transformer_get_feature_names_out_pandas,
        checks.check_get_feature_names_out_error,
    ],
)
@pytest.mark.filterwarnings("ignore:X .* feature names")
def test_the_imputer_passes_the_checks_of_names_and_containers(check):
    check("Imputer", SMALL[-1])


def test_all_work_in_pipelines_parallel_searches_and_pickles():
    try:
        for adapter in SMALL:
            imputes = isinstance(adapter, Imputer)
            steps = (adapter, SMALL[2]) if imputes else (StandardScaler(), adapter)
            x, y = (
                (HOLED if imputes else X)[:40],
                LABELS[:40] if hasattr(adapter, "predict_proba") else X[:40, 0],
            )
            grid = {f"{type(adapter).__name__.lower()}__random_state": [1, 2]}
            search = GridSearchCV(make_pipeline(*steps), grid, cv=2, n_jobs=2, error_score="raise").fit(x, y)
            assert np.isfinite(search.cv_results_["mean_test_score"]).all()
            assert pickle.loads(pickle.dumps(search)).score(x, y) == search.score(x, y)
    finally:
        get_reusable_executor().shutdown()


def test_a_density_is_the_true_one_in_any_order_of_rows():
    estimator = DensityEstimator(model_options=FACTORS, **budget(100)).fit(FRAME)
    scores, true = estimator.score_samples(FRAME), stats.multivariate_normal(cov=COVARIANCE).logpdf(X)
    assert isinstance(scores, np.ndarray) and estimator.score(FRAME) == pytest.approx(true.mean(), abs=0.15)
    assert np.abs(estimator.score_samples(FRAME[::-1])[::-1] - scores).mean() < 0.05
    draws = estimator.sample(2000, random_state=0)
    assert draws.equals(estimator.sample(2000, random_state=0)) and list(draws) == ["a", "b", "c"]
    np.testing.assert_allclose(draws.cov(), FRAME.cov(), atol=0.2)
    assert not estimator.sample(2).equals(estimator.sample(2))


def test_a_given_model_and_optimiser_are_copied():
    model, optimizer = ppdeep.DDM(3, **FLOW), ppdeep.infer.adam(0.01)
    estimator = DensityEstimator(model, **budget(2, optimizer=optimizer))
    assert estimator.fit(X).score(X) == estimator.fit(X).score(X)
    assert not model.formats and not optimizer.optim_objs


def test_a_boltzmann_machine_trains_on_complete_rows_and_fills_others():
    imputer, bits = Imputer(ppdeep.RBM, **budget(1)), (X > 0).astype(float)
    holed = np.where(np.isnan(HOLED), np.nan, bits)
    with pytest.raises(ValueError, match="NaN"):
        imputer.fit(holed)
    assert set(np.unique(imputer.fit(bits).transform(holed))) == {0, 1}


def test_the_imputer_uses_the_other_columns_and_keeps_the_frame():
    frame, holes = pd.DataFrame(HOLED, FRAME.index, FRAME.columns), np.isnan(HOLED)
    imputer = Imputer(model_options=FACTORS, **budget(60)).fit(frame)
    means, draws = imputer.transform(frame), imputer.set_params(sample_posterior=True).transform(frame)
    for filled in means, draws:
        pd.testing.assert_frame_equal(filled.mask(holes), frame)
    errors = [(filled.to_numpy() - X)[holes].std() for filled in (means, draws)]
    assert errors[0] < 0.6 * X[holes].std() and errors[0] < errors[1]
    assert np.isnan(frame.to_numpy()).sum() == 20


def test_the_regressor_gives_each_target_a_mean_and_a_spread():
    noise = [0.1, 30] * np.random.default_rng(1).normal(size=(200, 2))
    true = np.stack([np.sin(X[:, 0]), 100 * X[:, 2]], 1)
    regressor = DeepGPRegressor(num_inducing=16, **budget(80)).fit(FRAME, true + noise)
    mean, std = regressor.predict(FRAME, return_std=True)
    assert (np.abs(mean - true).mean(0) < [0.1, 30]).all()
    np.testing.assert_allclose(std.mean(0), [0.1, 30], rtol=0.8)
    assert (np.abs(regressor.predict(FRAME[::-1])[::-1] - mean) / std).mean() < 0.2


@pytest.mark.parametrize("shape", [(), (1,)])
def test_targets_of_zeros_and_ones_are_regressed_on_and_keep_their_shape(shape):
    regressor = clone(SMALL[2]).fit(X, (X[:, 0] > 0).reshape(-1, *shape))
    assert isinstance(regressor.model_.likelihood, ppdeep.nn.Gaussian)
    assert [part.shape for part in regressor.predict(X[:1], return_std=True)] == [(1, *shape)] * 2


@pytest.mark.parametrize("y", [LABELS, pd.Series(LABELS == "top"), np.where(X[:, 0] > 0, 7, -3)])
def test_the_classifier_takes_any_labels(y):
    classifier = DeepGPClassifier(num_inducing=8, **budget(30)).fit(FRAME, y)
    assert classifier.score(FRAME, y) > 0.85 and classifier.predict(FRAME).dtype == y.dtype
    probs = classifier.predict_proba(FRAME)
    assert np.abs(classifier.predict_proba(FRAME[::-1])[::-1] - probs).mean() < 0.03


@pytest.mark.parametrize("adapter", [SMALL[0], *SMALL[2:]], ids=lambda adapter: type(adapter).__name__)
def test_a_frame_reaches_the_model_as_it_is(adapter, monkeypatch):
    family = ppdeep.DeepGP if hasattr(adapter, "predict") else ppdeep.DLGM
    frame, seen = FRAME.assign(c=pd.array(X[:, 2] > 0, "boolean")), []

    def spy(method, x, *others, **options):
        seen.append(x)
        return method(x, *others, **options)

    monkeypatch.setattr(family, "from_data", partial(spy, family.from_data))
    clone(adapter).fit(frame, X[:, 0] > 0)
    assert len(seen) == 1 and seen[0] is frame


@pytest.mark.parametrize(
    ("adapter", "message"),
    [
        (DensityEstimator(ppdeep.DeepGP), "density family"),
        (DensityEstimator("DLGM"), "density family"),
        (DensityEstimator(ppdeep.DDM(3), model_options=FLOW), "need a family"),
        (Imputer(ppdeep.DDM), "family that imputes"),
        (DeepGPRegressor(model_options={"kernel": "linear"}), "parameter of its own"),
        (DeepGPClassifier(), "only one class"),
    ],
)
def test_what_cannot_be_done_is_refused_and_leaves_it_unfitted(adapter, message):
    with pytest.raises(ValueError, match=message):
        adapter.fit(X, np.ones(200))
    with pytest.raises(NotFittedError):
        check_is_fitted(adapter)
