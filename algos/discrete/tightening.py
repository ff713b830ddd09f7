"""The bounds of optimality tightening (He, Liu, Schwing and Peng, 2017) on Q(s_j, a_j), for k = 1..K:

    L_k = Σ_{i=0..k} γ^i r_{j+i} + γ^(k+1) max Qt(s_{j+k+1},·)
    U_k = [Qt(s_{j-k-1}, a_{j-k-1}) - Σ_{i=0..k} γ^i r_{j-k-1+i}] / γ^(k+1)

The return that followed the step is one more lower bound, in episodes that terminated.
"""

import jax
import jax.numpy as jnp
from jax import Array

from offrl.algos.discrete.q_learning import QFunction, allowed, of_actions
from offrl.data import Batch
from offrl.data.table import Table

RETURNS = "observed_returns"


def observed_returns(log: Table, discount: float) -> Array:
    """Each step's discounted return, or -inf where its episode was cut and the rest is unknown."""

    def step(later: Array, row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        reward, terminal, continues = row
        known = continues & (later > -jnp.inf)
        total = jnp.where(terminal, reward, jnp.where(known, reward + discount * later, -jnp.inf))
        return total, total

    rewards = log.rewards if log.codec is None else log.codec.encode_rewards(log.rewards, log.terminals)
    rows = rewards, log.terminals, log.neighbours(jnp.arange(log.capacity), 1)[1]
    return jax.lax.scan(step, jnp.float32(0), rows, reverse=True)[1]


def bounds(target: QFunction, window: Batch, steps: int, discount: float) -> tuple[Array, Array]:
    """The tightest bounds on the middle step of windows with `steps + 1` steps before it and `steps` after."""
    past, ahead = window.at(slice(steps, None, -1)), window.at(slice(steps + 1, 2 * steps + 2))
    powers = discount ** jnp.arange(steps + 1)

    reached = jnp.cumprod(ahead.valid & (jnp.cumsum(ahead.terminals, 1) == ahead.terminals), 1) > 0
    values = allowed(target(ahead.next_observations), ahead.next_action_masks)[..., 0].max(-1)
    lower = jnp.cumsum(powers * ahead.rewards, 1) + discount * powers * jnp.where(ahead.terminals > 0, 0, values)
    lower = jnp.where(reached, lower, -jnp.inf)[:, 1:].max(1)
    if RETURNS in (ahead.extras or {}):
        lower = jnp.maximum(lower, ahead.extras[RETURNS][:, 0])

    led_here = (jnp.cumprod(past.valid & (past.terminals == 0), 1) > 0) & (discount > 0)
    earlier = of_actions(target(past.observations), past.actions)[..., 0]
    upper = earlier / (discount * powers) - jnp.cumsum(past.rewards / (discount * powers), 1)
    return lower, jnp.where(led_here, upper, jnp.inf)[:, 1:].min(1)


def violation(q_values: Array, lower: Array, upper: Array) -> Array:
    """Half the squared distance to each bound that is crossed."""
    return (jnp.square(jax.nn.relu(lower - q_values)) + jnp.square(jax.nn.relu(q_values - upper))) / 2
