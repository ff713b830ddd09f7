"""What the size of a dynamics ensemble costs MAPLE, on random data: fitting, rollouts, updates and peak memory.

Each size is a fresh process. Times leave out compiling. Every member takes exactly `model_steps` updates, and rollouts
are timed as whole `refresh` calls, so they include reading the starts' hidden states.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from offrl.experiments.benchmarks.benchmark import random_log
from offrl.experiments.benchmarks.processes import in_fresh_process, peak_memory_mb
from offrl.experiments.launch import Rows, launch


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "members": (7, 20, 200),
            "preset": "",  # such as maple_200, for the paper's networks and batches
            "model_steps": 100,
            "rollouts": 1000,
            "updates": 50,
            "rows": 200_000,
            "observation_size": 17,
            "action_size": 6,
            "discrete": False,
            "clock": "perf_counter",  # process_time is fairer on a busy machine
        }
    )


def measure(members: int, config: ConfigDict) -> dict[str, Any]:
    import jax

    from offrl.algos import registry
    from offrl.algos.model_based import maple
    from offrl.data import buffer
    from offrl.data.codec import Codec
    from offrl.data.sampling import LOG, sample
    from offrl.data.table import Table
    from offrl.runtime.dynamics import fitting

    clock, data, key = getattr(time, config.clock), random_log(config), jax.random.key(0)
    sizes = {"model_members": members, "model_steps": config.model_steps, "rollouts": config.rollouts}
    sizes["model_patience"] = config.model_steps  # random targets would stall at once
    settings = registry.make_config(registry.resolve(maple, data.action_space.kind), config.preset or None, sizes)
    codec, sampling = Codec.fit(data)[0], maple.sampling(settings)
    log = jax.device_put(Table.from_dataset(data, codec)).indexed(sampling.unit)
    state = jax.jit(lambda: maple.init(key, codec.spec(data), settings))()

    def timed(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
        compiled = jax.jit(function).lower(*arguments).compile()
        start, value = clock(), jax.block_until_ready(compiled(*arguments))
        return clock() - start, value

    fitting.fit(log, key, settings)  # compiles
    start, model = clock(), fitting.fit(log, key, settings)[0]
    fit_seconds = clock() - start

    def refresh(state: maple.State, log: Table, prepared: dict[str, Any]) -> Any:
        return maple.refresh(state, {LOG: log}, prepared, key, settings)[1]

    rollout_seconds, segments = timed(refresh, state, log, {"model": model._asdict()})
    buffers = {
        source.name: buffer.add(buffer.empty_buffer(rows, source.capacity), rows, sampling.unit)
        for source in sampling.sources
        if (rows := segments.get(source.name)) is not None
    }

    def updates(state: maple.State, buffers: dict[str, Table]) -> Any:
        def update(state: maple.State, key: jax.Array) -> Any:
            return maple.update(state, sample(buffers, sampling, settings.batch_size, key), key, settings)

        return jax.lax.scan(update, state, jax.random.split(key, config.updates))

    return {
        "members": members,
        "fit_seconds": fit_seconds,
        "rollout_seconds": rollout_seconds,
        "update_seconds": timed(updates, state, buffers)[0],
        "peak_memory_mb": peak_memory_mb(),
    }


def run(config: ConfigDict, workdir: Path | None) -> Rows:
    return [in_fresh_process(measure, members, config) for members in config.members]


if __name__ == "__main__":
    launch(run, get_config())
