"""Moves pytrees between devices, the host and files."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from offrl.data.errors import OffrlError
from offrl.runtime.devices import hosts


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _as_key(data: Any) -> Any:
    return jax.random.wrap_key_data(data)


def to_host(tree: Any) -> Any:
    """A copy that outlives the donation of `tree`."""
    return jax.tree.map(
        lambda leaf: _as_key(hosts.whole(jax.random.key_data(leaf))) if _is_key(leaf) else hosts.whole(leaf),
        tree,
    )


def on_one_device(tree: Any) -> Any:
    """Of arrays that every device holds: the first device's own, not copied."""
    return jax.tree.map(lambda leaf: leaf.addressable_data(0), tree)


def stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: (jnp if _is_key(leaves[0]) else np).stack(leaves), *trees)


def member(tree: Any, index: int) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def shapes_of(tree: Any) -> Any:
    """Without the devices that hold the arrays."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def stacked_shapes(shapes: Any, members: int) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((members, *leaf.shape), leaf.dtype), shapes)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/") or "value"


def paths(tree: Any) -> list[str]:
    return [_name(path) for path, _ in jax.tree.leaves_with_path(tree)]


def to_arrays(tree: Any) -> dict[str, np.ndarray]:
    """The leaves by their paths. Empty ones are left out."""
    return {
        _name(path): np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
        if np.size(leaf)
    }


def from_arrays(template: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """The inverse of `to_arrays`, for a tree of the template's structure and shapes, or nested dicts if it is None."""
    if template is None:
        return traverse_util.unflatten_dict(dict(arrays), sep="/")

    def fill(path: Any, like: Any) -> Any:
        if not np.prod(like.shape):
            return np.zeros(like.shape, like.dtype)
        leaf = arrays.get(_name(path))
        leaf = _as_key(leaf) if leaf is not None and _is_key(like) else leaf
        if leaf is None or leaf.shape != like.shape:
            raise OffrlError(
                f"The saved arrays lack {_name(path)} of shape {like.shape}; use the code that saved them."
            )
        return leaf

    return jax.tree.map_with_path(fill, template)


def digest(arrays: Mapping[str, np.ndarray]) -> str:
    hashed = hashlib.sha256()
    for name in sorted(arrays):
        hashed.update(name.encode())
        hashed.update(np.ascontiguousarray(arrays[name]).reshape(-1).view(np.uint8).data)
    return hashed.hexdigest()


def close(first: Any, second: Any) -> bool:
    """Whether two trees have the same arrays, but for the rounding of another machine."""
    one, other = to_arrays(first), to_arrays(second)
    return one.keys() == other.keys() and all(
        array.shape == other[name].shape and np.allclose(array, other[name], 1e-4, 1e-6, equal_nan=True)
        for name, array in one.items()
    )
