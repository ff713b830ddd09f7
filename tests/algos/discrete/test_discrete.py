import math

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013

import offrl
from offrl import nets
from offrl.algos import losses
from offrl.algos.discrete import bcq, c51, cql, dqn, pcl, qr_dqn, rem, sarsa, tightening, unified_pcl
from offrl.algos.interface import Inputs
from offrl.data import Spec
from offrl.data.codec import Codec
from offrl.data.table import Table
from tests.algos.fakes import batch_of
from tests.helpers import SMALL


def table(*states):
    """A Q-function over state numbers, from each state's values by action, or by action and head."""
    values = jnp.array(states, float).reshape(len(states), len(states[0]), -1)
    return lambda observations: values[observations[..., 0].astype(int)]


def step(action=0, reward=1, next_state=1, terminal=0, **more):
    return batch_of([[0]], [action], [reward], [[next_state]], [terminal], **more)


def path(rewards, terminals=None, valid=None, **more):
    """One window through the states 0, 1, 2 and so on, always taking action 0."""
    states, zeros = np.arange(len(rewards))[None, :, None], [0] * len(rewards)
    valid = [valid or [True] * len(rewards)]
    return batch_of(states, [zeros], [rewards], states + 1, [terminals or zeros], valid=valid, **more)


ONLINE, TARGET = table([0, 0, 0], [0, 0, 1]), table([3, 5, 4], [9, 2, 1])


@pytest.mark.parametrize(
    ("batch", "settings", "target"),
    [
        (step(), {}, 1 + 0.5 * 9),
        (step(), {"double_q": True}, 1 + 0.5 * 1),
        (step(terminal=1), {}, 1),
        (step(next_action_masks=[[False, True, True]]), {}, 1 + 0.5 * 2),
        (step(), {"operator": "consistent"}, 1 + 0.5 * 9),
        (step(next_state=0), {"operator": "consistent"}, 1 + 0.5 * 3),
        (step(), {"operator": "advantage"}, 5.5 - 0.25 * 2),
        (step(action_masks=[[True, False, True]]), {"operator": "advantage"}, 5.5 - 0.25 * 1),
        (step(), {"operator": "persistent"}, 5.5 - 0.25 * 0),
        (step(action=2), {"operator": "persistent"}, 5.5 - 0.25 * 1),
        (step(action=2, terminal=1), {"operator": "persistent"}, 1),
    ],
)
def test_dqn_targets(batch, settings, target):
    config = dqn.Config(**{"discount": 0.5, "double_q": False, "gap_weight": 0.25} | settings)
    assert dqn.critic_loss(ONLINE, TARGET, batch, config)[0] == approx(target**2 / 2)


def test_n_steps_and_huber():
    values, config = table([0], [0], [8], [16]), dqn.Config(discount=0.5, n_step=3, huber=True)
    assert dqn.critic_loss(values, values, path([1, 2, 4]), config)[0] == 1 + 1 + 1 + 2 - 0.5
    assert dqn.critic_loss(values, values, path([1, 2, 0], valid=[True, True, False]), config)[0] == 1 + 1 + 2 - 0.5
    assert dqn.critic_loss(values, values, path([1, 2, 4], terminals=[0, 1, 0]), config)[0] == 1 + 1 - 0.5


def test_rem_maximises_after_mixing_and_ensemble_dqn_before():
    heads = table([[0, 0], [0, 0]], [[1, 0], [0, 1]])
    config = rem.Config(discount=0.9, double_q=False)
    assert rem.critic_loss(heads, heads, step(reward=0), jnp.array([0.5, 0.5]), config)[0] == approx(0.45**2 / 2)
    assert dqn.td_loss(heads, heads, step(reward=0), config)[0] == approx(0.9**2 / 2)
    uneven = table([[4, 0], [0, 0]], [[1, 0], [0, 1]])
    assert rem.critic_loss(uneven, heads, step(reward=0), jnp.array([0.25, 0.75]), config)[0] == approx(
        (1 - 0.675) ** 2 / 2
    )
    mixture = rem.draw_mixture(jax.random.key(0), 200)
    assert mixture.sum() == approx(1)
    assert 0 < mixture.min() < mixture.max() < 3 / 200


@pytest.mark.parametrize("separate", [False, True])
def test_heads_start_apart(separate):
    network = nets.action_values(jax.random.key(0), Spec((2,), 3, True), rem.Config(**SMALL), 4, separate)
    values = network(jnp.ones((5, 2)))
    assert (values.shape, len(np.unique(values))) == ((5, 3, 4), 12)


def test_qr_dqn_loss():
    # The second action has the higher mean, so the targets are 1 + 0.5 * (2, 4) against quantiles (0, 2.5).
    quantiles = table([[0, 2.5], [0, 0]], [[-9, 9], [2, 4]])
    expected = 0.25 * (1.5 + 2.5) / 2 + (0.25 * 0.125 + 0.75 * 0.125) / 2
    assert qr_dqn.critic_loss(quantiles, quantiles, step(), qr_dqn.Config(discount=0.5))[0] == approx(expected)


def test_cql_loss():
    values, config = table([1, 2, 3], [0, 0, 0]), cql.Config(penalty_weight=2.0)
    assert cql.critic_loss(values, values, step(), config)[0] == approx(2 * 2.4076, 1e-4)
    masked = step(reward=3, action_masks=[[True, True, False]])
    assert cql.critic_loss(values, values, masked, config)[0] == approx(2**2 / 2 + 2 * math.log(1 + math.e))


@pytest.mark.parametrize(("fresh", "share"), [([False, True], 1), ([True, True], 0)])
def test_a_policy_does_not_clone_its_own_steps(fresh, share):
    batch = batch_of([[0], [0]], [0, 2], [1, 3], [[1], [1]], [0, 0], fresh=fresh)
    values, config = table([1, 2, 3], [0, 0, 0]), cql.Config(penalty_weight=2.0)
    assert cql.critic_loss(values, values, batch, config)[0] == approx(share * 2 * 2.4076, 1e-4)
    behaviour = distrax.Categorical(probs=jnp.array([0.1, 0.3, 0.6]))
    assert bcq.behaviour_loss(lambda *_, key: behaviour, batch) == approx(-share * math.log(0.1))


def test_c51_loss():
    logits = table(*np.log([[[0.2, 0.3, 0.5]] * 2, [[0.8, 0.1, 0.1], [0.25, 0.25, 0.5]]]))
    # The atoms (0, 1, 2) move to (1, 1.5, 2), so the target is (0, 0.375, 0.625).
    loss, q_values = c51.critic_loss(logits, logits, step(), jnp.arange(3.0), c51.Config(discount=0.5))
    assert (loss, q_values[0]) == approx((-0.375 * math.log(0.3) - 0.625 * math.log(0.5), 1.3))


@given(st.floats(-3, 3), st.sampled_from([0, 0.5, 1]))
def test_the_projection_keeps_mass_and_the_clipped_mean(reward, discount):
    support, probabilities = jnp.arange(-2.0, 3), jnp.array([0.1, 0.2, 0.3, 0.15, 0.25])
    atoms = reward + discount * support
    projected = losses.project_onto(support, atoms, probabilities)
    np.testing.assert_allclose(
        [projected.sum(), projected @ support], [1, probabilities @ atoms.clip(-2, 2)], atol=1e-5
    )


@pytest.mark.parametrize(
    ("episodic", "discount", "ends"), [(False, 0.9, (-10, 20)), (True, 0.99, (-15, 15)), (True, 1, (-15, 15))]
)
def test_c51_derives_its_support(episodic, discount, ends):
    spec = Spec((1,), 2, True, reward_range=(-1, 2), return_range=(-1, 3), episodic=episodic)
    np.testing.assert_allclose(c51.make_support(spec, c51.Config(discount=discount))[::50], ends, rtol=1e-5)


@pytest.mark.parametrize(("threshold", "action", "value"), [(0.1, 0, 9), (0.3, 1, 2), (1.0, 2, 1)])
def test_bcq_backs_up_and_acts_among_likely_actions(threshold, action, value):
    def behaviour(observations, masks):
        return distrax.Categorical(probs=jnp.array([[0.1, 0.3, 0.6]]))

    config = bcq.Config(threshold=threshold, discount=0.5, double_q=False)
    assert bcq.critic_loss(ONLINE, TARGET, behaviour, step(), config)[0] == approx((1 + 0.5 * value) ** 2 / 2)
    assert bcq.act((TARGET, behaviour), (), Inputs(jnp.ones((1, 1))), None, config)[0] == action


def test_sarsa_follows_the_logged_next_action():
    assert sarsa.critic_loss(ONLINE, TARGET, step(next_actions=[1]), sarsa.Config(discount=0.5))[0] == approx(2**2 / 2)


def test_tightening_bounds():
    # K = 1, so the step in question is state 2. Q there is 0.
    target, rewards = table([3, 50], [0, 0], [0, 0], [0, 0], [1, 8], [0, 0]), [1, 2, 4, 6]

    def bounds(**options):
        return [bound.item() for bound in tightening.bounds(target, path(rewards, **options), 1, 0.5)]

    assert bounds() == [4 + 0.5 * 6 + 0.25 * 8, (3 - 1 - 0.5 * 2) / 0.25]
    assert bounds(terminals=[0, 1, 0, 1]) == [7, math.inf]
    assert bounds(valid=[False, True, True, False]) == [-math.inf, math.inf]
    assert tightening.violation(jnp.array([0.0, 2, 7]), 1, 4).tolist() == [0.5, 0, 4.5]

    config = dqn.Config(discount=0.5, tightening_steps=1, tightening_weight=3.0)
    window = path(rewards)._replace(extras={tightening.RETURNS: jnp.full((1, 4), 10.0)})
    assert dqn.critic_loss(target, target, window, config)[0] == approx(4**2 / 2 + 3 * 10**2 / 2)


def test_only_terminated_episodes_have_an_observed_return():
    data = offrl.Dataset.from_arrays(range(5), [0] * 5, [1, 2, 4, 1, 1], terminals=[0, 0, 1, 0, 0])
    log = jax.device_put(Table.from_dataset(data, Codec.fit(data)[0]))
    assert tightening.observed_returns(log, 0.5).tolist() == [3, 4, 4, -math.inf, -math.inf]


def test_path_consistency_losses():
    config, paths = pcl.Config(discount=0.5, temperature=2.0), path([1, 4, 0], valid=[True, True, False])
    soft_return = (1 + 2 * math.log(2)) + 0.5 * (4 + 2 * math.log(2))

    def actor(observations, masks):
        return distrax.Categorical(jnp.zeros((1, 3, 2)))

    loss = pcl.loss(actor, lambda observations: 3 + observations[..., 0], paths, config)
    assert loss == approx((soft_return + 0.25 * 5 - 3) ** 2 / 2)
    critic = table([3, 3], [4, 4], [5, 5], [6, 6])
    assert unified_pcl.loss(critic, paths, config) == approx((soft_return + 0.25 * 5 - 3 - 1.5 * math.log(2)) ** 2 / 2)


def test_the_target_is_copied_each_period():
    config = dqn.Config(target_period=2, **SMALL)
    state, same = dqn.init(jax.random.key(0), Spec((1,), 2, True), config), []
    for _ in range(4):
        state, _ = dqn.update(state, step(), None, config)
        same.append(jax.tree.all(jax.tree.map(np.array_equal, state.target, state.critic.params)))
    assert same == [False, True, False, True]
