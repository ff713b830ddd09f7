"""Text that singles people out is no feature, and is never quoted."""

import numpy as np
import pandas as pd
import pytest

import offrl
from offrl import OffrlError
from tests.data.tables import ONE_STEP
from tests.helpers import train

EVERYTHING = ONE_STEP | {"observations": "*"}
EPISODES = {"episode": "e", "terminal": True}


def log(name, values, repeats=1):
    return pd.DataFrame({"x": 1.5, "a": 0, "r": 0, "e": np.arange(len(values)), name: values}).loc[
        np.repeat(np.arange(len(values)), repeats)
    ]


def spelled(pattern, count):
    return [pattern.format(number) for number in range(count)]


@pytest.mark.parametrize(
    ("name", "values", "repeats", "roles"),
    [
        ("to", spelled("kim{}@example.org", 3), 50, {}),
        ("to", spelled("+4915112345{:03}", 30), 9, {}),
        ("to", spelled("(555) 010-{:04}", 30), 9, {}),
        ("phone", list(range(4155550100, 4155550130)), 1, {}),
        ("who", ["Kim Lee", "Ada Okafor", "Jo Silva"], 1, {}),
        ("name", ["Kim Lee", "Ada Okafor", "Jo Silva"], 40, {}),
        ("who", spelled("Kim Lee{}", 30), 3, {}),
        ("name", ["Kim", "Ada", "Jo"], 1, {}),
        ("customer", spelled("K{}", 40), 30, {}),
        ("ref", spelled("K{}", 8), 30, EPISODES),
        ("ref", spelled("K{}", 200), 3, {}),
        ("ref", spelled("{:06}", 200), 1, {}),
        ("Name of patient", spelled("Zyx Wv{}", 100), 20, {}),
        ("guest_name_1", spelled("zyx{}", 100), 20, {}),
        ("v3", ["Guest", *(f"{first} Wv{n}" for n in range(20) for first in ("Anna", "Omar"))], 20, {}),
        ("from", spelled("10.0.23.{}", 9), 20, {}),
        ("born", pd.date_range("1970-01-01", periods=100), 1, {}),
    ],
)
def test_such_a_column_is_left_out_of_a_pattern_and_refused_by_name(name, values, repeats, roles):
    frame = log(name, values, repeats)
    data = offrl.load(frame, EVERYTHING | roles)
    assert name not in data.schema.names
    assert any(f"{name!r} was left out" in note for note in data.notes)
    with pytest.raises(OffrlError, match="singles people out") as caught:
        offrl.load(frame, ONE_STEP | roles | {"observations": ["x", name]})
    assert str(values[1]) not in str(caught.value)


@pytest.mark.parametrize(
    ("frame", "roles", "count"),
    [
        (log("state", spelled("S{}", 50), 4), {}, 50),
        (log("customer", ["New Customer", "Returning Customer"], 20), {}, 2),
        (log("product.name", spelled("Red Shirt{}", 20), 20), {}, 20),
        (log("upc", spelled("01234567890{}", 3), 20), {}, 3),
        (log("city", ["New York", "Los Angeles"], 20), EPISODES, 2),
        (log("site", spelled("S{}", 99)), {"impersonal": "site"}, 99),
        (log("customer", ["new", "returning"], 20), {}, 2),
        (log("mode", spelled("m{}", 8), 9).assign(e=0), EPISODES, 8),
        (log("state", [*range(300), *range(100)]), {"categories": "state"}, 300),
    ],
)
def test_ordinary_categories_stay(frame, roles, count):
    assert len(offrl.load(frame, EVERYTHING | roles).schema.features[-1].categories) == count


def test_nothing_that_is_stored_holds_a_rare_or_personal_value(tmp_path):
    frame = log("ward", ["east", "west"] * 20 + ["Zyxwv's room"]).assign(to=spelled("zyxwv{}@example.org", 41))
    data = offrl.load(frame, EVERYTHING | {"episode": "to", "terminal": True})
    assert data.schema.features[-1].categories == ("east", "west")
    policy = train("bc", data, workdir=tmp_path / "run").policies[0]
    assert len(offrl.act(policy, frame)) == 41
    offrl.report(tmp_path / "run", tmp_path / "report.html")
    assert not any(b"zyxwv" in path.read_bytes().lower() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("text", "roles"),
    [
        ("x,a,r\n1,0,0\nKim,0\n", {}),
        ("x,a,r\n1,0,0\n2,0,Kim\n", {}),
        ("x,a,r\n1,Kim@example.org,0\n", {}),
        ("Kim,1,0,0\nAda,2,1,0\n", {}),
        ("Kim,Boston,gold,a,1\nAda,Rome,gold,a,1\n", {}),
        ("id,t,x,a,r\nKim,1,1,0,0\nKim,1,2,0,0\n", {"episode": "id", "time": "t", "terminal": True}),
    ],
)
def test_no_message_quotes_a_person(load, text, roles):
    with pytest.raises(OffrlError) as caught:
        load(text, ONE_STEP | roles)
    assert "Kim" not in str(caught.value)


def test_fields_that_are_named_after_people_are_left_out():
    frame = pd.DataFrame({"x": 1, "a": 0, "r": 0, "friends": [{"kim@example.org": 1}, {"ada@example.org": 2}]})
    assert offrl.load(frame, EVERYTHING).schema.names == ("x",)


def test_rare_twins_are_not_quoted_and_addresses_are_never_impersonal():
    frame = log("remark", ["ok"] * 30 + ["Zyx Wv", "ZYX WV"])
    assert offrl.load(frame, EVERYTHING).schema.features[-1].categories == ("ok",)
    with pytest.raises(OffrlError, match="both 'OK' and 'ok'"):
        offrl.load(log("remark", ["ok"] * 30 + ["OK"]), EVERYTHING)
    with pytest.raises(OffrlError, match="e-mail"):
        offrl.load(log("to", spelled("k{}@example.org", 3)), ONE_STEP | {"observations": "to", "impersonal": "to"})
