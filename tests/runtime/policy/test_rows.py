"""A policy that learned from a table, on other rows."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import offrl
from offrl import OffrlError
from offrl.cli import main
from tests.helpers import Patience, patience_log, train

LOG = pd.DataFrame(
    {
        "age": [30, np.nan, 50, 70] * 10,
        "ward": ["east", "west", "=west", None] * 10,
        "drug": ["-a", "-a", "b", "b"] * 10,
        "dose": [1, 2, 1, 1] * 10,
        "can": ["-a|b", "b|-a", "", '["b", "-a"]'] * 10,
        "r": 1,
    }
)
ROLES = {"observations": ["age", "ward"], "action": "drug", "reward": "r", "allowed": "can"}


def cloned(**roles):
    return train("bc", offrl.load(LOG, ROLES | roles), 400, {"learning_rate": 1e-2}).policies[0]


@pytest.fixture(scope="module")
def policy():
    return cloned()


def test_rows_are_matched_by_name_in_every_form(policy):
    rows, expected = LOG[:4], ["-a", "-a", "b", "b"]
    shuffled = rows[["r", "ward", "can", "age"]].rename(columns={"age": " Age"})
    for batch in (rows, shuffled, shuffled.to_dict("list"), shuffled.to_dict("records")):
        assert policy.act(batch).tolist() == expected
    assert [policy.act(row) for _, row in shuffled.iterrows()] == expected
    assert policy.act({"age": 30, "ward": "east", "can": "b"}) == "b"


def test_a_clean_row_is_read_as_any_other(policy):
    codec = policy.actor.blueprint.codec
    for row in ({"age": 30, "ward": "west"}, {"ward": "east", "age": np.float32(0.5), "other": None}):
        general = {name: part.tolist() for name, part in codec.host_observations([row])[0].items()}
        for form in (row, pd.Series(row), pd.DataFrame([row])):
            assert {name: part.tolist() for name, part in policy.schema.parts_of_clean_row(form).items()} == general
    unmasked = cloned(allowed=None)
    assert unmasked.act(LOG[["age", "ward"]][:1]).tolist() == ["-a"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"age": 1}, "no column 'ward'"),
        ({"age": 1, "ward": "north"}, "no category of the training log"),
        ({"age": float("inf"), "ward": "east"}, "column 'age'"),
        (np.zeros(2), "dict or a DataFrame"),
    ],
)
def test_a_row_that_does_not_fit_is_named(policy, row, message):
    with pytest.raises(OffrlError, match=message):
        policy.act(row)


def test_several_action_columns_come_back_apart():
    policy = cloned(action=["drug", "dose"], allowed=None)
    assert policy.act(LOG[:4]).tolist() == [["-a", 1], ["-a", 2], ["b", 1], ["b", 1]]
    assert policy.log_prob({"age": 30, "ward": "east"}, ["-a", 1]) > -0.1
    assert offrl.act(policy, LOG[:2][["age", "ward"]])["dose"].tolist() == [1, 2]


def test_act_writes_probabilities_and_no_formulas(policy, tmp_path, capsys):
    policy.with_mode("epsilon", 0.5).save(tmp_path / "policy")
    LOG.assign(can=["", "-a"] * 20, id="007", change=-1.5).to_csv(tmp_path / "rows.csv", index=False)
    main(["act", f"--policy={tmp_path / 'policy'}", f"--input={tmp_path / 'rows.csv'}", "--seed=0"])
    found = pd.read_csv(io.StringIO(capsys.readouterr().out), dtype={"id": str})
    assert (found["id"][0], found["change"][0], found["ward"][2]) == ("007", -1.5, "'=west")
    expected = np.where(found["can"].notna(), 1, np.where(found["policy_drug"] == found["drug"], 0.75, 0.25))
    np.testing.assert_allclose(found["probability"], expected, 1e-6)
    with pytest.raises(OffrlError, match="already exists"):
        offrl.act(policy, LOG, tmp_path / "rows.csv")


def test_another_log_is_read_with_the_policys_categories_and_fills(policy):
    # Without "=west", the codes of this log differ from those of the training log.
    later = LOG[LOG["ward"] != "=west"].assign(p=1.0, r=[1, 2, 6] * 10)
    data = offrl.load(later, ROLES | {"observations": ["ward", "age"], "propensity": "p"})
    assert offrl.estimate(policy, data, "is").value == pytest.approx(3)
    with pytest.raises(OffrlError, match="lacks the role allowed"):
        offrl.estimate(policy, offrl.load(later, ROLES | {"propensity": "p", "allowed": None}), "is")


def test_a_policy_from_named_columns_runs_in_an_environment():
    log = patience_log()
    frame = pd.DataFrame(log.observations, columns=["u", "v"]).assign(a=log.actions, r=log.rewards)
    roles = {"observations": ["u", "v"], "action": "a", "reward": "r"}
    for data in (offrl.load(frame, roles), offrl.Dataset.from_arrays(frame[["u", "v"]], log.actions)):
        assert np.isfinite(train("bc", data, env=Patience).returns).all()


def test_a_policy_that_learned_with_forbidden_actions_must_be_told_them(policy):
    row, rows = {"age": 30, "ward": "east"}, LOG.drop(columns="can")
    for call in (lambda: policy.act(row), lambda: policy.decide(rows), lambda: offrl.act(policy, rows)):
        with pytest.raises(OffrlError, match="give the rows 'can'"):
            call()
    assert policy.act(row, mask=[0, 1]) == "b"
    assert policy.act(row | {"can": "b"}, mask=[1, 1]) == "b"
    for mode in (policy.with_mode("sample"), policy.with_mode("epsilon", 1.0)):
        assert set(offrl.act(mode, LOG.assign(can="b"))["policy_drug"]) == {"b"}


def test_so_must_one_that_learned_from_arrays(tmp_path):
    data = offrl.Dataset.from_arrays([[0.0], [1.0]], [0, 1], action_masks=[[1, 0], [1, 1]])
    train("bc", data).policies[0].save(tmp_path / "policy")
    policy = offrl.load_policy(tmp_path / "policy")
    assert policy.act([0.0], mask=[0, 1]) == 1
    with pytest.raises(OffrlError, match="pass mask="):
        policy.act([0.0])


@pytest.fixture(scope="module")
def unrestricted():
    return cloned(allowed=None)


def test_a_policy_that_learned_without_allowed_actions_obeys_them(unrestricted):
    row = {"age": 30, "ward": "east"}
    assert (unrestricted.act(row), unrestricted.act(row | {"allowed": "b"})) == ("-a", "b")
    assert set(offrl.act(unrestricted, LOG.assign(can="b"), allowed="can")["policy_drug"]) == {"b"}
    with pytest.raises(OffrlError, match="no option 'reward'"):
        offrl.act(unrestricted, LOG, reward="r")


def assert_acts_on_own_rows(path, roles, rows):
    """Every row, alone or in its file, is read as it was for training."""
    data = offrl.load(path, roles)
    train("bc", data).policies[0].save(path.parent / "policy")
    policy = offrl.load_policy(path.parent / "policy")
    for index, row in enumerate(rows):
        parts, batched = policy.actor.blueprint.codec.host_observations(row)
        assert not batched
        assert {name: part[0].tolist() for name, part in parts.items()} == {
            name: part[index].tolist() for name, part in data.store.parts.items()
        }
    offrl.act(policy, path, path.parent / "next.csv")
    assert offrl.load(path.parent / "next.csv", roles | {"encoding": None}).hash == data.hash
    return policy


def test_a_policy_acts_on_its_own_file_in_that_files_style(tmp_path):
    text = "pay;rate;age;zip;town;a;r\n1.250;40%;30 yrs;02134;Köln;x;1.500\n"
    text += "950;5%;?;10001;Bonn;y;2\n-999;0;9 yrs;02134;?;x;0"
    (path := tmp_path / "log.csv").write_text(text, "cp1252")
    roles = {"observations": ["pay", "rate", "age", "zip", "town"], "action": "a", "reward": "r"}
    roles |= {"decimal": ",", "encoding": "cp1252", "missing": ["?", "-999"]}
    rows = pd.read_csv(path, sep=";", encoding="cp1252", dtype={"pay": str}).to_dict("records")
    policy = assert_acts_on_own_rows(path, roles, rows)
    with pytest.raises(OffrlError, match="training log's unit"):
        policy.act(rows[0] | {"age": "6 months"})


def test_a_policy_acts_on_its_own_nested_records(tmp_path):
    rows = [
        {"s": {"pos": [1, 2], "who": {"age": 30}}, "a": "x", "r": 1, "can": ["x", "y"]},
        {"s": {"pos": [3, 4]}, "a": "y", "r": 0, "can": ["y"]},
        {"s": None, "a": "y", "r": 0, "can": []},
    ]
    (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert_acts_on_own_rows(path, {"observations": "s.*", "action": "a", "reward": "r", "allowed": "can"}, rows)


TEXT = st.text("'-=+@ ,;\"\n1a%", min_size=1, max_size=5).map(lambda text: f"{text.lstrip()}z")


@seed(0)
@settings(max_examples=40, deadline=None)
@given(st.lists(st.tuples(TEXT, st.floats(width=32, allow_nan=False, allow_infinity=False)), min_size=1, max_size=4))
def test_what_act_writes_is_read_back_the_same(unrestricted, tmp_path_factory, cells):
    rows = pd.DataFrame(cells, columns=["=label", "r"]).assign(age=30, ward="=west")
    roles = {"observations": ["age", "ward", "drug"], "action": "=label", "reward": "r", "propensity": "probability"}
    roles |= {"action_labels": sorted(set(rows["=label"]))}
    folder, policy = tmp_path_factory.mktemp("written"), unrestricted.with_mode("epsilon", 0.5)
    for path in (folder / "next.csv", folder / "next.parquet"):
        written, read = offrl.load(offrl.act(policy, rows, path), roles), offrl.load(path, roles)
        assert (read.hash, read.schema.features) == (written.hash, written.schema.features)
        assert read.actions.tolist() == rows["=label"].tolist()
