"""Replay a recorded step on a GPU as one launch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ppdeep import cuda
from ppdeep.recording.graph import Graph, is_random, layout_of
from ppdeep.recording.runners import Runner


def can_capture(run: Runner, graph: Graph, inputs: Sequence[Tensor]) -> bool:
    """A CUDA graph repeats the GPU's work only. It cannot wait for a result, and freezes what the CPU gives it."""
    nodes: list[Any] = list(graph.nodes.nodes)
    for node, tensor in zip((node for node in nodes if node.op == "placeholder"), inputs, strict=True):
        is_literal = all(user.target is torch.ops.aten.lift_fresh_copy.default for user in node.users)
        if not (tensor.is_cuda or is_literal):
            return False
    if any(position < len(inputs) - len(graph.captured) for position in graph.written):
        return False  # the graph would change its own copy of that argument
    if any(is_random(node) and (drawn := layout_of(node)) and drawn.device.type == "cpu" for node in nodes):
        return False
    with graph.rehearsal(inputs):
        try:
            with cuda.no_waiting():
                run(*inputs)
        except RuntimeError:
            return False
    return True


class Launch:
    """A `Runner` whose every call overwrites the outputs of the call before."""

    def __init__(self, run: Runner, arguments: Sequence[Tensor], device: torch.device) -> None:
        self.run, self.device = run, device
        self.arguments = [argument.clone() for argument in arguments]
        self.addresses: list[int] | None = None

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        captured = inputs[len(self.arguments) :]
        # The graph holds addresses, and assigning to a parameter's .data gives it a new one.
        if (addresses := [tensor.data_ptr() for tensor in captured]) != self.addresses:
            self.replay, self.outputs = cuda.capture(
                lambda: self.run(*self.arguments, *captured), self.device
            )
            self.addresses = addresses
        for held, argument in zip(self.arguments, inputs, strict=False):
            held.copy_(argument)
        self.replay()
        return [self.outputs[0].clone(), *self.outputs[1:]]  # the loss is read many steps later
