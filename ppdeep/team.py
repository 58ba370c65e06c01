"""The processes of a ``torch.distributed`` group, as one fit or estimate sees them."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as group
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    """Every process must make the same calls in the same order. A team of one exchanges nothing."""

    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, distributed: bool = True) -> "Team":
        """The default group. Under ``torchrun`` it is started here, if the script has not done so."""
        if distributed and not group.is_initialized() and "TORCHELASTIC_RUN_ID" in os.environ:
            if torch.cuda.is_available():
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            group.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        return (
            cls(group.get_rank(), group.get_world_size()) if distributed and group.is_initialized() else cls()
        )

    def gather(self, value: T) -> list[T]:
        """Each process's value, in the order of their ranks."""
        values = [value] * self.size
        if self.size > 1:
            group.all_gather_object(values, value)
        return values

    def first(self, number: float) -> float:
        """The number that rank 0 has, so that all decide alike."""
        if self.size == 1:
            return number
        group.broadcast(held := torch.tensor(float(number), dtype=torch.float64, device="cpu"), 0)
        return held.item()

    def seed(self, seed: int) -> int:
        """A seed of this process's own; rank 0 keeps the one given."""
        return seed + 1_000_003 * self.rank

    def agree(self, value: Any, what: str) -> None:
        if any(other != value for other in self.gather(value)):
            raise ValueError(
                f"The processes differ in {what}. Give each the same, as the fit divides the rows among them; "
                "or pass distributed=False for a fit of each process's own."
            )

    @torch.no_grad()
    def copy_first(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            group.broadcast(held := tensor.detach().contiguous(), 0)
            tensor.copy_(held)

    def sum(self, tensors: Sequence[Tensor], weight: float) -> list[Tensor]:
        """Each tensor's weighted sum over the processes, by one exchange."""
        dtype = tensors[-1].dtype
        flat = torch.cat([tensor.reshape(-1).to(tensors[-1].device, dtype) for tensor in tensors]).mul_(
            weight
        )
        group.all_reduce(flat)
        parts = flat.split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape).to(tensor) for part, tensor in zip(parts, tensors, strict=True)]

    def joined(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor if self.size == 1 else torch.cat(self.gather(tensor.cpu()), dim).to(tensor.device)
