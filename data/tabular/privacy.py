"""Tells categories from text that singles people out, and what a message may quote."""

import re
from collections.abc import Sequence

import numpy as np

_CONTACT = re.compile(
    r"[^\s@]@[\w-]+\.[^\W\d]"  # e-mail
    r"|^\+\d[\d ().-]{7,}$|\(?\b\d{3}\)?[ .-]\d{3}[.-]\d{4}\b|^0\d{1,4}[ /-]?\d{3,4}[ -]?\d{4}$"  # telephone
    r"|^\d{3}-\d\d-\d{4}$|^[A-Z]{2}\d\d[A-Z\d ]{11,}\d{2}$"  # social security, bank account
)
_PERSON = r"(customer|cust|client|patient|user|member|employee|student|person|subscriber|contact|account)"
_NUMBERED = rf"{_PERSON}?(phone|telephone|mobile|tel|ssn|mrn|passport|iban)(number|no)?"
_PERSONAL = (
    rf"{_NUMBERED}|{_PERSON}(id|uuid|key|ref|code|number|no)?|id|uuid|dob|birthdate|dateofbirth"
    rf"|{_PERSON}?((first|last|full|given|family|sur|nick)?name|e?mail(address)?|(home|street|ip)?address)"
)
_NAME_OR_PROSE = re.compile(r"[A-ZÀ-Þ][a-zß-ÿ'.]+,? [A-ZÀ-Þ][\w'. -]+|(\S+ ){4}.+")
_HARMLESS = re.compile(r"(?i)[\W_]*(\d\W*){0,7}|#\S{1,12}|[-+]?(nan|inf(inity)?|\d+(\.\d+)?e[-+]?\d+)|n/?a|null")

FEW_VALUES = 5  # fewer can be the categories of a small table
SOME_VALUES = 10  # more, under a name such as "customer", are not kinds of customer
MANY_VALUES = 60  # more than a country has states
CROWD = 20  # among this many people, a value that only one has is rare


def is_contact(text: str) -> bool:
    return bool(_CONTACT.search(text[:1000]))


def quoted(value: object) -> str:
    """A cell as a message shows it. Only short numbers and markers are safe, since any column may hold a stray name."""
    return repr(value) if value is not None and _HARMLESS.fullmatch(str(value)[:41]) else "the cell"


def _is_named(name: str, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, re.sub(r"[\W_]", "", name.rpartition(".")[2].casefold())))


def holds_contact_numbers(name: str, sample: Sequence[str]) -> bool:
    """Telephone numbers and the like, which would pass for amounts."""
    digits = r"\+?[\d ]{7,}" if _is_named(name, _NUMBERED) else r"\+\d{10,15}"
    return bool(sample) and all(re.fullmatch(digits, text) for text in sample)


def count_holders(places: np.ndarray, size: int, episodes: np.ndarray) -> np.ndarray:
    """How many people have each value. A person is an episode, unless those are few and the value changes in them."""
    episodes, places = episodes[places >= 0].astype(np.int64), places[places >= 0]
    if (count := np.count_nonzero(np.bincount(episodes))) < len(places):
        pairs = episodes * size + places
        pairs = np.unique(pairs[np.append(True, pairs[1:] != pairs[:-1])])
        if count >= CROWD or len(pairs) == count:
            places = pairs % size
    return np.bincount(places, minlength=size)


def why_personal(name: str, values: Sequence[str], holders: np.ndarray, are_numbers: bool = False) -> str | None:
    """Why these distinct values single people out, if they do."""
    count, people, named = len(values), holders.sum(), _is_named(name, _PERSONAL)
    if not people:
        return None
    sample, weights = values[:: 1 + count // 1000], holders[:: 1 + count // 1000]
    if 2 * weights[list(map(is_contact, sample))].sum() > weights.sum():
        return "its values are addresses or numbers at which people are reached"
    spelled_out = count > 1 and np.mean([bool(_NAME_OR_PROSE.fullmatch(text[:200])) for text in sample]) > 0.8
    if named and (count > SOME_VALUES or spelled_out):
        return f"by its name, its {count:,} values stand for people"
    alone = (holders == 1).sum() / people
    if are_numbers:  # the states of a task may be many, and seldom visited
        sparse = count >= CROWD and alone > 0.9
    elif count < FEW_VALUES:
        sparse = count > 1 and alone == 1 and (named or spelled_out)
    else:
        many = count > (SOME_VALUES if spelled_out else MANY_VALUES)
        sparse = alone > 0.5 or (many and holders[holders < 5].sum() > people / 2)
    return f"most of its {count:,} values belong to one person or a few" if sparse else None


def too_rare(values: Sequence[str], holders: np.ndarray, people: int) -> np.ndarray:
    """The values of an ordinary column that would still point at someone."""
    fewest = 3 if people >= 10 * CROWD else 2 if people >= CROWD else 0
    return (holders < fewest) | np.array(list(map(is_contact, values)), bool)
