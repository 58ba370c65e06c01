"""A cap on the tensors that some code may make, for building a model from arguments that a file gives."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

# A constructor copies its parts and tries them out, so it needs more than the weights that it keeps.
_FACTOR = 8
_SPARE_BYTES = 2**27
_SPARE_TENSORS = 500
_CELL = 8  # bytes


class Exceeded(Exception):
    """Of no built-in kind, so that a constructor's own handlers let it through."""


class Allowance(TorchDispatchMode):
    """In this block and thread, live tensors stay in proportion to those in ``tree``, in bytes and in number.

    An operator is sized before it runs. That bounds every family, with no list of its size arguments.
    """

    def __init__(self, tree: Any) -> None:
        super().__init__()
        held = _tensors(tree)
        self.most_bytes = _FACTOR * sum(tensor.nbytes for tensor in held) + _SPARE_BYTES
        self.most_tensors = _FACTOR * len(held) + _SPARE_TENSORS
        self.live: dict[StorageWeakRef, int] = {}
        self.bytes = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and importing Dynamo takes over a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._check(self._size(func, args, kwargs or {}))
        result = func(*args, **kwargs or {})
        for storage in (tensor.untyped_storage() for tensor in _tensors(result)):
            key = StorageWeakRef(storage)
            self.bytes += storage.nbytes() - self.live.get(key, 0)
            self.live[key] = storage.nbytes()
        return result

    def _check(self, wanted: int) -> None:
        if self.bytes + wanted > self.most_bytes or len(self.live) > self.most_tensors:
            self.live = {key: size for key, size in self.live.items() if not key.expired()}
            self.bytes = sum(self.live.values())
        if self.bytes + wanted > self.most_bytes or len(self.live) > self.most_tensors:
            raise Exceeded("its arguments describe a far larger model than its weights do")

    def _size(self, func: Any, args: Any, kwargs: dict[str, Any]) -> int:
        """About how many bytes an operator will take. Cheap bounds come first: meta kernels import Dynamo."""
        if func.is_view or func._schema.is_mutable:
            return 0
        inputs = _tensors((args, kwargs))
        if inputs and (torch.Tag.pointwise in func.tags or func is torch.ops.aten._to_copy.default):
            return _CELL * math.prod(np.broadcast_shapes(*(tensor.shape for tensor in inputs)))
        numbers = [abs(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, int | float)]
        reach = math.prod(max(1, size) for size in (*numbers, *(math.prod(t.shape) for t in inputs)))
        if reach < math.sqrt(_SPARE_BYTES / _CELL):  # squared, as by `eye`, it is still small
            return 0
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
        place = {"device": torch.device("meta")} if "device" in kwargs else {}
        try:
            return sum(tensor.nbytes for tensor in _tensors(func(*args, **kwargs | place)))
        except RuntimeError:  # its size depends on the values, and `nonzero` gives the most
            return sum(_CELL * tensor.numel() * tensor.dim() for tensor in inputs)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
