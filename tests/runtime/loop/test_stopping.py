import numpy as np

from offrl.runtime.loop.stopping import KEPT_LOSS, KEPT_STEP, EarlyStopping


def test_it_keeps_the_best_state_until_patience_runs_out():
    # The first member would reach 0 if it went on. The second gains too little in each round, but enough in two.
    losses = {1: [1.0, 1.0], 2: [1.2, 0.994], 3: [1.4, 0.988], 4: [0.0, 0.987], 5: [0.0, 0.986]}
    stopping, finals = EarlyStopping(lambda states: losses[states[0]], 2, [0, 0], min_gain=0.01), []
    for step in losses:
        stopping.update(step, [step, step])
        finals.append(stopping.final.tolist())
    assert stopping.states == stopping.marks[KEPT_STEP].tolist() == [1, 3]
    np.testing.assert_array_equal(stopping.marks[KEPT_LOSS], [1, 0.988])
    assert finals[1:] == [[False, False], [True, False], [True, False], [True, True]]
