"""All that a fit changes: the program's tensors, the optimiser's moments and the step's counters."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyro
import torch
from torch import Tensor, nn

from ppdeep.infer.batches import Batch
from ppdeep.infer.particles import draw, log_prob_of
from ppdeep.infer.svi import SVI
from ppdeep.infer.updates import optimizer_of
from ppdeep.infer.watch import modules_near
from ppdeep.runtime import mode, unvalidated

Snapshot = dict[str, Tensor]


def owner_of(program: Any) -> nn.Module | None:
    """The module that a model, guide or loss is, or is a method of."""
    owner = getattr(program, "__self__", program)
    return owner if isinstance(owner, nn.Module) else None


class State:
    def __init__(self, svi: SVI, batch: Batch, kwargs: dict[str, int]) -> None:
        self.svi, self.kwargs = svi, kwargs
        self.owners: dict[str, nn.Module] = {}
        for role in ("model", "guide", "loss"):
            owner = owner_of(getattr(svi, role))
            if owner is not None and owner not in self.owners.values():
                self.owners[role] = owner
        # Networks that plain functions reach: their modes and running statistics are the fit's business too.
        owned = {part for owner in self.owners.values() for part in owner.modules()}
        functions = [program for program in (svi.model, svi.guide) if owner_of(program) is None]
        reached = [module for module in modules_near(*functions) if module not in owned]
        self.owners |= {f"reached{index}": module for index, module in enumerate(reached)}
        self.read = self._parameters_read(batch)

    def _parameters_read(self, batch: Batch) -> dict[str, Tensor]:
        with pyro.poutine.trace(param_only=True) as capture, self.evaluating():
            trained = set(self.svi.eager_gradients(*batch, **self.kwargs).parameters)
        store, read = pyro.get_param_store(), {}
        for name, site in capture.trace.nodes.items():
            read[name], own = site["value"].unconstrained(), site["args"][-1]
            # An earlier module of the same name holds the place, so this one would never be trained.
            is_idle = read[name].requires_grad and read[name] not in trained
            if "$$$" in name and isinstance(own, nn.Parameter) and own is not read[name] and is_idle:
                del store[name]
                read[name] = pyro.param(name, own).unconstrained()
        return read

    def tensors(self, *, of_loss: bool) -> dict[str, Tensor]:
        tensors = {
            f"{role}.{name}": tensor
            for role, owner in self.owners.items()
            if of_loss or role != "loss"
            for name, tensor in owner.state_dict(keep_vars=True).items()
        }
        names = pyro.get_param_store()._param_to_name
        # Parameters that a program reads only on some steps are known to the optimiser.
        stored = self.read | {names[p]: p for p in self.svi.optim.optim_objs if p in names}
        owned = set(tensors.values())
        return tensors | {f"store.{name}": tensor for name, tensor in stored.items() if tensor not in owned}

    def snapshot(self, *, of_loss: bool = False) -> Snapshot:
        return {name: tensor.detach().clone() for name, tensor in self.tensors(of_loss=of_loss).items()}

    @torch.no_grad()
    def restore(self, snapshot: Snapshot) -> None:
        for name, tensor in self.tensors(of_loss=True).items():
            if name in snapshot:
                tensor.copy_(snapshot[name])

    def is_finite(self) -> bool:
        return all(parameter.isfinite().all() for parameter in self.read.values())

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with mode(nn.ModuleList(self.owners.values()), training=False):
            yield

    def blame(self, batch: Batch | None) -> str:
        """Name what is not finite."""
        findings = [f"parameter '{name}'" for name, p in self.read.items() if not p.isfinite().all()][:1]
        if batch is not None:
            with suppress(RuntimeError, ValueError), torch.no_grad(), unvalidated():
                particles = draw(self.svi.model, self.svi.guide, batch, self.kwargs, None)
                sites = [*particles.guide.values(), *particles.model.values()]
                bad = [site["name"] for site in sites if not log_prob_of(site).sum().isfinite()]
                findings[:0] = [f"the density at site '{name}'" for name in bad[:1]]
        return "it found no finite value for " + " or ".join(findings or ["the loss"])

    def header(self) -> dict[str, Any]:
        """What the model's owner adds to a checkpoint, so that the file also opens as a model."""
        return getattr(self.owners.get("model"), "_file_header", dict)()

    def export(self) -> dict[str, Any]:
        optimizers = {
            name: {"state": optimizer.state[tensor], "lr": optimizer.param_groups[0]["lr"]}
            for name, tensor in self.tensors(of_loss=True).items()
            if (optimizer := self.svi.optim.optim_objs.get(tensor)) is not None
        }
        return {"tensors": self.snapshot(of_loss=True), "optimizers": optimizers, "svi": self.svi.counters()}

    def load(self, saved: dict[str, Any], path: Path) -> None:
        tensors = self.tensors(of_loss=True)
        ours, theirs = ({name: t.shape for name, t in found.items()} for found in (tensors, saved["tensors"]))
        if ours != theirs:
            name = min(dict(ours.items() ^ theirs.items()))
            raise ValueError(f"{path} is a checkpoint of another program or loss: they differ at '{name}'.")
        self.restore(saved["tensors"])
        for name, held in saved["optimizers"].items():
            optimizer = optimizer_of(self.svi.optim, tensors[name])
            groups = optimizer.state_dict()["param_groups"]
            optimizer.load_state_dict({"state": {0: held["state"]}, "param_groups": groups})
            optimizer.param_groups[0]["lr"] = held["lr"]
        self.svi.resume(**saved["svi"])
