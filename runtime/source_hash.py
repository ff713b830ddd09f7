"""Fingerprints an algorithm's code, so that an edited loss never resumes an old run."""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from offrl.algos.interface import FUNCTIONS, Algorithm
from offrl.runtime import trees

_LIBRARIES = ("<frozen", *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))
_CONSTANTS = (bool, int, float, str, bytes, type(None))


def source_hash(algorithm: Algorithm) -> str:
    """Covers the algorithm's functions and all that they name in turn: shared losses, networks, a user's helpers.

    It reads the bytecode that runs, not files, so it sees notebook cells and ignores comments.
    """
    roots = tuple(getattr(algorithm.module, name, None) for name in ("Config", *FUNCTIONS))
    return _hash(roots, algorithm.update or algorithm.solve)


def function_hash(function: Any, *more: Any) -> str:
    """Covers a function and all that it names in turn."""
    return _hash((function, *more), function)


def _hash(roots: tuple[Any, ...], home: Any) -> str:
    package = str(getattr(home, "__module__", "")).partition(".")[0]
    return hashlib.sha256("\n".join(_Walk(package).tokens(roots)).encode()).hexdigest()


class _Walk:
    def __init__(self, package: str):
        self._package = package
        self._seen: dict[int, Any] = {}  # holds the objects, so that no id is used twice

    def tokens(self, value: Any, names: tuple[str, ...] = ()) -> Iterator[str]:
        """`names` are the attributes that the calling code may read from a module."""
        if isinstance(value, _CONSTANTS):
            yield repr(value)
        elif isinstance(value, np.ndarray | np.generic | jax.Array):
            yield trees.digest(trees.to_arrays(value))
        elif isinstance(value, types.ModuleType):
            for name in names if self._is_own(value.__name__, getattr(value, "__file__", "<frozen")) else ():
                if name in vars(value):
                    yield from self.tokens(vars(value)[name], tuple(other for other in names if other != name))
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            for part in self._parts(value):
                yield from self.tokens(part)
            if callable(value) and not isinstance(value, type):
                yield from self._function_tokens(inspect.unwrap(value))

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, tuple | list | dict):
            return list(value.values() if isinstance(value, dict) else value)
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, property | classmethod | staticmethod | types.MethodType):
            return [value.fget if isinstance(value, property) else value.__func__]
        if isinstance(value, type):
            own = self._is_own(value.__module__, _file_of(value))
            members = [member for name, member in vars(value).items() if name == "__call__" or "__" not in name]
            return [*members, *value.__bases__] if own else [value.__qualname__]
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        return [type(value), *(getattr(value, field.name, None) for field in fields)]

    def _function_tokens(self, function: Any) -> Iterator[str]:
        code, enclosed = getattr(function, "__code__", None), []
        for cell in getattr(function, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # the cell is empty
                enclosed.append(cell.cell_contents)
        if code is None or not self._is_own(function.__module__, code.co_filename):
            # Of a library's function, such as an optimiser's: which it is, and the settings that it was made with.
            yield str(getattr(function, "__qualname__", ""))
            settings = (*_CONSTANTS, tuple, types.FunctionType)
            yield from self.tokens(tuple(value for value in enclosed if isinstance(value, settings)))
            return
        names: tuple[str, ...] = ()
        for inner in _nested(code):
            names += inner.co_names
            literals = [item for item in inner.co_consts if isinstance(item, (*_CONSTANTS, tuple))]
            yield f"{inner.co_code.hex()} {inner.co_names} {[x for x in literals if x is not function.__doc__]}"
        named = [function.__globals__[name] for name in names if name in function.__globals__]
        for value in (function.__defaults__, function.__kwdefaults__, *enclosed, *named):
            yield from self.tokens(value, names)

    def _is_own(self, module: str | None, file: str | None) -> bool:
        package = (module or "").partition(".")[0]
        if package == "offrl":
            return (module or "").startswith(("offrl.algos", "offrl.nets"))
        return package == self._package or not (file or "").startswith(_LIBRARIES)


def _file_of(cls: type) -> str | None:
    return "<frozen" if cls.__module__ == "builtins" else getattr(inspect.getmodule(cls), "__file__", None)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)
