"""Dataset aggregation (Ross, Gordon and Bagnell, 2011).

`bc`'s update, on the expert's actions in the states that the learner itself reaches. In round i each step is
taken by the expert with the chance

    β_i = first_expert_share * expert_decay^i

and otherwise by the learner. Either way the expert's action is stored, and batches come from all rounds so far.
It needs an environment and an expert. A log of demonstrations is optional: it sets the scalers and joins each batch.
"""

import dataclasses

from flax import struct

from offrl.algos.config import static
from offrl.algos.imitation import bc
from offrl.algos.optim import LearningRate
from offrl.data.errors import OffrlError
from offrl.data.sampling import FRESH, LOG, Collection, Sampling, Source


@struct.dataclass
class Config(bc.Config):
    first_expert_share: float = static(1.0, "The chance β that the expert takes a step in the first round.", "[0, 1]")
    expert_decay: float = static(0.0, "That chance is multiplied by this after each round.", "[0, 1]")
    envs: int = static(2, "The number of environments side by side. Episodes run on from round to round.")
    round_steps: int = static(500, "The steps in each environment in a round. Each is a question to the expert.")
    updates_per_round: int = static(1000, "The number of updates after each round's steps.")
    demonstration_share: float = static(0.2, "The share of each batch that comes from the log, if any.", "[0, 1)")

    batch_size: int = 128
    hidden_sizes: tuple[int, ...] = (128, 128)
    learning_rate: LearningRate = 2e-3


def sampling(config: Config) -> Sampling:
    if config.chunk > 1 or config.patience:
        raise OffrlError("dagger's labels are single steps, and none are held out; drop chunk and patience.")
    return dataclasses.replace(
        bc.sampling(config),
        sources=(Source(LOG, config.demonstration_share), Source(FRESH, 1 - config.demonstration_share)),
        round_updates=config.updates_per_round,
        collection=Collection(
            config.round_steps, config.envs, expert_share=(config.first_expert_share, config.expert_decay)
        ),
        online=True,
    )


State, init, update = bc.State, bc.init, bc.update
acting_params, init_carry, act, log_prob = bc.acting_params, bc.init_carry, bc.act, bc.log_prob
