"""Families inside other programs, and under Pyro's own tools. The examples of docs/programs.md run as tests too."""

import numpy as np
import pyro
import pytest
import torch
from families import CASES, SUPERVISED, among, fitted, models_of_rows, weights
from pyro import poutine
from pyro.contrib.autoname import scope
from pyro.infer import MCMC, NUTS
from pyro.infer.inspect import get_model_relations

import ppdeep


@among(CASES | SUPERVISED)
def test_two_named_instances_and_two_calls_of_one_train_in_one_program(case):
    left, right = (case.family.from_data(*case.arrays(), name=n, **case.options) for n in ("left", "right"))
    batch, returned = case.arrays(lambda x: torch.tensor(x[:20])), []

    def program(role):
        def run(*batch):
            returned.append(getattr(left, role)(*batch))
            for prefix in "ab":
                with scope(prefix=prefix):
                    returned.append(getattr(right, role)(*batch))

        return run

    before = weights(left), weights(right)
    pyro.infer.SVI(program("model"), program("guide"), pyro.optim.Adam({}), case.loss()).step(*batch)
    for model, old in zip((left, right), before, strict=True):
        assert any(not torch.equal(old[name], tensor) for name, tensor in weights(model).items())
    sites = poutine.trace(program("model")).get_trace(*batch).observation_nodes
    assert {"left.obs", "a/right.obs", "b/right.obs"} <= set(sites)
    assert all(torch.equal(value, batch[-1]) for value in returned[-3:])


@among(CASES | SUPERVISED)
def test_render_model_shows_what_the_data_depends_on(case):
    model, batch = fitted(case), case.arrays(lambda x: torch.tensor(x[:4]))
    parents = get_model_relations(model.model, batch)["sample_sample"]["obs"]
    assert ("z1" in parents) == ("guide" not in case.lacks)
    assert "obs" in pyro.render_model(model.model, batch, render_distributions=True).source


@pytest.mark.parametrize("family", ["RBM", "DBM", "DBN", "DLGM", "DDM"])
def test_render_model_takes_large_models_and_those_with_no_log_prob(family):
    x = (torch.rand(500, 300) < 0.2).float()
    options = {"architecture": "sigmoid"} if family == "DDM" else {}
    assert "obs" in pyro.render_model(getattr(ppdeep, family).from_data(x, **options).model, (x,)).source


@models_of_rows
def test_conditioning_on_the_data_is_passing_it(case):
    model, (x,) = fitted(case), case.arrays(lambda x: torch.tensor(x[:4]))
    given = poutine.trace(model.model).get_trace(x)
    replayed = poutine.replay(poutine.condition(model.model, {"obs": x}), given)
    torch.testing.assert_close(
        poutine.trace(replayed).get_trace(None, num_data=4).log_prob_sum(), given.log_prob_sum()
    )


def test_nuts_on_a_family_finds_the_posterior_that_importance_sampling_does():
    model = ppdeep.DLGM(2, 1, "linear").fit(CASES["DLGM"].data(), epochs=40, seed=0)
    x = torch.tensor(CASES["DLGM"].data()[:3])
    mcmc = MCMC(NUTS(model.model), 200, 60, disable_progbar=True)
    mcmc.run(x)
    expected = model._posterior_mean(model._rows([model._table(x)]), 1)
    np.testing.assert_allclose(mcmc.get_samples()["z1"].mean(0), expected, atol=0.3)
    assert ppdeep.to_arviz(mcmc, num_draws=10).posterior["z1"].shape == (1, 10, 3, 1)


def test_a_function_without_a_likelihood_takes_no_targets():
    with pytest.raises(ValueError, match="no y"):
        ppdeep.DeepGP(1, likelihood=None, num_inducing=4).fit(np.arange(9.0), np.arange(9.0))
