"""Process-wide state that a call borrows and gives back: random generators, Pyro's store, module modes."""

import threading
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import pyro
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

# Pyro keeps one handler stack for the whole process, so only one thread may run a program at a time.
LOCK = threading.RLock()


def _generators() -> list[torch.Generator]:
    return [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]


def random_state() -> list[Tensor]:
    return [generator.get_state() for generator in _generators()]


def set_random_state(states: list[Tensor]) -> None:
    for generator, state in zip(_generators(), states, strict=False):
        generator.set_state(state)


_unseeded: Counter[int] = Counter()


def unused_seed() -> int:
    """A seed that follows from torch's random state without changing it, and differs at each call."""
    state = zlib.crc32(torch.get_rng_state().numpy().data)
    _unseeded[state] += 1
    return (state + 2654435761 * _unseeded[state]) % 2**32


@contextmanager
def forked(seed: int | None = None) -> Iterator[None]:
    """Draw from ``seed``, or on from the present state, and put torch's generators back afterwards."""
    saved = random_state()
    try:
        if seed is not None:
            for generator in _generators():
                generator.manual_seed(int(seed))
        yield
    finally:
        set_random_state(saved)


def seeded(seed: int | None) -> AbstractContextManager[None]:
    """Draw from ``seed``; without one, draw from the caller's generators and let them advance."""
    return nullcontext() if seed is None else forked(seed)


@contextmanager
def unvalidated() -> Iterator[None]:
    """Skip the distributions' checks. Pyro's own switch would leave torch's flag at Pyro's value."""
    torch_flag = Distribution._validate_args
    try:
        with pyro.validation_enabled(False):
            yield
    finally:
        Distribution.set_default_validate_args(torch_flag)


@contextmanager
def mode(module: nn.Module, *, training: bool) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    module.train(training)
    try:
        yield
    finally:
        for part, was_training in modes:
            vars(part)["training"] = was_training


@contextmanager
def isolated(module: nn.Module, *, training: bool) -> Iterator[None]:
    """Run a module's programs unseen by other threads, the caller's handlers and the parameter store."""
    with LOCK, pyro.get_param_store().scope(), mode(module, training=training):
        stack = pyro.poutine.runtime._PYRO_STACK
        handlers = stack[:]
        stack.clear()
        try:
            yield
        finally:
            stack[:] = handlers


def qualified(name: str, site: str) -> str:
    return f"{name}.{site}" if name else site


def declare(name: str, parameters: dict[str, Any]) -> None:
    """Show Pyro these parameters. Their module keeps owning them, whatever the store held before."""
    store = pyro.get_param_store()
    for path, parameter in parameters.items() if torch.is_grad_enabled() else ():
        if parameter.requires_grad:
            key = qualified(name, path)
            if store._params.get(key, parameter) is not parameter:
                store._param_to_name.pop(store._params.pop(key), None)
            pyro.param(key, parameter)
