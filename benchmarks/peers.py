"""Programs as they are usually written in Pyro."""

import math
from itertools import pairwise

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor, nn
from torch.nn.functional import softplus


class PlainVAE(nn.Module):
    """The architecture of Pyro's tutorial VAE: one softplus layer each way. Its likelihood takes logits."""

    def __init__(self, dim: int, hidden: int, latent: int, name: str = "vae") -> None:
        super().__init__()
        self.latent, self.name = latent, name
        self.decoder = nn.Sequential(nn.Linear(latent, hidden), nn.Softplus(), nn.Linear(hidden, dim))
        self.encoder = nn.ModuleList(
            [nn.Linear(dim, hidden), nn.Linear(hidden, latent), nn.Linear(hidden, latent)]
        )

    def model(self, x: Tensor) -> None:
        pyro.module(f"{self.name}.decoder", self.decoder)
        with pyro.plate("rows", len(x), dim=-1):
            z = pyro.sample("z", dist.Normal(x.new_zeros(self.latent), 1.0).to_event(1))
            pyro.sample("obs", dist.Bernoulli(logits=self.decoder(z), validate_args=False).to_event(1), obs=x)

    def guide(self, x: Tensor) -> None:
        pyro.module(f"{self.name}.encoder", self.encoder)
        body, loc, log_scale = self.encoder
        with pyro.plate("rows", len(x), dim=-1):
            hidden = softplus(body(x))
            pyro.sample("z", dist.Normal(loc(hidden), log_scale(hidden).exp()).to_event(1))

    def generate(self, like: Tensor) -> Tensor:
        return dist.Bernoulli(logits=self.decoder(torch.randn(len(like), self.latent))).sample()

    def embed(self, x: Tensor) -> Tensor:
        return self.encoder[1](softplus(self.encoder[0](x)))

    @torch.no_grad()
    def log_density(self, x: Tensor, num_samples: int, rows_at_once: int = 4) -> Tensor:
        """Importance sampling with a particle plate, in chunks small enough for the cache."""
        values = []
        for batch in x.split(rows_at_once):
            with pyro.validation_enabled(False), pyro.plate("particles", num_samples, dim=-2):
                guide = poutine.trace(self.guide).get_trace(batch)
                model = poutine.trace(poutine.replay(self.model, trace=guide)).get_trace(batch)
            model.compute_log_prob()
            guide.compute_log_prob()
            weights = (
                model.nodes["obs"]["log_prob"] + model.nodes["z"]["log_prob"] - guide.nodes["z"]["log_prob"]
            )
            values.append(weights.logsumexp(0) - math.log(num_samples))
        return torch.cat(values)


class PlainBeliefNet(nn.Module):
    def __init__(self, dims: tuple[int, ...] = (784, 200, 200, 200)) -> None:
        super().__init__()
        self.top = nn.Parameter(torch.zeros(dims[-1]))
        self.down = nn.ModuleList(nn.Linear(above, below) for below, above in pairwise(dims))
        self.up = nn.ModuleList(nn.Linear(below, above) for below, above in pairwise(dims))

    def model(self, observations: dict[str, Tensor]) -> None:
        pyro.module("down", self.down)
        with pyro.plate("rows", len(observations["obs"])):
            logits = pyro.param("top", self.top)
            for level in range(len(self.down), 0, -1):
                logits = self.down[level - 1](
                    pyro.sample(f"z{level}", dist.Bernoulli(logits=logits).to_event(1))
                )
            pyro.sample("obs", dist.Bernoulli(logits=logits).to_event(1), obs=observations["obs"])

    def guide(self, observations: dict[str, Tensor]) -> None:
        pyro.module("up", self.up)
        z = observations["obs"]
        with pyro.plate("rows", len(z)):
            for level, layer in enumerate(self.up, 1):
                z = pyro.sample(f"z{level}", dist.Bernoulli(logits=layer(z)).to_event(1))

    def generate(self, like: Tensor) -> Tensor:
        z = dist.Bernoulli(logits=self.top).sample((len(like),))
        for layer in reversed(self.down):
            z = dist.Bernoulli(logits=layer(z)).sample()
        return z

    def embed(self, x: Tensor) -> Tensor:
        for layer in self.up:
            x = layer(x).sigmoid()
        return x


def hierarchical_regression(x: Tensor, group: Tensor, y: Tensor) -> None:
    mean = pyro.sample("mean", dist.Normal(0.0, 5.0))
    spread = pyro.sample("spread", dist.HalfNormal(2.0))
    slopes = pyro.sample("slopes", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    noise = pyro.sample("noise", dist.HalfNormal(2.0))
    with pyro.plate("groups", 20):
        intercept = pyro.sample("intercept", dist.Normal(mean, spread))
    with pyro.plate("rows", len(x)):
        pyro.sample("obs", dist.Normal(intercept[group] + x @ slopes, noise), obs=y)
