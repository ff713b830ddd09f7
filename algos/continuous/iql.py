"""Implicit Q-learning (Kostrikov, Nair and Levine, 2022).

Never asks for the value of an action that is not in the log. With A = min_i Qt_i(s,a) - V(s):

    L(V) = E[|τ - 1(A < 0)| A²]
    L(π) = -E[min(exp(βA), 100) log π(a|s)]
    L(Q) = E[Σ_i (Q_i(s,a) - r - γ V(s'))²]

The hyperparameters are the authors'. All three losses read the V from before the update, where their code steps V
first: that saves a forward pass and lets the three run side by side. Two more departures, which the presets undo:
observations are standardised, so that their units do not matter, and the Gaussian's mean has no tanh, which is slow
to fit actions at the bounds.
"""

from collections.abc import Callable

import jax
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting, losses
from offrl.algos.config import redefault, static, traced
from offrl.algos.continuous import actor_critic, extraction
from offrl.algos.interface import Metrics
from offrl.algos.optim import Adam
from offrl.data import Batch, Spec

# From the actor and the logged actions' advantages to its loss.
type Extraction = Callable[[nets.Network, Array], tuple[Array, Metrics]]


@struct.dataclass
class ExpectileConfig(actor_critic.Config):
    expectile: float = traced(0.7, "τ: 0.5 evaluates the logged behaviour, near 1 its best actions", "(0, 1)")
    value_layer_norm: bool = static(False, "LayerNorm in V's hidden layers, as in JAX-CORL")
    actor_decay: bool = redefault(actor_critic.Config, "actor_decay", True)


@struct.dataclass
class Config(extraction.Config, ExpectileConfig):
    beta: float = redefault(extraction.Config, "beta", 3.0)
    actor_learning_rate: float = redefault(ExpectileConfig, "actor_learning_rate", 3e-4)
    critic_learning_rate: float = redefault(ExpectileConfig, "critic_learning_rate", 3e-4)
    reward_scaling: str = redefault(ExpectileConfig, "reward_scaling", "return_range")


_PAPER = {"observation_scaling": "none", "tanh_mean": True}
PRESETS = {
    "locomotion": _PAPER,
    "antmaze": {**_PAPER, "reward_scaling": "none", "expectile": 0.9, "beta": 10.0, "reward_shift": -1.0},
    "adroit": {**_PAPER, "reward_scaling": "none", "beta": 0.5, "actor_dropout": 0.1},
    # The other methods' defaults, for thousands of updates where the paper has a million.
    "short": {"actor_learning_rate": 1e-3, "critic_learning_rate": 1e-3, "reward_scaling": "rms", "beta": 10.0},
    "finetune": {"actor_decay": False},
}


class State(actor_critic.State):
    value: Adam[nets.Network]


def init(key: Array, spec: Spec, config: Config) -> State:
    actor_key, critic_key, value_key = jax.random.split(key, 3)
    value = nets.value(value_key, spec, config, layer_norm=config.value_layer_norm)
    critics = actor_critic.make_critics(critic_key, spec, config)
    return State.create(extraction.make_actor(actor_key, spec, config), critics, value=Adam.create(value))


def value_loss(value: nets.Network, batch: Batch, q_values: Array, expectile: float) -> tuple[Array, Array]:
    advantages = q_values - value(batch.observations)
    return losses.expectile_loss(advantages, expectile).mean(), advantages


def step(
    state: State, batch: Batch, next_values: Array, expectile: float, extract: Extraction, config: actor_critic.Config
) -> tuple[State, Metrics]:
    """One step on V, Q and π. `sarsa` gives it other next values, and `idql` another actor."""
    q_values = state.target_critics(batch.observations, batch.actions).min(0)
    (loss, advantages), gradients = jax.value_and_grad(value_loss, has_aux=True)(
        state.value.params, batch, q_values, expectile
    )
    state, metrics = actor_critic.step(
        state.replace(value=state.value.step(gradients, actor_critic.critic_rate(state.step, config))),
        lambda actor: extract(actor, advantages),
        lambda critics: actor_critic.td_loss(critics(batch.observations, batch.actions), batch, next_values, config),
        config,
    )
    return state, {"value_loss": loss, **metrics}


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    def extract(actor: nets.Network, advantages: Array) -> tuple[Array, Metrics]:
        return extraction.actor_loss(actor, batch, advantages, key, config)

    return step(state, batch, state.value.params(batch.next_observations), config.expectile, extract, config)


acting_params, act, log_prob = acting.acting_params, acting.act, acting.log_prob
