"""Refuses a setting that would change nothing, since whoever gave it expects it to."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from offrl.algos.config import is_traced
from offrl.data.errors import OffrlError
from offrl.runtime.blueprint import CODEC_SETTINGS, Blueprint
from offrl.runtime.programs import PARTS, Program

READ_BY_RUNTIME = (*CODEC_SETTINGS, "batch_size", "precision")


def check_encoder(blueprint: Blueprint) -> None:
    """Also where a preset chose it."""
    encoder, fields = getattr(blueprint.config, "encoder", "auto"), blueprint.codec.fields
    if encoder != "auto" and not any(field.kind == "image" for field in fields):
        raise OffrlError(
            f"The encoder {encoder!r} takes images, and the observations are {'; '.join(map(str, fields))}. An image "
            "is one uint8 frame of two or three axes, which frame_stack then stacks; give those, or drop the encoder."
        )


def check_settings(program: Program, replaced: Mapping[str, Any]) -> None:
    """`replaced` has another value for each setting that the user changed or swept."""
    for field in dataclasses.fields(program.config):
        given = field.name in replaced and "doc" in field.metadata and field.name not in READ_BY_RUNTIME
        if given and not _matters(program, field, replaced[field.name]):
            raise OffrlError(
                f"The setting {field.name} ({field.metadata['doc']}) has no effect on {program.algorithm.name} with "
                "this data and its other settings; drop it, or set what turns it on."
            )


def _matters(program: Program, field: dataclasses.Field[Any], replaced: Any) -> bool:
    choices, algorithm = field.metadata["within"], program.algorithm
    values = choices if isinstance(choices, tuple) and isinstance(replaced, str) else [replaced]
    configs = [dataclasses.replace(program.config, **{field.name: value}) for value in values]
    if any(algorithm.sampling(config) != algorithm.sampling(program.config) for config in configs):
        return True
    others = [dataclasses.replace(program, config=config) for config in configs if config != program.config]
    for part in PARTS:
        if is_traced(field) and None not in (replaced, getattr(program.config, field.name)):
            if field.name in program.reads(part):
                return True
        elif any(other.digest(part) != program.digest(part) for other in others):
            return True
    # Code that cannot be traced may read anything.
    return any(program.trace(part) is None for part in ("update", "prepare"))
