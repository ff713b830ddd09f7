import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import offrl
from offrl import OffrlError, OffrlWarning
from offrl.data import columns
from offrl.data.codec import Codec
from offrl.data.shards import Shards, shard_count
from tests.helpers import Patience, assert_same, failing, patience_log, train

BUDGET_MB = 0.008


@given(st.integers(0, 2**32))
def test_each_pass_holds_every_step_once_in_shards_of_one_shape(seed):
    rng, steps = np.random.default_rng(seed), np.arange(300.0)
    timeouts = (rng.random(300) < 0.2) | (steps % 10 == 9)
    data = offrl.Dataset.from_arrays(steps, steps, steps, None, timeouts, steps + 1 - timeouts / 2)
    budget = data.nbytes / 3
    shards = Shards(data, Codec.fit(data)[0], "transitions", shard_count(data, budget))
    tables = [shards.table(number) for number in range(2 * shards.count)]
    assert len({str(jax.tree.map(np.shape, table)) for table in tables}) == 1
    assert 2 * sum(leaf.nbytes for leaf in jax.tree.leaves(tables[0])) < 1.2 * budget

    passes = [
        np.concatenate([table.rewards[: table.size] for table in half]) for half in np.array_split(np.array(tables), 2)
    ]
    assert sorted(passes[0]) == sorted(passes[1]) == steps.tolist()
    assert passes[0].tolist() != passes[1].tolist()
    for table in tables:
        rows = table.rewards[: table.size].astype(int)
        np.testing.assert_array_equal(
            table.observations[""][table.successors[: table.size]], data.next_observations[rows]
        )


def test_a_log_on_disk_streams_learns_and_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(columns, "host_budget", lambda: 1000)
    data = patience_log(discrete=True)
    assert isinstance(data.store.parts[""].base, np.memmap)
    options = {"config": {"learning_rate": 3e-3, "n_step": 2}, "seeds": 2, "memory_budget_mb": BUDGET_MB}
    whole = train("dqn", data, 400, **options)
    assert "streams in 7 shards" in whole.notes[-1]
    np.testing.assert_allclose(whole.policies[0].q_values([0, 0]), [-0.74, 0.74], atol=0.05)

    options |= {"workdir": tmp_path, "checkpoint_every": 400}
    with pytest.warns(OffrlWarning, match="Interrupted at step 40"):
        train("dqn", data, 400, env=failing(lambda: Patience(True), 0), **options)
    assert_same(train("dqn", data, 400, **options).states, whole.states)


def test_an_episode_over_the_budget_is_refused():
    with pytest.raises(OffrlError, match="raise memory_budget_mb"):
        train("bc", offrl.Dataset.from_arrays(np.arange(1000), np.zeros(1000)), memory_budget_mb=BUDGET_MB)
