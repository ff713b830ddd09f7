"""Going online with a log: whether fine-tuning first lowers the return, and how many steps it saves over `sac`.

The study `fall` keeps two episodes of the log by default: too few to learn the task from alone.
"""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from ml_collections import ConfigDict

import offrl
from offrl.algos import registry
from offrl.algos.config import GoalConfig
from offrl.algos.continuous import rlpd
from offrl.experiments import figures
from offrl.experiments.benchmarks.benchmark import learners_from_logs
from offrl.experiments.launch import Rows, chosen, launch, save, scored, sizes, train
from offrl.runtime.training.sources import WARMUP_STEPS

# A return counts as sac's once it has come this share of the way there from a random policy's.
REACHED = 0.95
NEED_WHOLE_EPISODES = ("dt", "off_policy_pg")


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "studies": "fall,sac",
            "dataset": "demo/pendulum",
            "env": "Pendulum-v1",
            "seeds": 3,
            "episodes": 20,
            # The study `fall`.
            "log_episodes": 2,  # 0 takes all
            "algos": "iql",  # names, or the groups model_free and model_based
            "steps": 10_000,
            "online_shares": (0.3, 0.6),  # the lengths of the fine-tunings, as shares of `steps`
            "online_share": 0.0,  # if not 0, one length in place of those
            "new_share": 0.5,
            "warmup": -1,  # -1 keeps the default
            "width": 64,  # of two hidden layers; 0 keeps each method's own
            "batch_size": 0,  # likewise
            # The study `sac`, in which every method has its defaults.
            "sac_steps": 5000,  # in the environment
        }
    )


def online_learners(kind: str) -> dict[str, list[str]]:
    """The methods that can be fine-tuned in an environment without goals, in two groups."""
    found = [registry.resolve(name, kind) for name in learners_from_logs(kind) if name not in NEED_WHOLE_EPISODES]
    found = [each for each in found if not issubclass(each.Config, GoalConfig)]
    return {
        "model_free": [each.name for each in found if not each.model_based],
        "model_based": [each.name for each in found if each.model_based],
    }


def fall(config: ConfigDict, workdir: Path | None, axes: Axes | None = None) -> Rows:
    """A row for each method offline, and one for each length of fine-tuning, which has what the run returns.

    Before any fallback, `last` is the last checkpoint's return, and `lowest` is the lowest of the ten evaluations.
    """
    data = offrl.load(config.dataset)
    data = data.take(np.arange(min(config.log_episodes or data.episodes, data.episodes)))
    shares = [config.online_share] if config.online_share else config.online_shares
    lengths = sorted({max(1, round(share * config.steps)) for share in shares})
    rows, scoring = [], {"env": config.env, "episodes": config.episodes}
    tuning = {"new_share": config.new_share, "warmup": None if config.warmup < 0 else config.warmup}
    settings = sizes(config) | ({"batch_size": config.batch_size} if config.batch_size else {})
    options = {"seeds": config.seeds, "config": settings, "eval_every": config.steps}
    for algo in chosen("algorithm", config.algos, registry.names(), online_learners(data.action_space.kind)):
        offline = train(f"{algo}-offline", workdir, algo, data, config.steps, **options, **scoring)
        rows.append({"algo": algo, "online_steps": 0, **scored(offline), "last": None, "lowest": None, "fallbacks": 0})
        for steps in lengths:
            name = f"{algo}-online-{steps}"
            online = train(name, workdir, offline, steps=steps, using=offrl.finetune, **tuning, **scoring)
            curve = _curve(online, start=offline)
            learned = {"last": curve[max(curve)], "lowest": min(curve[step] for step in curve if step)}
            fallbacks = online.result.get("chosen_steps", []).count(0)
            rows.append({"algo": algo, "online_steps": steps, **scored(online), **learned, "fallbacks": fallbacks})
        if axes is not None:
            axes.plot(list(curve), list(curve.values()), label=algo)
    return rows


def against_sac(config: ConfigDict, workdir: Path | None, axes: Axes | None = None) -> Rows:
    """A row for `sac` from scratch, and for `rlpd` and fine-tuned `auto` with half as many steps in the environment.

    `steps_to_sac` is at the first evaluation whose mean over seeds has sac's last return, or None.
    """
    data, half, own = offrl.load(config.dataset), config.sac_steps // 2, rlpd.Config()
    if config.sac_steps <= WARMUP_STEPS:
        raise offrl.OffrlError(f"sac acts at random for {WARMUP_STEPS:,} steps; give more sac_steps than that.")
    scoring: dict[str, Any] = {"env": config.env, "episodes": config.episodes}
    options = {"seeds": config.seeds, **scoring}
    sac = train("sac", workdir, "sac", None, config.sac_steps - WARMUP_STEPS, **options)
    scratch = train("rlpd", workdir, "rlpd", data, (half - own.random_steps) * own.updates_per_step, **options)
    offline = train("auto", workdir, "auto", data, eval_every=10**9, **options)
    tuned = train("auto-online", workdir, offline, steps=half, using=offrl.finetune, fallback=False, **scoring)
    curves = {
        "sac": (sac, _curve(sac, WARMUP_STEPS)),
        "rlpd": (scratch, _curve(scratch, own.random_steps, own.updates_per_step)),
        "auto, fine-tuned": (tuned, _curve(tuned, start=offline)),
    }
    random = float(offrl.evaluate("random", config.env, config.episodes).mean())
    level, rows = random + REACHED * (sac.scores[0].mean - random), []
    for name, (each, curve) in curves.items():
        reached = next((steps for steps, value in curve.items() if value >= level), None)
        rows.append({"method": name, "env_steps": max(curve), **scored(each), "steps_to_sac": reached})
        if axes is not None:
            axes.plot(list(curve), list(curve.values()), label=name)
    return rows


def _curve(
    run: offrl.Run, random_steps: int = 0, updates_per_step: int = 1, start: offrl.Run | None = None
) -> dict[int, float]:
    """The mean return over seeds, by steps in the environment."""
    means = run.history.dropna(subset="return").groupby("step")["return"].mean()
    first = {} if start is None else {0: start.scores[0].mean}
    return first | {random_steps + int(step) // updates_per_step: float(value) for step, value in means.items()}


STUDIES = {"fall": (fall, "the longest fine-tuning"), "sac": (against_sac, "with a log, and without")}


def run(config: ConfigDict, workdir: Path | None) -> Rows:
    studies, titles = zip(*(STUDIES[name] for name in chosen("study", config.studies, STUDIES)), strict=True)
    (figure, panels), rows = figures.grid(titles), []
    for study, axes in zip(studies, panels, strict=True):
        rows += study(config, workdir, axes)
        axes.set(xlabel="steps in the environment", ylabel="return")
        axes.legend()
    if workdir is not None:
        save(figure, workdir / "finetune.png")
    return rows


if __name__ == "__main__":
    launch(run, get_config())
