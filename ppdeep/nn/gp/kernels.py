"""GPyTorch kernels and means, evaluated so that a step can be recorded and a Cholesky factor always exists."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import gpytorch
import torch
from gpytorch import kernels
from gpytorch.kernels import Kernel, RBFKernel, ScaleKernel
from torch import Size, Tensor, nn
from torch.overrides import TorchFunctionMode

_NAMED: dict[str, Callable[..., Kernel]] = {
    "rbf": RBFKernel,
    "matern12": partial(kernels.MaternKernel, nu=0.5),
    "matern32": partial(kernels.MaternKernel, nu=1.5),
    "matern52": partial(kernels.MaternKernel, nu=2.5),
    "matern": partial(kernels.MaternKernel, nu=2.5),
    "periodic": kernels.PeriodicKernel,
    "linear": kernels.LinearKernel,
    "spectral_mixture": partial(kernels.SpectralMixtureKernel, num_mixtures=4),
}


def _in_logs() -> gpytorch.constraints.Positive:
    """Under GPyTorch's softplus, a large value grows by a fixed amount a step, and not by a fixed factor."""
    return gpytorch.constraints.Positive(torch.exp, torch.log)


def make_kernel(given: Any, input_dim: int, batch_shape: Size) -> Kernel:
    """A kernel by name, from a function of the input dimension, or a copy of the one given."""
    if isinstance(given, str) and given in _NAMED:
        base = _NAMED[given](
            ard_num_dims=input_dim, batch_shape=batch_shape, lengthscale_constraint=_in_logs()
        )
        if given == "spectral_mixture":  # its components start alike, and would stay so
            base.initialize(
                mixture_means=0.3 * torch.rand_like(base.mixture_means) + 0.01, mixture_weights=0.25
            )
            base.initialize(mixture_scales=torch.full_like(base.mixture_scales, 0.15 / input_dim**0.5))
        elif base.has_lengthscale:
            base.lengthscale = input_dim**0.5
        return ScaleKernel(base, outputscale_constraint=_in_logs(), batch_shape=batch_shape).initialize(
            outputscale=1.0
        )
    if not callable(given):
        raise ValueError(
            f"kernel must be a GPyTorch kernel, a function that makes one, or one of {', '.join(_NAMED)}."
        )
    kernel = copy.deepcopy(given) if isinstance(given, Kernel) else given(input_dim)
    if kernel.active_dims is None and not isinstance(kernel, FeatureKernel):
        dims = getattr(kernel, "base_kernel", kernel).ard_num_dims
        if dims not in (None, input_dim):
            raise ValueError(
                f"The kernel has {dims} lengthscales, and the layer {input_dim} inputs. For layers of several "
                "widths, pass a function from the width to a kernel."
            )
    if batch_shape and not kernel.batch_shape:
        return _Stacked([copy.deepcopy(kernel) for _ in range(batch_shape[0])])
    return kernel


class _Stacked(Kernel):
    """A separate kernel for each output."""

    def __init__(self, members: list[Kernel]) -> None:
        super().__init__(batch_shape=Size([len(members)]))
        self.members = nn.ModuleList(members)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **_: Any) -> Tensor:
        x1, x2 = (x if x.dim() == 2 else x[0] for x in (x1, x2))
        return torch.stack([member(x1, x2, diag=diag).to_dense() for member in self.members])


class FeatureKernel(Kernel):
    """k(φ(x), φ(x')) for a learned map φ. The inducing points stay in the space of x."""

    def __init__(self, features: nn.Module, base_kernel: Kernel) -> None:
        super().__init__()
        self.features, self.base_kernel = features.eval(), base_kernel

    def train(self, mode: bool = True) -> "FeatureKernel":
        """φ stays in evaluation mode: with dropout or batch statistics it would be no function of x."""
        super().train(mode)
        self.features.eval()
        return self

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **_: Any) -> Tensor:
        first = self.features(x1)
        return self.base_kernel(first, first if x2 is x1 else self.features(x2), diag=diag).to_dense()


class AffineMean(gpytorch.means.Mean):
    """A fixed map ``x @ weight + bias``. It starts as the identity, cut or padded with zeros, or as zero."""

    weight: Tensor | None
    bias: Tensor

    def __init__(self, input_dim: int, output_dim: int, identity: bool = True) -> None:
        super().__init__()
        self.register_buffer("weight", torch.eye(input_dim, output_dim) if identity else None)
        self.register_buffer("bias", torch.zeros(output_dim))

    def forward(self, x: Tensor) -> Tensor:
        """[D, N], as GPyTorch has it."""
        return (self.bias.expand(len(x), -1) if self.weight is None else x @ self.weight + self.bias).T


class _KnownEquality(TorchFunctionMode):
    """Answers GPyTorch's ``torch.equal(x1, x2)``, which would read the data on the host."""

    def __init__(self, answer: bool) -> None:
        super().__init__()
        self.answer = answer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.answer if func in (torch.equal, Tensor.equal) else func(*args, **(kwargs or {}))


def evaluate(kernel: Kernel, first: Tensor, second: Tensor | None = None, *, diag: bool = False) -> Tensor:
    if type(kernel) is ScaleKernel and type(kernel.base_kernel) is kernels.LinearKernel:
        # GPyTorch would read the scale's sign on the host.
        scale = kernel.outputscale[..., None] if diag else kernel.outputscale[..., None, None]
        return scale * evaluate(kernel.base_kernel, first, second, diag=diag)
    if diag:  # GPyTorch would take a [D, N] result with D = N for a whole matrix
        first = first.expand(*kernel.batch_shape, *first.shape)
    # A lazy kernel would be evaluated after sampled hyper-parameters have been taken out again.
    with gpytorch.settings.lazily_evaluate_kernels(False), _KnownEquality(second is None):
        return kernel(first, first if second is None else second, diag=diag).to_dense()


def relevances(kernel: Kernel, input_dim: int) -> Tensor | None:
    """1 / lengthscale² for each input, if the kernel has one set of lengthscales over its inputs."""
    if isinstance(kernel, _Stacked):
        each: list[Any] = [relevances(member, input_dim) for member in kernel.members]  # type: ignore[arg-type]
        return None if each[0] is None else torch.stack(each)
    found: list[Any] = [part for part in kernel.modules() if getattr(part, "has_lengthscale", False)]
    if len(found) != 1 or any(isinstance(part, FeatureKernel) for part in kernel.modules()):
        return None
    values = found[0].lengthscale.detach().squeeze(-2) ** -2
    spread = values.new_zeros(*values.shape[:-1], input_dim)
    spread[..., slice(None) if found[0].active_dims is None else found[0].active_dims] = values
    return spread


def rbf_parameters(kernel: Kernel) -> tuple[Tensor, Tensor] | None:
    """The variance and the lengthscales, if this is one plain RBF kernel, scaled or not."""
    base = kernel.base_kernel if type(kernel) is ScaleKernel else kernel
    if type(base) is not RBFKernel or kernel.batch_shape or kernel.active_dims is not None:
        return None
    lengthscale = base.lengthscale[0]
    return (lengthscale.new_ones(()) if base is kernel else kernel.outputscale), lengthscale


class _Bell(torch.autograd.Function):
    """variance · exp(-|x - z|² / 2) as [N, M]: one product and one exponential, and little more backwards."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, z: Tensor, variance: Tensor) -> Tensor:
        exponent = torch.addmm(variance.log() - 0.5 * (z * z).sum(1), x, z.T).sub_(
            (x * x).sum(1, True), alpha=0.5
        )
        # The floor keeps subnormal floats, which are slow, out of every later product.
        values = exponent.clamp_(min=-25 if x.dtype == torch.float32 else -200).exp_()
        ctx.save_for_backward(x, z, variance, values)
        return values

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, z, variance, values = ctx.saved_tensors
        pull = grad * values
        by_column = pull.sum(0)
        return (
            pull @ z - pull.sum(1, True) * x,
            (x.T @ pull).T - by_column[:, None] * z,
            by_column.sum() / variance,
        )


def rbf(x: Tensor | None, z: Tensor, variance: Tensor, lengthscale: Tensor) -> Tensor:
    """The RBF kernel k(x, z); without ``x``, k(z, z) in float64."""
    centre = z.detach().mean(0)
    if x is None:
        scaled = (z.double() - centre) / lengthscale
        return _Bell.apply(scaled, scaled, variance.double())
    return _Bell.apply((x - centre) / lengthscale, (z - centre) / lengthscale, variance)


class _InverseFactor(torch.autograd.Function):
    """W = L⁻¹ for K = L Lᵀ. Its gradient, -Wᵀ Φ(G Wᵀ) W, takes three products and no solve."""

    @staticmethod
    def forward(ctx: Any, gram: Tensor) -> Tensor:
        factor, failed = torch.linalg.cholesky_ex(gram)
        eye = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
        inverse = torch.linalg.solve_triangular(factor, eye, upper=False)
        inverse = inverse.where(failed[..., None, None] == 0, torch.nan)
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (inverse,) = ctx.saved_tensors
        lower = (grad @ inverse.mT).tril()
        return inverse.mT @ (-0.5 * (lower + lower.tril(-1).mT)) @ inverse


def whitener(gram: Tensor, jitter: float, *, trusted: bool) -> Tensor:
    """L⁻¹ in float64, for the Gram matrix plus ``jitter`` times its mean diagonal.

    Unless the matrix is ``trusted`` to be positive semi-definite to float64 precision, the least of three
    jitters that works is taken, with no branch.
    """
    eye = torch.eye(gram.shape[-1], dtype=torch.float64, device=gram.device)
    jitter *= 10 if gram.dtype == torch.float32 else 1
    gram = gram.double()
    ridge = jitter * gram.diagonal(0, -2, -1).mean(-1)[..., None, None] * eye
    for _ in range(0 if trusted else 2):
        # With half the ridge, so that what passes is not on the brink.
        failed = torch.linalg.cholesky_ex((gram + ridge / 2).detach()).info[..., None, None]
        ridge = ridge.where(failed == 0, 50 * ridge)
    return _InverseFactor.apply(gram + ridge)
