import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from pytest import approx  # noqa: PT013

import offrl
from offrl.algos.config import ValueConfig
from tests.helpers import train


def log_of(actions, **options):
    return offrl.Dataset.from_arrays(np.zeros(40), actions, np.full(40, 5.0), np.ones(40), **options)


def reporting(q_mean):
    class Fixed:
        """Always acts at three quarters of the range, and its loss is the batch's mean action."""

        @struct.dataclass
        class Config(ValueConfig):
            hidden_sizes: tuple = struct.field(pytree_node=False, default=())  # it has no network

        def init(key, spec, config):
            return jnp.zeros(1)

        def acting_params(state):
            return state

        def update(state, batch, key, config):
            return state, {"loss": batch.actions.mean(), "q_mean": jnp.float32(q_mean), "q_spread": jnp.float32(2)}

        def act(params, carry, inputs, key, config):
            return jnp.full((len(inputs.observations), 1), 0.5), carry

    return Fixed


def test_diagnostics_are_in_the_users_units_and_in_words():
    data, other = (log_of(np.full(40, action), action_bounds=(0, 100)) for action in (25.0, 100.0))
    run = train(reporting(3), data, config={"reward_scaling": "rms"}, held_out=other)
    assert run.history["action_distance"].iloc[-1] == approx(1)
    assert run.diagnosis == [
        "Mean Q of the logged actions: 15, where the rewards allow at most 500.",
        "The standard deviation between the critics there: 10.",
        "Distance from the logged actions: 1.00, where their range is 2.",
        "loss: 1 on held-out episodes, -0.5 in training.",
    ]


def test_a_held_out_share_is_not_trained_on():
    data = offrl.Dataset.from_arrays(np.arange(40.0), np.zeros(40, int), terminals=np.ones(40))
    run = train("bc", data, held_out=0.25)
    assert len(run.data) == 30
    assert "departs from the logged action in 0% of steps" in run.diagnosis[0]
    with pytest.raises(offrl.OffrlError, match="held_out must be"):
        train("bc", data, held_out=25)


@pytest.mark.parametrize(("q_mean", "words"), [(1e4, "is overestimating"), (-1e4, "is diverging downwards")])
def test_values_that_run_away_are_named(q_mean, words):
    with pytest.warns(offrl.OffrlWarning, match=words):
        assert words in train(reporting(q_mean), log_of(np.linspace(0, 1, 40))).notes[-1]
