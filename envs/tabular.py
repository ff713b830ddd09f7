"""A finite Markov decision process with exact values, a sampler and a Gymnasium face."""

import dataclasses
import functools
from typing import Any

import gymnasium
import numpy as np

from offrl.data import Dataset
from offrl.data.arguments import whole_number
from offrl.data.errors import OffrlError

ROUNDING = 1e-6  # how far given probabilities may miss their sum
DEFAULT_MAX_STEPS = 1000


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TabularMDP:
    """States and actions are numbered from 0.

    A `policy` is a (states, actions) table of probabilities, one action for each state, a trained `offrl` policy,
    or None for the uniform one.
    """

    transitions: np.ndarray  # [s, a, s']; what a row lacks of 1 is the chance that the task terminates
    rewards: np.ndarray  # [s, a]
    initial: np.ndarray  # [s]
    discount: float = 0.99
    horizon: int | None = None  # cuts episodes as a timeout, which values ignore
    name: str = "tabular"

    def __post_init__(self) -> None:
        rewards = _numbers(self.rewards, "rewards")
        if rewards.ndim != 2 or not rewards.size:
            raise OffrlError(f"rewards have shape {rewards.shape}; give them the shape (states, actions).")
        states = len(rewards)
        checked = {
            "rewards": rewards,
            "transitions": _probabilities(self.transitions, "transitions", (*rewards.shape, states), may_end=True),
            "initial": _probabilities(self.initial, "initial", (states,)),
        }
        for name, array in checked.items():
            array.setflags(write=False)
            object.__setattr__(self, name, array)
        if not 0 <= self.discount <= 1:
            raise OffrlError(f"discount must lie in [0, 1], not {self.discount!r}.")
        if self.horizon is not None:
            object.__setattr__(self, "horizon", whole_number("horizon", self.horizon))

    def __repr__(self) -> str:
        return f"TabularMDP({self.name!r}: {self.states} states, {self.actions} actions, discount {self.discount})"

    @property
    def states(self) -> int:
        return self.rewards.shape[0]

    @property
    def actions(self) -> int:
        return self.rewards.shape[1]

    def policy_table(self, policy: Any = None) -> np.ndarray:
        """The probability of each action in each state."""
        if policy is None:
            return np.full(self.rewards.shape, 1 / self.actions)
        if hasattr(policy, "act"):
            policy = self._ask(policy)
        elif np.ndim(policy) == 1:
            if not np.isin(policy, range(self.actions)).all():
                raise OffrlError(f"A policy given as a list must hold action numbers from 0 to {self.actions - 1}.")
            policy = np.eye(self.actions)[np.asarray(policy, int)]
        return _probabilities(policy, "policy", self.rewards.shape)

    def backup(self, values: np.ndarray) -> np.ndarray:
        """r(s,a) + γ E values(s')."""
        return self.rewards + self.discount * (self.transitions @ values)

    def values(self, policy: Any = None) -> np.ndarray:
        """The expected discounted return from each state."""
        table = self.policy_table(policy)
        return self._visits(table) @ (table * self.rewards).sum(1)

    def q_values(self, policy: Any = None) -> np.ndarray:
        return self.backup(self.values(policy))

    def occupancy(self, policy: Any = None, steps: int | None = None) -> np.ndarray:
        """Σ_t γ^t P(s_t = s, a_t = a), not normalised, over all steps or the first `steps`."""
        table = self.policy_table(policy)
        return (self.initial @ self._visits(table, steps))[:, None] * table

    def policy_value(self, policy: Any = None, steps: int | None = None) -> float:
        """The expected discounted return from the start, over all steps or the first `steps`."""
        return float((self.occupancy(policy, steps) * self.rewards).sum())

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.choice(self.states, count, p=self.initial)

    def step(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Draws next states, and says where the task terminated. There the state stays as it was."""
        drawn = draw(self._cumulative[states, actions], rng)
        terminals = drawn == self.states
        return np.where(terminals, states, drawn), terminals

    def sample(self, policy: Any = None, episodes: int = 100, max_steps: int | None = None, seed: int = 0) -> Dataset:
        """A log with propensities. Episodes are cut at `max_steps`, or else the horizon, or else 1,000 steps."""
        table, rng = self.policy_table(policy), np.random.default_rng(whole_number("seed", seed, least=0))
        limit = (self.horizon or DEFAULT_MAX_STEPS) if max_steps is None else whole_number("max_steps", max_steps)
        running = np.arange(whole_number("episodes", episodes))
        states, cumulative, steps = self.start(len(running), rng), table.cumsum(1)[:, :-1], []
        for _ in range(limit):
            actions = draw(cumulative[states], rng)
            next_states, terminals = self.step(states, actions, rng)
            steps.append((running, states, actions, next_states, terminals))
            running, states = running[~terminals], next_states[~terminals]
            if not running.size:
                break
        columns = [np.concatenate(column) for column in zip(*steps, strict=True)]
        order = np.argsort(columns[0], kind="stable")
        episode, states, actions, next_states, terminals = (column[order] for column in columns)
        return Dataset.from_arrays(
            observations=states,
            actions=actions,
            rewards=self.rewards[states, actions],
            terminals=terminals,
            timeouts=(np.diff(episode, append=-1) != 0) & ~terminals,
            next_observations=next_states,
            propensities=table[states, actions],
            action_labels=range(self.actions),
            observation_categories=self.states,
            name=self.name,
        )

    def env(self) -> gymnasium.Env:
        """A new environment, so the method itself is a factory: `env=mdp.env`."""
        return TabularEnv(self)

    @functools.cached_property
    def _cumulative(self) -> np.ndarray:
        return self.transitions.cumsum(-1)

    def _visits(self, table: np.ndarray, steps: int | None = None) -> np.ndarray:
        """Discounted visits to each column's state from each row's."""
        moves, identity = self.discount * np.einsum("sa,sat->st", table, self.transitions), np.eye(self.states)
        if steps is not None:
            return functools.reduce(
                lambda visits, _: identity + moves @ visits, range(whole_number("steps", steps) - 1), identity
            )
        if self.discount == 1 and np.abs(np.linalg.eigvals(moves)).max() > 1 - 1e-12:
            raise OffrlError("From some state this policy never terminates, so it has no value; lower the discount.")
        return np.linalg.inv(identity - moves)

    def _ask(self, policy: Any) -> np.ndarray:
        states, table = np.arange(self.states), np.zeros(self.rewards.shape)
        labels = list(policy.action_space.labels)
        mask = np.ones(len(labels), bool)  # the task forbids nothing, whatever the policy's log did
        if policy.mode == "sample":
            for action in labels:
                table[:, action] = np.exp(policy.log_prob(states, np.full(self.states, action), mask=mask))
            return table / table.sum(1, keepdims=True)
        table[:, labels] = policy.epsilon / len(labels)
        table[states, policy.act(states, mask=mask, sample=False)] += 1 - policy.epsilon
        return table


class TabularEnv(gymnasium.Env):
    def __init__(self, mdp: TabularMDP):
        self.mdp = mdp
        self.observation_space = gymnasium.spaces.Discrete(mdp.states)
        self.action_space = gymnasium.spaces.Discrete(mdp.actions)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._state, self._steps = int(self.mdp.start(1, self.np_random)[0]), 0
        return self._state, {}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if not 0 <= action < self.mdp.actions:
            raise OffrlError(f"{action!r} is not an action; give a number from 0 to {self.mdp.actions - 1}.")
        reward = float(self.mdp.rewards[self._state, action])
        (state,), (terminal,) = self.mdp.step(np.array([self._state]), np.array([action]), self.np_random)
        self._state, self._steps = int(state), self._steps + 1
        return self._state, reward, bool(terminal), not terminal and self._steps == self.mdp.horizon, {}


def draw(cumulative: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One index for each row of cumulative probabilities. What a row lacks of 1 goes to the index past its end."""
    return (cumulative <= rng.random((len(cumulative), 1))).sum(1)


def _numbers(values: Any, name: str) -> np.ndarray:
    try:
        array = np.array(values, np.float64)
    except TypeError, ValueError:
        raise OffrlError(f"{name} must be a rectangular array of numbers.") from None
    if not np.isfinite(array).all():
        raise OffrlError(f"{name} must be finite; fix the NaN or infinite entries.")
    return array


def _probabilities(values: Any, name: str, shape: tuple[int, ...], may_end: bool = False) -> np.ndarray:
    array = _numbers(values, name)
    if array.shape != shape:
        raise OffrlError(f"{name} has shape {array.shape}; to match the rewards, give it the shape {shape}.")
    sums = array.sum(-1, keepdims=True)
    whole = np.abs(sums - 1) <= ROUNDING
    if (array < 0).any() or not (whole | (may_end & (sums < 1))).all():
        raise OffrlError(f"{name} must hold probabilities that sum to {'at most ' * may_end}1 along the last axis.")
    return array / np.where(whole, sums, 1)
