import jax
import numpy as np
import pytest

import offrl
from offrl import nets
from offrl.algos import registry
from offrl.data import Spec
from tests.helpers import train


@pytest.mark.parametrize(
    ("preset", "shape", "features"), [("atari", (84, 84, 4), 3136), ("minatar", (10, 10, 4), 1024)]
)
def test_encoders_have_the_published_sizes(preset, shape, features):
    config = registry.make_config(registry.resolve("dqn", "discrete"), preset)
    network = jax.eval_shape(lambda: nets.action_values(jax.random.key(0), Spec({"image": shape}, 3, True), config))
    assert network.params["torso"]["mlp"]["layer_0"]["kernel"].shape == (features, *config.hidden_sizes)


@pytest.mark.parametrize("env", ["pgx/minatar-breakout", "gymnax/Breakout-MinAtar"])
def test_online_dqn_logs_a_minatar_game(env, tmp_path):
    pytest.importorskip(env.partition("/")[0])
    train("online_dqn", None, 8, {"warmup_rounds": 1, "frame_stack": 2}, env=env, workdir=tmp_path)
    replay = offrl.load(tmp_path / "replays" / "0")
    assert (replay.observations.shape, replay.observations.dtype) == ((200, 10, 10, 4), np.uint8)
    # The ball is where its trail will be, also on an episode's last step.
    np.testing.assert_array_equal(replay.observations[..., 1], replay.next_observations[..., 2])
    assert replay.terminals.any()
