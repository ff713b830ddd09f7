"""What a release has stored must open in every later one. Never regenerate these files: add a folder instead."""

from pathlib import Path

import numpy as np

import offrl
from tests.helpers import seven_rows

STORED = Path(__file__).parent / "format_1"
SECOND = Path(__file__).parent / "format_2"


def test_format_1_opens():
    run = offrl.load_run(STORED / "run")
    assert (run.step, run.states[0].step, len(run.history), run.interrupted) == (8, 8, 1, False)
    for policy in (run.policies[0], offrl.load_policy(STORED / "run" / "policies" / "0")):
        np.testing.assert_allclose(policy.act([[0], [10], [21]]).ravel(), [-0.345487, -0.101874, 1.0], atol=1e-5)
    assert offrl.load(STORED / "log-v0").hash == offrl.Dataset.from_arrays(**seven_rows(successors=True)).hash


def test_format_2_opens():
    rows = {"age": [30, None, 50, 70], "ward": ["east", "west", "west", None]}
    for policy in (offrl.load_run(SECOND / "run").policies[0], offrl.load_policy(SECOND / "run" / "policies" / "0")):
        chances = np.exp(policy.log_prob(rows, ["a"] * 4))
        np.testing.assert_allclose(chances, [0.944978, 0.505991, 0.339204, 0.100979], atol=1e-5)
    predicted = offrl.load_dynamics(SECOND / "model").step([[1, 0, 0]], [[1.0]])
    np.testing.assert_allclose(predicted.uncertainties, [0.521503], atol=1e-5)
