"""Options for XLA's compiler. Those that the installed one does not know are left out."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

FOR_ROUNDS: dict[str, dict[str, Any]] = {
    # XLA keeps to 256-bit vectors even where the processor has wider ones.
    "cpu": {"xla_cpu_prefer_vector_width": 512},
    # Small networks leave a GPU waiting on one kernel after another, unless independent ones may overlap.
    "gpu": {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"},
}
# Quicker to compile, and the code runs a few percent slower.
FOR_RARE_CALLS: dict[str, dict[str, Any]] = {"cpu": {"xla_backend_optimization_level": 1}}


def known(options: dict[str, dict[str, Any]], platform: str) -> dict[str, Any]:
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
