"""The one exception and the one warning that users see."""

import difflib
from collections.abc import Iterable


class OffrlError(ValueError):
    """A mistake the user can fix. The message is one line that names the cause and the cure."""

    def __init__(self, message: str, example: str = ""):
        super().__init__(f"{message}\n{example}" if example else message)
        self.line, self.example = message, example  # which is text to copy, and keeps its lines


class BadCell(OffrlError):
    """It keeps its place apart, so that a table's reader can name that as the file does."""

    def __init__(self, role: str, row: int, problem: str, column: int | None = None):
        super().__init__(f"{role}, row {row}{'' if column is None else f', column {column}'}: {problem}")
        self.role, self.row, self.column, self.problem = role, row, column, problem

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """So that it can be copied, and raised out of a worker process, like any other error."""
        return OffrlError, (self.line,)


class OffrlWarning(UserWarning):
    """Something that makes a result less trustworthy without stopping the work."""


def unknown(what: str, name: object, known: Iterable[str]) -> OffrlError:
    """The error for a name that is not among `known`."""
    choices = sorted(known)
    close = difflib.get_close_matches(str(name), choices, n=1)
    hint = f"did you mean {close[0]!r}? " if close else ""
    return OffrlError(f"Unknown {what} {name!r}: {hint}Choose from: {', '.join(choices) or '(there are none)'}.")
