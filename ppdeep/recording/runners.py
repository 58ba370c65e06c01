"""Two ways to run a recorded graph: as lean Python, or compiled."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ppdeep.recording.graph import layout_of
from ppdeep.recording.rewrite import IN_PLACE, copied, is_pure, is_spare

aten = torch.ops.aten
Runner = Callable[..., Sequence[Tensor]]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ARITHMETIC = _names("add sub mul div add_ sub_ mul_ div_")
# Operators whose method, or function, takes the same arguments, and is called in a third of their time.
_METHODS = (
    _ARITHMETIC
    | IN_PLACE
    | _names("addcmul bmm clamp_ clone copy_ diagonal exp_ expand ge le logsumexp lt_ mean mm mv new_empty")
    | _names(
        "normal_ permute pow select split_with_sizes squeeze sum t transpose tril triu uniform_ unsqueeze view"
    )
)
_FUNCTIONS = _names("cat rand_like stack where")
_OF_THE_SHAPE = _names("new_full new_ones new_zeros ones_like zeros_like")


def interpret(graph: fx.Graph, fixed: Sequence[Tensor] = ()) -> Runner:
    """The graph as a Python function, with all that is the same in each call worked out beforehand.

    Args:
        fixed: the last inputs, if they will never change. The function still takes them.
    """
    graph, holder = copied(graph), torch.nn.Module()

    def constant(value: Tensor, before: fx.Node) -> fx.Node:
        setattr(holder, name := f"constant_{len(vars(holder))}", value)
        with graph.inserting_before(before):
            return graph.create_node("get_attr", name)

    for node, value in _worked_out(graph, fixed).items():
        node.replace_all_uses_with(constant(value, node), propagate_meta=True)
        graph.erase_node(node)
    spare = {node for node in graph.nodes if is_spare(node)}
    for node in graph.nodes:
        name, own = getattr(node.target, "_opname", None), layout_of(node)
        if (
            own
            and name in _ARITHMETIC
            and len(node.args) == 2
            and _is_plain_number(node.args[1], node.args[0])
        ):
            # Torch would wrap the number in a tensor at each call.
            node.update_arg(1, constant(torch.tensor(node.args[1], dtype=own.dtype, device="cpu"), node))
        if name in ("add", "mul") and not node.kwargs and len(node.args) == 2 and node.args[1] in spare:
            first, second = node.args
            if own == layout_of(second) == layout_of(first) and first not in spare:
                node.args = second, first
        if name in _FUNCTIONS and "out" not in node.kwargs:
            node.target = getattr(torch, name)
        elif name in _METHODS and isinstance(node.args[0], fx.Node) and "out" not in node.kwargs:
            # Writing over a result that nothing else reads keeps the step's memory in the cache.
            overwrites = name in IN_PLACE and node.args[0] in spare and own and own == layout_of(node.args[0])
            overwrites = overwrites and not (name == "addmm" and node.args[0] in node.args[1:])
            node.op, node.target = "call_method", name + "_" * bool(overwrites)
    scope = dict((code := graph.python_code("self")).globals)
    exec(code.src, scope)
    return torch.inference_mode()(scope["forward"].__get__(holder))


@torch.no_grad()
def _worked_out(graph: fx.Graph, fixed: Sequence[Tensor]) -> dict[fx.Node, Tensor]:
    """The value of each constant node that a varying one reads. The other constant nodes are erased."""
    inputs = graph.find_nodes(op="placeholder")
    known = dict(zip(inputs[len(inputs) - len(fixed) :], fixed, strict=True))
    for node in filter(is_pure, graph.nodes):
        given = known
        if getattr(node.target, "_opname", None) in _OF_THE_SHAPE and (like := layout_of(node.args[0])):
            given = {node.args[0]: torch.empty_strided(*like[:2], dtype=like.dtype, device=like.device)}
        if all(part in given for part in node.all_input_nodes):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), given.__getitem__)
            known[node] = node.target(*args, **kwargs)
    for node in reversed(list(known)):
        if node.op == "placeholder" or not node.users:
            del known[node]
        if node.op != "placeholder" and not node.users:
            graph.erase_node(node)
        elif node.op != "placeholder":
            node.args, node.kwargs = (), {}
    return known


def _is_plain_number(number: Any, other: Any) -> bool:
    like = layout_of(other)
    is_float = like is not None and like.device.type == "cpu" and like.dtype in (torch.float32, torch.float64)
    return is_float and isinstance(number, int | float)


def steps_to_repay(graph: fx.Graph) -> float:
    """How many calls it takes for compiling to pay for itself.

    Counted from the graph, not from a clock, so that a seeded run compiles at the same step every time.
    """
    calls: list[Any] = [node for node in graph.nodes if node.op == "call_function"]
    layouts = {node: layout for node in calls if (layout := layout_of(node))}
    cells = sum(
        layout.shape.numel()
        for node, layout in layouts.items()
        if torch.Tag.pointwise in getattr(node.target, "tags", ())
    )
    seconds_to_compile = 10 + 0.025 * len(calls)
    on_gpu = any(layout.device.type == "cuda" for layout in layouts.values())
    seconds_saved = 1e-6 * len(calls) + 3e-12 * cells if on_gpu else 2e-6 * len(calls) + 2e-10 * cells
    return seconds_to_compile / max(seconds_saved, 1e-9)


def compile_graph(graph: fx.Graph, inputs: Sequence[Tensor]) -> Runner:
    from torch._inductor import compile as inductor

    module = fx.GraphModule(torch.nn.Module(), copied(graph))
    for node in module.graph.nodes:
        node.meta.clear()
    # Torch's own random kernels keep the compiled step on the eager program's random stream.
    options = {"fallback_random": True, "size_asserts": False}
    return inductor(module, [tensor.detach() for tensor in inputs], options)  # type: ignore[return-value]
