import math

import numpy as np
import pytest

from offrl.experiments.benchmarks import machine


def test_a_difference_is_a_share_of_how_far_the_reference_moved():
    assert machine.difference(np.array([3, 4.5]), np.array([3, 4])) == pytest.approx(0.1)
    assert machine.difference(np.zeros(2), np.zeros(2)) == math.inf


def test_a_fault_is_named_and_fails_the_check():
    rows = [machine._judged("speed", "a", lambda: 0.5, 1), machine._judged("speed", "b", lambda: 1 / 0)]
    assert [row["passed"] for row in rows] == ["yes", "NO"]
    assert "ZeroDivisionError" in rows[1]["measured"]
    assert (machine.failure(rows[:1]), machine.failure(rows)) == (
        None,
        "1 of 2 checks failed; the first is the speed (b).",
    )
    assert machine._judged("speed", "c", lambda: math.nan, 1)["passed"] == "NO"


@pytest.mark.long
def test_several_cpu_devices_stand_in_for_an_accelerator(tmp_path):
    config = machine.get_config()
    config.update(checks="agreement,resume,speed", algos="td3_bc", timed="bc", timed_steps=200, cpu_devices=2)
    assert [row["passed"] for row in machine.run(config, tmp_path)] == ["yes"] * 3
    page = (tmp_path / "machine.md").read_text()
    assert page.startswith("cpu (2)")
    assert "| difference after a kill | iql | 0 | 0.05 | yes |" in page
