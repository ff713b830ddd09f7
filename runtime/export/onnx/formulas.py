"""Primitives that ONNX lacks, in terms of those that it has."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry_prng_impl
from numpy.polynomial import Chebyshev, chebyshev
from scipy import special

# Threefry-2x32 (Salmon, Moraes, Dror and Shaw, 2011)
ROTATIONS, KEY_PARITY = ((13, 15, 26, 6), (17, 29, 16, 24)), 0x1BD11BDA
SERIES_DEGREE = 24  # leaves an error below float32's rounding


def threefry2x32(first_key: Array, second_key: Array, left: Array, right: Array) -> tuple[Array, Array]:
    keys = first_key, second_key, first_key ^ second_key ^ np.uint32(KEY_PARITY)
    left, right = left + keys[0], right + keys[1]
    for block in range(1, 6):
        for bits in ROTATIONS[(block - 1) % 2]:
            left += right
            right = (right << bits | right >> 32 - bits) ^ left
        left, right = left + keys[block % 3], right + keys[(block + 1) % 3] + block
    return left, right


def _for_each_key(function: Callable[..., Array], keys: Array, *others: Array) -> Array:
    shape = jnp.broadcast_shapes(keys.shape, *(each.shape for each in others))
    for _ in shape:
        function = jax.vmap(function)
    words = jnp.broadcast_to(jax.random.key_data(keys), (*shape, 2))
    return function(words, *(jnp.broadcast_to(each, shape) for each in others))


def _as_keys(words: Array) -> Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def bitcast(x: Array, new_dtype: Any) -> Array:
    """ONNX's own needs opset 26, which few runtimes have."""
    if x.dtype.itemsize != 4 or np.dtype(new_dtype).itemsize != 4:
        raise NotImplementedError(f"it reads the bits of {x.dtype} as {new_dtype}")
    bits = _bits_of(x) if x.dtype == np.float32 else x.astype(np.uint32)
    return _float_of(bits) if new_dtype == np.float32 else bits.astype(new_dtype)


def _float_of(bits: Array) -> Array:
    sign, exponent, fraction = (part.astype(np.float32) for part in (bits >> 31, bits >> 23 & 0xFF, bits & 0x7FFFFF))
    return (1 - 2 * sign) * 2 ** (jnp.maximum(exponent, 1) - 127) * ((exponent > 0) + fraction * 2**-23)


def _bits_of(x: Array) -> Array:
    size, nearest = jnp.abs(x), jnp.log2(jnp.abs(x)).round()
    exponent = (nearest - (size < 2**nearest)).clip(-126, 127)
    significand = (jnp.minimum(size / 2**exponent, 2) * 2**23).astype(np.uint32)
    return ((x < 0) | (1 / x < 0)).astype(np.uint32) << 31 | ((exponent + 126).astype(np.uint32) << 23) + significand


def shift_right_arithmetic(x: Array, bits: Array) -> Array:
    return jnp.where(x < 0, ~lax.shift_right_logical(~x, bits), lax.shift_right_logical(x, bits))


def _series(function: Callable[[np.ndarray], np.ndarray], end: float, x: Array) -> Array:
    """A smooth function on [0, end], by its Chebyshev series."""
    return chebyshev.chebval(2 / end * x - 1, Chebyshev.interpolate(function, SERIES_DEGREE, (0, end)).coef)


def erf_inv(x: Array) -> Array:
    def ratio(tails: np.ndarray) -> np.ndarray:
        x = np.sqrt(-np.expm1(-(tails**2)))
        return special.erfinv(x) / x

    tails = jnp.sqrt(jnp.maximum(-jnp.log((1 - x) * (1 + x)), 0))  # at most 4 for a float32 below 1
    return x * jnp.where(jnp.abs(x) == 1, jnp.inf, _series(ratio, 4, tails))


def erfc(x: Array) -> Array:
    """1 - erf(x) would round the tail to 0."""
    t = 2 / (2 + jnp.abs(x))
    tail = jnp.exp(-x * x) * t * _series(lambda t: special.erfcx(2 / t - 2) / t, 1, t)
    return jnp.where(x < 0, 2 - tail, tail)


def log1p(x: Array, **_: Any) -> Array:
    return jnp.where(jnp.abs(x) < 1e-2, x * (1 - x * (1 / 2 - x / 3)), jnp.log(1 + x))


def integer_pow(x: Array, y: int) -> Array:
    product = functools.reduce(lax.mul, [x] * abs(y)) if y else jnp.ones_like(x)
    return 1 / product if y < 0 else product


def pool(
    combine: Callable[[Array, Array], Array],
    neutral: float,
    x: Array,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
) -> Array:
    x = lax.pad(x, x.dtype.type(neutral), [(*ends, gap - 1) for ends, gap in zip(padding, base_dilation, strict=True)])
    starts = [range(0, size * gap, gap) for size, gap in zip(window_dimensions, window_dilation, strict=True)]

    def shifted(start: tuple[int, ...]) -> Array:
        ends = [size - all_[-1] + own for size, all_, own in zip(x.shape, starts, start, strict=True)]
        return lax.slice(x, start, ends, window_strides)

    return functools.reduce(combine, map(shifted, itertools.product(*starts)))


def cumulative(combine: Callable[[Array, Array], Array], x: Array, axis: int, reverse: bool) -> Array:
    return lax.associative_scan(combine, x, reverse, axis)


FORMULAS: dict[str, Callable[..., Any]] = {
    "threefry2x32": threefry2x32,
    "random_bits": lambda keys, bit_width, shape, **_: _for_each_key(
        lambda key: threefry_prng_impl.random_bits(key, bit_width, shape), keys
    ),
    "random_split": lambda keys, shape, **_: _as_keys(
        _for_each_key(lambda key: threefry_prng_impl.split(key, shape), keys)
    ),
    "random_fold_in": lambda keys, data: _as_keys(_for_each_key(threefry_prng_impl.fold_in, keys, data)),
    "bitcast_convert_type": bitcast,
    "shift_right_arithmetic": shift_right_arithmetic,
    "erf_inv": erf_inv,
    "erfc": erfc,
    "log1p": log1p,
    "expm1": lambda x, **_: jnp.tanh(x / 2) * (jnp.exp(x) + 1),
    "exp2": lambda x, **_: jnp.exp(x * np.log(2)),
    "log2": lambda x, **_: jnp.log(x) / np.log(2),
    "cbrt": lambda x, **_: jnp.sign(x) * jnp.abs(x) ** (1 / 3),
    "rsqrt": lambda x, **_: 1 / jnp.sqrt(x),
    "square": lambda x: x * x,
    "one_minus_square": lambda x, **_: (1 - x) * (1 + x),
    "polynomial": lambda x, *terms, **_: functools.reduce(lambda higher, term: higher * x + term, reversed(terms)),
    **dict.fromkeys(("fma", "fmuladd"), lambda x, y, z: x * y + z),
    **dict.fromkeys(("copy", "device_put", "name", "optimization_barrier", "stop_gradient"), lambda *same, **_: same),
    "integer_pow": integer_pow,
    "atan2": lambda y, x: jnp.where((y == 0) & (x <= 0), np.pi * (x < 0), 2 * jnp.arctan(y / (jnp.hypot(x, y) + x))),
    "ne": lambda x, y: ~(x == y),
    "is_finite": lambda x: jnp.abs(x) < jnp.inf,
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "cumprod": functools.partial(cumulative, lax.mul),
    "cumlogsumexp": functools.partial(cumulative, jnp.logaddexp),
    "cummax": functools.partial(cumulative, lax.max),
    "cummin": functools.partial(cumulative, lax.min),
    "reduce_window_sum": functools.partial(pool, lax.add, 0),
    "reduce_window_max": functools.partial(pool, lax.max, -np.inf),
    "reduce_window_min": functools.partial(pool, lax.min, np.inf),
    "split": lambda x, sizes, axis: [
        lax.slice_in_dim(x, end - size, end, axis=axis)
        for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)
    ],
    "stack": lambda *parts, axis: lax.concatenate([lax.expand_dims(part, [axis]) for part in parts], axis),
    "unstack": lambda x, axis: [lax.index_in_dim(x, index, axis, False) for index in range(x.shape[axis])],
}
