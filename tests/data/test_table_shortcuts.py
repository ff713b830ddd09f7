"""The quick ways through regular tables give what the careful ones do."""

import csv
import io
import json
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import offrl
from offrl.data.tabular import formulas, json_files, sheet, writing
from offrl.data.tabular.roles import Style
from offrl.data.tabular.sources import open_sheet

LEAVES = [
    st.integers(-(2**64), 2**64),
    st.floats() | st.integers(-9, 9),
    st.booleans(),
    st.sampled_from(["2024-01-02", "2024-01-02 03:04:05", "x", " é", ""]),
    st.sampled_from(["2024-01-02", "2024-01-02T03:04:05Z"]),
]
KINDS = [
    *LEAVES,
    st.one_of(LEAVES),
    st.lists(LEAVES[1] | st.none(), max_size=2),
    st.fixed_dictionaries({"d": LEAVES[-1]}),
]


@st.composite
def records(draw):
    fields = {name: draw(st.sampled_from(KINDS)) | st.none() for name in "abc"}
    return draw(st.lists(st.fixed_dictionaries({"b": fields.pop("b")}, optional=fields), min_size=1, max_size=4))


@given(records(), st.sampled_from(["\n", "\r\n", "\n\n"]))
def test_json_lines_are_read_alike_by_arrow_and_by_python(tmp_path_factory, rows, ending):
    def read():
        opened = open_sheet(path, Style())
        return repr((opened.table().to_pydict(), opened.names, opened.numbers.tolist()))

    (path := tmp_path_factory.mktemp("json") / "log.jsonl").write_text(ending.join(map(json.dumps, rows)), newline="")
    with mock.patch.object(json_files, "_uniform_lines", return_value=None):
        careful = read()
    assert read() == careful


def test_dates_do_not_keep_a_file_from_arrow(tmp_path):
    (path := tmp_path / "log.jsonl").write_text('{"n": 1, "day": "2024-01-02"}\n{"n": 2.5, "day": "2024-01-03"}\n')
    assert [*json_files._uniform_lines(path).to_pydict().items()] == [
        ("n", [1, 2.5]),
        ("day", ["2024-01-02", "2024-01-03"]),
    ]


@pytest.mark.parametrize("first", [[None, 1.5], [None, None]])
def test_a_list_may_open_with_a_gap(tmp_path, first):
    rows = [{"v": first}, {"v": [2.5, 3.5]}]
    (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert open_sheet(path, Style()).table().to_pylist() == rows


def test_half_floats_and_long_ids_are_written_as_python_spells_them():
    table = pd.DataFrame({"half": np.float16([0.5, 2]), "id": [1700000000123.0, np.nan]})
    assert writing.as_csv(table) == b"half,id\r\n0.5,1700000000123.0\r\n2.0,\r\n"


def test_threads_change_neither_a_log_nor_its_first_error(tmp_path, monkeypatch):
    rows = pd.DataFrame({"x": ["1.5", "", " 2.25"] * 4, "y": ["$3", "$4"] * 6, "z": range(12), "a": 1, "r": 0.5})
    rows.to_csv(path := tmp_path / "log.csv", index=False)
    roles = {"observations": ["x", "y", "z"], "action": "a", "reward": "r"}
    in_turn = offrl.load(path, roles)
    monkeypatch.setattr(sheet, "MANY_ROWS", 1)
    assert (offrl.load(path, roles).hash, offrl.load(path, roles).schema) == (in_turn.hash, in_turn.schema)
    with pytest.raises(offrl.OffrlError, match="row 11, column 'x'"):
        offrl.load(rows.assign(x=[0.0] * 11 + [np.inf], z=np.inf), roles)


@given(
    st.lists(st.tuples(st.text(" ,;\"\r\n=-+1.'é", max_size=4), st.floats(width=32), st.integers(-9, 9)), min_size=1),
    st.sampled_from([(",", "."), (";", ",")]),
)
def test_what_is_written_is_csv_that_python_reads_back(rows, marks):
    table = pd.DataFrame(rows, columns=["=text", "a,;b", "n"]).astype({"a,;b": np.float32})
    with mock.patch.object(writing, "ROWS_AT_ONCE", 2):
        written = writing.as_csv(table, *marks).decode()
    header, *lines = csv.reader(io.StringIO(written, newline=""), delimiter=marks[0])
    assert header == ["'=text", "a,;b", "n"]
    assert [(line[0], line[2]) for line in lines] == [(formulas.escaped(text), str(n)) for text, _, n in rows]
    np.testing.assert_equal(
        np.float32([line[1].replace(marks[1], ".") or "nan" for line in lines]), table["a,;b"].values
    )
    assert not any(line[1].lstrip("-").isdigit() for line in lines)
