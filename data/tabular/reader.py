"""From a table and its roles to a `Dataset`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from offrl.data import actions as action_spaces
from offrl.data.actions import DiscreteActions
from offrl.data.dataset import Dataset
from offrl.data.errors import BadCell, OffrlError
from offrl.data.schema import Schema
from offrl.data.store import Store, build_store
from offrl.data.tabular import decisions, features
from offrl.data.tabular.episodes import Steps, find_steps
from offrl.data.tabular.roles import Columns, Roles, read_roles, request_for_roles
from offrl.data.tabular.sheet import Sheet, open_sheet


def read_table(source: Any, columns: Columns | None, options: Mapping[str, Any]) -> Dataset:
    roles, style, options = read_roles(columns, options)
    sheet = open_sheet(source, style, roles.names)
    if not (roles.observations and all(roles.action) and roles.action):
        raise request_for_roles(sheet.names)
    if not sheet.rows:
        raise OffrlError("it has a header and no rows.")
    for option in options.keys() & {"action_masks", "next_action_masks", "observation_categories", "episode_ends"}:
        raise OffrlError(f"{option} is for arrays; a table has the roles allowed, categories and episode.")
    roles = _resolved(sheet, roles)
    acting = decisions.action_columns(sheet, roles.action)
    steps = find_steps(sheet, roles, acting[0], np.all([column.empty for column in acting], 0))
    acting = [column.take(steps.acted) for column in acting]
    cells = {"actions": acting, "action_masks": [sheet.column(name).take(steps.acted) for name in roles.allowed]}
    cells["propensities"] = [sheet.column(name).take(steps.acted) for name in filter(None, [roles.propensity])]
    try:
        return _assemble(sheet, roles, steps, cells, options)
    except BadCell as error:
        raise cells[error.role][error.column or 0].error(error.row, error.problem) from None


def _resolved(sheet: Sheet, roles: Roles) -> Roles:
    """With the sheet's own names in place of patterns. No column that has another role is observed by a pattern."""

    def named(patterns: Sequence[str], taken: Sequence[str] = ()) -> tuple[str, ...]:
        found: list[str] = []
        for pattern in patterns:
            matches = sheet.matching(pattern)
            if sheet.find(pattern) is None:
                matches = [name for name in matches if not any(f"{name}.".startswith(f"{own}.") for own in taken)]
            if not matches:
                raise sheet.lacks(pattern)
            found += matches
        return tuple(dict.fromkeys(found))

    def spread(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(leaf for name in names for leaf in sheet.spread(name)))

    single = {role: named([name])[0] for role, name in roles.single.items()}
    for role in (role for role, name in roles.single.items() if len(named([name])) > 1):
        raise OffrlError(f"{role} takes one column, and {roles.single[role]!r} matches several; name one.")
    taken = list(single.values())
    taken += (action := named(roles.action, taken))
    taken += (allowed := named(roles.allowed, taken))
    taken += (following := named(roles.next_observations, taken))
    observed = spread(named(roles.observations, taken))
    for name in set(observed) & {*action, single.get("reward")} if roles.observed == "before_action" else ():
        raise OffrlError(f"{name!r} is not known before the decision, so it cannot be an observation; leave it out.")
    if following and len(following := spread(following)) != len(observed):
        raise OffrlError(f"next_observations has {len(following)} columns and observations {len(observed)}; pair them.")
    return dataclasses.replace(
        roles,
        **single,  # type: ignore[arg-type]
        action=action,
        allowed=allowed,
        observations=observed,
        next_observations=following,
        categories=spread(named(roles.categories)),
    )


def _assemble(sheet: Sheet, roles: Roles, steps: Steps, cells: dict[str, Any], options: dict[str, Any]) -> Dataset:
    actions, action_remarks = decisions.read_actions(cells["actions"], options)
    declared = (options.get(name) for name in ("action_kind", "action_bounds", "action_labels"))
    space = action_spaces.read_actions(actions, *declared)[1]  # type: ignore[call-arg]
    rewards = propensities = None
    if roles.reward is not None:
        column = sheet.column(roles.reward).take(steps.acted)
        rewards = column.numbers()
        column.refuse(np.isnan(rewards), "holds no reward; fill it in, with 0 if there was none.")
    if roles.propensity is not None:
        propensities = decisions.read_propensities(cells["propensities"][0], actions, space)

    schema, store, feature_remarks = _observations(sheet, roles, steps)
    if roles.allowed:
        if not isinstance(space, DiscreteActions):
            raise OffrlError('allowed is for discrete actions; drop it, or set action_kind = "discrete".')
        masks = np.ones((len(next(iter(store.parts.values()))), space.size), bool)
        masks[: len(actions)] = decisions.read_masks(cells["action_masks"], space)
        store = dataclasses.replace(store, masks=masks)
    schema = dataclasses.replace(schema, actions=tuple(each.name for each in cells["actions"]), allowed=roles.allowed)
    data = Dataset.from_arrays(
        store,
        actions,
        rewards,
        steps.terminals,
        steps.ends,
        propensities=propensities,
        observation_categories=schema.states or None,
        **options,
    )
    remarks = (*sheet.remarks, *steps.remarks, *action_remarks, *feature_remarks)
    return dataclasses.replace(data, schema=schema, ids=steps.ids, column_names=schema.plain_columns, remarks=remarks)


def _observations(sheet: Sheet, roles: Roles, steps: Steps) -> tuple[Schema, Store, list[str]]:
    schema, parts, remarks = features.fit_features(sheet, roles, steps.seen)
    if not roles.next_observations:
        return schema, Store(parts, steps.successors), remarks
    if len(steps.seen) > len(steps.acted):
        raise OffrlError("both last rows and next_observations hold the final observations; drop that role.")
    following = dict(zip(roles.observations, roles.next_observations, strict=True))
    names = [following[name] for name in schema.names]
    successors = features.encode(schema, sheet, steps.acted, names)
    return schema, build_store(parts, successors, None, None, steps.ends), remarks
