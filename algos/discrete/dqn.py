"""Deep Q-network (Mnih et al., 2015).

    L(Q) = E[(Q(s,a) - r - γ Qt(s',a*))² / 2],    a* = argmax Q(s',·), or argmax Qt(s',·) without `double_q`

Nothing keeps it close to the log, so it needs one that tries every action. `tightening_steps` adds optimality
tightening (He et al., 2017), whose bounds hold only where the dynamics are deterministic. The atari preset is the
"DQN (Adam)" of Agarwal et al. (2020); the original's RMSProp is not offered.
"""

import jax
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting
from offrl.algos.config import NON_NEGATIVE, static, traced
from offrl.algos.discrete import q_learning, tightening
from offrl.algos.discrete.q_learning import QConfig, QFunction, State
from offrl.algos.interface import Metrics, Prepared
from offrl.data import Batch, Spec
from offrl.data.errors import OffrlError
from offrl.data.sampling import Sampling
from offrl.data.table import Table


@struct.dataclass
class Config(QConfig):
    tightening_steps: int = static(0, "K: bounds from up to K steps before and after; the paper takes 4", NON_NEGATIVE)
    tightening_weight: float = traced(4.0, "λ: of a violated bound, against the TD error")


PRESETS = {"atari": {**q_learning.ATARI, "huber": True}, "minatar": q_learning.MINATAR}
choose_settings = q_learning.warn_if_narrow


def sampling(config: Config) -> Sampling:
    if not config.tightening_steps:
        return q_learning.sampling(config)
    if config.operator != "bellman":
        raise OffrlError("Tightening bounds the true Q-values, which other operators change; use operator='bellman'.")
    return Sampling(before=config.tightening_steps + 1, length=max(config.tightening_steps + 1, config.n_step))


def prepare(log: Table, key: Array, config: Config) -> Prepared:
    columns = {tightening.RETURNS: tightening.observed_returns(log, config.discount)} if config.tightening_steps else {}
    return Prepared(columns, {})


def init(key: Array, spec: Spec, config: Config) -> State:
    return State.create(nets.action_values(key, spec, config))


def critic_loss(critic: QFunction, target: QFunction, batch: Batch, config: Config) -> tuple[Array, Array]:
    if not config.tightening_steps:
        return q_learning.td_loss(critic, target, batch, config)
    now = config.tightening_steps + 1
    ahead = batch.at(slice(now, now + config.n_step))
    loss, q_values = q_learning.td_loss(critic, target, ahead, config)
    lower, upper = tightening.bounds(target, batch, config.tightening_steps, config.discount)
    return loss + config.tightening_weight * tightening.violation(q_values[:, 0], lower, upper).mean(), q_values


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    return q_learning.descend(state, lambda critic: critic_loss(critic, state.target, batch, config), config)


acting_params, q_values = q_learning.acting_params, q_learning.mean_q_values
act, log_prob = acting.greedy_on(q_values)
