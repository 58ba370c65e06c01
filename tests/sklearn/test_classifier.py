import pickle

import numpy as np
import pytest
from scipy import special, stats
from sklearn.base import clone

import ppdeep
from ppdeep.sklearn import GenerativeClassifier


def blobs(count, seed=0):
    random = np.random.default_rng(seed)
    second = random.random(count) < 0.25
    return random.normal(size=(count, 2)) + 2 * second[:, None], np.where(second, "b", "a")


def classifier(model=None, **options):
    model = ppdeep.DDM(2, depth=1, hidden_dim=0) if model is None else model
    return GenerativeClassifier(model, **{"fit_options": {"epochs": 10}, "random_state": 0} | options)


@pytest.mark.parametrize("priors", [None, (0.1, 0.9)])
def test_probabilities_follow_bayes_rule(priors):
    model, x = clone(classifier(priors=priors)).fit(*blobs(2000)), blobs(300, 1)[0]
    joint = np.stack([stats.norm(mean).logpdf(x).sum(1) for mean in (0, 2)], 1) + np.log(
        priors or (0.75, 0.25)
    )
    assert np.abs(model.predict_proba(x) - special.softmax(joint, 1)).mean() < 0.04
    assert np.abs(model.score_samples(x) - special.logsumexp(joint, 1)).mean() < 0.15
    assert (
        pickle.loads(pickle.dumps(model)).predict(x) == np.array(["a", "b"])[joint.argmax(1)]
    ).mean() > 0.96


def test_rows_that_no_class_explains_are_rejected():
    model = classifier(reject=0.05, reject_label="unknown").fit(*blobs(2000))
    assert model.predict([[9, -9], [0, 0], [2, 2]]).tolist() == ["unknown", "a", "b"]
    x, y = blobs(3000, 1)
    assert (model.class_log_density(x[y == "a"])[:, 0] < model.thresholds_[0]).mean() == pytest.approx(
        0.05, abs=0.03
    )


@pytest.mark.parametrize("family", [ppdeep.RBM, ppdeep.SigmoidBeliefNet, ppdeep.DLGM])
def test_any_family_serves_and_missing_cells_are_integrated_out(family):
    y = np.arange(200) % 2
    x = np.random.default_rng(0).random((200, 4)) < np.where(y, 0.9, 0.1)[:, None]
    model = classifier(family, density_options={"num_samples": 50}).fit(x, y)
    chances = model.predict_proba([[1, 1, 1, np.nan], [np.nan] * 4])[:, 1]
    assert chances[0] > 0.95 and chances[1] == pytest.approx(0.5, abs=1e-3)


@pytest.mark.parametrize("model", [None, ppdeep.DLGM(2, 2, hidden_dims=32)])
def test_fine_tuning_corrects_models_that_are_wrong(model):
    """After one epoch the models know nothing of the rings but their centre and spread, which are the same."""
    random = np.random.default_rng(0)
    y = np.arange(1000) % 2
    x = random.normal(size=(1000, 2))
    x[y == 1] = (x / np.linalg.norm(x, axis=1, keepdims=True))[y == 1] * 1.4 + 0.05 * x[y == 1]
    options = {"fit_options": {"epochs": 1}, "density_options": {"num_samples": 20}}
    before, after = (classifier(model, fine_tune=epochs, **options).fit(x, y) for epochs in (0, 100))
    losses = [-fitted.predict_log_proba(x)[np.arange(1000), y].mean() for fitted in (before, after)]
    assert losses[1] < losses[0] - 0.01


def test_what_cannot_be_done_is_refused_before_any_fit():
    x, y = blobs(100)
    for model, message in [
        (classifier(ppdeep.RBM, fine_tune=1), "differentiable row by row"),
        (classifier(ppdeep.DenoisingAutoencoder), "density family"),
        (classifier(reject=0.001), "cannot be set below"),
        (classifier(reject=0.3, reject_label="a"), "one of the classes"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(x, y)


@pytest.mark.parametrize("model", [None, ppdeep.DLGM(2, 1, hidden_dims=8)])
def test_a_column_that_is_constant_in_one_class_does_not_decide(model):
    y = np.arange(1000) % 2
    x = np.stack([np.random.default_rng(0).normal(2 * y), np.full(1000, 2020.0)], 1)
    x[:4:2, 1] += 1
    assert classifier(model, density_options={"num_samples": 20}).fit(x, y).score(x, y) > 0.8


def test_a_short_fine_tuning_keeps_the_minority_class():
    x, y = blobs(1000)
    recalls = [
        (classifier(fine_tune=epochs).fit(x, y).predict(x[y == "b"]) == "b").mean() for epochs in (0, 2)
    ]
    assert recalls[1] > recalls[0] - 0.02
