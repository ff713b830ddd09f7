"""Why learning from a log needs a constraint, and which kind, after Levine, Kumar, Tucker and Fu (2020).

Four studies on Pendulum, or on `dataset` and `env`. The narrow log is a good controller with little noise, so most
actions are never tried. The mixed one blends controllers of which none is good.

    blow_up     plain SAC's values and returns on more and less of the narrow log, beside constrained methods
    families    constraints against uncertainty, on the least of it
    strength    a sweep of ReBRAC's constraint, on both logs
    stitching   SARSA against IQL on the mixed log
"""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict

import offrl
from offrl.envs.demo import controller_log, swing_up
from offrl.experiments import figures
from offrl.experiments.launch import Rows, launch, save, scored, sizes, train


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "dataset": "",  # in place of the narrow log
            "mixed_dataset": "",
            "env": "Pendulum-v1",
            "log_episodes": (100, 10, 3),
            "constrained": "td3_bc,iql,cql",
            "uncertain": "sac_n,sac_lcb,edac",
            "strengths": (0.0, 0.01, 0.1, 1.0, 10.0),
            "seeds": 3,
            "steps": 8000,
            "episodes": 20,
            "width": 64,  # of two hidden layers; 0 keeps each method's own
        }
    )


def narrow_controller(observations: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return swing_up(observations, rng, strength=1.0, noise=0.02)


def mixed_controller(observations: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each environment keeps one of three habits: it works against the swing, does nothing, or helps too gently."""
    return swing_up(observations, rng, strength=np.resize([-0.2, 0.0, 0.2], len(observations)), noise=1.0)


def row(study: str, run: offrl.Run, log: str, data: offrl.Dataset, point: int = 0) -> dict[str, Any]:
    seeds = len(run.scores[point].returns)
    last = run.result["diagnostics"][point * seeds : (point + 1) * seeds]
    swept = "".join(f" {value:g}" for value in run.members[point * seeds].settings.values())

    def mean(name: str) -> float | None:
        values = [member[name] for member in last if member.get(name) is not None]
        return float(np.mean(values)) if values else None

    return {
        "study": study,
        "run": run.result["algorithm"] + swept,
        "log": log,
        "log_return": float(data.returns.mean()),
        **scored(run, point),
        **{name: mean(name) for name in ("q_mean", "q_ceiling", "action_distance")},
    }


def plot(rows: Rows, curves: dict[str, offrl.Run]) -> Figure:
    titles = ["what the critics believe", "what the policy earns", "families", "strength", "stitching"]
    figure, (believed, earned, *bars) = figures.grid(titles)
    for label, run in curves.items():
        style = "-" if run.result["algorithm"] == "sac" else "--"
        figures.curve(believed, run, "q_mean", label, linestyle=style)
        figures.curve(earned, run, "return", label, linestyle=style)
    believed.set_yscale("symlog")
    believed.legend(fontsize="small")
    for study, axes in zip(titles[2:], bars, strict=True):
        shown = [row for row in rows if row["study"] == study]
        several = len({row["log"] for row in shown}) > 1
        figures.bars(axes, [f"{row['run']}, {row['log']}" if several else row["run"] for row in shown], shown)
    return figure


def run(config: ConfigDict, workdir: Path | None) -> Rows:
    def log(path: str, controller: Any, episodes: int) -> offrl.Dataset:
        return offrl.load(path) if path else controller_log(config.env, controller, episodes, controller.__name__)

    narrow = log(config.dataset, narrow_controller, max(config.log_episodes))
    logs = {f"{count} episodes": narrow.take(np.arange(min(count, narrow.episodes))) for count in config.log_episodes}
    least = f"{min(config.log_episodes)} episodes"
    logs["mixed"] = log(config.mixed_dataset, mixed_controller, 150)
    rows: Rows = []
    curves = {}

    def fit(study: str, algo: str, log: str, **more: Any) -> offrl.Run:
        options = {"seeds": config.seeds, "env": config.env, "episodes": config.episodes, "config": sizes(config)}
        run = train(f"{algo}-{log.replace(' ', '-')}", workdir, algo, logs[log], config.steps, **options, **more)
        rows.extend(row(study, run, log, logs[log], point) for point in range(len(run.scores)))
        return run

    for name in list(logs)[:-1]:
        curves[f"sac, {name}"] = fit("blow_up", "sac", name)
    for algo in config.constrained.split(","):
        curves[f"{algo}, {least}"] = fit("families", algo, least)
    for algo in ("bc", *config.uncertain.split(",")):
        fit("families", algo, least)
    for name in (least, "mixed"):
        fit("strength", "rebrac", name, sweep={"actor_penalty": config.strengths})
    for algo in ("bc", "sarsa", "iql"):
        fit("stitching", algo, "mixed")
    if workdir is not None:
        save(plot(rows, curves), workdir / "distribution_shift.png")
    return rows


if __name__ == "__main__":
    launch(run, get_config())
