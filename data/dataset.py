"""A log of episodes on the host, in the user's own units."""

import dataclasses
import functools
import hashlib
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from offrl.data import audit, choices, columns, editing, joining
from offrl.data.actions import ActionSpace, ContinuousActions, DiscreteActions, read_actions
from offrl.data.arguments import whole_number
from offrl.data.boundaries import find_episodes
from offrl.data.errors import OffrlError
from offrl.data.fields import read_categories, read_depth
from offrl.data.mixed_actions import DiscreteColumns, is_mixed, read_mixed
from offrl.data.propensities import fault
from offrl.data.schema import Schema
from offrl.data.store import UNKNOWN, Store


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Steps in order, grouped into episodes. Build one with `offrl.load` or `Dataset.from_arrays`.

    Three facts are kept apart: the episode ended (`ends`), the task terminated (`terminals`), and the
    next observation is known (`has_successor`).
    """

    store: Store
    actions: np.ndarray
    rewards: np.ndarray | None
    terminals: np.ndarray
    ends: np.ndarray
    action_space: ActionSpace
    propensities: np.ndarray | None = None
    categories: Mapping[str, range] = dataclasses.field(default_factory=dict)  # parts that are state numbers
    name: str = "arrays"
    env: str | None = None  # set only by built-in logs: a file never chooses what code runs
    reference_scores: tuple[float, float] | None = None
    column_names: tuple[str, ...] = ()  # of the observations, if they were a DataFrame
    remarks: tuple[str, ...] = ()  # what the reader had to decide
    schema: Schema | None = None  # if it was read from a table
    ids: Any = None  # the episodes' own in that table, as an Arrow array
    env_spec: Mapping[str, Any] | None = None  # `id`, `kwargs` and `max_episode_steps` by the file; data, never run
    groups: np.ndarray | None = None  # for each episode, the number of its customer or site
    times: np.ndarray | None = None  # for each episode, the rank of the time at which it began
    depth: tuple[str, ...] = ()  # the parts that are depth images
    extras: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)  # further columns, for `batch.extras`
    weights: np.ndarray | None = None  # for each episode, how often its steps are drawn, relative to the others'
    subsets: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)  # by name, a flag for each episode
    # These two only let `join` tell which episodes are copies, or of one group. They are never saved.
    source: int = dataclasses.field(default_factory=lambda: secrets.randbits(62))
    owners: np.ndarray | None = None

    def __post_init__(self) -> None:
        # The hash is cached, and CPU devices read this memory in place.
        for array in self._arrays():
            array.setflags(write=False)

    @classmethod
    def from_arrays(
        cls,
        observations: Any = None,
        actions: Any = None,
        rewards: Any = None,
        terminals: Any = None,
        timeouts: Any = None,
        next_observations: Any = None,
        propensities: Any = None,
        *,
        action_kind: str | None = None,
        action_bounds: tuple[Any, Any] | None = None,
        action_labels: Sequence[Any] | None = None,
        discrete_columns: DiscreteColumns | None = None,
        action_masks: Any = None,
        next_action_masks: Any = None,
        observation_categories: int | range | Mapping[str, int | range] | None = None,
        depth: Sequence[str] | bool | None = None,
        extras: Mapping[str, Any] | None = None,
        episode_ends: str | None = None,
        ending: str | None = None,
        time_limit: int | None = None,
        reference_scores: tuple[float, float] | None = None,
        name: str = "arrays",
        **others: Any,
    ) -> Dataset:
        """Checks and copies one row per step, episode after episode.

        Args:
            observations: an array, a DataFrame or a dict of arrays, with one row per step or one more per episode.
            actions: floats are continuous; integers, booleans and text are discrete labels. Several columns of
                integers, or a dict of parts, are mixed actions.
            terminals: where the task terminated, so that nothing follows.
            timeouts: where the episode was cut although the task would have gone on.
            propensities: the probability, or density in the user's units, of each logged action.
            action_kind: "continuous" or "discrete", to override the rule for `actions`.
            action_bounds: (low, high); inferred from the log if not given.
            action_labels: every action that exists, logged or not, in the order of the masks' columns.
            discrete_columns: those of the actions' columns, or of a dict's parts, that are choices, such as [-1] for a
                gripper. As a dict it also gives each one's labels. `action_bounds` are then of the other columns.
            action_masks: for each observation, which discrete actions are allowed.
            observation_categories: how many states there are, where an observation is a state's number.
            depth: the names of the observation's parts that are depth images, or True if a plain array is one.
            extras: further columns of numbers by name, with one row per step. They reach `update` as `batch.extras`.
            episode_ends: "any" flag ends an episode, or only "timeouts" do, as in AntMaze logs.
            ending: "terminal" or "timeout", if every episode ended that way, whatever the flags say.
            time_limit: an episode of this many steps was cut, even if it is flagged as terminal or not at all.
            reference_scores: the returns of a random and an expert policy, for normalised scores.
            others: arrays under another library's names, such as `masks` or `obs_next`, read as in a file.
        """
        given = dict(locals())
        if others:
            from offrl.data.readers.flat import read_keywords

            return read_keywords({key: value for key, value in given.items() if key not in ("cls", "others")} | others)
        if observations is None or actions is None:
            raise OffrlError("A dataset needs observations and actions; pass both.")
        space: ActionSpace
        if is_mixed(actions, action_kind, action_labels, action_bounds, discrete_columns):
            actions, space = read_mixed(actions, action_bounds, discrete_columns)
        else:
            actions, space = read_actions(actions, action_kind, action_bounds, action_labels)
        steps = len(actions)
        rewards = None if rewards is None else columns.per_step(rewards, "rewards", steps)
        names = columns.column_names(observations)
        if set(columns.column_names(next_observations)) == set(names):
            next_observations = columns.by_names(next_observations, names)
        masks = tuple(
            columns.by_labels(each, getattr(space, "labels", ())) for each in (action_masks, next_action_masks)
        )
        observed = observations, next_observations, masks
        store, terminals, ends, remarks = find_episodes(
            steps, *observed, terminals, timeouts, episode_ends or "any", ending, time_limit, rewards is not None
        )
        if store.masks is not None:
            space = choices.check_masks(store.masks[:steps], actions, space)
            if (stuck := np.flatnonzero(~store.masks[store.successors_or_self].any(1) & ~terminals)).size:
                raise OffrlError(f"action_masks allow nothing after row {stuck[0]}; mark that row as terminal.")
        return cls(
            store,
            actions,
            rewards,
            terminals,
            ends,
            space,
            None if propensities is None else choices.read_propensities(propensities, steps, space),
            read_categories(observation_categories, store),
            name,
            reference_scores=checked_references(reference_scores),
            column_names=names,
            remarks=remarks,
            depth=read_depth(depth, store),
            extras=columns.read_extras({} if extras is None else extras, steps),
        )

    def __len__(self) -> int:
        return len(self.actions)

    def __repr__(self) -> str:
        return f"Dataset({self.name!r}: {self.episodes:,} episodes, {self.steps:,} steps; {self.action_space})"

    @property
    def steps(self) -> int:
        return len(self)

    @property
    def episodes(self) -> int:
        return len(self.episode_starts)

    @functools.cached_property
    def episode_starts(self) -> np.ndarray:
        return np.concatenate([[0], np.flatnonzero(self.ends)[:-1] + 1])

    @property
    def episode_ids(self) -> list[str]:
        """As text: those of the table's episode column, or else the episodes' positions."""
        return list(map(str, range(self.episodes) if self.ids is None else self.ids.to_pylist()))

    @property
    def units(self) -> np.ndarray:
        """For each episode, the number of its independent unit: its group, or else itself."""
        return np.arange(self.episodes) if self.groups is None else np.unique(self.groups, return_inverse=True)[1]

    @property
    def episode_lengths(self) -> np.ndarray:
        return np.diff(self.episode_starts, append=len(self))

    @property
    def returns(self) -> np.ndarray:
        """Each episode's undiscounted return."""
        if self.rewards is None:
            raise OffrlError(f"{self.name} has no rewards, so it has no returns.")
        return np.add.reduceat(self.rewards, self.episode_starts, dtype=np.float64)

    @property
    def timeouts(self) -> np.ndarray:
        return self.ends & ~self.terminals

    @property
    def has_successor(self) -> np.ndarray:
        return self.store.successors != UNKNOWN

    @property
    def transitions(self) -> np.ndarray:
        """The steps that a value can be learned from: those that terminate or whose successor is known."""
        return np.flatnonzero(self.has_successor | self.terminals)

    @property
    def observations(self) -> Any:
        return self.rows(slice(len(self)))

    @property
    def initial_observations(self) -> Any:
        return self.rows(self.episode_starts)

    @property
    def next_observations(self) -> Any:
        """A copy of each step's successor. Where `has_successor` is False it repeats the step's own observation."""
        return self.rows(self.store.successors_or_self)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays())

    @functools.cached_property
    def hash(self) -> str:
        """Identifies the content, whatever file or format it came from."""
        digest = hashlib.sha256(repr((list(self.store.parts), dict(self.categories))).encode())
        if named := [*self.depth, *self.extras, *getattr(self.action_space, "choices", ())]:
            digest.update(repr(named).encode())
        for array in self._arrays():
            if array is self.actions and isinstance(self.action_space, DiscreteActions):
                digest.update(repr(self.action_space.labels).encode())
                array = self.action_space.indices(array)
            digest.update(repr((array.shape, array.dtype.str)).encode())
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    @functools.cached_property
    def notes(self) -> tuple[str, ...]:
        """Everything suspicious about the log, one sentence each."""
        return (*self.remarks, *audit.findings(self))

    @functools.cached_property
    def propensity_fault(self) -> str | None:
        """Why the logged propensities cannot be those of the logged actions, if the log shows that."""
        return fault(self)

    def summary(self) -> dict[str, Any]:
        """What `offrl inspect` prints."""
        return audit.summary(self)

    def steps_of(self, episodes: np.ndarray) -> np.ndarray:
        """The rows of these episodes, one episode after another."""
        lengths = self.episode_lengths[episodes]
        return np.arange(lengths.sum()) + np.repeat(self.episode_starts[episodes] - lengths.cumsum() + lengths, lengths)

    def take(self, episodes: Sequence[int] | np.ndarray) -> Dataset:
        """The episodes with these indices, in this order."""
        chosen = np.asarray(episodes)
        if chosen.ndim != 1 or chosen.dtype.kind not in "iu" or not ((chosen >= 0) & (chosen < self.episodes)).all():
            raise OffrlError(f"Episodes are chosen by a list of at least one index from 0 to {self.episodes - 1}.")
        steps = self.steps_of(chosen)
        per_step = ("actions", "rewards", "terminals", "ends", "propensities")
        per_episode = ("groups", "times", "weights")
        taken = {name: column[steps] for name in per_step if (column := getattr(self, name)) is not None}
        taken |= {name: own[chosen] for name in per_episode if (own := getattr(self, name)) is not None}
        taken["owners"] = joining.owners(self)[chosen]
        taken["extras"] = {name: column[steps] for name, column in self.extras.items()}
        taken["subsets"] = {name: mask[chosen] for name, mask in self.subsets.items()}
        space = self.action_space
        if isinstance(space, ContinuousActions) and space.origin == "inferred":
            box = ContinuousActions.around(taken["actions"])
            space = dataclasses.replace(space.within(*box.bounds), origin="inferred")
        ids = None if self.ids is None else self.ids.take(chosen)
        return dataclasses.replace(self, store=self.store.take(steps), action_space=space, ids=ids, **taken)

    def filter(self, which: Any = None, *, best: float | None = None) -> Dataset:
        """Some of the episodes, in their order. Only they are copied; `weighted` leaves episodes out with no copy.

        Args:
            which: True or False for each episode, such as `data.returns > 0`, or the name of one of `subsets`.
            best: the share of those to keep, by return: 0.1 is the best tenth.
        """
        mask = editing.episode_mask(self, which, best)
        kept = self if mask.all() else self.take(np.flatnonzero(mask))
        # Episodes that a weight of 0 left out have now been asked for.
        return kept if kept.weights is None or kept.weights.any() else dataclasses.replace(kept, weights=None)

    def join(self, *others: Dataset) -> Dataset:
        """This log's episodes, and then those of the others. Observations and actions must be of the same kind."""
        for other in others:
            check_dataset(other)
        return joining.joined([self, *others]) if others else self

    def weighted(self, weights: Any) -> Dataset:
        """The same log, whose steps training draws in proportion to their episode's weight. Nothing is copied.

        `weights` are a number or a flag for each episode, a subset's name or, before a `join`, one number for all.
        """
        return dataclasses.replace(self, weights=editing.episode_weights(self, weights))

    def relabelled(self, reward: Callable[..., Any] | Any) -> Dataset:
        """The same log with other rewards. The observations are shared.

        `reward` is a number for each step, or `reward(observations, actions, next_observations)` of many steps.
        """
        return dataclasses.replace(self, rewards=editing.new_rewards(self, reward))

    def split(self, fraction: float = 0.8, seed: int = 0) -> tuple[Dataset, Dataset]:
        """A random `fraction` of the episodes, and the rest. Groups stay whole."""
        units = self.units
        if not 0 < fraction < 1 or (count := units.max() + 1) < 2:
            raise OffrlError(
                f"A split needs a fraction between 0 and 1 and two or more episodes or groups, not {fraction} of "
                f"{units.max() + 1}."
            )
        order = np.random.default_rng(whole_number("seed", seed, least=0)).permutation(count)
        first = np.isin(units, order[: min(max(round(fraction * count), 1), count - 1)])
        return self.take(np.flatnonzero(first)), self.take(np.flatnonzero(~first))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a Minari dataset into the new folder `path`."""
        from offrl.data.minari_writer import write_minari

        write_minari(self, path)

    def shown(self, parts: dict[str, np.ndarray]) -> Any:
        """Rows of the store as users see them: an array, a dict, or a DataFrame for a table with text or gaps."""
        return parts.get("", parts) if self.schema is None or "" in parts else self.schema.frame(parts)

    def rows(self, rows: slice | np.ndarray) -> Any:
        """The observations in these rows of the store."""
        return self.shown({name: part[rows] for name, part in self.store.parts.items()})

    def _arrays(self) -> list[np.ndarray]:
        steps = [self.actions, self.rewards, self.terminals, self.ends, self.propensities]
        stored = [*self.store.parts.values(), self.store.successors, self.store.masks]
        stored += [*self.extras.values(), self.weights]
        return [array for array in steps + stored if array is not None]


def check_dataset(data: Any) -> None:
    if not isinstance(data, Dataset):
        raise OffrlError(f"data must be a Dataset, not {type(data).__name__}; open it with offrl.load first.")


def check_plain(data: Any, what: str) -> None:
    """For what neither draws its rows by weight nor takes mixed actions."""
    check_dataset(data)
    if data.weights is not None:
        raise OffrlError(f"{what} reads every episode alike, and {data.name} has weights; use data.filter instead.")
    if data.action_space.kind == "mixed":
        raise OffrlError(f"{what} does not take mixed actions, which this log has; bc, iql and auto train on them.")


def checked_references(scores: Any) -> tuple[float, float] | None:
    if scores is None:
        return None
    try:
        random, expert = map(float, scores)
    except TypeError, ValueError:
        random = expert = np.nan
    if not -np.inf < random < expert < np.inf:
        raise OffrlError(f"reference_scores must be a random and a higher expert return, not {scores}.")
    return random, expert
