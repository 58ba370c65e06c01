"""Layers for deep density models. Each encodes rows [..., D], with its log-determinant, and decodes them."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, logsigmoid, silu

_NEWTON_STEPS = 60


class Mixing(nn.Module):
    """y = x Q L U: a fixed matrix that `start` sets, and learned triangular factors."""

    onto = True
    fixed: Tensor
    unfixed: Tensor
    fixed_log_det: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.factors = nn.Parameter(torch.zeros(dim, dim))  # L below the diagonal and U above it
        self.log_diagonal = nn.Parameter(torch.zeros(dim))
        self.gain = min(1.0, 4 / dim**0.5)  # so that one learning rate suits any width
        for name, tensor in {
            "fixed": torch.eye(dim),
            "unfixed": torch.eye(dim),
            "fixed_log_det": 0.0,
        }.items():
            self.register_buffer(name, torch.as_tensor(tensor))

    def start(self, matrix: Tensor) -> None:
        self.fixed.copy_(matrix)
        self.unfixed.copy_(self.fixed.double().inverse())
        self.fixed_log_det.copy_(self.fixed.double().slogdet().logabsdet)

    def _triangles(self) -> tuple[Tensor, Tensor]:
        factors, diagonal = self.gain * self.factors, self.log_diagonal.exp()
        return factors.tril(-1) + torch.ones_like(diagonal).diag(), factors.triu(1) + diagonal.diag()

    def matrices(self) -> list[Tensor]:
        """The learned part, whose condition the invertibility penalty reads."""
        return [torch.matmul(*self._triangles())]

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        y = torch.linalg.multi_dot([x.reshape(-1, x.shape[-1]), self.fixed, *self._triangles()])
        return y.reshape(x.shape), self.fixed_log_det + self.log_diagonal.sum()

    def decode(self, y: Tensor) -> Tensor:
        x, (lower, upper) = y.reshape(-1, y.shape[-1]), self._triangles()
        x = torch.linalg.solve_triangular(upper, x, upper=True, left=False)
        return (torch.linalg.solve_triangular(lower, x, upper=False, left=False) @ self.unfixed).reshape(
            y.shape
        )


class Warp(nn.Module):
    """For each unit, a linear term plus a sum of sigmoids. It rises everywhere, and is onto."""

    onto = True

    def __init__(self, dim: int, knots: int = 6) -> None:
        super().__init__()
        self.dim = dim
        # Flat, so that weight decay, which is for matrices, leaves them alone.
        self.places = nn.Parameter(torch.linspace(-2.0, 2.0, knots).repeat_interleave(dim))
        self.log_steepness = nn.Parameter(torch.full((knots * dim,), 0.4))
        self.log_slopes = nn.Parameter(torch.full((knots * dim,), -1.0))
        self.log_linear = nn.Parameter(torch.full((dim,), -0.2))
        self.shift = nn.Parameter(torch.zeros(dim))

    def start(self, x: Tensor, least_gain: float = -math.inf) -> Tensor:
        """Take rows [N, D] to about N(0, 1) in each unit: each sigmoid climbs over one band of quantiles.

        A unit stays straight if that would gain it less than ``least_gain`` nats a row. Returns which are bent.
        """
        knots = len(self.places) // self.dim
        scores = torch.linspace(-1, 1, 2 * knots + 1, dtype=x.dtype, device=x.device) * min(
            2.6, math.log10(len(x) + 9) * 0.8
        )
        marks = x.sort(0).values[(torch.special.ndtr(scores) * (len(x) - 1)).round().long()]
        widths, climb = marks[::2].diff(dim=0).clamp(min=0.01), scores[2] - scores[0]
        linear = (0.7 * climb / widths.amax(0)).clamp(0.01, 2.0)
        steepness = 3 / widths
        self.places.copy_(marks[1::2].flatten())
        self.log_steepness.copy_(steepness.log().flatten() / 2)
        self.log_slopes.copy_(((climb - linear * widths).clamp(min=1e-3) * steepness / 4).log().flatten() / 3)
        self.log_linear.copy_((linear / 1.35).log() / 2)
        y, slope = self._with_slope(x, self._terms())
        straight = slope.log().mean(0) + (x.std(0, correction=0) / y.std(0, correction=0)).log() < least_gain
        self.straighten(straight)
        self.shift.sub_(self.encode(x)[0].mean(0))
        return ~straight

    def straighten(self, units: Tensor | slice = slice(None)) -> None:
        """Make these units nearly the identity, with sigmoids that are still tall enough to learn."""
        self.log_slopes.view(-1, self.dim)[:, units], self.log_linear[units] = -1.8, -0.15

    def _terms(self) -> tuple[Tensor, ...]:
        """The linear term, then for each sigmoid [K, D] its steepness, offset and height, and their product."""
        steepness = (2 * self.log_steepness).clamp(max=6).exp().view(-1, self.dim)
        slopes = 4 * (3 * self.log_slopes).exp().view(-1, self.dim)
        offsets = -steepness * self.places.view(-1, self.dim)
        return (2 * self.log_linear).exp() * 1.35 + 1e-3, steepness, offsets, slopes / steepness, slopes

    def _with_slope(self, x: Tensor, terms: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        linear, steepness, offsets, heights, slopes = terms
        y, slope = torch.addcmul(self.shift - heights.sum(0) / 2, linear, x), linear
        if torch.is_grad_enabled():
            rises = torch.addcmul(offsets, steepness, x[..., None, :]).clamp(-30, 30).sigmoid()
            return y + (heights * rises).sum(-2), slope + (slopes * (rises * (1 - rises))).sum(-2)
        slope = slope.expand_as(y).clone()
        for k in range(len(offsets)):  # a sigmoid at a time keeps many rows in the cache
            rise = torch.addcmul(offsets[k], steepness[k], x).clamp_(-30, 30).sigmoid_()
            y.addcmul_(heights[k], rise)
            slope.addcmul_(slopes[k], rise.addcmul_(rise, rise, value=-1))
        return y, slope

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        y, slope = self._with_slope(x, self._terms())
        return y, slope.log().sum(-1)

    def decode(self, y: Tensor) -> Tensor:
        with torch.no_grad():
            x = self._root(y.reshape(-1, self.dim), self._terms()).reshape(y.shape)
        if not torch.is_grad_enabled():
            return x
        found, slope = self._with_slope(x, self._terms())
        return x - (found - y) / slope.detach()  # one more Newton step carries the inverse's gradient

    def _root(self, y: Tensor, terms: tuple[Tensor, ...]) -> Tensor:
        """Newton's method inside a bracket, which a table of each unit's curve provides."""
        _, steepness, offsets, *_ = terms
        marks = torch.linspace(-1, 1, 33, dtype=y.dtype, device=y.device).mul(3.7).sinh()[:, None, None]
        grid = ((marks - offsets) / steepness).flatten(0, 1).sort(0).values
        grid = torch.cat([grid[:1] - 1, grid, grid[-1:] + 1])  # beyond it the curve is straight
        table = self._with_slope(grid, terms)[0].cummax(0).values
        index = torch.searchsorted(table.T.contiguous(), y.T.contiguous()).T.clamp(1, len(grid) - 1)
        low, high, bottom, top = (part.gather(0, i) for part in (grid, table) for i in (index - 1, index))
        x = low + (high - low) * ((y - bottom) / (top - bottom)).nan_to_num(0.5)
        low, high = low.where(index > 1, -math.inf), high.where(index < len(grid) - 1, math.inf)
        tolerance = torch.finfo(y.dtype).eps ** 0.5
        for _ in range(_NEWTON_STEPS):
            found, slope = self._with_slope(x, terms)
            error = found.sub_(y)
            x = x.addcdiv(error, slope, value=-1).clamp_(low, high)
            # The next error is about the square of this one.
            if not (error.abs_() > tolerance * (1 + y.abs())).any():
                break
        return x


class Coupling(nn.Module):
    """Half of the units are scaled and shifted by a small network of the others (Dinh et al. 2017)."""

    onto = True

    def __init__(self, dim: int, hidden_dim: int, flipped: bool) -> None:
        super().__init__()
        self.sizes, self.flipped = [dim // 2, dim - dim // 2], flipped
        read, moved = self.sizes[::-1] if flipped else self.sizes
        self.inward, self.middle = nn.Linear(read, hidden_dim), nn.Linear(hidden_dim, hidden_dim)
        self.outward, self.bias = (
            nn.Parameter(torch.zeros(2 * moved, hidden_dim)),
            nn.Parameter(torch.zeros(2 * moved)),
        )

    def _parts(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        first, second = x.split(self.sizes, -1)
        read, moved = (second, first) if self.flipped else (first, second)
        # Far from the data the network levels off, so that no depth of layers can overflow.
        hidden = silu(self.middle(silu(self.inward(read.clamp(-10, 10)))))
        shift, raw = linear(hidden, self.outward, self.bias).chunk(2, -1)
        return read, moved, shift, 4 * raw.sigmoid() - 2

    def _joined(self, read: Tensor, moved: Tensor) -> Tensor:
        return torch.cat([moved, read] if self.flipped else [read, moved], -1)

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        read, moved, shift, log_scale = self._parts(x)
        return self._joined(read, (moved + shift) * log_scale.exp()), log_scale.sum(-1)

    def decode(self, y: Tensor) -> Tensor:
        read, moved, shift, log_scale = self._parts(y)
        return self._joined(read, moved * (-log_scale).exp() - shift)


class Rescaling(nn.Module):
    """y = center + spread x, both fixed."""

    onto = True
    center: Tensor
    spread: Tensor

    def __init__(self, center: Tensor, spread: Tensor) -> None:
        super().__init__()
        self.register_buffer("center", center.clone())
        self.register_buffer("spread", spread.clone())

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return torch.addcmul(self.center, self.spread, x), self.spread.log().sum()

    def decode(self, y: Tensor) -> Tensor:
        return (y - self.center) / self.spread


class SigmoidPair(nn.Module):
    """A layer of the original model: an encoder σ(Ω · + ω) and a separate decoder of the same form.

    Both work on logits, so that no unit rounds to 0 or 1. The encoder is one-to-one and not onto.
    """

    onto = False

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.gain = min(4.0, 16 / dim**0.5)
        # Near ½ a sigmoid has slope ¼, so both maps start near the identity.
        self.up, self.down = (nn.Parameter(torch.eye(dim) * 4 / self.gain) for _ in range(2))
        self.up_bias, self.down_bias = (nn.Parameter(torch.zeros(dim)) for _ in range(2))

    def matrices(self) -> list[Tensor]:
        return [self.gain * self.up, self.gain * self.down]

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        weight = self.gain * self.up
        log_det = (2 * logsigmoid(x) - x).sum(-1) + weight.slogdet().logabsdet
        return linear(x.sigmoid() - 0.5, weight, 4 * self.up_bias), log_det

    def decode(self, y: Tensor) -> Tensor:
        return linear(y.sigmoid() - 0.5, self.gain * self.down, 4 * self.down_bias)
