"""The training loop, on a user's own program."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from torch.utils.data import DataLoader, TensorDataset

import ppdeep
from ppdeep.infer import DivergenceError

X = np.random.default_rng(0).normal(2.0, 1.0, 200).astype("float32")


def model(x, num_data=None):
    loc = pyro.sample("loc", dist.Normal(0.0, 0.1))
    with pyro.plate("rows", len(x)), pyro.poutine.scale(scale=(num_data or len(x)) / len(x)):
        pyro.sample("obs", dist.Normal(loc, 1.0), obs=x)


def point(x):
    with pyro.plate("rows", len(x)):
        pyro.sample("obs", dist.Normal(pyro.param("loc", torch.tensor(0.0)), 1.0), obs=x)


def nothing(x):
    pass


@pytest.mark.parametrize("source", ["array", "tensor", "memmap", "loader"])
def test_minibatches_reach_the_conjugate_posterior(source, tmp_path):
    np.save(tmp_path / "x.npy", X)
    data = {
        "array": X,
        "tensor": torch.tensor(X),
        "memmap": np.load(tmp_path / "x.npy", mmap_mode="r"),
        "loader": DataLoader(TensorDataset(torch.tensor(X)), batch_size=64, shuffle=True),
    }[source]
    guide = AutoNormal(model)
    history = ppdeep.fit(
        model, guide, data, epochs=200, batch_size=64, optimizer=ppdeep.infer.adam(0.03), seed=0
    )
    assert guide.locs.loc.item() == pytest.approx(X.sum() / 300, abs=0.03)
    assert guide.scales.loc.item() == pytest.approx(300**-0.5, rel=0.25)
    assert (len(history), history.stopped, history["step"][-1]) == (200, "epochs", 800)


def test_without_a_budget_it_stops_by_itself():
    assert ppdeep.fit(point, nothing, X).stopped == "converged"
    assert pyro.param("loc").item() == pytest.approx(X.mean(), abs=0.01)


def test_the_best_validated_state_is_kept():
    # Training pulls the location from 0 to 2, past the validation data's optimum at 1.
    history = ppdeep.fit(point, nothing, X, validation=X - X.mean() + 1, optimizer=ppdeep.infer.adam(0.002))
    assert pyro.param("loc").item() == pytest.approx(1.0, abs=0.06)
    assert history.best_epoch < len(history)
    assert history.to_frame().set_index("epoch")["validation"].idxmin() == history.best_epoch


def test_time_budget_ends_the_fit():
    assert ppdeep.fit(point, nothing, X, max_time=0.3).stopped == "max_time"


def test_a_schedule_scales_the_learning_rate():
    optimizer = pyro.optim.SGD({"lr": 1e-3})
    ppdeep.fit(
        point, nothing, X, epochs=3, optimizer=optimizer, schedule=lambda step, spent: 0.5 * (step == 1)
    )
    assert pyro.param("loc").item() == pytest.approx(0.5e-3 * X.sum(), rel=1e-4)


def test_progress_bar(capsys):
    ppdeep.fit(point, nothing, X, epochs=3, progress=True)
    assert "3/3" in capsys.readouterr().err


def test_minibatches_of_an_unscaled_model_with_globals_are_refused():
    def unscaled(x):
        model(x)

    with pytest.raises(ValueError, match="'loc' is shared by all rows"):
        ppdeep.fit(unscaled, AutoNormal(unscaled), X, batch_size=20, epochs=1)


def interrupt_at(last):
    def schedule(step, spent):
        if step == last:
            raise KeyboardInterrupt
        return 1 - spent

    return schedule


def test_a_checkpoint_resumes_exactly(tmp_path):
    def run(stop=None, **options):
        pyro.clear_param_store()
        guide = AutoNormal(model)
        settings = {
            "epochs": 30,
            "batch_size": 32,
            "validation": 0.2,
            "schedule": interrupt_at(stop),
            "seed": 3,
        }
        return guide, ppdeep.fit(model, guide, X, **settings, **options)

    guide, history = run()
    with pytest.raises(KeyboardInterrupt):
        run(120, checkpoint=tmp_path / "fit")
    assert 0 < ppdeep.files.read(tmp_path / "fit")["run"]["counters"]["epoch"] < 30
    resumed, resumed_history = run(checkpoint=tmp_path / "fit")
    torch.testing.assert_close(resumed.state_dict(), guide.state_dict(), rtol=0, atol=0)
    assert resumed_history["loss"] == history["loss"]
    with pytest.raises(ValueError, match="no checkpoint of a fit on this data"):
        ppdeep.fit(model, guide, X + 1, epochs=1, checkpoint=tmp_path / "fit")


def test_divergence_names_the_site_and_keeps_a_finite_state():
    with pytest.raises(DivergenceError, match=r"step \d+.*site 'obs'"):
        ppdeep.fit(point, nothing, X, epochs=100, optimizer=pyro.optim.SGD({"lr": 1e3}))
    assert pyro.param("loc").item() == 0


def test_unseeded_fits_get_fresh_noise():
    def loss():
        pyro.clear_param_store()
        return ppdeep.fit(model, AutoNormal(model), X, epochs=1)["loss"]

    assert loss() != loss()


def test_programs_that_cannot_take_minibatches_are_refused():
    def local(x, num_data=None):
        with pyro.plate("rows", len(x)):
            pyro.sample("obs", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=x)

    def plateless(x):
        pyro.sample(
            "obs",
            dist.Normal(pyro.sample("loc", dist.Normal(0.0, 1.0)), 1.0).expand(x.shape).to_event(1),
            obs=x,
        )

    with pytest.raises(ValueError, match="all rows at once"):
        ppdeep.fit(local, AutoNormal(local), X, batch_size=100, epochs=1)
    with pytest.raises(ValueError, match="'loc' is shared"):
        ppdeep.fit(plateless, AutoNormal(plateless), X, batch_size=100, epochs=1)


@pytest.mark.parametrize("program", [model, lambda x: model(x), lambda x: model(x, 200)])
def test_validation_scores_the_held_out_rows_alone(program):
    def guide(x, num_data=None):
        pyro.sample("loc", dist.Delta(pyro.param("at", torch.tensor(2.0))))

    history = ppdeep.fit(program, guide, X, validation=X[:10], epochs=1, optimizer=ppdeep.infer.adam(0.0))
    assert history["validation"][0] == pytest.approx(
        -dist.Normal(2.0, 1.0).log_prob(torch.tensor(X[:10])).mean()
    )


def test_validation_that_is_never_finite_is_an_error():
    with pytest.raises(ValueError, match="validation score is not finite"):
        ppdeep.fit(point, nothing, X, validation=np.float32([1e30]), epochs=2)


def test_validation_leaves_a_closures_batch_norm_alone_and_no_batch_has_one_row():
    norm = torch.nn.BatchNorm1d(1)

    def program(x):
        with pyro.plate("rows", len(x)):
            pyro.sample("obs", dist.Normal(pyro.module("norm", norm)(x[:, None])[:, 0], 1.0), obs=x)

    ppdeep.fit(program, nothing, X[:129], validation=X + 100, batch_size=64, epochs=3)
    assert norm.running_mean.item() < 3


def test_a_loaders_checkpoint_knows_its_data(tmp_path):
    def run(x):
        loader = DataLoader(torch.tensor(x), batch_size=50, shuffle=True)
        return ppdeep.fit(point, nothing, loader, epochs=2, checkpoint=tmp_path / "fit")

    assert run(X)["loss"] == run(X)["loss"]
    with pytest.raises(ValueError, match="no checkpoint"):
        run(X + 100)


def test_a_second_module_of_the_same_name_is_trained_too():
    x, nets = torch.randn(50, 1), [torch.nn.Linear(1, 1) for _ in range(2)]
    for net in nets:

        def model(x, net=net):
            pyro.sample("y", dist.Normal(pyro.module("net", net)(x), 1.0).to_event(2), obs=3 * x)

        ppdeep.fit(model, lambda x: None, x, epochs=300, optimizer=ppdeep.infer.adam(0.1))
    assert [net.weight.item() for net in nets] == pytest.approx([3, 3], abs=0.05)


def test_slow_and_endless_progress_does_not_keep_a_fit_running():
    plateau, step = ppdeep.infer.schedule.Plateau(), 0
    while not plateau.converged:
        step += 50
        plateau.observe(-1e-5 * step, step, 300, num_rows=150)
    assert step < 2000
