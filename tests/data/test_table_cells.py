"""Numbers and codes as people write them."""

import re

import pytest

from offrl import OffrlError
from tests.data.tables import ONE_STEP


def table(cells, delimiter=";", other="1"):
    rows = [("x", "a", "r", "other"), *((f'"{cell}"', "0", "0", f'"{other}"') for cell in cells.split("|"))]
    return "\n".join(map(delimiter.join, rows))


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        (table("950|1.250|12.400", other="0,5"), [950, 1250, 12400]),
        (table("950|1.250|12.400", other="0.5"), [950, 1.25, 12.4]),
        (table("1.250|1.250.000"), [1250, 1250000]),
        (table("1.250|3,5"), [1250, 3.5]),
        (table("1.250|0.125"), [1.25, 0.125]),
        (table("1.250|2", ","), [1.25, 2]),
        (table("1,250|2", ",", other="0.5"), [1250, 2]),
        (table("1,250.50|12,34,567|1,250", ","), [1250.5, 1234567, 1250]),
        (table("1 250,5|1\u202f250"), [1250.5, 1250]),
        (table("1'250.5|2\u2019000"), [1250.5, 2000]),
        (table("40%|2,5 %|0"), [0.4, 0.025, 0]),
        (table("$5|-$1,250.50|($7)|$(8)|3"), [5, -1250.5, -7, -8, 3]),
        (table("5,50 €|€ 2"), [5.5, 2]),
        (table("(12)|\u22123|4-"), [-12, -3, -4]),
        (table("30 yrs|1 yr|2yrs"), [30, 1, 2]),
        (table("Y|n|yes"), [1, 0, 1]),
    ],
)
def test_a_number_that_the_file_settles(load, text, numbers):
    assert load(text, ONE_STEP).observations.ravel().tolist() == pytest.approx(numbers)


@pytest.mark.parametrize("text", [table("950|1.250"), table("950|1,250", ","), table("950|1.250", ",", other="0,5")])
def test_an_open_reading_is_asked_and_each_answer_is_right(load, text):
    with pytest.raises(OffrlError, match=r"row 3, column 'x'.*1250 or 1\.25") as caught:
        load(text, ONE_STEP)
    answers = re.findall(r'decimal = "(.)" for (1250|1\.25)', str(caught.value))
    assert len(answers) == 2
    for mark, number in answers:
        assert load(text, ONE_STEP, decimal=mark).observations[1] == float(number)


@pytest.mark.parametrize(
    "cells", ["40%|35%|30", "$5|$6|€7", "30 yrs|31 yrs|6 months", "950|800|5k", "3.5|4|N", "1|2|1,2,3"]
)
def test_a_cell_unlike_the_others_is_named(load, cells):
    with pytest.raises(OffrlError, match="row 4, column 'x'"):
        load(table(cells), ONE_STEP)


@pytest.mark.parametrize("cells", ["02134|10001", "18-24|25-34|65+|<18", "3B|4B", "1st|2nd", "1 year|monthly|never"])
def test_codes_and_bands_are_categories(load, cells):
    assert load(table(cells), ONE_STEP).observations["x"].tolist() == cells.split("|")
