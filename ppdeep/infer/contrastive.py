"""Losses for programs with Boltzmann machines, whose log Z has a gradient that only Gibbs chains can give.

Each runs an ordinary ``bound`` on the program, with ``mean log f(chains)`` standing in for each log Z. That has
log Z's gradient and not its value, so the loss is a gap in free energy, and no likelihood.
"""

from collections.abc import Callable
from typing import Any

import torch
from pyro.distributions import TorchDistribution
from pyro.poutine.messenger import Messenger
from torch import Size, Tensor, nn

from ppdeep.distributions.boltzmann import Boltzmann, DeepBoltzmann, Gibbs
from ppdeep.distributions.boltzmann.machine import State
from ppdeep.distributions.boltzmann.posterior import MOST_ROW_STATES
from ppdeep.infer.discrete import WakeSleep
from ppdeep.infer.losses import ELBO
from ppdeep.infer.particles import Site
from ppdeep.parts import sizes


class _Contrasted(TorchDistribution):
    """A Boltzmann site as the bound sees it. Its draws are the chains' states."""

    arg_constraints: dict[str, Any] = {}

    def __init__(self, fn: Boltzmann, name: str, step: "_Step") -> None:
        self.fn, self.name, self.step = fn, name, step
        super().__init__(fn.batch_shape, fn.event_shape, validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "_Contrasted":
        return _Contrasted(self.fn.expand(batch_shape), self.name, self.step)

    def log_prob(self, value: Tensor) -> Tensor:
        steps = self.step.loss.posterior_steps if isinstance(self.fn, DeepBoltzmann) else 0
        score = self.fn.sampled_score(value, steps) if steps else self.fn.unnormalized_bound(value)
        return score - self.step.log_z(self.name, self.fn, value)

    def sample(self, sample_shape: Any = Size()) -> Tensor:  # noqa: B008
        if self.fn.machine.batch_shape:
            return self.fn.sample(sample_shape)
        if self.name not in self.step.visible:
            raise ValueError(
                f"Site '{self.name}' is a Boltzmann machine: observe it, or sample it in the guide."
            )
        shape, rows = self.shape(sample_shape), self.step.visible[self.name].flatten(0, -2)
        chosen = torch.arange(shape[:-1].numel(), device=rows.device) % len(rows)
        return self.fn.as_data(rows[chosen].reshape(shape))


class _Step(Messenger):
    """One call of a loss: swaps the Boltzmann sites, and advances each one's chains once."""

    def __init__(self, loss: "ContrastiveDivergence") -> None:
        self.loss, self.has_swapped = loss, False
        self.visible: dict[str, Tensor] = {}
        self.surrogates: dict[str, Tensor] = {}

    def _pyro_sample(self, msg: Site) -> None:
        if isinstance(msg["fn"], Boltzmann) and msg["fn"].log_z is None:
            msg["fn"], self.has_swapped = _Contrasted(msg["fn"], msg["name"], self), True

    def log_z(self, name: str, fn: Boltzmann, value: Tensor) -> Tensor:
        if fn.machine.batch_shape and not isinstance(self.loss.bound, ELBO):
            # Such a bound compares a row's particles, so it needs the value of each one's log Z too.
            if fn.machine.num_states > MOST_ROW_STATES:
                raise ValueError(
                    f"Site '{name}' has a machine for each row, with an intractable Z. Only bound=ELBO() can "
                    "train that, so the latents that it depends on must be continuous."
                )
            return fn.machine.log_sum()
        if name not in self.surrogates:
            scores, self.visible[name] = self.loss.negative_phase(name, fn, torch.atleast_2d(value.detach()))
            shape = fn.machine.batch_shape
            self.surrogates[name] = scores.sum_to_size(shape) * (shape.numel() / scores.numel())
        return self.surrogates[name]


class ContrastiveDivergence(nn.Module):
    """CD-k (Hinton 2002): chains start at the data. It is quick, and biased towards models that mix badly.

    Args:
        num_steps: Gibbs sweeps in each training step.
        bound: the loss for the rest of the program; by default `ELBO`. Discrete latents need one such as
            `ReweightedWakeSleep`.
        posterior_steps: for a deep machine, Gibbs sweeps of the hidden layers given the data, in place of the
            mean field. That ignores their dependence on each other, and so starves the upper weights.
    """

    needs_score = True  # its value cannot tell a better model from a worse one

    def __init__(
        self, num_steps: int = 1, *, bound: Callable | None = None, posterior_steps: int = 0
    ) -> None:
        super().__init__()
        (self.num_steps,) = sizes(num_steps, "num_steps")
        self.bound, self.posterior_steps = ELBO() if bound is None else bound, posterior_steps
        if posterior_steps < 0 or (posterior_steps and not isinstance(self.bound, ELBO)):
            raise ValueError(
                "posterior_steps must be 0 or more, and gives a gradient that only ELBO can use."
            )

    def forward(self, model: Callable, guide: Callable, /, *args: Any, **kwargs: Any) -> Tensor:
        loss = self.bound((step := _Step(self))(model), guide, *args, **kwargs)
        if not step.has_swapped:
            raise ValueError(f"{type(self).__name__} found no Boltzmann site in this program. Use ELBO.")
        return loss

    def negative_phase(self, name: str, fn: Boltzmann, value: Tensor) -> tuple[Tensor, Tensor]:
        """log f of each chain, with its gradient, and the chains' lowest layer."""
        even = self._run(Gibbs(fn.machine, fn.hidden_state(value)))
        return fn.machine.marginal(even)[0], even[0]

    @torch.no_grad()
    def _run(self, chains: Gibbs) -> State:
        """The even layers after the sweeps. The last half sweep is left to be summed out."""
        chains.sweep(self.num_steps - 1)
        chains.update(0)
        return {i: chains.state[i] for i in chains.machine.side(0)}


class PersistentContrastiveDivergence(ContrastiveDivergence):
    """Chains that carry on from one training step to the next (Tieleman 2008). The loss object holds them.

    Args:
        num_chains: for each Boltzmann site.
        num_steps, options: as for `ContrastiveDivergence`.
    """

    def __init__(self, num_steps: int = 1, num_chains: int = 100, **options: Any) -> None:
        super().__init__(num_steps, **options)
        (self.num_chains,) = sizes(num_chains, "num_chains")
        self.shape: tuple[int, ...] = (self.num_chains,)

    def _held(self, name: str, fn: Boltzmann, value: Tensor) -> State:
        """The odd layers of a site's chains, which start at its first values."""
        if fn.machine.batch_shape:
            raise ValueError(
                f"Site '{name}' has a machine for each row, so no chain can persist. Use ContrastiveDivergence."
            )
        keys = {i: f"{name.replace('.', '/')}/{i}" for i in fn.machine.side(1)}
        if not all(key in self._buffers for key in keys.values()):
            rows = value.flatten(0, -2)
            chosen = torch.arange(Size(self.shape).numel(), device=rows.device).view(self.shape) % len(rows)
            for i, state in fn.hidden_state(rows[chosen]).items():
                self.register_buffer(keys[i], state)
        held = {i: self.get_buffer(key) for i, key in keys.items()}
        if any(state.shape[-1] != fn.machine.sizes[i] for i, state in held.items()):
            raise ValueError(f"This loss holds another machine's chains for site '{name}'. Make a new loss.")
        return held

    def negative_phase(self, name: str, fn: Boltzmann, value: Tensor) -> tuple[Tensor, Tensor]:
        held = self._held(name, fn, value)
        even = self._run(Gibbs(fn.machine, held))
        scores, fields = fn.machine.marginal(even)
        if torch.is_grad_enabled():  # evaluating the loss leaves the chains alone
            with torch.no_grad():
                for i, state in fn.machine.draw(fields).items():
                    held[i].copy_(state)
        return scores, even[0]


class ParallelTempering(PersistentContrastiveDivergence):
    """Persistent chains at several temperatures, from the base rates to the model, that swap their states.

    A step costs ``num_temperatures`` times as much, and lets chains cross between modes (Desjardins et al. 2010).
    """

    def __init__(
        self,
        num_steps: int = 1,
        num_chains: int = 100,
        num_temperatures: int = 8,
        **options: Any,
    ) -> None:
        super().__init__(num_steps, num_chains, **options)
        if sizes(num_temperatures, "num_temperatures")[0] < 2:
            raise ValueError("Parallel tempering needs at least two temperatures.")
        self.shape = (num_temperatures, self.num_chains)

    def negative_phase(self, name: str, fn: Boltzmann, value: Tensor) -> tuple[Tensor, Tensor]:
        held, advances = self._held(name, fn, value), torch.is_grad_enabled()
        with torch.no_grad():
            # The model comes first. Steps are finest near it, where the energy varies most.
            betas = 1 - torch.linspace(0, 1, self.shape[0], device=value.device).to(held[1]) ** 1.5
            chains = Gibbs(fn.machine, held, fn.base())
            chains.sweep(self.num_steps, betas[:, None, None])
            order = _swapped(betas, chains.log_ratio())[..., None]
            state = {i: s.gather(0, order.expand_as(s)) for i, s in chains.state.items()}
            for i in held if advances else ():
                held[i].copy_(state[i])
        return fn.machine.marginal({i: state[i][0] for i in fn.machine.side(0)})[0], state[0][0]


def _swapped(betas: Tensor, log_ratios: Tensor) -> Tensor:
    """Which state each temperature holds [T, C], after Metropolis swaps of the even pairs and then the odd."""
    levels = torch.arange(len(betas), device=betas.device)
    order = levels[:, None].expand_as(log_ratios)
    for parity in (0, 1):
        partner = (((levels + parity) ^ 1) - parity).clamp(0, len(betas) - 1)
        ratios = log_ratios.gather(0, order)
        gain = (betas - betas[partner])[:, None] * (ratios[partner] - ratios)
        accepted = torch.rand_like(gain).log()[levels.minimum(partner)] < gain
        order = order[partner].where(accepted, order)
    return order


class UpDown(ContrastiveDivergence):
    """The up-down algorithm (Hinton, Osindero and Teh 2006), for directed layers under a Boltzmann machine.

    Wake states train the generative weights, and the machine by CD; its chains' last states start the
    dreams that train the guide.
    """

    def __init__(self, num_steps: int = 3) -> None:
        super().__init__(num_steps, bound=WakeSleep())
