"""Object stores, named by gs:// and s3:// URLs. Readers and writers work on a local copy, which is kept in step."""

import atexit
import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

from offrl.data.errors import OffrlError

STORE = re.compile(r"(gs|s3):/+")  # or one slash, since `Path` drops the second
# It lists the files of an upload or a deletion that is under way. They do not count, so a kill leaves a whole folder.
UNFINISHED = ".unfinished.json"
# Locks, leases and drafts belong to one machine.
LOCAL = re.compile(r"(^|/)\.(lock|lease-[^/]*|[^/]*\.[0-9a-f]{32})$|\.orbax-checkpoint-tmp")
TRANSFERS = 8  # at a time

type Wanted = Callable[[PurePosixPath], bool]


def is_url(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and STORE.match(os.fspath(path)) is not None


def as_path(url: str | os.PathLike[str]) -> Any:
    """One of epath's, which has the methods of a `Path`."""
    from etils import epath

    return epath.Path(STORE.sub(r"\1://", os.fspath(url), count=1))


def local(path: str | os.PathLike[str], wanted: Wanted | None = None) -> Path:
    """A path to read from. That of a URL is a copy, which lasts as long as this process."""
    if not is_url(path):
        return Path(path).expanduser()
    if not (copy := Copy(path, wanted).folder).exists():
        raise OffrlError(f"There is nothing at {as_path(path)}; check the URL.")
    return copy


def names_in(folder: Any, deep: bool = True) -> list[str]:
    """The files in a local folder or below a URL, as they are now. A URL that is a file has the one name "."."""
    if not is_url(folder):
        found = Path(folder).glob("**/*" if deep else "*")
        return [path.relative_to(folder).as_posix() for path in found if path.is_file()]
    from etils.epath.backend import fsspec_backend

    with reaching(folder):
        # epath would answer from the listings that its file system has cached.
        (system := fsspec_backend.fs(url := os.fspath(as_path(folder)))).invalidate_cache()
        keys = system.find(url, maxdepth=None if deep else 1)
    root = STORE.sub("", url, count=1)
    paths = [PurePosixPath(key) for key in keys if not key.endswith("/")]
    return [str(path.relative_to(root)) for path in paths if path.is_relative_to(root) and ".." not in path.parts]


@contextlib.contextmanager
def reaching(url: Any) -> Iterator[None]:
    try:
        yield
    except OffrlError:
        raise
    except ImportError:
        raise OffrlError(f"{url} needs s3fs; install the extra s3.") from None
    except Exception as error:  # each store's client has errors of its own
        if not is_url(url):
            raise
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise OffrlError(f"Cannot use {url} ({cause:.200}); check the bucket and your credentials.") from error


class Copy:
    """What is at a URL, in a temporary folder."""

    def __init__(self, url: str | os.PathLike[str], wanted: Wanted | None = None):
        self.url = as_path(url)
        atexit.register(shutil.rmtree, parent := tempfile.mkdtemp(prefix="offrl-"), ignore_errors=True)
        self.folder = Path(parent, self.url.name)
        names = set(names_in(self.url))
        with reaching(self.url):
            unfinished = json.loads((self.url / UNFINISHED).read_bytes()) if UNFINISHED in names else []
            self._leftovers = names & set(unfinished)
            names = {name for name in names - self._leftovers - {UNFINISHED} if not LOCAL.search(name)}
            _in_parallel(self._download, [name for name in names if not wanted or wanted(PurePosixPath(name))])
        self._stored = self._versions()

    def upload(self) -> None:
        """Makes the store hold what the folder does. Files that were never copied are left alone."""
        versions = self._versions()
        new, gone = versions.keys() - self._stored.keys(), {*self._stored, *self._leftovers} - versions.keys()
        changed = [name for name in versions.keys() - new if versions[name] != self._stored[name]]
        if not (new or gone or changed):
            return
        with reaching(self.url):
            (self.url / UNFINISHED).write_text(json.dumps(sorted(new | self._leftovers)))
            _in_parallel(self._upload, [*new, *changed])
            (self.url / UNFINISHED).write_text(json.dumps(sorted(gone)))
            _in_parallel(lambda name: (self.url / name).unlink(missing_ok=True), gone)
            (self.url / UNFINISHED).unlink()
        self._stored, self._leftovers = versions, set()

    def _versions(self) -> dict[str, tuple[int, int]]:
        names = [name for name in names_in(self.folder) if not LOCAL.search(name)]
        return {name: ((stat := (self.folder / name).stat()).st_size, stat.st_mtime_ns) for name in names}

    def _download(self, name: str) -> None:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        _copy(self.url / name, self.folder / name)

    def _upload(self, name: str) -> None:
        _copy(self.folder / name, self.url / name)


def _copy(source: Any, target: Any) -> None:
    with source.open("rb") as reader, target.open("wb") as writer:
        shutil.copyfileobj(reader, writer, 2**24)


def _in_parallel(function: Callable[[str], object], names: Iterable[str]) -> None:
    with ThreadPoolExecutor(TRANSFERS) as pool:
        list(pool.map(function, names))
