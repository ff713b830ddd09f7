"""Policy-class value iteration (Lu, Schuurmans and Boutilier, 2018).

Finds the best greedy policy of a linear class. Q-learning can miss it, because its backups maximise over choices
that no single θ makes together. Here each value is kept with the set of θ that it holds for, and nothing is maximised
until the end:

    Q[s,a] = r(s,a) + γ ⊕_s' P(s'|s,a) Con[s']
    Con[s] = the cells of Q[s,a] ∩ [s→a], pooled over a

θ only ranks actions, so the policy has no Q-values. A pair missing from a log counts as the worst possible return.
"""

from typing import Any

import numpy as np
from flax import struct

from offrl.algos.acting import greedy_on
from offrl.algos.exact import features, tables
from offrl.algos.exact.information_sets import MAX_CELLS, PolicyClass, PolicyClassConfig, Solution, Table
from offrl.algos.exact.model import Model
from offrl.algos.exact.planning import fixed_point
from offrl.data.transitions import Transitions
from offrl.envs.tabular import TabularMDP

MAX_SWEEPS = 30_000


@struct.dataclass
class Config(PolicyClassConfig):
    pass


def iterate(model: Model, matrix: Any, max_cells: int) -> Solution:
    policies, splits = PolicyClass(model, matrix, max_cells), model.transitions.indptr[1:-1]
    successors = np.split(model.transitions.indices, splits)
    weights = np.split(model.discount * model.transitions.data, splits)

    def sweep(q_tables: list[Table]) -> list[Table]:
        consistent = [policies.consistent(q_tables, situation) for situation in range(len(model.states))]
        return [
            policies.mix(reward, weights[pair], [consistent[situation] for situation in successors[pair]])
            for pair, reward in enumerate(model.rewards.flat)
        ]

    # First the cells settle, and then the values on them.
    settled, cells = [Table.constant(0.0)] * model.rewards.size, None
    while cells != (cells := [table.cells for table in settled]):
        settled = sweep(settled)
    ends = np.cumsum([len(table.cells) for table in settled])

    def tables_of(values: np.ndarray) -> list[Table]:
        return [
            Table(table.cells, values[end - len(table.cells) : end]) for table, end in zip(settled, ends, strict=True)
        ]

    def sweep_values(values: np.ndarray) -> np.ndarray:
        return np.concatenate([table.values for table in sweep(tables_of(values))])

    return policies.best(tables_of(fixed_point(sweep_values, np.zeros(ends[-1]), MAX_SWEEPS)))


def plan(mdp: TabularMDP, feature_table: Any, max_cells: int = MAX_CELLS) -> Solution:
    """For a known MDP and φ[state, action, k]."""
    return iterate(Model.of_mdp(mdp), features.checked_table(feature_table, mdp.actions, mdp.states), max_cells)


def solve(data: Transitions, config: Config) -> tables.Params:
    tables.check_size(data, config)
    params, matrix = features.fit(data, config)
    return params | iterate(Model.of_log(data, config.discount), matrix, config.max_cells).arrays()


act, log_prob = greedy_on(features.scores)
