"""Inputs that break other libraries, in every family that they can reach. The contract suite has the rest."""

import numpy as np
import pytest
import torch
from families import BITS, CASES, OTHERS, REAL, SUPERVISED, among, assert_same, every_family, fitted, outputs
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ppdeep
from ppdeep.nn import GPLayer

gp_families = among(CASES | SUPERVISED, lambda case: "num_inducing" in case.options)
densities = among(CASES | SUPERVISED)


def assert_finite(model):
    assert all(np.isfinite(result).all() for result in outputs(model))


@gp_families
def test_crowded_inducing_points(case):
    model = case.family.from_data(*case.arrays(), **case.options | {"num_inducing": 16})
    for layer in (module for module in model.modules() if isinstance(module, GPLayer)):
        layer.inducing_points.data.uniform_(0, 1e-4)
    assert_finite(model.fit(*case.arrays(), epochs=3, seed=0))


@pytest.mark.parametrize("kernel", ["matern12", "matern52"])
@gp_families
def test_duplicates_and_fewer_distinct_rows_than_inducing_points(case, kernel):
    assert_finite(
        case.make(kernel=kernel).fit(*case.arrays(lambda x: np.tile(x[:3], (9, 1))), epochs=8, seed=0)
    )


@among(CASES | OTHERS, lambda case: case.likelihoods[0] == "gaussian")
def test_a_grid_far_from_zero_gives_the_same_fit(case):
    t = np.linspace(0, 1, 65)
    grid = np.stack([t, t**2], 1)
    near, far = (
        case.make().fit(*case.arrays(lambda _, x=x: x), epochs=4, seed=0) for x in (grid, grid + 500)
    )
    np.testing.assert_allclose(far.history["loss"], near.history["loss"], rtol=2e-3, atol=2e-3)


@gp_families
def test_noise_free_data_leaves_no_negative_variance_at_the_inducing_points(case):
    t = np.linspace(-1, 1, 8)
    model = case.make().fit(*case.arrays(lambda _: np.stack([t, t], 1)), epochs=40, seed=0)
    for layer in (module for module in model.modules() if isinstance(module, GPLayer)):
        variance = layer.marginal().moments(layer.inducing_points)[1]
        assert (variance > 0).all() and torch.autograd.grad(variance.sqrt().sum(), layer.inducing_points)[
            0
        ].isfinite().all()


class Largest(TorchDispatchMode):
    cells = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.cells = max(
            [
                self.cells,
                *(t.untyped_storage().nbytes() // 4 for t in tree_leaves(result) if torch.is_tensor(t)),
            ]
        )
        return result


@among(CASES | SUPERVISED, lambda case: case.family is not ppdeep.GPLVM)
def test_many_rows_take_bounded_memory_and_keep_no_graph(case):
    model, sizes = fitted(case), []
    for count in (12_000, 24_000):
        rows = case.arrays(lambda x, count=count: torch.tensor(np.resize(x, (count, x.shape[1]))))
        with Largest() as largest:
            values = model.log_density(*rows, num_samples=16).values
        sizes.append(largest.cells)
    assert sizes[1] <= max(sizes[0], 2**22) * 1.01 and not values.requires_grad and values.isfinite().all()


@densities
def test_uneven_batches_average_to_the_full_loss(case):
    model, batch = fitted(case), case.arrays(lambda x: torch.tensor(x[:10]))
    loss = ppdeep.infer.VIMCO(2000) if case.likelihoods[0] == "bernoulli" else ppdeep.infer.ELBO(2000)
    with torch.no_grad():
        parts = [
            loss(model.model, model.guide, *part, num_data=10) * len(part[0]) / 10
            for part in zip(*(array.split(4) for array in batch), strict=True)
        ]
        assert sum(parts).item() == pytest.approx(loss(model.model, model.guide, *batch).item(), abs=0.5)


@every_family
def test_a_read_only_strided_array_is_a_plain_one_and_stays_unchanged(case):
    def awkward(x):
        held = np.repeat(x, 2, 1)[:, ::2]
        held.flags.writeable = False
        return held

    assert_same(*(outputs(case.make().fit(*case.arrays(c), epochs=1, seed=0)) for c in (awkward, np.array)))


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(list(CASES.values())),
    st.sampled_from([2, 3, 17, 129]),
    st.sampled_from([(1,), (2,), (5,), (2, 3)]),
    st.sampled_from(["float32", "float64", "int64", "uint8", "bool"]),
    st.integers(-9, 12),
    st.sampled_from([0.0, 0.2, 0.9]),
)
def test_any_shape_type_scale_and_holes_give_finite_answers(case, rows, shape, dtype, power, share):
    random = np.random.default_rng(rows)
    x = np.resize(BITS if case.likelihoods[0] == "bernoulli" else REAL, (rows, *shape)).astype(dtype)
    if dtype.startswith("float"):
        x *= 1 if case.likelihoods[0] == "bernoulli" else 10.0**power
        x[1:][random.random(x[1:].shape) < share * ("holes" not in case.lacks)] = np.nan
    before = x.copy()
    model = case.family.from_data(x, **case.options).fit(x, epochs=2, seed=0)
    results = [model.log_density(x[:3], num_samples=8).values, model.transform(x[:3]), model.sample(2)]
    results += [] if "impute" in case.lacks else [model.impute(x[:3], num_particles=8)]
    assert all(np.isfinite(result).all() for result in results) and results[2].shape == (2, *shape)
    np.testing.assert_array_equal(x, before)
