"""Keeps JAX from reusing a trace of code that has since been edited.

`jax.jit` remembers a function by its identity, so it does not see a new loss behind an unchanged `update`.
"""

import dataclasses
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax

LIBRARY = ("offrl.algos.", "offrl.nets")
_revision = jax.make_user_context(default_value=None)
_seen: dict[tuple[str, ...], Any] = {}
_edits = 0


@dataclasses.dataclass(frozen=True)
class Revised:
    """A function under which jitted code shares traces only with calls of the same revision."""

    function: Callable[..., Any]
    revision: Hashable

    def __call__(self, *arguments: Any) -> Any:
        with _revision(self.revision):
            return self.function(*arguments)


def library_edits() -> int:
    """How often offrl's own algorithms and networks were found patched or reloaded. Far cheaper than a new trace."""
    global _edits
    names = dict(_library_names())
    _edits += any(_seen.get(name, value) is not value for name, value in names.items())
    _seen.update(names)
    return _edits


def _library_names() -> Iterator[tuple[tuple[str, ...], Any]]:
    for module in [name for name in sys.modules if name.startswith(LIBRARY) and name != __name__]:
        for name, value in vars(sys.modules[module]).items():
            if not name.startswith("__"):
                yield (module, name), value
            if isinstance(value, type) and value.__module__ == module:
                yield from (((module, name, key), each) for key, each in vars(value).items() if callable(each))
