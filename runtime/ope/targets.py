"""The policies under evaluation, trained ones or plain functions, asked about a log's steps."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from offrl.algos.trees.boosting import held_out
from offrl.algos.trees.log import FOLDS
from offrl.data import Dataset
from offrl.data.actions import ContinuousActions, DiscreteActions
from offrl.data.errors import OffrlError
from offrl.runtime.ope import answers
from offrl.runtime.ope.question import DRAW_STREAM, Question
from offrl.runtime.policy.actor import Memory, TimeStep
from offrl.runtime.policy.compatibility import as_seen_by, check_log
from offrl.runtime.policy.policy import Policy

SUM_TOLERANCE = 1e-3


class Target:
    """Discrete actions are the log's indices. With a `bandwidth`, continuous ones get the kernel's noise."""

    name = "a function"
    frame_stack = 1
    remembers = False  # its actions depend on its own earlier ones
    samples = False
    has_density = False

    def __init__(self, question: Question, bandwidth: float | None):
        self.question, self.bandwidth, self.space = question, bandwidth, question.data.action_space

    def initial_memory(self, rows: int) -> Memory:
        return Memory({}, ())

    def _act(self, memory: Memory, timestep: TimeStep, rng: np.random.Generator) -> tuple[np.ndarray, Memory]:
        raise NotImplementedError

    def _probabilities(self, memory: Memory, timestep: TimeStep) -> np.ndarray:
        raise NotImplementedError

    def _log_probs(self, memory: Memory, timestep: TimeStep, steps: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(self._probabilities(memory, timestep)[np.arange(len(steps)), self.question.actions[steps]])

    def act(self, memory: Memory, timestep: TimeStep, rng: np.random.Generator) -> tuple[np.ndarray, Memory]:
        actions, memory = self._act(memory, timestep, rng)
        if self.bandwidth is not None:
            moving, kernel = self._kernel(actions)
            actions[:, moving] = kernel.rvs(size=actions[:, moving].shape, random_state=rng)
        return actions, memory

    def choices(self, draws: int, following: bool = False, steps: np.ndarray | None = None) -> np.ndarray:
        """At each step, or after it: the probabilities of all actions, or so many `draws` of a continuous one."""
        rng = self.question.rng(DRAW_STREAM)

        def ask(steps: np.ndarray) -> np.ndarray:
            situation = self.situation(steps, following)
            if isinstance(self.space, DiscreteActions):
                return self._probabilities(*situation).astype(np.float32)
            return np.stack([self.act(*situation, rng)[0] for _ in range(draws)], 1)

        return self.question.in_chunks(ask, np.arange(len(self.question.rows)) if steps is None else steps)

    def log_probs_in(self, fold: int) -> np.ndarray:
        """`log_probs` at every step, of the policy that acts in this fold."""
        return self.log_probs

    @functools.cached_property
    def log_probs(self) -> np.ndarray:
        """Of the logged actions. Where states are few, each pair is asked about once."""
        question, rng = self.question, self.question.rng(DRAW_STREAM)

        def ask(steps: np.ndarray) -> np.ndarray:
            situation, actions = self.situation(steps), question.actions[steps]
            if self.bandwidth is None or not isinstance(self.space, ContinuousActions):
                return self._log_probs(*situation, steps)
            (moving, kernel), (low, high) = self._kernel(self._act(*situation, rng)[0]), self.space.bounds
            # On a bound a propensity is a point's mass, and the kernel has none.
            inside = ((actions > low) & (actions < high))[:, moving].all(1)
            return np.where(inside, kernel.logpdf(actions[:, moving]).sum(1), -np.inf)

        if self.frame_stack > 1 or question.table is None:
            return question.in_chunks(ask, np.arange(len(question.rows))).astype(np.float64)
        firsts, pairs = question.table.pairs
        return question.in_chunks(ask, firsts).astype(np.float64)[pairs]

    def situation(self, steps: np.ndarray, following: bool = False) -> tuple[Memory, TimeStep]:
        """What the policy would be given at these steps, or after them."""
        question, store, times = self.question, self.question.data.store, self.question.episodes.times[steps]
        rows = (question.successors if following else question.rows)[steps]
        earlier = question.rows[steps, None] + np.maximum(
            np.arange(1 - self.frame_stack, 0) + following, -times[:, None]
        )
        frames = {name: part[earlier] for name, part in self._parts.items() if self.frame_stack > 1}
        timestep = TimeStep(
            {name: part[rows] for name, part in self._parts.items()},
            question.rewards[steps - 1 + following].astype(np.float32),
            None if store.masks is None else store.masks[rows],
            times + following == 0,
        )
        return Memory(frames, self.initial_memory(len(steps)).carry), timestep

    @property
    def _parts(self) -> dict[str, np.ndarray]:
        return self.question.data.store.parts

    def _kernel(self, centres: np.ndarray) -> tuple[np.ndarray, Any]:
        """The dimensions that can move, and a Gaussian on them that is truncated to the log's bounds."""
        from scipy import stats

        assert isinstance(self.space, ContinuousActions)
        assert self.bandwidth is not None
        moving = np.greater(self.space.high, self.space.low)
        low, high = (bound[moving].astype(np.float64) for bound in self.space.bounds)
        centres, scale = centres[:, moving].clip(low, high), self.bandwidth * (high - low) / 2
        return moving, stats.truncnorm((low - centres) / scale, (high - centres) / scale, centres, scale)


class Trained(Target):
    def __init__(self, policy: Policy, question: Question, bandwidth: float | None):
        super().__init__(question, bandwidth)
        self.policy, self.name, self.samples = policy, policy.algorithm, policy.mode == "sample"
        self._actor, self._codec = policy.actor, policy.actor.blueprint.codec
        self.frame_stack, self.remembers = self._codec.frame_stack, bool(jax.tree.leaves(self.initial_memory(1).carry))
        if isinstance(self.space, DiscreteActions):
            self._indices = self.space.indices(np.array(self._codec.host_labels(np.arange(self._codec.actions.size))))
        elif self.samples and not self.remembers:
            situation = self.situation(np.zeros(1, int))
            self.has_density = self._actor.step(*situation, np.zeros(2, np.uint32), True, 0.0, True)[1] is not None

    def initial_memory(self, rows: int) -> Memory:
        return self._actor.initial_memory(rows)

    @property
    def _parts(self) -> dict[str, np.ndarray]:
        return {field.name: self.question.data.store.parts[field.name] for field in self._codec.fields}

    def _act(self, memory: Memory, timestep: TimeStep, rng: np.random.Generator) -> tuple[np.ndarray, Memory]:
        seed = rng.integers(2**32, size=2, dtype=np.uint32)
        actions, _, memory = self._actor.step(memory, timestep, seed, self.samples, self.policy.epsilon, False)
        return self._indices[actions] if self._codec.discrete else actions, memory

    def _probabilities(self, memory: Memory, timestep: TimeStep) -> np.ndarray:
        if self.samples:
            own = np.exp(self._actor.log_probs(memory, timestep), dtype=np.float64)
        else:
            best = self._actor.step(memory, timestep, np.zeros(2, np.uint32), False, 0.0, False)[0]
            masks = self._codec.masks(timestep.parts, timestep.masks)
            allowed = np.ones((len(best), len(self._indices))) if masks is None else masks
            own = self.policy.epsilon * allowed / allowed.sum(1, keepdims=True)
            own[np.arange(len(best)), best] += 1 - self.policy.epsilon
        probabilities = np.zeros((len(own), self.space.size))
        probabilities[:, self._indices] = own
        return probabilities

    def _log_probs(self, memory: Memory, timestep: TimeStep, steps: np.ndarray) -> np.ndarray:
        if not self.samples:
            return super()._log_probs(memory, timestep, steps)
        actions, own = (
            self._codec.host_actions(self.question.data.actions[self.question.rows[steps]]),
            self._codec.actions,
        )
        log_probs = self._actor.log_prob(memory, timestep, actions)
        return (
            np.where(own.outside(actions).any(1), -np.inf, log_probs)
            if isinstance(own, ContinuousActions)
            else log_probs
        )


class Function(Target):
    """From raw observations to actions, or to probabilities of discrete ones, which a mask renormalises."""

    def __init__(self, function: Callable[[Any], Any], question: Question, bandwidth: float | None):
        super().__init__(question, bandwidth)
        answers.check_rows(function, question.data)
        self._ask = functools.partial(answers.ask, function, question.data)

    def _act(self, memory: Memory, timestep: TimeStep, rng: np.random.Generator) -> tuple[np.ndarray, Memory]:
        if isinstance(self.space, DiscreteActions):
            return rng.multinomial(1, self._probabilities(memory, timestep)).argmax(1), memory
        actions = self._ask(timestep.parts).astype(np.float32)
        # `evaluate` clips to an environment's bounds too, so both mean the same policy.
        return actions.clip(*self.space.bounds) if self.space.origin == "environment" else actions, memory

    def _probabilities(self, memory: Memory, timestep: TimeStep) -> np.ndarray:
        given = self._ask(timestep.parts)
        if (given < 0).any() or (np.abs(given.sum(1) - 1) > SUM_TOLERANCE).any():
            raise OffrlError("The policy returned rows that are not probabilities; make each non-negative, with sum 1.")
        allowed = given if timestep.masks is None else given * timestep.masks
        if not allowed.any(1).all():
            raise OffrlError("In some state the policy chooses only actions that the mask forbids; give it a fallback.")
        return allowed / allowed.sum(1, keepdims=True)


class CrossFitted(Target):
    """A policy for each of `FOLDS`, learned from the others. `answer(fold, steps)` has its probabilities or actions."""

    def __init__(
        self, name: str, answer: Callable[[int, np.ndarray], np.ndarray], question: Question, parallel: bool = True
    ):
        super().__init__(question, None)
        self._parallel = parallel
        self.name, self.answer, self.folds = name, answer, question.folds(FOLDS)
        self._by_fold: dict[int, np.ndarray] = {}

    @functools.cached_property
    def answers(self) -> np.ndarray:
        return held_out(self.answer, self.folds, self._parallel)

    def choices(self, draws: int, following: bool = False, steps: np.ndarray | None = None) -> np.ndarray:
        # Nothing is asked of what follows an episode's last step.
        found = np.roll(self.answers, -1, 0) if following else self.answers
        found = found if steps is None else found[steps]
        return found if isinstance(self.space, DiscreteActions) else found[:, None].repeat(draws, 1)

    @functools.cached_property
    def log_probs(self) -> np.ndarray:
        if self.question.table is None:
            return self._logged(self.answers, np.arange(len(self.folds)))
        return np.choose(self.folds, [self.log_probs_in(fold) for fold in range(FOLDS)])

    def log_probs_in(self, fold: int) -> np.ndarray:
        assert self.question.table is not None
        if fold not in self._by_fold:
            firsts, pairs = self.question.table.pairs
            self._by_fold[fold] = self._logged(self.answer(fold, firsts), firsts)[pairs]
        return self._by_fold[fold]

    def _logged(self, probabilities: np.ndarray, steps: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(probabilities[np.arange(len(steps)), self.question.actions[steps]], dtype=np.float64)


def with_their_actions(data: Dataset, policies: Sequence[Any]) -> Dataset:
    """Checks that the policies fit the log, and adds the discrete actions that only they know."""
    labels = list(getattr(data.action_space, "labels", ()))
    codecs = [policy.actor.blueprint.codec for policy in policies if isinstance(policy, Policy)]
    if any(codec.goal_parts for codec in codecs):
        raise OffrlError("A log's rewards cannot score a policy that acts towards a goal; use offrl.evaluate.")
    data = as_seen_by(codecs[0], data) if codecs else data
    for codec in codecs[1:]:
        check_log(data, codec)
    for policy in policies:
        if isinstance(policy, Policy):
            known = set(labels)
            labels += [label for label in getattr(policy.action_space, "labels", ()) if label not in known]
        elif not callable(policy):
            raise OffrlError(
                f"Expected a policy or a function of observations, not {type(policy).__name__}; open a saved policy "
                "with offrl.load_policy."
            )
        elif labels and data.action_space.origin == "inferred" and data.store.masks is None:
            # Numbered actions that were never logged still have a column.
            numbered = answers.numbered_actions(policy, data)
            labels = list(numbered) if set(labels) < set(numbered) else labels
    grown = len(labels) > data.action_space.size
    return dataclasses.replace(data, action_space=DiscreteActions(tuple(labels))) if grown else data


def target_of(policy: Any, question: Question, bandwidth: float | None) -> Target:
    return (Trained if isinstance(policy, Policy) else Function)(policy, question, bandwidth)
