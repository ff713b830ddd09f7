"""A program as an ONNX model, with text going in and labels coming out."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
import onnxruntime
from onnx import helper

from offrl.data.errors import OffrlError
from offrl.runtime.export.onnx.graph import Graph, Tensor, element_type
from offrl.runtime.export.onnx.rules import RULES
from offrl.runtime.export.program import ACTION, Program

OPSETS = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", 2)]
METADATA = "offrl"
CHECKED_ROWS, TOLERANCE = 7, 1e-4


def is_export(path: Path) -> bool:
    return any(entry.key == METADATA for entry in onnx.load_from_string(path.read_bytes()).metadata_props)


def to_onnx(program: Program, description: dict[str, Any]) -> bytes:
    """Also notes in `description` the types that text and labels change."""
    labels = None if description["action_labels"] is None else np.array(description["action_labels"])
    try:
        model = translate(program, labels)
        check(model, program, labels)
    except Exception as error:  # the runtime has no common kind of error
        raise OffrlError(
            f"This {description['algorithm']} policy, in the mode {description['mode']}, does not convert to ONNX "
            f"({str(error).partition('\n')[0][:200]}); choose the format stablehlo."
        ) from error
    for name in program.categories:
        description["inputs"][name]["type"] = "string"
    if labels is not None:
        description["outputs"][ACTION]["type"] = "string" if labels.dtype.kind == "U" else labels.dtype.name
    helper.set_model_props(model, {METADATA: json.dumps(description)})
    return bytes(model.SerializeToString())


def translate(program: Program, labels: np.ndarray | None = None) -> onnx.ModelProto:
    batches = program.batch_shapes()
    inputs = [Tensor(name, each.shape, each.dtype) for name, each in zip(program.inputs, batches, strict=True)]
    graph = Graph(RULES, batches[0].shape[0], inputs[0])
    coded = [_coded(graph, each, program.categories.get(each.name)) for each in inputs]
    results = dict(zip(program.outputs, graph.call(jax.vmap(program.one_row), *coded), strict=True))
    types = {name: row.dtype for name, row in (program.inputs | program.outputs).items()}
    types |= dict.fromkeys(program.categories, object)
    if labels is not None:
        labels = labels.astype(object) if labels.dtype.kind == "U" else labels
        results[ACTION], types[ACTION] = graph.node("Gather", labels, results[ACTION]), labels.dtype
    graph.nodes += [helper.make_node("Identity", [graph.name(value)], [name]) for name, value in results.items()]
    taken, given = (
        [helper.make_tensor_value_info(name, element_type(types[name]), ["batch", *row.shape]) for name, row in rows]
        for rows in (program.inputs.items(), program.outputs.items())
    )
    whole = helper.make_graph(graph.nodes, "policy", taken, given, list(graph.constants.values()))
    return helper.make_model_gen_version(whole, opset_imports=OPSETS, producer_name="offrl")


def _coded(graph: Graph, given: Tensor, texts: Sequence[str] | None) -> Tensor:
    """Text that the log never had, or an empty one, gets the code 0."""
    if texts is None:
        return given
    table: dict[str, Any] = {"keys_strings": ["", *texts], "values_int64s": range(len(texts) + 1), "default_int64": 0}
    codes = graph.node("LabelEncoder", given, domain="ai.onnx.ml", **table)
    return Tensor(graph.cast(codes, given.dtype), given.shape, given.dtype)


def check(model: onnx.ModelProto, program: Program, labels: np.ndarray | None) -> None:
    """A file that acts otherwise than the program is never written."""
    onnx.checker.check_model(model)
    rng = np.random.default_rng(0)
    inputs = {name: _example(rng, row) for name, row in program.inputs.items()}
    inputs |= {name: rng.integers(len(texts) + 1, size=CHECKED_ROWS) for name, texts in program.categories.items()}
    expected = jax.device_get(jax.jit(jax.vmap(program.one_row))(*inputs.values()))
    inputs |= {name: np.array(["", *texts], object)[inputs[name]] for name, texts in program.categories.items()}
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    for name, found, right in zip(program.outputs, session.run(None, inputs), expected, strict=True):
        if name == ACTION and labels is not None:
            same = found.tolist() == labels[right].tolist()
        else:
            slack = TOLERANCE * (1 + np.abs(right).max(initial=0, where=np.isfinite(right)))
            same = found.shape == right.shape and np.allclose(found, right, TOLERANCE, slack)
        if not same:
            raise ValueError(f"its output {name} differs from the policy's")


def _example(rng: np.random.Generator, row: jax.ShapeDtypeStruct) -> np.ndarray:
    """Pixels and seeds span their type. Flags and counters are 0 or 1, and a row of them starts with 1."""
    shape = (CHECKED_ROWS, *row.shape)
    if row.dtype.kind == "u":
        return rng.integers(np.iinfo(row.dtype).max, size=shape, dtype=row.dtype)
    if row.dtype.kind == "f":
        return rng.random(shape).astype(row.dtype)
    flags = rng.integers(2, size=shape).astype(row.dtype)
    flags[..., :1] = 1
    return flags
