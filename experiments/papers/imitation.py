"""What each imitation method is for, in five studies. All scores are of last checkpoints.

demonstrations: return against the episodes that an expert labels, for BC, DAgger, GAIL and AIRL. Each adversarial
    method stands beside a control whose discriminator is frozen, which shows what the task gives away.
horizon: with equally many labels, cloning's cost grows with the square of the horizon and DAgger's in proportion.
obstacle: a Gaussian head averages the two ways round a block, and drives into it.
cue: only a recurrent policy remembers a sign.
reward: a grid's true reward, and those that maxent_irl recovers from demonstrations.
"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict

import offrl
from offrl.algos.exact.planning import soft_value_iteration
from offrl.algos.imitation.bc import HEADS
from offrl.envs import demonstrated
from offrl.envs.tabular import TabularMDP
from offrl.envs.tasks import MOVES
from offrl.experiments.launch import Rows, chosen, launch, save, train
from offrl.runtime.suite.catalogue import POLICIES, TASKS

type Row = dict[str, Any]
SMALL = {"hidden_sizes": (64, 64), "learning_rate": 3e-3, "batch_size": 128}
DAGGER_ROUNDS, GRID_SIDE = 10, 7


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "studies": ",".join(STUDIES),
            "seeds": 3,
            "episodes": 20,
            "env": "Pendulum-v1",
            "expert": "",  # a saved policy; by default the suite's for a robot, and otherwise SAC is trained to be one
            "expert_steps": 10_000,
            "demonstrations": (1, 3, 10),
            "adversarial_steps": 8000,
            "generator": "",  # sac or ppo; by default each method's own
            "cloning_steps": 3000,
            "labels": 500,  # on the tightrope
            "horizons": (5, 10, 20, 40, 80),
        }
    )


@dataclasses.dataclass(frozen=True)
class Study:
    name: str
    config: ConfigDict
    workdir: Path | None
    figure: Figure

    def fit(self, label: str, algo: str, data: Any, steps: int, **options: Any) -> offrl.Run:
        options = {"seeds": self.config.seeds, "episodes": self.config.episodes, "eval_every": steps} | options
        return train(f"{self.name}/{label}", self.workdir, algo, data, steps, **options)

    def aggregate(self, label: str, env: Any, expert: Any, labels: int, log: Any = None) -> offrl.Run:
        """DAgger, with this many questions in all."""
        updates = -(-self.config.cloning_steps // DAGGER_ROUNDS)
        settings = SMALL | {"envs": 1, "round_steps": -(-labels // DAGGER_ROUNDS), "updates_per_round": updates}
        return self.fit(label, "dagger", log, updates * DAGGER_ROUNDS, env=env, expert=expert, config=settings)

    def row(self, method: str, at: int | None, measure: str, values: Any) -> Row:
        scores = {"mean": float(np.mean(values)), "seeds": np.round(values, 2).tolist()}
        return {"study": self.name, "method": method, "at": at, "measure": measure, **scores}

    def draw_curves(self, rows: Rows, **labels: Any) -> Rows:
        axes = self.figure.add_subplot(xscale="log", ylabel=rows[0]["measure"], **labels)
        for method in dict.fromkeys(row["method"] for row in rows):
            at, means, seeds = zip(
                *((r["at"], r["mean"], r["seeds"]) for r in rows if r["method"] == method), strict=True
            )
            if at == (None,):
                axes.axhline(means[0], color=f"C{len(axes.lines)}", linestyle="--", label=method)
            else:
                (line,) = axes.plot(at, means, "o-", color=f"C{len(axes.lines)}", label=method)
                axes.fill_between(at, np.min(seeds, 1), np.max(seeds, 1), color=line.get_color(), alpha=0.15)
        axes.legend()
        return rows


def _scores_by_demonstrations(study: Study) -> Iterator[Row]:
    config, env = study.config, study.config.env
    stored = {task.env: POLICIES / task.best for task in TASKS.values() if isinstance(task.best, str)}
    if folder := config.expert or stored.get(env):
        expert = offrl.load_policy(folder)
    else:
        settings = {"hidden_sizes": (64, 64), "actor_decay": True}
        expert = study.fit("expert", "sac", None, config.expert_steps, env=env, config=settings, seeds=1).policies[0]
    returns = [offrl.evaluate(expert, env, config.episodes, seed).mean() for seed in range(config.seeds)]
    yield study.row("expert", None, "return", returns)
    shown = offrl.collect(expert, env, max(config.demonstrations), seed=config.seeds)
    generator = {"generator": config.generator} if config.generator else {}
    for count in config.demonstrations:
        data = shown.take(np.arange(count))
        runs = {
            "bc": study.fit(f"bc-{count}", "bc", data, config.cloning_steps, env=env, config=SMALL),
            "dagger": study.aggregate(f"dagger-{count}", env, expert, data.steps),
        }
        if count > 1:
            first = shown.take([0])
            runs["dagger, from one episode"] = study.aggregate(
                f"shown-{count}", env, expert, data.steps - first.steps, first
            )
        for algo in ("gail", "airl"):
            runs[algo] = study.fit(f"{algo}-{count}", algo, data, config.adversarial_steps, env=env, config=generator)
        yield from (study.row(algo, count, "return", run.returns) for algo, run in runs.items())
    for algo in ("gail", "airl"):
        frozen = generator | {"discriminator_updates": 0}
        control = study.fit(f"{algo}-frozen", algo, shown, config.adversarial_steps, env=env, config=frozen)
        yield study.row(f"{algo}, frozen", None, "return", control.returns)


def demonstrations(study: Study) -> Rows:
    return study.draw_curves(list(_scores_by_demonstrations(study)), xlabel="episodes labelled", title=study.config.env)


def horizon(study: Study) -> Rows:
    config, (rope, expert) = study.config, demonstrated.tightrope()
    assert rope.horizon is not None
    # Each seed has demonstrations of its own, as DAgger's have.
    logs = [rope.sample(expert, -(-config.labels // rope.horizon), seed=seed) for seed in range(config.seeds)]
    policies = {
        "bc": [
            study.fit(f"bc-{seed}", "bc", log, config.cloning_steps, config=SMALL, seeds=[seed]).policies[0]
            for seed, log in enumerate(logs)
        ],
        "dagger": study.aggregate("dagger", rope.env, expert.item, config.labels).policies,
    }
    rows = [
        study.row(algo, steps, "steps lost", [steps - rope.policy_value(policy, steps) for policy in trained])
        for algo, trained in policies.items()
        for steps in config.horizons
    ]
    return study.draw_curves(rows, xlabel="horizon", title=f"A tightrope, from {config.labels} labels")


def obstacle(study: Study) -> Rows:
    task, rows = demonstrated.Obstacle, []
    data = demonstrated.demonstrations(task, 200)
    for head, axes in zip(HEADS, study.figure.subplots(2, len(HEADS) // 2, sharex=True, sharey=True).flat, strict=True):
        run = study.fit(head, "bc", data, study.config.cloning_steps, env=task, config=SMALL | {"head": head})
        drawn = [offrl.collect(policy.with_mode("sample"), task, 100) for policy in run.policies]
        rows.append(study.row(head, None, "passed, greedy", run.returns))
        rows.append(study.row(head, None, "passed, sampled", [log.returns.mean() for log in drawn]))
        for episode in (drawn[0].take([index]) for index in range(40)):
            path = np.vstack([episode.observations, episode.next_observations[-1:]])
            axes.plot(*path.T, color="C0" if episode.returns[0] else "C3", alpha=0.4)
        axes.fill_between(task.BLOCK, -task.HALF_WIDTH, task.HALF_WIDTH, color="grey")
        axes.set_title(head)
    return rows


def cue(study: Study) -> Rows:
    task, rows = demonstrated.Cue, []
    data = demonstrated.demonstrations(task, 100)
    for memory in (1, task.DELAY // 2, task.DELAY + 1):
        settings, steps = SMALL | {"memory": memory, "batch_size": 32}, study.config.cloning_steps // 3
        run = study.fit(f"memory-{memory}", "bc", data, steps, env=task, config=settings, episodes=200)
        rows.append(study.row("bc", memory, "right turns", run.returns))
    return study.draw_curves(rows, xlabel="observations remembered", title=f"A cue {task.DELAY} steps earlier")


def hills() -> TabularMDP:
    """A slippery grid with a high hill, a low one and a pit."""
    cells = np.array(list(np.ndindex(GRID_SIDE, GRID_SIDE)))
    reached = (cells[:, None] + MOVES).clip(0, GRID_SIDE - 1) @ [GRID_SIDE, 1]
    moves = np.eye(len(cells))[reached]
    heights = np.exp(-np.square(cells[:, None] - [(1, 5), (5, 1), (3, 3)]).sum(-1) / 2) @ [1, 0.7, -1]
    rewards, initial = heights[:, None].repeat(len(MOVES), 1), np.full(len(cells), 1 / len(cells))
    return TabularMDP(0.8 * moves + 0.2 * moves.mean(1, keepdims=True), rewards, initial, 0.9, 30, "hills")


def reward(study: Study) -> Rows:
    grid, rows = hills(), []
    data, states = grid.sample(soft_value_iteration(grid).policy, 2000), np.arange(grid.states)
    positions = np.array(np.divmod(states, GRID_SIDE)).T / (GRID_SIDE - 1) * 4 - 2
    models: dict[str, Row] = {"linear": {}, "neural": {"reward_model": "neural", "feature_table": positions.tolist()}}
    maps = {"true": grid.rewards[:, 0]}
    for name, settings in models.items():
        settings = settings | {"state_only": True, "discount": grid.discount}
        learned = study.fit(name, "maxent_irl", data, 1, env=grid.env, config=settings, seeds=1).rewards[0]
        maps[name] = learned(states, np.zeros_like(states))
        rows.append(study.row(name, None, "correlation", [np.corrcoef(maps["true"], maps[name])[0, 1]]))
    for (name, values), axes in zip(maps.items(), study.figure.subplots(1, len(maps)), strict=True):
        # No demonstration can show a constant.
        image = axes.imshow((values - values.mean()).reshape(GRID_SIDE, -1), cmap="RdBu", vmin=-1, vmax=1)
        axes.set(title=f"{name} reward", xticks=[], yticks=[])
    study.figure.colorbar(image, ax=study.figure.axes, shrink=0.5)
    return rows


STUDIES = {study.__name__: study for study in (demonstrations, horizon, obstacle, cue, reward)}


def run(config: ConfigDict, workdir: Path | None) -> Rows:
    rows = []
    for name in chosen("study", config.studies, STUDIES):
        figure = Figure(figsize=(7, 4), layout="constrained")
        rows += STUDIES[name](Study(name, config, workdir, figure))
        if workdir is not None:
            save(figure, workdir / f"{name}.png")
    return rows


if __name__ == "__main__":
    launch(run, get_config())
