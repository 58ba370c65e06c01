"""Priors for a model's top layer."""

import copy
from collections.abc import Callable
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import AffineTransform, ComposeTransform, Distribution, Transform, constraints
from torch.nn.functional import softplus

from ppdeep.distributions import DiagonalMixture, supports
from ppdeep.parts import Part, choose, sizes

# From features [C, F] to the top guide's locations and scales.
Encode = Callable[[Tensor], tuple[Tensor, Tensor]]


class Prior(Part):
    """A distribution over vectors [K], which `forward` returns."""

    uses_encoder = False

    def build(self, dim: int, num_features: int) -> None:
        self.dim = self.free_dim = dim

    def adapt(self, features: Tensor) -> None:
        """Take starting values from the features of some training rows."""

    def forward(self, encode: Encode | None = None) -> Any:
        raise NotImplementedError

    def onto_support(self) -> Transform | None:
        """The map from a guide's ``free_dim`` real numbers to the support, unless that is the whole space."""
        return None

    def standardised(self, z: Tensor) -> Tensor:
        """A draw at about unit scale, as the layer below expects it."""
        return z


class NormalPrior(Prior):
    """N(0, I)."""

    zeros: Tensor

    def build(self, dim: int, num_features: int) -> None:
        super().build(dim, num_features)
        self.register_buffer("zeros", torch.zeros(dim), persistent=False)

    def forward(self, encode: Encode | None = None) -> Any:
        return dist.Normal(self.zeros, self.zeros + 1).to_event(1)


class MixturePrior(Prior):
    """A learned mixture of diagonal Gaussians."""

    def __init__(self, components: int = 32) -> None:
        super().__init__()
        (self.components,) = sizes(components, "components")

    def build(self, dim: int, num_features: int) -> None:
        super().build(dim, num_features)
        self.logits = nn.Parameter(torch.zeros(self.components))
        # Flat, so that weight decay, which is for matrices, leaves them alone.
        self.locs = nn.Parameter(torch.randn(self.components * dim) * min(0.7, 2 * dim**-0.5))
        self.raw_scales = nn.Parameter(torch.zeros(self.components * dim))

    def forward(self, encode: Encode | None = None) -> Any:
        scales = softplus(2 * self.raw_scales + 0.3) + 1e-3
        return DiagonalMixture(self.logits, self.locs.view(-1, self.dim), scales.view(-1, self.dim))


class VampPrior(Prior):
    """The mixture of the guide's diagonal Gaussians at learned pseudo-inputs (Tomczak and Welling 2018).

    By definition it shares the encoder, so with it the model does read the guide's parameters.
    """

    uses_encoder = True

    def __init__(self, components: int = 128) -> None:
        super().__init__()
        (self.components,) = sizes(components, "components")

    def build(self, dim: int, num_features: int) -> None:
        super().build(dim, num_features)
        self.pseudo_inputs = nn.Parameter(0.5 * torch.randn(self.components, num_features))

    def adapt(self, features: Tensor) -> None:
        chosen = torch.randint(len(features), (self.components,), device=features.device)
        self.pseudo_inputs.copy_(features[chosen] + 0.02 * torch.randn_like(self.pseudo_inputs))

    def forward(self, encode: Encode | None = None) -> Any:
        if encode is None:
            raise ValueError("A VampPrior needs a model with an encoder.")
        return DiagonalMixture(self.pseudo_inputs.new_zeros(self.components), *encode(self.pseudo_inputs))


def _mapped(value: Any, change: Callable[[Tensor], Tensor], modules: list[nn.Module]) -> Any:
    """A copy of a distribution with its tensors changed. Modules inside it are listed and left as they are."""
    if isinstance(value, nn.Module):
        modules.append(value)
    elif isinstance(value, Tensor):
        return change(value)
    elif type(value) in (list, tuple):
        return type(value)(_mapped(item, change, modules) for item in value)
    elif isinstance(value, Distribution | Transform | constraints.Constraint):
        value = copy.copy(value)
        vars(value).update({key: _mapped(item, change, modules) for key, item in vars(value).items()})
    return value


def _bulk(draws: Tensor) -> Tensor:
    """Each coordinate's centre and spread, [2, K]; or 0 and 1, if those would do for all."""
    low, centre, high = draws.quantile(draws.new_tensor([0.16, 0.5, 0.84]), dim=0)
    spread = ((high - low) / 2).clamp(min=1e-30)
    ordinary = (centre.abs() < 1).all() and (spread.log().abs() < 0.7).all()
    return torch.stack([0 * centre, 0 * spread + 1] if ordinary else [centre, spread]).to(
        torch.get_default_dtype()
    )


class GivenPrior(Prior):
    """Any continuous Pyro distribution, or a module that returns one. A scalar one is repeated."""

    bulk: Tensor
    free_bulk: Tensor

    def __init__(self, distribution: Any) -> None:
        super().__init__()
        inside: list[nn.Module] = []
        if isinstance(distribution, Part):  # such as a fitted DDM, which must stay as it is
            distribution = copy.deepcopy(distribution)
        self.distribution = _mapped(distribution, lambda tensor: tensor.detach().clone(), inside)
        self.inside = nn.ModuleList(module for module in inside if module is not distribution)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.distribution = _mapped(self.distribution, fn, [])
        return super()._apply(fn, recurse)

    def _given(self) -> Any:
        return self.distribution if isinstance(self.distribution, Distribution) else self.distribution()

    def build(self, dim: int, num_features: int) -> None:
        super().build(dim, num_features)
        given = self._given()
        shape = tuple(given.batch_shape + given.event_shape)
        if shape != (dim,) and (given.event_shape or shape not in ((), (1,))):
            raise ValueError(
                f"The prior must be over scalars or over vectors of {dim}; its shape is {shape}."
            )
        self._inspect(given)

    def _inspect(self, given: Any) -> None:
        if given.support.is_discrete:
            raise ValueError(f"The prior must be continuous, and {type(given).__name__} is discrete.")
        if not getattr(given, "is_exact", True):
            raise ValueError("A prior needs an exact density: give the DDM architecture='onto'.")
        if isinstance(given, torch.distributions.VonMises):
            raise ValueError("The prior must integrate to 1 over its support, and a periodic one does not.")
        with torch.no_grad():
            draws = self().sample((256,))
            free = supports.onto(self().support).inv(draws)
        self.free_dim = free.shape[-1]
        self.register_buffer("bulk", _bulk(draws))
        self.register_buffer("free_bulk", _bulk(free))
        self._note_scales()
        self.register_load_state_dict_post_hook(GivenPrior._note_scales)

    def _note_scales(self, _: Any = None) -> None:
        self.rescales, self.rescales_free = (
            bool(b[0].any() or b[1].ne(1).any()) for b in (self.bulk, self.free_bulk)
        )

    def standardised(self, z: Tensor) -> Tensor:
        return (z - self.bulk[0]) / self.bulk[1] if self.rescales else z

    def forward(self, encode: Encode | None = None) -> Any:
        given = self._given()
        if not given.event_shape:
            return dist.Independent(given.expand([self.dim]), 1)
        return given if callable(given) and hasattr(given, "to_event") else dist.Independent(given, 0)

    def onto_support(self) -> Transform | None:
        support = self().support
        centre, spread = self.free_bulk
        steps: list[Transform] = [AffineTransform(centre, spread, event_dim=1)] if self.rescales_free else []
        maps = steps if supports.is_whole_space(support) else [*steps, supports.onto(support)]
        return ComposeTransform(maps) if maps else None


PRIORS: dict[str, type[Prior]] = {"normal": NormalPrior, "mixture": MixturePrior, "vamp": VampPrior}


def as_prior(given: Any) -> Prior:
    if isinstance(given, Distribution | nn.Module) and not isinstance(given, Prior):
        return GivenPrior(given)
    return choose(given, PRIORS, Prior, "prior, if it is no Pyro distribution,")
