"""Boltzmann machines and belief nets, against sums over every joint state."""

import itertools
import math

import pyro.distributions as dist
import pytest
import torch

from ppdeep.distributions import (
    AutoregressiveBits,
    BeliefNet,
    DeepBoltzmann,
    LabelledBoltzmann,
    RestrictedBoltzmann,
)
from ppdeep.distributions.boltzmann import AIS, AISWarning, posterior
from ppdeep.distributions.boltzmann.posterior import Posterior

NAN = math.nan


def states(size):
    return torch.tensor(list(itertools.product([0.0, 1.0], repeat=size)))


def shares(rows):
    codes = (rows @ 2.0 ** torch.arange(rows.shape[-1]).flip(0)).long()
    return torch.bincount(codes, minlength=2 ** rows.shape[-1]) / len(rows)


def machine(kind):
    """A distribution, and every joint state of its layers with its log f."""
    sizes = {"rbm": (4, 3), "dbm": (4, 3, 2), "deeper": (4, 2, 3, 2), "labelled": (4, 3, 3)}[kind]
    weights = [1.2 * torch.randn(pair) for pair in itertools.pairwise(sizes)]
    biases = [torch.randn(size) for size in sizes]
    layers = states(sum(sizes)).split(sizes, 1)
    if kind == "labelled":
        layers = [layer[layers[2].sum(1) == 1] for layer in layers]
    score = sum(s @ b for s, b in zip(layers, biases, strict=True))
    score = score + sum((layers[i] @ w * layers[i + 1]).sum(1) for i, w in enumerate(weights))
    if kind == "rbm":
        return RestrictedBoltzmann(*weights, *biases), layers, score
    return (LabelledBoltzmann if kind == "labelled" else DeepBoltzmann)(weights, biases), layers, score


every_kind = pytest.mark.parametrize("kind", ["rbm", "dbm", "deeper", "labelled"])


@every_kind
def test_log_z_and_log_prob_equal_the_sum_over_joint_states(kind):
    fn, _, score = machine(kind)
    assert fn.log_partition().value == pytest.approx(score.logsumexp(0).item(), abs=1e-5)
    torch.testing.assert_close(fn.log_prob(states(4)), score.log_softmax(0).view(16, -1).logsumexp(1))


@every_kind
def test_exact_annealed_and_gibbs_draws_follow_the_masses(kind, monkeypatch):
    fn = machine(kind)[0]
    mass, exact = fn.log_prob(states(4)).exp(), fn.sample((20_000,))
    monkeypatch.setattr("ppdeep.distributions.boltzmann.distribution.MOST_STATES", 0)
    for drawn in (exact, fn.sample((20_000,), 100), fn.gibbs(torch.zeros(20_000, 4), 60)):
        torch.testing.assert_close(shares(drawn), mass, atol=0.012, rtol=0)


@every_kind
def test_both_annealings_find_log_z(kind):
    fn, _, score = machine(kind)
    found = fn.log_partition(AIS(max_states=0, tolerance=0.03))
    assert found.num_temperatures and found.value == max(found.forward, found.reverse)
    assert abs(found.value - score.logsumexp(0)) < 3 * found.stderr < 0.1


@pytest.mark.parametrize("limit", [2**12, 0])
@pytest.mark.parametrize("row", [[1, 0, 0, 1.0], [1, NAN, 0, NAN]])
@pytest.mark.parametrize("kind", ["rbm", "dbm", "deeper"])
def test_posteriors_summed_or_annealed(kind, row, limit, monkeypatch):
    monkeypatch.setattr(posterior, "MOST_ROW_STATES", max(limit, 1))
    (fn, layers, score), x = machine(kind), torch.tensor([row])
    fits = ((layers[0] == x) | x.isnan()).all(1)
    found = Posterior(fn, x)
    value, stderr, _ = found.log_mass(1000)[:, 0]
    assert abs(value - score[fits].logsumexp(0)) < 4 * stderr + 1e-5 < 0.05
    mean_field = not (found.is_exact or found.has_holes)
    for layer, mean, drawn in zip(layers, found.means(300), found.draws(4000), strict=True):
        expected = score[fits].softmax(0) @ layer[fits]
        torch.testing.assert_close(drawn.view(-1, len(expected)).mean(0), expected, atol=0.03, rtol=0)
        torch.testing.assert_close(mean[0], expected, atol=0.25 if mean_field else 0.03, rtol=0)


@pytest.mark.parametrize("kind", ["dbm", "deeper"])
def test_the_mean_field_bound_is_a_close_lower_bound(kind):
    fn = machine(kind)[0]
    gap = fn.unnormalized_log_prob(states(4)) - fn.unnormalized_bound(states(4))
    assert gap.min() > -1e-5 and gap.mean() < 0.25


def test_real_units_are_a_mixture_of_gaussians(monkeypatch):
    weight, a, b, noise = torch.randn(2, 3), torch.randn(2), torch.randn(3), torch.tensor([0.5, 1.3])
    fn, means = RestrictedBoltzmann(weight, a, b, noise), (states(3) @ weight.T + a) * noise**2
    logits = states(3) @ b + 0.5 * (means / noise).square().sum(1)
    cells, x = dist.Normal(means, noise), 2 * torch.randn(5, 2)
    mixture = dist.MixtureSameFamily(dist.Categorical(logits=logits), cells.to_event(1))
    torch.testing.assert_close(fn.log_prob(x), mixture.log_prob(x))
    torch.testing.assert_close(fn.sample((20_000,)).var(0), mixture.variance, atol=0, rtol=0.05)
    exact, annealed = fn.log_partition().value, fn.log_partition(AIS(max_states=0, tolerance=0.05))
    assert abs(annealed.value - exact) < 3 * annealed.stderr
    first = (cells.log_prob(x[:, None])[..., 0] + logits.log_softmax(0)).logsumexp(1).double()
    x[:, 1] = NAN
    torch.testing.assert_close(Posterior(fn, x).log_mass(1)[0] - exact, first, atol=1e-4, rtol=0)
    monkeypatch.setattr(posterior, "MOST_ROW_STATES", 1)
    torch.testing.assert_close(Posterior(fn, x).log_mass(300)[0] - exact, first, atol=0.08, rtol=0)


def test_a_machine_for_each_row():
    weight, a, b = torch.randn(3, 2), 2 * torch.randn(5, 3), torch.randn(2)
    fn, x = RestrictedBoltzmann(weight, a, b), states(3)[:, None]
    alone = torch.stack([RestrictedBoltzmann(weight, row, b).log_prob(states(3)) for row in a], 1)
    torch.testing.assert_close(fn.log_prob(x), alone)
    torch.testing.assert_close(fn.sample((5000,)).mean(0), alone.exp().T @ states(3), atol=0.03, rtol=0)


def test_an_intractable_z_is_never_passed_off():
    weight, zeros = torch.zeros(40, 30, requires_grad=True), torch.zeros(70).split([40, 30])
    with pytest.raises(NotImplementedError, match="ContrastiveDivergence.*unnormalized_log_prob"):
        RestrictedBoltzmann(weight, *zeros).log_prob(torch.ones(40))
    fixed = RestrictedBoltzmann(weight.detach(), *zeros)
    assert fixed.log_prob(torch.ones(40)) == pytest.approx(-40 * math.log(2), abs=0.1)


def test_a_remembered_log_z_does_not_outlive_its_weights():
    fn = machine("rbm")[0]
    first = fn.log_partition()
    assert fn.log_partition() is first
    fn.machine.biases[0].numpy()[:] += 1  # an edit that torch does not see
    assert fn.log_partition().value == pytest.approx(fn.machine.log_sum().item()) != first.value


def test_more_temperatures_are_taken_until_the_budget_ends():
    """Two far modes, of which the likelier cannot be reached from the base rates."""
    rates = [torch.full((30,), 0.02)] * 2
    parts = torch.full((30, 30), 1.0), torch.full((30,), -14.5), torch.full((30,), -14.5)
    fn = RestrictedBoltzmann(*parts, rates=rates, starts=torch.ones(1, 30))
    with pytest.warns(AISWarning, match="After 160 temperatures"):
        found = fn.log_partition(AIS(min_temperatures=10, max_temperatures=160))
    assert found.forward < 1 and found.value == found.reverse > 20 and found.stderr > 10


@pytest.mark.parametrize("top", ["bits", "chain", "rbm"])
def test_belief_nets_sum_sample_and_run_gibbs(top):
    top = {
        "bits": dist.Bernoulli(torch.tensor([0.2, 0.6])).to_event(1),
        "chain": AutoregressiveBits(torch.randn(2), 3 * torch.ones(2, 2)),
        "rbm": RestrictedBoltzmann(2 * torch.randn(2, 3), torch.randn(2), torch.randn(3)),
    }[top]
    weights, biases = [2 * torch.randn(3, 4), 2 * torch.randn(2, 3)], [torch.randn(4), torch.randn(3)]
    net, (x, z1, z2) = BeliefNet(top, weights, biases), states(9).split([4, 3, 2], 1)
    joint = top.log_prob(z2) + sum(
        dist.Bernoulli(logits=above @ w + b).log_prob(below).sum(1)
        for below, above, w, b in zip((x, z1), (z1, z2), weights, biases, strict=True)
    )
    assert joint.logsumexp(0) == pytest.approx(0, abs=1e-5)
    torch.testing.assert_close(net.log_prob(states(4)), joint.view(16, -1).logsumexp(1))
    torch.testing.assert_close(
        shares(net.sample((20_000,))), joint.exp().view(16, -1).sum(1), atol=0.012, rtol=0
    )
    row = torch.tensor([1, NAN, 0, 1])
    fitting = joint.view(16, -1)[[9, 13]].logsumexp(0)
    torch.testing.assert_close(net.log_prob(row), fitting.logsumexp(0))
    drawn = net.gibbs(row, [torch.zeros(10_000, 3), torch.zeros(10_000, 2)], 30)
    torch.testing.assert_close(shares(torch.cat(drawn, 1)), fitting.softmax(0), atol=0.02, rtol=0)


@pytest.mark.filterwarnings("ignore::ppdeep.infer.AISWarning")
def test_reverse_chains_visit_a_mode_that_only_the_last_starts_are_in():
    weight, rates = torch.tensor([8.0, 0]).repeat(60, 1), [torch.full((60,), 0.3), torch.full((2,), 0.3)]
    starts = (torch.arange(128) >= 90).float()[:, None].repeat(1, 60)
    fn = RestrictedBoltzmann(
        weight, torch.full((60,), -4.0), torch.tensor([-232.0, 0]), rates=rates, starts=starts
    )
    found = fn.log_partition(AIS(max_states=0, max_temperatures=250))
    assert found.forward < 3 and abs(found.value - fn.log_partition().value) < 3 * found.stderr


def test_a_narrow_mode_that_short_annealing_misses_both_ways_still_counts():
    weight, visible, hidden = torch.full((16, 40), 2.0), torch.full((16,), -36.0), torch.full((40,), -17.0)
    rates = [torch.full((16,), 1e-3), torch.full((40,), 1e-3)]
    fn = RestrictedBoltzmann(weight, visible, hidden, rates=rates, starts=torch.zeros(8, 16))
    with pytest.warns(AISWarning):
        found = fn.log_partition(AIS(max_temperatures=250, max_states=1))
    assert max(found.forward, found.reverse) < 1
    assert found.value == pytest.approx(float(fn.machine.log_sum()), abs=0.01) and found.value > 20
