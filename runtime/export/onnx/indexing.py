"""Reads and writes at computed places, by the coordinates of each element."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from offrl.runtime.export.onnx.graph import Graph, Rule, Tensor, Value


def _coordinates(indices: Array, operand: Sequence[Any], shape: Sequence[Any], numbers: Any) -> tuple[Array, Array]:
    """Where in the operand each element of `shape` lies once its window is moved inside, and if it already was.

    `numbers` are a gather's or a scatter's dimension numbers, whose fields correspond in order.
    """
    window_axes, collapsed, indexed, operand_batch, indices_batch = numbers
    index_axes = [axis for axis in range(len(shape)) if axis not in window_axes]
    kept = [axis for axis in range(len(operand)) if axis not in (*collapsed, *operand_batch)]
    along = dict(zip(kept, window_axes, strict=True))
    along |= {axis: index_axes[own] for axis, own in zip(operand_batch, indices_batch, strict=True)}
    places = [
        lax.broadcasted_iota(np.int32, shape, along[axis]) if axis in along else jnp.zeros(shape, np.int32)
        for axis in range(len(operand))
    ]
    inside = jnp.ones(shape, bool)
    for column, axis in enumerate(indexed):
        start = lax.broadcast_in_dim(indices[..., column].astype(np.int32), shape, index_axes)
        moved = start.clip(0, operand[axis] - (shape[along[axis]] if axis in kept else 1))
        places[axis], inside = places[axis] + moved, inside & (moved == start)
    return jnp.stack(places, -1), inside


def _gather(graph: Graph, equation: JaxprEqn, x: Value, indices: Value, **options: Any) -> Any:
    shape, numbers = equation.outvars[0].aval.shape, options["dimension_numbers"]  # type: ignore[attr-defined]
    places, inside = graph.call(lambda indices: _coordinates(indices, x.shape, shape, numbers), indices)
    found = Tensor(graph.node("GatherND", x, graph.cast(places, np.int64)), shape, x.dtype)
    if options["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return found
    return graph.call(jnp.where, inside, found, np.asarray(options["fill_value"], x.dtype))


def _scatter(reduction: str) -> Rule:
    def rule(graph: Graph, _: JaxprEqn, x: Value, indices: Value, updates: Value, **options: Any) -> Any:
        def with_spare(x: Array, indices: Array) -> tuple[Array, Array]:
            """Dropped updates land in a spare place at the end of the last axis."""
            places, inside = _coordinates(indices, x.shape, updates.shape, options["dimension_numbers"])
            if options["mode"] != lax.GatherScatterMode.CLIP:
                places = jnp.where(inside[..., None], places, np.array([0] * (x.ndim - 1) + [-1]))
            return jnp.concatenate([x, x[..., :1]], -1), places

        padded, places = graph.call(with_spare, x, indices)
        written = graph.node("ScatterND", padded, graph.cast(places, np.int64), updates, reduction=reduction)
        return graph.call(lambda x: x[..., :-1], Tensor(written, padded.shape, x.dtype))

    return rule


def _dynamic_slice(graph: Graph, _: JaxprEqn, x: Value, *starts: Value, slice_sizes: Sequence[Any]) -> Any:
    found = x
    for axis, (start, size, whole) in enumerate(zip(starts, slice_sizes, x.shape, strict=True)):
        if size != whole:
            (places,) = graph.call(lambda start, n=size, last=whole - size: start.clip(0, last) + jnp.arange(n), start)
            found = graph.node("Gather", found, places, axis=axis)
    return found


def _dynamic_update_slice(graph: Graph, _: JaxprEqn, x: Value, update: Value, *starts: Value) -> Any:
    axes = tuple(range(len(starts)))
    numbers = lax.ScatterDimensionNumbers(axes, (), axes)
    return graph.call(
        lambda x, update, *starts: lax.scatter(x, jnp.stack(starts), update, numbers, mode="clip"), x, update, *starts
    )


INDEXING: dict[str, Rule] = {
    "gather": _gather,
    "scatter": _scatter("none"),
    **{f"scatter-{reduction}": _scatter(reduction) for reduction in ("add", "mul", "min", "max")},
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
}
