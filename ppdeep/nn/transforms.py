"""A user's Pyro transform as a layer of a deep density model."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Transform


def _within(value: Any) -> Iterator[Transform | nn.Module]:
    """A transform and those that it is made of."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from _within(item)
    elif isinstance(value, nn.Module):
        yield from value.modules()
        yield from _within(vars(value).get("parts"))
    elif isinstance(value, Transform):
        yield value
        yield from _within(list(vars(value).values()))


class Given(nn.Module):
    """As in Pyro, its forward direction leads towards the data. All of its weights and tensors are saved."""

    onto = True

    def __init__(self, transform: Transform, dim: int) -> None:
        super().__init__()
        if not isinstance(transform, Transform) or not transform.bijective or transform.domain.event_dim > 1:
            raise ValueError(
                f"Each layer must be a bijective Pyro transform of scalars or vectors, not {transform!r}."
            )
        self.held = [transform]  # in a list, so that a module is not registered twice
        self.parts = list({id(part): part for part in _within(transform)}.values())
        modules = [part for part in self.parts if isinstance(part, nn.Module)]
        inner = {id(child) for module in modules for child in module.children()}
        self.networks = nn.ModuleList(module for module in modules if id(module) not in inner)
        try:
            self.encode(torch.zeros(2, dim))
        except (KeyError, NotImplementedError) as error:
            raise ValueError(f"{type(transform).__name__} has no inverse that can score new rows.") from error
        # Only now: a transform may make tensors at its first call.
        self.slots = [
            (part, key) for part in self.parts for key, v in vars(part).items() if isinstance(v, Tensor)
        ]
        for number, (part, key) in enumerate(self.slots):
            self.register_buffer(f"tensor{number}", vars(part)[key])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        for number, (part, key) in enumerate(self.slots):
            vars(part)[key] = self.get_buffer(f"tensor{number}")
        return self

    def _forget(self) -> None:
        """Pyro's transforms cache their last call, which would outlive a change of their weights."""
        for part in self.parts:
            for key, value in vars(part).items():
                if key.startswith("_cache") and isinstance(value, Tensor | tuple):
                    vars(part)[key] = (None, None) if key == "_cached_x_y" else None

    def encode(self, x: Tensor) -> tuple[Tensor, Any]:
        (transform,) = self.held
        y = transform.inv(x)
        log_det = -transform.log_abs_det_jacobian(y, x)
        self._forget()
        return y, log_det if transform.domain.event_dim else log_det.sum(-1)

    def decode(self, y: Tensor) -> Tensor:
        x = self.held[0](y)
        self._forget()
        return x
