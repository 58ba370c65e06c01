"""Each estimator's expected gradient on a user's own programs, against enumeration."""

import itertools
import math

import pyro
import pyro.distributions as dist
import pytest
import torch

import ppdeep
from ppdeep import infer
from ppdeep.distributions import DeepBoltzmann, RestrictedBoltzmann
from ppdeep.nn import BoltzmannLayers

ROW, ROWS = torch.tensor([1.0, 0.0]), 40_000


def states(size):
    return torch.tensor(list(itertools.product([0.0, 1.0], repeat=size)))


def bernoulli(logits):
    return dist.Bernoulli(logits=logits).to_event(1)


class Net(torch.nn.Module):
    """z2 → z1 → x, with one bit in each latent layer."""

    def __init__(self):
        super().__init__()
        self.theta, self.phi = torch.nn.Parameter(torch.randn(7)), torch.nn.Parameter(torch.randn(5))

    def priors(self, z1, z2):
        t = self.theta
        return bernoulli(t[:1]), bernoulli(t[1] * z2 + t[2]), bernoulli(2 * t[3:5] * z1 + t[5:])

    def posteriors(self, x, z1):
        return bernoulli(x @ self.phi[:2, None] + self.phi[2]), bernoulli(self.phi[3] * z1 + self.phi[4])

    def model(self, x):
        pyro.module("net", self)
        with pyro.plate("rows", len(x)):
            z2 = pyro.sample("z2", self.priors(0, x[:, :1])[0], infer={"parents": []})
            z1 = pyro.sample("z1", self.priors(0, z2)[1], infer={"parents": ["z2"]})
            pyro.sample("obs", self.priors(z1, z2)[2], obs=x, infer={"parents": ["z1"]})

    def guide(self, x):
        with pyro.plate("rows", len(x)):
            z1 = pyro.sample("z1", self.posteriors(x, x[:, :1])[0])
            pyro.sample("z2", self.posteriors(x, z1)[1])

    def terms(self, x, z):
        """log p(x, z) and log q(z | x)."""
        z1, z2 = z.split(1, -1)
        log_p = sum(fn.log_prob(v) for fn, v in zip(self.priors(z1, z2), (z2, z1, x), strict=True))
        return log_p, sum(fn.log_prob(v) for fn, v in zip(self.posteriors(x, z1), (z1, z2), strict=True))


def expectation(net, count, what):
    """Over every set of ``count`` particles."""
    log_p, log_q = net.terms(ROW, states(2 * count).view(-1, count, 2))
    chance, shares = log_q.sum(1).exp(), (log_p - log_q).softmax(1).detach()
    if what == "bound":
        return chance @ ((log_p - log_q).logsumexp(1) - math.log(count))
    return chance.detach() @ (shares * (log_p if what == "model" else log_q)).sum(1)


def dreams(net):
    log_p, log_q = net.terms(*states(4).split(2, 1))
    return log_p.exp().detach() @ log_q


def assert_gradient(loss, program, data, objective, parameters, atol=0.012):
    found = torch.autograd.grad(-loss(*program, data) / len(data), parameters)
    torch.testing.assert_close(found, torch.autograd.grad(objective, parameters), atol=atol, rtol=0)


@pytest.mark.parametrize(
    ("loss", "objective"),
    [
        (infer.VIMCO(3), lambda net: expectation(net, 3, "bound")),
        (infer.NVIL(), lambda net: expectation(net, 1, "bound")),
        (infer.WakeSleep(), lambda net: expectation(net, 1, "model") + dreams(net)),
        (
            infer.ReweightedWakeSleep(3),
            lambda net: expectation(net, 3, "model") + expectation(net, 3, "guide"),
        ),
        (
            infer.ReweightedWakeSleep(2, sleep=0.3),
            lambda net: expectation(net, 2, "model") + 0.7 * expectation(net, 2, "guide") + 0.3 * dreams(net),
        ),
    ],
)
def test_expected_gradients_and_values(loss, objective):
    net, x = Net(), ROW.repeat(ROWS, 1)
    for _ in range(20):  # NVIL's running mean
        loss(net.model, net.guide, x[:100])
    assert_gradient(loss, (net.model, net.guide), x, objective(net), list(net.parameters()))
    bound = expectation(net, getattr(loss, "num_particles", 1), "bound")
    assert -loss(net.model, net.guide, x).item() / ROWS == pytest.approx(bound.item(), abs=0.02)


@pytest.mark.filterwarnings("ignore:.*was not registered")
def test_nvils_baselines_learn_to_cut_the_variance():
    net, loss, x = Net().requires_grad_(False), infer.NVIL(), states(2).repeat(25, 1)
    net.theta.data[5:] = 6.0  # so that the signal depends on the row

    def variance():
        phi = net.phi.requires_grad_()
        draws = torch.stack([torch.autograd.grad(loss(net.model, net.guide, x), phi)[0] for _ in range(60)])
        phi.requires_grad_(False)
        return draws[30:].var(0).sum()

    before, svi = variance(), ppdeep.SVI(net.model, net.guide, infer.adam(0.01), loss)
    for _ in range(200):
        svi.step(x)
    assert svi.mode == "replayed" and variance() < before / 4


@pytest.mark.parametrize("loss", [infer.VIMCO(40), infer.ReweightedWakeSleep(40)])
def test_sites_left_to_their_prior_and_continuous_sites_are_learned(loss):
    """x ~ N(2 z + e + loc, 1), with z discrete and unguided and e continuous."""
    logit, loc = torch.zeros((), requires_grad=True), torch.zeros((), requires_grad=True)

    def model(x):
        with pyro.plate("rows", len(x)):
            z, e = pyro.sample("z", dist.Bernoulli(logits=logit)), pyro.sample("e", dist.Normal(loc, 1.0))
            pyro.sample("obs", dist.Normal(2 * z + e, 1.0), obs=x)

    def guide(x):
        with pyro.plate("rows", len(x)):
            pyro.sample("e", dist.Normal(x / 4, 1.2))

    both = dist.Normal(loc + torch.tensor([0, 2]), 2**0.5).log_prob(torch.tensor(2.5))
    exact = (both + dist.Bernoulli(logits=logit).log_prob(torch.tensor([0.0, 1.0]))).logsumexp(0)
    assert_gradient(loss, (model, guide), torch.full((4000,), 2.5), exact, [logit, loc], 0.03)


def test_rows_are_scaled_outside_the_logarithm():
    model, x = ppdeep.SigmoidBeliefNet(2, 2), ROW.repeat(10, 1)
    losses = []
    for num_data in (None, 70):
        torch.manual_seed(0)
        losses.append(infer.VIMCO(4)(model.model, model.guide, x, num_data=num_data).item())
    assert losses[1] == pytest.approx(7 * losses[0])


def test_what_the_losses_cannot_do_is_named():
    def shared(x):
        pyro.sample("switch", dist.Bernoulli(0.5))
        Net().model(x)

    net, x = Net(), ROW[None]
    with pytest.raises(ValueError, match="'switch' is discrete and outside"):
        infer.VIMCO()(shared, net.guide, x)
    with pytest.raises(ValueError, match="dreams of site 'obs'"):
        infer.WakeSleep()(lambda x: net.model(1 - x), net.guide, x)


# Boltzmann sites


def nothing(x):
    pass


def observing(make):
    def model(x):
        with pyro.plate("rows", len(x)):
            pyro.sample("obs", make(), obs=x)

    return model


def parameters_of(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def test_cd_1_follows_one_exact_transition():
    weight, a, b = parameters = parameters_of((2, 2), 2, 2)
    fn, both = RestrictedBoltzmann(*parameters), states(2)
    up, down = (
        bernoulli(ROW @ weight + b).log_prob(both),
        bernoulli(both @ weight.T + a).log_prob(both[:, None]),
    )
    reached = (down.exp() @ up.exp()).detach()
    objective = fn.unnormalized_log_prob(ROW) - reached @ fn.unnormalized_log_prob(both)
    program = observing(lambda: fn), nothing
    assert_gradient(infer.ContrastiveDivergence(1), program, ROW.repeat(ROWS, 1), objective, parameters)


@pytest.mark.parametrize("deep", [False, True])
@pytest.mark.parametrize(
    "make_loss",
    [
        lambda: infer.ContrastiveDivergence(20),
        lambda: infer.PersistentContrastiveDivergence(1, 20_000),
        lambda: infer.ParallelTempering(1, 20_000, 3),
    ],
)
def test_mixed_chains_give_the_gradient_of_log_z(make_loss, deep):
    p = parameters_of((2, 3), (3, 2), 2, 3, 2) if deep else parameters_of((2, 3), 2, 3)
    fn, loss = DeepBoltzmann(p[:2], p[2:]) if deep else RestrictedBoltzmann(*p), make_loss()
    program = observing(lambda: fn), nothing
    for _ in range(15):
        loss(*program, ROW[None])
    assert_gradient(
        loss, program, ROW.repeat(20_000, 1), fn.unnormalized_bound(ROW) - fn.machine.log_sum(), p
    )


def test_sampling_the_posterior_gives_a_deep_machine_its_exact_gradient():
    p = parameters_of((2, 3), (3, 2), 2, 3, 2)
    fn, loss = DeepBoltzmann(p[:2], p[2:]), infer.ContrastiveDivergence(20, posterior_steps=10)
    assert_gradient(loss, (observing(lambda: fn), nothing), ROW.repeat(ROWS, 1), fn.log_prob(ROW), p)


def test_tempering_crosses_between_modes_where_persistent_chains_cannot():
    bias = torch.full((6,), -9.0, requires_grad=True)
    fn = RestrictedBoltzmann(torch.full((6, 6), 3.0), bias, bias.detach(), rates=[torch.full((6,), 0.5)] * 2)
    rates = []
    for loss in (infer.PersistentContrastiveDivergence(1, 500), infer.ParallelTempering(1, 500)):
        values = [loss(observing(lambda: fn), nothing, torch.zeros(1, 6)) for _ in range(150)]
        rates.append(torch.autograd.grad(values[-1], bias)[0].mean().item())
    assert rates == [pytest.approx(0, abs=0.02), pytest.approx(0.5, abs=0.08)]


def test_a_conditional_rbm_trains_by_cd_and_refuses_persistent_chains():
    weight, a, b = parameters = parameters_of((2, 2), (2, 2), 2)
    covariate, x = torch.arange(ROWS) % 2, states(2)[1:3].repeat(ROWS // 2, 1)
    program = observing(lambda: RestrictedBoltzmann(weight, a[covariate], b)), nothing
    exact = RestrictedBoltzmann(*parameters).log_prob(x[:2]).mean()
    assert_gradient(infer.ContrastiveDivergence(20), program, x, exact, parameters)
    with pytest.raises(ValueError, match="a machine for each row"):
        infer.PersistentContrastiveDivergence()(*program, x)


def test_up_down_has_its_three_gradients():
    model = ppdeep.DBN(2, (2, 2))
    for parameter in model.parameters():
        parameter.data.normal_()
    z, layers, top = states(2), model.layers, model.top()
    log_q = bernoulli(layers.up(1, model.likelihood.features(z))[:, None]).log_prob(z)  # [x, z]
    log_p = bernoulli(layers.down(0, z)).log_prob(z[:, None]) + top.log_prob(z)
    objective = log_q[2].exp().detach() @ log_p[2] + (log_p.exp().detach() * log_q).sum()
    program = model.model, model.guide
    assert_gradient(infer.UpDown(20), program, ROW.repeat(ROWS, 1), objective, list(model.parameters()))


@pytest.mark.parametrize("engine", [pyro.infer.SVI, ppdeep.SVI])
def test_a_large_rbm_site_trains_beside_a_continuous_latent(engine):
    layers, x = BoltzmannLayers((30, 30)), (torch.rand(100, 1) < 0.5).float().repeat(1, 30)

    def model(x):
        pyro.module("rbm", layers)
        loc = pyro.sample("loc", dist.Normal(0.0, 10.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("obs", layers(), obs=x)
            pyro.sample("other", dist.Normal(loc, 1.0), obs=x[:, 0] + 2)

    def guide(x):
        pyro.sample("loc", dist.Normal(pyro.param("mean", torch.zeros(())), 0.1))

    svi = engine(model, guide, infer.adam(0.04), infer.ContrastiveDivergence(1))
    for _ in range(120):
        svi.step(x)
    assert pyro.param("mean").item() == pytest.approx(2.5, abs=0.3)
    assert (layers().gibbs(x, 3) == x).float().mean() > 0.97


def test_a_latent_that_sets_a_machines_biases_is_weighed_with_its_z():
    logit, biases = torch.zeros((), requires_grad=True), torch.tensor([[0.0] * 3, [-3.0] * 3])

    def machine(z):
        return RestrictedBoltzmann(torch.zeros(3, 2), biases[z.long()], torch.zeros(2))

    def model(x):
        with pyro.plate("rows", len(x)):
            pyro.sample("obs", machine(pyro.sample("z", dist.Bernoulli(logits=logit))), obs=x)

    row, loss = torch.tensor([1.0, 0, 0]), infer.ContrastiveDivergence(bound=infer.VIMCO(30))
    exact = (machine(torch.arange(2)).log_prob(row) + torch.stack([-logit, logit]).sigmoid().log()).logsumexp(
        0
    )
    assert_gradient(loss, (model, nothing), row.repeat(3000, 1), exact, [logit])


def test_a_gap_in_free_energy_never_chooses_the_best_state():
    layers = BoltzmannLayers((2, 2))
    with pytest.raises(ValueError, match="no likelihood"):
        ppdeep.fit(observing(layers), nothing, states(2), validation=0.5, loss=infer.ContrastiveDivergence())
