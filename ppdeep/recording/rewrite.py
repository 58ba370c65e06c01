"""Make a recorded graph leaner: drop idle and repeated operators, and pick product kernels."""

import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import fx

from ppdeep import products
from ppdeep.recording.graph import is_random, layout_of, mark_changes

aten = torch.ops.aten

IN_PLACE = frozenset(
    ("abs", "add", "addmm", "clamp", "div", "exp", "log", "mul", "neg", "sigmoid", "sqrt", "sub")
)
_ALIASES = (aten.detach.default, aten.alias.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.expand.default)


def copied(graph: fx.Graph) -> fx.Graph:
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def is_pure(node: Any) -> bool:
    """Whether a node's result follows from its arguments, and neither it nor they are ever written to."""
    if node.target is not operator.getitem:
        schema = getattr(node.target, "_schema", None)
        if schema is None or schema.is_mutable or is_random(node) or "empty" in schema.name:
            return False
    return not any(part.meta.get("changes", True) for part in (node, *node.all_input_nodes))


def is_spare(node: Any) -> bool:
    """Whether a node owns its memory, and has one reader."""
    results: Any = getattr(getattr(node.target, "_schema", None), "returns", ())
    owns = (
        len(results) == 1 and results[0].alias_info is None and node.target is not aten._unsafe_view.default
    )
    return owns and len(node.users) == 1


def simplify(graph: fx.Graph) -> None:
    """Drop each node that repeats an earlier one. No result changes, even by rounding."""
    # An in-place change of shape would reach the original through a dropped alias.
    if any(torch.Tag.inplace_view in getattr(node.target, "tags", ()) for node in graph.nodes):
        return
    _replace(graph, _source)
    graph.eliminate_dead_code()
    for node in graph.nodes:
        _out_of_place(node)
    mark_changes(graph)
    seen: dict[Hashable, fx.Node] = {}
    _replace(
        graph, lambda n: seen.setdefault((n.target, repr(n.args), repr(n.kwargs)), n) if is_pure(n) else None
    )
    graph.eliminate_dead_code()


def _replace(graph: fx.Graph, earlier_of: Callable[[fx.Node], fx.Node | None]) -> None:
    for node in list(graph.nodes):
        if (earlier := earlier_of(node)) is not None and earlier is not node:
            node.replace_all_uses_with(earlier)
            graph.erase_node(node)


def _out_of_place(node: Any) -> None:
    """Undo a write that only saves memory, as it hides repeats and constants. A runner writes in place again."""
    name, own = getattr(node.target, "_opname", ""), layout_of(node)
    if (
        own
        and name.endswith("_")
        and name[:-1] in {*IN_PLACE, "nan_to_num", "silu"}
        and is_spare(node.args[0])
    ):
        layouts = [layout_of(part) for part in node.all_input_nodes]
        if own.strides == torch.empty(own.shape, device="meta").stride() and all(
            layout and layout.dtype == own.dtype for layout in layouts
        ):
            node.target, node.meta["writes"] = (
                getattr(getattr(aten, name[:-1]), node.target._overloadname),
                [],
            )


def _source(node: Any) -> Any:
    """The argument that this node merely passes on."""
    if node.target in _ALIASES:
        return node.args[0]
    if node.target in _RESHAPES and node.meta["layout"].shape == node.args[0].meta["layout"].shape:
        return node.args[0]
    if node.target is aten.t.default and node.args[0].target is aten.t.default:
        return node.args[0].args[0]
    return None


def with_fast_products(graph: fx.Graph, *, bfloat16: bool) -> fx.Graph:
    """A copy with faster large products, which round differently; or the graph itself, if none gains."""
    if not any(_kernel(node, bfloat16) or _summands(node) for node in graph.nodes):
        return graph
    copy = copied(graph)
    for node in list(copy.nodes):
        if summands := _summands(node):
            total, product = summands
            node.target, node.args = aten.addmm.default, (total, *product.args)
            copy.erase_node(product)
    for node in list(copy.nodes):
        if kernel := _kernel(node, bfloat16):
            *biases, left, right = node.args
            with copy.inserting_before(node):
                node.replace_all_uses_with(kernel(left, right, *biases), propagate_meta=True)
            copy.erase_node(node)
    return copy


def _summands(node: Any) -> Any:
    """If a large product could add itself to a sum: that sum, and the product."""
    if node.target is not aten.add.Tensor or node.kwargs or not is_pure(node):
        return None
    own, *others = map(layout_of, (node, *node.args))
    for total, product in (node.args, node.args[::-1]) if own and others == [own, own] else ():
        alone = product is not total and len(product.users) == 1 and is_pure(product)
        if product.target is aten.mm.default and alone and product.meta["layout"].shape.numel() >= 2**15:
            return total, product
    return None


def _kernel(node: Any, bfloat16: bool) -> Any:
    if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
        return None
    *biases, a, b = layouts = [node.meta.get("layout") for node in node.args]
    if not all(layouts) or a.dtype != torch.float32 or not products.is_large(a.shape[0], *b.shape):
        return None
    if bfloat16 and min(*a.shape, b.shape[1]) >= 64:
        return _in_bfloat16
    return _by_onednn if products.suits_onednn(a) else None


def _in_bfloat16(left: fx.Node, right: fx.Node, bias: fx.Node | None = None) -> fx.Node:
    call = left.graph.call_function
    halves = tuple(call(aten._to_copy.default, (f,), {"dtype": torch.bfloat16}) for f in (left, right))
    product = call(aten._to_copy.default, (call(aten.mm.default, halves),), {"dtype": torch.float32})
    return call(aten.add_.Tensor, (product, bias)) if bias else product


def _by_onednn(left: fx.Node, right: fx.Node, bias: fx.Node | None = None) -> fx.Node:
    call, ((rows, columns), strides, *_) = left.graph.call_function, right.meta["layout"]
    weight = call(aten.t.default, (right,))
    if strides not in ((columns, 1), (1, rows)):
        weight = call(aten.clone.default, (weight,), {"memory_format": torch.contiguous_format})
    by_column = bias if bias and bias.meta["layout"][:2] == ((columns,), (1,)) else None
    product = call(torch.ops.mkldnn._linear_pointwise.default, (left, weight, by_column, "none", [], ""))
    return product if bias is by_column else call(aten.add_.Tensor, (product, bias))
