"""Make a recorded graph leaner: drop idle and repeated operators, and pick product kernels."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from ppdeep import products
from ppdeep.infer.graph import is_random, layout_of

aten = torch.ops.aten

_ALIASES = (aten.detach.default, aten.alias.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.expand.default)


def copied(graph: fx.Graph) -> fx.Graph:
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def is_pure(node: Any) -> bool:
    """Whether a node's result follows from its arguments, and neither it nor they are ever written to."""
    schema = getattr(node.target, "_schema", None)
    if (
        schema is None
        or schema.is_mutable
        or is_random(node)
        or "empty" in schema.name
        or not layout_of(node)
    ):
        return False
    return not any(part.meta.get("changes", True) for part in (node, *node.all_input_nodes))


def simplify(graph: fx.Graph) -> None:
    """Drop each node that repeats an earlier one, and let a product add itself to a sum."""
    # An in-place change of shape would reach the original through a dropped alias.
    if any(torch.Tag.inplace_view in getattr(node.target, "tags", ()) for node in graph.nodes):
        return
    seen: dict[Hashable, fx.Node] = {}
    for node in list(graph.nodes):
        earlier = _source(node)
        if earlier is None and is_pure(node):
            earlier = seen.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)
        if earlier not in (None, node):
            node.replace_all_uses_with(earlier)
            graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        _join_product(node)
    graph.eliminate_dead_code()


def _join_product(node: Any) -> None:
    if (
        node.kwargs
        or not is_pure(node)
        or not layout_of(node) == layout_of(node.args[0]) == layout_of(node.args[1])
    ):
        return
    for total, product in (node.args, node.args[::-1]):
        if (
            product.target is aten.mm.default
            and product is not total
            and len(product.users) == 1
            and is_pure(product)
        ):
            node.target, node.args = aten.addmm.default, (total, *product.args)
            return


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
    """A copy with its large products on a faster kernel; or the graph itself, if there is none."""
    if not any(_kernel(node, bfloat16) for node in graph.nodes):
        return graph
    copy = copied(graph)
    for node in list(copy.nodes):
        if kernel := _kernel(node, bfloat16):
            *biases, left, right = node.args
            with copy.inserting_before(node):
                node.replace_all_uses_with(kernel(left, right, *biases), propagate_meta=True)
            copy.erase_node(node)
    return copy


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
    by_column = bias if bias and bias.meta["layout"].shape == (columns,) else None
    product = call(torch.ops.mkldnn._linear_pointwise.default, (left, weight, by_column, "none", [], ""))
    return product if bias is by_column else call(aten.add_.Tensor, (product, bias))
