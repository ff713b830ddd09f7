"""LSPI on the chain walks of Lagoudakis and Parr (2003), from logs of random actions.

Compares LSTD-Q with Bellman residual minimisation as the evaluation step. `loss` is the exact value that the policy
gives up against the optimum, from a uniform start.
"""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict

import offrl
from offrl.algos.exact import lspi, operators, planning
from offrl.data.errors import OffrlWarning
from offrl.envs import tasks
from offrl.experiments.launch import Rows, launch, save

# Features, states, rewarded states, samples and settings.
CASES: list[tuple[str, int, tuple[int, ...], int, dict[str, Any]]] = [
    ("degree 2", 4, (1, 2), 50, {"features": "polynomial", "degree": 2}),
    ("degree 4", 20, (0, 19), 5000, {"features": "polynomial", "degree": 4}),
    ("degree 4", 50, (9, 40), 10_000, {"features": "polynomial", "degree": 4}),
    ("10 radial", 50, (9, 40), 10_000, {"features": "radial", "centres": 10, "width": 0.8}),
]
TIE = 1e-6


def get_config() -> ConfigDict:
    return ConfigDict({"seeds": 10, "sample_factor": 1, "episode_steps": 10})


def run(config: ConfigDict, workdir: Path | None) -> Rows:
    rows: Rows = []
    figure = Figure(figsize=(3.5 * len(CASES), 3), layout="constrained")
    for axes, (features, states, rewarded, samples, settings) in zip(
        figure.subplots(1, len(CASES)), CASES, strict=True
    ):
        mdp, episodes = tasks.chain_walk(states, rewarded), config.sample_factor * samples // config.episode_steps
        optimal = planning.value_iteration(mdp)
        logs = [mdp.sample(None, episodes, config.episode_steps, seed) for seed in range(config.seeds)]
        axes.plot(optimal.q_values @ [-1, 1], color="black", label="exact")
        for evaluation in lspi.EVALUATIONS:
            chosen = {**settings, "evaluation": evaluation, "discount": mdp.discount}
            with warnings.catch_warnings(action="ignore", category=OffrlWarning):  # the table counts these
                policies = [offrl.train("lspi", log, config=chosen, progress=False).policies[0] for log in logs]
            tables = np.array([mdp.policy_table(policy) for policy in policies])
            wrong = ((tables * operators.gaps(optimal.q_values)).sum(-1) > TIE).sum(1)
            rows.append(
                {
                    "states": states,
                    "features": features,
                    "samples": logs[0].steps,
                    "evaluation": evaluation,
                    "optimal_share": float((wrong == 0).mean()),
                    "wrong_states": float(wrong.mean()),
                    "loss": float(
                        np.mean([mdp.policy_value(optimal.policy) - mdp.policy_value(each) for each in tables])
                    ),
                    "converged_share": float(np.mean([policy.params["converged"] for policy in policies])),
                    "iterations": float(np.mean([policy.params["iterations"] for policy in policies])),
                }
            )
            axes.plot(policies[0].q_values(np.arange(states)) @ [-1, 1], label=evaluation)
        axes.axhline(0, color="grey", linewidth=0.5)
        axes.set(title=f"{states} states, {features}", xlabel="state", ylabel="Q(right) - Q(left), first seed")
    if workdir is not None:
        figure.axes[0].legend()
        save(figure, workdir / "lspi.png")
    return rows


if __name__ == "__main__":
    launch(run, get_config())
