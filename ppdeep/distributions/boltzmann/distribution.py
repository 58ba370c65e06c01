"""Boltzmann machines as Pyro distributions over their lowest layer."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any, Self

import torch
from pyro.distributions import TorchDistribution, constraints
from pyro.ops.provenance import ProvenanceTensor
from torch import Size, Tensor

from ppdeep.distributions.boltzmann.annealing import AIS, AISWarning, LogPartition, anneal, independent
from ppdeep.distributions.boltzmann.gibbs import Gibbs
from ppdeep.distributions.boltzmann.machine import MOST_STATES, Machine, State
from ppdeep.distributions.boltzmann.units import Binary, OneHot, Real

SAMPLING_TEMPERATURES = 1000
MEAN_FIELD_ITERATIONS = 5
_LOSSES = "ppdeep.infer.ContrastiveDivergence, PersistentContrastiveDivergence or ParallelTempering"


class Boltzmann(TorchDistribution):
    """The distribution of a `Machine`'s lowest layer.

    Args:
        rates: each layer's mean on the data, where annealing starts. By default Gibbs chains estimate them.
        starts: some rows of data, where reverse annealing starts.
        log_z: log Z, if it is known and the weights are fixed.
        shift, scale: for real units, the data is ``shift + scale * units``.
    """

    arg_constraints: dict[str, Any] = {}

    def __init__(
        self,
        machine: Machine,
        *,
        rates: Sequence[Tensor] | None = None,
        starts: Tensor | None = None,
        log_z: float | None = None,
        shift: Tensor | None = None,
        scale: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        wanted = list(zip(machine.sizes, machine.sizes[1:], strict=False))
        if (shapes := [tuple(weight.shape) for weight in machine.weights]) != wanted or not wanted:
            raise ValueError(
                f"Layers of {machine.sizes} units need weights of shapes {wanted}, not {shapes}."
            )
        self.machine, self.rates, self.starts, self.log_z = machine, rates, starts, log_z
        self.shift, self.scale = shift, scale
        super().__init__(machine.batch_shape, Size(machine.sizes[:1]), validate_args)

    @property
    def support(self) -> Any:
        real = isinstance(self.machine.units[0], Real)
        return constraints.independent(constraints.real if real else constraints.boolean, 1)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:
        expanded = copy.copy(self)
        expanded._batch_shape = Size(batch_shape)
        return expanded

    def as_units(self, value: Tensor) -> Tensor:
        if self.shift is not None and self.scale is not None:
            value = (value - self.shift) / self.scale
        return value.to(self.machine.biases[0].dtype)

    def as_data(self, units: Tensor) -> Tensor:
        return units if self.shift is None or self.scale is None else self.shift + self.scale * units

    def log_jacobian(self, value: Tensor) -> Any:
        if self.scale is None:
            return 0.0
        return -(self.scale.log() * ~value.isnan()).sum(-1).to(self.machine.biases[0].dtype)

    def _given(self, value: Tensor) -> tuple[Machine, Tensor]:
        if self._validate_args:
            self._validate_sample(value)
        upper, term = self.machine.given(self.as_units(value))
        return upper, term + self.log_jacobian(value)

    def unnormalized_log_prob(self, value: Tensor) -> Tensor:
        """log p(value) + log Z: minus the free energy."""
        upper, term = self._given(value)
        if upper.num_states > MOST_STATES:
            raise NotImplementedError(
                f"The hidden layers are too large to sum over. Train with {_LOSSES}, which read "
                "unnormalized_bound, and score with ppdeep.DBM.log_density."
            )
        return term + upper.log_sum()

    def unnormalized_bound(self, value: Tensor) -> Tensor:
        """What the losses raise: `unnormalized_log_prob`, or a lower bound where that is intractable."""
        return self.unnormalized_log_prob(value)

    def log_prob(self, value: Tensor) -> Tensor:
        """Exact if one side is small. Otherwise it rests on `log_partition`, and the weights must be fixed."""
        if isinstance(value, ProvenanceTensor):  # render_model asks only what the result depends on
            return self.unnormalized_bound(value)
        if self.log_z is not None:
            return self.unnormalized_log_prob(value) - self.log_z
        if self.machine.num_states <= MOST_STATES:
            return self.unnormalized_log_prob(value) - self.machine.log_sum()
        if any(tensor.requires_grad for tensor in self.machine.tensors()):
            raise NotImplementedError(
                f"Z is intractable, so log_prob has no gradient for these weights. Train with {_LOSSES}, "
                "which read unnormalized_log_prob; or, to score, fix the weights with requires_grad_(False)."
            )
        return self.unnormalized_log_prob(value) - self.log_partition().value

    def log_partition(self, ais: AIS | None = None) -> LogPartition:
        """log Z, with its error."""
        if self.machine.batch_shape:
            raise NotImplementedError(
                "Each row has a Z of its own here, as the biases have batch dimensions."
            )
        found = (ais or AIS())(self.machine, self.base, self.starts)
        if not found.agreed:
            warnings.warn(
                f"After {found.num_temperatures} temperatures, log Z is {found.forward:.2f} forward and "
                f"{found.reverse:.2f} in reverse; the larger is used, ± {found.stderr:.2f}. "
                "For more, pass ais=ppdeep.infer.AIS(max_temperatures=…).",
                AISWarning,
                stacklevel=2,
            )
        return found

    @torch.no_grad()
    def base(self) -> Machine:
        """Independent units at their base rates."""
        if self.rates is not None:
            return independent(self.machine, dict(enumerate(self.rates)))
        odd = {i: self.machine.biases[i] for i in self.machine.side(1)}
        state = Gibbs(self.machine, self.machine.draw(odd, (64, *self.machine.batch_shape))).sweep(20)
        return independent(self.machine, {i: 0.9 * s.mean(0) + 0.05 for i, s in state.items()})

    @torch.no_grad()
    def sample(self, sample_shape: Any = Size(), num_temperatures: int = SAMPLING_TEMPERATURES) -> Tensor:  # noqa: B008
        """Exact draws if one side is small; otherwise each is the end of a chain annealed from base rates."""
        shape, machine = self.shape(sample_shape), self.machine
        if machine.batch_shape:
            biases = [bias.expand(*shape[:-1], -1) for bias in machine.biases]
            machine = Machine(machine.units, biases, machine.weights)
        count = shape[:-1].numel() // machine.batch_shape.numel()
        if machine.num_states <= min(MOST_STATES, 4 * num_temperatures * count):
            return self.as_data(machine.exact_sample(count)[0].reshape(shape))
        state = anneal(machine, self.base(), count, num_temperatures)
        return self.as_data(Gibbs(machine, state).sweep(num_temperatures // 10)[0].reshape(shape))

    @torch.no_grad()
    def hidden_state(self, value: Tensor) -> State:
        """A draw of the odd layers that suits these values, for chains to start from."""
        fields = self.hidden_fields(self.machine.given(self.as_units(value))[0])
        return self.machine.draw({i + 1: field for i, field in fields.items() if i % 2 == 0})

    @torch.no_grad()
    def hidden_fields(self, upper: Machine, iterations: int = MEAN_FIELD_ITERATIONS) -> State:
        """The mean-field posterior of the machine that `Machine.given` leaves."""
        rates = self.rates[1:] if self.rates else upper.means()
        return upper.mean_field({i: rates[i] for i in upper.side(1)}, iterations if upper.weights else 1)

    @torch.no_grad()
    def gibbs(self, value: Tensor, num_steps: int = 1) -> Tensor:
        """Where chains that start at ``value`` are after some sweeps."""
        return self.as_data(Gibbs(self.machine, self.hidden_state(value)).sweep(num_steps)[0])


class RestrictedBoltzmann(Boltzmann):
    """p(x) ∝ Σ_h exp(x W h + a·x + b·h), over bits x [D] and h [K].

    Args:
        weight: [D, K].
        visible_bias, hidden_bias: [..., D] and [..., K].
        noise: makes x real, N(noise² (W h + a), noise²) given h; [D].
        options: those of `Boltzmann`.
    """

    def __init__(
        self,
        weight: Tensor,
        visible_bias: Tensor,
        hidden_bias: Tensor,
        noise: Tensor | None = None,
        **options: Any,
    ) -> None:
        visible = Binary() if noise is None else Real(noise**-2)
        super().__init__(Machine([visible, Binary()], [visible_bias, hidden_bias], [weight]), **options)


class DeepBoltzmann(Boltzmann):
    """p(x) ∝ Σ exp(x W_1 h_1 + h_1 W_2 h_2 + … + b_0·x + b_1·h_1 + …), over layers of bits.

    Args:
        weights: [n_l, n_{l+1}], from the data up.
        biases: [..., n_l], for the data and for each hidden layer.
        options: those of `Boltzmann`.
    """

    def __init__(self, weights: Sequence[Tensor], biases: Sequence[Tensor], **options: Any) -> None:
        super().__init__(Machine([Binary() for _ in biases], biases, weights), **options)

    def unnormalized_bound(self, value: Tensor) -> Tensor:
        """The mean-field bound, entropy included. Layers 2, 4, … are summed out given the others' means."""
        upper, term = self._given(value)
        fields = self.hidden_fields(upper)
        return term + upper.mean_field_bound({i: fields[i] for i in upper.side(0)})

    def sampled_score(self, value: Tensor, num_steps: int) -> Tensor:
        """log f at a draw from the posterior, by Gibbs sweeps from the mean field's first pass.

        Once the chain has mixed, its gradient is that of `unnormalized_log_prob` on average. Its value is not.
        """
        upper, term = self._given(value)
        with torch.no_grad():
            fields = self.hidden_fields(upper, 1)
            chains = Gibbs(upper, upper.draw({i: fields[i] for i in upper.side(1)}))
            chains.sweep(num_steps - 1)
            chains.update(0)
        return term + upper.marginal({i: chains.state[i] for i in upper.side(0)})[0]


class LabelledBoltzmann(Boltzmann):
    """An RBM whose hidden units also see a one-hot label, which is summed out here.

    Args:
        weights: [D, K] and [K, C].
        biases: [D], [K] and [C].
    """

    def __init__(self, weights: Sequence[Tensor], biases: Sequence[Tensor], **options: Any) -> None:
        super().__init__(Machine([Binary(), Binary(), OneHot()], biases, weights), **options)
        self._last: list[Tensor] = []  # shared with expanded copies

    def class_scores(self, value: Tensor) -> Tensor:
        """log f(value, label) for each label: minus its free energy, [..., C]."""
        if (
            not self._last or self._last[0] is not value
        ):  # a program asks twice: for p(value), and p(label | value)
            upper, term = self._given(value)
            fields = upper.biases[0][..., None, :] + upper.weights[0].T
            self._last[:] = value, term[..., None] + upper.biases[1] + Binary().log_normalizer(fields)
        return self._last[1]

    def unnormalized_log_prob(self, value: Tensor) -> Tensor:
        return self.class_scores(value).logsumexp(-1)

    def of_class(self, label: Tensor) -> Boltzmann:
        """The RBM that is left once the label [...] is known."""
        (weight, label_weight), (visible, hidden, _) = self.machine.weights, self.machine.biases
        rates = self.rates and self.rates[:2]
        return RestrictedBoltzmann(weight, visible, hidden + label_weight.T[label], rates=rates)
