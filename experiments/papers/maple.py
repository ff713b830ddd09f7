"""MAPLE against its baselines and against itself, after Chen and others (2021).

On each dataset, the studies are `methods`; `ablations`, without context and as MOPO with MAPLE's settings; `horizon`;
and `members`. `hidden_sign` needs no dataset: it is a task that only a policy with memory can solve. A D4RL task's
name brings the settings of MAPLE's record and the task's termination rule, and "d4rl" stands for the paper's twelve,
which are v0. Scores are of last checkpoints, with 95% intervals over seeds.
"""

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict

import offrl
from offrl.algos import registry
from offrl.algos.model_based import maple, mopo
from offrl.algos.settings import settings_of
from offrl.data import Batch
from offrl.data.errors import unknown
from offrl.data.table import Table
from offrl.envs import hidden_sign
from offrl.experiments.benchmarks.d4rl_records import RECORDS
from offrl.experiments.benchmarks.d4rl_tasks import GROUPS, TASKS
from offrl.experiments.launch import Rows, chosen, launch, save, train

STUDIES = ("hidden_sign", "methods", "ablations", "horizon", "members")
LEVELS = ("random", "medium", "medium-replay", "medium-expert")
# The horizon and λ on each level, as MOPO's authors chose them. `mopo`'s records are of a rerun, tuned for v2.
MOPO_TUNING = {
    f"{body}-{level}": {"horizon": horizon, "penalty": penalty}
    for body, tuned in {
        "halfcheetah": ((5, 0.5), (1, 1.0), (5, 1.0), (5, 5.0)),
        "hopper": ((5, 1.0), (5, 5.0), (5, 1.0), (5, 1.0)),
        "walker2d": ((1, 1.0), (5, 5.0), (1, 1.0), (1, 2.0)),
    }.items()
    for level, (horizon, penalty) in zip(LEVELS, tuned, strict=True)
}
D4RL = {name: task for name, task in TASKS.items() if ("maple", task.dataset) in RECORDS}
PATH_STEPS, PROBED_STEPS, PROBE_EPISODES = 40, (0, 1, 2, 3, 5), 200


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "studies": ",".join(STUDIES),
            "datasets": "demo/pendulum",  # D4RL tasks, or SOURCE@ENV, separated by commas
            "data_dir": ".",  # of D4RL's files
            "algos": "maple,mopo,sac,bear,brac_v,cql,bc",
            "seeds": 3,
            "steps": 10_000,  # the paper's are 1,000,000
            "episodes": 10,
            "horizons": (1, 5, 10, 20),
            "members": (20, 200),
            "settings": "{}",  # JSON, for every algorithm that has them
        }
    )


class Variant(NamedTuple):
    study: str
    label: str
    algo: str
    settings: dict[str, Any]
    preset: str | None = None  # on a D4RL task, in place of the task's own


@dataclasses.dataclass
class Bench:
    """One log, with the models and the runs that were made from it."""

    name: str
    data: offrl.Dataset
    env: Any
    config: ConfigDict
    workdir: Path | None
    worlds: np.ndarray | None = None
    models: dict[str, offrl.Dynamics] = dataclasses.field(default_factory=dict)
    runs: dict[str, offrl.Run] = dataclasses.field(default_factory=dict)

    @classmethod
    def open(cls, name: str, config: ConfigDict, workdir: Path | None) -> Bench:
        if name in D4RL:
            return cls(name, D4RL[name].load(config.data_dir), D4RL[name].env, config, workdir)
        source, _, env = name.partition("@")
        data = offrl.load(source)
        if not (env or data.env):
            raise offrl.OffrlError(f"{source} names no environment to score in; write it as {source}@ENV.")
        return cls(source, data, env or data.env, config, workdir)

    def model(self, settings: dict[str, Any]) -> offrl.Dynamics:
        own = {name: value for name, value in settings.items() if name.startswith("model_")}
        if (name := self._name_of(own)) not in self.models:
            folder = self.workdir and self.workdir / "models" / name
            if folder is not None and (folder / "model.json").exists():
                self.models[name] = offrl.load_dynamics(folder)
            else:
                rule = D4RL[self.name].termination if self.name in D4RL else None
                self.models[name] = offrl.fit_dynamics(self.data, own, termination=rule, worlds=self.worlds)
                if folder is not None:
                    self.models[name].save(folder)
        return self.models[name]

    def settings(self, variant: Variant) -> dict[str, Any]:
        algorithm, preset, tuned = registry.resolve(variant.algo, self.data.action_space.kind), None, {}
        if task := D4RL.get(self.name):
            wanted, dataset = (variant.preset, variant.algo, *task.presets), task.dataset or ""
            preset = next((name for name in wanted if name in algorithm.presets), None)
            if variant.algo == "maple":
                tuned = dict(RECORDS[variant.preset or "maple", dataset].settings)
            elif variant.algo == "mopo" and variant.preset is None:
                tuned = MOPO_TUNING[dataset]
        asked = {name: value for name, value in _given(self.config).items() if hasattr(algorithm.Config, name)}
        return settings_of(registry.make_config(algorithm, preset, tuned | asked | variant.settings, self.config.steps))

    def run(self, variant: Variant) -> offrl.Run:
        config, settings = self.config, self.settings(variant)
        if (name := f"{variant.algo}-{self._name_of(settings)}") not in self.runs:
            options = {"seeds": config.seeds, "env": self.env, "episodes": config.episodes, "eval_every": config.steps}
            options["dynamics"] = self.model(settings) if "model_members" in settings else None
            self.runs[name] = train(
                name, self.workdir, variant.algo, self.data, config.steps, config=settings, **options
            )
        return self.runs[name]

    def row(self, variant: Variant) -> dict[str, Any]:
        score = self.run(variant).scores[0]
        named = {"dataset": self.name, "study": variant.study, "run": variant.label}
        scores = {"return": score.mean, "low": score.low, "high": score.high, "normalized": score.normalized}
        return {**named, **scores, "log_return": float(self.data.returns.mean())}

    def _name_of(self, settings: dict[str, Any]) -> str:
        return hashlib.sha256(f"{self.data.hash}{settings}".encode()).hexdigest()[:10]


MAPLE = Variant("ablations", "maple", "maple", {})
NO_CONTEXT = Variant("ablations", "no context", "maple", {"context_size": 0})


def _given(config: ConfigDict) -> dict[str, Any]:
    try:
        given = dict(json.loads(config.settings))
    except TypeError, ValueError:
        raise offrl.OffrlError("settings must be a JSON object, like '{\"batch_size\": 64}'.") from None
    known = {name for algo in ("maple", *config.algos.split(",")) for name in _setting_names(algo)}
    for name in given.keys() - known:
        raise unknown("setting", name, known)
    return given


def _setting_names(algo: str) -> list[str]:
    return list(settings_of(registry.resolve(algo, registry.kinds(algo)[0]).Config()))


def variants(bench: Bench) -> Iterator[Variant]:
    config, own = bench.config, bench.settings(MAPLE)
    for algo in config.algos.split(","):
        if bench.data.action_space.kind in registry.kinds(algo):
            yield Variant("methods", algo, algo, {})
    yield from (MAPLE, NO_CONTEXT)
    loose = {name: own[name] for name in (*mopo.LOOSE, "target_entropy")}
    yield Variant("ablations", "loose mopo", "mopo", loose, "loose")
    yield from (Variant("horizon", str(horizon), "maple", {"horizon": horizon}) for horizon in config.horizons)
    for count in config.members:
        yield Variant("members", str(count), "maple", {"model_members": count}, "maple_200" if count >= 200 else None)


def contexts(policy: offrl.Policy, episodes: Batch) -> np.ndarray:
    """z at each step of episodes of shape (batch, time)."""
    return np.asarray(maple.along(policy.params, episodes)[1][..., : policy.config.context_size])


def context_paths(bench: Bench) -> Figure:
    """The first seed runs from one logged start in each elite. Its context is shown by two principal components."""
    policy = bench.run(MAPLE).policies[0]
    codec, config = policy.actor.blueprint.codec, policy.config.replace(horizon=PATH_STEPS)
    model = bench.model(bench.settings(MAPLE)).for_codec(codec)
    starts = jax.device_put(Table.from_dataset(bench.data.take([0]), codec)).read(jnp.zeros_like(model.elites))
    memory = maple.init_carry(policy.params, len(model.elites), config)
    behave = maple.exploring(policy.params, config)
    steps = mopo.roll_out(model, starts, behave, memory, jax.random.key(0), config, model.elites)
    paths = contexts(policy, jax.tree.map(lambda column: column.swapaxes(0, 1), steps))
    paths = paths - paths.mean((0, 1))
    components = paths @ np.linalg.svd(np.concatenate(paths), full_matrices=False)[2][:2].T
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    figure.suptitle(f"{bench.name}: the context within an episode, coloured by the model that ran")
    for number, component in enumerate(np.moveaxis(components, -1, 0), start=1):
        axes = figure.add_subplot(1, 2, number, xlabel="step", ylabel=f"component {number} of z")
        axes.plot(np.where(np.asarray(steps.valid), component.T, np.nan))
    return figure


def probe_accuracies(policy: offrl.Policy) -> np.ndarray:
    """After each number of steps in the real task: how often a linear probe reads the sign from z, in new episodes."""

    def played(sign: int) -> np.ndarray:
        log = offrl.collect(policy, lambda: hidden_sign.HiddenSign(sign), PROBE_EPISODES, seed=1 + sign)
        table = jax.device_put(Table.from_dataset(log, policy.actor.blueprint.codec))
        return contexts(policy, table.read(jnp.arange(len(log)).reshape(PROBE_EPISODES, -1)))

    features = np.pad(np.concatenate([played(-1), played(1)]), [(0, 0), (0, 0), (0, 1)], constant_values=1)
    signs, accuracies = np.repeat([-1, 1], PROBE_EPISODES), []
    for at_step in features.swapaxes(0, 1):
        weights = np.linalg.lstsq(at_step[::2], signs[::2])[0]
        accuracies.append((np.sign(at_step[1::2] @ weights) == signs[1::2]).mean())
    return np.array(accuracies)


def hidden_sign_bench(config: ConfigDict, workdir: Path | None) -> Bench:
    data, signs = hidden_sign.random_log()
    return Bench("hidden_sign", data, hidden_sign.HiddenSign, config, workdir, signs)


def hidden_sign_rows(bench: Bench) -> tuple[Rows, Rows]:
    """The returns, and the probe's accuracy for each seed."""
    rows = [bench.row(variant._replace(study="memory")) for variant in (MAPLE, NO_CONTEXT)]
    told = rows[0] | {"run": "told the sign", "return": hidden_sign.informed_return(), "low": None, "high": None}
    probes = [
        {"probe_of_seed": seed, **{f"after_{step}": accuracies[step] for step in PROBED_STEPS}}
        for seed, accuracies in enumerate(map(probe_accuracies, bench.run(MAPLE).policies))
    ]
    return [told, *rows], probes


def plot(rows: Rows) -> Figure:
    datasets, studies = (list(dict.fromkeys(row[key] for row in rows)) for key in ("dataset", "study"))
    figure = Figure(figsize=(3.4 * len(studies), 3.2 * len(datasets)), layout="constrained")
    for dataset, study in dict.fromkeys((row["dataset"], row["study"]) for row in rows):
        shown = [row for row in rows if (row["dataset"], row["study"]) == (dataset, study)]
        place = datasets.index(dataset) * len(studies) + studies.index(study) + 1
        axes = figure.add_subplot(len(datasets), len(studies), place, title=f"{dataset}\n{study}", ylabel="return")
        labels, means = ([row[key] for row in shown] for key in ("run", "return"))
        margins = [0 if row["high"] is None else row["high"] - row["return"] for row in shown]
        axes.errorbar(labels, means, margins, fmt="o-" if study in ("horizon", "members") else "o", capsize=3)
        axes.axhline(shown[0]["log_return"], color="grey", linestyle="--", label="the log")
        axes.set_xticks(labels, labels, rotation=30, ha="right")
    figure.axes[0].legend()
    return figure


def run(config: ConfigDict, workdir: Path | None) -> Rows:
    studies, rows, probes = set(chosen("study", config.studies, STUDIES)), [], []  # type: ignore[var-annotated]

    def draw_paths(bench: Bench) -> None:
        if workdir is not None:
            save(context_paths(bench), workdir / f"context-{Path(bench.name).stem}.png")

    if "hidden_sign" in studies:
        rows, probes = hidden_sign_rows(bench := hidden_sign_bench(config, workdir))
        draw_paths(bench)
    groups = {"d4rl": GROUPS["locomotion_v0"]}
    names = [name for given in config.datasets.split(",") for name in groups.get(given, [given])]
    for name in names if studies - {"hidden_sign"} else ():
        bench = Bench.open(name, config, workdir)
        rows += [bench.row(variant) for variant in variants(bench) if variant.study in studies]
        if "ablations" in studies:
            draw_paths(bench)
    if workdir is not None:
        save(plot(rows), workdir / "maple.png")
    return rows + probes


if __name__ == "__main__":
    launch(run, get_config())
