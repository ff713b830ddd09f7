"""Implicit Q-learning (Kostrikov, Nair and Levine, 2022).

Never asks for the value of an action that is not in the log. With A = min_i Qt_i(s,a) - V(s):

    L(V) = E[|τ - 1(A < 0)| A²]
    L(π) = -E[min(exp(βA), 100) log π(a|s)]
    L(Q) = E[Σ_i (Q_i(s,a) - r - γ V(s'))²]

All three losses read the V from before the update, where the authors' code steps V first: that saves a forward pass and
lets the three run side by side. The presets have the authors' settings, which suit a million updates. The defaults take
larger steps on standardised observations and rewards, raise β where episodes are short, and put no tanh on the
Gaussian's mean, which is slow to fit actions at the bounds.
"""

from collections.abc import Callable

import jax
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting, auto, losses
from offrl.algos.config import redefault, static, traced
from offrl.algos.continuous import actor_critic, extraction
from offrl.algos.interface import Choice, Metrics
from offrl.algos.optim import Adam
from offrl.data import Batch, Dataset, Spec, coverage

# From the actor and the logged actions' advantages to its loss.
type Extraction = Callable[[nets.Network, Array], tuple[Array, Metrics]]


@struct.dataclass
class ExpectileConfig(actor_critic.Config):
    expectile: float = traced(0.7, "τ: 0.5 evaluates the logged behaviour, near 1 its best actions", "(0, 1)")
    value_layer_norm: bool = static(False, "LayerNorm in V's hidden layers, as in JAX-CORL")
    actor_decay: bool = redefault(actor_critic.Config, "actor_decay", True)


@struct.dataclass
class Config(extraction.Config, ExpectileConfig):
    pass


_PAPER = {**actor_critic.PAPER, "tanh_mean": True, "beta": 3.0, "critic_weight_decay": 0.0}
PRESETS = {
    "locomotion": {**_PAPER, "reward_scaling": "return_range"},
    "antmaze": {**_PAPER, "expectile": 0.9, "beta": 10.0, "reward_shift": -1.0},
    "adroit": {**_PAPER, "beta": 0.5, "actor_dropout": 0.1},
    "short": {"target_rate": 0.02},  # values travel back sooner, for a few thousand updates
    "finetune": {"actor_decay": False},
}


def choose_settings(data: Dataset) -> Choice:
    """Over short episodes the advantages can be trusted further, as long as V does not memorise the rows."""
    beta = float(f"{Config.beta / max(coverage.compounding(data), 0.05):.1g}")
    if beta == Config.beta:
        return Choice({})
    settings = {"beta": beta, "critic_weight_decay": auto.weight_decay(data)}
    return Choice(settings, f"beta={beta:g} and a weight decay, since the log's episodes are short")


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
    rate = actor_critic.critic_rate(state.step, config)
    state, metrics = actor_critic.step(
        state.replace(value=state.value.step(gradients, rate, weight_decay=config.critic_weight_decay)),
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
