import base64
import json
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import offrl
from offrl import OffrlError
from offrl.cli import main
from offrl.runtime.selection import next_test, search

HOSTILE = "<script>alert(1)</script>$\\x$"
ROLES = {"observations": [HOSTILE], "action": "care", "reward": "outcome"}


def clinic(rows=3000, seed=0, effect=1.0):
    """The sick are mostly treated and still fare worse. Treating helps them by 0.3, and harms the mild by as much."""
    rng = np.random.default_rng(seed)
    sick = rng.random(rows) < 0.5
    treated = rng.random(rows) < np.where(sick, 0.7, 0.4)
    chance = np.where(sick, 0.2, 0.9) + effect * treated * np.where(sick, 0.3, -0.3)
    cells = {HOSTILE: np.where(sick, "<b>sick", "<b>mild"), "care": np.where(treated, "=treat()", "wait")}
    return pd.DataFrame(
        cells | {"outcome": 1 * (rng.random(rows) < chance), "severity": sick + rng.normal(0, 0.1, rows)}
    )


@pytest.fixture(scope="module")
def selected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("selection")
    return offrl.select(offrl.load(clinic(), ROLES), workdir=folder, progress=False), folder


@pytest.mark.xdist_group("selection")
def test_a_confounded_log_with_a_clear_gain_is_better(selected):
    selection, folder = selected
    assert (selection.verdict, selection.result["discount"]) == ("better", 1)
    assert selection.estimate.low < 0.7 < selection.estimate.high
    assert selection.result["episodes"] == {"training": 3000, "selection": 3000, "test": 3000}
    assert "nothing unrecorded" in selection.reasons[-1]
    assert json.loads((folder / "result.json").read_text()) == selection.result
    policy = offrl.load_policy(folder / "policy")
    assert policy.act([{HOSTILE: "<b>sick"}, {HOSTILE: "<b>mild"}], sample=False).tolist() == ["=treat()", "wait"]


@pytest.mark.xdist_group("selection")
def test_it_resumes_and_refuses_another_plan(selected, monkeypatch):
    selection, folder = selected
    (folder / "result.json").unlink()
    again = offrl.select(offrl.load(clinic(), ROLES), workdir=folder, progress=False)
    assert again.result["estimate"] == selection.result["estimate"]
    monkeypatch.setattr(search.Search, "run", None)
    stored = offrl.select(offrl.load(clinic(), ROLES), workdir=folder, progress=False)
    for name in ("estimate", "rules", "next_test"):
        assert repr(getattr(stored, name)) == repr(getattr(selection, name))
    with pytest.raises(OffrlError, match="differs in seed"):
        offrl.select(offrl.load(clinic(), ROLES), workdir=folder, seed=1)


@pytest.mark.xdist_group("selection")
def test_it_accounts_for_its_policy(selected):
    selection, folder = selected
    assert selection.rules.lines in (
        [f"if {HOSTILE} is not '<b>mild': '=treat()'", "else: 'wait'"],
        [f"if {HOSTILE} is '<b>sick': '=treat()'", "else: 'wait'"],
        [f"if {HOSTILE} is not '<b>sick': 'wait'", "else: '=treat()'"],
        [f"if {HOSTILE} is '<b>mild': 'wait'", "else: '=treat()'"],
    )
    assert selection.rules.kept == pytest.approx(1)
    assert offrl.load_policy(folder / "rules").act({HOSTILE: "<b>sick"}) == "=treat()"
    action, probability = decision = selection.policy.decide({HOSTILE: "<b>sick"}, why=True)
    assert (action, probability) == ("=treat()", 1)
    assert decision.why == f"'=treat()', because {HOSTILE} is '<b>sick' (with '<b>mild' it would be 'wait')."
    assert selection.result["summary"][-1] == f"Its choice depends most on {HOSTILE}."
    assert 0.05 < selection.estimate.robustness < 0.2


@pytest.mark.xdist_group("selection")
def test_the_next_test_s_log_loads_as_it_is(selected, tmp_path):
    plan = selected[0].next_test
    assert 400 < plan.decisions < 2000
    decided = offrl.act(plan.policy, clinic(seed=1)[[HOSTILE]], tmp_path / "next.csv")
    data = offrl.load(tmp_path / "next.csv", plan.columns)
    assert (data.propensity_fault, data.actions.tolist()) == (None, decided["care"].tolist())
    np.testing.assert_allclose(np.unique(data.propensities.round(4)), [plan.epsilon / 2, 1 - plan.epsilon / 2], 1e-4)


def test_the_size_of_a_test_by_hand():
    # Cohen's table has 393 in each arm for a fifth of a standard deviation.
    assert next_test.episodes_needed(0.2, 2) == 393


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        assert all(value.startswith("data:") for name, value in attributes if name in ("src", "href"))

    def handle_data(self, data):
        self.text += data


@pytest.mark.xdist_group("selection")
def test_names_and_labels_stay_text_in_the_report(selected, tmp_path):
    main(["report", f"--workdir={selected[1]}", f"--output={tmp_path / 'page.html'}"])
    text = (tmp_path / "page.html").read_text()
    page = Page(text)
    assert not page.tags & {"script", "b", "link"}
    assert all(part in page.text for part in (HOSTILE, "<b>mild", "Better than current practice"))
    figures = [ElementTree.fromstring(base64.b64decode(each)) for each in re.findall(r'base64,([^"]+)', text)]
    assert "=treat()" in {label for figure in figures for label in figure.itertext()}


def test_episodes_cut_at_all_lengths_cannot_tell():
    frame = clinic(1275).assign(id=np.repeat(np.arange(50), np.arange(1, 51)))
    selection = offrl.select(
        offrl.load(frame, ROLES | {"episode": "id", "terminal": False}), budget_minutes=0.1, progress=False
    )
    assert (selection.verdict, selection.result["discount"]) == ("cannot_tell", 0.99)
    assert "terminal" in selection.reasons[0]


def test_select_estimate_the_command_and_the_report_give_one_value(tmp_path, capsys):
    """Each of five steps pays 100 whatever is done, so every policy is worth 500."""
    actions, steps = np.random.default_rng(0).integers(2, size=2000), np.arange(2000) % 5
    np.savez(tmp_path / "log.npz", observations=steps, actions=actions, rewards=[100] * 2000, terminals=steps == 4)
    data = offrl.load(tmp_path / "log.npz")
    selection = offrl.select(data, budget_minutes=0.01, workdir=tmp_path / "run", progress=False)
    main(["ope", f"--policy={tmp_path / 'run' / 'policy'}", f"--dataset={tmp_path / 'log.npz'}", "--json"])
    printed = json.loads(capsys.readouterr().out)["estimates"]
    for found in (selection.result["estimate"], offrl.estimate(selection.policy, data).to_json(), *printed):
        assert (found["value"], found["discount"], found["horizon"]) == (pytest.approx(500), 1, None)
    assert "whole episodes at a discount of 1." in Page((tmp_path / "run" / "report.html").read_text()).text


def test_the_whole_log_sets_the_horizon_of_each_part():
    lengths = np.r_[[3] * 3, [4] * 97]
    ends, actions = np.isin(np.arange(397), lengths.cumsum() - 1), np.arange(397) % 2
    data = offrl.Dataset.from_arrays(np.zeros(397), actions, np.ones(397), timeouts=ends)
    selection = offrl.select(data, budget_minutes=0.01, progress=False)
    assert selection.result["horizon"] == offrl.estimate(selection.policy, data).horizon == 3
    assert {each["horizon"] for each in selection.result["candidates"]} == {3}


@pytest.mark.parametrize(
    ("frame", "roles", "message"),
    [
        (clinic(9), {}, "at least 10"),
        (clinic().assign(care=range(3000)), {}, "at most 1,000 actions"),
        (clinic(10_001).assign(id=0), {"episode": "id", "terminal": False}, "at most 10,000 steps"),
        (clinic().assign(p=0.7), {"propensity": "p"}, "propensities disagree with the logged actions"),
        (clinic(), {"reward": None}, "reward"),
    ],
)
def test_limits_are_refused_before_anything_is_written(frame, roles, message, tmp_path):
    with pytest.raises(OffrlError, match=message):
        offrl.select(offrl.load(frame, ROLES | roles), workdir=tmp_path / "new")
    assert not (tmp_path / "new").exists()


@pytest.mark.long
def test_networks_serve_where_trees_cannot(tmp_path):
    rng = np.random.default_rng(0)
    bright, actions = rng.integers(2, size=(2, 1000))
    images = (100 * bright[:, None, None] + rng.integers(50, size=(1000, 5, 5))).astype(np.uint8)
    data = offrl.Dataset.from_arrays(images, actions, 1.0 * (actions == bright), np.ones(1000, bool))
    selection = offrl.select(data, budget_minutes=0.1, workdir=tmp_path, progress=False)
    assert (selection.verdict, selection.result["winner"], selection.rules) == ("better", "auto", None)
    assert selection.policy.act(images[:50]).tolist() == bright[:50].tolist()


@pytest.mark.long
def test_trees_find_the_gain_where_states_do_not_repeat():
    selection = offrl.select(
        offrl.load(clinic(), ROLES | {"observations": "severity"}), budget_minutes=1, progress=False
    )
    assert selection.verdict == "better"
    assert selection.policy.act([[1.0], [0.0]]).tolist() == ["=treat()", "wait"]


@pytest.mark.long
def test_a_continuous_price():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"demand": rng.uniform(20, 80, 4000), "price": rng.uniform(0, 100, 4000), "density": 0.01})
    frame["profit"] = -abs(frame["price"] - frame["demand"])
    roles = {"observations": "demand", "action": "price", "reward": "profit", "propensity": "density"}
    selection = offrl.select(offrl.load(frame, roles), budget_minutes=1, progress=False)
    assert selection.verdict == "better"
    assert selection.policy.act({"demand": 60}, sample=False) == pytest.approx(60, abs=8)
