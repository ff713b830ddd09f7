"""`offrl.train`: checks the request, opens its learner and its workdir, and returns the run."""

import contextlib
import dataclasses
import math
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from offrl.data import Dataset
from offrl.data.arguments import whole_number
from offrl.data.dataset import check_dataset, checked_references
from offrl.data.errors import OffrlError, OffrlWarning
from offrl.envs.pool import EnvSource
from offrl.runtime.devices import hosts
from offrl.runtime.dynamics.dynamics import as_dynamics
from offrl.runtime.policy.policy import Policy
from offrl.runtime.storage import files, holding, releases, writers
from offrl.runtime.storage import workdir as folders
from offrl.runtime.training import resuming
from offrl.runtime.training.job import Job, make_job
from offrl.runtime.training.learner import Learner, Schedule
from offrl.runtime.training.run import Run
from offrl.runtime.training.trainer import Round
from offrl.runtime.training.warm_start import WarmStart


def train(
    algo: Any,
    data: Dataset | None = None,
    steps: int | None = None,
    *,
    seeds: int | Sequence[int] = 1,
    seed: int = 0,
    preset: str | None = None,
    config: Any = None,
    sweep: Mapping[str, Sequence[float]] | None = None,
    env: EnvSource | None = None,
    held_out: Dataset | float | None = None,
    dynamics: Any = None,
    expert: Any = None,
    start_from: Run | Policy | str | os.PathLike[str] | None = None,
    start_parts: str | Sequence[str] | None = None,
    workdir: str | os.PathLike[str] | None = None,
    evaluate: Callable[[Policy], Any] | None = None,
    keep: str | int = "last",
    callback: Callable[[Round], Any] | None = None,
    eager: bool = False,
    episodes: int = 20,
    eval_every: int | None = None,
    log_every: int | None = None,
    checkpoint_every: int | None = None,
    round_updates: int | None = None,
    memory_budget_mb: float | None = None,
    split_batch: bool = False,
    reference_scores: tuple[float, float] | None = None,
    wandb: str | None = None,
    progress: bool = True,
) -> Run:
    """Trains every seed at every point of a sweep as one population. Ctrl-C returns the run so far.

    Args:
        algo: a name from `offrl algos`, or a module or .py file with an algorithm's functions.
        data: the log. Algorithms that gather all their own experience need only `env`.
        steps: updates for each member. `auto` chooses them, and for other methods the default is 100,000.
        seeds: how many seeds, counting from `seed`, or a list of them.
        preset: named settings for a benchmark. `config`, a dict of settings, wins over it.
        sweep: values to try for traced settings, such as {"expectile": [0.7, 0.9]}.
        env: a Gymnasium id, a factory or a `JaxEnv`, to evaluate in. Its action bounds replace inferred ones.
        held_out: other episodes, or a share of the log's to leave out, on which each evaluation reports the losses.
        dynamics: a model from `offrl.fit_dynamics`, or its folder, for a model-based algorithm.
        expert: who labels states for dagger: a policy, its folder, or a function from one observation to an action.
        start_from: a run, a policy or the folder of one, of any method, whose weights this run begins with.
        start_parts: of "actor", "critics", "value" and "encoder", those to take. By default, all that both have.
        workdir: where to save, and resume from: a folder, or a gs:// or s3:// URL.
        evaluate: a function from a policy to scores by name. They join the history at each evaluation.
        keep: the policies that `run.policy_at` has: the "last", "all" that are evaluated, or one every so many steps.
        callback: is shown a `Round` after each, with its `step`, `metrics`, `states` and `policies`. True ends the run.
        eager: compiles nothing, so that `print` and `breakpoint` in an update show values. It is very slow.
        episodes: for each member in each evaluation.
        eval_every: steps; a tenth of the run by default, like `checkpoint_every`. `log_every` is a hundredth.
        round_updates: updates in each compiled block, in place of the algorithm's own number.
        memory_budget_mb: a larger log streams in shards. By default it is half of the device's memory.
        split_batch: spreads each batch over the devices, in place of the members.
        reference_scores: a random and an expert return to normalise by, in place of the dataset's.
        wandb: a Weights & Biases project to log to.
        progress: whether to print notes on the data and a progress bar to standard error.
    """
    started = time.perf_counter()
    job = plan(
        algo,
        data,
        workdir,
        steps=steps,
        seeds=seeds,
        seed=seed,
        preset=preset,
        config=config,
        sweep=sweep,
        env=env,
        held_out=held_out,
        dynamics=dynamics,
        expert=expert,
        warm=_warm_start(start_from, start_parts),
        round_updates=round_updates,
        memory_budget_mb=memory_budget_mb,
        split_batch=split_batch,
    )
    intervals: dict[str, Any] = {"eval_every": eval_every, "log_every": log_every, "checkpoint_every": checkpoint_every}
    outputs: dict[str, Any] = {"workdir": workdir, "wandb": wandb, "progress": progress}
    outputs |= {"evaluate": evaluate, "keep": keep, "callback": callback, "eager": eager}
    return execute(job, started, episodes=episodes, reference_scores=reference_scores, **intervals, **outputs)


def _warm_start(source: Any, parts: str | Sequence[str] | None) -> WarmStart | None:
    if source is None and parts is not None:
        raise OffrlError("start_parts are parts of start_from; give that too.")
    return None if source is None else WarmStart.of(source, parts)


def plan(
    algo: Any,
    data: Dataset | None,
    workdir: str | os.PathLike[str] | None,
    *,
    config: Any,
    sweep: Mapping[str, Sequence[float]] | None = None,
    round_updates: int | None = None,
    dynamics: Any = None,
    split_batch: bool = False,
    **learning: Any,
) -> Job:
    """The job for those arguments of `train` that decide what is learned."""
    if data is not None:
        check_dataset(data)
    if dynamics is not None:
        dynamics = as_dynamics(dynamics)
    stored = folders.description_at(workdir)
    learning |= {"sweep": sweep, "round_updates": round_updates, "dynamics": dynamics, "stored": stored}
    return dataclasses.replace(make_job(algo, data, settings=config, **learning), split_batch=bool(split_batch))


def execute(
    job: Job,
    started: float,
    *,
    workdir: str | os.PathLike[str] | None = None,
    episodes: int = 20,
    eval_every: int | None = None,
    log_every: int | None = None,
    checkpoint_every: int | None = None,
    reference_scores: tuple[float, float] | None = None,
    wandb: str | None = None,
    progress: bool = True,
    evaluate: Callable[[Policy], Any] | None = None,
    keep: str | int = "last",
    callback: Callable[[Round], Any] | None = None,
    eager: bool = False,
) -> Run:
    """Runs a checked job to its end, or resumes it. `started` is when its set-up began."""
    schedule = _schedule(job, log_every, eval_every, checkpoint_every, episodes)
    schedule = _with_hooks(schedule, job, evaluate, keep, callback, eager)
    if (asked := checked_references(reference_scores)) and job.env is None:
        raise OffrlError("reference_scores normalise the returns in an environment; give an env, or drop them.")
    references, notes = (asked, []) if asked else job.reference_scores()
    hosts.connect()
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(holding.entered(workdir, folders.of_a_run))
        written, progress, wandb = (folder, progress, wandb) if hosts.leads() else (None, False, None)
        saved = None
        if written is not None:
            saved = stack.enter_context(folders.claimed(written, job.description()))
        elif folder is not None and (folder / folders.CONFIG).exists():
            saved = folders.holding(folder, job.description())
        for note in [*job.notes, *notes] if progress else ():
            print(f"Note: {note}", file=sys.stderr)
        notes = [*job.notes, *notes, *job.blueprint.warn(job.warning)]

        learner = stack.enter_context(resuming.opened(job, schedule, folder, saved, progress))
        earlier = resuming.final_result(job, folder, learner.step) if folder and learner.finished else None
        if folder and earlier and job.env is not None:
            resuming.check_scoring(folder, earlier, schedule.episodes, asked)
        changes = resuming.record(learner, written, saved) if written else []
        if progress and learner.step:
            print(f"Resuming {os.fspath(workdir or '')} from step {learner.step:,}.", file=sys.stderr)
        setup_seconds = time.perf_counter() - started
        if not earlier:
            learner.run([stack.enter_context(each) for each in _writers(learner, written, wandb)], progress)

        notes += map(releases.note, changes)
        result = earlier or learner.result(references, notes, setup_seconds) | {"release_changes": changes}
        stored = (folder and folders.read_result(folder, learner.step)) or {}
        scores = _with_stored(learner.own_scores() if earlier else result["evaluations"], stored.get("evaluations", {}))
        if stored and schedule.keep_every and not learner.kept.steps and schedule.keep_every < learner.step:
            warnings.warn(
                f"{folder} finished without keep, so it has only its last policies.", OffrlWarning, stacklevel=3
            )
        run = Run.of(learner, result | ({"evaluations": scores} if scores else {}))
        if run.interrupted:
            warnings.warn(f"Interrupted at step {run.step:,} of {job.steps:,}.", OffrlWarning, stacklevel=3)
        elif written is not None:
            _write_outputs(run, written, finished_before=(written / folders.RESULT).exists())
            if run.result != earlier:
                files.write_json(written / folders.RESULT, run.result)  # last: where it exists, all else is whole
    return run


def _with_stored(scores: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """A finished run gains new scores, and keeps those that it has, which its history holds too."""
    for name in (name for name in scores if stored.get(name, scores[name]) != scores[name]):
        warnings.warn(
            f"The finished run keeps its {name!r}; give a new score another name.", OffrlWarning, stacklevel=4
        )
    return stored | scores | stored


def _schedule(job: Job, logs: int | None, evaluations: int | None, checkpoints: int | None, episodes: int) -> Schedule:
    def every(name: str, given: int | None, times: int) -> int:
        return math.ceil(job.steps / times) if given is None else whole_number(name, given)

    return Schedule(
        every("log_every", logs, 100),
        every("eval_every", evaluations, 10),
        # An environment that cannot repeat itself would otherwise cost an expert's labels of several rounds.
        every("checkpoint_every", checkpoints, 10 if job.expert is None else job.steps),
        whole_number("episodes", episodes),
    )


def _with_hooks(schedule: Schedule, job: Job, evaluate: Any, keep: str | int, callback: Any, eager: bool) -> Schedule:
    for name, function in {"evaluate": evaluate, "callback": callback}.items():
        if not (function is None or callable(function)):
            raise OffrlError(f"{name} must be a function, not {type(function).__name__}.")
    if isinstance(keep, str) and keep not in ("last", "all"):
        raise OffrlError(f'keep is "last", "all" or a number of steps, not {keep!r}.')
    if job.blueprint.algorithm.solve and (keep != "last" or callback or eager):
        raise OffrlError(f"{job.blueprint.algorithm.name} solves its log in one go; drop keep, callback and eager.")
    if eager and (hosts.several() or job.split_batch):
        raise OffrlError("An eager run takes one device; drop split_batch and any other processes.")
    every = None if keep == "last" else schedule.eval_every if keep == "all" else whole_number("keep", keep)
    return dataclasses.replace(schedule, evaluate=evaluate, keep_every=every, callback=callback, eager=bool(eager))


def _writers(learner: Learner, folder: Path | None, wandb: str | None) -> Iterator[contextlib.closing[Any]]:
    if wandb is not None:
        yield contextlib.closing(writers.WandbWriter(wandb, learner.job.description(), folder))
    if folder is not None:
        yield contextlib.closing(writers.CsvWriter(folder / folders.METRICS, learner.history.rows))
        yield contextlib.closing(writers.TensorBoardWriter(folder / folders.TENSORBOARD, learner.step))


def _write_outputs(run: Run, folder: Path, finished_before: bool) -> None:
    """A finished run's outputs are the user's by now, so only those that are missing are written again."""
    outputs: dict[str, Sequence[Any]] = {folders.POLICIES: run.policies, folders.REPLAYS: run.replays}
    if run.blueprint.algorithm.reward:
        outputs[folders.REWARDS] = run.rewards
    for name, each in outputs.items():
        for index, output in enumerate(each):
            # A replay appears whole or not at all.
            if not ((path := folder / name / str(index)).exists() and (finished_before or name == folders.REPLAYS)):
                output.save(path)
