"""Constructor arguments as plain data, and back. Only classes on the lists here are ever rebuilt."""

import inspect
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from gpytorch import constraints, kernels, priors
from torch import Tensor
from torch.nn.functional import softplus

from ppdeep.parts import REGISTRY

_DISTRIBUTIONS = {
    name: getattr(dist, name)
    for name in (
        *("Beta", "Categorical", "Cauchy", "Dirichlet", "Exponential", "Gamma", "Gumbel", "HalfCauchy"),
        *("HalfNormal", "Independent", "Laplace", "LogNormal", "Logistic", "LowRankMultivariateNormal"),
        *("MixtureSameFamily", "MultivariateNormal", "MultivariateStudentT", "Normal", "StudentT", "Uniform"),
        "Bernoulli",
    )
}
# Where a constructor takes one of several parametrisations, or names an argument unlike its attribute.
_ATTRIBUTES = {
    "Bernoulli": {"logits": "logits"},
    "Categorical": {"logits": "logits"},
    "UniformPrior": {"a": "low", "b": "high"},
    "Independent": {
        "base_distribution": "base_dist",
        "reinterpreted_batch_ndims": "reinterpreted_batch_ndims",
    },
    "MultivariateNormal": {"loc": "loc", "scale_tril": "scale_tril"},
}


_KERNELS = {  # with their own arguments
    **dict.fromkeys(("RBFKernel", "RQKernel", "PeriodicKernel", "LinearKernel", "CosineKernel"), ()),
    "MaternKernel": ("nu",),
    "PolynomialKernel": ("power",),
    "SpectralMixtureKernel": ("num_mixtures",),
    "ScaleKernel": ("base_kernel",),
}
_GPYTORCH: dict[str, Any] = {
    **{name: getattr(kernels, name) for name in _KERNELS},
    **{
        name: getattr(priors, name)
        for name in ("GammaPrior", "HalfNormalPrior", "LogNormalPrior", "NormalPrior", "UniformPrior")
    },
    **{name: getattr(constraints, name) for name in ("GreaterThan", "Interval", "LessThan", "Positive")},
}
_JOINS = {"AdditiveKernel": kernels.AdditiveKernel, "ProductKernel": kernels.ProductKernel}
_FAMILIES: dict[str, Any] = {
    "part": REGISTRY,
    "distribution": _DISTRIBUTIONS,
    "gpytorch": _GPYTORCH,
    "join": _JOINS,
}


def _named_in_signature(value: Any) -> dict[str, Any]:
    keys = [
        key for key in inspect.signature(type(value)).parameters if key not in ("validate_args", "transform")
    ]
    attributes = _ATTRIBUTES.get(type(value).__name__, {key: key for key in keys})
    return {key: getattr(value, held) for key, held in attributes.items()}


def _of_gpytorch(value: Any) -> dict[str, Any] | None:
    if isinstance(value, constraints.Interval):
        if not (
            isinstance(value._transform, torch.nn.Softplus) or value._transform in (softplus, torch.sigmoid)
        ):
            return None
        bounds = set(inspect.signature(type(value)).parameters) & {"lower_bound", "upper_bound"}
        return {key: getattr(value, key) for key in sorted(bounds)}
    if not isinstance(value, kernels.Kernel):
        return _named_in_signature(value)
    arguments = {
        key: getattr(value, key) for key in ("ard_num_dims", "batch_shape", *_KERNELS[type(value).__name__])
    }
    arguments = {key: held for key, held in arguments.items() if held is not None}
    if not isinstance(value, kernels.ScaleKernel):
        arguments["active_dims"] = None if value.active_dims is None else value.active_dims.tolist()
    arguments |= {key.removeprefix("raw_"): held for key, held in value._constraints.items()}
    return arguments | {key: held[0] for key, held in value._priors.items()}


def _arguments(value: Any) -> tuple[str, dict[str, Any] | None]:
    """An object's family, and what rebuilds it if it is of a class that we know."""
    kind, name = type(value), type(value).__name__
    if REGISTRY.get(name) is kind:
        return "part", value.arguments
    if name in _DISTRIBUTIONS and kind in (_DISTRIBUTIONS[name], getattr(torch.distributions, name, None)):
        return "distribution", _named_in_signature(value)
    if isinstance(value, kernels.Kernel) and len(list(value.parameters())) < len(
        list(value.named_parameters(remove_duplicate=False))
    ):
        return "gpytorch", None  # a recipe cannot tie two of its parts together
    if _JOINS.get(name) is kind:
        return "join", {"members": list(value.kernels)}
    return "gpytorch", _of_gpytorch(value) if _GPYTORCH.get(name) is kind else None


def describe(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float | str | np.generic | Tensor):
        return value
    if isinstance(value, list | tuple | range | np.ndarray):
        return [describe(item) for item in value]
    family, arguments = _arguments(value)
    if arguments is None:
        return {"own": type(value).__name__}
    return {family: type(value).__name__, "arguments": {key: describe(v) for key, v in arguments.items()}}


def own_parts(recipe: Any, argument: str = "model") -> list[str]:
    """The parts of a recipe that the user wrote, and that no file can rebuild."""
    if isinstance(recipe, list):
        return [found for item in recipe for found in own_parts(item, argument)]
    if not isinstance(recipe, dict):
        return []
    if "own" in recipe:
        return [f"{argument} ({recipe['own']})"]
    return [found for key, item in recipe["arguments"].items() for found in own_parts(item, key)]


class Unknown(Exception):
    """A recipe names a class or an argument that this release does not have."""


def rebuild(recipe: Any, within: tuple[str, ...] = ()) -> Any:
    """What a recipe describes, ``within`` the parts of these names."""
    if isinstance(recipe, list):
        return tuple(rebuild(item, within) for item in recipe)
    if not isinstance(recipe, dict):
        return recipe
    (family,) = recipe.keys() - {"arguments"}
    name, given = recipe[family], recipe["arguments"]
    if name not in _FAMILIES.get(family, ()):
        raise Unknown(f"no {name!r:.100}")
    kind = _FAMILIES[family][name]
    if family == "part":
        if name in within:  # parts copy their arguments, so each such level would double the memory
            raise ValueError(f"a {name} cannot hold another")
        if unknown := given.keys() - inspect.signature(kind.__init__).parameters.keys():
            raise Unknown(f"no argument {min(unknown)!r:.100} of {name}")
        within = (*within, name)
    arguments = {key: rebuild(item, within) for key, item in given.items()}
    if "batch_shape" in arguments:
        arguments["batch_shape"] = torch.Size(arguments["batch_shape"])
    return kind(*arguments.pop("members", ()), **arguments)


def difference(saved: Any, ours: Any, argument: str = "class") -> str | None:
    """The first argument in which two recipes differ. Users' own parts are not compared."""
    if isinstance(saved, dict) and isinstance(ours, dict):
        if "own" in saved and "own" in ours:
            return None
        if next(iter(saved.items())) != next(iter(ours.items())):
            return argument
        keys = [key for key in saved["arguments"] if key in ours["arguments"] and key != "name"]
        pairs = [
            (saved["arguments"][k], ours["arguments"][k], k if argument == "class" else argument)
            for k in keys
        ]
    elif isinstance(saved, list) and isinstance(ours, list) and len(saved) == len(ours):
        pairs = [(a, b, argument) for a, b in zip(saved, ours, strict=True)]
    elif isinstance(saved, Tensor) and isinstance(ours, Tensor):
        return None if torch.equal(saved.cpu().float(), ours.cpu().float()) else argument
    else:
        return (
            None
            if not isinstance(saved, Tensor) and not isinstance(ours, Tensor) and saved == ours
            else argument
        )
    return next(filter(None, (difference(*pair) for pair in pairs)), None)
