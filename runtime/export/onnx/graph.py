"""Walks a jaxpr and writes an ONNX graph. Calls are inlined, and what no input affects is computed at once."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params
from onnx import helper, numpy_helper

CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"}


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A value that depends on the inputs. Its shape may hold the symbolic batch size."""

    name: str
    shape: tuple[Any, ...]
    dtype: Any


type Value = Tensor | Any  # or a constant array
# Of (graph, equation, *inputs, **parameters). It returns each output as a value, or as a node's name.
type Rule = Callable[..., Any]


def is_key(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


def element_type(dtype: Any) -> int:
    """A random key is one uint64, so that it has the same shape as in JAX."""
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(np.uint64 if is_key(dtype) else dtype)))


class Graph:
    def __init__(self, rules: Mapping[str, Rule], batch: Any, batched: Tensor):
        """`batch` is the symbolic size of the first axis of the input `batched`."""
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[tuple[Any, ...], onnx.TensorProto] = {}
        self._rules, self._batch, self._numbers = rules, batch, itertools.count()
        self._rows = self.node("Shape", batched, end=1)

    def node(self, op: str, *inputs: Value | str, outputs: int | None = None, **attributes: Any) -> Any:
        """The name of the new node's output, or a list of names if `outputs` is given."""
        names = [self.fresh_name() for _ in range(outputs or 1)]
        self.nodes.append(helper.make_node(op, [self.name(each) for each in inputs], names, **attributes))
        return names if outputs else names[0]

    def fresh_name(self) -> str:
        return f"offrl/{next(self._numbers)}"

    def name(self, value: Value | str) -> str:
        if isinstance(value, str | Tensor):
            return value if isinstance(value, str) else value.name
        if isinstance(value, jax.Array) and is_key(value.dtype):
            words = np.asarray(jax.random.key_data(value), np.uint64)
            value = words[..., 0] << np.uint64(32) | words[..., 1]
        array = np.asarray(value)
        if (content := (array.dtype, array.shape, array.tobytes())) not in self.constants:
            self.constants[content] = numpy_helper.from_array(array, self.fresh_name())
        return self.constants[content].name

    def cast(self, value: Value | str, dtype: Any) -> Any:
        return self.node("Cast", value, to=element_type(dtype))

    def sizes(self, sizes: Sequence[Any]) -> Any:
        """An int64 vector of sizes, each of which is linear in the batch size."""
        slopes = [size // self._batch if jax.export.is_symbolic_dim(size) else 0 for size in sizes]
        offsets = np.array([size - slope * self._batch for size, slope in zip(sizes, slopes, strict=True)], np.int64)
        if not any(slopes):
            return offsets
        return self.node("Add", self.node("Mul", self._rows, np.array(slopes, np.int64)), offsets)

    def reshape(self, value: Value | str, shape: Sequence[Any]) -> Any:
        return self.node("Reshape", value, self.sizes(shape), allowzero=1)

    def call(self, function: Callable[..., Any], *inputs: Value) -> list[Value]:
        """The flattened results of a JAX function."""
        traced = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in inputs))
        return self.inline(traced, *inputs)

    def inline(self, jaxpr: Any, *inputs: Value) -> list[Value]:
        known = dict(zip(jaxpr.constvars, jaxpr.consts, strict=True)) | dict(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> Value:
            dtype = atom.aval.dtype
            return np.asarray(atom.val, dtype) if isinstance(atom, Literal) else known[atom]

        for equation in jaxpr.eqns:
            results = self._translate(equation, [read(atom) for atom in equation.invars])
            for out, result in zip(equation.outvars, results if isinstance(results, list) else [results], strict=True):
                known[out] = Tensor(result, out.aval.shape, out.aval.dtype) if isinstance(result, str) else result
        return [read(atom) for atom in jaxpr.outvars]

    def subgraph(self, body: Callable[..., Sequence[Value]], *like: Value) -> onnx.GraphProto:
        """`body` takes inputs of these shapes and types, and may use any value of the enclosing graph."""
        inputs = [Tensor(self.fresh_name(), each.shape, each.dtype) for each in like]
        enclosing, self.nodes = self.nodes, []
        outputs = [Tensor(self.node("Identity", each), each.shape, each.dtype) for each in body(*inputs)]
        nodes, self.nodes = self.nodes, enclosing
        taken, given = (
            [helper.make_tensor_value_info(x.name, element_type(x.dtype), [None] * len(x.shape)) for x in side]
            for side in (inputs, outputs)
        )
        return helper.make_graph(nodes, self.fresh_name(), taken, given)

    def _translate(self, equation: JaxprEqn, inputs: list[Value]) -> Any:
        name = equation.primitive.name
        if name in CALLS:
            return self.inline(next(iter(jaxprs_in_params(equation.params))), *inputs)
        sizes = [size for out in equation.outvars for size in out.aval.shape]  # type: ignore[attr-defined]
        if not any(isinstance(each, Tensor) for each in inputs) and not any(map(jax.export.is_symbolic_dim, sizes)):
            results = equation.primitive.bind(*inputs, **equation.params)
            return list(results) if equation.primitive.multiple_results else results
        if name not in self._rules:
            raise NotImplementedError(f"it uses JAX's {name}")
        return self._rules[name](self, equation, *inputs, **equation.params)
