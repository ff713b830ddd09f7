"""Policy gradients from a log, against exact ones."""

import itertools
from types import SimpleNamespace

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import offrl
from offrl.algos.ope import off_pac, off_policy_pg
from offrl.data import Batch
from offrl.data.codec import Codec
from offrl.data.table import Table
from offrl.envs.tabular import TabularMDP
from tests.algos.fakes import fixed
from tests.helpers import train
from tests.runtime.ope.tasks import ending_mdp

RNG, STEPS = np.random.default_rng(0), 3
MDP = TabularMDP(0.7 * RNG.dirichlet([1, 1], (2, 2)), RNG.normal(size=(2, 2)), np.array([0.3, 0.7]), 0.8)
LOGITS, WRONG_Q = RNG.normal(size=(2, 2, 2))
BEHAVIOUR = np.array([[0.3, 0.7], [0.6, 0.4]])


def exact_gradient(steps=None):
    def value(logits):
        return MDP.policy_value(special.softmax(logits, 1), steps)

    nudges = 1e-5 * np.eye(4).reshape(4, 2, 2)
    return np.reshape([(value(LOGITS + nudge) - value(LOGITS - nudge)) / 2e-5 for nudge in nudges], (2, 2))


def every_episode():
    """States, actions and valid steps of all that the behaviour can log in `STEPS` steps, and their chances."""
    for length in range(1, STEPS + 1):
        for pairs in itertools.product(np.ndindex(2, 2), repeat=length):
            states, actions = np.array(pairs).T
            moves = MDP.transitions[states[:-1], actions[:-1], states[1:]].prod()
            chance = MDP.initial[states[0]] * BEHAVIOUR[states, actions].prod() * moves * (0.3 if length < STEPS else 1)
            yield *(np.resize(each, STEPS) for each in (states, actions)), np.arange(STEPS) < length, chance


def gradient(states, actions, valid, config):
    def objective(logits):
        episodes = Batch(states, actions, jnp.asarray(MDP.rewards)[states, actions] * valid, None, None, valid=valid)
        policy, q_values = distrax.Categorical(logits[states]), jnp.asarray(WRONG_Q)[states]
        values = off_policy_pg.state_values(policy, lambda _: q_values[None], episodes, None)
        logged = jnp.log(BEHAVIOUR)[states, actions], jnp.asarray(WRONG_Q)[states, actions]
        return off_policy_pg.surrogate(policy.log_prob(actions), *logged, values, episodes, config)

    return jax.grad(objective)(LOGITS)


@pytest.mark.parametrize("per_decision", [False, True])
@pytest.mark.parametrize("baseline", ["none", "value", "doubly_robust"])
def test_the_weighted_gradient_averages_to_the_exact_one(per_decision, baseline):
    *episodes, chances = map(np.array, zip(*every_episode(), strict=True))
    config = off_policy_pg.Config(discount=0.8, per_decision=per_decision, baseline=baseline, self_normalised=False)
    each = jax.jit(jax.vmap(lambda *one: gradient(*(column[None] for column in one), config)))(*episodes)
    np.testing.assert_allclose(np.tensordot(chances, each, 1), exact_gradient(STEPS), atol=1e-5)

    drawn = np.random.default_rng(0).multinomial(200_000, chances)
    normalised = jax.jit(gradient)(*(each.repeat(drawn, 0) for each in episodes), config.replace(self_normalised=True))
    np.testing.assert_allclose(normalised, exact_gradient(STEPS), atol=0.02)


def test_off_pac_has_the_exact_gradient_but_for_the_states_weights():
    policy, states = special.softmax(LOGITS, 1), np.array([0, 0, 0, 1])
    q_values, config = MDP.q_values(policy), off_pac.Config(entropy_weight=0.0)

    def loss(logits):
        def actor(states, masks):
            return distrax.Categorical(logits[states])

        batch = Batch(states, None, None, None, None)
        state = SimpleNamespace(critics=fixed(lambda states: q_values[None, states]))
        return off_pac.actor_loss(actor, state, batch, None, config)[0]

    reweighted = exact_gradient() * np.array([[0.75], [0.25]]) / MDP.occupancy(policy).sum(1, keepdims=True)
    np.testing.assert_allclose(-jax.grad(loss)(LOGITS), reweighted, atol=1e-6)


def test_logged_densities_are_turned_into_the_learner_s_units():
    data = offrl.Dataset.from_arrays([0, 1], [20.0, 100.0], propensities=[0.01, 0.3], action_bounds=(0, 100))
    columns, _ = off_policy_pg.prepare(Table.from_dataset(data, Codec.fit(data)[0]), None, off_policy_pg.Config())
    np.testing.assert_allclose(np.exp(columns["log_propensities"]), [0.5, 0.3], 1e-5)


@pytest.mark.parametrize("algo", ["off_pac", "off_policy_pg"])
def test_it_improves_on_the_behaviour(algo):
    mdp, limits = ending_mdp(), [0.1, 1.0]
    sweep = {"max_kl": limits} if algo == "off_policy_pg" else None
    run = train(algo, mdp.sample(None, 3000, 12), 1500, {"discount": 0.9}, sweep=sweep, round_updates=100)
    tables = [mdp.policy_table(policy.with_mode("sample")) for policy in run.policies]
    gains = [mdp.policy_value(table) / mdp.policy_value() for table in tables]
    print(gains)
    assert min(gains) > 1.05
    assert max(gains) > 1.25
    if sweep:
        visits = TabularMDP(mdp.transitions, mdp.rewards, mdp.initial, 1.0).occupancy(None, 12).sum(1)
        assert [visits @ special.xlogy(table, 3 * table).sum(1) for table in tables] == pytest.approx(limits, 0.25)
