import math

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx  # noqa: PT013

import offrl
from offrl.algos.generative import dt
from offrl.algos.interface import Inputs
from offrl.data.codec import Codec
from offrl.data.table import Table
from offrl.nets.transformer import Context
from tests.algos.fakes import KEY, batch_of
from tests.helpers import train

TINY = {"width": 16, "heads": 2, "context": 3}
# Rewards 1 to 5, and then an episode that is worth 10.
DATA = offrl.Dataset.from_arrays(
    np.arange(7.0), np.linspace(-1, 1, 7), [1, 2, 3, 4, 5, 4, 6], terminals=np.isin(np.arange(7), [4, 6])
)


@pytest.fixture(scope="module")
def policy():
    return train("dt", DATA, 8, TINY).policies[0]


def test_returns_to_go_are_alike_in_training_and_acting(policy):
    log = jax.device_put(Table.from_dataset(DATA, Codec.fit(DATA)[0]))
    columns = dt.prepare(log, KEY, policy.config).columns
    assert columns["returns_to_go"].tolist() == [15, 14, 12, 9, 5, 10, 6]
    assert columns["timesteps"].tolist() == [0, 1, 2, 3, 4, 0, 1]

    context, seen = dt.init_carry(policy.params, 1, policy.config), []
    act = jax.jit(dt.act)
    for reward in range(5):
        inputs = Inputs(jnp.zeros((1, 1)), jnp.full(1, reward, float))
        action, context = act(policy.params, context, inputs, KEY, policy.config)
        seen.append((context.returns_to_go[0, -1].item(), context.timesteps[0, -1].item(), context.valid.sum().item()))
        assert context.actions[0, -1] == action[0]
    assert seen == [(15, 0, 1), (14, 1, 2), (12, 2, 3), (9, 3, 3), (5, 4, 3)]


def test_padding_and_the_future_change_nothing(policy):
    predict = jax.jit(lambda context: policy.params.actor(context).mode()[0, 2, 0])
    ones = np.ones((1, 4, 1), np.float32)
    context = Context(ones[..., 0], ones, ones, np.array([[0, 0, 1, 2]]), np.array([[False, True, True, True]]))

    last, every = (policy.params.actor(context, None, only_last).mode()[0, -1, 0].item() for only_last in (True, False))
    assert last == approx(every, abs=1e-6)

    def moves(name, time):
        column = getattr(context, name).copy()
        column[0, time] = 3
        return predict(context._replace(**{name: column})) != predict(context)

    for name in ("returns_to_go", "observations", "actions", "timesteps"):
        assert [moves(name, time) for time in range(4)] == [False, True, name != "actions", False]


def test_reset_clears_the_context(policy):
    policy.reset()
    first, second = policy.act(1.0), policy.act(1.0, reward=2)
    policy.reset()
    assert first != second
    assert policy.act(1.0) == first


@pytest.mark.parametrize("discrete", [False, True])
def test_the_loss_leaves_out_padding(discrete):
    def actor(context, masks, key):
        if discrete:
            return distrax.Categorical(probs=jnp.tile(jnp.array([0.2, 0.8]), (1, 3, 1)))
        return distrax.Deterministic(jnp.zeros((1, 3, 2)))

    actions, blank = [[0, 0, 1]] if discrete else [[[9.0, 9], [1, 0], [1, 2]]], np.zeros((1, 3))
    windows = batch_of(blank, actions, blank, blank, blank, valid=[[False, True, True]])
    windows = windows._replace(extras={"returns_to_go": blank, "timesteps": blank})
    assert dt.actor_loss(actor, windows, KEY) == approx(-math.log(0.2 * 0.8) / 2 if discrete else (0.5 + 2.5) / 2)


def test_a_target_far_from_the_log_is_warned_of(policy, tmp_path):
    with pytest.warns(offrl.OffrlWarning, match="3600, but the logged returns span 10 to 15"):
        assert "3600" in train("dt", DATA, 8, TINY | {"target_return": 3600}).notes[-1]
    with pytest.warns(offrl.OffrlWarning, match="3600"):
        policy.with_settings(target_return=3600).save(tmp_path)
    loaded = offrl.load_policy(tmp_path)
    assert dt.init_carry(loaded.params, 1, loaded.config).returns_to_go[0, -1] == 3600
    with pytest.raises(offrl.OffrlError, match="width shaped what was learned"):
        policy.with_settings(width=32)
