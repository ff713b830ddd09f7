"""Policy-class Q-learning (Lu, Schuurmans and Boutilier, 2018).

Policy-class value iteration from one transition at a time. On the n-th update of a pair, with α = n^-decay:

    Q[s,a] = (1 - α) Q[s,a] ⊕ α (r + γ Con[s'])

θ only ranks actions, so the policy has no Q-values. A pair missing from a log counts as the worst possible return.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from flax import struct

from offrl.algos.acting import greedy_on
from offrl.algos.config import NON_NEGATIVE, static, traced
from offrl.algos.exact import features, tables
from offrl.algos.exact.information_sets import PolicyClass, PolicyClassConfig, Solution, Table
from offrl.algos.exact.model import Model, pairs_of, situations_of
from offrl.algos.settings import with_settings
from offrl.data.transitions import Transitions
from offrl.envs.tabular import TabularMDP


@struct.dataclass
class Config(PolicyClassConfig):
    updates: int = static(20_000, "It makes at least this many, in whole shuffled passes over the log.")
    step_decay: float = traced(0.7, "A pair's n-th update has the step size n to the minus this.", "(0, 1]")
    shuffle_seed: int = static(0, "This seed fixes the order of the updates.", NON_NEGATIVE)


def learn(model: Model, matrix: Any, samples: Iterable[tuple[Any, Any, Any]], config: Config) -> Solution:
    """From (pair, reward, next situation or -1). The model gives the starts, the masks and the untried pairs."""
    policies, visits = PolicyClass(model, matrix, config.max_cells), [0] * model.rewards.size
    q_tables = [Table.constant(value) for value in np.where(model.counts > 0, 0.0, model.rewards).flat]
    ending = Table.constant(0.0)
    for pair, reward, successor in samples:
        visits[pair] += 1
        step, (cells, values) = visits[pair] ** -config.step_decay, q_tables[pair]
        following = ending if successor < 0 else policies.consistent(q_tables, successor)
        kept = Table(cells, (1 - step) * values + step * reward)
        q_tables[pair] = policies.add(kept, step * model.discount, following)
    return policies.best(q_tables)


def simulate(mdp: TabularMDP, feature_table: Any, **settings: Any) -> Solution:
    """For a known MDP and φ[state, action, k], on transitions drawn from each pair in turn."""
    config, table = with_settings(Config(), settings), features.checked_table(feature_table, mdp.actions, mdp.states)
    rng = np.random.default_rng(config.shuffle_seed)
    pairs = _passes(mdp.rewards.size, config, rng)
    successors, terminals = mdp.step(pairs // mdp.actions, pairs % mdp.actions, rng)
    samples = zip(pairs, mdp.rewards.ravel()[pairs], np.where(terminals, -1, successors), strict=True)
    return learn(Model.of_mdp(mdp), table, samples, config)


def solve(data: Transitions, config: Config) -> tables.Params:
    tables.check_size(data, config)
    params, matrix = features.fit(data, config)
    order = _passes(len(data.states), config, np.random.default_rng(config.shuffle_seed))
    samples = zip(pairs_of(data)[order], data.rewards[order], situations_of(data)[-1][order], strict=True)
    return params | learn(Model.of_log(data, config.discount), matrix, samples, config).arrays()


def _passes(count: int, config: Config, rng: np.random.Generator) -> np.ndarray:
    return rng.permuted(np.tile(np.arange(count), (math.ceil(config.updates / count), 1)), axis=1).ravel()


act, log_prob = greedy_on(features.scores)
