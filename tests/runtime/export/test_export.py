import json

import jax
import numpy as np
import pandas as pd
import pytest

import offrl
from tests.helpers import LABELS, patience_log, train

FORMATS = ["stablehlo", "onnx"]
RNG = np.random.default_rng(0)


@pytest.fixture(params=FORMATS)
def exported(request, tmp_path):
    """Makes a policy's file into a function of named arrays, with labels and text on both sides."""
    if request.param == "onnx":
        runtime = pytest.importorskip("onnxruntime")

    def export(policy, **options):
        about = offrl.export(policy, tmp_path / "file", request.param, **options)
        content = (tmp_path / "file").read_bytes()
        if request.param == "onnx":
            session = runtime.InferenceSession(content)
            assert json.loads(session.get_modelmeta().custom_metadata_map["offrl"]) == about
        else:
            call = jax.jit(jax.export.deserialize(bytearray(content)).call)

        def run(**given):
            given = {
                name: np.array(given[name], each["type"].replace("string", "O"))
                if request.param == "onnx" or name not in about["categories"]
                else np.int32([["", *about["categories"][name]].index(text) for text in given[name]])
                for name, each in about["inputs"].items()
            }
            if request.param == "onnx":
                return dict(zip(about["outputs"], session.run(None, given), strict=True))
            found = jax.device_get(call(*given.values()))
            return found | ({"action": np.array(labels)[found["action"]]} if (labels := about["action_labels"]) else {})

        return run, about

    return export


def quick(algo, data, **config):
    return train(algo, data, 8, config).policies[0]


@pytest.mark.parametrize("algo", ["iql", "td3_bc", "idql"])
def test_continuous_actions_agree_in_raw_units(exported, algo):
    policy = quick(algo, patience_log())
    run, about = exported(policy)
    assert list(about["inputs"]) == ["observation"]
    for rows in (1, 7):
        observations = RNG.normal(size=(rows, 2)).astype(np.float32)
        np.testing.assert_allclose(run(observation=observations)["action"], policy.act(observations), 1e-5, 1e-4)


def test_dict_inputs_and_masks(exported):
    parts = {"pos": RNG.normal(100, 5, (50, 2)), "goal": RNG.normal(size=(50, 3))}
    data = offrl.Dataset.from_arrays(parts, RNG.choice([1, 2, 5], 50), np.ones(50), np.ones(50))
    policy, rows = quick("cql", data), {name: part[:7] for name, part in parts.items()}
    masks = np.arange(3) != RNG.integers(3, size=(7, 1))
    found = exported(policy, masks=True)[0](**rows, action_mask=masks)
    assert found["action"].tolist() == policy.act(rows, mask=masks).tolist()


@pytest.mark.parametrize("mode", [("sample",), ("epsilon", 0.3)])
def test_a_table_policy_takes_text_and_gaps_and_gives_probabilities(exported, mode):
    frame = pd.DataFrame({"x": [1, np.nan, 3, 8] * 9, "ward": ["east", "west", None] * 12, "a": LABELS * 18, "r": 0})
    data = offrl.load(frame, {"observations": ["ward", "x"], "action": "a", "reward": "r"})
    policy, rows = quick("bc", data).with_mode(*mode), frame[:7]
    uniform = np.array([0, 0.1, 0.3, 0.5, 0.7, 0.9, 1])
    found = exported(policy)[0](observation=rows[["x"]], ward=rows["ward"].fillna(""), uniform=uniform)
    if mode == ("sample",):
        first = np.exp(policy.log_prob(rows, [LABELS[0]] * 7))
    else:
        first = np.where(policy.act(rows, sample=False) == LABELS[0], 0.85, 0.15)
    np.testing.assert_allclose(found["probabilities"], np.stack([first, 1 - first], 1), atol=1e-5)
    assert found["action"].tolist() == np.where(uniform < first, *LABELS).tolist()
    np.testing.assert_allclose(found["probability"], np.where(uniform < first, first, 1 - first), atol=1e-5)


def test_a_solved_table(exported):
    data = patience_log(discrete=True, labels=LABELS)
    policy = offrl.train("spibb", data, progress=False).policies[0]
    rows = np.float32([[0, 0], [1, 0.5], [1, -0.5], [9, 9]])
    assert exported(policy)[0](observation=rows)["action"].tolist() == policy.act(rows).tolist()


def test_sampled_continuous_actions_come_with_their_density(exported):
    policy = quick("bc", patience_log()).with_mode("sample")
    rows = np.zeros((200, 2), np.float32)
    found = exported(policy)[0](observation=rows, seed=RNG.integers(2**32, size=(200, 2)))
    assert found["action"].std() > 1
    np.testing.assert_allclose(np.log(found["probability"]), policy.log_prob(rows, found["action"]), atol=1e-3)


@pytest.mark.parametrize(
    ("algo", "config"),
    [("dt", {"context": 20, "width": 16}), ("bc", {"memory": 4, "memory_size": 8}), ("bc", {"frame_stack": 3})],
)
def test_a_memory_is_carried_through_an_episode(exported, algo, config):
    policy = quick(algo, patience_log(), **config)
    run, about = exported(policy)
    memory = {name: np.zeros((3, *each["shape"][1:])) for name, each in about["inputs"].items() if "memory" in name}
    for step in range(25):
        rows, rewards = RNG.normal(size=(3, 2)).astype(np.float32), RNG.random(3).astype(np.float32)
        found = run(observation=rows, first=[step == 0] * 3, last_reward=rewards, **memory)
        memory = {name: found[f"next_{name}"] for name in memory}
        np.testing.assert_allclose(found["action"], policy.act(rows, reward=rewards), 1e-5, 1e-4)


def test_a_policy_that_learned_with_masks_takes_them_by_label_and_in_its_file(exported, tmp_path):
    allowed = pd.DataFrame({"wait": [True, False] * 9, "now": [False, True] * 9})
    data = offrl.Dataset.from_arrays(
        np.zeros((18, 1)), ["wait", "now"] * 9, np.ones(18), np.ones(18), action_masks=allowed
    )
    policy, rows = quick("bc", data), np.zeros((2, 1))
    assert policy.act(rows, mask=allowed[:2]).tolist() == ["wait", "now"]
    assert policy.act(rows[0], mask={"wait": True, "now": False}) == "wait"
    assert exported(policy)[0](observation=rows, action_mask=np.eye(2))["action"].tolist() == ["now", "wait"]
    with pytest.raises(offrl.OffrlError, match="must take masks"):
        offrl.export(policy, tmp_path / "other", masks=False)
