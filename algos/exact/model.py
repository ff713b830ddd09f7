"""The sparse model that every solver plans on, counted from a log or copied from a known MDP."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from offrl.data.errors import OffrlError
from offrl.data.transitions import Transitions
from offrl.envs.tabular import TabularMDP


class Model(NamedTuple):
    """Steps lead to situations: a state with its allowed actions, which may differ from one visit to the next."""

    counts: np.ndarray  # (states, actions)
    rewards: np.ndarray  # (states, actions); a pair that was never tried ends with the worst possible return
    transitions: sparse.csr_array  # (states * actions, situations); what a row lacks of 1 is termination
    states: np.ndarray  # of each situation
    masks: np.ndarray  # (situations, actions)
    initial: np.ndarray  # (situations,)
    discount: float

    @classmethod
    def of_mdp(cls, mdp: TabularMDP) -> Model:
        """Every pair counts once."""
        transitions = sparse.csr_array(mdp.transitions.reshape(-1, mdp.states))
        masks = np.ones(mdp.rewards.shape, bool)
        return cls(masks * 1.0, mdp.rewards, transitions, np.arange(mdp.states), masks, mdp.initial, mdp.discount)

    @classmethod
    def of_log(cls, data: Transitions, discount: float) -> Model:
        shape, pairs = (len(data.observations), data.spec.action_size), pairs_of(data)
        counts = np.bincount(pairs, minlength=shape[0] * shape[1])
        steps = data.spec.horizon if discount == 1 else 1 / (1 - discount)
        totals = np.bincount(pairs, data.rewards, len(counts))
        rewards = np.where(counts > 0, totals / np.maximum(counts, 1), data.rewards.min(initial=0) * steps)

        states, masks, initial, successors = situations_of(data)
        rows, columns = pairs[successors >= 0], successors[successors >= 0]
        transitions = sparse.csr_array((np.ones(len(rows)), (rows, columns)), (len(counts), len(states)))
        transitions.data /= counts.repeat(np.diff(transitions.indptr))
        initial = np.bincount(initial, minlength=len(states)) / len(initial)
        return cls(counts.reshape(shape), rewards.reshape(shape), transitions, states, masks, initial, discount)

    def backup(self, values: np.ndarray) -> np.ndarray:
        """r(s,a) + γ E values(next situation)."""
        return self.rewards + self.discount * (self.transitions @ values).reshape(self.rewards.shape)

    def greedy(self, q_values: np.ndarray) -> np.ndarray:
        """The best allowed action of each situation."""
        return np.where(self.masks, q_values[self.states], -np.inf).argmax(1)


def pairs_of(data: Transitions) -> np.ndarray:
    """Each transition's index in a flattened (states, actions) table."""
    if not data.spec.discrete:
        raise OffrlError("Tabular and linear solvers need discrete actions; for continuous ones try iql.")
    return data.states * data.spec.action_size + data.actions


def situations_of(data: Transitions) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The situations' states and masks; each episode's first; and each transition's next, or -1 if nothing follows."""
    if data.next_action_masks is None or data.initial_action_masks is None:
        count = len(data.observations)
        masks = np.ones((count, data.spec.action_size), bool)
        return np.arange(count), masks, data.initial_states, np.where(data.terminals, -1, data.next_states)
    goes_on, episodes = ~data.terminals & data.next_action_masks.any(1), len(data.initial_states)
    states = np.concatenate([data.initial_states, data.next_states[goes_on]])
    masks = np.concatenate([data.initial_action_masks, data.next_action_masks[goes_on]])
    distinct, numbers = np.unique(np.column_stack([states, masks]), axis=0, return_inverse=True)
    successors = np.full(len(goes_on), -1)
    successors[goes_on] = numbers.ravel()[episodes:]
    return distinct[:, 0], distinct[:, 1:].astype(bool), numbers.ravel()[:episodes], successors
