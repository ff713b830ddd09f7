"""Translates between the user's units and the learner's. It is fitted on the training log and travels with the policy.

`host_*` methods check and convert with NumPy. The others are JAX functions that run inside the compiled
sampler and the compiled policy, so the log itself is never rewritten.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from offrl.data import columns, conditions, scalers
from offrl.data.actions import ActionSpace, ContinuousActions, DiscreteActions
from offrl.data.batch import VECTOR, Observations, Spec
from offrl.data.dataset import Dataset
from offrl.data.errors import OffrlError
from offrl.data.fields import ACHIEVED, DESIRED, Field, describe_fields, split_goals, within
from offrl.data.mixed_actions import MixedActions, codes
from offrl.data.observations import LARGEST_INPUT, parts_of
from offrl.data.schema import MISSING, Schema, with_tuples

# A column that barely moved in the log must not swamp the others once it does move.
MAX_DEVIATIONS = 1e3
NEEDS_GOAL = "This policy acts towards a goal, and has none here; call policy.act(observation, goal=goal)."


class Codec(struct.PyTreeNode):
    fields: tuple[Field, ...] = struct.field(pytree_node=False)
    actions: ActionSpace = struct.field(pytree_node=False)
    frame_stack: int = struct.field(pytree_node=False)
    offsets: dict[str, Any]  # the learner sees (observation - offset) / scale
    scales: dict[str, Any]
    reward_factor: Any  # and (reward - centre) * factor + shift
    reward_shift: Any
    schema: Schema | None = struct.field(pytree_node=False, default=None)
    masked: bool = struct.field(pytree_node=False, default=False)  # whether the log forbade any action
    reward_centres: Any = None  # of a step that goes on, and of one that terminates
    forbidden: tuple[tuple[int, str], ...] = struct.field(pytree_node=False, default=())  # an action, and a condition
    goal_parts: tuple[str, ...] = struct.field(pytree_node=False, default=())  # the fields that make a goal, if any

    @classmethod
    def fit(
        cls,
        data: Dataset,
        *,
        frame_stack: int = 1,
        observation_scaling: str = "standard",
        state_encoding: str = "one_hot",
        reward_scaling: str = "none",
        reward_scale: float = 1.0,
        reward_shift: float = 0.0,
        discount: float = 1.0,
        goal_parts: Sequence[str] | None = None,
    ) -> tuple[Codec, list[str]]:
        """The codec of a training log, and notes on what it had to decide. With `goal_parts`, it takes goals too."""
        fields = describe_fields(data)
        if goal_parts and (data.schema or not fields[0].name):
            raise OffrlError("goal_parts names parts of a dict observation, and these are not dicts; drop it.")
        present = {part for part in (ACHIEVED, DESIRED) for field in fields if within(field.name, part)}
        if goal_parts == () and present == {DESIRED}:
            raise OffrlError(
                f"The observations have {DESIRED} but no {ACHIEVED}; name the part to reach in goal_parts."
            )
        fields, goal_parts = (fields, ()) if goal_parts is None else split_goals(fields, goal_parts)
        if state_encoding == "number":
            fields = tuple(
                dataclasses.replace(field, kind="number") if field.kind == "category" else field for field in fields
            )
        offsets, scales = {}, {}
        for field in fields:
            values = data.store.parts[field.name][: len(data)].reshape(len(data), -1)
            offset, scale = np.zeros(1, np.float32), np.ones(1, np.float32)
            if field.kind == "image" and values.max() > 1:
                scale = scale * 255
            elif field.kind == "depth":  # one scale for all pixels, in whatever unit the camera has
                offset, scale, _ = scalers.moments(values.reshape(-1, 1))
            elif (
                field.kind == "number"
                and observation_scaling == "standard"
                and not (data.schema and field.name == MISSING)
            ):
                offset, scale, _ = scalers.moments(values)
            offsets[field.name], scales[field.name] = offset, scale
        factor, note, centres = 1.0, None, None
        if data.rewards is not None:
            if reward_scaling == "standard":
                centres = scalers.reward_centres(data.rewards, data.terminals, discount)
            centre = 0.0 if centres is None else centres[0]
            factor, note = scalers.reward_factor(reward_scaling, data.rewards, data.returns, centre)
        rewards = np.float32(factor * reward_scale), np.float32(reward_shift)
        masked = data.store.masks is not None and not data.store.masks.all()
        codec = cls(fields, data.action_space, frame_stack, offsets, scales, *rewards, data.schema, masked, centres)
        return codec.replace(goal_parts=goal_parts), [note] if note else []

    def spec(self, data: Dataset) -> Spec:
        horizon, episodic = int(data.episode_lengths.max()), bool(data.terminals[data.ends].mean() > 0.5)
        spec = Spec(self._encoded_shape(), self.actions.size, self.discrete, horizon=horizon, episodic=episodic)
        if isinstance(space := self.actions, MixedActions):
            spec = dataclasses.replace(spec, action_size=len(space.numbers) + sum(space.counts), choices=space.counts)
        if self.goal_parts:
            step_rewards = -float(self.reward_factor), 0.0
            return dataclasses.replace(spec, goal_shape=self.of_goals._encoded_shape(), reward_range=step_rewards)
        if data.rewards is None:
            return spec
        rewards = self.encode_rewards(data.rewards, data.terminals)
        returns = data.returns * self.reward_factor + data.episode_lengths * self.encode_rewards(0)
        return dataclasses.replace(
            spec,
            reward_range=(float(rewards.min()), float(rewards.max())),
            return_range=(float(returns.min()), float(returns.max())),
        )

    def _encoded_shape(self) -> Any:
        frames = {
            field.name: jax.ShapeDtypeStruct((self.frame_stack, *field.shape), field.dtype) for field in self.fields
        }
        return jax.tree.map(lambda part: part.shape, jax.eval_shape(self.encode_observations, frames))

    @property
    def of_goals(self) -> Codec:
        """The codec whose observations are this one's goals."""
        return self.replace(fields=tuple(each for each in self.fields if each.name in self.goal_parts), frame_stack=1)

    @property
    def names_goals(self) -> bool:
        """Whether its observations are those of a Gymnasium goal environment."""
        return any(within(name, ACHIEVED) for name in self.goal_parts)

    @property
    def discrete(self) -> bool:
        return isinstance(self.actions, DiscreteActions)

    @property
    def combines_actions(self) -> bool:
        """Whether each label stands for the cells of several columns."""
        return self.schema is not None and len(self.schema.actions) > 1 and self.discrete

    @property
    def named_columns(self) -> list[conditions.Column]:
        return conditions.columns_of(self.fields, self.schema)

    def masks(self, parts: Mapping[str, Any], given: Any) -> Any:
        """The `given` masks, if any, less what is `forbidden`. An empty cell cannot clear an action of a rule."""
        if not self.forbidden:
            return given
        clauses, actions = _rules(self.forbidden, self.fields, self.schema)
        met = conditions.hold(clauses, conditions.features_of(self.fields, parts), if_empty=True)
        allowed = met.astype(np.float32) @ np.eye(self.actions.size, dtype=np.float32)[actions] == 0
        return allowed if given is None else allowed & given

    def host_observations(self, observation: Any) -> tuple[dict[str, np.ndarray], bool]:
        """Checks one raw observation or a batch. Returns its parts with a batch axis, and whether it had one."""
        return self.host_inputs(observation)[:2]

    def host_inputs(self, observation: Any) -> tuple[dict[str, np.ndarray], bool, np.ndarray | None]:
        """`host_observations`, and the allowed actions if a table's rows hold them."""
        if (schema := self.schema) is None:
            return *parts_of(observation, self.fields), None
        if not schema.allowed and (parts := schema.parts_of_clean_row(observation)):
            return parts, getattr(observation, "ndim", 1) == 2, None
        first = observation[0] if isinstance(observation, list) and observation else observation
        if hasattr(first, "keys") or hasattr(first, "column"):
            from offrl.data.tabular import features, rows

            sheet, batched = rows.sheet_of(observation, schema)
            return features.encode(schema, sheet), batched, rows.masks_of(sheet, schema, self.actions)
        if not schema.plain_columns:
            raise OffrlError(f"The observation must be a dict or a DataFrame with the columns {schema}.")
        return *parts_of(observation, self.fields), None

    def host_goals(self, goal: Any, observation: Any, rows: int) -> dict[str, np.ndarray] | None:
        """The parts of one goal for all rows, or of one for each. It defaults to the observation's `desired_goal`."""
        if not self.goal_parts:
            if goal is not None:
                raise OffrlError("This policy takes no goal; drop it, or train one that does, such as hiql.")
            return None
        if goal is None and isinstance(observation, Mapping):
            given = columns.named_parts(observation)
            desired = {name.replace(DESIRED, ACHIEVED, 1): given[name] for name in given if within(name, DESIRED)}
            goal = desired.get(ACHIEVED, desired or None)
        if goal is None:
            raise OffrlError(NEEDS_GOAL)
        if self.schema is None and self.goal_parts != ("",):
            if not isinstance(goal, Mapping) and len(self.goal_parts) == 1:
                goal = {self.goal_parts[0]: goal}
            elif self.names_goals and isinstance(goal, Mapping) and not any(within(key, ACHIEVED) for key in goal):
                goal = {ACHIEVED: goal}
        try:
            parts = self.of_goals.host_observations(goal)[0]
        except OffrlError as error:
            raise OffrlError(f"The goal does not fit: {error.line[0].lower()}{error.line[1:]}") from None
        if (count := len(next(iter(parts.values())))) not in (1, rows):
            raise OffrlError(f"There are {count} goals for {rows} observations; give one, or one for each.")
        return {name: part.repeat(rows // count, 0) for name, part in parts.items()}

    def host_actions(self, actions: Any) -> np.ndarray:
        """Labels as indices, or continuous actions as flat float32 rows, still in the user's units."""
        if isinstance(self.actions, DiscreteActions):
            return self.actions.indices(actions)
        if isinstance(self.actions, MixedActions):
            return self.actions.rows(actions)
        return np.asarray(actions, np.float32).reshape(len(actions), -1)

    def host_labels(self, actions: np.ndarray) -> Any:
        """The inverse of `host_actions`."""
        if isinstance(self.actions, DiscreteActions):
            return self.actions.array[actions]
        return self.actions.shown(actions)

    def encode_observations(self, frames: Mapping[str, Any]) -> Observations:
        """Encodes parts of shape (..., frame_stack, *shape)."""
        vectors, images = [], {}
        for field in self.fields:
            part = frames[field.name].astype(jnp.float32)
            leading = part.shape[: part.ndim - len(field.shape) - 1]
            if field.spatial:
                if len(field.shape) == 2:
                    part = part[..., None]
                part = jnp.moveaxis(part, -3, -1) if field.channels_first else part
                stacked = jnp.moveaxis(part, -4, -2).reshape(*leading, *part.shape[-3:-1], -1)
                stacked = stacked - self.offsets[field.name] if field.kind == "depth" else stacked
                images[f"image.{field.name}".rstrip(".")] = stacked / self.scales[field.name]
                continue
            part = part.reshape(*leading, self.frame_stack, field.size)
            if field.kind == "category":
                part = jax.nn.one_hot(part.astype(jnp.int32) - field.first, field.count)
            else:
                offset, scale = self.offsets[field.name], self.scales[field.name]
                limit = jnp.where(scale == 1, LARGEST_INPUT, MAX_DEVIATIONS)
                part = ((part - offset) / scale).clip(-limit, limit)
            vectors.append(part.reshape(*leading, math.prod(part.shape[len(leading) :])))
        vector = {VECTOR: jnp.concatenate(vectors, -1)} if vectors else {}
        return images | vector if images else vector[VECTOR]

    def encode_goals(self, parts: Mapping[str, Any]) -> Observations:
        """Encodes parts of shape (rows, *shape)."""
        return self.of_goals.encode_observations({name: part[:, None] for name, part in parts.items()})

    def encode_actions(self, actions: Any) -> Array:
        if isinstance(self.actions, DiscreteActions):
            return actions
        low, high = self.actions.bounds
        encoded = (actions - (low + high) / 2) / _half_range(self.actions)
        # Rounding must not move an action off a bound, where clipped policies have a point mass.
        encoded = jnp.where(low == high, 0, jnp.where(actions >= high, 1, jnp.where(actions <= low, -1, encoded)))
        if not isinstance(space := self.actions, MixedActions):
            return encoded
        blocks = [actions[..., column, None] == codes(labels) for column, labels in space.choices]
        return jnp.concatenate([encoded[..., space.numbers], *blocks], -1, jnp.float32)

    def decode_actions(self, actions: Array) -> Array:
        if isinstance(self.actions, DiscreteActions):
            return actions
        low, high = self.actions.bounds
        space, kept = self.actions, self.actions.numbers
        numbers, low, high = actions[..., : len(kept)], low[kept], high[kept]
        numbers = jnp.clip(low * (1 - numbers) / 2 + high * (1 + numbers) / 2, low, high)
        if not isinstance(space, MixedActions):
            return numbers
        blocks = jnp.split(actions, len(kept) + np.cumsum([0, *space.counts]), -1)[1:-1]
        pairs = zip(space.choices, blocks, strict=True)
        chosen = [jnp.asarray(codes(labels))[block.argmax(-1, keepdims=True)] for (_, labels), block in pairs]
        return jnp.concatenate([numbers, *chosen], -1)[..., np.argsort([*kept, *dict(space.choices)])]

    def decode_log_density(self, log_density: Array, actions: Array) -> Array:
        """A log-density over encoded `actions`, per unit of the user's. Mass on a bound has no units."""
        if isinstance(self.actions, DiscreteActions):
            return log_density
        units = np.log(_half_range(self.actions))[self.actions.numbers]
        return log_density - jnp.where(jnp.abs(actions[..., : len(units)]) < 1, units, 0).sum(-1)

    def encode_rewards(self, rewards: Any, terminals: Any = False) -> Any:
        if self.reward_centres is not None:
            usual, last = self.reward_centres
            rewards = rewards - usual - terminals * (last - usual)
        return rewards * self.reward_factor + self.reward_shift

    def under(self, discount: Any) -> Codec:
        """For another discount than it was fitted with, as in a sweep."""
        if self.reward_centres is None:
            return self
        usual, last = self.reward_centres
        return self.replace(reward_centres=(usual, usual / (1 - discount * (usual != last))))

    def decode_values(self, values: Any, discount: Any) -> Any:
        """Discounted sums of encoded rewards, in the log's units. Any `reward_shift` stays in them."""
        return values / self.reward_factor + (
            0 if self.reward_centres is None else self.under(discount).reward_centres[1]
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "fields": [dataclasses.asdict(field) for field in self.fields],
            "actions": {"kind": self.actions.kind, **dataclasses.asdict(self.actions)},
            "frame_stack": self.frame_stack,
            "schema": self.schema and self.schema.to_json(),
            **({"masked": True} if self.masked else {}),
            **({"forbidden": self.forbidden} if self.forbidden else {}),
            **({"goal_parts": self.goal_parts} if self.goal_parts else {}),
            **jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), {name: getattr(self, name) for name in _FITTED}),
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Codec:
        actions = with_tuples(saved["actions"])
        kinds = {kind.kind: kind for kind in (ContinuousActions, DiscreteActions, MixedActions)}
        space = kinds[actions.pop("kind")](**actions)
        stored = {name: saved.get(name) for name in _FITTED}
        fitted = jax.tree.map(np.float32, stored, is_leaf=lambda x: type(x) is list)
        fields = tuple(Field(**with_tuples(field)) for field in saved["fields"])
        schema = Schema.from_json(saved["schema"]) if saved.get("schema") else None
        rules = {"masked": saved.get("masked", False), "forbidden": with_tuples(saved.get("forbidden", ()))}
        goal_parts = tuple(saved.get("goal_parts", ()))
        return cls(fields, space, saved["frame_stack"], **fitted, schema=schema, **rules, goal_parts=goal_parts)


_FITTED = ("offsets", "scales", "reward_factor", "reward_shift", "reward_centres")


@functools.lru_cache(maxsize=16)
def _rules(
    forbidden: tuple[tuple[int, str], ...], fields: tuple[Field, ...], schema: Schema | None
) -> tuple[np.ndarray, list[int]]:
    """Clauses, and the action that each forbids."""
    known = conditions.columns_of(fields, schema)
    pairs = [(clause, action) for action, text in forbidden for clause in conditions.parse(text, known)]
    return conditions.as_array([clause for clause, _ in pairs]), [action for _, action in pairs]


def _half_range(space: ContinuousActions) -> np.ndarray:
    low, high = space.bounds
    return np.where(high > low, (high - low) / 2, 1)
