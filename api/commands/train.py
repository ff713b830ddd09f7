"""Trains policies. Running it again with the same flags resumes. --config.NAME=V changes a setting."""

import math
from typing import Any

from absl import flags

import offrl
from offrl.commands import shared
from offrl.devices import use_cpu_cores

CONFIG_PREFIX = "--config."
PASSED_ON = ("steps", "seeds", "seed", "preset", "env", "workdir", "episodes", "memory_budget_mb", "wandb")
INTERVALS = {"eval_every": "tenth", "checkpoint_every": "tenth", "log_every": "hundredth"}


def define(options: flags.FlagValues) -> None:
    own: dict[str, Any] = {"flag_values": options}
    flags.DEFINE_string("algo", None, "A name from `offrl algos`, or your own FILE.py.", **own)
    shared.define_dataset(options)
    flags.DEFINE_string("workdir", None, "The folder for policies, logs and checkpoints.", **own)
    flags.DEFINE_string("env", None, "A Gymnasium id to evaluate in.", **own)
    flags.DEFINE_integer("steps", 100_000, "Updates for each member.", **own)
    flags.DEFINE_integer("seeds", 1, "How many seeds.", **own)
    flags.DEFINE_integer("seed", 0, "The first seed.", **own)
    flags.DEFINE_string("preset", None, "Named settings for a benchmark.", **own)
    flags.DEFINE_multi_string("sweep", [], "NAME=V1,V2 trains each value; repeat the flag for a grid.", **own)
    flags.DEFINE_integer("episodes", 20, "For each member in each evaluation.", **own)
    for name, share in INTERVALS.items():
        flags.DEFINE_integer(name, None, f"Steps; a {share} of the run by default.", **own)
    flags.DEFINE_float("memory_budget_mb", None, "A larger log streams; half the device's memory by default.", **own)
    flags.DEFINE_string("wandb", None, "A Weights & Biases project to log to.", **own)


def accepts(word: str, rest: list[str]) -> bool:
    before = rest[max(rest.index(word) - 1, 0)]
    return word.startswith(CONFIG_PREFIX) or (before.startswith(CONFIG_PREFIX) and "=" not in before)


def run(options: flags.FlagValues, rest: list[str]) -> dict[str, Any]:
    shared.require(options, "algo", "workdir")
    sweep = dict(map(_sweep_axis, options.sweep))
    if len(sweep) < len(options.sweep):
        raise offrl.OffrlError("--sweep names a setting twice; list all its values in one flag.")
    data = shared.load_dataset(options) if options.dataset or not options.env else None
    use_cpu_cores(options.seeds * math.prod(map(len, sweep.values())))
    kind = (data or offrl.collect("random", options.env, episodes=1, max_steps=1)).action_space.kind
    arguments: dict[str, Any] = {name: options[name].value for name in (*PASSED_ON, *INTERVALS)}
    run = offrl.train(options.algo, data, config=_settings(options.algo, kind, rest), sweep=sweep, **arguments)
    if run.interrupted:
        raise KeyboardInterrupt
    return {"workdir": options.workdir, **run.result}


def _sweep_axis(text: str) -> tuple[str, list[float]]:
    name, _, values = text.partition("=")
    try:
        return name, [float(value) for value in values.split(",")]
    except ValueError:
        raise offrl.OffrlError(f"--sweep takes NAME=V1,V2 with numbers, not {text!r}.") from None


def _settings(algo: str, kind: str, arguments: list[str]) -> dict[str, Any]:
    """The values of --config.NAME flags, parsed by the types of the algorithm's defaults."""
    from ml_collections import ConfigDict, config_flags

    from offrl.algos import registry
    from offrl.algos.config import settings_of
    from offrl.data.errors import unknown

    if not arguments:
        return {}
    defaults = settings_of(registry.make_config(registry.resolve(algo, kind)))
    given = [word.removeprefix(CONFIG_PREFIX).partition("=")[0] for word in arguments if word.startswith(CONFIG_PREFIX)]
    for name in set(given) - defaults.keys():
        raise unknown("setting", name, defaults)
    parser, argv = flags.FlagValues(), ["offrl", *arguments]
    config_flags.DEFINE_config_dict("config", ConfigDict(defaults), flag_values=parser, sys_argv=argv)
    try:
        stray = parser(argv)[1:]
    except (SyntaxError, TypeError, ValueError) as error:
        raise offrl.OffrlError(f"Cannot read {' '.join(arguments)} ({error}); see `offrl algos {algo}`.") from None
    if stray:
        raise offrl.OffrlError(f"Unexpected argument {stray[0]!r}; write settings as --config.NAME=VALUE.")
    return {name: parser.config[name] for name in given}


def describe(result: dict[str, Any]) -> str:
    from offrl.runtime.scores import Score

    lines = []
    for point in result["scores"]:
        swept = "".join(f", {name}={value}" for name, value in point["settings"].items())
        lines.append(f"Return at the last checkpoint{swept}: {Score.of(point['returns'], result['reference_scores'])}")
        lines.append(f"  by seed: {', '.join(f'{value:.1f}' for value in point['returns'])}")
    if result["log_mean_return"] is not None:
        lines.append(f"The log's mean return: {result['log_mean_return']:.1f}")
    last = len(result["members"]) - 1
    return "\n".join([*lines, f"Saved {result['workdir']}/policies/0" + (f" to {last}" if last else "")])


def failure(result: dict[str, Any]) -> Exception | None:
    if all(member["stopped_at"] is not None for member in result["members"]):
        return offrl.OffrlError("Every member diverged and was stopped early; try a lower learning rate.")
    return None
