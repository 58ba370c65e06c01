"""The binary families, against enumeration and closed forms."""

import copy
import itertools
import math
from functools import cache

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader

import ppdeep
from ppdeep import DBM, DBN, RBM, SigmoidBeliefNet, infer
from ppdeep.infer import AIS

GREY, LABELS = load_digits(return_X_y=True)
DIGITS = GREY > 7
INDEPENDENT = -25.1  # the log-likelihood of the digits' base rates
STATES = torch.tensor(list(itertools.product([0.0, 1.0], repeat=4)))


def scrambled(model):
    for parameter in model.parameters():
        parameter.data.normal_()
    return model


@cache
def digits_rbm(loss="default"):
    losses = {
        "default": None,
        "cd": infer.ContrastiveDivergence(1),
        "tempering": infer.ParallelTempering(1, 32, 4),
    }
    return RBM(64, 20).fit(DIGITS[:1500], epochs=30, loss=losses[loss], seed=0)


@pytest.mark.parametrize(("dim", "kind"), [(4, "exact"), (40, "ais")])
def test_zero_weights_give_fair_coins(dim, kind):
    model = RBM(dim, 30)
    model.layers.weights[0].data.zero_()
    density = model.log_density(np.ones((2, dim)))
    assert density.kind == kind
    np.testing.assert_allclose(density.values, -dim * math.log(2), atol=1e-4)


@pytest.mark.parametrize("loss", ["default", "cd", "tempering"])
def test_ais_is_within_its_error_on_trained_models(loss):
    exact, annealed = (
        digits_rbm(loss).log_density(DIGITS[1500:], ais=ais) for ais in (None, AIS(max_states=0))
    )
    assert (exact.kind, annealed.kind, exact.log_z_stderr) == ("exact", "ais", 0)
    assert abs(exact.mean() - annealed.mean()) < 3 * annealed.log_z_stderr < 0.3
    assert exact.mean() > INDEPENDENT + 3


def test_default_training_gives_good_samples_from_a_cold_start():
    model = digits_rbm()
    drawn = model._distribution().gibbs(torch.zeros(2000, 64), 200).numpy()
    assert np.abs(drawn.mean(0) - DIGITS.mean(0)).max() < 0.1
    assert np.corrcoef(np.cov(drawn.T).ravel(), np.cov(DIGITS.T).ravel())[0, 1] > 0.9


def test_log_z_follows_an_edit_of_the_weights():
    model = scrambled(RBM(4, 3))
    model.log_density(STATES)
    model.layers.weights[0].data *= 2
    assert model.log_density(STATES).values.logsumexp(0) == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("model", [RBM(4, 3), RBM(4, 3, "gaussian"), DBM(4, (3, 2, 2))])
def test_recentring_leaves_the_distribution_alone(model):
    before = scrambled(model).log_density(STATES).values
    model.layers.recenter(STATES[:5], model._noise())
    torch.testing.assert_close(model.log_density(STATES).values, before, atol=1e-4, rtol=0)


def test_gibbs_calls_advance_and_a_seeded_run_repeats():
    def run():
        torch.manual_seed(1)
        return torch.stack([fn.gibbs(torch.ones(50, 64)) for _ in range(2)])

    fn = digits_rbm()._distribution()
    assert not torch.equal(*run()) and torch.equal(run(), run())


@pytest.mark.parametrize(
    "make",
    [
        lambda: SigmoidBeliefNet(4, (3, 2)),
        lambda: SigmoidBeliefNet(4, 3, prior="autoregressive", guide="mlp"),
        lambda: SigmoidBeliefNet(4, 2, prior=torch.distributions.Bernoulli(0.2), lateral=True),
        lambda: DBN(4, (3, 2, 2)),
        lambda: DBN(4, (3, 2), num_classes=3),
    ],
)
def test_belief_models_against_exact_sums(make, tmp_path):
    model = scrambled(make())
    for parameter in model.layers.recognition.parameters():
        parameter.data *= 0.2
    model.save(tmp_path / "model")
    model = ppdeep.load(tmp_path / "model")
    with torch.no_grad():
        mass = model._net(STATES).log_prob(STATES).softmax(0).double()
    found = model.log_density(STATES, num_samples=4000, seed=0)
    assert ((found.values - mass.log()).abs() < 4 * found.stderr + 1e-4).all()
    holed, fitting = torch.tensor([[math.nan, 1, math.nan, 0]]), [4, 6, 12, 14]
    found = model.log_density(holed, num_samples=4000, seed=0)
    assert (found.values - mass[fitting].sum().log()).abs() < 4 * found.stderr
    for row, chosen in [(holed, fitting), (holed * math.nan, range(16))]:
        drawn = model.impute(row, num_samples=1000, seed=0)[:, 0].mean(0)
        expected = mass[chosen].float() @ STATES[chosen] / mass[chosen].sum()
        torch.testing.assert_close(drawn, expected.float(), atol=0.06, rtol=0)
    by_gibbs = model.sample_posterior(STATES[5:6], 2000, seed=0)[0].mean(0)
    weighed = model._posterior_mean(model._rows([model._table(STATES[5:6].repeat(8, 1))]), 1).mean(
        0, keepdim=True
    )
    torch.testing.assert_close(by_gibbs, weighed, atol=0.05, rtol=0)


def test_a_dbn_with_tied_weights_equals_its_rbm():
    rbm, dbn = scrambled(RBM(4, 3)), DBN(4, (3, 4))
    dbn.layers.tie(0, rbm.layers(), dbn.likelihood.center.float())
    dbn.top.mirror(rbm.layers)
    found = dbn.log_density(STATES, num_samples=3)
    torch.testing.assert_close(found.values, rbm.log_density(STATES).values, atol=1e-4, rtol=0)
    torch.testing.assert_close(dbn.transform(STATES, layer=1), rbm.transform(STATES))


@pytest.mark.parametrize(
    "loss", [infer.WakeSleep(), infer.ReweightedWakeSleep(), infer.NVIL(), infer.VIMCO()]
)
def test_each_loss_trains_a_belief_net(loss):
    model = SigmoidBeliefNet(64, (16, 8)).fit(DIGITS[:1500], epochs=40, loss=loss, seed=0)
    assert model.log_density(DIGITS[1500:], num_samples=200, seed=0).mean() > INDEPENDENT + 1.5


def test_the_four_steps_of_a_labelled_dbn():
    x, y = DIGITS[:1500], LABELS[:1500]
    model = DBN.from_data(x, y, latent_dims=(32, 32)).pretrain(x, y, epochs=12, validation=None, seed=0)
    assert (model.predict(DIGITS[1500:]) == LABELS[1500:]).mean() > 0.5 and not model.history
    model.up_down(x, y, epochs=8, discriminative=10, seed=0)
    assert model.history.best_epoch
    before, rates = (
        copy.deepcopy(model.state_dict()),
        [{"optimizer": infer.adam(r)} for r in (3.0, 1e-3, 1e38)],
    )
    assert model.select(x, y, candidates=rates, epochs=1, seed=0) is rates[1]
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    model.finish(x, y, epochs=1, discriminative=10, seed=0, **rates[1])
    assert len(model.history) == 9 and (model.predict(DIGITS[1500:]) == LABELS[1500:]).mean() > 0.6
    for label in (0, 4):
        mean = model.sample(100, label=label, seed=0).mean(0)
        assert np.argmin([np.abs(mean - x[y == c].mean(0)).sum() for c in range(10)]) == label
    holed = np.where(np.arange(64) % 5, DIGITS[:20], np.nan)
    assert (model.predict(holed) == model.predict(DIGITS[:20])).mean() > 0.5
    with pytest.raises(ValueError, match="y holds 10 at row 0.*class from 0 to 9"):
        model.fit(x, y + 10)


def test_a_dbm_starts_near_its_first_rbm_and_improves():
    x, rbm = DIGITS[:1500], digits_rbm()
    model = DBM(64, (20, 8)).pretrain(x, rbms=[rbm], epochs=5, seed=0)
    start = model.log_density(x[:300]).mean()
    assert start > rbm.log_density(x[:300]).mean() - 0.5
    assert model.fit(x, epochs=15, seed=0).log_density(x[:300]).mean() > start + 0.1


@pytest.mark.parametrize("family", [RBM, DBM, DBN, SigmoidBeliefNet])
def test_grey_levels_are_probabilities_only_on_request(family):
    grey = torch.tensor([[0.9, 0.2, 0.5]]).repeat(200, 1)
    with pytest.raises(ValueError, match="0.9 at row 0, column 0.*likelihood='probabilities'"):
        family(3).fit(grey)
    model = family(3, likelihood="probabilities").fit(DataLoader(grey, 100), epochs=3, seed=0)
    torch.testing.assert_close(model.sample(2000, seed=0).mean(0), grey[0], atol=0.07, rtol=0)
    assert model.transform(grey).isfinite().all()
    with pytest.raises(ValueError, match="grey levels have no probability"):
        model.log_density(grey)


def test_lateral_arrows_refuse_holes_in_training_data():
    with pytest.raises(ValueError, match="missing at row 1, column 0.*complete rows only"):
        SigmoidBeliefNet(2, lateral=True).fit([[0, 1], [math.nan, 1]])


def test_a_dbn_resumes_on_the_same_object_and_again_once_finished(tmp_path):
    def run(model, stop=None, **options):
        def schedule(step, spent):
            if step == stop and not model.top.is_fresh():
                raise KeyboardInterrupt
            return 1.0

        return model.fit(DIGITS[:200, 20:26], epochs=3, schedule=schedule, seed=0, **options).state_dict()

    expected, model = run(DBN(6, (4, 4))), DBN(6, (4, 4))
    with pytest.raises(KeyboardInterrupt):
        run(model, 3, checkpoint=tmp_path / "fit")
    for _ in range(2):
        torch.testing.assert_close(run(model, checkpoint=tmp_path / "fit"), expected, atol=0, rtol=0)


def test_labels_of_either_shape_and_grey_rows_with_holes():
    model, y = scrambled(DBN(4, (3, 2), 2, "probabilities")), torch.arange(16.0) % 2
    losses = []
    for labels in (y, y[:, None]):
        torch.manual_seed(0)
        losses.append(infer.UpDown()(model.model, model.guide, STATES, labels))
    assert losses[0] == losses[1]
    assert model.predict_proba([[0.3, math.nan, 0.9, 1]]).sum() == pytest.approx(1)
    assert [layer.shape for layer in model.sample_posterior(STATES, 5)] == [(5, 16, 3), (5, 16, 2)]
