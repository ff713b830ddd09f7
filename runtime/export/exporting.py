"""Checks the request, converts the policy's program, and describes the file."""

import json
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from offrl.data.errors import OffrlError, unknown
from offrl.runtime import files
from offrl.runtime.export.program import Program, Shapes, program_of
from offrl.runtime.policy import Policy

FORMATS = ("onnx", "stablehlo")
PLATFORMS = ("cpu", "cuda", "tpu")


def export(
    policy: Policy, path: str | os.PathLike[str], format: str = "onnx", *, masks: bool | None = None
) -> dict[str, Any]:
    """Writes a policy in its acting mode, and returns the description of the file's inputs and outputs.

    Args:
        format: "onnx", whose metadata holds the description; or "stablehlo", for `jax.export.deserialize`, with the
            description beside it in `<path>.json`.
        masks: whether the file takes the allowed actions. By default it does if the policy's table had them.
    """
    if not isinstance(policy, Policy):
        raise OffrlError(f"Expected a policy, not {type(policy).__name__}; open a saved one with offrl.load_policy.")
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    if masks and policy.action_space.kind != "discrete":
        raise OffrlError("masks are for discrete actions, and this policy's are continuous; drop them.")
    if (path := Path(path).expanduser()).is_dir():
        raise OffrlError(f"{path} is a folder; name a file in it.")
    with jax.default_matmul_precision("float32"):  # wherever the file runs
        program = program_of(policy, bool(policy.schema and policy.schema.allowed) if masks is None else masks)
    description = _describe(policy, program)
    if format == "onnx":
        from offrl.runtime.export.onnx.model import to_onnx

        content = to_onnx(program, description)
    else:
        named = jax.jit(jax.vmap(lambda *arrays: dict(zip(program.outputs, program.one_row(*arrays), strict=True))))
        content = bytes(jax.export.export(named, platforms=PLATFORMS)(*program.batch_shapes()).serialize())
    path.parent.mkdir(parents=True, exist_ok=True)
    if format == "stablehlo":
        files.write_json(path.with_name(f"{path.name}.json"), description)
    files.write_bytes(path, content)
    return description


def _describe(policy: Policy, program: Program) -> dict[str, Any]:
    def listed(shapes: Shapes) -> dict[str, Any]:
        return {name: {"type": np.dtype(row.dtype).name, "shape": [None, *row.shape]} for name, row in shapes.items()}

    schema, fields = policy.schema, policy.actor.blueprint.codec.fields
    description = {
        "algorithm": policy.algorithm,
        "mode": policy.mode,
        "inputs": listed(program.inputs),
        "outputs": listed(program.outputs),
        "columns": [each.name for each in schema.numbers] if schema else fields[0].columns,
        "categories": program.categories,
        "action_columns": schema.actions if schema else (),
        "action_labels": getattr(policy.action_space, "labels", None),
    }
    return dict(json.loads(json.dumps(description)))
