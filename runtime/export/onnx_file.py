"""A program as an ONNX model, through jax2onnx, with text going in and labels coming out."""

import json
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from offrl.data.actions import DiscreteActions
from offrl.data.errors import OffrlError
from offrl.runtime.export.program import ACTION, FIRST, Program
from offrl.runtime.policy import Policy

try:
    import jax2onnx
    import onnx
    import onnxruntime
    from onnx import helper, numpy_helper
except (ImportError, AttributeError) as error:
    raise OffrlError(
        f"ONNX export needs the extra onnx, which works on Python 3.11 with jax 0.10 ({error}); install it there and "
        "export the saved policy, or choose the format stablehlo."
    ) from None

OPSET, RANDOM_OPSET, LABELS_OPSET, LABELS_DOMAIN = 21, 26, 2, "ai.onnx.ml"
NEED_FIXED_SHAPES = {"random_bits", "scan", "while"}
CHECKED_ROWS, TOLERANCE = 7, 1e-4


def to_onnx(policy: Policy, program: Program, description: dict[str, Any]) -> bytes:
    """Also notes in `description` the types that labels change."""
    try:
        model = _converted(program, policy.algorithm)
        _check(model, program)
    except Exception as error:  # the converter and the runtime have no common kind of error
        raise OffrlError(
            f"This {policy.algorithm} policy, in the mode {policy.mode}, does not convert to ONNX "
            f"({str(error).splitlines()[0][:200]}); choose the format stablehlo."
        ) from error
    for name, texts in program.categories.items():
        _take_text(model, name, texts)
        description["inputs"][name]["type"] = "string"
    if isinstance(space := policy.action_space, DiscreteActions):
        labels = np.array(space.labels)
        _give_labels(model, labels)
        description["outputs"][ACTION]["type"] = "string" if labels.dtype.kind == "U" else labels.dtype.name
    helper.set_model_props(model, {"offrl": json.dumps(description)})
    onnx.checker.check_model(model)
    return bytes(model.SerializeToString())


def _converted(program: Program, name: str) -> Any:
    """The converter needs fixed shapes for memories, loops and random bits, so such a program runs row by row."""
    names: dict[str, Any] = {"model_name": name, "input_names": [*program.inputs], "output_names": [*program.outputs]}
    rows = list(program.inputs.values())
    if not (FIRST in program.inputs or _primitives(jax.make_jaxpr(program.one_row)(*rows).jaxpr) & NEED_FIXED_SHAPES):
        return jax2onnx.to_onnx(jax.vmap(program.one_row), program.batch_shapes(), opset=OPSET, **names)
    names |= {f"{side}_names": [f"row.{name}" for name in names[f"{side}_names"]] for side in ("input", "output")}
    model = jax2onnx.to_onnx(program.one_row, rows, opset=RANDOM_OPSET, prng_mode="threefry", **names)
    inputs, outputs = (
        [
            helper.make_tensor_value_info(name, inner.type.tensor_type.elem_type, ["batch", *row.shape])
            for (name, row), inner in zip(shapes.items(), own, strict=True)
        ]
        for shapes, own in ((program.inputs, model.graph.input), (program.outputs, model.graph.output))
    )
    scan = helper.make_node("Scan", [*program.inputs], [*program.outputs], body=model.graph, num_scan_inputs=len(rows))
    model.graph.CopyFrom(helper.make_graph([scan], name, inputs, outputs))
    return model


def _primitives(jaxpr: Any) -> set[str]:
    inner = (_primitives(each) for equation in jaxpr.eqns for each in jaxprs_in_params(equation.params))
    return {equation.primitive.name for equation in jaxpr.eqns}.union(*inner)


def _check(model: Any, program: Program) -> None:
    """A converted file that acts otherwise is never written."""
    rng = np.random.default_rng(0)
    inputs = {
        name: (
            rng.random((CHECKED_ROWS, *row.shape)) if row.dtype == np.float32 else np.ones((CHECKED_ROWS, *row.shape))
        ).astype(row.dtype)
        for name, row in program.inputs.items()
    }
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    expected = jax.jit(jax.vmap(program.one_row))(*inputs.values())
    for name, found, right in zip(program.outputs, session.run(None, inputs), expected, strict=True):
        if found.shape != right.shape or not np.allclose(
            found, right, TOLERANCE, TOLERANCE * (1 + np.abs(right).max())
        ):
            raise ValueError(f"its output {name} differs from the policy's")


def _rename(model: Any, old: str, new: str) -> None:
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]


def _take_text(model: Any, name: str, texts: tuple[str, ...]) -> None:
    """Text that the log never had, or an empty one, gets the code 0."""
    _rename(model, name, f"{name}.code")
    codes = {"keys_strings": ["", *texts], "values_int64s": range(len(texts) + 1), "default_int64": 0}
    model.graph.node.insert(0, helper.make_node("Cast", [f"{name}.wide"], [f"{name}.code"], to=onnx.TensorProto.INT32))
    model.graph.node.insert(
        0, helper.make_node("LabelEncoder", [name], [f"{name}.wide"], domain=LABELS_DOMAIN, **codes)
    )
    next(each for each in model.graph.input if each.name == name).type.tensor_type.elem_type = onnx.TensorProto.STRING
    if all(each.domain != LABELS_DOMAIN for each in model.opset_import):
        model.opset_import.append(helper.make_opsetid(LABELS_DOMAIN, LABELS_OPSET))


def _give_labels(model: Any, labels: np.ndarray) -> None:
    _rename(model, ACTION, "action.index")
    table = numpy_helper.from_array(labels.astype(object) if labels.dtype.kind == "U" else labels, "action.labels")
    model.graph.initializer.append(table)
    model.graph.node.append(helper.make_node("Gather", ["action.labels", "action.index"], [ACTION]))
    next(each for each in model.graph.output if each.name == ACTION).type.tensor_type.elem_type = table.data_type
