"""Keeps compiling cheap: options for XLA's compiler, and batches of few shapes."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from offrl.data.actions import ActionSpace

FOR_ROUNDS: dict[str, dict[str, Any]] = {
    # XLA keeps to 256-bit vectors even where the processor has wider ones.
    "cpu": {"xla_cpu_prefer_vector_width": 512},
    # Small networks leave a GPU waiting on one kernel after another, unless independent ones may overlap.
    "gpu": {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"},
}
# Quicker to compile, and the code runs a few percent slower.
FOR_RARE_CALLS: dict[str, dict[str, Any]] = {"cpu": {"xla_backend_optimization_level": 1}}
CHUNK_CELLS, CHUNK_ROWS = 2**22, (64, 8192)


def known(options: dict[str, dict[str, Any]], platform: str) -> dict[str, Any]:
    """This platform's options, less those that the installed XLA does not know."""
    return {name: value for name, value in options.get(platform, {}).items() if _is_known(name, value)}


def jit_quickly(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` for a function that takes longer to compile than all its calls do. No other jit may enclose it."""
    return jax.jit(function, compiler_options=known(FOR_RARE_CALLS, jax.default_backend()))


@functools.cache
def _is_known(option: str, value: Any) -> bool:
    try:
        jax.jit(lambda: jnp.zeros(()), compiler_options={option: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def in_chunks(
    function: Callable[[np.ndarray], Any], rows: np.ndarray, parts: Mapping[str, np.ndarray], space: ActionSpace
) -> Any:
    """`function` of all `rows`, whose width is that of the parts and actions. Padding keeps the shapes few."""
    width = sum(part[0].size for part in parts.values()) + space.size
    size = 2 ** int(np.ceil(np.log2(np.clip(min(CHUNK_CELLS / width, len(rows)), *CHUNK_ROWS))))
    answers = map(function, np.pad(rows, (0, -len(rows) % size), "edge").reshape(-1, size))
    return jax.tree.map(lambda *pieces: np.concatenate(pieces)[: len(rows)], *answers)
