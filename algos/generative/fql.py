"""Flow Q-learning (Park, Li and Levine, 2025).

A flow clones the log. A one-step actor μ(s,z) copies where the flow takes the same noise z, and climbs Q, so no
gradient passes through a sampler and acting takes one pass. With Q the critics' mean:

    L(v) = E[|v(s, (1-t)z + ta, t) - (a - z)|²]
    L(μ) = E[|μ(s,z) - flow(s,z)|²] - w E[Q(s,μ(s,z))] / E|Q(s,μ(s,z))|
    L(Q) = E[Σ_i (Q_i(s,a) - r - γ Qt(s',μ(s',z)))²]

w is the paper's 1/α, in its form that divides by |Q|, so that the rewards' units do not matter. With `chunk`, a is
several actions and r their discounted rewards, as `chunks` sets out: that is QC-FQL (Li, Zhou and Levine, 2025).
"""

import functools

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting, behaviours, chunks, losses
from offrl.algos.config import static, traced
from offrl.algos.continuous import actor_critic
from offrl.algos.interface import Metrics
from offrl.algos.optim import LearningRate, TrainState
from offrl.data import Batch, Spec


@struct.dataclass
class Config(chunks.Config, actor_critic.Config):
    q_weight: float = traced(10.0, "The weight w of Q in the actor's loss. At 0 the policy clones the log.")
    relative_q: bool = static(True, "Divides that Q by its mean size. The paper's benchmark runs do not.")
    sampler_steps: int = static(10, "The number of Euler steps along the flow.")
    candidates: int = static(1, "The policy acts with the best of this many draws under Q; 1 turns that off.")
    backup: str = static("mean", "How the target critics are combined.", ("mean", "min"))

    batch_size: int = 256
    hidden_sizes: tuple[int, ...] = (256, 256)
    discount: float = 0.99
    critics: int = 2
    actor_learning_rate: LearningRate = 1e-3
    critic_learning_rate: LearningRate = 1e-3
    target_rate: float = 0.005
    critic_layer_norm: bool = True


PRESETS = {"antmaze": {**actor_critic.PAPER, "hidden_sizes": (512, 512, 512, 512), "reward_shift": -1.0}}
sampling, cautions = chunks.sampling, chunks.cautions


State = behaviours.State


def init(key: Array, spec: Spec, config: Config) -> State:
    spec = chunks.widened(spec, config)
    actor_key, critic_key, flow_key = jax.random.split(key, 3)
    flow = functools.partial(nets.generative.FlowHead, steps=config.sampler_steps)
    return State.create(
        nets.generative_actor(actor_key, spec, config, nets.generative.OneStepHead),
        actor_critic.make_critics(critic_key, spec, config),
        config.optimizer,
        behaviour=TrainState.create(nets.generative_actor(flow_key, spec, config, flow), config.optimizer),
    )


def flow_loss(flow: nets.Network, batch: Batch, key: Array) -> tuple[Array, Metrics]:
    loss = flow(batch.observations).loss(batch.actions, key).mean()
    return loss, {"behaviour_loss": loss}


def actor_loss(actor: nets.Network, state: State, batch: Batch, key: Array, config: Config) -> tuple[Array, Metrics]:
    noise = jax.random.normal(key, batch.actions.shape)
    actions = actor(batch.observations).unclipped(noise)
    distillation = jnp.square(actions - state.behaviour.params(batch.observations).generate(noise)).mean()
    q_values = state.critics.params(batch.observations, actions.clip(-1, 1)).mean(0)
    loss = distillation - config.q_weight * (losses.relative_value(q_values) if config.relative_q else q_values.mean())
    return loss, {"actor_loss": loss, "distillation_loss": distillation}


def critic_loss(critics: nets.Network, state: State, batch: Batch, key: Array, config: Config) -> tuple[Array, Metrics]:
    scored = state.target_critics(batch.next_observations, state.actor.params(batch.next_observations).sample(seed=key))
    next_values = scored.mean(0) if config.backup == "mean" else scored.min(0)
    return actor_critic.td_loss(critics(batch.observations, batch.actions), batch, next_values, config)


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    batch = chunks.as_transitions(batch, config)
    behaviour_key, actor_key, critic_key = jax.random.split(key, 3)
    # 1. Fit the flow to the log.
    gradients, cloning_metrics = jax.grad(flow_loss, has_aux=True)(state.behaviour.params, batch, behaviour_key)
    behaviour = state.behaviour.step(gradients, config.critic_learning_rate)
    # 2. Step μ and Q, against the flow as it was before.
    stepped, metrics = actor_critic.step(
        state,
        lambda actor: actor_loss(actor, state, batch, actor_key, config),
        lambda critics: critic_loss(critics, state, batch, critic_key, config),
        config,
    )
    return stepped.replace(behaviour=behaviour), metrics | cloning_metrics


acting_params, init_carry, act = acting.actor_and_critics, chunks.init_carry, chunks.in_turn(acting.best_candidate)
