"""Files that were edited and given a new checksum: each opens, or gets a ValueError that names it."""

import json
import sys
from pathlib import Path

import pyro.distributions as dist
import pytest
import safetensors.torch
import torch
from families import assert_same, weights
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from saved_models import FIXTURES

import ppdeep
from ppdeep import files
from ppdeep.allowance import Allowance, Exceeded
from ppdeep.parts import REGISTRY

FOLDER = FIXTURES / "format1"
SOURCES = sorted(FOLDER.glob("*.ppdeep"))
HUGE = 10**9

fuzz = settings(
    max_examples=200, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


@pytest.fixture(autouse=True)
def little_memory():
    """An allocation that the loader lets through must fail the test, and not the machine."""
    if sys.platform != "linux":
        pytest.skip("needs a limit on the address space")
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "altered"


def opened(source):
    """The JSON tree and the tensors, apart."""
    with safetensors.safe_open(source, "pt") as file:
        return json.loads(file.metadata()["tree"]), {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118


def seal(path, tree, tensors):
    text = tree if isinstance(tree, str) else json.dumps(tree)
    header = {"ppdeep": "1", "tree": text, "sha256": files.digest(text, tensors)}
    path.write_bytes(safetensors.torch.save(tensors, header))


def places(node):
    """Each (container, key) in a tree."""
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def refusal(path, into=None):
    """The error's text, or None if the file opens as a model."""
    try:
        model = ppdeep.load(path, into)
    except ValueError as error:
        assert str(path) in str(error) and len(str(error)) < 800
        cause = repr(error.__cause__)
        assert "MemoryError" not in cause and "allocate" not in cause
        return str(error)
    assert isinstance(model, ppdeep.models.estimator.Estimator)
    return None


scalars = st.sampled_from(
    [None, True, 0, -1, 1, 2, 7, HUGE, 2**70, 0.5, 1e300, float("nan"), "", "gp", "float64", "os.system"]
)
classes = st.sampled_from(
    [("part", name) for name in REGISTRY] + [("distribution", "Normal"), ("own", "Net")]
)
values = st.recursive(
    scalars | st.just({"$tensor": "0"}),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.builds(
            lambda kind, arguments: {kind[0]: kind[1], "arguments": arguments},
            classes,
            st.dictionaries(st.sampled_from(["dim", "name", "distribution", "members"]), inner, max_size=2),
        )
    ),
    max_leaves=4,
)


@fuzz
@given(source=st.sampled_from(SOURCES), data=st.data())
def test_any_edit_of_the_tree(path, source, data):
    tree, tensors = opened(source)
    for _ in range(data.draw(st.integers(1, 2))):
        part = data.draw(st.sampled_from(["recipe", "recipe", "formats", "history", "weights", None]))
        found = list(places(tree.get(part))) or [(tree, key) for key in tree]
        node, key = found[data.draw(st.integers(0, len(found) - 1))]
        if data.draw(st.integers(0, 3)):
            node[key] = json.loads(json.dumps(data.draw(values)))
        else:
            del node[key]
    seal(path, tree, tensors)
    if refusal(path) is None:  # an edit may be harmless, but never costs a weight
        assert len(ppdeep.load(path).state_dict()) == len(opened(source)[0]["weights"])


@fuzz
@given(source=st.sampled_from(SOURCES), data=st.data())
def test_any_cut_or_changed_byte(path, source, data):
    content = bytearray(source.read_bytes())
    position = data.draw(st.integers(0, len(content) - 1))
    if data.draw(st.booleans()):
        del content[position:]
    else:
        content[position] ^= data.draw(st.integers(1, 255))
    path.write_bytes(content)
    if refusal(path) is None:  # the header's padding, which means nothing
        assert_same(weights(ppdeep.load(path)), weights(ppdeep.load(source)))


def sized_parts():
    flow, mixture = ppdeep.nn.FlowGuide(1, 4), ppdeep.nn.MixturePrior(2)
    yield ppdeep.DLGM(2, 2, likelihood=ppdeep.nn.GreyLevels(4), prior=mixture, guide=flow, hidden_dims=4)
    yield ppdeep.DeepGP(1, num_inducing=2, latent_inputs=1, shared_kernel=False)
    yield ppdeep.DBN(2, (2, 2), num_classes=2)


def test_no_size_in_a_recipe_is_allocated(path, tmp_path):
    made = []
    for model in sized_parts():
        made.append(tmp_path / type(model).__name__)
        model.save(made[-1])
    for source in SOURCES + made:
        tree, tensors = opened(source)
        for node, key in places(tree["recipe"]):
            if type(size := node[key]) is int:
                node[key] = HUGE
                seal(path, tree, tensors)
                # These two shape no tensor, unless the DLGM has GP layers.
                assert refusal(path) or key in ("num_inducing", "levels"), (source.name, key)
                node[key] = size


def edited(path, name, change):
    tree, tensors = opened(FOLDER / f"{name}.ppdeep")
    change(tree, tree["recipe"]["arguments"], tensors)
    seal(path, tree, tensors)
    return path


def nested(count):
    part = None
    for _ in range(count):
        part = {"part": "GivenPrior", "arguments": {"distribution": part}}
    return part


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("DDM", lambda tree, given, _: given.update(depth=10**7), "far larger"),
        ("DLGM", lambda tree, given, _: given.update(dim=HUGE), "far larger"),
        ("DLGM", lambda tree, given, _: given.update(latent_dims=[1] * 10**4), "far larger"),
        ("DLGM", lambda tree, given, _: given.update(dim=4), "do not fit its arguments at 'encoder"),
        ("DLGM", lambda tree, given, _: given.update(prior=nested(25)), "cannot hold another"),
        ("DLGM", lambda tree, given, _: given.update(prior=nested(40)), "64 levels"),
        ("DLGM", lambda tree, given, _: given.update(dropout=0.1), "no argument 'dropout' of DLGM.*Upgrade"),
        ("DLGM", lambda tree, *_: tree.update(recipe={"part": "Gaussian", "arguments": {}}), "'recipe'"),
        ("DLGM", lambda tree, *_: tree.pop("history"), "'history' is missing"),
        ("DLGM", lambda tree, *_: tree["formats"][0].update(dtype="hub"), "'dtype'"),
        ("DLGM", lambda tree, *_: tree["weights"].update(again={"$tensor": "0"}), "cannot be read"),
        ("RBM", lambda tree, _, tensors: tensors.update({"2": tensors["2"].long()}), "do not fit"),
    ],
)
def test_the_error_says_what_is_wrong(path, name, change, message):
    with pytest.raises(ValueError, match=message):
        ppdeep.load(edited(path, name, change))


@pytest.mark.parametrize("text", ["[" * 10**5 + "]" * 10**5, "[]", "{", "9" * 10**4, "{}"], ids=len)
def test_a_tree_that_is_no_model(path, text):
    seal(path, text, {})
    assert refusal(path)


def test_a_distribution_that_broadcasts_to_a_huge_one(path):
    ppdeep.DLGM(2, 2, prior=dist.Normal(0.0, 1.0)).save(path)
    tree = files.read(path)
    wide = {"loc": torch.zeros(10**5, 1), "scale": torch.ones(10**5)}
    tree["recipe"]["arguments"]["prior"]["arguments"] = wide
    files.write(path, tree)
    assert refusal(path)


@pytest.mark.parametrize(
    "change",
    [
        lambda tree, given, _: given.update(num_rows=HUGE),
        lambda tree, given, _: given.update(num_rows=5),
        lambda tree, given, _: given.update(guide="unheard_of"),
        lambda tree, *_: tree["history"].update(records=7),
    ],
)
def test_a_refused_file_leaves_the_model_that_it_was_to_go_into(path, change):
    model = ppdeep.GPLVM(3, 1, num_inducing=6)
    before, arguments = weights(model), dict(model.arguments)
    assert refusal(edited(path, "GPLVM", change), model)
    assert_same(weights(model), before)
    assert model.arguments == arguments and not model.formats


@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.eye(len(x)),
        lambda x: x[:, None] * x,
        lambda x: x[:, None] @ x[None],
        lambda x: x.expand(len(x), -1).contiguous(),
        lambda x: x.repeat(len(x)),
        lambda x: [x.repeat(100) for _ in range(100)],
    ],
)
def test_an_allowance_stops_an_operator_before_it_runs(make):
    x = torch.ones(10**5)
    with pytest.raises(Exceeded), Allowance([x]):
        make(x)


def test_an_allowance_gets_back_what_is_freed():
    with Allowance([]):
        assert sum(len(torch.empty(10**6)) for _ in range(1000)) == 10**9


@pytest.mark.parametrize(
    "make",
    [
        lambda: ppdeep.DDM(2, depth=100, hidden_dim=2),
        lambda: ppdeep.GPLVM(12288, 2, num_inducing=4, guide="point"),
        lambda: ppdeep.DLGM(50, 1, likelihood=ppdeep.nn.Categorical(1000), hidden_dims=()),
    ],
)
def test_deep_and_wide_models_are_within_their_allowance(path, make):
    (model := make()).save(path)
    assert_same(weights(ppdeep.load(path)), weights(model))
