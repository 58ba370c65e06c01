"""The GP latent variable model (Titsias and Lawrence 2010) and its deep form (Damianou and Lawrence 2013)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pyro
import torch
from torch import Tensor, nn

from ppdeep import data, infer
from ppdeep.distributions.integrated import noisy
from ppdeep.infer.automatic import as_factory
from ppdeep.infer.batches import Loader, Rows
from ppdeep.models import gplvm_bounds
from ppdeep.models.directed import Directed
from ppdeep.models.gplvm_guides import Amortized, FreeForm
from ppdeep.models.guided import Guided
from ppdeep.models.unsupervised import has_holes
from ppdeep.nn import LIKELIHOODS, Gaussian, GPLayer, Likelihood, sites
from ppdeep.nn.likelihood import Summary
from ppdeep.nn.pca import principal_axes, whitening
from ppdeep.nn.priors import as_prior
from ppdeep.parts import choose, sizes

_MOST_ROWS_FOR_FREE_FORM = 2000


class DeepGPLVM(Guided, Directed):
    """GP layers from a latent to the data, with noise between them::

        z_L ~ N(0, I)      z_l = f_{l+1}(z_{l+1}) + σ_l ε      x ~ p(x | f_1(z_1))

    Each hidden f has the identity, cut or padded, as its mean. Site ``u1`` belongs to f_1.

    Args:
        dim: columns of data.
        latent_dims: the size of each layer, nearest the data first.
        kernel: as for `GPLayer`, for every layer.
        likelihood, prior: as for `DLGM`.
        guide: for the latents.
            ``"free_form"`` has a Gaussian for each training row in each layer, and ``"point"`` a point. With
            the RBF kernel and Gaussian noise, both train on the closed-form, collapsed bound.
            ``"amortized"`` has an encoder and samples through the layers, so it takes minibatches of any
            amount of data; a name or object as for `DLGM` sets its form at the top layer.
            ``"auto"`` is free-form for one layer, at most 2000 rows and a closed form; else amortised.
            A factory such as ``pyro.infer.autoguide.AutoNormal`` takes the inducing values too.
        inducing_guide: for the inducing values, as for `GPLayer`.
        num_rows: the training rows that a guide has parameters for. A fit sets it.
    """

    _fewest_to_split = 20  # as for a DeepGP

    def __init__(
        self,
        dim: int,
        latent_dims: int | Sequence[int] | None = None,
        num_inducing: int = 50,
        kernel: Any = "rbf",
        likelihood: str | Likelihood = "gaussian",
        prior: Any = "normal",
        guide: Any = "auto",
        *,
        inducing_guide: str = "shared",
        num_rows: int | None = None,
        name: str = "",
    ) -> None:
        super().__init__(name)
        (self.dim,) = sizes(dim, "dim")
        self.latent_dims = sizes(
            (min(dim, 10), min(dim, 5)) if latent_dims is None else latent_dims, "latent_dims"
        )
        if guide == "point" and likelihood == "gaussian":
            # Points can copy a column exactly, which would send that column's own noise to zero.
            likelihood = Gaussian(shared="noise")
        with self._building():
            self.likelihood, self.prior = (
                choose(likelihood, LIKELIHOODS, Likelihood, "likelihood"),
                as_prior(prior),
            )
            self.likelihood.build(self.dim)
            self.prior.build(self.latent_dims[-1], self.likelihood.num_features)
            if self.prior.uses_encoder:
                raise ValueError("A GP-LVM takes no VampPrior; prior='mixture' is as flexible.")
            outputs = (self.likelihood.num_outputs, *self.latent_dims)
            self.layers: Any = nn.ModuleList(  # nearest the data first
                GPLayer(
                    size,
                    outputs[i],
                    num_inducing,
                    kernel,
                    "identity" if i else "zero",
                    inducing_guide,
                    name=self._site(f"u{i + 1}"),
                )
                for i, size in enumerate(self.latent_dims)
            )
            self.log_noises = nn.ParameterList(torch.full((size,), -1.5) for size in self.latent_dims[:-1])
            dims = (*self.latent_dims[:-1], self.prior.free_dim)
            self.latents: Any
            if guide in ("free_form", "point"):
                self.latents = FreeForm(num_rows, self.likelihood.num_features, dims, guide == "point")
            else:
                head = (
                    "diagonal" if guide in ("auto", "amortized", "amortised") or as_factory(guide) else guide
                )
                self.latents = Amortized(self.likelihood.num_features, dims, head)
        self.arguments.update(
            {"latent_dims": self.latent_dims}
            if "latent_dims" in self.arguments
            else {"latent_dim": self.latent_dims[0]}
        )
        self._automate(guide, num_rows)

    def hidden_noise(self, level: int) -> Tensor:
        """σ_l, the scale of the noise in each dimension of layer ``level``."""
        return 1e-3 + self.log_noises[level - 1].exp()

    def model(self, x: Tensor | None, y: None = None, *, num_data: int | None = None) -> Tensor:
        """The generative program. With ``x=None`` it draws ``num_data`` new rows."""
        sites.register(self.name, likelihood=self.likelihood, prior=self.prior, log_noises=self.log_noises)
        functions, depth = [layer.model() for layer in self.layers], len(self.layers)
        with (
            self.likelihood.sampled(self.name),
            sites.rows(self.name, self._count(x, y, num_data), num_data, self.device),
        ):
            z = pyro.sample(self._site(f"z{depth}"), self.prior())
            z = self.prior.standardised(z)
            for level in range(depth - 1, 0, -1):
                mean, variance, purpose = functions[level].at(z)
                below = noisy(mean, variance, self.hidden_noise(level), purpose)
                z = pyro.sample(self._site(f"z{level}"), below.to_event(1))
            return pyro.sample(self._site("obs"), functions[0].observed(z, self.likelihood), obs=x)

    def _guide(self, x: Tensor | None, y: None = None, *, num_data: int | None = None) -> Tensor | None:
        return self._guide_by(self.latents, x, y, num_data=num_data)

    def _guide_by(
        self, latents: Callable, x: Tensor | None, y: None = None, *, num_data: int | None = None
    ) -> Any:
        sites.register(self.name, latents=self.latents)
        functions = [self.layers[0].guide({"elbo", "density", *self.likelihood.integrates})]
        functions += [layer.guide({"elbo", "density", *self.latents.integrates}) for layer in self.layers[1:]]
        self.likelihood.guide(self.name)
        if x is None:
            return None
        with sites.rows(self.name, self._count(x, y, num_data), num_data, self.device):
            top = latents(self, functions, self.likelihood.features(x))
            functions[0].noise(self.likelihood.integrates)
        return top

    def bound(self, x: Any, *, num_samples: int = 64, seed: int | None = 0) -> gplvm_bounds.Bound:
        """The lower bound on log p(x), summed over the rows of the training data ``x``, term by term.

        It is in closed form where training is, and otherwise averages ``num_samples`` draws.
        """
        rows = self._rows(self._tables([x]))
        with self._running(seed):
            if self._stand_in() and not self._holds(rows.take(slice(None))[0]):
                raise ValueError("This guide bounds its training rows only. For other rows use log_density.")
            if gplvm_bounds.has_closed_form(self) and isinstance(self.latents, FreeForm):
                return gplvm_bounds.Bound(
                    *map(float, gplvm_bounds.closed_form(self, rows.take(slice(None))[0], 1.0))
                )
            return gplvm_bounds.sampled(self, rows, num_samples)

    def relevances(self) -> list[Tensor]:
        """1 / lengthscale² for each dimension of each layer, nearest the data first. Near 0 is switched off."""
        return [layer.relevances() for layer in self.layers]

    def sample(
        self, num_samples: int = 1, *, seed: int | None = None, latents: Any = None, layer: int | None = None
    ) -> Any:
        """New rows, held as the training data was.

        Args:
            latents, layer: start from these values [N, K] of a layer, by default the top one, and draw a row
                for each.
        """
        if latents is None:
            if layer is not None:
                raise ValueError("layer= says where latents= go; give both.")
            return super().sample(num_samples, seed=seed)
        level = self._layer(layer)
        values = self._rows([data.read(latents, self.latent_dims[level - 1], name="latents")]).take(
            slice(None)
        )[0]
        if not values.isfinite().all():
            raise ValueError("latents must be finite.")
        return self._generate(len(values), seed, {self._site(f"z{level}"): values.to(self.likelihood.blank)})

    def _stand_in(self) -> Callable | None:
        return (
            partial(self._guide_by, self.latents.nearby)
            if isinstance(self.latents, FreeForm)
            else super()._stand_in()
        )

    def _holds(self, x: Tensor) -> bool:
        return bool(self._in_table(x).all()) if isinstance(self.latents, FreeForm) else super()._holds(x)

    def _in_table(self, x: Tensor) -> Tensor:
        return self.latents.table.find(self.likelihood.features(x))[1] & (not self.latents.is_empty)

    def _knows(self, x: Tensor) -> Tensor:
        return ~has_holes(x) & self._in_table(x) if isinstance(self.latents, FreeForm) else super()._knows(x)

    def _embed(self, x: Tensor, layer: int) -> Tensor:
        return self.latents.means(self, self.likelihood.features(x))[layer - 1]

    def _width(self) -> int:
        return max(self.likelihood.integration_width(), *(layer.width() for layer in self.layers))

    @staticmethod
    def _for_tables(options: dict[str, Any]) -> dict[str, Any]:
        return {}

    def _open_arguments(self) -> list[str]:
        guide = ["guide", "num_rows"] if self.arguments["guide"] == "auto" else []
        return super()._open_arguments() + (["num_rows"] if isinstance(self.latents, FreeForm) else guide)

    def _settle(self, summaries: Sequence[Summary], rows: Rows | Loader) -> dict[str, Any]:
        changes, guide = super()._settle(summaries, rows), self.arguments["guide"]
        if guide == "auto":
            small = isinstance(rows, Rows) and len(rows) <= _MOST_ROWS_FOR_FREE_FORM
            # Through several layers, a mean-field guide tends to leave the top one unused.
            small = (
                small
                and len(self.layers) == 1
                and len(rows) * self.layers[0].shape[1] ** 2 <= gplvm_bounds.MOST_PSI_CELLS // 8
            )
            changes["guide"] = "free_form" if small and gplvm_bounds.has_closed_form(self) else "amortized"
        return changes

    def _adapt(self, rows: Rows | Loader, summaries: Sequence[Summary]) -> None:
        x = summaries[0].sample[:8192]
        features = self.likelihood.features(x)
        spreads, projection = (
            principal_axes(features, max(self.latent_dims))[1],
            whitening(features, max(self.latent_dims)),
        )
        self.latents.start(projection)
        scores = features @ projection + 0.1 * torch.randn_like(features[:, :1].expand(-1, len(spreads)))
        for index, (layer, size) in enumerate(zip(self.layers, self.latent_dims, strict=True)):
            if self.arguments["kernel"] == "rbf":  # a direction starts as relevant as it is in the data
                shares = (spreads[:size] ** 2 / (spreads[:size].square().sum() + 1e-12)).clamp(min=1e-3)
                layer.kernel.base_kernel.lengthscale = (2 / shares).sqrt()
            if index:
                self.log_noises[index - 1][size:] = 0  # the components that this layer has no room for
                layer.initialize(scores[:, :size], scores[:, : self.latent_dims[index - 1]])
            else:
                layer.start_on(scores[:, :size], x, self.likelihood)

    def _hold(self, rows: Rows | Loader) -> None:
        super()._hold(rows)
        if isinstance(self.latents, FreeForm):
            x = torch.cat([x for (x,) in rows.batches(False)])
            self.latents.hold(self.likelihood.features(x))
            self.latents.has_holes = bool(x.isnan().any())
            self.arguments["num_rows"] = len(rows)

    def _held_out_share(self, rows: Rows | Loader, options: dict[str, Any]) -> float | None:
        return None if isinstance(self.latents, FreeForm) else super()._held_out_share(rows, options)

    def _training_defaults(self, num_rows: int) -> dict[str, Any]:
        if not isinstance(self.latents, FreeForm):
            # Several layers creep along for minutes at the rate that suits one.
            rate, patience = (0.005, 300) if len(self.layers) == 1 else (0.015, 200)
            return {
                "loss": infer.ELBO(),
                "optimizer": infer.adam(rate),
                "batch_size": 256,
                "patience": patience,
            }
        loss = gplvm_bounds.ClosedFormBound() if gplvm_bounds.has_closed_form(self) else infer.ELBO()
        # Points gain for ever by shrinking along with the lengthscales, so their score need never stall.
        budget = {"epochs": 1000} if self.latents.is_point else {}
        return {"loss": loss, "optimizer": infer.adam(0.03), "batch_size": num_rows, "patience": 100} | budget


class GPLVM(DeepGPLVM):
    """z ~ N(0, I); x ~ p(x | f(z)), with f a GP. The arguments are those of `DeepGPLVM`, for one layer.

    Example:
        >>> model = GPLVM(5, latent_dim=2, num_inducing=10).fit(torch.randn(40, 5), epochs=10, seed=0)
        >>> model.transform(torch.randn(3, 5)).shape
        torch.Size([3, 2])
    """

    def __init__(
        self,
        dim: int,
        latent_dim: int | None = None,
        num_inducing: int = 50,
        kernel: Any = "rbf",
        likelihood: str | Likelihood = "gaussian",
        prior: Any = "normal",
        guide: Any = "auto",
        *,
        inducing_guide: str = "shared",
        num_rows: int | None = None,
        name: str = "",
    ) -> None:
        latent_dims = (min(dim, 10) if latent_dim is None else latent_dim,)
        options: dict[str, Any] = {"inducing_guide": inducing_guide, "num_rows": num_rows, "name": name}
        super().__init__(dim, latent_dims, num_inducing, kernel, likelihood, prior, guide, **options)
