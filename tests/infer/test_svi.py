"""The fast step against eager Pyro: the same seed must give the same losses and parameters."""

import os
import subprocess
import sys
import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO, TraceEnum_ELBO, TraceMeanField_ELBO, autoguide, config_enumerate
from torch import nn
from torch.distributions import constraints

import ppdeep
from ppdeep import products
from ppdeep.infer import EagerWarning
from ppdeep.infer.svi import CHECK_INTERVAL


def location(x, weight=1.0):
    loc = pyro.sample("loc", dist.Normal(0.0, 3.0))
    scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
    with pyro.plate("rows", len(x)), poutine.scale(scale=weight):
        pyro.sample("obs", dist.Normal(loc, scale), obs=x)


def fixed(*arguments):
    return lambda step: arguments


def with_autoguide(kind, loss=Trace_ELBO):
    return lambda: (location, kind(location), loss(), fixed(torch.randn(20) + 2))


def vae(middle=nn.Identity, width=8, rows=16):
    encoder = nn.Sequential(nn.Linear(width, width), middle(), nn.Tanh(), nn.Linear(width, 4))
    decoder = nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width))

    def model(x):
        pyro.module("decoder", decoder)
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Normal(torch.zeros(2), 1.0).to_event(1))
            pyro.sample("obs", dist.Bernoulli(logits=decoder(z)).to_event(1), obs=x)

    def guide(x):
        loc, log_scale = pyro.module("encoder", encoder)(x).chunk(2, -1)
        for name, buffer in encoder.named_buffers():
            BUFFERS[name] = buffer
        with pyro.plate("rows", len(x)):
            pyro.sample("z", dist.Normal(loc, log_scale.exp()).to_event(1))

    batches = (torch.rand(3, rows, width) < 0.3).float()
    return model, guide, TraceMeanField_ELBO(), lambda step: (batches[step % 3],)


BUFFERS = {}


def hierarchical():
    def model(group, y, seen):
        spread = pyro.sample("spread", dist.HalfNormal(1.0))
        with pyro.plate("groups", 4):
            effect = pyro.sample("effect", dist.Normal(0.0, spread))
        with pyro.plate("rows", len(y)), poutine.mask(mask=seen):
            pyro.sample("obs", dist.Poisson(effect[..., group].exp()), obs=y)

    arguments = torch.randint(4, (30,)), torch.poisson(torch.full((30,), 2.0)), torch.rand(30) < 0.8
    return model, autoguide.AutoNormal(model), Trace_ELBO(), fixed(*arguments)


def coin():
    def model(x):
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Bernoulli(0.3))
            pyro.sample("obs", dist.Normal(z * pyro.param("gap", torch.tensor(1.0)), 1.0), obs=x)

    def guide(x):
        with pyro.plate("rows", len(x)):
            pyro.sample("z", dist.Bernoulli(logits=pyro.param("slope", torch.tensor(0.5)) * x))

    return model, guide, Trace_ELBO(num_particles=2), fixed(torch.randn(12))


def subsampled():
    x = torch.randn(50)

    def model():
        p = pyro.sample("p", dist.Beta(2.0, 2.0))
        with pyro.plate("rows", 50, subsample_size=10) as index:
            pyro.sample("obs", dist.Normal(p, 1.0), obs=x[index])

    def guide():
        a = pyro.param("a", torch.ones(2), constraint=constraints.positive)
        pyro.sample("p", dist.Beta(a[0], a[1]))

    return model, guide, Trace_ELBO(), fixed()


def changing(arguments):
    x = torch.randn(20)
    return lambda: (location, autoguide.AutoNormal(location), Trace_ELBO(), lambda step: arguments(x, step))


def annealed(holder, start):
    """The weight lives outside the program's arguments, and starts to change at step ``start``."""
    x, weight = torch.randn(20), holder([1.0])

    def arguments(step):
        weight[0] = 1.0 + 0.5 * max(0, step - start)
        return (x,)

    def model(x):
        location(x, weight[0] if isinstance(weight, torch.Tensor) else float(weight[0]))

    return model, autoguide.AutoNormal(model), Trace_ELBO(), arguments


def around(body, loss=Trace_ELBO):
    def build():
        def model(x):
            body(x, pyro.sample("loc", dist.Normal(0.0, 1.0)))

        return (
            model,
            autoguide.AutoNormal(poutine.block(model, expose=["loc"])),
            loss(),
            fixed(torch.randn(9)),
        )

    return build


def observe(x, loc):
    pyro.sample("obs", dist.Normal(loc, 1.0).expand(x.shape).to_event(1), obs=x)


@config_enumerate
def mixture(x, loc):
    with pyro.plate("rows", len(x)):
        pyro.sample("obs", dist.Normal(loc * pyro.sample("k", dist.Bernoulli(0.5)), 1.0), obs=x)


TRACEABLE = {
    "AutoNormal": with_autoguide(autoguide.AutoNormal),
    "AutoDelta": with_autoguide(autoguide.AutoDelta),
    "particle plate": with_autoguide(autoguide.AutoNormal, lambda: Trace_ELBO(3, vectorize_particles=True)),
    "AutoMultivariateNormal": with_autoguide(autoguide.AutoMultivariateNormal),
    "vae": vae,
    "dropout": lambda: vae(nn.Dropout),
    "batch norm": lambda: vae(lambda: nn.BatchNorm1d(8)),
    "masked hierarchy": hierarchical,
    "score function": coin,
    "subsampling plate": subsampled,
    "changing shapes": changing(lambda x, step: (x[: 10 + step % 3],)),
    "changing argument": changing(lambda x, step: (x, 1.0 + step // 8)),
    "annealed tensor": lambda: annealed(torch.tensor, 3),
}
UNTRACEABLE = {
    "annealed float": (lambda: annealed(list, 0), "changed since"),
    "float annealed late": (lambda: annealed(list, 20), "changed since"),
    "numpy noise": (around(lambda x, loc: observe(x, loc + np.random.randn())), "changed since"),
    "branch": (around(lambda x, loc: observe(x, loc if loc > 0 else -2 * loc)), "branches"),
    "boolean index": (around(lambda x, loc: observe(x[x > loc], loc)), "shape depends"),
    "export": (around(lambda x, loc: observe(x, loc + sum(loc.detach()[None].tolist()))), "in Python"),
    "enumeration": (around(mixture, lambda: TraceEnum_ELBO(max_plate_nesting=1)), "own backward"),
}


def train(engine, build, steps=30, optim=None, **options):
    pyro.clear_param_store()
    pyro.set_rng_seed(1)
    BUFFERS.clear()
    model, guide, loss, arguments = build()
    svi = engine(model, guide, optim() if optim else pyro.optim.Adam({"lr": 0.02}), loss, **options)
    losses = [svi.step(*arguments(step)) for step in range(steps)]
    state = {name: value.detach().clone() for name, value in pyro.get_param_store().items()}
    return svi, torch.tensor(losses), state | BUFFERS


def assert_trains_like_pyro(build, steps=30, optim=None, **options):
    _, expected_losses, expected = train(pyro.infer.SVI, build, steps, optim)
    svi, losses, state = train(ppdeep.SVI, build, steps, optim, **options)
    torch.testing.assert_close(losses, expected_losses, rtol=1e-3, atol=1e-3)
    # Batch norm cancels the bias before it, whose gradient is then pure rounding, which Adam magnifies.
    for name in ("encoder$$$0.bias", "1.running_mean") if BUFFERS else ():
        del state[name], expected[name]
    torch.testing.assert_close(state, expected, rtol=1e-3, atol=1e-3)
    return svi


@pytest.mark.parametrize("name", TRACEABLE)
def test_replay_trains_like_pyro(name):
    assert assert_trains_like_pyro(TRACEABLE[name]).mode == "replayed"


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_what_cannot_be_replayed_runs_eagerly_and_says_why_once(name):
    build, reason = UNTRACEABLE[name]
    with pytest.warns(EagerWarning, match=reason) as caught:
        assert assert_trains_like_pyro(build).mode == "eager"
    assert sum(warning.category is EagerWarning for warning in caught) == 1


def test_a_change_that_no_watch_sees_is_caught_within_the_interval():
    model, guide, loss, arguments = annealed(np.array, 140)
    svi = ppdeep.SVI(model, guide, pyro.optim.Adam({}), loss)
    with pytest.warns(EagerWarning, match="changed since"):
        for step in range(140 + CHECK_INTERVAL):
            svi.step(*arguments(step))
            if not svi.trace:
                break


@pytest.mark.parametrize(
    "optim",
    [
        lambda: pyro.optim.ClippedAdam({"lr": 0.05, "clip_norm": 0.5, "lrd": 0.95, "weight_decay": 0.1}),
        lambda: pyro.optim.AdamW({"lr": 0.05, "weight_decay": 0.3}),
        lambda: pyro.optim.Adam({"lr": 0.05}, {"clip_norm": 0.1}),
        lambda: pyro.optim.Adam(lambda name: {"lr": 0.1 if "locs" in name else 0.01}),
        lambda: pyro.optim.SGD({"lr": 1e-3, "momentum": 0.5}),
    ],
)
def test_optimisers_step_as_in_pyro(optim):
    assert_trains_like_pyro(TRACEABLE["AutoNormal"], optim=optim)


def test_trace_false_stays_eager():
    assert assert_trains_like_pyro(vae, trace=False).mode == "eager"


def test_compiled_step_trains_like_pyro():
    assert assert_trains_like_pyro(vae, compile=True).mode == "compiled"


def test_onednn_products_train_like_pyro(monkeypatch):
    monkeypatch.setattr(products, "_WIDE", True)
    svi = assert_trains_like_pyro(lambda: vae(width=128, rows=128), steps=6)
    assert "mkldnn" in str(next(iter(svi._recordings.values())).nodes)


def test_bfloat16_products_stay_close():
    _, expected, _ = train(ppdeep.SVI, lambda: vae(width=128, rows=128), 6)
    _, losses, _ = train(ppdeep.SVI, lambda: vae(width=128, rows=128), 6, precision="bfloat16")
    assert not torch.equal(losses, expected)
    torch.testing.assert_close(losses, expected, rtol=1e-2, atol=0)


def test_a_cleared_store_trains_the_new_parameters():
    model, guide, loss, arguments = coin()
    svi = ppdeep.SVI(model, guide, pyro.optim.Adam({"lr": 0.1}), loss)
    for _ in range(20):
        svi.step(*arguments(0))
    pyro.clear_param_store()
    svi.step(*arguments(0))
    assert abs(pyro.param("gap").item() - 1) == pytest.approx(0.1, rel=1e-3)


def test_handlers_around_a_step_are_obeyed():
    model, guide, loss, arguments = TRACEABLE["AutoDelta"]()
    svi = ppdeep.SVI(model, guide, pyro.optim.Adam({"lr": 0.0}), loss)
    plain = [svi.step(*arguments(0)) for _ in range(12)][-1]
    with poutine.scale(scale=2.0):
        assert svi.step(*arguments(0)) == pytest.approx(2 * plain)


def test_nan_loss_warns():
    model, guide, loss, (x,) = *TRACEABLE["AutoDelta"]()[:3], (torch.randn(5),)
    svi = ppdeep.SVI(model, guide, pyro.optim.Adam({}), loss)
    for _ in range(10):
        svi.step(x)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        svi.step(x * torch.nan)
    assert "NaN" in str(caught[-1].message)


def test_without_a_compiler_the_recording_runs_as_it_is(tmp_path):
    program = """
import pyro, torch, ppdeep
model = ppdeep.DLGM(3)
svi = ppdeep.SVI(model.model, model.guide, pyro.optim.Adam({"lr": 0.01}), ppdeep.infer.ELBO(), compile=True)
x = torch.randn(50, 3) + 2
losses = [svi.step(x) for _ in range(30)]
print(svi.mode, losses[-1] < losses[0] / 2)
"""
    settings = {"CXX": str(tmp_path / "none"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.stdout.split() == ["replayed", "True"], done.stderr


@pytest.mark.cuda
@pytest.mark.parametrize("compile", [False, True])
def test_cuda_graph_trains_like_the_plain_replay(compile):
    with torch.device("cuda"):
        _, expected, _ = train(ppdeep.SVI, vae, 200, cuda_graph=False)
        svi, losses, _ = train(ppdeep.SVI, vae, 200, compile=compile)
    assert svi.on_cuda_graph
    assert losses[-60:].mean().item() == pytest.approx(expected[-60:].mean().item(), rel=0.03)


def test_a_program_that_counts_its_own_steps_runs_eagerly():
    def build():
        count = {"steps": 0}

        def body(x, loc):
            count["steps"] += 1
            observe(x + 5 * (count["steps"] > 20), loc)

        return around(body)()

    with pytest.warns(EagerWarning, match="step count"):
        assert_trains_like_pyro(build)


@pytest.mark.parametrize("change", ["attribute", "thaw"])
def test_a_change_is_seen_at_once_in_a_program_with_many_parameters(change):
    class Program(nn.Module):
        def __init__(self):
            super().__init__()
            self.target, self.late = None, nn.Parameter(torch.zeros(()), requires_grad=False)

        def forward(self):
            loc = sum(pyro.param(f"p{i}", torch.zeros(())) for i in range(90)) + self.late
            if self.late.requires_grad:
                pyro.param("late", self.late)
            observe(torch.full((1,), self.target or 1.0), loc)

    program = Program()
    svi = ppdeep.SVI(program, lambda: None, pyro.optim.SGD({"lr": 1e-4}), Trace_ELBO())
    for _ in range(10):
        svi.step()
    if change == "thaw":
        program.late.requires_grad_()
        svi.step()
        assert program.late != 0
    else:
        program.target = 100.0
        with pytest.warns(EagerWarning):
            assert svi.step() > 1000


def test_a_distribution_built_beforehand_is_replayed():
    prior = dist.Normal(0.0, 1.0, validate_args=True)
    svi = ppdeep.SVI(
        lambda: pyro.sample("x", prior, obs=pyro.param("x0", torch.tensor(2.0))),
        lambda: None,
        pyro.optim.Adam({"lr": 0.1}),
        pyro.infer.Trace_ELBO(),
    )
    losses = [svi.step() for _ in range(10)]
    assert svi.mode == "replayed" and losses[-1] < losses[0] - 1


def test_the_epochs_of_a_fit_set_off_no_checks(monkeypatch):
    check, calls = ppdeep.SVI._check, []
    monkeypatch.setattr(ppdeep.SVI, "_check", lambda *args: calls.append(1) or check(*args))
    ppdeep.DLGM(2, hidden_dims=4).fit(torch.randn(20, 2), epochs=120)
    assert len(calls) == 8  # steps 4 to 8, 16, 32 and 64
