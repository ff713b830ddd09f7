"""From the same weights, batches and noise, a few updates under a published record end where CORL's do.

parity.npz holds the weights after the updates of corl-team/CORL at eeeeef2, under its own configuration for each
dataset, with narrow layers: on PyTorch 2.10, and for ReBRAC on JAX 0.12.
"""

import math
import zlib
from pathlib import Path

import jax
import numpy as np
import pytest

from offrl.algos import registry
from offrl.data import Batch, Spec
from offrl.experiments.benchmarks.d4rl_records import RECORDS

UPDATES, ROWS, WIDTH, OBSERVATIONS, ACTIONS = 6, 16, 8, 3, 2
# Eight float32 steps of a weight near 1. CORL's IQL halves the critics' loss, which only Adam's epsilon can tell: that
# takes up half of this, and the other cases an eighth.
ROUNDING = 1e-6
NETWORKS = ("actor", "critics", "value", "target_actor", "target_critics", "log_alpha", "log_multiplier")
CASES = [
    ("iql", "halfcheetah-medium"),
    ("iql", "hopper-medium"),
    ("iql", "antmaze-umaze"),
    ("td3_bc", "hopper-medium"),
    ("cql", "halfcheetah-medium"),
    ("cql", "antmaze-umaze"),  # on both sides without the record's `differences`, so with one action in the backup
    ("rebrac", "hopper-medium-replay"),
    ("rebrac", "antmaze-large-play"),
]


def drawn(name, shape):
    """NumPy's legacy generator never changes its stream."""
    return np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape).astype(np.float32)


def normal(key, shape, dtype=None):
    return drawn(f"noise {math.prod(shape)}", shape)


def uniform(key, shape, minval):
    return np.tanh(drawn("uniform", shape))


def batches():
    def column(name, *shape):
        return drawn(name, (UPDATES, ROWS, *shape))

    return Batch(
        observations=column("observations", OBSERVATIONS),
        actions=np.tanh(column("actions", ACTIONS)),
        rewards=column("rewards"),
        next_observations=column("next observations", OBSERVATIONS),
        terminals=np.float32(column("terminals") > 1),
        next_actions=np.tanh(column("next actions", ACTIONS)),
    )


def name_of(path):
    return "/".join(entry.key for entry in path if isinstance(entry, jax.tree_util.DictKey))


def weights(state):
    networks = {name: getattr(state, name).params for name in NETWORKS if hasattr(state, name)}
    return {name_of(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(networks)}


def with_drawn_weights(state):
    """Targets start equal to their networks. Standard deviations and multipliers start where `init` puts them."""

    def redraw(path, leaf):
        if (name := name_of(path)).endswith(("kernel", "bias")) and "moments" not in jax.tree_util.keystr(path):
            return 0.4 * drawn(f"{path[0].name.removeprefix('target_')}/{name}", leaf.shape)
        return leaf

    return jax.tree.map_with_path(redraw, state)


def updated(method, dataset, monkeypatch, **changes):
    record, algorithm = RECORDS[method, dataset], registry.resolve(method, registry.CONTINUOUS)
    config = registry.make_config(algorithm, record.preset, record.settings, record.steps)
    changes |= {"backup_actions": 1} if method == "cql" else {}
    config = config.replace(hidden_sizes=(WIDTH,) * len(config.hidden_sizes), **changes)
    key = jax.random.key(0)
    start = jax.jit(lambda: with_drawn_weights(algorithm.module.init(key, Spec((OBSERVATIONS,), ACTIONS), config)))()
    monkeypatch.setattr(jax.random, "normal", normal)
    monkeypatch.setattr(jax.random, "uniform", uniform)
    update = algorithm.module.update.__wrapped__  # so that no other test is given this trace
    end, _ = jax.lax.scan(lambda state, batch: update(state, batch, key, config), start, batches())
    return weights(start), weights(end)


def distance_from_corl(method, dataset, ours):
    with np.load(Path(__file__).with_name("parity.npz")) as stored:
        theirs = stored[f"{method} {dataset}"]
    return np.abs(np.concatenate([ours[name].ravel() for name in sorted(ours)]) - theirs).max()


@pytest.mark.parametrize(("method", "dataset"), CASES)
def test_updates_agree_with_corls(method, dataset, monkeypatch):
    start, end = updated(method, dataset, monkeypatch)
    assert max(np.abs(end[name] - start[name]).max() for name in end) > 500 * ROUNDING
    assert distance_from_corl(method, dataset, end) < ROUNDING


@pytest.mark.parametrize(
    ("method", "dataset", "changes"),
    [("iql", "hopper-medium", {"fixed_std": False}), ("rebrac", "hopper-medium-replay", {"actor_leads": False})],
)
def test_another_setting_is_told_apart(method, dataset, changes, monkeypatch):
    assert distance_from_corl(method, dataset, updated(method, dataset, monkeypatch, **changes)[1]) > 500 * ROUNDING
