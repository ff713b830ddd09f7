"""Model-based offline policy optimisation (Yu and others, 2020).

`sac` on a few logged steps and many imagined ones. Before each round, the policy runs a short way from logged
states, in a fresh random elite at each step, and is paid less where the ensemble is unsure:

    r̃(s,a) = r̂(s,a) - λ max_i ‖σ_i(s,a)‖

With λ = 0 this is model-based policy optimisation (Janner and others, 2019). Unlike the paper's, the model learns
where episodes end unless it is given a rule, and a rollout that leaves the allowed range ends.
"""

from collections.abc import Mapping
from typing import Any

import jax
from jax import Array

from offrl.algos.continuous import actor_critic, sac
from offrl.algos.model_based import fitting, rollouts
from offrl.algos.model_based.model import Model
from offrl.algos.model_based.rollouts import IMAGINED, Config
from offrl.data import Batch
from offrl.data.sampling import LOG, Sampling, Source, sample
from offrl.data.table import Table

PAPER = {
    **actor_critic.PAPER,
    **fitting.PAPER,
    "initial_alpha": 1.0,
    "critic_layer_norm": False,
    "real_share": 0.05,
    "entropy_per_dimension": -1.0,
    "rollouts": 50_000,
    "round_updates": 1000,
    "kept_rounds": 5,
    "state_limit": 100.0,
}
# MAPLE's looser settings.
LOOSE = {"model_members": 20, "horizon": 10, "penalty": 0.25, "penalty_cap": 20.0, "clip_rewards": True}
PRESETS = {"locomotion": {**PAPER, "penalty": 1.0, "target_entropy": -3.0}, "loose": {**PAPER, **LOOSE}}


def sampling(config: Config) -> Sampling:
    capacity = config.kept_rounds * config.rollouts * config.horizon
    sources = Source(LOG, config.real_share), Source(IMAGINED, 1 - config.real_share, capacity)
    return Sampling(sources=sources, round_updates=config.round_updates)


def refresh[S: sac.State](
    state: S, sources: Mapping[str, Table], prepared: dict[str, Any], key: Array, config: Config
) -> tuple[S, dict[str, Batch]]:
    def behave(carry: Any, observations: Array, masks: Array | None, key: Array) -> tuple[Array, Any]:
        return state.actor.params(observations, masks).sample(seed=key), carry

    start_key, rollout_key = jax.random.split(key)
    starts = sample(sources, Sampling(sources=rollouts.real_sources(sources)), config.rollouts, start_key)
    return state, {IMAGINED: rollouts.roll_out(Model(**prepared["model"]), starts, behave, (), rollout_key, config)}


State, init, update, prepare = sac.State, sac.init, sac.update, fitting.prepare
acting_params, act, log_prob = sac.acting_params, sac.act, sac.log_prob
