"""What changes when `jax.distributed` joins several processes. Each runs the same program, and the first writes."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np


def several() -> bool:
    return jax.process_count() > 1


def leads() -> bool:
    return jax.process_index() == 0


def put(tree: Any, sharding: jax.sharding.Sharding) -> Any:
    """`jax.device_put` of what every process holds, without sending it around to compare."""
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)

    def put_leaf(leaf: Any) -> jax.Array:
        leaf = (
            leaf
            if isinstance(leaf, jax.Array)
            else np.asarray(leaf, jax.dtypes.canonicalize_dtype(np.result_type(leaf)))
        )
        return jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__)

    return jax.tree.map(put_leaf, tree)


def whole(array: Any) -> np.ndarray:
    """A copy on this host. If other processes hold parts of it, they must all be asking for it too."""
    if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
        from jax.experimental import multihost_utils

        array = multihost_utils.process_allgather(array, tiled=True)
    return np.array(array)


def from_each(value: Any) -> np.ndarray:
    """Every process's array, stacked, bit for bit."""
    array = np.ascontiguousarray(value)
    if not several():
        return array[None]
    from jax.experimental import multihost_utils

    return np.asarray(multihost_utils.process_allgather(array.view(np.uint8))).view(array.dtype)


def connect() -> None:
    """The first exchange gives up after half a minute, so it comes before anything that one process may be slow at."""
    from_each(0)


def in_background[T](function: Callable[..., T], *arguments: Any) -> Future[T]:
    """On a thread of its own, so that the host can go on feeding the devices."""
    thread = ThreadPoolExecutor(1)
    future = thread.submit(function, *arguments)
    thread.shutdown(wait=False)
    return future
