"""Make a recorded graph fast: drop idle operators, pick product kernels, compile."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ppdeep import products
from ppdeep.infer.graph import Graph

aten = torch.ops.aten
Runner = Callable[..., Sequence[Tensor]]

_ALIASES = (aten.detach.default, aten.alias.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.expand.default)
# Operators whose method takes the same positional arguments.
_METHODS = frozenset(
    ("add", "addmm", "bmm", "div", "exp", "expand", "log", "mm", "mul", "neg", "permute", "pow", "select")
    + ("sigmoid", "sqrt", "sub", "sum", "t", "transpose", "tril", "unsqueeze", "view", "abs", "clamp")
)
_IN_PLACE = frozenset(("abs", "add", "clamp", "div", "exp", "log", "mul", "neg", "sigmoid", "sqrt", "sub"))


def simplify(graph: Graph, *, bfloat16: bool) -> fx.GraphModule:
    """A copy of the graph without no-ops, and with its large products on the best kernel."""
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph.module.graph, {}))
    # An in-place change of shape would reach the original through a dropped alias.
    shapes_hold = not any(torch.Tag.inplace_view in getattr(node.target, "tags", ()) for node in copy.nodes)
    for node in list(copy.nodes):
        with copy.inserting_before(node):
            better = _product(node, bfloat16) or (_source(node) if shapes_hold else None)
        if better is not None:
            better.meta.setdefault("val", node.meta.get("val"))
            node.replace_all_uses_with(better)
            copy.erase_node(node)
    module = fx.GraphModule(torch.nn.Module(), copy)
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def _source(node: Any) -> fx.Node | None:
    """The earlier node that this one merely repeats."""
    if node.target in _ALIASES:
        return node.args[0]
    if node.target in _RESHAPES and node.meta["val"].shape == node.args[0].meta["val"].shape:
        return node.args[0]
    if node.target is aten.t.default and node.args[0].target is aten.t.default:
        return node.args[0].args[0]
    return None


def _product(node: Any, bfloat16: bool) -> fx.Node | None:
    if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
        return None
    *biases, left, right = node.args
    a, b = left.meta["val"], right.meta["val"]
    if a.dtype != torch.float32 or not products.is_large(a.shape[0], *b.shape):
        return None
    if biases and biases[0].meta["val"].shape != b.shape[1:]:
        return None
    call = node.graph.call_function
    if bfloat16 and min(*a.shape, b.shape[1]) >= 64:
        halves = tuple(_as_bfloat16(factor) for factor in (left, right))
        product = call(aten._to_copy.default, (call(aten.mm.default, halves),), {"dtype": torch.float32})
        return call(aten.add_.Tensor, (product, biases[0])) if biases else product
    if not products.suits_onednn(a):
        return None
    weight = call(aten.t.default, (right,))
    if not (b.is_contiguous() or b.t().is_contiguous()):
        weight = call(aten.clone.default, (weight,), {"memory_format": torch.contiguous_format})
    arguments: tuple = (left, weight, biases[0] if biases else None, "none", [], "")
    return call(torch.ops.mkldnn._linear_pointwise.default, arguments)


def _as_bfloat16(node: Any) -> fx.Node:
    return node.graph.call_function(aten._to_copy.default, (node,), {"dtype": torch.bfloat16})


def _is_spare(node: Any) -> bool:
    """Whether a node owns its memory, and has one reader."""
    results: Any = getattr(getattr(node.target, "_schema", None), "returns", ())
    owns = (
        len(results) == 1 and results[0].alias_info is None and node.target is not aten._unsafe_view.default
    )
    return owns and len(node.users) == 1


def _laid_out_alike(*nodes: Any) -> bool:
    first, second = (node.meta.get("val") for node in nodes)
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return False
    return all(getattr(first, key) == getattr(second, key) for key in ("shape", "dtype", "device")) and (
        first.stride() == second.stride()
    )


def interpret(module: fx.GraphModule) -> Runner:
    """The graph without a compiler. A tensor's methods are called in a third of the time of ``torch.ops``."""
    copy = fx.Graph()
    copy.output(copy.graph_copy(module.graph, {}))
    spare = {node for node in copy.nodes if _is_spare(node)}
    for node in copy.nodes:
        name = getattr(node.target, "_opname", None)
        if name in _METHODS and not node.kwargs and isinstance(node.args[0], fx.Node):
            # Writing over a result that nothing else reads keeps the step's memory in the cache.
            overwrites = name in _IN_PLACE and node.args[0] in spare and _laid_out_alike(node, node.args[0])
            node.op, node.target = "call_method", name + "_" * overwrites
    return torch.inference_mode()(fx.GraphModule(torch.nn.Module(), copy).forward)


def steps_to_repay(module: fx.GraphModule) -> float:
    """How many calls it takes for compiling to pay for itself.

    Counted from the graph, not from a clock, so that a seeded run compiles at the same step every time.
    """
    calls: list[Any] = [node for node in module.graph.nodes if node.op == "call_function"]
    pointwise = [node for node in calls if torch.Tag.pointwise in getattr(node.target, "tags", ())]
    cells = sum(node.meta["val"].numel() for node in pointwise if isinstance(node.meta.get("val"), Tensor))
    seconds_to_compile = 10 + 0.025 * len(calls)
    on_gpu = any(getattr(node.meta.get("val"), "is_cuda", False) for node in calls)
    seconds_saved = 1e-6 * len(calls) + 3e-12 * cells if on_gpu else 5e-6 * len(calls) + 2e-10 * cells
    return seconds_to_compile / max(seconds_saved, 1e-9)


def compile_graph(module: fx.GraphModule, inputs: Sequence[Tensor]) -> Runner:
    from torch._inductor import compile as inductor

    # Torch's own random kernels keep the compiled step on the eager program's random stream.
    options = {"fallback_random": True, "size_asserts": False}
    return inductor(module, [tensor.detach() for tensor in inputs], options)  # type: ignore[return-value]
