"""Lists the algorithms. `offrl algos NAME` shows one's settings, presets and file."""

import dataclasses
from typing import Any

from absl import flags

from offrl.commands import shared


def define(options: flags.FlagValues) -> None:
    """It has no flags of its own."""


def accepts(word: str, rest: list[str]) -> bool:
    return len(rest) == 1 and not word.startswith("-")


def run(options: flags.FlagValues, rest: list[str]) -> list[dict[str, Any]]:
    from offrl.algos import registry

    return (
        [_details(rest[0], kind) for kind in registry.kinds(rest[0])] if rest else list(map(_entry, registry.names()))
    )


def _entry(name: str) -> dict[str, Any]:
    from offrl.algos import registry

    return {"name": name, "action_kinds": registry.kinds(name), "paper": registry.paper(name)}


def _details(name: str, kind: str) -> dict[str, Any]:
    from offrl.algos import registry
    from offrl.algos.settings import is_traced

    algorithm = registry.resolve(name, kind)
    config = registry.make_config(algorithm)
    settings = {
        field.name: {"default": getattr(config, field.name), "sweepable": is_traced(field), **field.metadata}
        for field in dataclasses.fields(config)
    }
    for setting in settings.values():
        del setting["pytree_node"]
    about = {"name": name, "action_kinds": [kind], "paper": algorithm.paper, "file": algorithm.module.__file__}
    return about | {"settings": settings, "presets": dict(algorithm.presets)}


def describe(entries: list[dict[str, Any]]) -> str:
    if "settings" not in entries[0]:
        return shared.table((entry["name"], ", ".join(entry["action_kinds"]), entry["paper"]) for entry in entries)
    kinds_by_page: dict[str, list[str]] = {}
    for entry in entries:
        kinds_by_page.setdefault(_page(entry), []).extend(entry["action_kinds"])
    return "\n\n".join(f"For {' and '.join(kinds)} actions: {page}" for page, kinds in kinds_by_page.items())


def _page(entry: dict[str, Any]) -> str:
    rows = [("setting", "default", "sweep", "")]
    for name, setting in entry["settings"].items():
        choices = f" ({', '.join(setting['within'])})" if isinstance(setting["within"], tuple) else ""
        rows.append((name, setting["default"], "yes" if setting["sweepable"] else "", setting["doc"] + choices))
    presets = [
        f"--preset={name}: {', '.join(f'{key}={value}' for key, value in values.items())}"
        for name, values in entry["presets"].items()
    ]
    return "\n\n".join(filter(None, [f"{entry['paper']}\n{entry['file']}", shared.table(rows), "\n".join(presets)]))
