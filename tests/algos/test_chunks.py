"""Action chunks in value methods: their transitions and losses by hand, their values against exact ones."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import offrl
from offrl import OffrlError
from offrl.algos import chunks, registry
from offrl.algos.continuous import iql
from offrl.algos.generative import fql
from offrl.algos.interface import Inputs
from offrl.data import Spec
from offrl.data.codec import Codec
from offrl.data.table import Table
from tests.algos.fakes import KEY, fixed
from tests.helpers import Patience, patience_log, train

both = pytest.mark.parametrize("algo", ["iql", "fql"])


def transitions(rows, **settings):
    """Row i sees i, takes i/10 and earns 2^i. Rows 0 to 3 end in a terminal, and 4 to 7 in a timeout."""
    steps, config = np.arange(8.0), iql.Config(**{"discount": 0.5, "chunk": 3} | settings)
    columns = steps[:, None], steps[:, None] / 10, 2**steps, steps == 3, steps == 7, steps[:, None] + 1
    data = offrl.Dataset.from_arrays(*columns, action_bounds=(-1, 1))
    table = Table.from_dataset(data, Codec.fit(data, observation_scaling="none", reward_scaling="none")[0])
    length = registry.resolve("iql", "continuous").batches(config).length

    def read(table):
        return chunks.as_transitions(table.read_windows(jnp.array(rows), "transitions", 0, length), config)

    return jax.jit(read)(table)


def test_a_chunk_sums_its_rewards_up_to_a_terminal():
    batch = transitions([0, 1, 2, 3, 5])
    np.testing.assert_allclose(10 * batch.actions, [[0, 1, 2], [1, 2, 3], [2, 3, 3], [3, 3, 3], [5, 6, 7]], atol=1e-5)
    assert batch.rewards.tolist() == [1 + 2 / 2 + 4 / 4, 2 + 4 / 2 + 8 / 4, 4 + 8 / 2, 8, 32 + 64 / 2 + 128 / 4]
    assert (0.5 * (1 - batch.terminals)).tolist() == [1 / 8, 0, 0, 0, 1 / 8]
    assert batch.next_observations[::4, 0].tolist() == [3, 8]


def test_a_chunk_that_a_timeout_cuts_is_left_out():
    assert transitions([6, 0, 7, 6, 4]).observations[:, 0].tolist() == [4, 0, 0, 0, 4]
    nothing_else = transitions([6, 7])
    assert (nothing_else.rewards.tolist(), nothing_else.terminals.tolist()) == ([64 + 128 / 2, 128], [0.5, 0])


def test_n_step_adds_the_rewards_after_a_chunk():
    batch = transitions([4, 6], chunk=2, n_step=3)
    np.testing.assert_allclose(batch.actions, [[0.4, 0.5], [0.6, 0.7]], atol=1e-6)
    assert batch.rewards.tolist() == [16 + 32 / 2 + 64 / 4, 64 + 128 / 2]
    assert (0.5 * (1 - batch.terminals)).tolist() == [1 / 8, 1 / 4]


def test_the_critics_losses():
    def critics(observations, actions):
        return (observations[:, 0] + 10 * actions.sum(-1))[None]

    # Q is 0 + 3 and 2 + 8. The first chunk earns 3 and leads to s = 3; the second earns 8 and terminates.
    batch = transitions([0, 2])
    loss, _ = iql.critic_loss(critics, lambda observations: 8 * observations[:, 0], batch, 0.5)
    assert loss == pytest.approx(((3 - 3 - 24 / 8) ** 2 + (10 - 8) ** 2) / 2)
    actor = fixed(lambda observations: SimpleNamespace(sample=lambda seed: jnp.full((2, 3), 0.3)))
    state = SimpleNamespace(actor=actor, target_critics=critics)
    loss, _ = fql.critic_loss(critics, state, batch, KEY, fql.Config(discount=0.5, chunk=3))
    assert loss == pytest.approx(((3 - 3 - (3 + 9) / 8) ** 2 + (10 - 8) ** 2) / 2)


@pytest.mark.parametrize(("replan_every", "taken"), [(0, [0, 1, 2, 30]), (2, [0, 1, 20, 21]), (9, [0, 1, 2, 30])])
def test_a_plan_is_taken_in_turn(replan_every, taken):
    act = chunks.in_turn(lambda _, carry, inputs, key, config: (10 * inputs.observations + jnp.arange(3), carry))
    config, carry = chunks.Config(3, replan_every), {"plan": jnp.zeros((1, 3)), "taken": jnp.zeros(1, int)}
    for step, expected in enumerate(taken):
        action, carry = act(None, carry, Inputs(jnp.full((1, 1), step)), KEY, config)
        assert action.item() == expected


def test_what_chunks_cannot_do_is_refused():
    with pytest.raises(OffrlError, match="chunk is for continuous actions, and these are discrete"):
        train("iql", patience_log(discrete=True), config={"chunk": 2})
    mixed = offrl.Dataset.from_arrays(
        np.arange(8.0), np.c_[np.arange(8) / 8, [0, 1] * 4], np.ones(8), discrete_columns=[1]
    )
    for algo in ("iql", "auto", "bc"):
        with pytest.raises(OffrlError, match="these are mixed"):
            train(algo, mixed, config={"chunk": 2})
    with pytest.raises(OffrlError, match="n_step has no effect"):
        train("iql", counting_log(), config={"chunk": 3, "n_step": 2})
    with pytest.raises(OffrlError, match="replan_every has no effect"):
        train("iql", counting_log(), config={"replan_every": 2})
    assert "lower it" in iql.cautions(Spec((1,), 1, horizon=5), iql.Config(chunk=3))[0]


def counting_log(episodes=600):
    """The observation counts to a terminal in the sixth step, and each step pays 1 + a. Half are cut after four."""
    times = np.tile(np.r_[:6, :4], episodes // 2)
    actions = np.random.default_rng(0).uniform(-1, 1, len(times))
    columns = times[:, None] * 1.0, actions[:, None], 1 + actions, times == 5, np.arange(len(times)) % 10 == 9
    return offrl.Dataset.from_arrays(*columns, times[:, None] + 1.0, action_bounds=(-1, 1))


@functools.cache
def counted(algo):
    config = {"chunk": 3, "discount": 0.8, "target_rate": 0.05, "critic_learning_rate": 5e-3, "critic_decay": True}
    own = {"expectile": 0.5, "critic_weight_decay": 0.0} if algo == "iql" else {"q_weight": 100.0, "sampler_steps": 2}
    return train(algo, counting_log(), 1500, config | own, round_updates=100, eval_every=1500)


@pytest.mark.long
@pytest.mark.parametrize(("algo", "later_reward"), [("iql", 1), ("fql", 2)])
def test_values_approach_the_exact_ones(algo, later_reward):
    """Those of the behaviour for iql's mean, and the best ones for fql, though no logged episode earns them."""
    policy, times = counted(algo).policies[0], np.arange(6.0)[:, None]
    chunk, weights = np.array([0.5, -0.5, -0.5]), 0.8 ** np.arange(6)
    exact = [weights[: 6 - time] @ np.r_[1 + chunk, [later_reward] * 3][: 6 - time] for time in range(5)]
    np.testing.assert_allclose(policy.q_values(times[:5], np.tile(chunk[:, None], (5, 1, 1))), exact, atol=0.15)
    if algo == "iql":
        np.testing.assert_allclose(policy.value(times), np.cumsum(weights)[::-1], atol=0.15)


@pytest.mark.long
@both
def test_a_chunked_policy_is_saved_and_exported_with_its_plan(algo, tmp_path):
    policy = counted(algo).policies[0].with_mode("greedy")
    plan = [policy.act([time]) for time in (0.0, 50.0, -50.0)]
    policy.reset()
    np.testing.assert_array_equal([policy.act([0.0]) for _ in range(3)], plan)
    assert policy.with_settings(replan_every=1).config.replan_every == 1

    policy.save(tmp_path / "policy")
    loaded = offrl.load_policy(tmp_path / "policy")
    np.testing.assert_array_equal([loaded.act([0.0]) for _ in range(3)], plan)
    assert loaded.q_values([0.0], plan) == policy.q_values([0.0], plan)

    about = offrl.export(policy, tmp_path / "file", "stablehlo")
    call = jax.export.deserialize(bytearray((tmp_path / "file").read_bytes())).call
    given = {name: np.zeros((1, *each["shape"][1:]), each["type"]) for name, each in about["inputs"].items()}
    for expected in plan:
        found = call(*given.values())
        given |= {name: found[f"next_{name}"] for name in given if "memory" in name}
        np.testing.assert_allclose(found["action"][0], expected, atol=1e-5)


@pytest.mark.long
def test_one_action_has_no_value_and_no_density():
    policy = counted("iql").policies[0].with_mode("sample")
    with pytest.raises(OffrlError, match=r"shape \(3, 1\)"):
        policy.q_values([0.0], [0.5])
    with pytest.raises(OffrlError, match="not a Dataset"):
        policy.q_spread(counting_log())
    with pytest.raises(OffrlError, match="no density"):
        policy.log_prob([0.0], [0.5])
    assert policy.decide([0.0]).probability is None


@pytest.mark.long
@both
def test_it_is_evaluated_and_fine_tuned_online(algo):
    config = {"chunk": 2, "actor_learning_rate": 3e-3, "critic_learning_rate": 3e-3, "target_rate": 0.05}
    with pytest.warns(offrl.OffrlWarning, match="chunk=2 is long"):  # noqa: PT031
        run = train(algo, patience_log(), 400, config, env=Patience, eval_every=400)
        # Rounds of 5 steps end within chunks.
        tuned = offrl.finetune(run, steps=20, env=Patience, round_updates=5, episodes=1, progress=False)
    assert len(tuned.replays[0]) == 20
    assert min(*run.returns, *tuned.returns) > 0.3


@pytest.mark.long
def test_a_distant_reward_reaches_the_start_sooner():
    """Only the end of a corridor of about 100 steps pays. Each backup of single steps would cross one of them."""
    speeds = np.random.default_rng(0).uniform(0, 1, (100, 200))
    after = speeds.cumsum(1)
    logged = after - speeds < 50
    arrived = after[logged] >= 50
    data = offrl.Dataset.from_arrays((after - speeds)[logged, None], speeds[logged, None], 1.0 * arrived, arrived)
    config, options = {"expectile": 0.5, "batch_size": 64}, {"round_updates": 100, "eval_every": 4000}
    single, chunked = (train("iql", data, 4000, config | {"chunk": chunk}, **options).policies[0] for chunk in (1, 10))
    assert single.value([0.0]) < 0.1
    assert chunked.value([0.0]) == pytest.approx(np.mean(0.99 ** (data.episode_lengths - 1)), abs=0.06)
