"""Deep Q-network that gathers its own experience (Mnih et al., 2015).

`dqn`'s update, on a replay buffer that an ε-greedy policy fills. It needs an environment and no log. Its replay,
with the probability of each action, is `run.replays[0]` and `replays/0` in a workdir: a log for the other methods.
"""

import dataclasses

from flax import struct

from offrl.algos.config import static
from offrl.algos.discrete import dqn
from offrl.algos.optim import LearningRate
from offrl.data.sampling import FRESH, Collection, Sampling, Source

ENVS = 4


@struct.dataclass
class Config(dqn.Config):
    final_epsilon: float = static(0.05, "The chance ε of a random action falls from 1 to this.", "[0, 1]")
    epsilon_steps: int = static(10_000, "The number of updates over which ε falls.")
    experience_per_update: int = static(1, "The number of environment steps for each update.")
    warmup_rounds: int = static(10, "The rounds of random actions before the first update.", "[0, inf)")
    capacity: int = static(1_000_000, "The number of steps in the replay buffer. Older ones are dropped.")

    batch_size: int = 32
    hidden_sizes: tuple[int, ...] = (256, 256)
    discount: float = 0.99
    learning_rate: LearningRate = 3e-4
    target_period: int = 200


PRESETS = dqn.PRESETS


def sampling(config: Config) -> Sampling:
    offline = dqn.sampling(config)
    collection = Collection(
        steps=config.experience_per_update * offline.round_updates // ENVS,
        envs=ENVS,
        warmup_rounds=config.warmup_rounds,
        epsilon=(1.0, config.final_epsilon),
        epsilon_updates=config.epsilon_steps,
    )
    return dataclasses.replace(offline, sources=(Source(FRESH, capacity=config.capacity),), collection=collection)


State, init, update = dqn.State, dqn.init, dqn.update
acting_params, q_values, act, log_prob = dqn.acting_params, dqn.q_values, dqn.act, dqn.log_prob
