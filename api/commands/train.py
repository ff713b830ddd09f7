"""Trains policies. Running it again with the same flags resumes. --config.NAME=V changes a setting."""

import math
from typing import Any

from absl import flags

import offrl
from offrl.commands import processes, runs, settings, shared
from offrl.devices import use_cpu_cores

accepts, describe, failure = settings.accepts, runs.describe, runs.failure


def define(options: flags.FlagValues) -> None:
    own: dict[str, Any] = {"flag_values": options}
    flags.DEFINE_string("algo", "auto", "A name from `offrl algos`, or your own FILE.py.", **own)
    shared.define_dataset(options)
    runs.define(options)
    runs.define_members(options)
    runs.define_measures(options)
    flags.DEFINE_multi_string("sweep", [], "NAME=V1,V2 trains each value; repeat the flag for a grid.", **own)
    flags.DEFINE_float("held_out", None, "A share of the episodes to leave out, and report the losses on.", **own)
    flags.DEFINE_string("dynamics", None, "A saved model's folder, for a model-based algorithm.", **own)
    flags.DEFINE_string("expert", None, "Who labels states for dagger: a saved policy, or FILE.py:FUNCTION.", **own)
    flags.DEFINE_string("start_from", None, "A run or a policy of any method, whose weights to begin with.", **own)
    flags.DEFINE_list("start_parts", None, "Of actor, critics, value and encoder, those to take from it.", **own)
    flags.DEFINE_bool("eager", False, "Compile nothing, so that print and breakpoint show values.", **own)
    flags.DEFINE_bool("split_batch", False, "Spread each batch over the devices, in place of the members.", **own)
    processes.define(options)


def run(options: flags.FlagValues, rest: list[str]) -> dict[str, Any]:
    shared.require(options, "workdir")
    sweep = settings.grid(options.sweep)
    if result := processes.start(options, ["train", *rest]):
        return dict(result)
    if not options.distributed:
        use_cpu_cores(math.ceil(options.seeds * math.prod(map(len, sweep.values())) / options.processes))
    with processes.joined(options):
        return _train(options, rest, sweep)


def _train(options: flags.FlagValues, rest: list[str], sweep: dict[str, list[Any]]) -> dict[str, Any]:
    from offrl.algos import registry

    data = shared.load_dataset(options) if options.dataset or not options.env else None
    kind = (data or offrl.collect("random", shared.environment(options), episodes=1, max_steps=1)).action_space.kind
    config = settings.parse(registry.resolve(options.algo, kind), rest)
    arguments = runs.arguments(options, "seeds", "seed", "preset", "held_out", "dynamics", "expert", "split_batch")
    arguments |= runs.arguments(options, "start_from", "start_parts", "eager") | runs.measures(options)
    return runs.outcome(offrl.train(options.algo, data, config=config, sweep=sweep, **arguments), options.workdir)
