"""The hooks and the collector, through a toy Dyna-Q that uses the log, fresh experience and imagined steps."""

import types

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import offrl
from offrl import OffrlError, OffrlWarning
from offrl.algos.interface import Prepared
from offrl.data.sampling import Collection, Sampling, Source
from tests.helpers import assert_same, failing, train
from tests.runtime import toy

COLLECTION = Collection(steps=5, envs=2, warmup_rounds=4, epsilon=(1.0, 0.5), epsilon_updates=100)
prepare_calls = types.SimpleNamespace(count=0)


class Corridor(gymnasium.Env):
    """Four cells. Left quits for 0.1, right pays 1 at the far end; the start is random."""

    observation_space, action_space = gymnasium.spaces.Discrete(4), gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = int(self.np_random.integers(2))
        return self.cell, {}

    def step(self, action):
        self.cell += int(action)
        return self.cell, float(self.cell == 3) if action else 0.1, not action or self.cell == 3, False, {}


class State(struct.PyTreeNode):
    params: jax.Array
    refreshes: jax.Array
    key: jax.Array


def init(key, spec, config):
    return State(jnp.zeros((*spec.observation_shape, spec.action_size)), jnp.int32(0), key)


def prepare(log, key, config):
    prepare_calls.count += not isinstance(log.rewards, jax.core.Tracer)
    return Prepared({"doubled": 2 * log.rewards}, {"model": {"reward": log.rewards.mean() * config.rate / 0.1}})


def refresh(state, sources, prepared, key, config):
    """Imagines quitting from logged states."""
    logged = sources["log"].read(sources["log"].draw(key, 6)[None])
    imagined = logged._replace(rewards=logged.extras["doubled"] - prepared["model"]["reward"], extras={})
    return state.replace(refreshes=state.refreshes + 1), {"imagined": imagined}


def update(state, batch, key, config):
    targets = batch.rewards + 0.9 * (1 - batch.terminals) * (batch.next_observations @ state.params).max(-1)
    visits = batch.observations[:, :, None] * jax.nn.one_hot(batch.actions, 2)[:, None]
    errors = (visits * (targets[:, None, None] - state.params)).sum(0) / jnp.maximum(visits.sum(0), 1)
    metrics = {"loss": jnp.square(errors).sum(), "imagined_reward": batch.rewards[-8:].mean()}
    return state.replace(params=state.params + config.rate * errors), metrics


def act(params, carry, inputs, key, config):
    return (inputs.observations @ params).argmax(-1), carry


def sampling(config):
    return Sampling(sources=(Source("log"), Source("fresh", 2, capacity=60), Source("imagined")), collection=COLLECTION)


DYNA = types.SimpleNamespace(
    Config=toy.Config, init=init, update=update, act=act, sampling=sampling, prepare=prepare, refresh=refresh
)
QUITTERS = offrl.Dataset.from_arrays([0, 1], [0, 0], [0.1, 0.1], [1, 1], observation_categories=4)


def test_fresh_experience_finds_what_the_log_lacks():
    run = train(DYNA, QUITTERS, 480, seeds=3, env=Corridor, eval_every=480)
    for state in run.states:
        np.testing.assert_allclose(state.params[:3], [[0.1, 0.81], [0.1, 0.9], [0.1, 1]], atol=0.02)
        assert state.refreshes == 60
    assert run.returns == [1, 1, 1]
    np.testing.assert_allclose(run.history["imagined_reward"], 0.1, rtol=1e-5)
    replay = run.replays[0]
    assert replay.steps == 60
    np.testing.assert_array_equal(replay.next_observations, replay.observations + replay.actions)
    assert replay.store.continues[~replay.ends].all()


def test_an_online_run_resumes_exactly_in_mid_episode_and_prepares_once(tmp_path):
    options = {"seeds": 3, "eval_every": 16, "checkpoint_every": 40}
    whole, prepare_calls.count = train(DYNA, QUITTERS, 40, env=Corridor, **options), 0
    with pytest.warns(OffrlWarning, match="Interrupted at step 16"):
        train(DYNA, QUITTERS, 40, env=failing(Corridor, 3 * 6 * 10), workdir=tmp_path, **options)
    resumed = train(DYNA, QUITTERS, 40, env=Corridor, workdir=tmp_path, **options)
    assert prepare_calls.count == 1
    assert_same([state.params for state in resumed.states], [state.params for state in whole.states])
    assert [replay.hash for replay in offrl.load_run(tmp_path, DYNA).replays] == [each.hash for each in whole.replays]


def test_what_a_hook_cannot_do_is_refused():
    with pytest.raises(OffrlError, match="give it an env"):
        train(DYNA, QUITTERS)
    with pytest.raises(OffrlError, match="may not use rate, which is swept"):
        train(DYNA, QUITTERS, env=Corridor, sweep={"rate": [0.1, 0.2]})
    with pytest.raises(OffrlError, match="Nothing fills the source 'imagined'"):
        train(types.SimpleNamespace(**vars(DYNA) | {"refresh": None}), QUITTERS, env=Corridor)
