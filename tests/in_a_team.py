"""What each process of test_distributed.py runs: ``in_a_team.py FOLDER work|die``. It saves its findings there."""

import os
import signal
import sys
from pathlib import Path

import pyro
import pyro.distributions as dist
import torch
from families import BITS, CASES, OTHERS, weights
from pyro.infer.autoguide import AutoDelta

import ppdeep

X = torch.linspace(-1, 3, 43) ** 2  # in batches of 7 and a last one of 8, which two cannot share evenly


def location(x, num_data):
    loc = pyro.sample("loc", dist.Normal(0.0, 0.3))
    with pyro.plate("rows", len(x)), pyro.poutine.scale(scale=num_data / len(x)):
        pyro.sample("obs", dist.Normal(loc, 1.0), obs=x)


def descend(batch_size):
    """Plain gradient steps from 0 under a strong prior, with the batches that each step was given."""
    pyro.clear_param_store()
    guide, seen = AutoDelta(location, init_loc_fn=pyro.infer.autoguide.init_to_feasible), []

    def watched(x, num_data):
        seen.append(x)
        guide(x, num_data)

    options = {"optimizer": pyro.optim.SGD({"lr": 0.01}), "schedule": "constant", "trace": False}
    history = ppdeep.fit(location, watched, X, epochs=1, batch_size=batch_size, seed=0, **options)
    return guide.median()["loc"].item(), seen[-history["step"][-1] :]


def machine(stop=None, **options):
    def schedule(step, spent):
        if step == stop and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)
        return 1.0

    loss = ppdeep.infer.PersistentContrastiveDivergence(num_chains=20)
    return ppdeep.RBM(3, 6).fit(BITS, epochs=40, loss=loss, schedule=schedule, seed=0, **options), loss


def work(folder, rank):
    found = {"descents": {size: descend(size) for size in (1, 7)}}
    for name, case in (CASES | OTHERS).items():
        model = case.make().fit(*case.arrays(), epochs=3, batch_size=51, validation=0.1)
        found[name] = weights(model)
    timed = CASES["DLGM"].make().fit(CASES["DLGM"].data(), max_time=1.0)
    found["timed"] = weights(timed), timed.history["step"]
    (whole, loss), (resumed, _) = machine(), machine(checkpoint=folder / "fit")
    found |= {"whole": weights(whole), "resumed": weights(resumed), "chains": loss.get_buffer("obs/1")}
    whole.save(folder / f"saved by {rank}")
    ais = ppdeep.infer.AIS(max_states=1, tolerance=0.05)
    found["density"] = ppdeep.distributed.log_density(whole, BITS[:7], ais=ais), whole.log_density(BITS[:7])
    found["one row"] = ppdeep.distributed.log_density(whole, BITS[:1]).values
    try:
        ppdeep.RBM(3).fit(BITS[rank::2], epochs=1)
    except ValueError as error:
        found["refusal"] = str(error)
    found["alone"] = len(ppdeep.RBM(3).fit(BITS[rank::2], epochs=1 + rank, distributed=False).history)
    torch.save(found, folder / f"rank{rank}")


if __name__ == "__main__":
    if sys.argv[2] == "die":
        machine(stop=100, checkpoint=Path(sys.argv[1], "fit"))
    work(Path(sys.argv[1]), int(os.environ["RANK"]))
