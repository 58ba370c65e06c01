"""The speed of RBM training, of AIS and of a belief net's step, against their peers."""

import time
from functools import partial
from pathlib import Path

import numpy as np
import pyro
import torch
from sklearn.neural_network import BernoulliRBM
from threadpoolctl import threadpool_limits

import ppdeep
from benchmarks.measure import flushed, load, race
from benchmarks.peers import PlainBeliefNet
from ppdeep.distributions.boltzmann import annealing
from ppdeep.infer import AIS, PersistentContrastiveDivergence, ReweightedWakeSleep, adam


def _rbms_epoch(x: torch.Tensor) -> None:
    """The package's own step, without the file that its trainer opens at each one."""
    from rbms.bernoulli_bernoulli.classes import BBRBM
    from rbms.training.pcd import fit_batch_pcd

    model = BBRBM(1e-2 * torch.randn(784, 500), x.mean(0).logit(1e-4), torch.zeros(500))
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer, chains = torch.optim.SGD(model.parameters(), 0.01, maximize=True), model.init_chains(100)
    for rows in torch.randperm(len(x)).split(100):
        chains, _ = fit_batch_pcd((x[rows], torch.ones(100)), chains, model, gibbs_steps=1, beta=1.0)
        optimizer.step()


def rbm_epoch(folder: Path | None) -> None:
    """one epoch of binarised MNIST through fit: 784 x 500, batch 100, 100 chains, one sweep"""
    x = load(folder, "binarized_mnist")["train"].astype("float32")

    def ours() -> None:
        ppdeep.RBM(784, 500).fit(x, epochs=1, batch_size=100, loss=PersistentContrastiveDivergence(1, 100))

    ours()  # the first fit in a process imports the recorder
    with threadpool_limits(torch.get_num_threads()):
        race(
            "scikit-learn",
            partial(BernoulliRBM(500, batch_size=100, n_iter=1).fit, x),
            {"ppdeep": ours},
            1,
            3,
        )
    race("rbms", partial(_rbms_epoch, torch.tensor(x)), {"ppdeep": ours}, 1, 3)


def ais(folder: Path | None) -> None:
    """log Z of a 784 x 500 RBM: root-mean-square error over five seeds against time, with 64 chains"""
    from rbms.bernoulli_bernoulli.classes import BBRBM
    from rbms.partition_function.ais import compute_partition_function_ais

    model = ppdeep.RBM(784, 500).fit(load(folder, "binarized_mnist")["train"], epochs=4, seed=0)
    truth = model.log_partition(AIS(tolerance=0.05, seed=100))
    print(f"  the reference: {truth}", flush=True)
    with torch.no_grad():
        fn = model.layers()
    peer = BBRBM(*(tensor.detach() for tensor in fn.machine.tensors()))

    def theirs(count: int, seed: int) -> float:
        torch.manual_seed(seed)
        with flushed():
            return compute_partition_function_ais(64, count, peer)

    def both_ways(count: int, seed: int) -> float:
        return model.log_partition(AIS(64, 0.0, count // 4, count, seed=seed)).value

    def forward(count: int, seed: int) -> float:
        torch.manual_seed(seed)
        return annealing.log_mean(annealing.annealed_log_weights(fn.machine, fn.base(), 64, count))[0].item()

    for count in (250, 1000, 4000):
        for run in (theirs, forward, both_ways):
            start = time.perf_counter()
            errors = np.array([run(count, seed) - truth.value for seed in range(5)])
            seconds = (time.perf_counter() - start) / 5
            print(
                f"  {run.__name__}, {count}: {np.mean(errors**2) ** 0.5:.2f} nats in {seconds:.2f} s",
                flush=True,
            )


def belief_step(_: Path | None) -> None:
    """a step of reweighted wake-sleep: 784-200-200-200, five particles"""
    for rows in (24, 100):
        x, plain, steps = (torch.rand(rows, 784) < 0.13).float(), PlainBeliefNet(), {}
        pyro.clear_param_store()
        loss = pyro.infer.ReweightedWakeSleep(5, insomnia=1.0, vectorize_particles=True, max_plate_nesting=1)
        peer = pyro.infer.SVI(plain.model, plain.guide, pyro.optim.Adam({"lr": 1e-3}), loss)
        for name, compiled in {"replayed": False, "compiled": True}.items():
            net = ppdeep.SigmoidBeliefNet.from_data(x, latent_dims=(200,) * 3, name=name)
            svi = ppdeep.SVI(net.model, net.guide, adam(1e-3), ReweightedWakeSleep(5), compile=compiled)
            steps[name] = partial(svi.step, x)
            for _ in range(70):
                steps[name]()
        race(f"batch {rows}", partial(peer.step, observations={"obs": x}), steps, 20)


BENCHMARKS = {function.__name__: function for function in (rbm_epoch, ais, belief_step)}
