import numpy as np

from offrl.runtime.loop.stopping import KEPT_LOSS, KEPT_STEP, EarlyStopping


def test_it_keeps_the_best_state_until_patience_runs_out():
    # The first member would reach 0 if it went on. The second keeps improving, by too little after its second round.
    losses = {1: [1.0, 1.0], 2: [1.2, 0.9], 3: [1.4, 0.899], 4: [0.0, 0.898], 5: [0.0, 0.897]}
    stopping, finals = EarlyStopping(lambda states: losses[states[0]], 2, [0, 0], min_gain=0.01), []
    for step in losses:
        stopping.update(step, [step, step])
        finals.append(stopping.final.tolist())
    assert stopping.states == stopping.marks[KEPT_STEP].tolist() == [1, 4]
    np.testing.assert_array_equal(stopping.marks[KEPT_LOSS], [1, 0.898])
    assert finals[1:4] == [[False, False], [True, False], [True, True]]
