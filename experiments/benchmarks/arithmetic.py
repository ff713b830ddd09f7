"""The ceiling on updates per second: XLA's rate for matrix products, over the arithmetic that an update needs."""

import functools
import math
import statistics
import timeit
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import offrl
from offrl.data.sampling import LOG, sample
from offrl.data.table import Table
from offrl.nets.precision import bfloat16_matmul
from offrl.runtime.loop import rounds
from offrl.runtime.training import sources

PRODUCTS, SIDE, CHAINED, REPEATS = 8, 256, 25, 7


def ceiling(run: offrl.Run) -> float:
    return product_rate(run.result["precision"]) / update_operations(run)


def product_rate(precision: str) -> float:
    """Floating-point operations per second, in batched products of 256 by 256."""
    product = jax.vmap(bfloat16_matmul if precision == "bfloat16" else jnp.matmul)
    chain = jax.jit(lambda first: jax.lax.fori_loop(0, CHAINED, lambda _, last: product(last, first), first))
    matrices = jnp.full((PRODUCTS, SIDE, SIDE), 1 / SIDE)
    seconds = timeit.repeat(lambda: chain(matrices).block_until_ready(), number=1, repeat=REPEATS)
    return 2 * CHAINED * PRODUCTS * SIDE**3 / statistics.median(seconds)


def update_operations(run: offrl.Run) -> float:
    """XLA's count for one update, without rollouts. It is NaN if no batch comes straight from the log."""
    assert run.data is not None
    algorithm, config, data = run.blueprint.algorithm, run.blueprint.config, run.data.take([0])
    sampling, key = sources.sampling_of(algorithm, config, None, [run.data]), jax.random.key(0)
    if LOG not in sampling.counts(config.batch_size):
        return math.nan
    log = jax.device_put(Table.from_dataset(data, run.blueprint.codec)).indexed(sampling.unit)
    if algorithm.prepare and not algorithm.refresh:
        log = log.replace(extras=algorithm.prepare(log, key, config).columns)
    batch = jax.eval_shape(functools.partial(sample, {LOG: log}, sampling.only_log(), config.batch_size), key)

    def operations(step: int) -> float:
        def update(state: Any, batch: Any, key: jax.Array) -> Any:
            # XLA counts a loop's body once and a choice's dearer branch, so both are resolved while tracing.
            with jax.disable_jit():
                return algorithm.update(rounds.at_step(state, np.int32(step)), batch, key, config)

        costs: Any = jax.jit(update).lower(run.states[0], batch, key).compile().cost_analysis()
        return float(costs["flops"])

    return statistics.mean(map(operations, range(getattr(config, "actor_period", 1))))
