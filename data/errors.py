"""The one exception and the one warning that users see."""

import difflib
from collections.abc import Iterable


class OffrlError(ValueError):
    """A mistake the user can mend. The message is one line that names the cause and the cure."""


class OffrlWarning(UserWarning):
    """Something that makes a result less trustworthy without stopping the work."""


def unknown(what: str, name: object, known: Iterable[str]) -> OffrlError:
    """The error for a name that is not among `known`."""
    choices = sorted(known)
    close = difflib.get_close_matches(str(name), choices, n=1)
    hint = f"did you mean {close[0]!r}? " if close else ""
    return OffrlError(f"Unknown {what} {name!r}: {hint}Choose from: {', '.join(choices) or '(there are none)'}.")
