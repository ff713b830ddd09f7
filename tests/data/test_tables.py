import copy
import json
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import offrl
from offrl import OffrlError
from tests.helpers import seven_rows

CLEAN = """\
id,day,age,ward,dose,reward,done
a,1,30.5,east,low,0,0
a,2,31.5,,high,1.5,1
b,1,,west,none,0,0
b,2,42.5,west,low,-1,0
"""
ROLES = {
    "episode": "id",
    "time": "day",
    "observations": ["age", "ward"],
    "action": "dose",
    "reward": "reward",
    "terminal": "done",
}
ONE_STEP = {"observations": "x", "action": "a", "reward": "r"}


@pytest.fixture
def load(tmp_path):
    def load(text, roles=ROLES, name="log.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return offrl.load(tmp_path / name, roles, **options)

    return load


def test_a_clean_file(load):
    data = load(CLEAN)
    assert (data.episode_ids, data.returns.tolist()) == (["a", "b"], [1.5, -1])
    assert data.actions.tolist() == ["low", "high", "none", "low"]
    assert (data.terminals.tolist(), data.timeouts.tolist()) == ([0, 1, 0, 0], [0, 0, 0, 1])
    parts = data.store.parts
    assert parts["numbers"].ravel().tolist() == [30.5, 31.5, 31.5, 42.5]
    assert (parts["missing"].ravel().tolist(), parts["category_0"].tolist()) == ([0, 0, 1, 0], [1, 0, 2, 2])
    assert data.observations.isna().sum().to_dict() == {"age": 1, "ward": 1}
    assert any("'age' 1, 'ward' 1" in note for note in data.notes)


SEMICOLONS = CLEAN.replace(",", ";")
HEADER, *LINES = CLEAN.splitlines()
SAVED = {
    "semicolons": (SEMICOLONS, {}),
    "decimal commas": (SEMICOLONS.replace(".", ","), {"decimal": ","}),
    "tabs": (CLEAN.replace(",", "\t"), {}),
    "mark and CRLF": ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
    "title": ("Doses, by day\n\n" + CLEAN, {}),
    "padded title": ("dose;;;;;;\n;;;;;;\n" + SEMICOLONS, {}),
    "sep line": ("sep=;\n" + SEMICOLONS, {}),
    "empty rows": (CLEAN.replace("b,1", "\n,,,,,,\n  \nb,1") + "\n\n", {}),
    "case and spaces": ("\n".join([HEADER.upper().replace(",", " , "), *LINES]).replace(",west", ", west "), {}),
    "words for flags": (CLEAN.replace(",0\n", ",no\n").replace(",1\n", ",TRUE\n"), {}),
    "shuffled": ("\n".join([HEADER, *LINES[::-1]]), {}),
    "markers": (CLEAN.replace("1,,west", "1,N/A,west").replace(",,", ",?,"), {"missing": ["?"]}),
    "dates": (re.sub(r"(?m)^(\w),(\d)", r"\1,2024-0\2-01", CLEAN), {}),
    "own dates": (
        CLEAN.replace("a,1", "a,31/1").replace("b,1", "b,9/1").replace(",2,", ",1/2,"),
        {"date_format": "%d/%m"},
    ),
    "utf-16": (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_people_save_it_is_the_clean_one(load, way):
    text, options = SAVED[way]
    assert load(text, **options).hash == load(CLEAN).hash


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SEMICOLONS.replace(".", ","), r"log.csv: row 3, column 'reward': '1,5' .*decimal"),
        (SEMICOLONS.replace("30.5", "30,5").replace("31.5", "").replace("42.5", ""), r"row 2, column 'age'.*decimal"),
        (CLEAN.encode("utf-16"), "set encoding"),
        (CLEAN.replace("east", "öst").encode("cp1252"), "set encoding"),
        (re.sub(r"(?m)^(\w),(\d)", r"\1,0\2/03/2024", CLEAN), "row 2, column 'day'.*date_format"),
        *((CLEAN.replace("42.5", bad), "row 5, column 'age'") for bad in ("nan", "inf", "1e39", "old", "4 %")),
        ("Title\n\n" + CLEAN.replace("b,1", "\n \nb,1").replace("42.5", "inf"), "row 9, column 'age'"),
        (CLEAN.replace("low,-1", "low,"), "row 5, column 'reward'"),
        (CLEAN.replace("none", ""), "row 4, column 'dose'"),
        (CLEAN.replace("low,0,0", "low,0,1"), "row 2, column 'done'.*goes on"),
        (CLEAN.replace("low,0,0", "low,0,2"), "row 2, column 'done'.*not a flag"),
        (CLEAN.replace("b,2", "b,1"), "row 5, column 'day': repeats the time of row 4 in episode 'b'"),
        (CLEAN + "b,3,4\n", "row 6 has 3 cells"),
        (CLEAN.replace(",ward", ",age"), "several columns are named 'age'"),
        (CLEAN.replace(",ward", ",unit"), "no column 'ward', only 'id'"),
        (CLEAN.replace("east", "West"), "'West' and 'west'.*categories"),
        (CLEAN.replace("high", "Low"), "'low' and 'Low'.*action_labels"),
        (HEADER, "no rows|cannot be read"),
        ("", "empty"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(load, text, message):
    with pytest.raises(OffrlError, match=message) as caught:
        load(text)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("cell", ["NaN", "Infinity", "1e39", '"high"'])
def test_a_bad_json_cell_is_named(load, cell):
    text = '{"s": {"x": 1}, "a": 0, "r": 0}\n\n{"s": {"x": CELL}, "a": 0, "r": 0}\n'.replace("CELL", cell)
    with pytest.raises(OffrlError, match=r"row 3, column 's\.x'"):
        load(text, ONE_STEP | {"observations": "s"}, "log.jsonl")


def test_a_json_field_may_come_late_or_go_early(load):
    rows = [{"a": 0, "r": 0, "early" if row < 100 else "late" if row >= 600 else "other": row} for row in range(700)]
    roles = {"observations": ["early", "late"], "action": "a", "reward": "r"}
    seen = load("\n".join(map(json.dumps, rows)), roles, "log.jsonl").observations
    assert seen["early"].dropna().to_dict() == {row: row for row in range(100)}
    assert seen["late"].dropna().to_dict() == {row: row for row in range(600, 700)}


def test_rows_left_out_are_counted(load):
    notes = " ".join(load("Title\n" + CLEAN + "\n,,,,,,\nc,1,5,east,,,\n").notes)
    assert "header were left out: 1" in notes
    assert "Empty rows were left out: 2" in notes
    assert "no action after it were left out: 1" in notes


def test_without_roles_the_error_has_a_file_to_fill_in(load, tmp_path):
    with pytest.raises(OffrlError, match='"age", "ward"') as caught:
        load(CLEAN, None)
    filled = caught.value.example.replace("[]", '["age"]').replace('action = ""', 'action = "dose"')
    (tmp_path / "roles.toml").write_text(filled.replace('reward = ""', 'reward = "reward"'))
    data = load(CLEAN, tmp_path / "roles.toml")
    assert (data.episodes, len(data.transitions)) == (4, 4)


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "parquet", "jsonl", None])
def test_every_format_gives_the_arrays_own_log(tmp_path, suffix):
    arrays = seven_rows(successors=True)
    source = frame = pd.DataFrame({name: column.ravel() for name, column in arrays.items()})
    if suffix == "jsonl":
        (source := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, frame.to_dict("records"))))
    elif suffix:
        (frame.to_parquet if suffix == "parquet" else frame.to_csv)(source := tmp_path / f"log.{suffix}")
    roles = {"action": "actions", "reward": "rewards", "terminal": "terminals", "timeout": "timeouts"}
    data = offrl.load(source, roles | {"observations": "obs*", "next_observations": "next_*"})
    assert data.hash == offrl.Dataset.from_arrays(**arrays).hash


def test_ids_stay_text_and_times_sort_as_numbers(load):
    data = load(
        "id,t,x,a,r\n007,10,3,0,0\n7,1,9,1,0\n007,2,2,0,0\n007,1,1,1,0", ONE_STEP | {"episode": "id", "time": "t"}
    )
    assert (data.episode_ids, data.observations.ravel().tolist()) == (["007", "7"], [1, 2, 3, 9])
    assert any("gap in 't'" in note for note in data.notes)
    assert data.take([1]).episode_ids == ["7"]


def test_large_ids_and_times_stay_distinct(load):
    rows = "16777217,1700000001,3,0,0\n16777216,1700000001,2,0,0\n16777216,1700000000,1,1,0"
    data = load(f"id,t,x,a,r\n{rows}", ONE_STEP | {"episode": "id", "time": "t"})
    assert (data.episode_lengths.tolist(), data.observations.ravel().tolist()) == ([2, 1], [1, 2, 3])


def test_states_summarised_after_the_action_pair_with_the_next_one(load):
    data = load("id,x,a,r\n1,10,a,1\n1,20,b,2\n1,30,c,3", ONE_STEP | {"episode": "id", "observed": "after_action"})
    assert (data.observations.ravel().tolist(), data.actions.tolist()) == ([10, 20], ["b", "c"])
    assert (data.next_observations.ravel().tolist(), data.rewards.tolist()) == ([20, 30], [2, 3])


def test_a_last_row_may_hold_an_observation_alone(load):
    text, roles = "id,t,x,a,r\n1,0,1,0,5\n1,,2,,\n2,0,7,1,6\n", ONE_STEP | {"episode": "id", "time": "t"}
    data = load(text, roles)
    assert (data.has_successor.tolist(), data.next_observations[0].tolist()) == ([True, False], [2])
    with pytest.raises(OffrlError, match=r"row 3, column 'r'.*after_action"):
        load(text.replace("2,,", "2,,9"), roles)


@pytest.mark.parametrize(
    ("cells", "options", "labels"),
    [
        ("5 1 2", {}, (1, 2, 5)),
        ("-1 0 1", {}, (-1, 0, 1)),
        ("none low high", {}, ("high", "low", "none")),
        ("01 1 2", {}, ("01", "1", "2")),
        ("TRUE false true", {}, (False, True)),
        ("0.5 1 2", {"action_kind": "discrete"}, (0.5, 1.0, 2.0)),
        ("1.0 2.0 2.0", {"action_labels": [3, 2, 1]}, (3, 2, 1)),
        ("20.0 30.0 40.0", {}, None),
    ],
)
def test_actions_keep_their_labels(load, cells, options, labels):
    data = load("x,a,r\n" + "".join(f"0,{cell},0\n" for cell in cells.split()), ONE_STEP | options)
    assert getattr(data.action_space, "labels", None) == labels


def test_nested_fields_lists_and_one_key_actions(load):
    rows = [
        {"s": {"pos": [1, 2], "hot": True}, "a": {"left": 1}, "r": 1, "can": [{"left": 1}], "p": 1},
        {"s": {"pos": [3, 4], "hot": False}, "a": {"right": 1}, "r": 0, "can": [], "p": 0.25},
    ]
    roles = ONE_STEP | {"observations": "s", "allowed": "can", "propensity": "p"}
    for data in (load("\n".join(map(json.dumps, rows)), roles, "log.jsonl"), offrl.load(pd.DataFrame(rows), roles)):
        assert data.observations[:, np.argsort(data.schema.names)].tolist() == [[1, 1, 2], [0, 3, 4]]
        assert (data.actions.tolist(), data.propensities.tolist()) == (["left", "right"], [1, 0.25])
        assert data.store.masks.tolist() == [[True, False], [True, True]]


@pytest.mark.parametrize(
    ("row", "roles", "message"),
    [
        ("0,1,0,1.2,1", {"propensity": "p"}, "row 2, column 'p': 1.2 is not a probability"),
        ("0,1,0,1,0", {"allowed": "can"}, "row 2, column 'can': the logged action is not allowed"),
        ("0,9,0,1,1", {"action_bounds": [0, 5]}, "row 2, column 'a': 9 is outside"),
        ("0,9,0,1,1", {"action_labels": [0, 1]}, "row 2, column 'a': '9' is not among"),
        ("0,1,0,1,1", {"observations": ["x", "r"]}, "'r' is not known before"),
    ],
)
def test_errors_name_the_files_row_whatever_the_order(load, row, roles, message):
    with pytest.raises(OffrlError, match=message):
        load(f"t,x,a,r,p,can\n2,{row}\n1,0,0,0,1,0|1\n", ONE_STEP | {"time": "t"} | roles)


def test_a_bad_cells_error_can_be_copied():
    with pytest.raises(OffrlError, match="actions, row 0") as caught:
        offrl.Dataset.from_arrays([0.0], [9.0], action_bounds=(0, 1))
    assert str(copy.copy(caught.value)) == str(caught.value)


def test_a_pattern_never_observes_the_outcome(load):
    assert load(CLEAN, ROLES | {"observations": "*"}).schema.names == ("age", "ward")


@pytest.mark.parametrize("role", ["observations", "action"])
def test_too_many_labels_are_refused(role):
    frame = pd.DataFrame({"x": 0, "a": 0, "r": 0, "note": [f"n{index}" for index in range(10_001)]})
    with pytest.raises(OffrlError, match="10,000"):
        offrl.load(frame, ONE_STEP | {role: "note"})


def test_a_saved_table_keeps_its_columns(load, tmp_path):
    data = load(CLEAN + "b,3,1,east,,,\n", ROLES).take([1])
    data.save(tmp_path / "saved-v0")
    again = offrl.load(tmp_path / "saved-v0")
    assert (again.hash, again.schema) == (data.hash, data.schema)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=6), st.randoms(use_true_random=False))
def test_any_order_of_rows_gives_the_same_episodes(lengths, random):
    rows = [
        {"id": id_, "t": t, "x": 10 * id_ + t, "a": t % 2, "r": 1} for id_, n in enumerate(lengths) for t in range(n)
    ]
    shuffled = pd.DataFrame(random.sample(rows, len(rows)))
    data = offrl.load(shuffled, ONE_STEP | {"episode": "id", "time": "t", "terminal": True})
    assert (data.episode_lengths.tolist(), data.terminals.sum()) == (lengths, len(lengths))
    assert data.observations.ravel().tolist() == [row["x"] for row in rows]


COACH = {"episode": "episode_id", "time": "transition_number", "observations": "state_feature_*"}
REAGENT = {
    "episode": "mdp_id",
    "time": "sequence_number",
    "observations": "state_features.*",
    "allowed": "possible_actions",
}


@pytest.mark.parametrize(
    ("path", "roles", "counts"),
    [
        ("coach/acrobot_dataset.csv", COACH | {"propensity": "all_action_probabilities"}, (30, 9804, -326.23)),
        ("reagent/cartpole_training.json.bz2", REAGENT | {"propensity": "propensity"}, (26, 3925, 150.96)),
    ],
)
def test_public_logs(public_data, path, roles, counts):
    data = offrl.load(public_data / path, roles | {"action": "action", "reward": "reward"})
    assert (data.episodes, data.steps, round(data.returns.mean(), 2)) == counts


def test_open_bandit(public_data):
    roles = {"observations": ["user_feature_*", "position"], "action": "item_id", "reward": "click"}
    data = offrl.load(public_data / "obd/bts/men/men.csv", roles | {"propensity": "propensity_score"})
    plain, weighted = offrl.estimate(lambda rows: np.full((len(rows), 34), 1 / 34), data, ["is", "wis"])
    assert (round(plain.value, 8), round(weighted.value, 8), round(plain.ess, 1)) == (0.00300863, 0.00318942, 655.7)
