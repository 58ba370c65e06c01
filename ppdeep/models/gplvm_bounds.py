"""The GP-LVM's lower bound, term by term: in closed form from ψ statistics, or from the program's draws."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

from ppdeep.infer.batches import Rows
from ppdeep.infer.losses import divergence
from ppdeep.infer.particles import draw, log_prob_of
from ppdeep.nn import NormalPrior, sites
from ppdeep.nn.gp.kernels import rbf_parameters
from ppdeep.nn.gp.psi import expected_squares

MOST_PSI_CELLS = 2**28


@dataclass(frozen=True)
class Bound:
    """F = data_fit + hidden_fit + entropy - kl, in nats.

    Attributes:
        data_fit: E log p(x | f_1), less the KL of that layer's inducing values.
        hidden_fit: the same for each hidden layer, summed.
        entropy: of the guide, over the hidden layers.
        kl: KL(q ‖ p) at the top layer. For a point guide it is -log p, and F is no bound.

    A joint autoguide's entropy has no parts, and all of it goes to ``hidden_fit``.
    """

    data_fit: float
    hidden_fit: float
    entropy: float
    kl: float

    @property
    def total(self) -> float:
        return self.data_fit + self.hidden_fit + self.entropy - self.kl


def has_closed_form(model: Any) -> bool:
    plain = all(rbf_parameters(layer.kernel) and not layer.hyperpriors.log_scales for layer in model.layers)
    plain = plain and model.likelihood.has_closed_form and not model.likelihood.is_random
    return plain and type(model.prior) is NormalPrior


def _layer_fit(
    layer: Any,
    inputs: tuple[Tensor, Tensor],
    targets: tuple[Tensor, Any],
    noise: Tensor,
    seen: Tensor | None,
    scale: float,
    collapse: bool,
) -> Tensor:
    """E log N(targets | f(inputs), noise²) - KL(q(u) ‖ p(u)); inputs and targets are means and variances."""
    variance = noise.double().square().expand(layer.shape[0])
    squares = expected_squares(layer, *inputs, targets[0], seen, variance if collapse else None) + targets[1]
    count = len(targets[0]) if seen is None else seen.sum(0)
    posterior = layer.posterior()
    prior = dist.Normal(torch.zeros_like(posterior.mean), 1.0).to_event(2)
    kl = torch.distributions.kl_divergence(posterior, prior)
    return -0.5 * scale * (squares / variance + count * (2 * math.pi * variance).log()).sum() - kl


def closed_form(
    model: Any, x: Tensor, scale: float, collapse: bool = False, has_holes: bool = True
) -> list[Tensor]:
    """The four terms of `Bound`, for a free-form or point guide, with each row counted ``scale`` times."""
    if len(x) * model.layers[0].shape[1] ** 2 > MOST_PSI_CELLS:
        raise ValueError(
            "The ψ statistics of so many rows and inducing points exceed 1 GB: use guide='amortized'."
        )
    likelihood = model.likelihood
    layers = [(loc.double(), s.double().square()) for loc, s in model.latents.table(likelihood.features(x))]
    (y, log_slope), seen = likelihood.standardised(x.double()), ~x.isnan()
    fit = _layer_fit(
        model.layers[0],
        layers[0],
        (y.nan_to_num(), 0.0),
        likelihood.noise(),
        seen.double() if has_holes else None,
        scale,
        collapse,
    )
    hidden = entropy = torch.zeros_like(fit)
    for level, (loc, spread) in enumerate(layers[:-1], 1):
        hidden = hidden + _layer_fit(
            model.layers[level],
            layers[level],
            (loc, spread.sum(0)),
            model.hidden_noise(level),
            None,
            scale,
            collapse,
        )
        entropy = entropy + _entropy(spread, model.latents.is_point)
    loc, spread = layers[-1]
    kl = 0.5 * (loc.square() + spread + math.log(2 * math.pi)).sum() - _entropy(
        spread, model.latents.is_point
    )
    return [fit + scale * log_slope.where(seen, 0.0).sum(), hidden, scale * entropy, scale * kl]


def _entropy(spread: Tensor, is_point: bool) -> Tensor:
    return spread.sum() if is_point else 0.5 * (2 * math.pi * math.e * spread).log().sum()  # a point's is 0


class ClosedFormBound:
    """The loss of a GP-LVM with a free-form or point guide, an RBF kernel and Gaussian noise.

    It is the program's ELBO with the latents integrated out. Given all rows at once, it sets each q(u) to its
    optimum, and so equals the collapsed bound; on minibatches, q(u) trains by gradient.
    """

    def __call__(
        self, model: Any, guide: Callable, /, x: Tensor, y: None = None, *, num_data: int | None = None
    ) -> Tensor:
        owner = model.__self__
        if not (has_closed_form(owner) and hasattr(owner.latents, "table")):
            raise ValueError(
                "This loss needs a free-form or point guide, RBF kernels, Gaussian noise and a normal prior."
            )
        scale = (num_data or len(x)) / len(x)
        collapse = scale == 1 and len(x) == len(owner.latents.table.features)
        sites.register(
            owner.name, latents=owner.latents, likelihood=owner.likelihood, log_noises=owner.log_noises
        )
        for layer in owner.layers:
            sites.declare(layer.name, dict(layer.process.named_parameters()))
            sites.register(layer.name, posterior=None if collapse else layer.posterior)
        fit, hidden, entropy, kl = closed_form(owner, x, scale, collapse, owner.latents.has_holes)
        return (kl - fit - hidden - entropy).to(owner.likelihood.blank)

    def settle(self, model: Any, guide: Callable, /, *args: Any, **kwargs: Any) -> None:
        """After an update q(u) is a step behind; the loop calls this before it scores or keeps a state."""
        self(model, guide, *args, **kwargs)


def sampled(model: Any, rows: Rows, num_samples: int) -> Bound:
    terms, top = (
        dict.fromkeys(("data_fit", "hidden_fit", "entropy", "kl"), 0.0),
        model._site(f"z{len(model.layers)}"),
    )

    def add(term: str, values: Tensor, share: float = 1.0) -> None:
        terms[term] += share * float(torch.atleast_2d(values).double().mean(0).sum())

    size = None if model.automatic else max(1, 2**21 // (num_samples * model._width()))
    # An autoguide takes all rows at once, so its draws come one at a time.
    count, repeats = (None, num_samples) if model.automatic else (num_samples, 1)
    for batch in (b for _ in range(repeats) for b in replace(rows, batch_size=size).batches(False)):
        with poutine.block():
            particles = draw(model.model, model.guide, batch, {}, count, purpose="elbo")
        add("data_fit", log_prob_of(particles.model[model._site("obs")]))
        for prior, posterior in particles.latent():
            name = posterior["name"]
            if name.removesuffix("_unconstrained") == top:
                add("kl", divergence(particles, prior, posterior))
            elif name.startswith(model._site("z")):
                add("hidden_fit", log_prob_of(prior or posterior), bool(prior))
                add("entropy", -log_prob_of(posterior))
            else:
                lowest = f"{name}_".startswith((model._site("u1_"), model._site("noise_")))
                term = "data_fit" if lowest else "hidden_fit"
                add(term, -divergence(particles, prior, posterior), len(batch[0]) / len(rows))
    return Bound(**{term: total / repeats for term, total in terms.items()})
