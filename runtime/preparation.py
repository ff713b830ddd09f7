"""Puts the log on the devices, with whatever the algorithm's `prepare` hook derives from it."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from offrl.algos.interface import Prepared
from offrl.data.errors import OffrlError
from offrl.data.table import Table
from offrl.runtime import trees
from offrl.runtime.job import Job
from offrl.runtime.layout import Layout
from offrl.runtime.rounds import PREPARE_STREAM, Shared, key_for

_index = jax.jit(Table.index, static_argnums=1)


def share_log(job: Job, layout: Layout, cache: Path | None) -> Shared:
    log = layout.share(Table.from_dataset(job.data, job.blueprint.codec))
    candidates, count = layout.share(_index(log, job.sampling.unit))
    log = log.replace(candidates=candidates, candidate_count=count)
    if job.blueprint.algorithm.prepare is None:
        return Shared(log, {})
    columns, shared = layout.share(_prepared(job, log, cache))
    return Shared(log.replace(extras=columns), shared)


def _prepared(job: Job, log: Table, cache: Path | None) -> Prepared:
    if cache is None:
        return _prepare(job, log)
    from offrl.runtime import checkpoints

    if saved := checkpoints.latest(cache):
        nested = trees.from_arrays(None, saved.arrays)
        return Prepared(nested.get("columns", {}), nested.get("shared", {}))
    prepared = _prepare(job, log)
    if arrays := trees.to_arrays(prepared):
        checkpoints.save(cache, checkpoints.Checkpoint(0, arrays, {}))
    return prepared


def _prepare(job: Job, log: Table) -> Prepared:
    algorithm, swept = job.blueprint.algorithm, job.members[0].settings
    assert algorithm.prepare is not None
    # The result serves every member, so a swept value must not reach it. NaN shows whether one does.
    config: Any = job.blueprint.config.replace(**dict.fromkeys(swept, np.nan))
    prepared = Prepared(*algorithm.prepare(log, key_for(0, PREPARE_STREAM), config))
    for name, array in trees.to_arrays(prepared).items():
        if np.isnan(array).any():
            cause = f"it may not use {', '.join(swept)}, which is swept" if swept else "mend that hook"
            raise OffrlError(f"The prepare hook of {algorithm.name} made NaNs in {name}; {cause}.")
        if name.startswith("columns/") and array.shape[:1] != (len(job.data),):
            raise OffrlError(f"The prepare hook made {name} of shape {array.shape}; give it a row for each step.")
    return prepared
