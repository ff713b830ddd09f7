import numpy as np
import pytest

from offrl.envs.pool import make_env


def maze(name):
    return make_env(f"offrl.envs.antmaze:antmaze-{name}-v2")


def test_it_moves_as_d4rls_ant_does():
    """The position is that of D4RL's own class and model at 89141a6 on MuJoCo 4.2, after it bounces off a wall."""
    env = maze("umaze").unwrapped
    positions, velocities = env.init_qpos.copy(), np.zeros(14)
    positions[0], velocities[0] = -1.2, -3
    env.set_state(positions, velocities)
    for step in range(10):
        observation, *_ = env.step(np.sin(step + np.arange(8)))
    np.testing.assert_allclose(observation[:3], [-0.24227, -0.40075, 0.63449], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "corner", "limit"), [("umaze", (0, 8), 700), ("medium", (20, 20), 1000), ("large", (32, 24), 1000)]
)
def test_each_episode_draws_a_goal_and_ends_there(name, corner, limit):
    env = maze(name)
    starts, goals = zip(*((env.reset(seed=seed)[0], env.unwrapped.goal) for seed in range(200)), strict=True)
    assert (np.shape(starts), env.spec.max_episode_steps) == ((200, 29), limit)
    assert np.abs(np.array(starts)[:, :2]).max() <= 0.1
    np.testing.assert_allclose(np.mean(goals, 0) - corner, 0.75, atol=0.1)
    for distance, reached in ((0.8, False), (0.2, True)):
        positions = env.unwrapped.init_qpos.copy()
        positions[:3] = *(goals[-1] - (distance, 0)), 5  # in the air, where nothing pushes it
        env.unwrapped.set_state(positions, np.zeros(14))
        assert env.step(np.zeros(8))[1:3] == (float(reached), reached)
