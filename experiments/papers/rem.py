"""Offline Q-learning on the replay of an online DQN, after Agarwal, Schuurmans and Norouzi (2020).

On each environment, five offline methods meet the DQN that made their log. On those in `ablate`, REM also learns
from shares of the log, from three logs of equal size, and with fewer heads. All scores are of last checkpoints.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict

import offrl
from offrl.experiments import figures
from offrl.experiments.launch import Rows, launch, save, scored, train

type Variant = tuple[str, str, str, offrl.Dataset, dict[str, Any]]  # study, label, algorithm, log, settings
LOGGING_EPSILON = 0.05


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "envs": "CartPole-v1,pgx/minatar-breakout",
            "ablate": "CartPole-v1",
            "algos": "dqn,c51,qr_dqn,ensemble_dqn,rem",
            "seeds": 3,
            "online_steps": 20_000,
            "experience_per_update": 2,
            "steps": 10_000,
            "episodes": 20,
            "hidden_sizes": (128, 128),  # for vectors; MinAtar games take their preset's
            "shares": (0.01, 0.1),
            "equal_share": 0.2,
            "heads": (1, 4, 16),
        }
    )


def first_steps(data: offrl.Dataset, order: np.ndarray, steps: float) -> offrl.Dataset:
    """The first episodes in this order that hold `steps` steps."""
    return data.take(order[: np.searchsorted(data.episode_lengths[order].cumsum(), steps) + 1])


def ablations(config: ConfigDict, env: str, online: offrl.Run) -> Iterator[Variant]:
    replay = online.replays[0]
    in_time, shuffled = np.arange(replay.episodes), np.random.default_rng(0).permutation(replay.episodes)
    for share in config.shares:
        yield "log size", f"{share:.0%}", "rem", first_steps(replay, shuffled, share * replay.steps), {}
    yield "log size", "100%", "rem", replay, {}

    size, final_policy = config.equal_share * replay.steps, online.policies[0].with_mode("epsilon", LOGGING_EPSILON)
    yield "log of equal size", "whole replay", "rem", first_steps(replay, shuffled, size), {}
    yield "log of equal size", "early replay", "rem", first_steps(replay, in_time, size), {}
    typical = offrl.collect(final_policy, env, config.episodes).episode_lengths.mean()
    final = offrl.collect(final_policy, env, int(2 * size / typical) + 1)
    yield "log of equal size", "final policy", "rem", first_steps(final, np.arange(final.episodes), size), {}

    for heads in config.heads:
        yield "heads", str(heads), "rem", replay, {"heads": heads}
    yield "heads", "200", "rem", replay, {}


def on_env(config: ConfigDict, env: str, workdir: Path | None) -> Iterator[dict[str, Any]]:
    def fit(name: str, algo: str, data: Any, steps: int, settings: dict[str, Any], seeds: int) -> offrl.Run:
        preset, sizes = ("minatar", {}) if "minatar" in env.lower() else (None, {"hidden_sizes": config.hidden_sizes})
        options = {"seeds": seeds, "env": env, "episodes": config.episodes, "eval_every": steps, "preset": preset}
        return train(f"{env}/{name}", workdir, algo, data, steps, config=sizes | settings, **options)

    def row(study: str, label: str, run: offrl.Run, data: offrl.Dataset) -> dict[str, Any]:
        log = {"log_steps": data.steps, "log_return": float(data.returns.mean())}
        return {"env": env, "study": study, "run": label, **log, **scored(run)}

    online = fit(
        "online", "online_dqn", None, config.online_steps, {"experience_per_update": config.experience_per_update}, 1
    )
    yield row("method", "online dqn", online, online.replays[0])
    variants: list[Variant] = [("method", algo, algo, online.replays[0], {}) for algo in config.algos.split(",")]
    if env in config.ablate.split(","):
        variants += ablations(config, env, online)
    runs: dict[str, offrl.Run] = {}
    for study, label, algo, data, settings in variants:
        name = "-".join([algo, data.hash[:8], *(f"{key}{value}" for key, value in settings.items())])
        if name not in runs:
            runs[name] = fit(name, algo, data, config.steps, settings, config.seeds)
        yield row(study, label, runs[name], data)


def plot(rows: Rows) -> Figure:
    panels = list(dict.fromkeys((row["env"], row["study"]) for row in rows))
    figure, grid = figures.grid([f"{env}\n{study}" for env, study in panels])
    for panel, axes in zip(panels, grid, strict=True):
        shown = [row for row in rows if (row["env"], row["study"]) == panel]
        figures.bars(axes, [row["run"] for row in shown], shown)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    return figure


def run(config: ConfigDict, workdir: Path | None) -> Rows:
    rows = [row for env in config.envs.split(",") for row in on_env(config, env, workdir)]
    if workdir is not None:
        save(plot(rows), workdir / "rem.png")
    return rows


if __name__ == "__main__":
    launch(run, get_config())
