"""What a release has stored must open in every later one. Never regenerate these files: add a folder instead."""

from pathlib import Path

import numpy as np

import offrl
from tests.helpers import seven_rows

STORED = Path(__file__).parent / "format_1"


def test_format_1_opens():
    run = offrl.load_run(STORED / "run")
    assert (run.step, run.states[0].step, len(run.history), run.interrupted) == (8, 8, 1, False)
    for policy in (run.policies[0], offrl.load_policy(STORED / "run" / "policies" / "0")):
        np.testing.assert_allclose(policy.act([[0], [10], [21]]).ravel(), [-0.345487, -0.101874, 1.0], atol=1e-5)
    assert offrl.load(STORED / "log-v0").hash == offrl.Dataset.from_arrays(**seven_rows(successors=True)).hash
