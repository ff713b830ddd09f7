"""Recognises the episodes that a policy was trained on, from a record of at most 32 KB for each log.

Where states and actions are few, equal episodes also arise by chance. So the record holds only what occurred once in
the log, with the chance that fresh episodes repeat it; and where most episodes repeat, it is of runs of them.
"""

import base64
import dataclasses
from collections.abc import Iterable

import numpy as np
from scipy import special

from offrl.data import Dataset, columns
from offrl.data.codec import Codec

KEPT = 4096  # the smallest hashes, which are a random sample that any other log can draw too
FALSE_ALARMS = 1e-4
STORED_TYPE = "<u8"


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser. Saved policies depend on it, so it never changes."""
    values = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))


def hash_rows(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """64 bits for each row of these arrays, side by side and read as float32."""
    hashes = np.zeros(1, np.uint64)
    for array in arrays:
        flat = array.reshape(len(array), -1)
        factors = _mix(np.arange(flat.shape[1])) | np.uint64(1)
        # Adding zero turns -0.0 into 0.0, which has other bits.
        sums = [(chunk.astype(np.float32) + 0.0).view(np.uint32) @ factors for _, chunk in columns.chunks(flat)]
        hashes = _mix(hashes + np.concatenate(sums))
    return hashes


def _hash_episodes(data: Dataset, codec: Codec) -> tuple[np.ndarray, np.ndarray]:
    """Hashes of the episodes and of their first steps. Rewards are left out, since training may have reshaped them."""
    starts, lengths = data.episode_starts, data.episode_lengths
    parts = [data.store.parts[field.name] for field in codec.fields]
    steps = hash_rows([codec.host_actions(data.actions), np.arange(len(data)) - starts.repeat(lengths)])
    first, last = (hash_rows(part[rows] for part in parts) for rows in (starts, starts + lengths - 1))
    return _mix(_mix(np.add.reduceat(steps, starts) + first) + last), first + steps[starts]


def _doubled(runs: np.ndarray, length: int) -> np.ndarray:
    """From the hashes of all runs of `length` episodes, those of runs twice as long."""
    return _mix(_mix(runs[:-length]) + runs[length:])


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    doublings: int  # a run has 2 ** doublings episodes
    runs: int
    chance: float  # an upper estimate of how often a fresh run is among the hashes
    hashes: str = dataclasses.field(repr=False)  # in base 64

    @classmethod
    def of(cls, data: Dataset, codec: Codec) -> Fingerprint:
        (runs, first_steps), doublings = _hash_episodes(data, codec), 0
        while True:
            distinct, counts = np.unique(runs, return_counts=True)
            singles = distinct[counts == 1]
            if 2 * len(singles) > len(runs) or len(runs) <= 2**doublings:
                break
            runs, doublings = _doubled(runs, 2**doublings), doublings + 1
        # Good and Turing: fresh runs meet those seen once about as often as the log has runs that it saw twice.
        twice, repeatable = (counts == 2).sum(), bool((np.diff(np.sort(first_steps)) == 0).any())
        chance = 2 * (twice + 2 * twice**0.5 + repeatable) / len(runs) * min(1, KEPT / max(len(singles), 1))
        hashes = base64.b64encode(singles[:KEPT].astype(STORED_TYPE).tobytes()).decode()
        return cls(doublings, len(runs), float(chance), hashes)

    def found_in(self, data: Dataset, codec: Codec) -> bool:
        """Whether `data` shares more with the log than chance explains."""
        runs, hashes = _hash_episodes(data, codec)[0], np.frombuffer(base64.b64decode(self.hashes), STORED_TYPE)
        for doubling in range(self.doublings):
            runs = _doubled(runs, 2**doubling)
        if not (matches := np.isin(hashes, runs).sum()):
            return False
        same_log = (matches, len(runs)) == (len(hashes), self.runs)
        return bool(same_log or special.pdtrc(matches - 1, self.chance * len(runs)) < FALSE_ALARMS)
