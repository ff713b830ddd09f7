"""One writer's hold on a folder. The folder of a URL is a local copy, which is uploaded at each checkpoint."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from offrl.data import stores
from offrl.data.errors import OffrlError
from offrl.data.outputs import writable
from offrl.runtime.devices import hosts
from offrl.runtime.storage.leases import Lease, busy

_held: dict[Path, tuple[Lease, stores.Copy | None]] = {}


def checked(workdir: str | os.PathLike[str]) -> Path:
    return writable(workdir, "workdir", Path.is_dir)


def entered(
    workdir: str | os.PathLike[str] | None, wanted: stores.Wanted | None = None
) -> contextlib.AbstractContextManager[Path | None]:
    return contextlib.nullcontext() if workdir is None else local_folder(workdir, wanted)


@contextlib.contextmanager
def local_folder(workdir: str | os.PathLike[str], wanted: stores.Wanted | None = None) -> Iterator[Path]:
    """The folder to work in. A URL is held from here on, and the files that are `wanted` are fetched."""
    if not stores.is_url(workdir):
        yield checked(workdir)
    elif not hosts.leads():
        yield stores.Copy(workdir, wanted).folder
    else:
        with (
            Lease(stores.as_path(workdir)).held() as lease,
            _named_by_url(copy := stores.Copy(workdir, wanted)),
            _registered(checked(copy.folder), lease, copy),
        ):
            try:
                yield copy.folder
            finally:
                upload(copy.folder)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder, and holds it for one process."""
    path = writable(folder / ".lock", "workdir's lock", lambda path: not path.stat().st_size)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout:
        raise busy(folder) from None
    with lock, contextlib.ExitStack() as stack:
        if not _holds(folder):
            stack.enter_context(_registered(folder, stack.enter_context(Lease(folder).held()), None))
        yield


def check(path: Path) -> None:
    """That any folder around this path is still held."""
    for lease, _ in _holds(path):
        lease.check()


def upload(path: Path) -> None:
    """Any copy of a URL that this path is in."""
    for lease, copy in _holds(path):
        if copy is not None:
            lease.check()
            copy.upload()


def _holds(path: Path) -> list[tuple[Lease, stores.Copy | None]]:
    return [hold for folder, hold in _held.copy().items() if path.absolute().is_relative_to(folder)]


@contextlib.contextmanager
def _registered(folder: Path, lease: Lease, copy: stores.Copy | None) -> Iterator[None]:
    _held[key := folder.absolute()] = lease, copy
    try:
        yield
    finally:
        del _held[key]


@contextlib.contextmanager
def _named_by_url(copy: stores.Copy) -> Iterator[None]:
    try:
        yield
    except OffrlError as error:
        raise OffrlError(error.line.replace(str(copy.folder), str(copy.url)), error.example) from error.__cause__
