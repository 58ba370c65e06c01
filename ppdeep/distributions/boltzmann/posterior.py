"""What a Boltzmann machine says about rows of data: their mass, their hidden layers and their missing cells."""

import torch
from torch import Tensor

from ppdeep.distributions.boltzmann.annealing import anneal, annealed_log_weights, log_mean
from ppdeep.distributions.boltzmann.distribution import Boltzmann
from ppdeep.distributions.boltzmann.gibbs import Gibbs
from ppdeep.distributions.boltzmann.machine import Machine

MOST_ROW_STATES = 2**12
_MEAN_FIELD_ITERATIONS = 30
_TEMPERATURES = {False: 20, True: 300}  # for complete rows, and for rows with holes
_SWEEPS = 30


class Posterior:
    """The machine that is left for each row of ``x`` [N, D]: summed if it is small, and otherwise annealed.

    Use it without autograd. Layers count from 0, the data.
    """

    def __init__(self, fn: Boltzmann, x: Tensor) -> None:
        self.fn, self.x = fn, fn.as_units(x)
        self.has_holes = bool(self.x.amax().isnan())
        self.machine, term = fn.machine.given_some(self.x) if self.has_holes else fn.machine.given(self.x)
        self.term = term + fn.log_jacobian(x)
        self.is_exact = self.machine.num_states <= MOST_ROW_STATES

    def _mean_field(self) -> list[Tensor]:
        filled = self.x.where(~self.x.isnan(), self.fn.base().means()[0]) if self.has_holes else self.x
        fields = self.fn.hidden_fields(self.fn.machine.given(filled)[0], _MEAN_FIELD_ITERATIONS)
        return [fields[i] for i in sorted(fields)]

    def _base(self) -> Machine:
        """The mean-field posterior; the more of a row is missing, the nearer it is held to the base rates."""
        if not self.has_holes:
            return Machine(self.machine.units, self._mean_field())
        rates, seen = self.fn.base(), ~self.x.isnan()
        units, bias = rates.units[0].switched_off(rates.biases[0], seen)
        share = seen.to(bias).mean(-1, keepdim=True)
        hidden = [a.lerp(b, share) for a, b in zip(rates.biases[1:], self._mean_field(), strict=True)]
        return Machine([units, *rates.units[1:]], [bias, *hidden])

    def log_mass(self, num_chains: int) -> Tensor:
        """log p(x) + log Z, its standard error, and the effective number of chains: [3, N]."""
        if self.is_exact:
            value = (self.term + self.machine.log_sum()).double()
            return torch.stack([value, torch.zeros_like(value), torch.full_like(value, torch.inf)])
        log_weights = annealed_log_weights(
            self.machine, self._base(), num_chains, _TEMPERATURES[self.has_holes]
        )
        return torch.stack(log_mean(log_weights + self.term))

    def _chains(self, count: int) -> Gibbs:
        return Gibbs(self.machine, anneal(self.machine, self._base(), count, _TEMPERATURES[self.has_holes]))

    def _by_layer(self, values: dict[int, Tensor]) -> list[Tensor]:
        layers = [values[i] for i in sorted(values)]
        lowest = layers.pop(0).where(self.x.isnan(), self.x) if self.has_holes else self.x
        return [self.fn.as_data(lowest), *layers]

    def draws(self, count: int) -> list[Tensor]:
        """Each layer [count, N, n_l]; every draw has a chain of its own."""
        exact = self.is_exact
        return self._by_layer(
            self.machine.exact_sample(count) if exact else self._chains(count).sweep(_SWEEPS)
        )

    def means(self, num_chains: int) -> list[Tensor]:
        """Each layer's mean [N, n_l]: by mean field for complete rows, and by chains for rows with holes."""
        if self.is_exact:
            return self._by_layer(self.machine.exact_means())
        if not self.has_holes:
            return self._by_layer(dict(enumerate(Machine(self.machine.units, self._mean_field()).means())))
        chains, machine = self._chains(num_chains), self.machine
        sums = {i: torch.zeros_like(state[0]) for i, state in chains.state.items()}
        for sweep in range(1, _SWEEPS + 1):
            state = chains.sweep(3)
            for i, mean in sums.items():
                mean.lerp_(machine.units[i].mean(machine.field(i, state)).mean(0), 1 / sweep)
        return self._by_layer(sums)
