"""What a solver sees of the data: every usable transition at once, on the host, in float64."""

from typing import NamedTuple

import numpy as np

from offrl.data.batch import Spec
from offrl.data.codec import Codec
from offrl.data.dataset import Dataset
from offrl.data.errors import OffrlError


class Transitions(NamedTuple):
    """Each distinct observation is stored once, so `states` are also the state numbers of a tabular task."""

    spec: Spec
    observations: np.ndarray  # (distinct, features), encoded exactly as `act` will see them
    states: np.ndarray  # for each transition, its row of `observations`
    actions: np.ndarray
    rewards: np.ndarray
    next_states: np.ndarray  # means nothing where `terminals` is set
    terminals: np.ndarray
    initial_states: np.ndarray  # one for each episode
    next_action_masks: np.ndarray | None = None
    initial_action_masks: np.ndarray | None = None
    positions: np.ndarray | None = None  # for each transition, the steps before it in its episode

    @classmethod
    def of(cls, data: Dataset, codec: Codec, spec: Spec) -> Transitions:
        if any(field.kind == "image" for field in codec.fields):
            raise OffrlError("Solvers take vectors and state numbers, not images; choose a deep method.")
        parts = data.store.parts
        # Adding zero turns -0.0 into 0.0, which has other bytes.
        flat = np.concatenate([part.reshape(len(part), -1) for part in parts.values()], 1, dtype=np.float32) + 0.0
        _, first, states = np.unique(flat.view(f"V{flat[0].nbytes}").ravel(), return_index=True, return_inverse=True)
        order = np.lexsort(flat[first].T[::-1])
        first, states = first[order], np.argsort(order)[states]
        rows = data.transitions
        successors = data.store.successors_or_self[rows]
        actions = np.asarray(codec.encode_actions(codec.host_actions(data.actions[rows])))
        rewards = np.zeros(len(rows)) if data.rewards is None else data.rewards[rows].astype(np.float64)
        return cls(
            spec,
            np.asarray(
                codec.encode_observations({name: part[first, None] for name, part in parts.items()}), np.float64
            ),
            states[rows],
            actions if codec.discrete else actions.astype(np.float64),
            codec.encode_rewards(rewards),
            states[successors],
            data.terminals[rows],
            states[data.episode_starts],
            None if data.store.masks is None else data.store.masks[successors],
            None if data.store.masks is None else data.store.masks[data.episode_starts],
            rows - data.episode_starts.repeat(data.episode_lengths)[rows],
        )
