"""Prints d3rlpy's updates per second. It runs under the Python that has d3rlpy, so it imports nothing of offrl."""

import contextlib
import dataclasses
import json
import sys
import time
from typing import Any

import numpy as np

ROWS, EPISODE_STEPS, WARM_UP = 100_000, 1000, 10


def updates_per_second(name: str, own: dict[str, Any], asked: dict[str, Any]) -> float:
    import d3rlpy
    import torch

    rng, size = np.random.default_rng(0), asked["action_size"]
    data = d3rlpy.dataset.MDPDataset(
        rng.standard_normal((ROWS, asked["observation_size"]), np.float32),
        rng.integers(size, size=ROWS) if asked["discrete"] else np.tanh(rng.standard_normal((ROWS, size), np.float32)),
        rng.standard_normal(ROWS, np.float32),
        np.zeros(ROWS),
        np.arange(1, ROWS + 1) % EPISODE_STEPS == 0,
    )
    kind, gpu = getattr(d3rlpy.algos, f"{name}Config"), torch.cuda.is_available()
    encoder = d3rlpy.models.VectorEncoderFactory(own.pop("hidden_sizes", asked["hidden_sizes"]))
    encoders = dict.fromkeys((field for field in kind.__dataclass_fields__ if "encoder_factory" in field), encoder)
    if own.pop("critic_layer_norm", False):
        encoders["critic_encoder_factory"] = dataclasses.replace(encoder, use_layer_norm=True)
    algo = kind(batch_size=asked["batch_size"], compile_graph=gpu, **encoders, **own).create("cuda:0" if gpu else "cpu")
    ticks, steps = [], WARM_UP + asked["steps"]
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    algo.fit(data, steps, steps, callback=lambda *_: ticks.append(time.perf_counter()), **quiet)
    return float(asked["steps"] / (ticks[-1] - ticks[WARM_UP - 1]))


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        rate = updates_per_second(*json.loads(sys.argv[1]))
    print(rate)
