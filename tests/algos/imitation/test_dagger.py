"""Who acts, what is stored, and that no label is lost."""

import json

import gymnasium
import numpy as np
import pytest

import offrl
from offrl import OffrlError
from offrl.algos.imitation import dagger
from offrl.envs.demonstrated import Cue, demonstrations
from offrl.runtime.interact.experts import as_expert
from offrl.runtime.storage.journal import Journal
from tests.helpers import assert_same, failing, train
from tests.runtime import toy

ROUND = {"envs": 1, "round_steps": 5}


class Recorder(gymnasium.Env):
    """Observes the last action that it received, and some noise."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (2,)), gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.array([action, self.np_random.random()], np.float32), 0.0, False, self.steps == 7, {}


def always_zero(**settings):
    """DAgger's sampling, around a learner that never learns."""

    class Stubborn:
        Config = toy.Config
        init = staticmethod(lambda key, spec, config: np.zeros(1))
        acting_params = staticmethod(lambda state: state)
        update = staticmethod(lambda state, batch, key, config: (state, {}))
        act = staticmethod(lambda params, carry, inputs, *_: (np.zeros(len(inputs.observations), int), carry))
        sampling = staticmethod(lambda config: dagger.sampling(dagger.Config(**settings)))

    return Stubborn


def test_the_learner_acts_and_the_expert_labels():
    run = train(always_zero(first_expert_share=0, **ROUND), None, 8, env=Recorder, expert=lambda observation: 1)
    assert run.replays[0].next_observations[:, 0].tolist() == [0] * 5
    assert run.replays[0].actions.tolist() == [1] * 5
    assert run.rows[-1]["expert_queries"] == 5


def test_the_experts_share_decays_by_round():
    stubborn = always_zero(expert_decay=0.5, envs=1, round_steps=700)
    run = train(stubborn, None, 24, env=Recorder, expert=lambda observation: 1)
    shares = run.replays[0].next_observations[:, 0].reshape(3, -1).mean(1)
    np.testing.assert_allclose(shares, [1, 0.5, 0.25], atol=0.05)
    assert run.history["expert_queries"].tolist() == [700, 1400, 2100]


def test_a_crash_in_mid_round_asks_nothing_twice(tmp_path):
    asked = []

    def expert(observation):
        asked.append(observation.tolist())
        return observation[1] > 0.5

    options = {"config": ROUND, "expert": expert, "eval_every": 32}
    whole, questions = train("dagger", None, 32, env=Recorder, **options), asked.copy()
    asked.clear()
    # Ten random episodes come first, and then two rounds and a half.
    with pytest.raises(RuntimeError):
        train("dagger", None, 32, env=failing(Recorder, 70 + 12, RuntimeError), workdir=tmp_path, **options)
    assert len(asked) == 13
    assert_same(train("dagger", None, 32, env=Recorder, workdir=tmp_path, **options).states, whole.states)
    assert asked == questions
    lines = (tmp_path / "labels/0.jsonl").read_text().splitlines()
    assert [json.loads(line)["observation"] for line in lines] == questions


def test_a_journal_drops_a_torn_line_and_answers_only_for_the_same_observation(tmp_path):
    path, seen = tmp_path / "labels.jsonl", {"": np.float32([0.1])}
    for query in range(2):
        journal = Journal(path)
        journal.record(query, seen, np.array(query))
        journal.close()
        path.write_bytes(path.read_bytes() + b'{"format": 1, "que')
    journal = Journal(path)
    assert [journal.recall(0, {"": np.float32([0.2])}), journal.recall(0, seen), journal.recall(1, seen)] == [
        None,
        0,
        1,
    ]
    journal.close()
    path.write_bytes(b"{}\n")
    with pytest.raises(OffrlError, match="damaged"):
        Journal(path)


@pytest.mark.parametrize("answer", [2, 0.5, "left", None, [0, 1], np.nan])
def test_an_answer_that_is_no_action_is_refused(answer):
    with pytest.raises(OffrlError, match="not an allowed action"):
        train("dagger", None, config=ROUND, env=Recorder, expert=lambda observation: answer)


def test_an_expert_must_be_given_where_it_is_needed_and_only_there(tmp_path):
    (tmp_path / "mine.py").write_text("def label(observation): return 7")
    assert as_expert(f"{tmp_path}/mine.py:label")(None) == 7
    for algo, expert, message in [
        ("dagger", None, "give it an expert"),
        ("dagger", 3, "must be a policy"),
        ("dagger", tmp_path / "mine.py", "FILE.py:NAME"),
        ("dagger", f"{tmp_path}/mine.py:other", "names no function"),
        ("online_dqn", abs, "asks no expert"),
    ]:
        with pytest.raises(OffrlError, match=message):
            train(algo, None, env=Recorder, expert=expert)


@pytest.mark.long
def test_a_saved_expert_keeps_its_memory_across_a_resume(tmp_path):
    config = {"memory": Cue.DELAY + 1, "learning_rate": 3e-3}
    train("bc", demonstrations(Cue, 40), 400, config).policies[0].save(tmp_path / "expert")
    options = {"config": ROUND, "expert": tmp_path / "expert", "workdir": tmp_path / "run", "eval_every": 80}
    with pytest.raises(RuntimeError):
        train("dagger", None, 80, env=failing(Cue, 90 + 17, RuntimeError), **options)
    labelled = train("dagger", None, 80, env=Cue, **options).replays[0]
    sides = labelled.initial_observations[:5, 0] > 0
    assert sides.any()
    np.testing.assert_array_equal(labelled.actions[labelled.terminals], sides)
    with pytest.raises(OffrlError, match="differs in the expert"):
        train("dagger", None, 80, env=Cue, **options | {"expert": abs})


@pytest.mark.long
def test_it_learns_to_hop_from_a_public_expert(public_data):
    pytest.importorskip("mujoco")
    with np.load(public_data / "cs285/expert_policy_Hopper.npz") as file:
        arrays = {name.removeprefix("GaussianPolicy/"): file[name] for name in file}
    mean, squares = (arrays[f"obsnorm/Standardizer/{name}_1_D"][0] for name in ("mean", "meansq"))

    def expert(observation):
        features = (observation - mean) / (np.sqrt(np.maximum(squares - mean**2, 0)) + 1e-6)
        for layer in ("hidden/FeedforwardNet/layer_0", "hidden/FeedforwardNet/layer_2", "out"):
            outputs = features @ arrays[f"{layer}/AffineLayer/W"] + arrays[f"{layer}/AffineLayer/b"][0]
            features = np.tanh(outputs)
        return outputs

    run = offrl.train("dagger", None, 6000, env="Hopper-v5", expert=expert, episodes=4, eval_every=6000, progress=False)
    assert run.returns[0] >= 3300
