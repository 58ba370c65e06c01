"""What every family promises."""

import copy
import itertools
import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from families import (
    BITS,
    CASES,
    REAL,
    SUPERVISED,
    among,
    assert_same,
    every_family,
    fitted,
    imputers,
    models_of_bits,
    models_of_reals,
    models_of_rows,
    outputs,
    weights,
)
from pyro import poutine
from pyro.infer import Predictive, Trace_ELBO

import ppdeep
from ppdeep.infer import DivergenceError

# The Pyro program is the model


@pytest.mark.parametrize("engine", [pyro.infer.SVI, ppdeep.SVI])
@models_of_rows
def test_plain_svi_trains_the_density(case, engine):
    model, (x,) = case.family.from_data(case.data(), **case.options), case.arrays(torch.tensor)
    before = model.log_density(x[:50], num_samples=200, seed=0).mean()
    svi = engine(model.model, model.guide, pyro.optim.Adam({"lr": 0.02}), case.loss())
    for _ in range(100):
        svi.step(x)
    assert model.log_density(x[:50], num_samples=200, seed=0).mean() > before + 0.02


@among(CASES | SUPERVISED, lambda case: case.loss is Trace_ELBO and "guide" not in case.lacks)
def test_our_elbo_equals_pyros_monte_carlo_bound(case):
    model, x = fitted(case), case.arrays(torch.tensor)
    with torch.no_grad():
        ours, theirs = (
            torch.tensor([float(loss(model.model, model.guide, *x, num_data=900)) for _ in range(40)])
            for loss in (ppdeep.infer.ELBO(), Trace_ELBO().loss)
        )
    assert abs(ours.mean() - theirs.mean()) < 4 * ((ours.var() + theirs.var()) / 40) ** 0.5


# The model is generative


@among(CASES | SUPERVISED, lambda case: "guide" not in case.lacks)
def test_density_is_a_function_of_the_sites_and_of_no_variational_parameter(case):
    model, x = fitted(case), case.arrays(torch.tensor)
    guided = poutine.trace(model.guide).get_trace(*x)
    values = {
        name: guided.nodes[name]["value"].detach() for name in guided.stochastic_nodes if name != "rows"
    }
    first, second = (poutine.trace(poutine.condition(model.model, values)).get_trace(*x) for _ in range(2))
    assert_same(first.log_prob_sum(), second.log_prob_sum())
    declared = {first.nodes[name]["value"].unconstrained() for name in first.param_nodes}
    others = [
        parameter for parameter in model.parameters() if parameter.requires_grad and parameter not in declared
    ]
    assert others and all(
        g is None for g in torch.autograd.grad(first.log_prob_sum(), others, allow_unused=True)
    )


@pytest.mark.parametrize("parallel", [False, True])
@models_of_rows
def test_predictive_draws_rows(case, parallel):
    draws = Predictive(fitted(case).model, num_samples=4, parallel=parallel)(None, num_data=40)["obs"]
    assert draws.shape == (4, 40, case.data().shape[1])
    assert len(draws.unique(dim=0)) == 4 and draws.unique(dim=1).shape[1] > 30


@every_family
def test_a_name_prefixes_every_site_and_parameter(case):
    trace = poutine.trace(case.make(name="left").model).get_trace(*case.arrays(torch.tensor))
    names = [name for name, site in trace.nodes.items() if site["type"] in ("sample", "param")]
    assert {"left.rows", "left.obs"} <= set(names) and all(n.startswith("left.") for n in names)
    assert ("left.z1" in names) == ("guide" not in case.lacks)


# A module owns its parameters


@every_family
def test_instances_and_copies_share_nothing(case):
    first = fitted(case)
    clone, other, before = copy.deepcopy(first), fitted(case), weights(first)
    for model, lr in [(first, 0.0), (clone, 1e-3)]:
        svi = pyro.infer.SVI(model.model, model.guide, pyro.optim.Adam({"lr": lr}), case.loss())
        svi.step(*case.arrays(torch.tensor))
    other.fit(*case.arrays(lambda x: 1 - x), epochs=1)
    assert_same(weights(first), before)
    for model in (clone, other):
        assert any(not torch.equal(before[name], tensor) for name, tensor in weights(model).items())
    assert_same(outputs(pickle.loads(pickle.dumps(first))), outputs(first))


@every_family
def test_fit_leaves_global_state_alone_and_repeats_from_a_seed(case):
    pyro.param("mine", torch.ones(1))

    def state():
        settings = (
            torch.distributions.Distribution._validate_args,
            pyro.settings.get(),
            torch.get_num_threads(),
        )
        return (
            list(pyro.get_param_store().keys()),
            torch.get_rng_state().tolist(),
            np.random.get_state()[2],
            settings,
        )

    before = state()
    models = [case.make().fit(*case.arrays(), epochs=2, seed=seed) for seed in (4, 4, 5, None)]
    assert state() == before
    assert_same(weights(models[0]), weights(models[1]))
    assert models[0].history["loss"] != models[2].history["loss"]


@among(CASES | SUPERVISED)
def test_a_second_fit_continues(case):
    model = fitted(case)
    fresh = case.make().fit(*case.arrays(), epochs=2, seed=0)
    scores = [
        m.log_density(*case.arrays(lambda x: x[:50]), num_samples=50, seed=0).mean() for m in (fresh, model)
    ]
    model.fit(*case.arrays(), epochs=2, seed=0)
    assert model.history["epoch"][-3:] == [60, 61, 62]
    slack = 0.05 if case.family is ppdeep.DDM else 0.02  # each fit draws its mixture anew
    assert (
        model.log_density(*case.arrays(lambda x: x[:50]), num_samples=50, seed=0).mean()
        > np.mean(scores) - slack
    )


@every_family
def test_threads_do_not_disturb_each_other(case):
    model = fitted(case)
    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(lambda _: outputs(model), range(2)):
            assert_same(result, outputs(model))


# Densities are normalised, and samples follow them


@models_of_bits
def test_masses_sum_to_one_and_match_samples_marginals_and_imputations(case):
    model = fitted(case, "bernoulli")
    states = np.array(list(itertools.product([0.0, 1.0], repeat=3)))
    mass = np.exp(model.log_density(states, num_samples=20_000, seed=0).values)
    assert mass.sum() == pytest.approx(1, abs=0.03)
    counts = np.bincount((model.sample(20_000, seed=0) @ [4, 2, 1]).astype(int), minlength=8)
    np.testing.assert_allclose(counts / 20_000, mass, atol=0.025)
    holed = np.array([[1, np.nan, 0]])
    assert np.exp(model.log_density(holed, num_samples=5000, seed=0).values) == pytest.approx(
        mass[4] + mass[6], rel=0.1
    )
    drawn = model.impute(holed, num_samples=2000, seed=0)
    assert drawn[:, 0, 1].mean() == pytest.approx(mass[6] / (mass[4] + mass[6]), abs=0.05)


@models_of_reals
def test_density_integrates_to_one_in_the_callers_units_and_matches_samples(case):
    model = fitted(case)
    size = 200 if case.family is ppdeep.DDM else 30  # a flow has finer detail, and is cheap to evaluate
    axes = np.linspace(0, 100, size), np.linspace(-0.035, 0.035, size)
    grid = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)
    mass = np.exp(model.log_density(grid, num_samples=400, seed=0).values) * np.prod(
        [a[1] - a[0] for a in axes]
    )
    assert mass.sum() == pytest.approx(1, abs=0.04)
    draws, scale = model.sample(20_000, seed=0), REAL.std(0)
    draws = draws[((draws > grid.min(0)) & (draws < grid.max(0))).all(1)]
    np.testing.assert_allclose(draws.mean(0) / scale, mass @ grid / mass.sum() / scale, atol=0.08)
    np.testing.assert_allclose(np.cov((draws / scale).T), np.cov((grid / scale).T, aweights=mass), atol=0.1)


@models_of_reals
def test_units_change_the_density_by_the_jacobian_alone(case):
    scale = np.array([1e9, 1e-6])
    plain, scaled = (case.make().fit(x, epochs=3, seed=0) for x in (REAL, REAL * scale + [1e12, 0]))
    expected = plain.log_density(REAL[:5], seed=0).values - np.log(scale).sum()
    np.testing.assert_allclose(
        scaled.log_density(REAL[:5] * scale + [1e12, 0], seed=0).values, expected, atol=0.05
    )


@pytest.mark.parametrize("family", [ppdeep.DLGM, ppdeep.DDM, ppdeep.RBM, ppdeep.SigmoidBeliefNet])
def test_a_default_fit_does_not_learn_a_handful_of_rows_by_heart(family):
    x, truth = np.random.default_rng(0).normal(size=(315, 3)), -1.5 * np.log(2 * np.pi * np.e)
    if family in (ppdeep.RBM, ppdeep.SigmoidBeliefNet):
        x, truth = np.random.default_rng(0).random((315, 12)) < 0.5, -12 * np.log(2)
    assert family.from_data(x[:15]).fit(x[:15], seed=0).log_density(x[15:], seed=0).mean() > truth - 3.5


# A row's answer is its own


@models_of_rows
def test_neighbours_do_not_matter(case):
    model, x = fitted(case), case.data()
    before = weights(model)
    alone, beside = (
        model.log_density(x[:1], seed=0),
        model.log_density(np.r_[x[:1], x[1:9] if x is BITS else x[1:9] * 3], seed=1),
    )
    assert abs(alone.values[0] - beside.values[0]) < 4 * np.hypot(alone.stderr[0], beside.stderr[0]) + 1e-5
    np.testing.assert_allclose(model.transform(x[:1]), model.transform(x[:20])[:1], atol=0.1)
    assert_same(weights(model), before)


# NaN means missing


@imputers
def test_missing_cells(case):
    x = case.data()
    holed = np.where(np.random.default_rng(1).random(x.shape) < 0.2, np.nan, x)
    holed[0] = np.nan
    untouched = holed.copy()
    model = fitted(case) if "holes" in case.lacks else case.make().fit(holed, epochs=100, seed=0)
    filled, seen = model.impute(holed[:100], seed=0), ~np.isnan(holed[:100])
    assert_same(holed, untouched)
    assert_same(filled[seen], holed[:100][seen])
    guessable = ~seen & seen.any(1, keepdims=True)
    assert (((filled - x[:100]) / x.std(0))[guessable] ** 2).mean() < 0.7
    assert model.log_density(holed[:2], seed=0).values[0] == pytest.approx(0, abs=1e-5)
    prior = model.transform(model.sample(1000, seed=0)).mean(0) if "guide" in case.lacks or x is BITS else 0
    assert np.abs(model.transform(holed[:1]) - prior).max() < 0.2


@among(CASES, lambda case: "holes" in case.lacks)
def test_holes_that_cannot_be_trained_on_are_refused_by_name(case):
    holed = case.data().copy()
    holed[7, 1] = np.nan
    with pytest.raises(ValueError, match="row 7, column 1"):
        case.make().fit(holed)


# Bad input gets a clear error


@models_of_rows
def test_bad_cells_are_named_before_any_weight_changes(case):
    for likelihood, cells, value, message in [
        (case.likelihoods[0], np.s_[7, 1], np.inf, "inf at row 7, column 1"),
        (
            case.likelihoods[0],
            np.s_[:, 1],
            np.nan,
            "column 1" + " has no observed value" * ("holes" not in case.lacks),
        ),
        ("bernoulli", np.s_[3, 2], 0.5, "0.5 at row 3, column 2.*grey.levels"),
        ("bernoulli", np.s_[3, 2], 255, "255 at row 3"),
    ]:
        if likelihood in case.likelihoods:
            model, x = case.make(likelihood), case.data(likelihood).copy()
            x[cells], before = value, weights(model)
            with pytest.raises(ValueError, match=message):
                model.fit(x)
            assert_same(weights(model), before)


@models_of_rows
def test_wrong_shapes_are_refused(case):
    x = case.data()
    for bad, message in [
        (x[:, :1], f"rows of {x.shape[1]}"),
        (x[0], "single row"),
        (x[:0], "at least one row"),
    ]:
        with pytest.raises(ValueError, match=message):
            fitted(case).log_density(bad)


@every_family
def test_divergence_keeps_the_last_good_state(case):
    model = fitted(case)
    before = weights(model)
    with pytest.raises(DivergenceError, match=r"step \d+"):
        model.fit(
            *case.arrays(),
            epochs=10,
            optimizer=pyro.optim.SGD({"lr": 1e3 if case.loss is Trace_ELBO else 1e38}),
            schedule="constant",
            seed=0,
        )
    assert_same(weights(model), before)


@models_of_rows
def test_results_come_back_as_the_input_came(case):
    x = case.data().astype(float)
    names = list("cba")[: x.shape[1]]
    frame = pd.DataFrame(x, index=range(1000, 1300), columns=names)
    model, given = case.make().fit(frame, epochs=1), frame.iloc[:3, ::-1]
    assert list(model.sample(2).columns) == names
    if "impute" not in case.lacks:
        given = given.mask(np.eye(*given.shape, dtype=bool))
        filled = model.impute(given, seed=0)
        pd.testing.assert_frame_equal(filled.mask(given.isna()), given)
        assert_same(filled[names].to_numpy(copy=True), model.impute(given[names].to_numpy(), seed=0))
    assert model.log_density(given).values.index.equals(given.index)
    assert model.transform(given).index.equals(given.index)
    density = model.log_density(torch.tensor(x[:3], requires_grad=True))
    assert isinstance(density.values, torch.Tensor) and not density.values.requires_grad


# A saved file is whole and inert


@models_of_rows
def test_a_new_process_gives_the_same_seeded_results(case, tmp_path):
    model = fitted(case)
    model.save(tmp_path / "model")
    assert_same(outputs(ppdeep.load(tmp_path / "model")), outputs(model))
    assert ppdeep.load(tmp_path / "model").history["loss"] == model.history["loss"]
    program = "import sys, new_family, ppdeep; print(ppdeep.load(sys.argv[1]).sample(3, seed=0).tolist())"
    printed = subprocess.check_output(
        [sys.executable, "-c", program, tmp_path / "model"], text=True, cwd=Path(__file__).parents[1]
    )
    np.testing.assert_allclose(json.loads(printed), model.sample(3, seed=0), rtol=1e-5)


@every_family
def test_a_checkpoint_resumes_exactly_and_opens_as_a_model(case, tmp_path):
    def run(stop=None, **options):
        def schedule(step, spent):
            if step == stop:
                raise KeyboardInterrupt
            return 1.0

        return case.make().fit(
            *case.arrays(), epochs=25, validation=0.1, schedule=schedule, seed=0, **options
        )

    with pytest.raises(KeyboardInterrupt):
        run(20, checkpoint=tmp_path / "fit")
    expected = weights(run())
    assert_same(weights(run(checkpoint=tmp_path / "fit")), expected)
    assert_same(weights(ppdeep.load(tmp_path / "fit")), expected)


# Devices and types


@every_family
def test_no_tensor_is_made_on_the_default_device(case):
    model = case.make()
    with torch.device("meta"):
        results = outputs(model.fit(*case.arrays(), epochs=1, validation=0.1, device="cpu", trace=False))
    assert all(np.isfinite(result).all() for result in results)


@every_family
def test_float64(case, tmp_path):
    model = case.make().double().fit(*case.arrays(), epochs=2, seed=0)
    model.save(tmp_path / "model")
    assert {parameter.dtype for parameter in ppdeep.load(tmp_path / "model").parameters()} == {torch.float64}
    assert_same(outputs(ppdeep.load(tmp_path / "model")), outputs(model))
