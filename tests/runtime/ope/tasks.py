"""Logs and policies whose values are known."""

import dataclasses

import numpy as np
from scipy import special

import offrl
from offrl.envs import tasks
from offrl.envs.tabular import TabularMDP

WEIGHTED = ["is", "wis", "pdis", "wpdis", "dr", "wdr"]
MODELLED = ["fqe", "model", "mis", "dual_dice", "gen_dice", "best_dice"]


def looked_up(table):
    return lambda states: np.asarray(table)[states.astype(int)]


def bandit(states, actions, rewards, **options):
    return offrl.Dataset.from_arrays(states, actions, rewards, np.ones(len(actions), bool), **options)


def leaning(mdp, strength):
    """A policy that prefers the better actions."""
    q_values = mdp.q_values()
    return special.softmax(strength * (q_values - q_values.mean(1, keepdims=True)) / q_values.std(1).mean(), 1)


def ending_mdp(discount=0.9):
    return tasks.random_mdp(6, 3, ending=0.2, discount=discount)


def written_out(behaviour, target, rewards, **options):
    """A log in which every step has a state of its own, and a policy with these probabilities of its actions."""
    ends = np.concatenate([np.arange(len(each)) == len(each) - 1 for each in rewards])
    behaviour, target, rewards = map(np.concatenate, (behaviour, target, rewards))
    steps = len(rewards)
    data = offrl.Dataset.from_arrays(
        np.arange(steps), np.zeros(steps, int), rewards, ends, propensities=behaviour, **options
    )
    return looked_up(np.stack([target, 1 - target], 1)), data


def two_steps(copies=1, flag="terminals"):
    """s0 to s1 to the end, with every pair logged equally. Only action 1 in s1 pays."""
    states, actions = np.tile([0, 1], 4 * copies), np.tile([0, 0, 0, 1, 1, 0, 1, 1], copies)
    return offrl.Dataset.from_arrays(
        states, actions, states * actions, propensities=np.full(len(states), 0.5), **{flag: states == 1}
    )


def icu_sepsis(folder):
    """The task, its clinicians' policy, and its best policy among their actions."""
    with np.load(folder / "icu_sepsis" / "dynamics.npz") as saved:
        moves, clinicians, living = saved["tx_mat"], saved["expert_policy"], slice(713)
        mdp = TabularMDP(moves[living, :, living], moves[living, :, 714], saved["d_0"][living], 1.0)
    values = np.zeros(mdp.states)
    for _ in range(8):
        best = np.where(clinicians[living] > 0, mdp.backup(values), -np.inf).argmax(1)
        values = mdp.values(best)
    return mdp, clinicians[living], np.eye(mdp.actions)[best]


def patients(mdp, policy, episodes, seed=0):
    """A log of ICU-Sepsis whose reward is survival itself, where `mdp` has its chance."""
    data = mdp.sample(policy, episodes, seed=seed)
    ending = (1 - mdp.transitions.sum(-1))[data.observations.astype(int), data.actions]
    survives = data.terminals & (np.random.default_rng([seed, 1]).random(len(data)) * ending < data.rewards)
    return dataclasses.replace(data, rewards=survives.astype(np.float32))
