"""`offrl.finetune`: continues a finished run on new experience, mixed with its old log."""

import contextlib
import dataclasses
import numbers
import os
import time
from collections.abc import Mapping
from typing import Any

from offrl.algos.settings import changed_settings, settings_with_code
from offrl.data import Dataset
from offrl.data.arguments import settings_dict, whole_number
from offrl.data.dataset import check_plain
from offrl.data.errors import OffrlError
from offrl.data.readers import read
from offrl.data.sampling import FRESH, LOG, NEW, Collection, Sampling, Source
from offrl.envs import BUILT_IN
from offrl.envs.pool import EnvSource
from offrl.runtime.devices import trees
from offrl.runtime.dynamics.dynamics import as_dynamics
from offrl.runtime.interact.rollouts import collect
from offrl.runtime.loop.population import initial_states
from offrl.runtime.loop.warmup import Warmup
from offrl.runtime.policy.blueprint import Blueprint
from offrl.runtime.policy.compatibility import as_seen_by, check_env, clipping_notes
from offrl.runtime.storage import releases, workdir
from offrl.runtime.suite import built_in_log
from offrl.runtime.training.job import Job, Start
from offrl.runtime.training.members import Member
from offrl.runtime.training.run import Run, load_run
from offrl.runtime.training.sources import check_data, count_shards, sampling_of
from offrl.runtime.training.train import execute

PRESET = "finetune"
WARMUP = 2000
EPSILON = 0.05  # a policy that is greedy on its values would never try another action


def finetune(
    run: Run | str | os.PathLike[str],
    data: Dataset | None = None,
    steps: int = 10_000,
    *,
    env: EnvSource | None = None,
    old_data: Dataset | None = None,
    new_share: float = 0.5,
    warmup: int | None = None,
    fallback: bool = True,
    config: Mapping[str, Any] | None = None,
    dynamics: Any = None,
    algo: Any = None,
    round_updates: int | None = None,
    memory_budget_mb: float | None = None,
    **options: Any,
) -> Run:
    """Trains every member of a run further, with its optimisers, targets, scalers and reward scale as they were.

    Args:
        run: a finished run, or its workdir, which is left as it is.
        data: newly logged steps. Without them, each member takes one step in `env` for each update.
        steps: further updates. They count from 0 again, and schedules span them.
        env: to evaluate in and, without `data`, to act in.
        old_data: the log to mix in. By default the run's own, if it is in memory or still where it was loaded from.
        new_share: of each batch. At 1 no old log is needed.
        warmup: updates in which the actor waits for the value functions to learn the new steps. Its own steps then
            grow to their full size over twice as many. By default 2,000, or 0 with an optax schedule.
        fallback: online, a member that ends with a lower return than it began with gets its first state back.
        config: settings to change, of those that leave the networks and the scaling as they are.
        dynamics: for a model-based run: the model that it was given, or one that was fitted since.
        algo: the module or file of a user's algorithm, to open a workdir with.
        options: `workdir`, `episodes`, `eval_every` and the other logging options of `offrl.train`.
    """
    started = time.perf_counter()
    parent = run if isinstance(run, Run) else load_run(run, algo)
    blueprint, steps = parent.blueprint, whole_number("steps", steps)
    blueprint = dataclasses.replace(blueprint, algorithm=blueprint.algorithm.afresh())
    name = blueprint.algorithm.name
    if parent.last is not None:
        raise OffrlError("Chosen checkpoints have no optimisers to continue with; pass them to train as start_from.")
    if parent.interrupted:
        raise OffrlError(f"The run stopped at step {parent.step:,}, before its end; resume it with train first.")
    if blueprint.algorithm.solve:
        raise OffrlError(f"{name} solves its log in one go; train it again on the old and the new steps together.")
    if isinstance(new_share, bool) or not isinstance(new_share, numbers.Real) or not 0 < float(new_share) <= 1:
        raise OffrlError(f"new_share must lie in (0, 1], not {new_share!r}.")

    saved = _saved(options.get("workdir"))
    blueprint = blueprint.with_changes(_settings(parent, config, steps, data is None, saved))
    if dynamics is not None:
        dynamics = as_dynamics(dynamics)
        blueprint = blueprint.with_changes(dynamics.settings_for(blueprint.algorithm))
    elif parent.result.get("dynamics"):
        raise OffrlError("The run was given a dynamics model; pass it, or a newer one, as dynamics (--dynamics).")
    if old_data is None and (new_share < 1 or blueprint.algorithm.prepare or blueprint.algorithm.model_based):
        old_data = _old_log(parent)
    env = getattr(data or old_data, "env", None) if env is None else env
    if env is not None:
        check_env(env, blueprint.codec)
    elif data is None:
        raise OffrlError("There is nothing new to learn from; give an env to act in, or newly logged data.")

    old_data, data = (None if log is None else as_seen_by(blueprint.codec, log) for log in (old_data, data))
    logs = [log for log in (old_data, data) if log is not None]
    notes = [note for log in logs for note in clipping_notes(log, blueprint.codec)] + list(data.notes if data else ())
    own = sampling_of(blueprint.algorithm, blueprint.config, round_updates, logs)
    for log in logs:
        if blueprint.algorithm.model_based:
            check_plain(log, name)
        check_data(name, own, log, blueprint.codec.frame_stack)
    if data is not None and count_shards(data, memory_budget_mb) > 1:
        raise OffrlError("The new log does not fit the memory budget; raise memory_budget_mb, or give less of it.")
    base = logs[0] if logs else collect("random", env, episodes=1)  # type: ignore[arg-type]

    arrays = list(map(trees.to_arrays, parent.states))
    origin = {"states": trees.digest(trees.to_arrays(arrays)), "new_data": data and data.hash, "new_share": new_share}
    shapes = blueprint.state_shapes()
    origin |= (recorded := _warmup(warmup, blueprint, saved))
    if data is None and not fallback and (not saved or "fallback" in saved["finetunes"]):
        origin["fallback"] = False
    has_actor = Warmup.has_actor(blueprint.algorithm, parent.states[0])
    if steps <= (wait := recorded.get("warmup", 0)) and has_actor:
        notes.append(
            f"The run ends within its warm-up of {wait:,} updates, so the policy changes little or not at all; "
            "give more steps, or a lower warmup."
        )
    optimizers = [getattr(each.config, "optimizer", None) for each in (blueprint, parent.blueprint)]
    # An optax schedule reads its optimiser's count, and has to begin again.
    if optimizers[0] != optimizers[1] or settings_with_code(blueprint.config):
        fresh = trees.to_arrays(initial_states(blueprint.algorithm, blueprint.spec, [0], [blueprint.config])[0])
        arrays = [each | {name: array for name, array in fresh.items() if "/moments/" in name} for each in arrays]
    job = Job(
        blueprint.also_trained_on(logs),
        base,
        logged=old_data is not None,
        sampling=_mixed(name, own, data is None, new_share, greedy=blueprint.spec.discrete and not has_actor),
        members=[Member(member.seed, member.settings) for member in parent.members],
        steps=steps,
        env=env,
        preset=parent.result.get("preset"),
        notes=notes,
        shards=count_shards(base, memory_budget_mb),
        start=Start([trees.from_arrays(shapes, each) for each in arrays], origin),
        warmup=Warmup(wait) if wait else None,
        fallback=bool(fallback) and data is None,
        new_data=data,
        dynamics=dynamics,
        replaced={
            name: value
            for name, value in changed_settings(parent.blueprint.config, blueprint.config).items()
            if name in settings_dict(config)
        },
    )
    return execute(job, started, **options)


def _saved(folder: Any) -> Mapping[str, Any] | None:
    """The description of a fine-tuning that another release began in the workdir. The same call resumes it."""
    saved = workdir.description_at(folder)
    return saved if saved and saved.get("finetunes") and releases.changed_since(saved) else None


def _warmup(given: int | None, blueprint: Blueprint, saved: Mapping[str, Any] | None) -> dict[str, int]:
    """As the run's record has it, which is not at all if it was begun before there was a warm-up."""
    given = None if given is None else whole_number("warmup", given, 0)
    if saved and not given and "warmup" not in saved["finetunes"]:
        return {}
    # A schedule says how large each step is, and the wait would swallow its beginning.
    scheduled = set(settings_with_code(blueprint.config)) - {"optimizer"}
    default = saved["finetunes"].get("warmup") if saved else 0 if scheduled else WARMUP
    return {"warmup": default if given is None else given}


def _settings(parent: Run, given: Any, steps: int, online: bool, saved: Mapping[str, Any] | None) -> dict[str, Any]:
    given, algorithm = settings_dict(given), parent.blueprint.algorithm
    if swept := given.keys() & parent.members[0].settings.keys():
        raise OffrlError(f"The run swept {', '.join(swept)}, and each member keeps its value; drop it from config.")
    schedule = {"total_steps": steps} if hasattr(parent.blueprint.config, "total_steps") else {}
    preset = dict(algorithm.presets.get(PRESET, {}))
    if online and algorithm.online_settings:
        logged = (parent.result.get("data") or {}).get("steps", 0)
        preset |= algorithm.online_settings(parent.blueprint.config, steps / (steps + logged))
    if saved:
        preset |= {name: saved["config"][name] for name in preset.keys() & saved["config"].keys()}
    return {**schedule, **preset, **given}


def _old_log(parent: Run) -> Dataset:
    if parent.data is not None:
        return parent.data
    name = parent.result.get("dataset")
    # Only what is at hand: a name in a file must not start a download.
    if name and (os.path.exists(name) or name.startswith(BUILT_IN)):
        with contextlib.suppress(OffrlError):  # such as a table, which needs its roles
            found = read(name) if os.path.exists(name) else built_in_log(name)
            if found.hash == parent.result["data_hash"]:
                return found
    problem = f"The run's log, {name}, cannot be opened as it was" if name else "The run had no log"
    raise OffrlError(f"{problem}; give one as old_data (--old_dataset), or set new_share to 1.")


def _mixed(name: str, sampling: Sampling, online: bool, new_share: float, greedy: bool) -> Sampling:
    """The new steps take their share of what was real experience. Other sources, such as a model's, keep theirs."""
    if sampling.uses(LOG) and sampling.uses(FRESH) and not sampling.online:
        raise OffrlError(f"{name} already mixes a log with its own experience; train it for more steps instead.")
    real, *others = (source for source in sampling.sources if source.name in (LOG, FRESH))
    share = sum(source.share for source in (real, *others))
    if not share and new_share != 0.5:
        raise OffrlError(f"{name} draws equally from the old and the new steps; leave new_share at 0.5.")
    mixed = (
        Source(LOG, share * (1 - new_share)),
        Source(FRESH if online else NEW, share * new_share),
    )
    kept = (source for source in sampling.sources if source not in others)
    sources = [part for source in kept for part in (mixed if source is real else (source,))]
    epsilon = sampling.collection.epsilon[1] or EPSILON * greedy
    collection = Collection(steps=sampling.round_updates, epsilon=(epsilon, epsilon))
    return dataclasses.replace(
        sampling, sources=tuple(s for s in sources if s.name != LOG or new_share < 1), collection=collection, patience=0
    )
