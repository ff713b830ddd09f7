"""A policy that learned from a table, on other rows."""

import io

import numpy as np
import pandas as pd
import pytest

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
    shuffled = rows[["r", "ward", "age"]].rename(columns={"age": " Age"})
    for batch in (rows, shuffled, shuffled.to_dict("list"), shuffled.to_dict("records")):
        assert policy.act(batch).tolist() == expected
    assert [policy.act(row) for _, row in shuffled.iterrows()] == expected
    assert policy.act({"age": 30, "ward": "east", "can": "b"}) == "b"


def test_a_clean_row_is_read_as_any_other(policy):
    codec = policy.actor.blueprint.codec
    for row in ({"age": 30, "ward": "west"}, {"ward": "east", "age": np.float32(0.5), "other": None}):
        general = {name: part.tolist() for name, part in codec.host_observations(pd.DataFrame([row]))[0].items()}
        for form in (row, pd.Series(row)):
            assert {name: part.tolist() for name, part in policy.schema.parts_of_clean_row(form).items()} == general


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"age": 1}, "no column 'ward'"),
        ({"age": 1, "ward": "north"}, "'north' was not in the training log"),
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
    with pytest.raises(OffrlError, match=r"new \.csv"):
        offrl.act(policy, LOG, tmp_path / "rows.csv")


def test_another_log_is_read_with_the_policys_categories_and_fills(policy):
    # Without "=west", the codes of this log differ from those of the training log.
    later = LOG[LOG["ward"] != "=west"].assign(p=1.0, r=[1, 2, 6] * 10)
    data = offrl.load(later, ROLES | {"observations": ["ward", "age"], "propensity": "p", "allowed": None})
    assert offrl.estimate(policy, data, "is").value == pytest.approx(3)


def test_a_policy_from_named_columns_runs_in_an_environment():
    log = patience_log()
    frame = pd.DataFrame(log.observations, columns=["u", "v"]).assign(a=log.actions, r=log.rewards)
    roles = {"observations": ["u", "v"], "action": "a", "reward": "r"}
    for data in (offrl.load(frame, roles), offrl.Dataset.from_arrays(frame[["u", "v"]], log.actions)):
        assert np.isfinite(train("bc", data, env=Patience).returns).all()
