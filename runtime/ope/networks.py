"""Fits the estimators' networks: every policy on every fold, as one population on the one loop."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import jax
import numpy as np

from offrl.algos.interface import Algorithm
from offrl.algos.ope import balancing, behaviour, dice, fitted, fqe, mis, propensities, weighting
from offrl.algos.settings import settings_of
from offrl.data import Batch, Spec
from offrl.data.actions import ContinuousActions
from offrl.data.codec import Codec
from offrl.data.errors import OffrlError
from offrl.data.table import Table
from offrl.runtime.devices.layout import Layout
from offrl.runtime.loop import rounds
from offrl.runtime.loop.loop import Loop
from offrl.runtime.loop.population import Population, initial_states
from offrl.runtime.ope.parts import CALIBRATION_EVENTS, Behaviour, Finding
from offrl.runtime.ope.targets import Target

ROUND = 100
# A value takes some updates to travel one step back.
UPDATES_PER_STEP, UPDATES = 50, (1000, 20_000)
# A behaviour model that learns its log by heart gives held-out actions no chance.
BEHAVIOUR_EPOCHS, BEHAVIOUR_UPDATES = 10, (300, 3000)
DRAWS, PICK_STREAM = 4, 2**17  # of a continuous policy's action. An update sees one of them
POPULATION_CELLS = 2**27  # of the policies' columns; more policies make a second population
UNLOGGED_STEPS = 30_000  # at which a policy is compared with the behaviour
OUT_OF_BOUNDS = 0.05  # of the actions' range

type Member = tuple[Any, Any]  # its state and its config


def usual_updates(episode_steps: float, discount: float) -> float:
    reach = min(episode_steps, 2 / (1 - discount)) if discount < 1 else episode_steps
    return float(np.clip(UPDATES_PER_STEP * reach, *UPDATES))


class OwnSampler(rounds.Sampler):
    """It narrows a batch as it gathers it, so that the other policies' columns are never copied."""

    def __call__(self, data: rounds.DeviceData, buffers: dict[str, Table], key: jax.Array, config: Any) -> Batch:
        batch = super().__call__(data, buffers, key, config)
        return fitted.own_columns(batch, config, jax.random.fold_in(key, PICK_STREAM))


class Networks:
    def __init__(self, targets: Sequence[Target]):
        self._targets, self._question = targets, targets[0].question
        question, data = self._question, self._question.data
        if (units := data.units.max() + 1) < 2 or len(question.episodes) < 2:
            raise OffrlError("Networks are fitted on some episodes and read on others; give a log of two or more.")
        self._fold_count = min(question.settings.folds, units, len(question.episodes))
        self._folds = question.folds(self._fold_count)
        self._steps_left = question.horizon - question.episodes.times
        terminals = data.terminals[question.rows]
        self._leaving = weighting.leaving_shares(terminals, self._steps_left, question.horizon, question.discount)
        self._usable = (question.successors != question.rows) | terminals | (self._steps_left == 1)
        self._draws = DRAWS if any(target.samples or target.bandwidth for target in targets) else 1
        self._codec = Codec.fit(data, frame_stack=max(target.frame_stack for target in targets))[0]

    @functools.cached_property
    def behaviour(self) -> Behaviour:
        question, codec, (members, log) = self._question, self._codec, self._behaviours
        log_probs: Any = self._held_out(behaviour.predict, members, log)
        log_probs = codec.decode_log_density(log_probs, codec.encode_actions(question.actions))
        sample = question.sample(CALIBRATION_EVENTS // (codec.actions.size * len(behaviour.LEVELS)))
        probabilities, happened = np.moveaxis(self._held_out(behaviour.forecasts, members, log, sample), -1, 0)
        return Behaviour(np.asarray(log_probs, np.float64), propensities.calibration(probabilities, happened))

    @functools.cached_property
    def values(self) -> list[np.ndarray]:
        """They are learned in units of a typical logged return, whatever the horizon."""
        question = self._question
        unit = max(np.sqrt(np.square(question.returns).mean()), np.sqrt(np.square(question.rewards).mean())) or 1.0
        fits = self._fitted(fqe, self._config(fitted.Config, unit), unit)
        return [unit * self._held_out(fqe.predict, *fit).T for fit in fits]

    @functools.cached_property
    def unlogged_shares(self) -> list[float]:
        """At the logged states, by the behaviour model."""
        shares, space, steps = [], self._codec.actions, self._question.sample(UNLOGGED_STEPS)
        for target in self._targets:
            choices = target.choices(self._draws, steps=steps)
            column = np.zeros((len(self._folds), 1, *choices.shape[1:]), np.float32)
            column[steps, 0] = self._encoded(choices)
            masses = self._held_out(behaviour.unlogged_mass, self._behaviours[0], self._log(policy=column), steps)
            if isinstance(space, ContinuousActions):
                (low, high), slack = space.bounds, OUT_OF_BOUNDS * np.subtract(space.high, space.low)
                masses = np.maximum(masses, ((choices < low - slack) | (choices > high + slack)).any(-1).mean(-1))
            shares.append(float(masses.mean()))
        return shares

    def fqe(self) -> list[Finding]:
        episodes = self._question.episodes
        return [Finding(values[episodes.starts], len(episodes)) for _, values in self.values]

    def mis(self, log_ratios: Sequence[np.ndarray]) -> list[Finding]:
        fits = self._fitted(mis, self._config(fitted.Config), log_ratios=log_ratios)
        return self._marginalised(self._held_out(mis.predict, *fit) for fit in fits)

    def dice(self, preset: str) -> list[Finding]:
        unit = np.sqrt(np.square(self._question.rewards).mean()) or 1.0
        solves = self._question.settings.solve_last_layer
        # Gradient steps alone take long to settle, and longer still with no penalty on the ratios.
        effort = 1 if solves else dice.SLOWER * (2 if dice.PRESETS[preset].get("ratio_weight") == 0 else 1)
        config = self._config(dice.Config, effort=effort).replace(**dice.PRESETS[preset])
        read = self._balanced if solves else functools.partial(self._held_out, dice.predict)
        return self._marginalised(itertools.starmap(read, self._fitted(dice, config, unit)))

    def _balanced(self, members: Sequence[Member], log: Table) -> np.ndarray:
        """DICE's held-out ratios, after an exact solve in each fold."""
        question, ratios = self._question, self._held_out(dice.predict, members, log)

        def features(member: Member, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
            return question.in_chunks(functools.partial(_predict, dice.features, *member, log), rows[steps])

        for fold, member in enumerate(members):
            if (own := self._folds == fold).any():
                read = functools.partial(features, member, question.rows[own])
                starts = question.episodes.times[own] == 0
                ratios[own] = balancing.balanced(ratios[own], read, self._usable[own], starts, self._leaving.mean())
        return ratios

    def _marginalised(self, all_ratios: Iterator[np.ndarray]) -> list[Finding]:
        episodes, rewards = self._question.episodes, self._question.rewards
        return [
            Finding(
                weighting.marginalised(episodes, ratios, rewards, self._leaving),
                weighting.effective_size(episodes.sums(ratios)),
            )
            for ratios in all_ratios
        ]

    @functools.cached_property
    def _behaviours(self) -> tuple[list[Member], Table]:
        config, log = self._config(fitted.Config), self._log()
        updates = BEHAVIOUR_EPOCHS * len(self._folds) / config.batch_size
        config = config.replace(steps=float(np.clip(updates, *BEHAVIOUR_UPDATES)))
        return self._fit(behaviour, config, 1, log, np.ones(len(self._folds), bool)), log

    def _config(self, config: Any, unit: float = 1.0, effort: int = 1) -> Any:
        question, settings = self._question, self._question.settings
        reach = question.episodes.longest if question.reaches_horizon else math.inf
        steps = settings.steps or effort * usual_updates(reach, question.discount)
        return config(
            **settings_of(settings) | {"steps": steps},
            discount=question.discount,
            horizon=question.horizon,
            leaving=float(self._leaving.mean()),
            lowest_reward=float(question.rewards.min() / unit),
            highest_reward=float(question.rewards.max() / unit),
        )

    def _fitted(
        self, module: ModuleType, config: Any, unit: float = 1.0, log_ratios: Sequence[np.ndarray] = ()
    ) -> Iterator[tuple[list[Member], Table]]:
        """Fits `module` on rewards in this `unit`, and yields each policy's members with the log that they read."""
        question, count = self._question, self._fold_count
        size = max(1, POPULATION_CELLS // (2 * len(question.data) * self._draws * self._codec.actions.size))
        for first in range(0, len(self._targets), size):
            targets = self._targets[first : first + size]
            if log_ratios:
                columns = {"log_ratios": np.stack(log_ratios[first : first + size], 1)}
            else:
                columns = {
                    name: np.stack([self._encoded(target.choices(self._draws, following)) for target in targets], 1)
                    for name, following in (("policy", False), ("next_policy", True))
                }
            log = self._log(unit, **columns)
            members = self._fit(module, config, len(targets), log, self._usable)
            for start in range(0, len(members), count):
                yield members[start : start + count], log

    def _encoded(self, choices: np.ndarray) -> np.ndarray:
        return np.asarray(self._codec.encode_actions(choices))

    def _log(self, unit: float = 1.0, **columns: np.ndarray) -> Table:
        data, extras = self._question.data, {}
        columns |= {"folds": self._folds, "steps_left": self._steps_left, "leaving": self._leaving}
        for name, column in columns.items():
            extras[name] = np.zeros((len(data), *column.shape[1:]), np.float32)
            extras[name][self._question.rows] = column
        codec = self._codec.replace(reward_factor=np.float32(1 / unit))
        return jax.device_put(Table.from_dataset(data, codec).replace(extras=extras))

    def _fit(self, module: ModuleType, config: Any, policies: int, log: Table, usable: np.ndarray) -> list[Member]:
        """Folds vary fastest. Policies share each fold's seed, so that their differences are less noisy."""
        question, algorithm = self._question, Algorithm.without_policy(module)
        if not usable.any():
            raise OffrlError("No step terminates or is followed by another; mark one-step decisions as terminal.")
        count = math.ceil(config.steps / ROUND)
        config = config.replace(steps=float(count * ROUND))
        configs = [
            config.replace(policy=each, fold=fold) for each in range(policies) for fold in range(self._fold_count)
        ]
        configs = jax.tree.map(lambda value: np.asarray(value, np.int32 if type(value) is int else np.float32), configs)
        seeds = [question.seed + int(each.fold) for each in configs]
        spec = Spec(self._codec.spec(question.data).observation_shape, self._codec.actions.size, self._codec.discrete)

        def drawing_from(steps: np.ndarray) -> Table:
            rows = question.rows[steps].astype(np.int32)
            return log.replace(candidates=np.resize(rows, log.capacity), candidate_count=np.int32(len(rows)))

        layout = Layout.of(len(configs))
        data = layout.replicate(rounds.DeviceData(drawing_from(usable), {}, drawing_from(question.episodes.starts)))
        states = initial_states(algorithm, spec, seeds, configs)
        sampler = OwnSampler(algorithm.sampling(config), config.batch_size)
        population = Population(algorithm, layout, states, configs, seeds, sampler, lambda step: data)
        Loop(population, count * ROUND, ROUND).run_to_end(algorithm.name, progress=False)
        # A member that diverged must not answer from the state before it did.
        return [
            (state if stopped_at == rounds.RUNNING else jax.tree.map(lambda leaf: leaf * np.nan, state), each)
            for state, stopped_at, each in zip(population.states(), population.stopped_at(), configs, strict=True)
        ]

    def _held_out(
        self, predict: Callable[..., Any], members: Sequence[Member], log: Table, steps: np.ndarray | None = None
    ) -> np.ndarray:
        """For each step, the prediction of the member that did not see its episode."""
        steps = np.arange(len(self._folds)) if steps is None else steps
        steps = steps[order := np.argsort(self._folds[steps], kind="stable")]
        predictions = [
            self._question.in_chunks(functools.partial(_predict, predict, *member, log), self._question.rows[own])
            for fold, member in enumerate(members)
            if (own := steps[self._folds[steps] == fold]).size
        ]
        return np.concatenate(predictions, dtype=np.float64)[np.argsort(order)]


@functools.partial(jax.jit, static_argnums=0)
def _predict(predict: Callable[..., Any], state: Any, config: Any, log: Table, rows: Any) -> Any:
    return predict(state, fitted.own_columns(log.read(rows), config), config)
