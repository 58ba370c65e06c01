"""Scoring on all the processes of a ``torch.distributed`` group. Fits need nothing from here."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ppdeep.infer import AIS
from ppdeep.models import LogDensity
from ppdeep.team import Team


def log_density(model: Any, x: Any, y: Any = None, *, seed: int | None = None, **options: Any) -> LogDensity:
    """``model.log_density``, with the rows and the chains behind log Z divided among the processes.

    Every process must call it, with the same model and rows, and each gets the whole result.
    """
    team, tables = Team.of(), model._scored_tables([x] if y is None else [x, y])
    team.agree((rows := model._rows(tables)).fingerprint(), "their rows")
    if hasattr(model, "log_partition"):
        options["ais"] = replace(options.get("ais") or AIS(), distributed=True)
    own = np.array_split(np.arange(len(rows)), team.size)[team.rank]
    # A process without rows still has its share of the chains.
    batch = rows.take(own if len(own) else slice(1))
    found = model.log_density(*batch, seed=None if seed is None else team.seed(seed), **options)
    ess = torch.full_like(found.values, torch.inf) if found.ess is None else found.ess
    values, stderr, ess = map(
        tables[0].wrap, team.joined(torch.stack([found.values, found.stderr, ess])[:, : len(own)], 1)
    )
    kinds, sampled = zip(*team.gather((found.kind, found.ess is not None)), strict=True)
    kind = next(kind for kind in ("ais", "lower_bound", "exact") if kind in kinds)
    return replace(found, values=values, stderr=stderr, kind=kind, ess=ess if any(sampled) else None)
