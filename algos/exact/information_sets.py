"""Values that depend on which greedy policy a linear class follows (Lu, Schuurmans and Boutilier, 2018).

[s→a] is the set of θ whose greedy action in s is a. An information set, or cell, is an intersection of such sets,
and is written as an integer with a bit for each (situation, action). A table gives values to disjoint cells.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from flax import struct
from scipy import optimize, sparse

from offrl.algos.config import static
from offrl.algos.exact.features import FeatureConfig
from offrl.algos.exact.model import Model
from offrl.data.errors import OffrlError

type Cells = tuple[int, ...]
MAX_CELLS = 5000
MIN_MARGIN = 1e-6  # a thinner cell would not survive acting in float32


@struct.dataclass
class PolicyClassConfig(FeatureConfig):
    features: str = "one_hot"
    max_states: int = 100
    max_cells: int = static(MAX_CELLS, "The most information sets that are tested before it gives up.")


class Table(NamedTuple):
    cells: Cells
    values: np.ndarray

    @classmethod
    def constant(cls, value: float) -> Table:
        return cls((0,), np.array([value]))


class Solution(NamedTuple):
    weights: np.ndarray  # a θ in the best cell
    value: float  # of its greedy policy, from the start
    cell_values: np.ndarray  # of all cells at the start, best first

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: np.asarray(value) for name, value in self._asdict().items()}


class PolicyClass:
    """The greedy policies of Φθ on a model. Ties count only between equal features, where the first action wins."""

    def __init__(self, model: Model, matrix: Any, max_cells: int):
        self._model, self._max_cells, self._actions = model, max_cells, model.rewards.shape[1]
        dense = matrix.toarray() if sparse.issparse(matrix) else matrix
        self._features = dense.reshape(*model.rewards.shape, -1)[model.states]
        self._tested: dict[int, bool] = {}
        # The cells settle long before the values, and from then on a backup only looks up indices.
        self._intersections = functools.cache(self._intersect)
        self._greedy_cells = functools.cache(self._keep_greedy)

    def add(self, table: Table, weight: float, other: Table) -> Table:
        """table ⊕ weight · other, on every intersection that is not empty."""
        cells, own, others = self._intersections(table.cells, other.cells)
        return Table(cells, table.values[own] + weight * other.values[others])

    def mix(self, base: float, weights: np.ndarray, tables: Sequence[Table]) -> Table:
        total = Table.constant(base)
        for weight, table in zip(weights, tables, strict=True):
            total = self.add(total, weight, table)
        return total

    def consistent(self, q_tables: Sequence[Table], situation: int) -> Table:
        """Con[s]: each action's table, where that action is the greedy one. `q_tables` has one for each pair."""
        first = self._model.states[situation] * self._actions
        tables = q_tables[first : first + self._actions]
        cells, sources = self._greedy_cells(situation, tuple(table.cells for table in tables))
        return Table(cells, np.concatenate([table.values for table in tables])[sources])

    def best(self, q_tables: Sequence[Table]) -> Solution:
        starts = np.flatnonzero(self._model.initial).tolist()
        table = self.mix(0.0, self._model.initial[starts], [self.consistent(q_tables, start) for start in starts])
        weights, _ = _widest(self._preferences(table.cells[table.values.argmax()])[0])
        return Solution(weights, float(table.values.max()), np.sort(table.values)[::-1])

    def _intersect(self, left: Cells, right: Cells) -> tuple[Cells, np.ndarray, np.ndarray]:
        found = sorted(
            (one | other, i, j)
            for i, (one, rivals) in enumerate(zip(left, map(self._rivals, left), strict=True))
            for j, other in enumerate(right)
            if not other & rivals and self._feasible(one | other)
        )
        cells, own, others = zip(*found, strict=True) if found else ((), (), ())
        return cells, np.array(own, int), np.array(others, int)

    def _keep_greedy(self, situation: int, by_action: tuple[Cells, ...]) -> tuple[Cells, np.ndarray]:
        found: list[tuple[int, int]] = []
        for action in np.flatnonzero(self._model.masks[situation]):
            cells, _, kept = self._intersect((1 << int(situation * self._actions + action),), by_action[action])
            found += zip(cells, kept + sum(map(len, by_action[:action])), strict=True)
        if not found:
            raise OffrlError("The features barely tell actions apart; give them similar scales.")
        cells, sources = zip(*sorted(found), strict=True)
        return cells, np.array(sources)

    def _choices(self, cell: int) -> list[tuple[int, int]]:
        return [divmod(bit, self._actions) for bit in range(cell.bit_length()) if cell >> bit & 1]

    def _rivals(self, cell: int) -> int:
        """The bits of the other actions in the situations that `cell` decides."""
        return sum((2**self._actions - 1) << situation * self._actions for situation, _ in self._choices(cell)) - cell

    def _preferences(self, cell: int) -> tuple[np.ndarray, bool]:
        """Unit rows d for which the cell is d·θ > 0, and whether it needs an action to win a tie that it loses."""
        rows, loses = [np.zeros((0, self._features.shape[-1]))], False
        for situation, action in self._choices(cell):
            leads, allowed = self._features[situation, action] - self._features[situation], self._model.masks[situation]
            differs = leads.any(1)
            loses |= (allowed & ~differs)[:action].any()
            rows.append(leads[allowed & differs])
        stacked = np.concatenate(rows)
        return stacked / np.linalg.norm(stacked, axis=1, keepdims=True), loses

    def _feasible(self, cell: int) -> bool:
        if cell not in self._tested:
            if len(self._tested) >= self._max_cells:
                raise OffrlError(
                    f"This task needs more than max_cells = {self._max_cells:,} information sets; use fewer states or "
                    "features, or raise max_cells. With one-hot features, certainty_equivalent finds the same policy."
                )
            rows, loses = self._preferences(cell)
            self._tested[cell] = not loses and (_plainly_feasible(rows) or _widest(rows)[1] > MIN_MARGIN)
        return self._tested[cell]


def _plainly_feasible(rows: np.ndarray) -> bool:
    """Least squares often finds a witness, at a small part of a linear program's cost."""
    weights = np.linalg.lstsq(rows, np.ones(len(rows)), rcond=None)[0]
    return bool((rows @ weights > MIN_MARGIN * max(1, np.abs(weights).max())).all())


def _widest(rows: np.ndarray) -> tuple[np.ndarray, float]:
    """The θ in [-1, 1]^k whose smallest margin, rows·θ, is largest, and that margin."""
    objective = np.append(np.zeros(rows.shape[1]), -1)
    constraints = np.column_stack([-rows, np.ones(len(rows))])
    solution = optimize.linprog(objective, constraints, np.zeros(len(rows)), bounds=(-1, 1)).x
    return solution[:-1], solution[-1]
