"""Tells categories from text that singles people out, and what a message may quote."""

import re
from collections.abc import Sequence

import numpy as np

_EMAIL = r"[^\s@]@[\w-]+\.[^\W\d]"
_CONTACT = re.compile(
    rf"{_EMAIL}|^(\d{{1,3}}\.){{3}}\d{{1,3}}$"  # e-mail, IP
    r"|^\+\d[\d ().-]{7,}$|\(?\b\d{3}\)?[ .-]\d{3}[.-]\d{4}\b"  # telephone
    r"|^0\d{1,4}[ /-]\d{3,4}[ -]?\d{4}$|^0[1-9]\d{8,9}$"
    r"|^\d{3}-\d\d-\d{4}$|^[A-Z]{2}\d\d[A-Z\d ]{11,}\d{2}$"  # social security, bank account
)
_PERSON = (
    "(customer|cust|client|patient|user|member|employee|student|person|subscriber|contact|account|guest|buyer|seller"
    "|cardholder|holder|owner|author|sender|recipient|applicant|borrower|tenant|passenger|driver|doctor|physician|nurse)"
)
_NUMBERED = rf"{_PERSON}?(phone|telephone|mobile|tel|ssn|mrn|passport|iban)(number|no)?"
_NAME = rf"{_PERSON}?s?((first|last|full|given|family|sur|nick)?name|login|e?mail(address)?|(home|street|ip)?address)"
_OWN_NAME = rf"{_NAME}(of(the)?{_PERSON})?"
_PERSONAL = rf"{_NUMBERED}|{_OWN_NAME}|{_PERSON}(id|uuid|key|ref|code|number|no)?|id|uuid|dob|birthdate|dateofbirth"
_NAME_OR_PROSE = re.compile(r"[A-ZÀ-Þ][a-zß-ÿ'.]+,? [A-ZÀ-Þ][\w'. -]+|(\S+ ){4}.+")
_HARMLESS = re.compile(
    r"(?i)(?!.*\d-\d{4})[\W_]*(\d\W*){0,7}|#\S{1,12}|[-+]?(nan|inf(inity)?|\d+(\.\d+)?e[-+]?\d+)|n/?a|null"
)
# Frequent given and family names that are no ordinary words. They tell "Anna Smith" from "Red Shirt".
_NAMES = """
ada adam ahmed aisha alex alexander ali alice amanda amy ana andrea andrew anna anne anthony antonio barbara ben bob
brian carlos carol charles chloe chris christopher dan daniel david elena elizabeth emily emma eric eva fatima
giovanni hannah hans helen hiroshi ivan jack james jan jane jason jean jennifer jessica jo john jose joseph juan julia
karen kevin kim laura lee li linda lisa liam lucas luis maria marie mario martin mary matthew mei michael michelle
mohamed mohammed muhammad nancy noah olga olivia omar patricia paul pedro peter pierre priya rahul raj richard robert
sam sara sarah sofia sophie stephen steven susan thomas tom wei william yuki anderson chen davis fernandez garcia
gonzalez hernandez ivanov jackson johnson jones khan kowalski kumar liu lopez martinez meyer miller moore müller
muller nguyen okafor patel perez rodriguez rossi sanchez santos sato schmidt sharma silva singh smith suzuki tanaka
taylor wang williams wilson wu zhang
"""
COMMON_NAMES = frozenset(_NAMES.split())

FEW_VALUES = 5  # fewer can be the categories of a small table
SOME_VALUES = 10  # more, under a name such as "customer", are not kinds of customer
MANY_VALUES = 60  # more than a country has states
CROWD = 20  # among this many people, a value that only one has is rare


def is_contact(text: str) -> bool:
    return bool(_CONTACT.search(text[:1000]))


def is_email(text: str) -> bool:
    return bool(re.search(_EMAIL, text[:1000]))


def quoted(value: object) -> str:
    """A cell as a message shows it. Only short numbers and markers are safe, since any column may hold a stray name."""
    harmless = value is not None and _HARMLESS.fullmatch(text := str(value)[:41]) and not is_contact(text)
    return repr(value) if harmless else "the cell"


def _is_named(name: str, pattern: str) -> bool:
    """A nested field is read with its parent, since product.name is no person's."""
    return bool(re.fullmatch(pattern, re.sub(r"[\W\d_]", "", "".join(name.split(".")[-2:]).casefold())))


def _is_persons_name(text: str) -> bool:
    words = re.findall(r"[^\W\d_]+", text[:100].casefold())
    return 1 < len(words) < 5 and not COMMON_NAMES.isdisjoint(words)


def holds_contact_numbers(name: str, sample: Sequence[str]) -> bool:
    """Telephone numbers and the like, which would pass for amounts."""
    digits = r"\+?[\d ]{7,}" if _is_named(name.rpartition(".")[2], _NUMBERED) else r"\+\d{10,15}"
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
    if count > 1 and np.mean(list(map(_is_persons_name, sample))) > 1 / 3:
        return "its values are people's names"
    if named and (count > SOME_VALUES or (spelled_out and _is_named(name, _OWN_NAME))):
        return f"by its name, its {count:,} values stand for people"
    alone = (holders == 1).sum() / people
    if are_numbers:  # the states of a task may be many, and seldom visited
        sparse = count >= CROWD and alone > 0.9
    elif count < FEW_VALUES:
        sparse = count > 1 and alone == 1 and (named or (spelled_out and max(map(len, values)) > 25))
    else:
        many = count > (SOME_VALUES if spelled_out else MANY_VALUES)
        sparse = alone > 0.5 or (many and holders[holders < 5].sum() > people / 2)
    return f"most of its {count:,} values belong to one person or a few" if sparse else None


def too_rare(values: Sequence[str], holders: np.ndarray, people: int) -> np.ndarray:
    """The values of an ordinary column that would still point at someone."""
    fewest = 3 if people >= 10 * CROWD else 2 if people >= CROWD else 0
    return (holders < fewest) | np.array(list(map(is_contact, values)), bool)
