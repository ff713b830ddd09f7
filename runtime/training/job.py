"""Checks what a user asked to train, before anything compiles or is written."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from offrl.algos import registry
from offrl.algos.config import GoalConfig
from offrl.algos.interface import Algorithm, Choice
from offrl.algos.settings import changed_settings, settings_of, with_settings
from offrl.data import Dataset
from offrl.data.arguments import settings_dict, whole_number
from offrl.data.codec import Codec
from offrl.data.dataset import check_plain
from offrl.data.errors import OffrlError
from offrl.data.sampling import FRESH, Sampling
from offrl.envs.identity import as_id, is_task, task_of
from offrl.envs.pool import EnvSource
from offrl.envs.tabular import TabularMDP
from offrl.runtime.devices import trees
from offrl.runtime.interact import experts
from offrl.runtime.interact.rollouts import collect
from offrl.runtime.loop.warmup import Warmup
from offrl.runtime.policy.blueprint import CODEC_SETTINGS, Blueprint
from offrl.runtime.policy.compatibility import as_seen_by, clipping_notes
from offrl.runtime.storage import releases
from offrl.runtime.training import sources
from offrl.runtime.training.members import Member, make_members
from offrl.runtime.training.sources import check_data, count_shards, sampling_of
from offrl.runtime.training.warm_start import WarmStart

DEFAULT_BATCH_SIZE, DEFAULT_STEPS = 256, 100_000
# Without a log, a few random episodes show the shapes and the size of the rewards.
PROBE_EPISODES = 10


class Start(NamedTuple):
    """Where fine-tuning begins, or a run that is given weights."""

    states: list[Any]
    origin: dict[str, Any]  # identifies them, and what is mixed in
    finetunes: bool = True


@dataclasses.dataclass(frozen=True)
class Job:
    """All that decides what a run learns."""

    blueprint: Blueprint
    data: Dataset
    logged: bool  # False if `data` is only a few random episodes of the environment
    sampling: Sampling
    members: list[Member]
    steps: int
    env: EnvSource | None
    preset: str | None
    notes: list[str]
    shards: int  # 1 if the whole log stays on the device
    start: Start | None = None
    new_data: Dataset | None = None
    held_out: Dataset | None = None
    dynamics: Any = None  # a fitted model, in place of the one that the algorithm would prepare
    expert: experts.Expert | None = None
    mdp: TabularMDP | None = None  # the environment's exact dynamics, for a solver that plans
    split_batch: bool = False
    warmup: Warmup | None = None
    fallback: bool = False  # a member that ends with a lower return than it began with gets its start back
    replaced: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # by the settings that the user changed
    warning: str = ""  # that the log does not suit the algorithm

    @property
    def batch_size(self) -> int:
        return int(getattr(self.blueprint.config, "batch_size", DEFAULT_BATCH_SIZE))

    @property
    def reward_range(self) -> tuple[float, float] | None:
        """In the learner's units. It is not known where an environment is still to pay."""
        if self.sampling.uses(FRESH):
            return None
        ranges = [self.blueprint.codec.spec(log).reward_range for log in (self.data, self.new_data) if log is not None]
        return min(low for low, _ in ranges), max(high for _, high in ranges)

    @functools.cached_property
    def task(self) -> dict[str, Any] | None:
        return None if self.env is None else task_of(self.env)

    def reference_scores(self) -> tuple[tuple[float, float] | None, list[str]]:
        """The log's, unless it says that they are of another task than the one that is scored. Then a note."""
        references, spec = self.data.reference_scores, self.data.env_spec
        if references is None or spec is None or self.task is None or is_task(self.task, spec):
            return references, []
        return None, [f"Scores are not normalised, since the log's reference scores are for env='{as_id(spec)}'."]

    def description(self) -> dict[str, Any]:
        """The content of config.json."""
        blueprint = self.blueprint.to_json()
        env = self.env if self.env is None or isinstance(self.env, str) else "a factory"
        known = self.mdp and trees.digest({"transitions": self.mdp.transitions})
        return {
            "dataset": self.data.name if self.logged else None,
            "data_hash": self.data.hash,
            "release": releases.current(),
            "preset": self.preset,
            "steps": self.steps,
            "shards": self.shards,
            "round_updates": self.sampling.round_updates,
            "members": [{"seed": member.seed, "settings": member.settings} for member in self.members],
            "env": env,
            "task": self.task,
            "collected_in": env if self.sampling.uses(FRESH) else None,
            "finetunes": self.start.origin if self.start and self.start.finetunes else None,
            "started_from": self.start.origin if self.start and not self.start.finetunes else None,
            "held_out": self.held_out and self.held_out.hash,
            "dynamics": self.dynamics.hash if self.dynamics else known,
            "expert": None if self.expert is None else experts.identity(self.expert),
            "actions": {key: value for key, value in blueprint["codec"]["actions"].items() if key != "origin"},
            **blueprint,
        }


def make_job(
    algo: Any,
    data: Dataset | None,
    *,
    steps: int | None,
    seeds: int | Sequence[int],
    seed: int,
    preset: str | None,
    settings: Any,
    sweep: Mapping[str, Any] | None,
    env: EnvSource | None,
    round_updates: int | None,
    memory_budget_mb: float | None = None,
    held_out: Dataset | float | None = None,
    dynamics: Any = None,
    expert: Any = None,
    warm: WarmStart | None = None,
    stored: Mapping[str, Any] | None = None,
) -> Job:
    """`stored` describes the run that the workdir already holds."""
    data, held_out = sources.set_aside(data, held_out)
    logged = data is not None
    if data is None:
        if env is None:
            raise OffrlError("There is nothing to learn from; give a dataset, or an env for an online algorithm.")
        data = collect("random", env, PROBE_EPISODES)
    env = data.env if env is None else env
    algorithm = registry.resolve(algo, data.action_space.kind)
    if algorithm.solve or algorithm.model_based:
        check_plain(data, algorithm.name)
    stored = stored if stored and stored["algorithm"] == algorithm.name else None
    choice = _choice(algorithm, data, stored) if logged else Choice({})
    algorithm = dataclasses.replace(algorithm, overrides={**algorithm.overrides, **choice.settings})
    steps = choice.steps or DEFAULT_STEPS if steps is None else whole_number("steps", steps)
    if not logged and hasattr(algorithm.Config, "observation_scaling"):
        # Random episodes say little about the states that a trained policy visits, or what it earns.
        uncentred = {"reward_scaling": "rms"} if getattr(algorithm.Config, "reward_scaling", "") == "standard" else {}
        overrides = {**algorithm.overrides, "observation_scaling": "none", **uncentred}
        algorithm = dataclasses.replace(algorithm, overrides=overrides)
    if warm is not None:
        if algorithm.solve:
            raise OffrlError(f"{algorithm.name} has no network to start from another's; drop start_from.")
        algorithm = dataclasses.replace(algorithm, overrides={**algorithm.overrides, **warm.settings(algorithm.Config)})
    defaults, config = (registry.make_config(algorithm, preset, given, steps) for given in (None, settings))
    given = settings_of(settings) if isinstance(settings, algorithm.Config) else settings_dict(settings)
    replaced = changed_settings(defaults, config)
    if isinstance(settings, algorithm.Config):  # it may be an earlier run's, with that run's length
        replaced.pop("total_steps", None)
    if stored is not None:
        for name in sorted({*replaced, *(sweep or ())} - stored["config"].keys()):
            raise OffrlError(
                f"The workdir holds a run from before the setting {name}; drop it, or choose another workdir."
            )
        config = with_settings(config, {k: v for k, v in releases.former_defaults(stored).items() if k not in given})
    if dynamics is not None:
        config = with_settings(config, dynamics.settings_for(algorithm, settings))
    members = make_members(config, seeds, seed, sweep)
    for name, value in (pair for member in members for pair in member.settings.items()):
        replaced |= {} if value == getattr(config, name) else {name: value}

    sampling = sampling_of(algorithm, config, round_updates, [data])
    sampling = sources.without_log(sampling) if sampling.online and not logged else sampling
    sources.check_sources(algorithm, sampling, log=logged, env=env is not None, held_out=held_out is not None)
    if (expert is None) != (sampling.collection.expert_share is None):
        cure = "learns from an expert's labels; give it an expert" if expert is None else "asks no expert; drop expert"
        raise OffrlError(f"{algorithm.name} {cure}.")
    data = sources.best_episodes(data, sampling.best_share)
    held_out = held_out and sources.best_episodes(held_out, sampling.best_share)
    for log in filter(None, (data, held_out) if logged else ()):
        check_data(algorithm.name, sampling, log, getattr(config, "frame_stack", 1))
    data, mdp = (data, None) if env is None else sources.fitted_to(env, data, sampling)

    scaling: dict[str, Any] = {name: getattr(config, name) for name in CODEC_SETTINGS if hasattr(config, name)}
    discount = max(member.settings.get("discount", getattr(config, "discount", 1)) for member in members)
    codec, notes = Codec.fit(data, discount=discount, **scaling)
    notes = [*data.notes, *notes, *sources.unused_steps(algorithm.name, sampling, data)] if logged else []
    notes += _choice_notes(algorithm.name, choice, settings_of(config) | members[-1].settings, steps)
    if warm is not None:
        codec, data = warm.scaled_alike(codec, data, config)
        notes += clipping_notes(data, codec) if logged else []
    if codec.goal_parts and env is not None:
        env, unscored = sources.giving_goals(env, codec, needed=env != data.env)
        notes += unscored
    if held_out is not None:
        notes += clipping_notes(held_out := as_seen_by(codec, held_out), codec)
        if warm is not None and warm.blueprint.was_trained_on(held_out):
            raise OffrlError("start_from was trained on some held-out episodes; set the same ones aside for both runs.")
    blueprint = Blueprint(algorithm, config, codec.spec(data), codec).also_trained_on([data] if logged else [])
    start = None if warm is None else Start(warm.states(blueprint, members), warm.origin(), finetunes=False)
    if warm is not None:
        blueprint = dataclasses.replace(blueprint, trained_on=(*warm.blueprint.trained_on, *blueprint.trained_on))
    steps, shards = (0, 1) if algorithm.solve else (steps, count_shards(data, memory_budget_mb))
    if shards > 1:
        notes.append(
            f"The log takes {data.nbytes / 1e6:,.0f} MB, over the memory budget, so it streams in {shards} shards."
        )
    job = Job(
        blueprint, data, logged, sampling, members, steps, env, preset, notes, shards, start, warning=choice.warning
    )
    expert = None if expert is None else experts.as_expert(expert)
    return dataclasses.replace(job, held_out=held_out, dynamics=dynamics, expert=expert, mdp=mdp, replaced=replaced)


def _choice(algorithm: Algorithm, data: Dataset, stored: Mapping[str, Any] | None) -> Choice:
    """What the algorithm reads from the log. A run that another release began keeps what that one read."""
    if algorithm.choose_settings is None or (data.rewards is None and not issubclass(algorithm.Config, GoalConfig)):
        return Choice({})
    choice = algorithm.choose_settings(data)
    if stored is None or not releases.changed_since(stored):
        return choice
    kept = {name: stored["config"].get(name, getattr(algorithm.Config, name)) for name in choice.settings}
    return Choice(kept, steps=choice.steps and stored["steps"], warning=choice.warning)


def _choice_notes(name: str, choice: Choice, settings: Mapping[str, Any], steps: int) -> list[str]:
    kept = [settings[key] == value for key, value in choice.settings.items()]
    kept += [steps == choice.steps] if choice.steps else []
    if not (choice.reason and any(kept)):
        return []
    return [f"{name} chose {choice.reason}." + ("" if all(kept) else " Your own settings and steps replace these.")]
