"""Notice, for a few microseconds a step, that Python state near a program has changed."""

import functools
import inspect
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from operator import getitem
from typing import Any

from torch import Tensor, nn

from ppdeep.infer.history import History

_MOST_SLOTS = 128  # for each root
_MOST_VISITS = 1000
_GONE = object()
_OPAQUE = (Tensor, History)  # a model's history grows with each epoch, and no program reads it
_MODULE_INTERNALS = set(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}

Slot = tuple[Any, Any, Any]  # its value is read(container, key)


def _length(container: Any, _: None) -> int:
    return len(container)


def _slots(holder: Any) -> Iterator[Slot]:
    if isinstance(holder, dict) and len(holder) <= _MOST_SLOTS:
        yield from ((dict.get, holder, key) for key in holder)
    elif isinstance(holder, list | tuple) and len(holder) <= _MOST_SLOTS:
        yield _length, holder, None
        yield from ((getitem, holder, index) for index in range(len(holder)))
    elif inspect.ismethod(holder):
        yield from ((getattr, holder, key) for key in ("__self__", "__func__"))
    elif isinstance(holder, functools.partial):
        yield from ((getattr, holder, key) for key in ("func", "args", "keywords"))
    elif inspect.isfunction(holder):
        yield from ((getattr, cell, "cell_contents") for cell in holder.__closure__ or ())
        names = holder.__globals__
        yield from ((dict.get, names, key) for key in holder.__code__.co_names if key in names)
    elif isinstance(holder, nn.Parameter):
        yield getattr, holder, "requires_grad"
    elif isinstance(holder, nn.Module):
        yield from ((dict.get, vars(holder), key) for key in vars(holder) if key not in _MODULE_INTERNALS)
        yield getattr, type(holder), "forward"
    elif not (inspect.ismodule(holder) or inspect.isclass(holder) or isinstance(holder, _OPAQUE)):
        yield from _slots(getattr(holder, "__dict__", {}))


def _read(read: Any, container: Any, key: Any) -> Any:
    try:
        return read(container, key)
    except (LookupError, ValueError):  # a shortened list, an empty cell
        return _GONE


def _near(root: Any) -> Iterator[tuple[Any, Any, Any, Any]]:
    """Slots and their values, nearest first."""
    queue = deque([root])
    visited: set[int] = set()
    while queue and len(visited) < _MOST_VISITS:
        holder = queue.popleft()
        if id(holder) not in visited:
            visited.add(id(holder))
            for slot in _slots(holder):
                queue.append(value := _read(*slot))
                yield *slot, value


def modules_near(*roots: Any) -> list[nn.Module]:
    """The outermost modules that some callables reach."""
    found: dict[nn.Module, None] = {}
    for *_, value in chain.from_iterable(map(_near, roots)):
        if isinstance(value, nn.Module):
            found[value] = None
    inner = {part for module in found for part in module.modules() if part is not module}
    return [module for module in found if module not in inner]


class Watch:
    """The values nearest to some callables: in closures, globals and attributes.

    A change is only a hint to check the recording now; what lies further off waits for the next check.
    """

    def __init__(self, *roots: Any) -> None:
        found = chain.from_iterable(islice(_near(root), _MOST_SLOTS) for root in roots)
        self.seen = list({(id(entry[1]), entry[2]): entry for entry in found}.values())

    def changed(self) -> bool:
        try:
            return any(read(container, key) is not value for read, container, key, value in self.seen)
        except (LookupError, ValueError):
            return True

    def state_changed(self) -> bool:
        """Whether a number has changed, or a tensor that is no parameter has been replaced by another."""
        for *slot, value in self.seen:
            if isinstance(value, int | float) and repr(_read(*slot)) != repr(value):
                return True
            if isinstance(value, Tensor) and not value.requires_grad and _read(*slot) is not value:
                return True
        return False
