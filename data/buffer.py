"""Replay buffers: tables that are written to, oldest rows first, in segments of shape (time, num_envs).

For the unit "steps" every column may have further axes, so that one row holds a whole sequence.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from offrl.data.batch import Batch
from offrl.data.codec import Codec
from offrl.data.table import Table


def empty_buffer(segment: Batch, capacity: int, codec: Codec | None = None) -> Table:
    """A buffer for segments shaped like this one. With a codec they are raw; without, already encoded."""
    time, num_envs = segment.rewards.shape[:2]
    rows = max(capacity // num_envs, time) * num_envs

    def allocate(column: Any, copies: int = 1) -> Any:
        return jax.tree.map(lambda leaf: jnp.zeros((copies * rows, *leaf.shape[2:]), leaf.dtype), column)

    return Table(
        # Overwriting would tear a successor from its step, so a buffer stores all of them apart.
        observations=allocate(segment.observations, 2),
        masks=allocate(segment.action_masks, 2),
        successors=jnp.arange(rows, 2 * rows),
        actions=allocate(segment.actions),
        rewards=jnp.zeros((rows, *segment.rewards.shape[2:])),
        terminals=jnp.zeros((rows, *segment.terminals.shape[2:]), bool),
        positions=jnp.full(rows, -1, jnp.int32),
        extras=allocate(dict(segment.extras or {})),
        head=jnp.int32(0),
        size=jnp.int32(0),
        codec=codec,
        candidates=jnp.zeros(rows, jnp.int32),
        candidate_count=jnp.int32(0),
        num_envs=num_envs,
    )


def add(buffer: Table, segment: Batch, unit: str, positions: Array | None = None) -> Table:
    """Writes a segment and indexes the buffer for `unit`.

    `positions` counts each step from its episode's start; without it every environment starts afresh.
    Steps that are not `valid` are never sampled.
    """
    time, num_envs = segment.rewards.shape[:2]
    if positions is None:
        positions = jnp.broadcast_to(jnp.arange(time)[:, None], (time, num_envs))
    if segment.valid is not None:
        positions = jnp.where(segment.valid, positions, -1)
    rows = (buffer.head + jnp.arange(time * num_envs)) % buffer.capacity

    def write(column: Any, values: Any, where: Array = rows) -> Any:
        return jax.tree.map(
            lambda old, new: old.at[where].set(new.reshape(-1, *old.shape[1:]).astype(old.dtype)), column, values
        )

    apart = rows + buffer.capacity
    return buffer.replace(
        observations=write(write(buffer.observations, segment.observations), segment.next_observations, apart),
        masks=write(write(buffer.masks, segment.action_masks), segment.next_action_masks, apart),
        actions=write(buffer.actions, segment.actions),
        rewards=write(buffer.rewards, segment.rewards),
        terminals=write(buffer.terminals, segment.terminals),
        positions=write(buffer.positions, positions),
        extras=write(buffer.extras, dict(segment.extras or {})),
        head=(buffer.head + time * num_envs) % buffer.capacity,
        size=jnp.minimum(buffer.size + time * num_envs, buffer.capacity),
    ).indexed(unit)
