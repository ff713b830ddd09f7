"""The one table from (name, action kind) to an algorithm file and its overrides. Listing it imports no JAX."""

import importlib
import importlib.resources
import importlib.util
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offrl.data.arguments import settings_dict
from offrl.data.errors import OffrlError, unknown

if TYPE_CHECKING:
    from offrl.algos.interface import Algorithm

CONTINUOUS, DISCRETE, MIXED = "continuous", "discrete", "mixed"

TABLE: dict[tuple[str, str], tuple[str, dict[str, Any]]] = {
    ("airl", CONTINUOUS): ("imitation.airl", {}),
    ("airl", DISCRETE): ("imitation.airl", {}),
    ("auto", CONTINUOUS): ("continuous.auto", {}),
    ("auto", DISCRETE): ("discrete.auto", {}),
    ("auto", MIXED): ("continuous.mixed_auto", {}),
    ("awac", CONTINUOUS): ("continuous.awac", {}),
    ("awr", CONTINUOUS): ("continuous.awr", {}),
    ("bc", CONTINUOUS): ("imitation.bc", {}),
    ("bc", DISCRETE): ("imitation.bc", {}),
    ("bc", MIXED): ("imitation.bc", {}),
    ("bcq", DISCRETE): ("discrete.bcq", {}),
    ("bear", CONTINUOUS): ("continuous.bear", {}),
    ("brac_p", CONTINUOUS): ("continuous.brac", {"penalise_value": False}),
    ("brac_v", CONTINUOUS): ("continuous.brac", {}),
    ("c51", DISCRETE): ("discrete.c51", {}),
    ("cal_ql", CONTINUOUS): ("continuous.cal_ql", {}),
    ("certainty_equivalent", DISCRETE): ("exact.certainty_equivalent", {}),
    ("combo", CONTINUOUS): ("model_based.combo", {}),
    ("combo", DISCRETE): ("model_based.combo", {}),
    ("cql", CONTINUOUS): ("continuous.cql", {}),
    ("cql", DISCRETE): ("discrete.cql", {}),
    ("crl", CONTINUOUS): ("goals.crl", {}),
    ("crl", DISCRETE): ("goals.crl", {}),
    ("dagger", CONTINUOUS): ("imitation.dagger", {}),
    ("dagger", DISCRETE): ("imitation.dagger", {}),
    ("diffusion_ql", CONTINUOUS): ("generative.diffusion_ql", {}),
    ("dqn", DISCRETE): ("discrete.dqn", {}),
    ("dr_learner", DISCRETE): ("trees.dr_learner", {}),
    ("dt", CONTINUOUS): ("generative.dt", {}),
    ("dt", DISCRETE): ("generative.dt", {}),
    ("edac", CONTINUOUS): ("continuous.edac", {}),
    ("ensemble_dqn", DISCRETE): ("discrete.ensemble_dqn", {}),
    ("fqi", CONTINUOUS): ("trees.fqi", {}),
    ("fqi", DISCRETE): ("trees.fqi", {}),
    ("fql", CONTINUOUS): ("generative.fql", {}),
    ("gail", CONTINUOUS): ("imitation.gail", {}),
    ("gail", DISCRETE): ("imitation.gail", {"generator": "ppo"}),
    ("gcbc", CONTINUOUS): ("goals.gcbc", {}),
    ("gcbc", DISCRETE): ("goals.gcbc", {}),
    ("gciql", CONTINUOUS): ("goals.gciql", {}),
    ("gciql", DISCRETE): ("goals.gciql", {}),
    ("hiql", CONTINUOUS): ("goals.hiql", {}),
    ("hiql", DISCRETE): ("goals.hiql", {}),
    ("idql", CONTINUOUS): ("generative.idql", {}),
    ("iql", CONTINUOUS): ("continuous.iql", {}),
    ("iql", DISCRETE): ("continuous.iql", {}),
    ("iql", MIXED): ("continuous.iql", {}),
    ("lspi", DISCRETE): ("exact.lspi", {}),
    ("maple", CONTINUOUS): ("model_based.maple", {}),
    ("maple", DISCRETE): ("model_based.maple", {}),
    ("mobile", CONTINUOUS): ("model_based.mobile", {}),
    ("mobile", DISCRETE): ("model_based.mobile", {}),
    ("mopo", CONTINUOUS): ("model_based.mopo", {}),
    ("mopo", DISCRETE): ("model_based.mopo", {}),
    ("mpc", CONTINUOUS): ("model_based.mpc", {}),
    ("mpc", DISCRETE): ("model_based.mpc", {}),
    ("off_pac", CONTINUOUS): ("ope.off_pac", {}),
    ("off_pac", DISCRETE): ("ope.off_pac", {}),
    ("off_policy_pg", CONTINUOUS): ("ope.off_policy_pg", {}),
    ("off_policy_pg", DISCRETE): ("ope.off_policy_pg", {}),
    ("maxent_irl", DISCRETE): ("imitation.maxent_irl", {}),
    ("online_dqn", DISCRETE): ("discrete.online_dqn", {}),
    ("pcl", DISCRETE): ("discrete.pcl", {}),
    ("pcql", DISCRETE): ("exact.pcql", {}),
    ("pcvi", DISCRETE): ("exact.pcvi", {}),
    ("qr_dqn", DISCRETE): ("discrete.qr_dqn", {}),
    ("qt_opt", CONTINUOUS): ("continuous.qt_opt", {}),
    ("rebrac", CONTINUOUS): ("continuous.rebrac", {}),
    ("rem", DISCRETE): ("discrete.rem", {}),
    ("rlpd", CONTINUOUS): ("continuous.rlpd", {}),
    ("rule_list", CONTINUOUS): ("trees.rule_list", {}),
    ("rule_list", DISCRETE): ("trees.rule_list", {}),
    ("sac", CONTINUOUS): ("continuous.sac", {}),
    ("sac", DISCRETE): ("continuous.sac", {}),
    ("sac_lcb", CONTINUOUS): ("continuous.sac_lcb", {}),
    ("sac_n", CONTINUOUS): ("continuous.sac_n", {}),
    ("sarsa", CONTINUOUS): ("continuous.sarsa", {}),
    ("sarsa", DISCRETE): ("discrete.sarsa", {}),
    ("spibb", DISCRETE): ("exact.spibb", {}),
    ("td3", CONTINUOUS): ("continuous.td3", {}),
    ("td3_bc", CONTINUOUS): ("continuous.td3_bc", {}),
    ("unified_pcl", DISCRETE): ("discrete.unified_pcl", {}),
}


def names() -> list[str]:
    return sorted({name for name, _ in TABLE})


def kinds(name: str) -> list[str]:
    """The kinds of action that a built-in algorithm serves."""
    if name not in names():
        raise unknown("algorithm", name, names())
    return [kind for known, kind in TABLE if known == name]


def paper(name: str) -> str:
    """The first line of a built-in algorithm's file."""
    *folders, stem = TABLE[name, kinds(name)[0]][0].split(".")
    source = importlib.resources.files("offrl.algos").joinpath(*folders, f"{stem}.py").read_text("utf-8")
    return source.partition("\n")[0].strip('"')


def is_file(algo: Any) -> bool:
    return isinstance(algo, os.PathLike) or (isinstance(algo, str) and algo.endswith(".py"))


def resolve(algo: Any, kind: str) -> Algorithm:
    """The algorithm for a name, a path to a .py file, or any object with an algorithm's functions."""
    from offrl.algos.interface import Algorithm

    if is_file(algo):
        return Algorithm.of(_import_file(Path(algo)), Path(algo).stem)
    if not isinstance(algo, str):
        for (name, served), (path, overrides) in TABLE.items():
            if getattr(algo, "__name__", None) == f"offrl.algos.{path}" and served == kind and not overrides:
                return resolve(name, kind)
        return Algorithm.of(algo, getattr(algo, "__name__", "custom").rpartition(".")[2])
    if kind not in kinds(algo):
        fitting = ", ".join(name for name in names() if kind in kinds(name))
        raise OffrlError(f"{algo} does not take {kind} actions, which this log has; choose from: {fitting}.")
    path, overrides = TABLE[algo, kind]
    return Algorithm.of(importlib.import_module(f"offrl.algos.{path}"), algo, builtin=True, overrides=overrides)


def make_config(algorithm: Algorithm, preset: str | None = None, values: Any = None, steps: int | None = None) -> Any:
    """Defaults, then the name's overrides, then the preset, then `values`: a mapping, a ConfigDict or a Config."""
    from offrl.algos.settings import settings_of, with_settings

    if preset is not None and preset not in algorithm.presets:
        raise unknown(f"preset of {algorithm.name}", preset, algorithm.presets)
    config = algorithm.Config()
    if isinstance(values, algorithm.Config):
        if preset is not None:
            raise OffrlError("A whole Config would override all of the preset; give config as a dict of changes.")
        values = settings_of(values)
        if values.get("total_steps") == getattr(config, "total_steps", None):
            values.pop("total_steps", None)
    layers: list[Mapping[str, Any]] = [
        {"total_steps": steps} if steps and hasattr(config, "total_steps") else {},
        algorithm.overrides,
        algorithm.presets[preset] if preset else {},
        settings_dict(values),
    ]
    return with_settings(config, {name: value for layer in layers for name, value in layer.items()})


def _import_file(path: Path) -> Any:
    name = f"offrl_user_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or not path.is_file():
        raise OffrlError(f"There is no algorithm file {path}; check the path.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Compiled from the text each time: cached bytecode misses an edit made within the same second.
    exec(compile(path.read_bytes(), path.absolute(), "exec"), vars(module))
    return module
