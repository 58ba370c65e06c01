"""Programs that a recording once got wrong, against Pyro's SVI."""

import warnings

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn

import ppdeep


def observe(mean, value):
    pyro.sample("y", dist.Normal(mean, 1.0).to_event(mean.dim()), obs=value)


def own_factor():
    matrix, y = 0.1 * torch.randn(256, 256), torch.randn(128, 256)

    def model(step):
        z = y + pyro.param("s", torch.ones(256))
        observe(z + z @ matrix, y)

    return model, lambda: pyro.param("s")


def strided_bias():
    x, start = torch.randn(512, 128), 0.1 * torch.randn(128, 129)

    def model(step):
        weight = pyro.param("w", start)
        observe(nn.functional.linear(x, weight[:, :-1], weight[:, -1]), x)

    return model, lambda: pyro.param("w")


def lstm():
    network, x = nn.LSTM(3, 3), torch.randn(5, 2, 3)
    return lambda step: observe(pyro.module("lstm", network)(x)[0], x), lambda: network.bias_hh_l0


def running_mean():
    state = {"mean": torch.zeros(())}

    def model(step):
        state["mean"] = 0.9 * state["mean"] + pyro.param("a", torch.ones(())).detach()
        observe(pyro.param("a"), torch.tensor(3.0))

    return model, lambda: state["mean"]


def clipped():
    def model(step):
        weight = pyro.param("a", torch.zeros(()))
        weight.data = weight.data.clamp(max=0.1)
        observe(weight, torch.tensor(3.0))

    return model, lambda: pyro.param("a")


def list_of_tensors():
    return lambda step: observe(
        pyro.param("a", torch.zeros(2)), torch.tensor([step // 10, 1.0])
    ), lambda: pyro.param("a")


def unfrozen():
    weight = torch.zeros(())

    def model(step):
        observe(pyro.param("a", torch.zeros(())) + pyro.param("b", weight), torch.tensor(3.0))

    pyro.param("b", weight).unconstrained().requires_grad_(False)
    return model, lambda: pyro.param("b")


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize(
    "make", [own_factor, strided_bias, lstm, running_mean, clipped, list_of_tensors, unfrozen]
)
def test_it_ends_where_pyro_does(make, wide, monkeypatch):
    monkeypatch.setattr(ppdeep.products, "_WIDE", wide)
    results = []
    for engine in (pyro.infer.SVI, ppdeep.SVI):
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        model, read = make()
        svi = engine(model, lambda step: None, pyro.optim.Adam({"lr": 0.02}), pyro.infer.Trace_ELBO())
        with warnings.catch_warnings(action="ignore", category=ppdeep.infer.EagerWarning):
            for step in torch.arange(15.0):
                if make is unfrozen and step == 10:
                    pyro.param("b").unconstrained().requires_grad_(True)
                svi.step(step)
        results.append(read().detach().clone())
    torch.testing.assert_close(*results, atol=2e-3, rtol=0)
    assert svi.mode == "replayed" or make not in (own_factor, strided_bias, unfrozen)


def test_a_fit_leaves_a_frozen_constrained_parameter_as_it_is():
    start, x = nn.Parameter(torch.tensor(1.0)), 3 * torch.randn(50)

    def model(x):
        scale = pyro.param("s", start, constraint=dist.constraints.positive)
        pyro.sample("x", dist.Normal(pyro.param("m", torch.zeros(())), scale).expand([50]).to_event(1), obs=x)

    ppdeep.fit(model, lambda x: None, x, epochs=40)
    before = pyro.param("s").item()
    pyro.param("s").unconstrained().requires_grad_(False)
    ppdeep.fit(model, lambda x: None, x, epochs=40)
    assert pyro.param("s").item() == before > 1.1
