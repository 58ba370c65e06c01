"""Record a function of tensors as one flat graph of torch operators.

``make_fx`` does the same, but builds a fake tensor for each result, which takes ten times as long.
"""

import operator
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from ppdeep.runtime import forked, random_state, set_random_state

aten = torch.ops.aten

_CONSTANTS = (
    int | float | complex | str | torch.dtype | torch.device | torch.layout | torch.memory_format | None
)
# A node keeps its shape, so these are recorded as the views that they amount to.
_AS_VIEWS = {
    aten.squeeze_.dim: aten.squeeze.dim,
    aten.unsqueeze_.default: aten.unsqueeze.default,
    aten.t_.default: aten.t.default,
    aten.transpose_.default: aten.transpose.int,
}
_NOISE = (aten.normal_.default, aten.uniform_.default, aten.randn.default, aten.randn_like.default)


class Untraceable(Exception):
    """The function does something that a recording would freeze."""


class Layout(NamedTuple):
    """All that is kept of a node's tensor."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def layout_of(node: Any) -> Layout | None:
    return node.meta.get("layout") if isinstance(node, fx.Node) else None


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def mark_changes(graph: fx.Graph) -> None:
    """Note on each node whether some node writes to its memory."""
    changed = {storage for node in graph.nodes for storage in node.meta.get("writes", ())}
    for node in reversed(graph.nodes):
        items = (user.meta["changes"] for user in node.users if user.target is operator.getitem)
        node.meta["changes"] = node.meta.get("storage") in changed or any(items)


class _NoExports(TorchFunctionMode):
    """Catches the reads of a tensor's values that bypass the dispatcher."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.numpy, Tensor.tolist, Tensor.__array__):
            raise Untraceable(f"it reads a tensor's values in Python (.{func.__name__})")
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise Untraceable("it assigns to a tensor's .data; change that in place")
        builds = func in (torch.tensor, torch.as_tensor) and args and isinstance(args[0], list | tuple)
        if builds and any(isinstance(item, Tensor) for item in tree_leaves(args[0])):
            raise Untraceable("it builds a tensor from a list of tensors; use torch.stack")
        # A distribution that was built beforehand still validates, and the eager steps have seen to that.
        return True if func is torch._is_all_true else func(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    """Adds a node for each operator, and keeps what each in-place one overwrote."""

    def __init__(self, arguments: Sequence[Tensor], keeps_noise: bool) -> None:
        super().__init__()
        self.keeps_noise = keeps_noise
        self.graph, self.inputs = fx.Graph(), list[Tensor]()
        self.nodes, self.storages, self.numbers = WeakIdKeyDictionary(), WeakIdKeyDictionary(), count()
        self.overwritten: list[tuple[Tensor, Tensor]] = []
        self.last_input: fx.Node | None = None
        self.node_of(arguments)

    def storage_of(self, tensor: Tensor) -> int:
        return self.storages.setdefault(tensor.untyped_storage(), next(self.numbers))

    def node_of(self, value: Any) -> Any:
        """A tensor from outside becomes an input, so that no compiler folds its present value in."""
        if isinstance(value, list | tuple):
            return [self.node_of(item) for item in value]
        if isinstance(value, _CONSTANTS):
            return value
        if not isinstance(value, Tensor):
            raise Untraceable(f"it passes a {type(value).__name__} to torch")
        if value not in self.nodes:
            after = self.last_input
            with self.graph.inserting_after(after) if after else self.graph.inserting_before():
                self.last_input = self.graph.placeholder(f"input_{len(self.inputs)}")
            self.inputs.append(value)
            self.bind(value, self.last_input)
        return self.nodes[value]

    def bind(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            self.nodes[result] = node
            if result.layout == torch.strided:
                node.meta["layout"] = Layout(result.shape, result.stride(), result.dtype, result.device)
                node.meta["storage"] = self.storage_of(result)
        for position, item in enumerate(result if isinstance(result, list | tuple) else ()):
            self.bind(item, self.graph.call_function(operator.getitem, (node, position)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tags = kwargs or {}, func.tags
        if torch.Tag.data_dependent_output in tags:
            raise Untraceable(f"it branches on a tensor's value or reads it in Python ({_caller()})")
        by_position = func is aten.index.Tensor and all(i is None or i.dtype != torch.bool for i in args[1])
        if torch.Tag.dynamic_output_shape in tags and not by_position:
            raise Untraceable(f"a tensor's shape depends on the data ({func}, {_caller()})")
        if func is aten.lift_fresh.default:  # a literal, which each call must get anew
            func = aten.lift_fresh_copy.default
        if self.keeps_noise and func in _NOISE:
            noise = func(*args, **kwargs)
            self.bind(noise, self.graph.call_function(aten.clone.default, (self.node_of(noise.clone()),)))
            return noise
        named = {key: self.node_of(value) for key, value in kwargs.items()}
        node = self.graph.call_function(_AS_VIEWS.get(func, func), tuple(self.node_of(args)), named)
        if torch.Tag.inplace_view not in tags:
            targets = _written(func, args, kwargs)
            self.overwritten += [(target, target.clone()) for target in targets]
            node.meta["writes"] = list(map(self.storage_of, targets))
        self.bind(result := func(*args, **kwargs), node)
        return result

    def undo(self) -> None:
        for target, old in reversed(self.overwritten):
            target.data.copy_(old)


def _caller() -> str:
    """The innermost line that is neither torch's nor this file's."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    frame = next(
        f
        for f in frames
        if f.f_globals.get("__name__", "").partition(".")[0] != "torch" and f.f_globals is not globals()
    )
    return f"at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def _written(func: Any, args: tuple, kwargs: dict[str, Any]) -> list[Tensor]:
    parameters = func._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    # Batch norm updates its running statistics without declaring it.
    names = [p.name for p in parameters if p.is_write or p.name in ("running_mean", "running_var")]
    return [t for name in names for t in tree_leaves(given.get(name)) if isinstance(t, Tensor)]


@dataclass
class Graph:
    """Run on ``(*arguments, *captured)``, the ``nodes`` repeat the recorded call, with fresh random numbers."""

    nodes: fx.Graph
    captured: list[Tensor]  # parameters, buffers and closure tensors, by reference
    written: list[int]  # positions of the inputs that a call changes in place

    @contextmanager
    def rehearsal(self, inputs: Sequence[Tensor]) -> Iterator[Callable[[], Any]]:
        """Calls in this block leave the inputs and the random state as they were, unless it calls ``keep``."""
        with ExitStack() as undo:
            undo.callback(set_random_state, random_state())
            for position in self.written:
                undo.callback(inputs[position].data.copy_, inputs[position].detach().clone())
            yield undo.pop_all


def record(
    function: Callable[..., list[Tensor]], arguments: Sequence[Tensor], keep_noise: bool = False
) -> Graph:
    """Run ``function`` once and undo its effects on tensors and on the random state.

    With ``keep_noise``, its normal and uniform draws are captured, and not made anew in each call.
    """
    # New aliases: a tensor passed twice, or also held in a closure, must not become one node.
    aliases = [argument.detach() for argument in arguments]
    recorder = _Recorder(aliases, keep_noise)
    torch.clear_autocast_cache()  # or a weight's earlier cast would pass for a tensor of its own
    try:
        with forked(), _NoExports(), recorder:
            results = function(*aliases)
    finally:
        recorder.undo()
    graph = recorder.graph
    graph.output(recorder.node_of(results))
    mark_changes(graph)
    graph.eliminate_dead_code()
    captured = []
    for node, tensor in list(zip(graph.find_nodes(op="placeholder"), recorder.inputs, strict=True))[
        len(aliases) :
    ]:
        if node.users:
            captured.append(tensor)
        else:
            graph.erase_node(node)
    written = [i for i, node in enumerate(graph.find_nodes(op="placeholder")) if node.meta["changes"]]
    return Graph(graph, captured, written)
