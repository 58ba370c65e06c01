"""Stochastic variational inference that records its step once and replays it."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.infer import ELBO
from pyro.optim import PyroOptim
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from ppdeep.infer.pyro_losses import differentiable
from ppdeep.infer.updates import update
from ppdeep.infer.watch import Watch
from ppdeep.recording import rewrite, runners
from ppdeep.recording.graph import Graph, Untraceable, record
from ppdeep.recording.launch import Launch, can_capture
from ppdeep.runtime import unvalidated

CHECK_INTERVAL = 200  # the longest that a change which no watch sees can go unnoticed, in steps
MOST_RECORDINGS = 16
_MOST_SIGNATURES = 1024
_PLAIN = (int, float, bool, str, type(None))

Precision = Literal["float32", "bfloat16"]


class EagerWarning(UserWarning):
    """The step is right, but runs at the speed of ``pyro.infer.SVI``."""


class Gradients(NamedTuple):
    loss: Tensor
    parameters: list[Tensor]
    values: Sequence[Tensor]


@dataclass
class _Recording:
    graph: Graph
    parameters: list[Tensor]
    exact: runners.Runner  # rounds as the program does, and so can be checked against it
    nodes: torch.fx.Graph  # with the fastest products
    run: runners.Runner
    steps_to_repay: float
    watch: Watch
    arguments: list[Any]  # keeps alive the objects that its signature knows by identity
    trainable: list[bool]
    compiled: bool = False
    launch: Launch | None = None
    may_launch: bool = True  # until a CUDA graph has been tried for the present `run`


class SVI:
    """A faster ``pyro.infer.SVI`` for any Pyro program.

    The first two steps with each signature (tensor shapes and Python arguments) run eagerly, the third is
    recorded, and later ones replay the recording. The eager program checks the recording on each of the
    first steps, whenever a value near it is rebound, and every 200 steps. A program that cannot be
    recorded, or fails a check, runs eagerly from then on, with one `EagerWarning`.

    Args:
        model, guide, optim, loss, loss_and_grads: as for ``pyro.infer.SVI``.
        trace: ``False`` always runs the program eagerly.
        compile: ``True`` compiles at once, ``False`` never; by default, once the run is long enough
            to repay it. Without a C++ compiler the recording runs as it is.
        precision: ``"bfloat16"`` rounds the factors of large matrix products in replayed steps.
        cuda_graph: on a GPU, replay as one CUDA graph, unless the step waits for the GPU or reads a
            tensor on the CPU.
    """

    def __init__(
        self,
        model: Callable,
        guide: Callable,
        optim: PyroOptim,
        loss: ELBO | Callable,
        loss_and_grads: Callable | None = None,
        *,
        trace: bool = True,
        compile: bool | None = None,
        precision: Precision = "float32",
        cuda_graph: bool = True,
    ) -> None:
        if precision not in ("float32", "bfloat16"):
            raise ValueError(f"precision must be 'float32' or 'bfloat16', not {precision!r}.")
        self._plain = pyro.infer.SVI(model, guide, optim, loss, loss_and_grads)
        self.model, self.guide, self.optim, self.loss = model, guide, optim, loss
        self.trace, self.compile, self.precision, self.cuda_graph = trace, compile, precision, cuda_graph
        self.expected_steps = 0.0  # the length of the run, if known; a long one compiles from its start
        self.calls: Counter[Hashable] = Counter()
        self.mode: Literal["eager", "replayed", "compiled"] = "eager"  # how the last step ran
        self.on_cuda_graph = False
        self._objective = None if loss_and_grads else differentiable(loss)
        self._recordings: dict[Hashable, _Recording] = {}
        self._resumed_calls: dict[str, int] = {}
        self._was_compiled: list[str] = []

    def step(self, *args: Any, **kwargs: Any) -> float:
        """Take one gradient step and return the loss."""
        gradients = self.gradients(*args, **kwargs)
        self.apply(gradients)
        loss = gradients.loss.item()
        if loss != loss:
            warnings.warn("The loss is NaN.", stacklevel=2)
        return loss

    def evaluate_loss(self, *args: Any, **kwargs: Any) -> float:
        """The loss, without a step."""
        return self._plain.evaluate_loss(*args, **kwargs)

    def apply(self, gradients: Gradients, rate: float = 1.0) -> None:
        """The second half of a step: update the parameters, with learning rates multiplied by ``rate``."""
        with torch.no_grad():
            update(self.optim, gradients.parameters, gradients.values, rate)

    def gradients(self, *args: Any, **kwargs: Any) -> Gradients:
        """The first half of a step: the loss and its gradients, left on their device."""
        self.mode, self.on_cuda_graph = "eager", False
        # Handlers around this call must see its sites, which a replay has none of.
        if self.trace and not poutine.runtime.am_i_wrapped():
            try:
                return self._traced(args, kwargs)
            except Untraceable as reason:
                self._give_up(str(reason))
        return self.eager_gradients(*args, **kwargs)

    def eager_gradients(self, *args: Any, **kwargs: Any) -> Gradients:
        objective = self._objective or self._plain.loss_and_grads
        with torch.enable_grad(), poutine.trace(param_only=True) as capture:
            loss = objective(self.model, self.guide, *args, **kwargs)
        loss = loss if isinstance(loss, Tensor) else torch.tensor(loss, device="cpu")
        read = dict.fromkeys(site["value"].unconstrained() for site in capture.trace.nodes.values())
        parameters = [parameter for parameter in read if parameter.requires_grad]
        values: Sequence[Tensor | None] = []
        if self._objective is None:
            values = [parameter.grad for parameter in parameters]
            for parameter in parameters:
                parameter.grad = None
        elif parameters and loss.requires_grad:
            values = torch.autograd.grad(loss, parameters, allow_unused=True, retain_graph=True)
        used = {
            p: value.contiguous() for p, value in zip(parameters, values, strict=False) if value is not None
        }
        return Gradients(loss.detach(), list(used), list(used.values()))

    def counters(self) -> dict[str, Any]:
        """What decides whether a step runs eagerly, replayed or compiled. Each rounds differently."""
        compiled = [
            repr(signature) for signature, recording in self._recordings.items() if recording.compiled
        ]
        calls = self._resumed_calls | {repr(signature): count for signature, count in self.calls.items()}
        return {
            "calls": calls,
            "compiled": compiled + self._was_compiled,
            "expected_steps": self.expected_steps,
        }

    def resume(self, calls: dict[str, int], compiled: list[str], expected_steps: float) -> None:
        """Go on exactly as the run that gave these `counters` would have."""
        self._resumed_calls, self._was_compiled, self.expected_steps = calls, compiled, expected_steps

    def _traced(self, args: tuple, kwargs: dict) -> Gradients:
        if self._objective is None:
            raise Untraceable(f"its loss ({type(self.loss).__name__}) runs its own backward pass")
        flat = all(isinstance(value, (Tensor, *_PLAIN)) for value in (*args, *kwargs.values()))
        leaves, layout = ([*args, *kwargs.values()], tuple(kwargs)) if flat else tree_flatten((args, kwargs))
        signature = (layout if flat else str(layout), *map(_describe, leaves))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        earlier = self.calls[signature] or self._resumed_calls.pop(repr(signature), 0)
        calls = self.calls[signature] = earlier + 1
        recording = self._recordings.get(signature)
        if recording is None:
            # Waiting for a second call lets lazy parameters appear, and spares one-off signatures.
            if calls == 1 or len(self._recordings) >= MOST_RECORDINGS:
                if len(self.calls) > _MOST_SIGNATURES:
                    raise Untraceable("its arguments keep changing; pass a changing number as a tensor")
                return self.eager_gradients(*args, **kwargs)
            if calls == 2:
                return self._watched_gradients(leaves, args, kwargs)
            recording = self._recordings[signature] = self._record(args, kwargs, tensors)
            if repr(signature) in self._was_compiled:
                recording.steps_to_repay = 0
        elif (
            calls <= 8
            or calls in (16, 32, 64, 128)
            or calls % CHECK_INTERVAL == 0
            or recording.watch.changed()
            or _trainable(recording.graph) != recording.trainable
        ):
            corrected = self._check(signature, tensors, args, kwargs)
            if corrected is not None:
                return corrected
        with torch.no_grad():
            self._accelerate(recording, tensors, calls)
            loss, *values = (recording.launch or recording.run)(*tensors, *recording.graph.captured)
        self.mode = "compiled" if recording.compiled else "replayed"
        self.on_cuda_graph = recording.launch is not None
        return Gradients(loss, recording.parameters, values)

    def _watched_gradients(self, objects: list[Any], args: tuple, kwargs: dict) -> Gradients:
        """An eager step, which ends all replay if the program keeps Python state that a replay would stop."""
        watch = Watch(self.model, self.guide, self.loss, *objects)
        gradients = self.eager_gradients(*args, **kwargs)
        if watch.state_changed():
            self._give_up(
                "it changes a Python number or list of its own, such as a step count, or rebinds a tensor"
            )
        return gradients

    def _record(self, args: tuple, kwargs: dict, tensors: list[Tensor]) -> _Recording:
        leaves, layout = tree_flatten((args, kwargs))
        parameters: list[Tensor] = []

        def step(*inputs: Tensor) -> list[Tensor]:
            given = iter(inputs)
            call = tree_unflatten([next(given) if isinstance(x, Tensor) else x for x in leaves], layout)
            gradients = self.eager_gradients(*call[0], **call[1])
            parameters.extend(gradients.parameters)
            return [gradients.loss, *gradients.values]

        store = pyro.get_param_store()
        known = set(store.keys())
        try:
            with unvalidated():
                graph = record(step, tensors)
        except Untraceable:
            raise
        except Exception as error:  # the eager run that follows raises it again, if it is the program's own
            raise Untraceable(f"recording it raised {type(error).__name__}") from error
        if set(store.keys()) - known:
            raise Untraceable("it creates new parameters from step to step")
        rewrite.simplify(graph.nodes)
        nodes = rewrite.with_fast_products(graph.nodes, bfloat16=self.precision == "bfloat16")
        exact = runners.interpret(graph.nodes)
        run = exact if nodes is graph.nodes else runners.interpret(nodes)
        inputs = [*tensors, *graph.captured]
        try:
            if not _is_close(graph, run, exact, inputs):
                nodes, run = graph.nodes, exact
        except Exception as error:  # an operator that works only under autograd, such as oneDNN's LSTM
            raise Untraceable(f"replaying it raised {type(error).__name__}") from error
        objects = [leaf for leaf in leaves if not isinstance(leaf, Tensor)]
        repaid, watch = runners.steps_to_repay(nodes), self._watch(objects)
        return _Recording(graph, parameters, exact, nodes, run, repaid, watch, objects, _trainable(graph))

    def _watch(self, objects: list[Any]) -> Watch:
        return Watch(pyro.get_param_store(), self.model, self.guide, self.loss, *objects)

    def _check(
        self, signature: Hashable, tensors: list[Tensor], args: tuple, kwargs: dict
    ) -> Gradients | None:
        """Run the program and its recording on the same noise. If they differ, return the program's result."""
        recording = self._recordings[signature]
        graph, inputs = recording.graph, [*tensors, *recording.graph.captured]
        replayed = _rehearsed(graph, recording.exact, inputs)
        with graph.rehearsal(inputs) as keep:
            eager = self._watched_gradients(recording.arguments, args, kwargs)
            if not self.trace or list(map(id, eager.parameters)) != list(map(id, recording.parameters)):
                self._recordings.clear()  # the store was cleared, or a parameter frozen: start again
                self.calls.clear()
            elif not _agree(replayed, [eager.loss, *eager.values]):
                self._give_up(
                    "it changed since it was recorded (a Python number, or noise from outside torch)"
                )
            else:
                recording.watch = self._watch(recording.arguments)
                return None
            keep()
        return eager

    def _accelerate(self, recording: _Recording, tensors: list[Tensor], calls: int) -> None:
        share = calls / (self.calls.total() + sum(self._resumed_calls.values())) if self.expected_steps else 0
        due = max(calls, share * self.expected_steps / 2) >= recording.steps_to_repay
        if not recording.compiled and (due if self.compile is None else self.compile):
            inputs = [*tensors, *recording.graph.captured]
            try:
                with recording.graph.rehearsal(inputs):
                    run = runners.compile_graph(recording.nodes, inputs)
                if not _is_close(recording.graph, run, recording.exact, inputs):
                    raise ArithmeticError
            except Exception as error:  # most often, there is no C++ compiler
                if self.compile:
                    warnings.warn(f"The step is replayed uncompiled: {type(error).__name__}.", stacklevel=5)
                self.compile = False
            else:
                recording.run, recording.compiled, recording.may_launch = run, True, True
        if self.cuda_graph and recording.may_launch:
            recording.launch, recording.may_launch = None, False
            gpus = {p.device for p in recording.parameters if p.is_cuda}
            if len(gpus) == 1 and can_capture(
                recording.run, recording.graph, [*tensors, *recording.graph.captured]
            ):
                recording.launch = Launch(recording.run, tensors, *gpus)

    def _give_up(self, reason: str) -> None:
        self.trace = False
        self._recordings.clear()
        warnings.warn(f"ppdeep.SVI runs this program eagerly: {reason}.", EagerWarning, stacklevel=4)


def _describe(value: Any) -> Hashable:
    """All that a recording takes for granted about one argument."""
    if isinstance(value, Tensor):
        if value.requires_grad or value.layout != torch.strided:
            raise Untraceable("an argument is sparse or requires a gradient")
        return value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, np.ndarray):
        raise Untraceable("an argument is a NumPy array; pass a tensor")
    return repr(value) if isinstance(value, (*_PLAIN, np.generic)) else id(value)


def _trainable(graph: Graph) -> list[bool]:
    return [tensor.requires_grad for tensor in graph.captured]


def _rehearsed(graph: Graph, run: runners.Runner, inputs: list[Tensor]) -> list[Tensor]:
    with graph.rehearsal(inputs), torch.no_grad():
        return [output.clone() for output in run(*inputs)]


def _is_close(graph: Graph, run: runners.Runner, exact: runners.Runner, inputs: list[Tensor]) -> bool:
    """Loosely, as other rounding can flip a drawn bit. It guards against a wrong kernel, not an imprecise one."""
    expected = _rehearsed(graph, exact, inputs)
    return run is exact or _agree(_rehearsed(graph, run, inputs), expected, (2e-2, 0.3))


def _agree(
    found: Sequence[Tensor], expected: Sequence[Tensor], limits: tuple[float, float] = (1e-5, 1e-3)
) -> bool:
    """Equal but for rounding: tightly in the loss, more loosely in gradients, whose sums cancel."""
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        if not torch.equal(ours, theirs):
            error = (ours - theirs).masked_fill(~theirs.isfinite(), 0).norm()
            if not error <= limits[index > 0] * (theirs.nan_to_num().norm() + 1e-3):
                return False
    return True
