"""The deep GP on observed inputs (Damianou and Lawrence 2013; Salimbeni and Deisenroth 2017)."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module

from ppdeep import cuda, data, infer
from ppdeep.distributions import Cells
from ppdeep.infer.automatic import as_factory
from ppdeep.infer.batches import Loader, Rows
from ppdeep.infer.particles import draw
from ppdeep.models.density import LogDensity
from ppdeep.models.guided import Guided
from ppdeep.models.prediction import Prediction
from ppdeep.nn import LIKELIHOODS, MLP, Conditional, DiagonalGuide, Gaussian, GPLayer, Likelihood, sites
from ppdeep.nn.continuous import Unobserved
from ppdeep.nn.inputs import Inputs, TableInputs
from ppdeep.nn.likelihood import Summary
from ppdeep.nn.pca import principal_axes
from ppdeep.parts import choose, sizes

MOST_JOINT_ROWS = 4096
_BLOCK_CELLS = 2**21


class DeepGP(Guided):
    """GP layers from inputs to targets::

        h_L = f_L([x, z])      h_l = f_l(h_{l+1})      y ~ p(y | f_1(h_2))

    Each hidden f has a fixed linear mean. The latent inputs z ~ N(0, I) are optional; they let the model
    follow skewed and multimodal targets (Salimbeni et al. 2019). Site ``u1`` belongs to the output layer.

    Args:
        input_dim, output_dim: columns of ``x`` and of ``y``. All outputs share the hidden layers.
        hidden_dims: the hidden widths, from the input on; ``()`` is a plain sparse GP.
        kernel: as for `GPLayer`, for every layer. It sees standardised inputs.
        likelihood: ``"gaussian"``, ``"bernoulli"``, ``"categorical"``, or any other shared likelihood. With
            ``None`` nothing is observed, and `model` returns f(x) for your own program to use.
        guide: for the inducing values, as for `GPLayer`; a pair, for the hidden layers and for the last; or a
            factory such as ``pyro.infer.autoguide.AutoNormal``, which takes all global sites.
        latent_inputs: how many to add. With any, the default loss is importance-weighted.
        inputs: what reads the columns of ``x``; `from_data` sets it for a DataFrame.

    Example:
        >>> x = torch.linspace(-1, 1, 50)
        >>> model = DeepGP(1, num_inducing=16).fit(x, x.sign(), epochs=20, seed=0)
        >>> model.predict(x).quantile([0.05, 0.95]).shape
        torch.Size([2, 50])
    """

    _automates_rows = False
    _fewest_to_split = 20  # its prior guards a GP, which needs each of so few rows

    def __init__(
        self,
        input_dim: int,
        output_dim: int = 1,
        hidden_dims: int | Sequence[int] | None = None,
        num_inducing: int = 128,
        kernel: Any = "rbf",
        likelihood: str | Likelihood | None = "gaussian",
        guide: Any = ("shared", "natural"),
        *,
        latent_inputs: int = 0,
        shared_kernel: bool = True,
        inputs: Inputs | None = None,
        name: str = "",
    ) -> None:
        super().__init__(name)
        sizes((input_dim, output_dim, latent_inputs + 1), "input_dim, output_dim and latent_inputs + 1")
        self.inputs = Inputs() if inputs is None else copy.deepcopy(inputs)
        self.inputs.build(input_dim)
        width = self.inputs.num_features + latent_inputs
        self.hidden_dims = sizes(
            min(width, 16) if hidden_dims is None else hidden_dims, "hidden_dims", may_be_empty=True
        )
        self.latent_inputs, self.num_inducing = latent_inputs, num_inducing
        own: Any = "diagonal" if as_factory(guide) else guide
        inner, last = own if isinstance(own, tuple | list) and len(own) == 2 else [own] * 2
        with self._building():
            # Targets on a grid are no reason for more noise here: the inputs may well decide the grid point.
            given = (
                Gaussian(noise=0.1, min_noise=1e-3)
                if likelihood == "gaussian"
                else likelihood or Unobserved()
            )
            self.likelihood = choose(given, LIKELIHOODS, Likelihood, "likelihood")
            if self.likelihood.takes_labels:
                raise ValueError(
                    "A DeepGP's targets share one likelihood. Fit a model for each kind of target."
                )
            self.likelihood.build(output_dim)
            widths, depth = (width, *self.hidden_dims, self.likelihood.num_outputs), len(self.hidden_dims) + 1
            self.layers: Any = nn.ModuleList()  # from the input on
            for index in range(depth):
                kinds = ("identity", inner) if index < depth - 1 else ("zero", last)
                options: dict[str, Any] = {
                    "shared_kernel": shared_kernel,
                    "name": self._site(f"u{depth - index}"),
                }
                self.layers.append(
                    GPLayer(widths[index], widths[index + 1], num_inducing, kernel, *kinds, **options)
                )
            self.encoder: Any = None
            if latent_inputs:
                self.encoder = nn.Sequential(
                    MLP(self.inputs.num_features + self.likelihood.num_features, (64, 64)), DiagonalGuide()
                )
                self.encoder[1].build(64, latent_inputs, is_top=True)
        self.arguments["hidden_dims"] = self.hidden_dims
        self._automate(guide, None)

    def model(self, x: Tensor, y: Tensor | None = None, *, num_data: int | None = None) -> Tensor:
        """The generative program. Without ``y`` it draws one."""
        x, y = self._shaped(x, y)
        sites.register(self.name, likelihood=self.likelihood)
        with self.likelihood.sampled(self.name), self._last_layer(x, num_data) as (f, h):
            if isinstance(self.likelihood, Unobserved):
                value = self.likelihood(f(h)).mean.to(self.likelihood.blank)
                return pyro.deterministic(self._site("f"), value, event_dim=1)
            return pyro.sample(self._site("obs"), f.observed(h, self.likelihood), obs=y)

    @contextmanager
    def _last_layer(self, x: Tensor, num_data: int | None) -> Iterator[tuple[Conditional, Tensor]]:
        """Run the model up to its last function and that function's inputs, inside the rows' plate."""
        *hidden, last = (layer.model() for layer in self.layers)
        with sites.rows(self.name, len(x), num_data, self.device):
            h = self.inputs.features(x)
            if self.latent_inputs:
                h = _joined(h, pyro.sample(self._site("z1"), self._latent_prior()))
            for f in hidden:
                h = f(h)
            yield last, h

    def _guide(self, x: Tensor, y: Tensor | None = None, *, num_data: int | None = None) -> None:
        """Gaussian inducing values, and an encoder for the latent inputs. Each row's GP noise keeps its prior."""
        x, y = self._shaped(x, y)
        sites.register(self.name, encoder=self.encoder)
        # What a user's program does with f need not go row by row, as integrating u out requires.
        observed = not isinstance(self.likelihood, Unobserved)
        closed = self.likelihood.integrates if observed else ()
        purposes: set[Any] = {"elbo", "density"} if observed else {"density"}
        hidden = [layer.guide(purposes) for layer in self.layers[:-1]]
        last = self.layers[-1].guide({*purposes, *closed})
        self.likelihood.guide(self.name)
        with sites.rows(self.name, len(x), num_data, self.device):
            if self.latent_inputs:
                known = None if y is None else _joined(self.inputs.features(x), self.likelihood.features(y))
                pyro.sample(self._site("z1"), self._latent_prior() if known is None else self.encoder(known))
            for f in hidden:
                f.noise()
            last.noise(closed)

    def _latent_prior(self) -> Any:
        zeros = self.likelihood.blank.new_zeros(self.latent_inputs)
        return dist.Normal(zeros, zeros + 1).to_event(1)

    def _shaped(self, x: Tensor, y: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """One column may come as [N] or [N, 1]; anything else that would broadcast is refused."""
        if y is not None and isinstance(self.likelihood, Unobserved):
            raise ValueError(
                "With likelihood=None there is no y. Train the program that uses f, by ppdeep.fit."
            )
        shaped = [None if value is None else value.reshape(len(value), -1) for value in (x, y)]
        for value, (label, columns) in zip(shaped, self._columns().items(), strict=True):
            if value is not None and value.shape != (len(x), columns.dim):
                raise ValueError(
                    f"{label} must have shape ({len(x)}, {columns.dim}), not {tuple(value.shape)}."
                )
        return tuple(shaped)  # type: ignore[return-value]

    @classmethod
    def from_data(cls, x: Any, y: Any, **options: Any) -> Self:
        """An untrained model with the dimensions, scaling and starting values of the data.

        Unless ``options`` name a likelihood, targets of zeros and ones get a Bernoulli one.
        A DataFrame of inputs may have labels and missing cells, and its skewed columns are drawn in.
        """
        table, targets = data.read(x, labels=True), data.read(y, name="y").values
        if table.frame is not None:
            options.setdefault("inputs", TableInputs.of(table))
        if data.is_binary(targets):
            options.setdefault("likelihood", "bernoulli")
        return cls(table.values.shape[1], targets.shape[1], **options)._started_on([x, y])

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        validation: Any = None,
        device: Any = "auto",
        seed: int | None = None,
        **options: Any,
    ) -> Self:
        """Train on inputs ``x`` and targets ``y``, in which NaN means missing; or on a DataLoader of pairs.

        With no budget it stops when the bound stalls. ``validation`` is a pair ``(x, y)`` or a fraction. The
        ``options`` are those of `ppdeep.fit`: ``epochs``, ``max_time``, ``batch_size``, ``loss``, and so on.
        """
        return self._fit([x] if y is None else [x, y], validation, device, seed, **options)

    def log_density(self, x: Any, y: Any, *, num_samples: int = 1000, seed: int | None = None) -> LogDensity:
        """log p(y | x) for each row. Missing targets are integrated out."""
        tables = self._tables([x, y])
        exact = self._is_closed_form()
        with self._running(seed):
            found = self._estimate(self._rows(tables), 2 if exact else num_samples)
        values, stderr, ess = map(tables[0].wrap, (found.log_density, found.stderr * (not exact), found.ess))
        return (
            LogDensity(values, stderr, "exact") if exact else LogDensity(values, stderr, "lower_bound", ess)
        )

    def predict(self, x: Any, *, num_samples: int = 64, seed: int | None = 0) -> Prediction:
        """The distribution of the targets at ``x``: a mixture of ``num_samples`` draws through the layers."""
        (table,) = self._tables([x], {"x": self._columns()["x"]})
        count = 1 if self._is_closed_form() else sizes(num_samples, "num_samples")[0]
        with self._running(seed):
            frozen, rows = copy.deepcopy(self), self._rows([table.copy()])
            start = int(torch.randint(2**31, (), device="cpu"))

        def components(block: slice) -> Cells:
            with frozen._running(start + block.start):
                return frozen._components(rows.take(block), count)

        quantile_draws = 0 if self.likelihood.has_closed_form else 2048 * self.likelihood.dim
        block = max(1, cuda.room(_BLOCK_CELLS, self.device) // max(count * self._width(), quantile_draws))
        return Prediction(
            components, block, table, self.formats[1] if self.formats else data.Format(), frozen.likelihood
        )

    def _components(self, batch: tuple[Tensor, ...], count: int) -> Cells:
        moments: list[list[Tensor]] = []
        sampled: list[dict[str, Tensor]] = []

        def model(x: Tensor) -> None:
            with self.likelihood.sampled(self.name) as values, self._last_layer(x, None) as (f, h):
                moments.append([m.expand(each, len(x), self.likelihood.num_outputs) for m in f.moments(h)])
                sampled.append(values)

        each = 1 if self._draws_globals() else count  # then each component needs a draw of its own
        for _ in range(count // each):
            draw(model, self.guide, batch, {}, each, purpose="density")
        mean, variance = map(torch.cat, zip(*moments, strict=True))
        stacked = {key: torch.stack([values[key] for values in sampled])[:, None] for key in sampled[0]}
        with _reparametrize_module(self.likelihood, stacked):
            if self.likelihood.has_closed_form:
                return self.likelihood.integrated(mean, variance, "density")
            return self.likelihood(torch.normal(mean, variance.sqrt()))

    def sample_functions(self, x: Any, num_samples: int = 1, *, seed: int | None = None) -> Any:
        """Coherent draws of the whole function at up to 4096 rows, without the likelihood's noise.

        The result is the likelihood's mean, [num_samples, N(, D)]; for categorical targets, class
        probabilities. Each draw holds its latent inputs fixed across the rows.
        """
        (table,) = self._tables([x], {"x": self._columns()["x"]})
        if len(table.values) > MOST_JOINT_ROWS:
            raise ValueError(
                f"Joint draws cost N³ and take at most {MOST_JOINT_ROWS} rows. Use predict for more."
            )
        draws = []
        with self._running(seed):
            inputs = self.inputs.features(*self._rows([table]).take(slice(None)))
            for _ in range(sizes(num_samples, "num_samples")[0]):
                h = _joined(inputs, inputs.new_empty(self.latent_inputs).normal_())
                with self._automatic_sites(False):
                    for layer in self.layers:
                        h = layer.guide().draw_jointly(h)
                draws.append(self.likelihood.statistic(self.likelihood(h)))
        return table.unlabelled(torch.stack(draws).squeeze(2))

    def relevances(self) -> list[Tensor]:
        """Each layer's 1 / lengthscale², from the input on, for standardised inputs."""
        return [layer.relevances() for layer in self.layers]

    def _draws_globals(self) -> bool:
        hyperpriors = any(layer.hyperpriors.log_scales for layer in self.layers)
        return hyperpriors or self.likelihood.is_random or self.automatic is not None

    def _is_closed_form(self) -> bool:
        random = self.hidden_dims or self.latent_inputs or self._draws_globals()
        return not random and self.likelihood.has_closed_form

    def _columns(self) -> dict[str, Any]:
        return {"x": self.inputs, "y": self.likelihood}

    def _width(self) -> int:
        first, *later = (layer.width() for layer in self.layers)
        # Without latent inputs, the first layer runs once for all of a row's particles.
        return max([first // 8 if later and not self.latent_inputs else first, *later])

    def _estimate(self, rows: Any, num_samples: int) -> infer.Estimate:
        options: dict[str, Any] = {"prior_share": 0.2 if self.latent_inputs else 0.0, "width": self._width()}
        return infer.importance_sample(self.model, self.guide, rows, num_samples=num_samples, **options)

    def _score(self, num_samples: int, *batch: Tensor) -> Tensor:
        return -self._estimate(batch, num_samples).log_density.sum()

    def _adapt(self, rows: Rows | Loader, summaries: Sequence[Summary]) -> None:
        h, y = self.inputs.features(summaries[0].sample[:8192]), summaries[1].sample[:8192]
        h = _joined(h, h.new_empty(len(h), self.latent_inputs).normal_())
        for layer in self.layers[:-1]:
            weight = layer.process.mean.weight
            if weight.shape[1] < weight.shape[0]:
                weight.copy_(principal_axes(h, weight.shape[1])[0])
            if isinstance(self.arguments["kernel"], str):
                layer.kernel.outputscale = h.new_tensor(0.3)
            layer.initialize(h, noise=0.1)
            h = h @ weight
        self.layers[-1].start_on(h, y, self.likelihood)

    def _training_defaults(self, num_rows: int) -> dict[str, Any]:
        loss = infer.ImportanceWeighted(5) if self.latent_inputs else infer.ELBO()
        return {
            "loss": loss,
            "optimizer": infer.adam(0.03),
            "patience": 200,
            "batch_size": math.ceil(num_rows / math.ceil(num_rows / 512)),
        }


def _joined(x: Tensor, z: Tensor) -> Tensor:
    rows = torch.broadcast_shapes(x.shape[:-1], z.shape[:-1])
    return torch.cat([x.expand(*rows, -1), z.expand(*rows, -1)], -1)
