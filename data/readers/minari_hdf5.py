"""Minari's HDF5 files of plain arrays. Each episode has arrays of its own, so opening them is most of the time.

h5py's low-level calls take a third of what minari's do, and a log of many episodes is then kept in the cache folder.
"""

import contextlib
import hashlib
import itertools
import tempfile
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from gymnasium import spaces
from minari.dataset.minari_storage import is_image_space

from offrl.data.outputs import cache_folder, made_cache_folder

CACHED_EPISODES = 1000  # or more
CACHE_BYTES = 2**30
COLUMNS = (b"observations", b"actions", b"rewards", b"terminations", b"truncations")

type Arrays = dict[str, np.ndarray]  # an episode's, by their paths in it


def is_plain(space: spaces.Space) -> bool:
    """Whether its values are stored as they are."""
    if isinstance(space, spaces.Dict):
        return all(map(is_plain, space.values()))
    return not (isinstance(space, spaces.Tuple | spaces.Text) or is_image_space(space))


def read_episodes(path: Path, count: int, infos: Collection[str]) -> list[dict[str, Any]]:
    """As minari gives them, but that of `infos` only these entries are filled."""
    stat = path.stat()
    identity = path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, count, sorted(infos)
    copy = cache_folder() / "minari" / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.npz"
    with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return list(map(_nested, _restored(copy)))
    episodes = _read(path, count, infos)
    if count >= CACHED_EPISODES:
        with contextlib.suppress(OSError):  # that costs only time
            _keep(episodes, copy)
    return list(map(_nested, episodes))


def _read(path: Path, count: int, infos: Collection[str]) -> list[Arrays]:
    types: dict[str, tuple[Any, np.dtype, Any]] = {}  # by path: in the file, in NumPy and in memory

    def members(group: Any, prefix: str) -> Iterator[tuple[str, np.ndarray]]:
        names: list[bytes] = []
        group.links.iterate(names.append)
        for name in names if prefix else [*COLUMNS, *{b"infos"} & {*names}]:
            own = prefix + name.decode()
            if prefix == "infos/" and name.decode() not in infos:
                yield own, np.empty(0)
            elif isinstance(node := h5py.h5o.open(group, name), h5py.h5g.GroupID):
                yield from members(node, f"{own}/")
            else:
                if own not in types or types[own][0] != node.get_type():
                    types[own] = node.get_type(), node.dtype, h5py.h5t.py_create(node.dtype)
                node.read(h5py.h5s.ALL, h5py.h5s.ALL, array := np.empty(node.shape, types[own][1]), types[own][2])
                yield own, array

    # Nothing but the episodes' names is read twice, so HDF5's caches would only cost time.
    with h5py.File(path, "r", rdcc_nbytes=0) as file:
        cache = file.id.get_mdc_config()
        cache.set_initial_size = True
        cache.initial_size = cache.min_size = cache.max_size = min(2**17 + 64 * count, 2**27)
        file.id.set_mdc_config(cache)
        return [dict(members(h5py.h5g.open(file.id, b"episode_%d" % number), "")) for number in range(count)]


def _nested(arrays: Arrays) -> dict[str, Any]:
    episode: dict[str, Any] = {}
    for path, array in arrays.items():
        *parents, name = path.split("/")
        node = episode
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = array
    return episode


def _keep(episodes: list[Arrays], copy: Path) -> None:
    """If all have the same columns. The copies that were used longest ago make room."""
    layouts = {tuple((path, each.dtype, each.ndim, each.shape[1:]) for path, each in own.items()) for own in episodes}
    size = sum(array.nbytes for own in episodes for array in own.values())
    if (
        len(layouts) > 1
        or size > CACHE_BYTES
        or any(each.dtype.hasobject or not each.ndim for each in episodes[0].values())
    ):
        return
    made_cache_folder()
    copy.parent.mkdir(0o700, exist_ok=True)
    for other in sorted(copy.parent.iterdir(), key=lambda path: -path.stat().st_mtime):
        if (size := size + other.stat().st_size) > CACHE_BYTES:
            other.unlink()
    paths = list(episodes[0])
    lengths = [[len(own[path]) for own in episodes] for path in paths]
    with tempfile.NamedTemporaryFile(dir=copy.parent, delete_on_close=False) as draft:
        np.savez(draft, paths, lengths, *(np.concatenate([own[path] for own in episodes]) for path in paths))
        draft.close()
        Path(draft.name).replace(copy)


def _restored(copy: Path) -> list[Arrays]:
    with np.load(copy, allow_pickle=False) as archive:
        paths, lengths, *columns = archive.values()
    copy.touch()
    pieces = [
        [column[start:end] for start, end in itertools.pairwise([0, *own.cumsum().tolist()])]
        for column, own in zip(columns, lengths, strict=True)
    ]
    names = paths.tolist()
    return [dict(zip(names, own, strict=True)) for own in zip(*pieces, strict=True)]
