"""A function's answer is read by its labels, or refused."""

import itertools

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import offrl
from tests.helpers import train
from tests.runtime.ope.tasks import bandit

PLANS = ["yearly", "monthly"]
ROLES = {"observations": ["plan"], "action": "offer", "reward": "profit", "propensity": "p"}


def offers(labels=("none", "call", "discount"), **options):
    """The actions pay 1, 2 and 4 to yearly plans, and ten times that to monthly ones."""
    rows = [
        (plan, label, 10**monthly * 2**place, 1 / 3)
        for (monthly, plan), (place, label) in itertools.product(enumerate(PLANS), enumerate(labels))
    ]
    return offrl.load(pd.DataFrame(rows * 20, columns=["plan", "offer", "profit", "p"]), ROLES, **options)


def rule(rows, labels=("none", "call", "discount")):
    """The first action for yearly plans and the last for monthly ones, which is worth (1 + 40) / 2."""
    monthly = rows["plan"] == "monthly"
    return pd.DataFrame(dict(zip(labels, (1.0 - monthly, 0.0 * monthly, 1.0 * monthly), strict=True)))


FORMS = {
    "frame": rule,
    "dict of Series": lambda rows: dict(rule(rows).items()),
    "dict of lists": lambda rows: rule(rows).to_dict("list"),
    "records": lambda rows: rule(rows).to_dict("records"),
    "Series of dicts": lambda rows: pd.Series(rule(rows).to_dict("records"))[::-1],
    "named tuples": lambda rows: list(rule(rows).itertuples(index=False)),
    "record array": lambda rows: rule(rows).to_records(index=False),
    "arrow": lambda rows: pa.table(rule(rows)),
    "sorted": lambda rows: rule(rows.sort_values("plan")),
    "grouped": lambda rows: rows.groupby("plan")[["plan"]].apply(rule),
    "looked up": lambda rows: rule(pd.DataFrame({"plan": PLANS}, index=PLANS)).loc[rows["plan"]],
    "array": lambda rows: rule(rows)[["call", "discount", "none"]].to_numpy(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_one_rule_has_one_value(form):
    assert [each.value for each in offrl.estimate(FORMS[form], offers(), ["is", "fqe"])] == pytest.approx([20.5] * 2)


@pytest.mark.parametrize("labels", [(2, 0, 1), (3, 1, 2), (0.3, 0.1, 0.2)])
@pytest.mark.parametrize("spelled", [lambda label: label, float, str])
def test_numbers_are_labels_and_not_positions(labels, spelled):
    data = offers(labels, action_kind="discrete")
    assert offrl.estimate(lambda rows: rule(rows, map(spelled, labels)), data, "is").value == pytest.approx(20.5)


def test_a_dict_of_numbers_holds_for_every_row():
    found = offrl.estimate(lambda rows: {"none": 0.5, "discount": 0.5, "call": 0}, offers(), "is")
    assert found.value == pytest.approx(13.75)


def test_an_index_of_states_is_not_one_of_rows():
    states = np.arange(64)[::-1]
    data = bandit(states, states % 2, states % 2, propensities=np.ones(64))
    table = pd.DataFrame({1: np.arange(64) % 2, 0: 1 - np.arange(64) % 2})
    assert offrl.estimate(lambda seen: table.loc[seen.astype(int)], data, "is").value == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rows: rule(rows).drop(columns="call"), "lacks 'call'"),
        (lambda rows: rule(rows).assign(gift=0.0), "has the unknown 'gift'"),
        (lambda rows: rule(rows)[["none", "call", "call", "discount"]], "repeats 'call'"),
        (lambda rows: rule(rows, range(3)), "has the unknown 0, 1, 2"),
        (lambda rows: rule(rows.sort_values("plan")).reset_index(drop=True), "changes with its place"),
        (lambda rows: rule(rows.sort_values("plan")).to_numpy(), "changes with its place"),
        (lambda rows: rule(rows)[1:], "return a row for each"),
    ],
)
def test_what_cannot_be_matched_is_refused(function, message):
    with pytest.raises(offrl.OffrlError, match=message):
        offrl.estimate(function, offers(), "is")


def test_combined_actions_are_named_by_tuples():
    pairs = list(itertools.product(["mail", "call"], [1, 2]))
    log = pd.DataFrame(pairs * 30, columns=["channel", "tries"]).assign(plan=0, profit=[1, 2, 4, 8] * 30, p=0.25)
    data = offrl.load(log, ROLES | {"action": ["channel", "tries"]})
    columns = pd.MultiIndex.from_tuples(pairs)
    found = offrl.estimate(lambda rows: pd.DataFrame([[0, 1, 0, 0]] * len(rows), columns=columns), data, "is")
    assert found.value == pytest.approx(2)


def test_continuous_columns():
    rng = np.random.default_rng(0)
    log = pd.DataFrame(rng.random((4000, 3)), columns=["plan", "price", "dose"]).assign(p=1.0)
    log["profit"] = log["price"] - log["dose"]
    data = offrl.load(log, ROLES | {"action": ["price", "dose"]})

    def value(function):
        return offrl.estimate(function, data, "wis", bandwidth=0.2).value

    assert value(lambda rows: pd.DataFrame({"dose": [0.3] * len(rows), "price": 0.7})) == pytest.approx(0.4, abs=0.02)
    with pytest.raises(offrl.OffrlError, match="lacks 'price' and has the unknown 'cost'"):
        value(lambda rows: {"dose": 0.3, "cost": 0.7})
    with pytest.raises(offrl.OffrlError, match="return a row for each"):
        value(lambda rows: np.full((2, len(rows)), 0.5))
    swapped = train("bc", offrl.load(log, ROLES | {"action": ["dose", "price"]})).policies[0]
    with pytest.raises(offrl.OffrlError, match="action columns are price, dose"):
        value(swapped)
