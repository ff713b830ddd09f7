import json
import math

import gymnasium
import jax.numpy as jnp
import minari
import numpy as np
import pytest

import offrl
from offrl import OffrlError, OffrlWarning
from offrl.data.codec import Codec
from offrl.nets.distributions import TanhNormal
from offrl.runtime.storage import files
from tests.helpers import LABELS, Patience, patience_log, train
from tests.runtime import toy


@pytest.fixture(scope="module")
def chooser():
    return train("bc", patience_log(True, True, LABELS), 400, {"learning_rate": 3e-3}).policies[0]


@pytest.fixture(scope="module")
def doser():
    return train("bc", patience_log()).policies[0]


def test_cloning_a_constant_action_returns_it_in_the_users_units():
    observations, bounds = np.random.default_rng(0).normal(size=(50, 2)), ([0, -2], [100, 2])
    data = offrl.Dataset.from_arrays(observations, np.tile([75.0, -1], (50, 1)), action_bounds=bounds)
    actions = train("bc", data, 4000).policies[0].act(observations)
    assert (np.abs(actions - [75, -1]) < [1, 0.04]).all()


def test_densities_are_in_the_users_units(doser):
    codec, _ = Codec.fit(patience_log())
    action = codec.encode_actions(jnp.array([75.0]))
    density = codec.decode_log_density(TanhNormal(jnp.zeros(1), jnp.ones(1)).log_prob(action), action)
    assert density == pytest.approx(-4.6941, abs=1e-4)

    grid = np.concatenate([[0], np.arange(0.05, 100, 0.1), [100]])[:, None]
    likelihoods = np.exp(doser.log_prob(np.zeros((len(grid), 2)), grid))
    assert likelihoods[[0, -1]].sum() + 0.1 * likelihoods[1:-1].sum() == pytest.approx(1, abs=1e-3)
    assert doser.log_prob([0, 0], [101]) == -math.inf


@pytest.mark.parametrize(("mode", "epsilon", "share"), [("greedy", 0, 1), ("sample", 0, 0.8), ("epsilon", 0.6, 0.7)])
def test_each_mode_draws_what_it_says_and_is_saved(chooser, tmp_path, mode, epsilon, share):
    chooser.with_mode(mode, epsilon).save(tmp_path)
    policy = offrl.load_policy(tmp_path)
    policy.reset(seed=0)
    actions, probabilities = policy.decide(np.zeros((4000, 2)))
    waited = actions == "wait"
    assert waited.mean() == pytest.approx(share, abs=0.04)
    np.testing.assert_allclose(probabilities, np.where(waited, waited.mean(), 1 - waited.mean()), atol=0.025)
    assert policy.act([0, 0], sample=False) == "wait"


def test_memory_lasts_until_a_reset():
    policy = train(toy, patience_log()).policies[0]
    assert [policy.act([0, 0]), policy.act([0, 0]), policy.act([0, 0], reward=-1.5)] == [50, 75, 25]
    with pytest.raises(OffrlError, match="call reset"):
        policy.act(np.zeros((3, 2)))
    policy.reset()
    assert policy.act([0, 0]) == 50
    # More episodes than environments, so that workers are used again.
    assert set(offrl.evaluate(policy, Patience, episodes=70)) == {0}


def test_images_dicts_and_frame_stacks_act_as_they_trained(tmp_path):
    cues = np.arange(200) % 2
    screens = np.zeros((200, 2, 8, 8), np.uint8)
    screens[:, 0, 2, 2] = 255 * cues
    observations = {"screen": screens.reshape(-1, 8, 8), "clock": np.tile([0.0, 1], 200)}
    data = offrl.Dataset.from_arrays(observations, np.repeat(cues, 2), terminals=np.tile([0, 1], 200))
    train("bc", data, 80, {"frame_stack": 2, "learning_rate": 1e-2}).policies[0].save(tmp_path)
    policy = offrl.load_policy(tmp_path)
    for step in range(2):
        assert policy.act({"clock": [step, step], "screen": screens[:2, step]}).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("observation", "options", "message"),
    [
        ([0, 0, 0], {}, r"shape \(3,\); the policy takes shape \(2,\)"),
        ([0, np.nan], {}, "row 0, column 1"),
        ({"pos": [0, 0]}, {}, "must be an array"),
        ([0, 0], {"mask": [0, 0]}, "at least one set"),
    ],
)
def test_bad_inputs_are_named(chooser, observation, options, message):
    with pytest.raises(OffrlError, match=message):
        chooser.act(observation, **options)


def test_a_policy_file_never_imports_and_says_what_is_wrong(doser, tmp_path):
    train(toy, patience_log()).policies[0].save(tmp_path)
    with pytest.raises(OffrlError, match="pass its module as algo="):
        offrl.load_policy(tmp_path)
    doser.save(tmp_path)
    (arrays,) = tmp_path.glob("*.npz")
    arrays.write_bytes(arrays.read_bytes()[:-100])
    with pytest.raises(OffrlError, match="incomplete or damaged"):
        offrl.load_policy(tmp_path)
    (tmp_path / "policy.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(OffrlError, match="upgrade offrl"):
        offrl.load_policy(tmp_path)
    with pytest.raises(OffrlError, match="not a saved policy"):
        offrl.load_policy(tmp_path / "nothing")


def test_an_interrupted_save_leaves_the_previous_policy(chooser, doser, tmp_path, monkeypatch):
    chooser.save(tmp_path)
    monkeypatch.setattr(files, "write_json", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        doser.save(tmp_path)
    assert offrl.load_policy(tmp_path).act([0, 0]) == "wait"


def test_evaluation_is_seeded_and_an_endless_episode_is_cut():
    first, again, other = (offrl.evaluate("random", "CartPole-v1", 5, seed).tolist() for seed in (0, 0, 1))
    assert first == again != other

    class Endless(Patience):
        def step(self, action):
            return np.zeros(2, np.float32), 1, False, False, {}

    with pytest.warns(OffrlWarning, match="after 10,000 steps"):
        assert offrl.evaluate("random", Endless, episodes=1).tolist() == [10_000]


def test_collect_writes_minari_with_the_probabilities_of_its_actions(doser, tmp_path, monkeypatch):
    data = offrl.collect(doser.with_mode("sample"), Patience, episodes=40, output=tmp_path / "doses-v0")
    np.testing.assert_allclose(np.log(data.propensities), doser.log_prob(data.observations, data.actions), atol=1e-4)
    assert offrl.load(tmp_path / "doses-v0").hash == data.hash

    offrl.collect("random", "Taxi-v4" if "Taxi-v4" in gymnasium.registry else "Taxi-v3", 3, output=tmp_path / "taxi-v0")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episode = minari.load_dataset("taxi-v0")[2]
    np.testing.assert_allclose(episode.infos["action_probability"], 1 / episode.infos["action_mask"][:-1].sum(1))


def test_a_deterministic_continuous_policy_logs_no_densities(doser, tmp_path):
    assert offrl.collect(doser, Patience, episodes=2, output=tmp_path / "log").propensities is None
    assert offrl.load(tmp_path / "log").propensities is None
