"""A sparse GP as a part of any Pyro program."""

import copy
from collections.abc import Collection
from typing import Any

import gpytorch
import pyro
import pyro.distributions as dist
import torch
from torch import Size, Tensor, nn

from ppdeep.distributions.integrated import Purpose, placeholder
from ppdeep.nn import sites
from ppdeep.nn.gp.conditional import Conditional
from ppdeep.nn.gp.hyperpriors import HyperPriors
from ppdeep.nn.gp.kernels import AffineMean, evaluate, make_kernel, relevances
from ppdeep.nn.gp.posteriors import POSTERIORS, Full, Natural
from ppdeep.nn.likelihood import Likelihood
from ppdeep.parts import Part, sizes

MOST_INDUCING = 4096
ROW_BY_ROW: tuple[Purpose, ...] = ("elbo", "density")


class _Process(nn.Module):
    """The generative parameters."""

    def __init__(self, inducing: Tensor, kernel: Any, mean: Any, jitter: float) -> None:
        super().__init__()
        self.inducing, self.kernel, self.mean, self.jitter = nn.Parameter(inducing), kernel, mean, jitter
        self.mean_by_rows = False

    def check(self, outputs: int) -> None:
        """Try the kernel and the mean, so that lazy buffers exist and a wrong shape fails here."""
        x = self.inducing.new_zeros(outputs + 2, self.inducing.shape[1]).normal_()
        with torch.no_grad():
            evaluate(self.kernel, x, x[:1])
            shape = tuple(self.mean(x).shape)
        self.mean_by_rows = shape == (len(x), outputs)
        if not self.mean_by_rows and shape not in ((len(x),), (1, len(x)), (outputs, len(x))):
            raise ValueError(f"For {len(x)} rows and {outputs} outputs, the mean gives the shape {shape}.")

    def mean_at(self, x: Tensor) -> Tensor:
        """[N, D], or [N, 1] if the outputs share it."""
        return self.mean(x) if self.mean_by_rows else torch.atleast_2d(self.mean(x)).T


class GPLayer(Part):
    """``output_dim`` GPs on the same inputs, each summarised by its values at M learned inducing points.

    Its sites are the whitened inducing values, ``name`` [D, M]; each row's remaining noise, ``name_noise``;
    and each hyper-parameter that its kernel or mean has a prior for.

    Args:
        kernel: a GPyTorch kernel, which is copied; a function from ``input_dim`` to one; or ``"rbf"``,
            ``"matern12"``, ``"matern32"``, ``"matern52"``, ``"periodic"``, ``"linear"`` or
            ``"spectral_mixture"``, each with a scale and a lengthscale for each input.
        mean: a GPyTorch mean; ``"zero"``; or ``"identity"``, cut or padded to ``output_dim``.
        guide: the covariance of q(u): ``"full"``; ``"natural"``, which is full and which `ppdeep.infer.adam`
            trains by natural gradients; ``"shared"``, one full matrix scaled for each output; ``"diagonal"``;
            or ``"point"``.
        shared_kernel: ``False`` gives each output its own hyper-parameters, at D times the cost.
        jitter: added to k(Z, Z), as a share of its mean diagonal.

    Example:
        >>> layer = GPLayer(1, num_inducing=16)
        >>> def model(x, y):
        ...     f = layer.model()
        ...     with pyro.plate("rows", len(x)):
        ...         pyro.sample("obs", dist.Poisson(f(x)[..., 0].exp()), obs=y)
        >>> def guide(x, y):
        ...     f = layer.guide()
        ...     with pyro.plate("rows", len(x)):
        ...         f.noise()
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int = 1,
        num_inducing: int = 128,
        kernel: Any = "rbf",
        mean: Any = "zero",
        guide: str = "full",
        *,
        shared_kernel: bool = True,
        jitter: float = 1e-6,
        name: str = "u",
    ) -> None:
        super().__init__()
        sizes((input_dim, output_dim, num_inducing), "input_dim, output_dim and num_inducing")
        if num_inducing > MOST_INDUCING:
            raise ValueError(f"num_inducing is limited to {MOST_INDUCING}, as each step costs its cube.")
        if not isinstance(guide, str) or guide not in POSTERIORS:
            raise ValueError(
                f"The guide of inducing values must be one of {', '.join(POSTERIORS)}, not {guide!r}."
            )
        if not isinstance(mean, gpytorch.means.Mean) and mean not in ("zero", "identity"):
            raise ValueError(f"mean must be 'zero', 'identity' or a GPyTorch mean, not {mean!r}.")
        self.name, self.shape = name, Size([output_dim, num_inducing])
        made = make_kernel(kernel, input_dim, Size([] if shared_kernel else [output_dim]))
        if made.batch_shape not in ((), (output_dim,)):
            raise ValueError(
                f"The kernel's batch shape must be empty or ({output_dim},), not {tuple(made.batch_shape)}."
            )
        mean = (
            AffineMean(input_dim, output_dim, mean == "identity")
            if isinstance(mean, str)
            else copy.deepcopy(mean)
        )
        self.process = _Process(torch.randn(num_inducing, input_dim), made, mean, jitter)
        self.process.check(output_dim)
        self.posterior = POSTERIORS[guide](output_dim, num_inducing)
        self.hyperpriors = HyperPriors(self.process)

    @property
    def kernel(self) -> Any:
        return self.process.kernel

    @property
    def inducing_points(self) -> Tensor:
        return self.process.inducing

    def model(self) -> Conditional:
        """Run the global sites of the model, outside the rows' plate, and return f."""
        sampled = self.hyperpriors.raw_parameters(self.process)
        sites.declare(self.name, {key: p for key, p in self.process.named_parameters() if key not in sampled})
        hypers = self.hyperpriors.sample(self.name, self.process, in_guide=False)
        zero = self.inducing_points.new_zeros(())
        u = pyro.sample(self.name, dist.Normal(zero, zero + 1).expand(self.shape).to_event(2))
        return Conditional(self.name, self.process, u, hypers)

    def guide(self, integrate: bool | Collection[Purpose] = False) -> Conditional:
        """Run the global sites of the guide, and return f.

        Args:
            integrate: let `ppdeep.infer.ELBO` and the evaluator integrate u out, for quieter gradients. That
                is right if each row's likelihood reads f at that row alone.
        """
        sites.declare(self.name, self.hyperpriors.raw_parameters(self.process))
        sites.register(self.name, posterior=self.posterior, hyperpriors=self.hyperpriors)
        hypers = self.hyperpriors.sample(self.name, self.process, in_guide=True)
        posterior = self.posterior()
        purposes = (
            () if isinstance(posterior, dist.Delta) else ROW_BY_ROW if integrate is True else integrate or ()
        )
        u = pyro.sample(self.name, posterior, infer={"integrate": purposes})
        return Conditional(self.name, self.process, u, hypers)

    def marginal(self) -> Conditional:
        """f with u integrated over its guide, outside any program. Hyper-parameters take their medians."""
        posterior = self.posterior()
        u = posterior.v if isinstance(posterior, dist.Delta) else placeholder(posterior, "density")
        return Conditional(self.name, self.process, u, {})

    def relevances(self) -> Tensor:
        """1 / lengthscale² for each input: [Q], or [D, Q] with a kernel for each output."""
        found = relevances(self.kernel, self.inducing_points.shape[1])
        if found is None:
            raise ValueError(
                f"Relevances need one kernel with lengthscales over the inputs of layer '{self.name}'."
            )
        return found

    @torch.no_grad()
    def initialize(self, x: Tensor, y: Tensor | None = None, noise: float = 0.3) -> None:
        """Put the inducing points at k-means centres of ``x`` [N, Q], and start q(u).

        With ``y`` [N, D], q(u) is the posterior of a regression with that ``noise``. Without, f starts close
        to its mean function, as a hidden layer should.
        """
        x = x.to(self.inducing_points)
        self.inducing_points.copy_(_centres(x, self.shape[1]))
        a, mean, _ = self.marginal().project(x)
        gaps = torch.zeros_like(mean) if y is None else (y.reshape(len(x), -1) - mean).nan_to_num()
        a, gaps = a.double(), gaps.double().expand(-1, self.shape[0])
        pull = gaps.T @ a if a.dim() == 2 else (gaps.T[:, None] @ a).squeeze(1)
        self.posterior.assign(a.mT @ a, pull, a.new_full((self.shape[0], 1), noise**2))

    @torch.no_grad()
    def follow(self, other: "GPLayer") -> None:
        """If another layer has another kind of q(u), start narrowly at its mean."""
        if type(other.posterior) is not type(self.posterior):
            mean = other.posterior().mean.double()
            precision = 100 * torch.eye(self.shape[1], dtype=mean.dtype, device=mean.device)
            self.posterior.assign(precision, 101 * mean, torch.ones_like(mean[:, :1]))

    def start_on(self, x: Tensor, data: Tensor, likelihood: Likelihood) -> None:
        """`initialize` a layer with a zero mean, whose outputs go to this likelihood of ``data``."""
        self.process.mean.bias.copy_(likelihood.initial_output())
        self.initialize(x, self.process.mean.bias + likelihood.rough_output(data))

    def width(self) -> int:
        """The most numbers that the layer holds for one row."""
        for_each = self.kernel.batch_shape or isinstance(self.posterior, Full | Natural)
        return self.shape.numel() if for_each else max(self.shape)


def _centres(x: Tensor, count: int) -> Tensor:
    from sklearn.cluster import KMeans

    distinct = x.unique(dim=0)
    if len(distinct) <= count:  # spare points go near the rows, where they can still be of use
        spare = distinct[torch.randint(len(distinct), (count - len(distinct),), device=x.device)]
        return torch.cat([distinct, spare + (0.2 * x.std(0, correction=0) + 1e-2) * torch.randn_like(spare)])
    order = torch.randperm(len(distinct), device=x.device)[: 50 * count]
    points = distinct[order].double().cpu().numpy()
    return torch.from_numpy(KMeans(count, init=points[:count], max_iter=10).fit(points).cluster_centers_).to(
        x
    )
