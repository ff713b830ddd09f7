"""Control flow. Under `vmap`, a branch that depends on a row has already become a selection."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from offrl.runtime.export.onnx.graph import Graph, Rule, Tensor, Value


def _scan(graph: Graph, equation: JaxprEqn, *inputs: Value, jaxpr: Any, length: int, reverse: bool, **_: Any) -> Any:
    """Unrolled, since a policy's scans are short. The steps share their weights."""
    # Only what is scanned over, or stacked, has one more axis outside the body than inside.
    scanned = sum(len(each.shape) != own.aval.ndim for each, own in zip(inputs, jaxpr.invars, strict=True))
    carried = sum(out.aval.ndim == own.aval.ndim for out, own in zip(equation.outvars, jaxpr.outvars, strict=True))  # type: ignore[attr-defined]
    fixed = len(inputs) - scanned - carried
    carry, stacked = list(inputs[fixed : fixed + carried]), {}
    for step in reversed(range(length)) if reverse else range(length):
        rows = [_row(graph, each, step) for each in inputs[fixed + carried :]]
        results = graph.inline(jaxpr, *inputs[:fixed], *carry, *rows)
        carry, stacked[step] = results[:carried], results[carried:]
    columns = zip(*(stacked[step] for step in range(length)), strict=True)
    return carry + [graph.call(lambda *rows: jnp.stack(rows), *column)[0] for column in columns]


def _row(graph: Graph, x: Value, index: int) -> Value:
    if not isinstance(x, Tensor):
        return x[index]
    return Tensor(graph.node("Gather", x, np.int64(index)), x.shape[1:], x.dtype)


def _while(
    graph: Graph, _: JaxprEqn, *inputs: Value, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int
) -> Any:
    """Goes on while any row does. The rows that have finished keep their values."""
    fixed, start = inputs[: cond_nconsts + body_nconsts], inputs[cond_nconsts + body_nconsts :]

    def unfinished(*values: Array) -> Array:
        return jaxpr_as_fun(cond_jaxpr)(*values[:cond_nconsts], *values[len(fixed) :])[0]

    def step(*values: Array) -> list[Array]:
        going, moved = unfinished(*values), jaxpr_as_fun(body_jaxpr)(*values[cond_nconsts:])
        carry = [
            lax.select(lax.broadcast_in_dim(going, new.shape, range(going.ndim)), new, old)
            for new, old in zip(moved, values[len(fixed) :], strict=True)
        ]
        return [unfinished(*values[: len(fixed)], *carry).any(), *carry]

    (going,) = graph.call(lambda *values: unfinished(*values).any(), *inputs)
    loop = graph.subgraph(lambda _, __, *carry: graph.call(step, *fixed, *carry), np.int64(0), going, *start)
    return graph.node("Loop", "", going, *start, body=loop, outputs=len(start))


def _cond(graph: Graph, _: JaxprEqn, index: Value, *inputs: Value, branches: Any, **options: Any) -> Any:
    if not isinstance(index, Tensor):
        return graph.inline(branches[int(index)], *inputs)
    results = [graph.inline(branch, *inputs) for branch in branches]
    return [graph.call(lax.select_n, index, *cases)[0] for cases in zip(*results, strict=True)]


LOOPS: dict[str, Rule] = {"scan": _scan, "while": _while, "cond": _cond}
