"""Reads a column of times as numbers that sort as its cells do."""

import contextlib
import datetime
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from offrl.data.tabular.cells import WHOLE_NUMBER, Column, as_numpy

CLOCK = r"^(\d{1,3}):(\d\d)(?::(\d\d(?:\.\d+)?))?\s?([ap]m)?$"
# Such as "week 9", "2024-W05" and "2024 Q1".
COUNTED = r"^(\d{4}\W?)?([a-z]+\W?)(\d{1,9})$"
DAYS = ("%d/%m/%Y", "%m/%d/%Y", "%Y/%m/%d", "%d/%m/%y", "%m/%d/%y", "%m/%Y", "%Y/%m", "%d/%b/%Y", "%d/%b/%y", "%b/%y")
NAMED_DAYS = ("%d %b %Y", "%b %d, %Y", "%b %d %Y", "%b %Y")
DOTTED = {
    "%m.%Y": r"^(0?[1-9]|1[0-2])\.(19|20)\d\d$",
    "%Y.%m": r"^(19|20)\d\d\.(0?[1-9]|1[0-2])$",
    "%d.%m": r"^(0?[1-9]|[12]\d|3[01])\.(0[1-9]|1[0-2])$",
}
HOURS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")


def read_times(column: Column) -> np.ndarray:
    values = column.filled().values
    if pa.types.is_temporal(values.type) or pa.types.is_integer(values.type):
        return as_numpy(values.cast(pa.int32()) if values.type.bit_width == 32 else values).astype(np.int64)
    if column.is_text and not column.style.date_format and column.sample.matches(WHOLE_NUMBER).all():
        with contextlib.suppress(pa.ArrowInvalid):
            return as_numpy(values.cast(pa.int64()))
    if column.is_text and (column.style.date_format or column.sample.share_of_numbers() < 0.5):
        distinct, places = column.distinct()
        texts = [" ".join(text.split()) for text in distinct.to_pylist()]
        spelled = None if column.style.date_format else _spelled(texts)
        return (_dates(column, texts, places) if spelled is None else spelled)[places]
    times = column.numbers(np.float64)
    column.refuse(np.isnan(times), "is no time; fill it in.")
    return _dotted(column, times) if column.is_text and not column.style.decimal else times


def _dotted(column: Column, numbers: np.ndarray) -> np.ndarray:
    """Dates with one point pass for numbers, which sort otherwise."""
    for form, pattern in DOTTED.items():
        if column.sample.matches(pattern).all() and column.matches(pattern).all():
            distinct, places = column.distinct()
            parts = np.array([text.split(".") for text in distinct.to_pylist()]).astype(int)
            dates = (parts @ ([100, 1] if form == "%Y.%m" else [1, 100]))[places]
            if form == "%m.%Y":
                return dates
            date_ranks, number_ranks = (np.unique(each, return_inverse=True)[1] for each in (dates, numbers))
            cure = f'set date_format = "{form}" for dates, or decimal = "." for numbers'
            column.refuse(date_ranks != number_ranks, f"sorts otherwise as a date than as a number; {cure}.")
    return numbers


def _spelled(texts: list[str]) -> np.ndarray | None:
    """Times of day, or counts with a word, if all are."""
    if clocks := _all_match(CLOCK, texts):
        return np.array([_seconds(*clock.groups()) for clock in clocks])
    if (counts := _all_match(COUNTED, texts)) and len({count[2].lower() for count in counts}) == 1:
        pairs = [(int((count[1] or "0")[:4]), int(count[3])) for count in counts]
        period = max(number for _, number in pairs)
        return np.array([year * (period + 1) + number for year, number in pairs])
    return None


def _all_match(pattern: str, texts: list[str]) -> list[re.Match[str]]:
    if not re.match(pattern, texts[0], re.IGNORECASE):
        return []
    found = [match for text in texts if (match := re.match(pattern, text, re.IGNORECASE))]
    return found if len(found) == len(texts) else []


def _seconds(hours: str, minutes: str, seconds: str | None, half: str | None) -> float:
    hour = int(hours) % 12 + 12 * (half.lower() == "pm") if half else int(hours)
    return 3600 * hour + 60 * int(minutes) + float(seconds or 0)


def _dates(column: Column, texts: list[str], places: np.ndarray) -> np.ndarray:
    """By the forms that fit every cell, as long as they agree on the order."""
    import pandas as pd

    def parsed(form: str) -> Any:
        return pd.to_datetime(texts, format=form, utc=True, errors="coerce").tz_localize(None)

    declared = column.style.date_format
    readings = {form: parsed(form) for form in ([declared] if declared else list(_forms(texts[0])) or ["ISO8601"])}
    if not (whole := {form: np.asarray(at).astype(np.int64) for form, at in readings.items() if at.notna().all()}):
        form = min(readings, key=lambda form: readings[form].isna().sum())
        cure = 'fix it, or set date_format, such as "%d/%m/%Y" or "%m/%d/%Y %H:%M"'
        column.refuse(readings[form].isna()[places], f"is neither a number nor a date in the form {form}; {cure}.")
    (form, times), *others = whole.items()
    for other, rival in others:
        if (moved := np.argsort(times, kind="stable") != np.argsort(rival, kind="stable")).any():
            place = int(next(each for each in np.argsort(times)[moved.argmax() :] if times[each] != rival[each]))
            one, two = (f"{readings[each][place]:%d %B %Y}" for each in (form, other))
            problem = f'may be {one} or {two}; set date_format = "{form}" for the first, or "{other}" for the second.'
            column.refuse(places == place, problem)
    return times


def _forms(text: str) -> Iterator[str]:
    """Those besides ISO 8601 that fit this cell. With points, the day always comes before the month."""
    if re.match(r"\d{4}-\d\d(-\d\d|$)", text):
        return
    mark = next((character for character in text if character in "/-."), "/")
    days = [day.replace("/", mark) for day in DAYS if mark != "." or not day.startswith("%m/%d")]
    days += [*NAMED_DAYS, *(day.replace("%b", "%B") for day in NAMED_DAYS)]
    for form in (day + hour for day in days for hour in HOURS if (":" in text) == bool(hour)):
        with contextlib.suppress(ValueError):
            datetime.datetime.strptime(text, form)
            yield form
