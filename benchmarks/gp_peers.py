"""Deep GPs as they are written in GPyTorch, started from a ppdeep model's own values."""

from typing import Any

import gpytorch
import torch
from gpytorch.models.deep_gps import DeepGP, DeepGPLayer
from gpytorch.variational import CholeskyVariationalDistribution, VariationalStrategy
from torch import Tensor


class _Layer(DeepGPLayer):
    """As ours: the outputs share a kernel and inducing points, and each has a full covariance."""

    def __init__(self, ours: Any, is_last: bool) -> None:
        (outputs, size), inputs = ours.shape, ours.inducing_points.shape[1]
        values = CholeskyVariationalDistribution(size, batch_shape=torch.Size([] if is_last else [outputs]))
        strategy = VariationalStrategy(self, ours.inducing_points.detach().clone(), values)
        super().__init__(strategy, inputs, None if is_last else outputs)
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=inputs))
        self.kernel.outputscale = ours.kernel.outputscale.detach()
        self.kernel.base_kernel.lengthscale = ours.kernel.base_kernel.lengthscale.detach()
        self.register_buffer("weight", ours.process.mean.weight)
        posterior = ours.posterior()
        root = posterior.colour(torch.eye(size)[:, None].expand(-1, outputs, -1)).permute(1, 2, 0).double()
        values.variational_mean.data = posterior.loc.detach().reshape_as(values.variational_mean).clone()
        values.chol_variational_covar.data = (
            torch.linalg.cholesky(root @ root.mT).detach().float().reshape_as(values.chol_variational_covar)
        )
        strategy.variational_params_initialized.fill_(1)

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        mean = (
            torch.zeros_like(x[..., 0]) if self.weight is None else (x @ self.weight.T[..., None]).squeeze(-1)
        )
        return gpytorch.distributions.MultivariateNormal(mean, self.kernel(x))


class PeerDeepGP(DeepGP):
    """It works on standardised data, and draws one sample a row in training, as ours does."""

    def __init__(self, ours: Any, num_data: int, lr: float = 0.01) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(_Layer(layer, layer is ours.layers[-1]) for layer in ours.layers)
        self.likelihood = gpytorch.likelihoods.GaussianLikelihood(
            noise_constraint=gpytorch.constraints.GreaterThan(1e-6)
        )
        self.likelihood.noise = ours.likelihood.noise().detach() ** 2
        bound = gpytorch.mlls.DeepApproximateMLL(
            gpytorch.mlls.VariationalELBO(self.likelihood, self, num_data)
        )
        vars(self).update(bound=bound, optimizer=torch.optim.Adam(self.parameters(), lr, fused=True))

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x

    def step(self, x: Tensor, y: Tensor) -> None:
        with gpytorch.settings.num_likelihood_samples(1), gpytorch.settings.debug(False):
            self.optimizer.zero_grad()
            (-self.bound(self(x), y)).backward()
            self.optimizer.step()

    @torch.no_grad()
    def components(self, x: Tensor, num_samples: int, rows_at_once: int = 256) -> tuple[Tensor, Tensor]:
        """The predictive mixture's means and variances, each [S, N]."""
        self.eval()
        with gpytorch.settings.num_likelihood_samples(num_samples), gpytorch.settings.debug(False):
            parts = [(f.mean, f.variance + self.likelihood.noise) for f in map(self, x.split(rows_at_once))]
        self.train()
        means, variances = zip(*parts, strict=True)
        return torch.cat(means, -1), torch.cat(variances, -1)


class PeerGPLVM(gpytorch.models.ApproximateGP):
    """As in GPyTorch's tutorial, but the outputs share inducing points and a kernel, which is faster."""

    def __init__(self, rows: int, dim: int, latent: int, inducing: int) -> None:
        values = CholeskyVariationalDistribution(inducing, batch_shape=torch.Size([dim]))
        super().__init__(VariationalStrategy(self, torch.randn(inducing, latent), values))
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=latent))
        self.likelihood = gpytorch.likelihoods.GaussianLikelihood(batch_shape=torch.Size([dim]))
        self.loc, self.log_scale = (torch.nn.Parameter(torch.randn(rows, latent) * s) for s in (1.0, 0.1))
        bound = gpytorch.mlls.VariationalELBO(self.likelihood, self, rows)
        vars(self).update(bound=bound, optimizer=torch.optim.Adam(self.parameters(), 0.01, fused=True))

    def forward(self, z: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(torch.zeros_like(z[..., 0]), self.kernel(z))

    def step(self, x: Tensor, rows: Tensor) -> None:
        posterior = torch.distributions.Normal(self.loc[rows], self.log_scale[rows].exp())
        kl = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0.0, 1.0)).sum(1).mean()
        with gpytorch.settings.debug(False):
            self.optimizer.zero_grad()
            (kl - self.bound(self(posterior.rsample()), x.T).sum()).backward()
            self.optimizer.step()
