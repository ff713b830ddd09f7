"""Files as people save them give the clean file's dataset, or a line that names the cause."""

import datetime
import io
import json
import re

import pandas as pd
import pytest
import xlsxwriter
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import offrl
from offrl import OffrlError
from tests.data.tables import CLEAN, HEADER, LINES, ONE_STEP, ROLES, SEMICOLONS

FRAME = pd.read_csv(io.StringIO(CLEAN))
SAVED = {
    "semicolons": (SEMICOLONS, {}),
    "decimal commas": (SEMICOLONS.replace(".", ","), {}),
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
    "utf-16": (CLEAN.encode("utf-16"), {}),
    "utf-16 against the option": (CLEAN.replace(",", "\t").encode("utf-16"), {"encoding": "cp1252"}),
    "cp1252": (CLEAN.replace("a,", "á,").replace("b,", "é,").encode("cp1252"), {"encoding": "cp1252"}),
    "stated delimiter": ("sep=^\n" + CLEAN.replace(",", "^"), {}),
    "day first": (
        re.sub(r"(?m)^(\w),(\d)", r"\1,1\2/03/2024", CLEAN).replace("12/03", "13/02").replace("11/03", "20/01"),
        {},
    ),
    "months": (re.sub(r"(?m)^(\w),(\d)", r"\1,2024-0\2", CLEAN), {}),
    "clock": (CLEAN.replace(",1,3", ",9:00,3").replace("b,1", "b,9:00").replace(",2,", ",1:00 PM,"), {}),
    "weeks": (re.sub(r"(?m)^(\w),1", r"\1,week 9", CLEAN).replace(",2,", ",week 10,"), {}),
    "Y and N": (CLEAN.replace(",0\n", ",N\n").replace(",1\n", ",Y\n"), {}),
    "errors": (CLEAN.replace(",,", ",#N/A,"), {}),
    "totals": (CLEAN + "Total,,104.5,,,0.5,\n", {}),
    "subtotals": (CLEAN.replace("b,1", "a Total,,62,,,1.5,\nb,1") + "Grand Total,,104.5,,,0.5,\n", {}),
    "totals without a word": (CLEAN + ",,104.5,,,0.5,\n", {}),
    "totals in other words": (CLEAN + "All wards,,104.5,,,0.5,\n", {}),
    "quotes after spaces": (re.sub(r",(\w+)(?=,)", r', "\1"', CLEAN), {}),
    "footers": (CLEAN + "Total,0.5\n\nSource: wards, 2024\nPrinted on Monday,,,,,,\n", {}),
    "two files in one": (CLEAN.replace("b,1", f"\ufeff{HEADER}\nb,1"), {}),
    "notes on several lines": (
        "\n".join([f'{HEADER},"own\nnote"', *(f'{line},"so,\nand ""so"""' for line in LINES)]),
        {},
    ),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_people_save_it_is_the_clean_one(load, way):
    text, options = SAVED[way]
    assert load(text, **options).hash == load(CLEAN).hash


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SEMICOLONS.replace("30.5", "30,5"), r"log.csv: row 2, column 'age': '30,5' .*decimal mark"),
        (CLEAN.encode("utf-16-le"), "set encoding"),
        (CLEAN.replace("east", "#REF!"), "row 2, column 'ward': '#REF!' is a spreadsheet's error"),
        (CLEAN.replace(",1,3", ",23:00,3").replace("b,1", "b,0:30").replace(",2,", ",1:00,"), "row 3.*day after"),
        ("\n".join(LINES), "put a header"),
        (CLEAN.replace("east", "öst").encode("cp1252"), "set encoding"),
        (
            re.sub(r"(?m)^(\w),1", r"\1,01/02/2024", CLEAN).replace(",2,", ",02/01/2024,"),
            "02 January 2024 or 01 February 2024; set date_format",
        ),
        *((CLEAN.replace("42.5", bad), "row 5, column 'age'") for bad in ("nan", "inf", "1e39", "old", "4 %")),
        ("Title\n\n" + CLEAN.replace("b,1", "\n \nb,1").replace("42.5", "inf"), "row 9, column 'age'"),
        (CLEAN.replace("low,-1", "low,"), "row 5, column 'reward'"),
        (CLEAN.replace("none", ""), "row 4, column 'dose'"),
        (CLEAN.replace("low,0,0", "low,0,1"), "row 2, column 'done'.*goes on"),
        (CLEAN.replace("low,0,0", "low,0,2"), "row 2, column 'done'.*not a flag"),
        (CLEAN.replace("b,2", "b,1"), "row 5, column 'day': repeats the time of row 4 in the same episode"),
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


@pytest.mark.parametrize("quotes", [{10: '"so'}, {10: '"so', 20: '5"'}, {10: '"so', 20: '"and so"'}])
@pytest.mark.parametrize("row", ["1,0,0,{}", "{},1,0,0"])
def test_an_unclosed_quote_is_named(load, quotes, row):
    header = "x,a,r,note" if row[0] == "1" else "note,x,a,r"
    with pytest.raises(OffrlError, match="row 11 opens a quote"):
        load("\n".join([header, *(row.format(quotes.get(n, "")) for n in range(1, 1001))]), ONE_STEP)


def test_a_row_of_totals_is_no_decision_and_a_brand_of_that_name_is(load):
    data = load("id,x,a,r\n1,5,1.5,10\n2,6,3.0,50\nTotal,,4.5,60", ONE_STEP)
    assert (data.steps, data.action_space.high) == (2, (3,))
    assert "Rows of totals were left out: 1." in data.notes
    assert load("brand,x,a,r\nShell,1,0,1\nTotal,,1,5\nShell,2,0,2\nTotal,7,1,4", ONE_STEP).steps == 4


def workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yyyy"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows, 2):
                for column, cell in enumerate(row, 1):
                    if isinstance(cell, str) and cell.startswith("#"):
                        sheet.write_formula(number, column, "=1/0", None, cell)
                    elif not pd.isna(cell):
                        sheet.write(number, column, cell)
    return path


def test_a_workbook(load, tmp_path):
    dated = FRAME.assign(day=[datetime.date(2024, day, 3 - day) for day in FRAME["day"]]).fillna({"ward": "#N/A"})
    rows = [["Doses"], [], list(FRAME), *dated.values.tolist(), ["Total", None, 104.5]]
    path = workbook(tmp_path / "log.xlsx", notes=[["Read me"]], log=rows)
    assert offrl.load(path, ROLES).hash == load(CLEAN).hash
    workbook(path, old=rows[:5], new=rows)
    with pytest.raises(OffrlError, match=r"'old', 'new'.*sheet ="):
        offrl.load(path, ROLES)
    assert offrl.load(path, ROLES, sheet="new").hash == load(CLEAN).hash
    rows[4][2] = "#DIV/0!"
    with pytest.raises(OffrlError, match="row 7, column 'age': '#DIV/0!'"):
        offrl.load(workbook(path, log=rows), ROLES)
    with pytest.raises(OffrlError, match="cannot be read as a workbook"):
        load(CLEAN, name="text.xlsx")


@pytest.mark.parametrize(
    "text",
    [
        FRAME.to_json(orient="records", indent=2),
        FRAME.to_json(),
        json.dumps({"count": 4, "rows": json.loads(FRAME.to_json(orient="records"))}, indent=1),
    ],
)
def test_a_json_document(load, text):
    assert load(text, name="log.json").hash == load(CLEAN).hash


def test_a_folder_of_parquet_parts(load, tmp_path):
    FRAME.to_parquet(tmp_path / "hive", partition_cols=["id", "ward"])
    (tmp_path / "hive" / "_SUCCESS").touch()
    assert offrl.load(tmp_path / "hive", ROLES).hash == load(CLEAN).hash
    (parts := tmp_path / "parts.parquet").mkdir()
    for name, x in (("part-10", 10.5), ("part-2", 2), (".part-3", 3)):
        pd.DataFrame({"x": [x], "a": 0, "r": 0}).to_parquet(parts / f"{name}.parquet")
    assert offrl.load(parts, ONE_STEP).observations.ravel().tolist() == [2, 10.5]


NUMBERS = st.integers(-(10**7), 10**7).map(lambda number: number / 1000)
ROW = st.tuples(NUMBERS | st.none(), st.sampled_from(["öst", "a,b", 'c"d', "'e", "f;g"]), st.integers(0, 2), NUMBERS)


@seed(0)
@settings(max_examples=25, deadline=None)
@given(st.lists(ROW, max_size=3))
def test_every_format_gives_the_same_dataset(tmp_path_factory, rows):
    frame = pd.DataFrame([(0.5, "öst", 0, 0.25), *rows], columns=["x", "w", "a", "r"])
    folder, roles = tmp_path_factory.mktemp("formats"), ONE_STEP | {"observations": ["x", "w"]}
    frame.to_csv(folder / "commas.csv", index=False)
    frame.to_csv(folder / "semicolons.csv", sep=";", decimal=",", encoding="utf-16")
    frame.to_json(folder / "log.json", orient="records")
    frame.to_json(folder / "log.jsonl", orient="records", lines=True)
    frame.to_parquet(folder / "log.parquet")
    frame.to_excel(folder / "log.xlsx", index=False)
    assert {offrl.load(path, roles).hash for path in folder.iterdir()} == {offrl.load(frame, roles).hash}


@pytest.mark.parametrize("between", ["\n", "5, 1,0,note\n"])
@pytest.mark.parametrize("delimiter", [",", ", "])
def test_a_second_stray_quote_does_not_hide_the_first(load, between, delimiter):
    rows = "1,0,0,ok\n" * 20
    text = f'x,a,r,note\n{rows}1,0,0,"hi\n{rows}{between}{rows}1,0,0,screen 15"\n{rows}'
    with pytest.raises(OffrlError, match="row 22 opens a quote"):
        load(text.replace(",", delimiter).replace(delimiter, ",", 3), ONE_STEP)


SALES = "region,x,a,r\neast,30,1.5,10\neast,41,2.5,20\nwest,52,3.25,30\nwest,27,4.75,45\n"


@pytest.mark.parametrize(
    "text",
    [
        SALES + "Total 2024,,12,105\n",
        SALES + "All,150,12,105\n",
        SALES + "Average,37.5,3,26.25\n",
        SALES + "Total,150,12,105\nAverage,37.5,3,26.25\nMax,52,4.75,45\n",
        SALES.replace("west,52", "Total east,71,4,30\nwest,52") + "Total west,79,8,75\n",
        SALES.replace("west,52", "Subtotal,,4,30\nwest,52") + "Subtotal,,8,75\n",
    ],
)
def test_totals_under_any_label_are_left_out(load, text):
    assert load(text, ONE_STEP).hash == load(SALES, ONE_STEP).hash


def test_a_typed_table_may_end_in_totals_too(load):
    frame = pd.read_csv(io.StringIO(SALES + "Total,,12,105\n"))
    assert offrl.load(frame, ONE_STEP).hash == load(SALES, ONE_STEP).hash


@pytest.mark.parametrize(
    "text",
    [
        "brand,x,a,r\n" + "Shell,1,0,1\nBP,2,1,3\nTotal,,1,2\nShell,3,0,5\nTotal,,0,4\n" * 6,
        "surgery,x,a,r\n" + ",1,0,1\ntotal,2,1,3\n" * 6,
        "a,x,r\n" + "0,1,1\n1,2,3\nmean,4,2\n" * 6,
        "region,x,a,r\neast,30,a,1\nwest,40,b,1\nnorth,,a,2\n",
        "film,x,a,r\nAlien,30,1,1\nHeat,40,0,3\nTotal Recall,35,1,9\nUp,20,1,2\n",
    ],
)
def test_rows_that_sum_nothing_stay(load, text):
    assert load(text, ONE_STEP).steps == text.count("\n") - 1


@pytest.mark.parametrize("other", ["01.2024", "2.1"])
def test_a_date_or_a_version_does_not_settle_the_decimal_mark(load, other):
    with pytest.raises(OffrlError, match=r"may be 1250 or 1\.25"):
        load(f"m;x;a;r\n{other};1;0;950\n{other};2;1;1.250\n", ONE_STEP)


def test_dates_with_one_point_are_not_sorted_as_numbers(load):
    def order(*times, **options):
        text = "e,t,x,a,r\n" + "".join(f"1,{time},{x},0,0\n" for x, time in enumerate(times))
        roles = ONE_STEP | {"episode": "e", "time": "t", "terminal": True}
        return load(text, roles, **options).observations.ravel().tolist()

    assert (
        order("11.2023", "12.2023", "01.2024") == order("2024.8", "2024.9", "2024.10", date_format="%Y.%m") == [0, 1, 2]
    )
    assert order("2024.9", "2024.10", decimal=".") == [1, 0]
    for times in (("2024.9", "2024.10"), ("13.03", "02.04")):
        with pytest.raises(OffrlError, match="set date_format"):
            order(*times)


@pytest.mark.parametrize(
    "values", [("N", "T", "F"), ("F", "N"), ("1 year", "2 year", "Month-to-month"), ("64 GB", "128 GB", "1 TB")]
)
def test_names_that_look_like_flags_or_amounts_are_categories(load, values):
    data = load("x,a,r\n" + "".join(f"{value},0,0\n" for value in values * 5), ONE_STEP)
    assert set(data.schema.features[0].categories) == set(values)


def test_a_few_prices_are_choices(load):
    assert load("x,a,r\n1,$9.99,0\n2,$14.99,1\n", ONE_STEP).action_space.labels == ("$14.99", "$9.99")
