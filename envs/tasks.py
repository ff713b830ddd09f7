"""Small tasks whose answers are known."""

from collections.abc import Sequence

import numpy as np

from offrl.data.arguments import whole_number
from offrl.data.errors import OffrlError
from offrl.envs.tabular import TabularMDP

MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))  # a maze's actions: up, right, down, left
U_MAZE = (
    "S......",
    ".......",
    "#####..",
    ".......",
    "G......",
)
MAX_TREE_DEPTH = 11  # the transition table is dense


def random_mdp(
    states: int = 10, actions: int = 3, branching: int = 3, ending: float = 0.0, discount: float = 0.9, seed: int = 0
) -> TabularMDP:
    """Each action pays a fixed reward in [0, 1], then ends with chance `ending` or leads to `branching` states."""
    rng, shape = np.random.default_rng(seed), (whole_number("states", states), whole_number("actions", actions))
    reached = rng.random((*shape, states)).argsort(-1) < whole_number("branching", branching)
    weights = rng.exponential(size=reached.shape) * reached
    transitions = (1 - ending) * weights / weights.sum(-1, keepdims=True)
    return TabularMDP(transitions, rng.random(shape), np.full(states, 1 / states), discount, 100, "random_mdp")


def chain_walk(
    states: int = 4, rewarded: Sequence[int] = (1, 2), success: float = 0.9, discount: float = 0.9
) -> TabularMDP:
    """Lagoudakis and Parr (2003). Left (0) or right (1) may go the other way; each step from `rewarded` pays 1."""
    here = np.arange(whole_number("states", states))
    if not np.isin(rewarded, here).all():
        raise OffrlError(f"rewarded must list states from 0 to {states - 1}, not {rewarded}.")
    moves = np.eye(states)[(here[:, None] + [-1, 1]).clip(0, states - 1)]
    transitions = success * moves + (1 - success) * moves[:, ::-1]
    rewards = np.isin(here, rewarded)[:, None].repeat(2, 1)
    return TabularMDP(transitions, rewards, np.full(states, 1 / states), discount, 100, "chain_walk")


def long_chain(
    length: int = 10, quit_reward: float = 0.1, end_reward: float = 1.0, discount: float = 0.99
) -> TabularMDP:
    """Quitting (0) pays a little and ends. Going on (1) pays nothing until it leaves the last state."""
    length = whole_number("length", length)
    transitions, rewards = np.zeros((length, 2, length)), np.zeros((length, 2))
    transitions[:, 1] = np.eye(length, k=1)
    rewards[:, 0], rewards[-1, 1] = quit_reward, end_reward
    return TabularMDP(transitions, rewards, np.eye(length)[0], discount, name="long_chain")


def maze_cells(layout: Sequence[str]) -> list[tuple[int, int]]:
    """The (row, column) of each state."""
    return [(row, column) for row, line in enumerate(layout) for column, mark in enumerate(line) if mark != "#"]


def grid_maze(
    layout: Sequence[str] = ("S...", ".#.#", "...#", "#..G"),
    slip: float = 0.0,
    goal_reward: float = 1.0,
    discount: float = 0.95,
    horizon: int = 100,
) -> TabularMDP:
    """Rows of S (start), G (goal), # (wall) and dots. With chance `slip` a random move replaces the chosen one.

    Any action at a goal pays `goal_reward` and ends.
    """
    cells = {cell: state for state, cell in enumerate(maze_cells(layout))}
    marks = np.array([layout[row][column] for row, column in cells])
    if isinstance(layout, str) or not {"S", "G"} <= set(marks) <= set("SG."):
        raise OffrlError("A maze is a list of rows made of S, G, # and dots, with at least one S and one G.")
    reached = [[cells.get((r + down, c + right), state) for down, right in MOVES] for (r, c), state in cells.items()]
    moves, goals, starts = np.eye(len(cells))[reached], marks == "G", marks == "S"
    transitions = (1 - slip) * moves + slip * moves.mean(1, keepdims=True)
    transitions[goals] = 0
    rewards = goal_reward * goals[:, None].repeat(len(MOVES), 1)
    return TabularMDP(transitions, rewards, starts / starts.sum(), discount, horizon, "maze")


def u_maze(slip: float = 0.25, discount: float = 0.9, horizon: int = 100) -> TabularMDP:
    """After Figure 2 of Kostrikov, Nair and Levine (2022), with a layout of our own."""
    return grid_maze(U_MAZE, slip, 10.0, discount, horizon)


def cake(epsilon: float = 0.1, discount: float = 0.9) -> TabularMDP:
    """Bellemare et al. (2016). In state 0, cake (0) pays 1 but risks the bad state 1; abstaining (1) is ε better."""
    if not 0 < discount < 1:
        raise OffrlError(f"The cake task needs a discount between 0 and 1, not {discount!r}.")
    penalty = -2 * (1 + epsilon) * (1 - discount) / discount
    transitions = np.array([[[0.5, 0.5], [1, 0]], [[0, 1], [0, 1]]])
    return TabularMDP(transitions, np.array([[1, 0], [penalty, penalty]]), np.eye(2)[0], discount, 100, "cake")


def jump_stay(jump_reward: float = 1.0, stay_reward: float = 0.6) -> TabularMDP:
    """One state, undiscounted. Jumping (0) ends; staying (1) comes back with chance 0.25."""
    return TabularMDP(
        np.array([[[0], [0.25]]]), np.array([[jump_reward, stay_reward]]), np.ones(1), 1.0, name="jump_stay"
    )


def delusion(discount: float = 1.0) -> TabularMDP:
    """Lu, Schuurmans and Boutilier (2018). The optimum, always action 1, is not greedy for `delusion_features`."""
    transitions, rewards = np.zeros((4, 2, 4)), np.zeros((4, 2))
    transitions[:, 1], transitions[0, 0, 3] = np.eye(4, k=1), 0.1
    rewards[0, 0], rewards[3, 1] = 0.3, 2.0
    return TabularMDP(transitions, rewards, np.eye(4)[0], discount, name="delusion")


def delusion_features() -> np.ndarray:
    """φ[s, a]. Action 1 needs θ₀ > 0 in state 1 and θ₀ < 0 in state 2."""
    return np.array([[[0, 1], [0.8, 0]], [[0, 0], [0.8, 0]], [[0, 0], [-1, 0]], [[0, 1], [-1, 0]]])


def reward_tree(depth: int = 5, discount: float = 1.0, seed: int = 0) -> TabularMDP:
    """After Nachum et al. (2017). A binary tree with random edge rewards, scaled so that the best path earns `depth`.

    Action a leads from node s to node 2s + 1 + a.
    """
    if whole_number("depth", depth) > MAX_TREE_DEPTH:
        raise OffrlError(f"A tree of depth {depth} is too large to tabulate; use a depth of at most {MAX_TREE_DEPTH}.")
    nodes = 2**depth - 1
    children = 2 * np.arange(nodes)[:, None] + [1, 2]
    rewards, best = np.random.default_rng(seed).random((nodes, 2)), np.zeros(2 * nodes + 1)
    for node in reversed(range(nodes)):
        best[node] = (rewards[node] + best[children[node]]).max()
    transitions = children[..., None] == np.arange(nodes)
    return TabularMDP(transitions, rewards * depth / best[0], np.eye(nodes)[0], discount, name="reward_tree")
