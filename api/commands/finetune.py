"""Continues a finished run in --env, or on a new --dataset. --config.NAME=V changes a setting."""

from typing import Any

from absl import flags

import offrl
from offrl.commands import runs, settings, shared
from offrl.devices import use_cpu_cores

accepts, describe, failure = settings.accepts, runs.describe, runs.failure


def define(options: flags.FlagValues) -> None:
    own: dict[str, Any] = {"flag_values": options}
    flags.DEFINE_string("run", None, "The workdir of a finished run. It is left as it is.", **own)
    runs.define(options, steps=10_000)
    runs.define_measures(options)
    shared.define_dataset(options)
    flags.DEFINE_string("old_dataset", None, "The log to mix in; by default the run's own.", **own)
    flags.DEFINE_float("new_share", 0.5, "The share of new steps in each batch. At 1 no old log is needed.", **own)
    flags.DEFINE_integer("warmup", None, "The updates in which only the values learn: 2,000 by default.", **own)
    flags.DEFINE_bool("fallback", True, "Online, a seed whose return fell keeps its first policy.", **own)
    flags.DEFINE_string("dynamics", None, "A saved model's folder, for a model-based run.", **own)
    flags.DEFINE_string("algo", None, "The .py file of the run's algorithm, if it is your own.", **own)


def run(options: flags.FlagValues, rest: list[str]) -> dict[str, Any]:
    from offrl.data import stores
    from offrl.runtime.storage.workdir import of_a_run, read_config

    shared.require(options, "run", "workdir")
    folder = stores.local(options.run, of_a_run)
    use_cpu_cores(len(read_config(folder)["members"]))
    parent = offrl.load_run(folder, options.algo)
    data, old_data = (options[name].value and shared.load_dataset(options, name) for name in ("dataset", "old_dataset"))
    config = settings.parse(parent.blueprint.algorithm, rest)
    tuned = offrl.finetune(
        parent,
        data,
        old_data=old_data,
        config=config,
        **runs.arguments(options, "new_share", "warmup", "fallback", "dynamics"),
        **runs.measures(options),
    )
    return runs.outcome(tuned, options.workdir)
