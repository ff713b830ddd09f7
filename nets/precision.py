"""Matrix products in bfloat16, and the hardware on which they are the default."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import Array

PRECISIONS = ("auto", "float32", "bfloat16")
CPU_INFO = Path("/proc/cpuinfo")
FIRST_BFLOAT16_GPU = 8.0  # NVIDIA's compute capability


def resolved(precision: str) -> str:
    """The precision that a setting means on this machine."""
    if precision != "auto":
        return precision
    return "bfloat16" if _has_bfloat16_units() else "float32"


@functools.cache
def _has_bfloat16_units() -> bool:
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return CPU_INFO.exists() and "avx512_bf16" in CPU_INFO.read_text()
    # A TPU rounds the operands of float32 products by itself.
    return "NVIDIA" in device.device_kind and float(device.compute_capability) >= FIRST_BFLOAT16_GPU


def _product(subscripts: str, left: Array, right: Array) -> Array:
    left, right = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
    return jnp.einsum(subscripts, left, right, preferred_element_type=jnp.float32)


@jax.custom_vjp
def bfloat16_matmul(inputs: Array, kernel: Array) -> Array:
    """`inputs @ kernel` with bfloat16 operands and float32 sums, in the backward pass too."""
    return _product("...i,io->...o", inputs, kernel)


def _forward(inputs: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    return bfloat16_matmul(inputs, kernel), (inputs, kernel)


def _backward(saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    inputs, kernel = saved
    return _product("...o,io->...i", cotangent, kernel), _product("...i,...o->io", inputs, cotangent)


bfloat16_matmul.defvjp(_forward, _backward)
