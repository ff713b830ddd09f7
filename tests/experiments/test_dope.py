import numpy as np
import pytest

from offrl.experiments.papers import dope


def test_measures_by_hand():
    truth = np.array([0.0, 10, 30, 40])
    found = dope.measures(np.array([[0, 10, 30, 44], [0, 10, 38, np.nan]]), truth)
    assert (found["correlations"], found["regrets"]) == ([1, -0.2], [0, 0.25])
    assert found["error"] == pytest.approx(12 / 7 / 40)


def test_a_result_is_kept_for_its_own_arguments(tmp_path):
    calls = []

    def doubled(number):
        calls.append(number)
        return [2.0 * number]

    assert [dope.remembered(tmp_path, doubled, number).item() for number in (1, 2, 1)] == [2, 4, 2]
    assert calls == [1, 2]


def test_true_values_are_discounted_from_each_episodes_start():
    pytest.importorskip("mujoco")
    # A hopper earns 1 for each step that it stays up, and has barely moved after the first few.
    assert dope.true_values("hopper", 0.5, 2) == pytest.approx([2] * 11, abs=0.4)
