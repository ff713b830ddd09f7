"""SAC-N (An, Moon, Kim and Song, 2021).

`sac` with the minimum over N critics, in the target and in the actor's loss. The members disagree on actions that
the log lacks, so the minimum marks those down by about a constant times their standard deviation, and the constant
grows with N. So does the time. The paper needs 10 members for HalfCheetah, 20 for Walker2d and 500 for Hopper.
"""

from flax import struct

from offrl.algos.continuous import sac
from offrl.algos.optim import LearningRate


@struct.dataclass
class Config(sac.Config):
    batch_size: int = 256
    hidden_sizes: tuple[int, ...] = (256, 256)
    discount: float = 0.99
    critics: int = 10
    actor_learning_rate: LearningRate = 1e-3
    critic_learning_rate: LearningRate = 1e-3
    target_rate: float = 0.005


PAPER = {**sac.PRESETS["locomotion"], "hidden_sizes": (256, 256, 256)}
PRESETS = {"halfcheetah": PAPER, "hopper": {**PAPER, "critics": 500}, "walker2d": {**PAPER, "critics": 20}}

State, init, update = sac.State, sac.init, sac.update
acting_params, act, log_prob = sac.acting_params, sac.act, sac.log_prob
