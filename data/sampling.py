"""What an algorithm asks to be fed, and the sampler that serves it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from offrl.data.batch import VECTOR, Batch
from offrl.data.errors import OffrlError, unknown
from offrl.data.goals import Relabelling, relabel
from offrl.data.table import UNITS, Table

LOG = "log"
FRESH = "fresh"
NEW = "new"  # a second log, in fine-tuning


@dataclasses.dataclass(frozen=True)
class Source:
    """A named supply of steps: the log, the collector's `FRESH` experience, or a buffer that `refresh` fills."""

    name: str
    share: float = 1.0  # of each batch, relative to the other sources
    capacity: int = 1_000_000  # rows of a buffer


@dataclasses.dataclass(frozen=True)
class Collection:
    """How fresh experience is gathered before each round. The policy acts in its sampled mode."""

    steps: int = 100  # per round, in each environment
    envs: int = 1
    warmup_rounds: int = 0  # extra rounds of random actions before the first update
    # The chance of a uniformly random action moves linearly from the first value to the second.
    epsilon: tuple[float, float] = (0.0, 0.0)
    epsilon_updates: int = 1
    # With (first, decay), an expert's action is stored for every state, and in round i it is also the one taken
    # with the chance first * decay^i.
    expert_share: tuple[float, float] | None = None
    compiled: bool = False  # a JAX environment is stepped inside the round's program


@dataclasses.dataclass(frozen=True)
class Sampling:
    """What one batch holds.

    Units: "transitions" can be bootstrapped from; "steps" are all rows, as cloning wants them; "sarsa" rows
    also have their next action; "episodes" start at an episode's first step. A `length` turns each into a window
    of that many steps, preceded by `before` more. Episodes without a `length` are whole. With `online`, a run
    that is given no log draws the same batches from fresh experience.
    """

    unit: str = "transitions"
    length: int | None = None
    before: int = 0
    sources: tuple[Source, ...] = (Source(LOG),)
    needs_rewards: bool = True
    round_updates: int = 100
    collection: Collection = Collection()
    online: bool = False
    best_share: float = 1.0  # only this share of the log's episodes is used: those with the highest returns
    patience: int = 0  # if not 0, training ends this many updates after its lowest held-out loss, and keeps that state
    plans: bool = False  # `solve` is also given the environment's `TabularMDP`, or None if that is not known
    n_step: int = 1  # each transition spans up to this many steps; see `Table.read_n_steps`
    return_weight: float = 0.0  # how strongly a log's rows are drawn from its good episodes; see `return_weights`
    weighted_every: int = 1  # one row in so many is drawn like that, starting with the first
    random_shift: int = 0  # the most pixels by which a sample's images are moved
    goals: tuple[Relabelling, ...] = ()  # each gives a batch's transitions again, in `Batch.relabelled`

    def __post_init__(self) -> None:
        if self.unit not in UNITS:
            raise unknown("sampling unit", self.unit, UNITS)
        shares = [source.share for source in self.sources]
        if not shares or min(shares) < 0 or sum(shares) == 0:
            raise OffrlError(f"The sources' shares are {shares}; make none negative and at least one positive.")

    def uses(self, name: str) -> bool:
        return any(source.name == name for source in self.sources)

    def only_log(self) -> Sampling:
        return dataclasses.replace(self, sources=(Source(LOG),))

    def counts(self, batch_size: int) -> dict[str, int]:
        """How many rows of a batch come from each source. They follow each other in the sources' order."""
        shares = np.cumsum([0, *(source.share for source in self.sources)])
        counts = np.diff(np.round(shares / shares[-1] * batch_size)).astype(int).tolist()
        return {source.name: count for source, count in zip(self.sources, counts, strict=True) if count}


def sample(tables: Mapping[str, Table], sampling: Sampling, batch_size: int, key: Array, config: Any = None) -> Batch:
    """One batch, drawn with replacement from tables that are `indexed` for the sampling's unit.

    `config` has the discount, for centred rewards and for transitions that span several steps.
    """
    batches = []
    for number, (name, count) in enumerate(sampling.counts(batch_size).items()):
        table = tables[name]
        if table.codec is not None and hasattr(config, "discount"):
            table = table.replace(codec=table.codec.under(config.discount))
        rows = table.draw(jax.random.fold_in(key, number), count, sampling.weighted_every)
        if sampling.goals:
            keys = jax.random.split(jax.random.fold_in(key, 2**15 + number), len(sampling.goals))
            discount, pairs = getattr(config, "discount", 0.0), zip(sampling.goals, keys, strict=True)
            relabelled = {how.name: relabel(table, rows, how, discount, key) for how, key in pairs}
            batches.append(table.read(rows)._replace(relabelled=relabelled))
        elif sampling.n_step > 1:
            batches.append(table.read_n_steps(rows, sampling.unit, sampling.n_step, config.discount))
        elif sampling.length is None:
            batches.append(table.read(rows))
        else:
            batches.append(table.read_windows(rows, sampling.unit, sampling.before, sampling.length))
        if sampling.uses(FRESH):
            batches[-1] = batches[-1]._replace(fresh=jnp.full(batches[-1].rewards.shape, name == FRESH))
    batch = batches[0] if len(batches) == 1 else _concatenate(batches)
    return _shifted(batch, sampling.random_shift, jax.random.fold_in(key, 2**16)) if sampling.random_shift else batch


def _shifted(batch: Batch, most: int, key: Array) -> Batch:
    """Random shifts that repeat the edge (Kostrikov, Yarats and Fergus, 2021). A sample's images stay aligned."""
    shifts = jax.random.randint(key, (len(batch.rewards), 2), -most, most + 1)

    def move(image: Array, shift: Array) -> Array:
        for axis, offset in zip((-3, -2), shift, strict=True):
            image = jnp.take(image, jnp.arange(image.shape[axis]) + offset, axis, mode="clip")
        return image

    def moved(path: Any, part: Array) -> Array:
        is_image = path[0].name != "extras" and getattr(path[-1], "key", VECTOR) != VECTOR
        return jax.vmap(move)(part, shifts) if is_image else part

    return jax.tree.map_with_path(moved, batch)  # type: ignore[no-any-return]


def _concatenate(batches: list[Batch]) -> Batch:
    """Keeps the extra columns that all sources have. A source without masks allows every action."""
    common = set.intersection(*(set(batch.extras or {}) for batch in batches))
    widths = [batch.action_masks.shape[-1] for batch in batches if batch.action_masks is not None]

    def align(batch: Batch) -> Batch:
        if widths and batch.action_masks is None:
            allowed = jnp.ones((*batch.rewards.shape, widths[0]), bool)
            batch = batch._replace(action_masks=allowed, next_action_masks=allowed)
        return batch._replace(extras={name: column for name, column in (batch.extras or {}).items() if name in common})

    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *map(align, batches))
