"""The exact parts of the consistency experiment: action gaps, and delusional bias."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict

from offrl.algos.exact import operators, pcql, pcvi, planning
from offrl.algos.exact.q_learning import REPLAYS, linear_q_learning
from offrl.envs import tasks
from offrl.experiments.launch import Rows, save

OPERATORS = {
    "bellman": operators.bellman,
    "consistent": operators.consistent,
    "advantage": operators.advantage_learning,
    "persistent": operators.persistent_advantage_learning,
}
DISCOUNTS = (0.0, 0.2, 0.4, 0.6, 0.8, 0.9, 1.0)
EPSILONS = (1.0, 0.5)
RUNS_PER_SEED = 20  # runs are vectorised, so more cost little


def action_gaps(config: ConfigDict, workdir: Path | None) -> Rows:
    """The start states' mean gap between the two best actions at each operator's fixed point, with α = 0.5."""
    families = {
        "cake": [tasks.cake()],
        "jump_stay": [tasks.jump_stay()],
        "u_maze": [tasks.u_maze()],
        "random_mdp": [tasks.random_mdp(seed=seed) for seed in range(config.seeds)],
    }
    rows: Rows = []
    for task, mdps in families.items():
        for name, operator in OPERATORS.items():
            gaps, errors = [], []
            for mdp in mdps:
                plan = operators.iterate(operator, mdp)
                gaps.append(mdp.initial @ np.sort(operators.gaps(plan.q_values))[:, 1])
                errors.append(np.abs(plan.values - planning.policy_iteration(mdp).values).max())
            rows.append({"task": task, "method": name, "gap": float(np.mean(gaps)), "value_error": float(max(errors))})
    if workdir is not None:
        figure = Figure(figsize=(3 * len(families), 3), layout="constrained")
        for axes, task in zip(figure.subplots(1, len(families)), families, strict=True):
            axes.bar(list(OPERATORS), [row["gap"] for row in rows if row["task"] == task])
            axes.set(title=task, ylabel="action gap")
            axes.tick_params("x", rotation=30)
        save(figure, workdir / "action_gaps.png")
    return rows


def delusion(config: ConfigDict, workdir: Path | None) -> Rows:
    """The undiscounted value of each method's greedy policy, by exploration, replay and training discount."""
    mdp, features = tasks.delusion(), tasks.delusion_features()
    best = pcvi.plan(mdp, features).value

    def outcome(weights: np.ndarray, method: str, discount: float, **labels: object) -> dict[str, object]:
        values = np.array([mdp.policy_value((features @ each).argmax(1)) for each in weights])
        measured = {"value": float(values.mean()), "share_best": float(np.isclose(values, best).mean())}
        return {"task": "delusion", "method": method, **labels, "discount": discount, **measured}

    def q_learning(epsilon: float, replay: str, discount: float) -> dict[str, object]:
        weights = linear_q_learning(
            tasks.delusion(discount), features, epsilon, replay, runs=RUNS_PER_SEED * config.seeds
        )
        return outcome(weights, "q_learning", discount, epsilon=epsilon, replay=replay)

    replays = [q_learning(epsilon, replay, 1.0) for epsilon in EPSILONS for replay in REPLAYS]
    discounts = [*(q_learning(EPSILONS[0], "none", discount) for discount in DISCOUNTS[:-1]), replays[0]]
    planned = [outcome(pcvi.plan(tasks.delusion(each), features).weights[None], "pcvi", each) for each in DISCOUNTS]
    sampled = np.array([pcql.simulate(mdp, features, shuffle_seed=seed).weights for seed in range(config.seeds)])
    methods = [*replays, planned[-1], outcome(sampled, "pcql", 1.0)]
    if workdir is not None:
        save(_plot_delusion(methods, {"Q-learning, ε = 1": discounts, "pcvi": planned}, best), workdir / "delusion.png")
    return [*methods, *discounts[:-1], *planned[:-1]]


def _plot_delusion(methods: Rows, curves: dict[str, Rows], best: float) -> Figure:
    figure = Figure(figsize=(10, 3.5), layout="constrained")
    bars, lines = figure.subplots(1, 2)
    labels = [
        f"ε = {row['epsilon']:g}, replay: {row['replay']}" if "replay" in row else row["method"] for row in methods
    ]
    bars.barh(labels, [row["value"] for row in methods])
    bars.axvline(best, color="grey", linestyle="--")
    bars.set(xlabel="value of the greedy policy", title="Q-learning against policy-class methods")
    bars.invert_yaxis()
    for label, rows in curves.items():
        lines.plot(DISCOUNTS, [row["value"] for row in rows], marker="o", label=label)
    lines.axhline(best, color="grey", linestyle="--", label="best in the class")
    lines.set(xlabel="training discount", ylabel="undiscounted value")
    lines.legend()
    return figure
