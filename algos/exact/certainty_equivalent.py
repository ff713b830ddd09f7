"""Certainty-equivalent control (Kumar and Varaiya, 1986).

Takes the log's mean rewards and transition frequencies for the truth, and runs value iteration on them:

    Q(s,a) = r̂(s,a) + γ Σ_s' P̂(s'|s,a) max_b Q(s',b)

An action never tried in a state is chosen only if no tried one is allowed, and then counts as the worst possible
return. In a state never seen, the policy takes the log's most common allowed action.
"""

import numpy as np
from flax import struct

from offrl.algos.acting import greedy_on
from offrl.algos.exact import tables
from offrl.algos.exact.model import Model
from offrl.algos.exact.planning import fixed_point
from offrl.data.transitions import Transitions


@struct.dataclass
class Config(tables.TabularConfig):
    pass


def solve(data: Transitions, config: Config) -> tables.Params:
    tables.check_size(data, config)
    model = Model.of_log(data, config.discount)
    tried = model.masks & (model.counts > 0)[model.states]
    choices = np.where(tried.any(1, keepdims=True), tried, model.masks)

    def sweep(q_values: np.ndarray) -> np.ndarray:
        return model.backup(np.where(choices, q_values[model.states], -np.inf).max(1))

    table = tables.q_table(model, fixed_point(sweep, np.zeros_like(model.rewards)))
    return {"observations": data.observations, "q_values": table}


q_values = tables.q_values
act, log_prob = greedy_on(q_values)
