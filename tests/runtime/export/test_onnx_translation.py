"""Each kind of primitive that a policy may use gives in ONNX what it gives in JAX, for batches of any size."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from offrl.runtime.export.program import Program

onnxruntime = pytest.importorskip("onnxruntime")
TABLE = np.arange(20, dtype=np.float32).reshape(5, 4)
KERNEL = np.linspace(-1, 1, 24, dtype=np.float32).reshape(2, 2, 2, 3)


def place(x):
    """From -3 to 8, so also outside an axis of 4, 5 or 6."""
    return (x[0, 0] * 3 + 2).astype(int).clip(-3, 8)


def halvings(x):
    return lax.while_loop(lambda s: jnp.abs(s[0]).max() > 0.1, lambda s: (s[0] / 2, s[1] + 1), (x, 0))


# Of a row of shape (4, 6), and a key.
FUNCTIONS = {
    "activations": lambda x, _: [f(x) for f in (nn.relu, nn.gelu, nn.silu, nn.elu, nn.softplus, nn.softmax, jnp.tanh)],
    "special": lambda x, _: [jax.scipy.special.log_ndtr(4 * x), lax.erf_inv(jnp.tanh(x)), jnp.arctan2(x, x[::-1])],
    "small": lambda x, _: [1e6 * jnp.log1p(1e-6 * x), 1e6 * jnp.expm1(1e-6 * x), jnp.exp2(x), x**-2, abs(x) ** 0.3],
    "rounding": lambda x, _: [jnp.round(x), lax.round(x), x % 0.7, (9 * x).astype(int) // 4, (9 * x).astype(int) % 4],
    "flags": lambda x, _: [(x > 0).any(0), (x > -1).all(1), (x > 0).argmax(1), jnp.where(x > 0, x < 1, x < -1)],
    "bits": lambda x, _: [jnp.signbit(0 * x), (x.view(np.int32) >> 3) % 999, (x.view(np.uint32) ^ 2**22).view(x.dtype)],
    "gaps": lambda x, _: [jnp.nan_to_num(jnp.log(x)), jnp.isfinite(1 / nn.relu(x))],
    "sums": lambda x, _: [x.prod(0), x.std(), x.argmin(0), lax.cumsum(x, 1, True), x.cumprod(1), lax.cummax(x, 1)],
    "shapes": lambda x, _: [x.T.ravel(), x[::2, ::-1], jnp.tile(x, (2, 1)), jnp.roll(x, 2, 1), *jnp.unstack(x)],
    "padding": lambda x, _: [jnp.pad(x, 1), lax.pad(x, 7.0, [(1, -1, 2), (0, 2, 1)])],
    "products": lambda x, _: [TABLE @ x, x @ x.T, jnp.einsum("ij,ij->j", x, x), jnp.outer(x[0], x[1])],
    "order": lambda x, _: [jnp.sort(x, 0), jnp.argsort(x.round(), 1), *lax.top_k(x, 2), jnp.median(x)],
    "reading": lambda x, _: [x[place(x)], x[:, place(x)], jnp.take(TABLE, place(x), 0, fill_value=-1), x[[0, 3], 2:]],
    "windows": lambda x, _: [lax.dynamic_slice(x, (1, place(x)), (2, 3)), jnp.take_along_axis(x, x.argsort(), 1)],
    "writing": lambda x, _: [x.at[place(x)].set(1), x.at[:, [1, 1]].add(x[:, :2]), x.at[1:3].max(0)],
    "updating": lambda x, _: [lax.dynamic_update_slice(x, x[:2, :2], at) for at in [(1, 5), (place(x), 0)]],
    "images": lambda x, _: [
        lax.conv_general_dilated(
            x.reshape(1, 4, 3, 2), KERNEL, (2, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        ),
        nn.max_pool(x[..., None], (2, 3), (2, 2), "SAME"),
        nn.avg_pool(x[..., None], (2, 2)),
    ],
    "scan": lambda x, _: lax.scan(lambda c, row: (c / 2 + row, c.sum()), jnp.ones(6), x, reverse=True),
    "while": lambda x, _: halvings(x),
    "branches": lambda x, _: [lax.switch(place(x), [jnp.sin, jnp.cos, jnp.abs], x), jax.checkpoint(jnp.sin)(x)],
    "gradient": lambda x, _: [jax.grad(lambda x: jnp.tanh(TABLE @ x).max() + x[1:, 2].sum())(x)],
    "draws": lambda x, key: [
        jax.random.normal(jax.random.split(key, 3)[1], (50,)),
        jax.random.uniform(jax.random.fold_in(key, 3)),
        jax.random.categorical(key, x),
        jax.random.randint(key, (3,), 0, 7),
        jax.random.permutation(key, 5),
    ],
}


def program_of(function):
    def one_row(x, seed):
        return list(function(x, jax.random.wrap_key_data(seed)))

    inputs = {"x": jax.ShapeDtypeStruct((4, 6), np.float32), "seed": jax.ShapeDtypeStruct((2,), np.uint32)}
    outputs = {f"output_{index}": each for index, each in enumerate(jax.eval_shape(one_row, *inputs.values()))}
    return Program(one_row, inputs, outputs, {})


@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_agree(name):
    from offrl.runtime.export.onnx.model import translate

    program, rng = program_of(FUNCTIONS[name]), np.random.default_rng(0)
    session = onnxruntime.InferenceSession(translate(program).SerializeToString())
    x, seed = rng.normal(size=(33, 4, 6)).astype(np.float32), rng.integers(2**32, size=(33, 2), dtype=np.uint32)
    expected = jax.jit(jax.vmap(program.one_row))(x, seed)
    for rows in (1, 33):
        for found, right in zip(session.run(None, {"x": x[:rows], "seed": seed[:rows]}), expected, strict=True):
            np.testing.assert_allclose(found, np.asarray(right)[:rows], 2e-5, 1e-5, strict=True)


def test_a_file_that_acts_otherwise_is_refused(monkeypatch):
    from offrl.runtime.export.onnx import model, rules

    about = {"algorithm": "mine", "mode": "greedy", "action_labels": None}
    with pytest.raises(ValueError, match=r"uses JAX's lgamma.*stablehlo"):
        model.to_onnx(program_of(lambda x, _: [lax.lgamma(x)]), about)
    monkeypatch.setitem(rules.RULES, "sin", rules.RULES["cos"])
    with pytest.raises(ValueError, match="output_0 differs"):
        model.to_onnx(program_of(lambda x, _: [jnp.sin(x)]), about)
