"""The default optimiser, and natural gradients for Gaussian guides."""

from typing import Any

import torch
from pyro.optim import PyroOptim
from torch import Tensor


class NaturalGradient(torch.optim.Optimizer):
    """Natural-gradient steps for Gaussians held as [..., M, M + 1]: a lower Cholesky factor S, then the mean.

    With ``lr=1``, one step on a conjugate model lands on the optimum. Where a step would leave a precision
    indefinite, it takes the second-order term of Lin, Schmidt and Khan (2020), which cannot.
    """

    def __init__(self, params: Any, lr: float = 0.1) -> None:
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.copy_(_natural_step(parameter.double(), parameter.grad.double(), group["lr"]))


def _natural_step(held: Tensor, grad: Tensor, lr: float) -> Tensor:
    root, eye = held[..., :-1].tril(), torch.eye(held.shape[-2], dtype=held.dtype, device=held.device)
    # In coordinates whitened by S the precision is I, and the step adds 2 lr ∂loss/∂Σ to it.
    lower = (root.mT @ grad[..., :-1]).tril()
    change = lr * (lower + lower.tril(-1).mT)
    safe = torch.linalg.cholesky_ex(0.5 * eye + change).info[..., None, None] == 0
    precision = eye + change.where(safe, change + 0.5 * change @ change)
    # Factorising the flipped matrix gives U Uᵀ with U upper, so S U⁻ᵀ is the new lower factor.
    upper = torch.linalg.cholesky_ex(precision.flip(-2, -1)).L.flip(-2, -1)
    root = torch.linalg.solve_triangular(upper.mT, root, upper=False, left=False)
    return torch.cat([root, held[..., -1:] - lr * root @ (root.mT @ grad[..., -1:])], -1)


def _make(
    parameters: list[Tensor], *, natural: bool, lr: float, weight_decay: float, momentum: float
) -> torch.optim.Optimizer:
    if natural:
        return NaturalGradient(parameters, lr)
    return torch.optim.AdamW(
        parameters, lr, (float(momentum), 0.99), weight_decay=weight_decay * (parameters[0].dim() > 1)
    )


def adam(lr: float, weight_decay: float = 0.0, natural_lr: float = 0.1, momentum: float = 0.9) -> PyroOptim:
    """The default optimiser: Adam, with decoupled weight decay on matrices only.

    A GP layer with ``guide="natural"`` takes natural-gradient steps of ``natural_lr`` instead.
    Persistent chains want no ``momentum``: they lag behind the weights, and more lag makes the fit oscillate.
    """

    def settings(name: str) -> dict[str, Any]:
        natural = name.endswith(".posterior.natural")
        rate = natural_lr if natural else lr
        return {"natural": natural, "lr": rate, "weight_decay": weight_decay, "momentum": momentum}

    return PyroOptim(_make, settings)
