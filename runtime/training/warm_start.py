"""Starts a run from another's weights, whole or in part, whichever methods the two are."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from offrl import nets
from offrl.algos import chunks
from offrl.data import Dataset, stores
from offrl.data.actions import ContinuousActions
from offrl.data.codec import Codec
from offrl.data.errors import OffrlError, unknown
from offrl.runtime.devices import trees
from offrl.runtime.loop import parts
from offrl.runtime.loop.population import initial_states
from offrl.runtime.policy.blueprint import Blueprint
from offrl.runtime.policy.compatibility import as_seen_by
from offrl.runtime.policy.policy import Policy, load_policy
from offrl.runtime.storage import workdir
from offrl.runtime.training.members import Member

if TYPE_CHECKING:
    from offrl.runtime.training.run import Run

ACTOR = "actor"
MOST_CLIPPED = 0.1  # of the steps; bounds that were read from two logs always differ a little
OF_ENCODER = ("encoder", "frame_stack", "observation_scaling", "goal_parts")
OF_NETWORKS = ("hidden_sizes", "network", "chunk", "latent_size", "representation", "rescaled_std")
OF_CRITICS = ("critics", "critic_layer_norm", "value_layer_norm", "late_layer_norm")


@dataclasses.dataclass(frozen=True)
class WarmStart:
    policies: Sequence[Policy]  # one for each member, or one for all
    asked: tuple[str, ...] | None  # None for every network that the two methods share

    @classmethod
    def of(cls, source: Run | Policy | str | os.PathLike[str], asked: str | Sequence[str] | None) -> WarmStart:
        from offrl.runtime.training.run import load_run

        if isinstance(source, str | os.PathLike):
            folder = stores.local(source)
            source = (load_run if (folder / workdir.CONFIG).exists() else load_policy)(folder)
        if not (policies := [source] if isinstance(source, Policy) else getattr(source, "policies", None)):
            raise OffrlError(f"start_from takes a run, a policy or the folder of one, not {type(source).__name__}.")
        if not _networks(policies[0]):
            raise OffrlError(f"A policy of {policies[0].algorithm} has no network to start from; drop start_from.")
        return cls(policies, None if asked is None else (asked,) if isinstance(asked, str) else tuple(asked))

    @property
    def blueprint(self) -> Blueprint:
        return self.policies[0].actor.blueprint

    def settings(self, config: type) -> dict[str, Any]:
        """Those of the source that give the networks their shapes. They become the new run's defaults."""
        names = [*OF_ENCODER, *OF_NETWORKS * (self.asked != (parts.ENCODER,)), *OF_CRITICS * self._takes("critics")]
        source = self.blueprint.config
        found = {name: getattr(source, name) for name in names if hasattr(source, name)}
        if self._takes(ACTOR) and not self.blueprint.spec.discrete:
            found["tanh_mean"] = getattr(source, "tanh_mean", True)
        return {name: value for name, value in found.items() if hasattr(config, name)}

    def scaled_alike(self, codec: Codec, data: Dataset, config: Any) -> tuple[Codec, Dataset]:
        """The weights expect the source's units, for observations and, unless they are only an encoder's, actions."""
        if bool(codec.goal_parts) != bool(self.blueprint.codec.goal_parts):
            raise OffrlError("Only one of start_from and this method takes goals; start from one of the same kind.")
        for name in ("frame_stack", "observation_scaling", "goal_parts"):
            if (needed := getattr(self.blueprint.config, name, None)) != getattr(config, name, needed):
                raise OffrlError(f"The weights of start_from expect {name}={needed!r}; set that.")
        shared = ["fields", "offsets", "scales", "schema", *["actions"] * (self.asked != (parts.ENCODER,))]
        codec = codec.replace(**{name: getattr(self.blueprint.codec, name) for name in shared})
        data, space = as_seen_by(codec, data), codec.actions
        clipped = space.outside(data.actions).any(-1).mean() if isinstance(space, ContinuousActions) else 0
        if clipped > MOST_CLIPPED:
            raise OffrlError(
                f"{clipped:.0%} of this log's actions lie outside those of start_from, {space}; train that with wider "
                "action_bounds, or take only its encoder."
            )
        return codec, data

    def states(self, blueprint: Blueprint, members: list[Member]) -> list[Any]:
        """Fresh states that hold the source's weights. Optimisers begin anew."""
        if len(self.policies) not in (1, len(members)):
            raise OffrlError(
                f"start_from has {len(self.policies)} members and this run {len(members)}; give as many seeds, or "
                "start them all from one policy, such as run.policies[0]."
            )
        configs = [blueprint.with_settings(member.settings).config for member in members]
        fresh = initial_states(blueprint.algorithm, blueprint.spec, [member.seed for member in members], configs)
        sources = [_networks(policy) for policy in self.policies]
        chosen = self._parts(parts.names(fresh[0]), parts.names(sources[0]), blueprint.algorithm.name)
        if ACTOR in chosen:
            if (needed := chunks.length(self.blueprint.config)) != chunks.length(blueprint.config):
                raise OffrlError(f"The actor of start_from has chunk={needed}; set that, or give other start_parts.")
            self._check_heads(fresh[0])
        states = [_filled(state, sources[index % len(sources)], chosen) for index, state in enumerate(fresh)]
        for name in chosen - {parts.ENCODER}:
            _check_all_used(name, sources[0][name], getattr(fresh[0], name).params)
        return states

    def origin(self) -> dict[str, Any]:
        return {"weights": trees.digest(trees.to_arrays(list(map(_networks, self.policies)))), "parts": self.asked}

    def _takes(self, part: str) -> bool:
        return part in _networks(self.policies[0]) and (self.asked is None or part in self.asked)

    def _parts(self, own: set[str], theirs: set[str], name: str) -> set[str]:
        if not (shared := own & theirs):
            raise OffrlError(f"{name} and {self.policies[0].algorithm} have no network in common; drop start_from.")
        for part in (part for part in self.asked or () if part not in shared):
            raise unknown(f"part that {name} and {self.policies[0].algorithm} share", part, shared)
        return set(self.asked or shared)

    def _check_heads(self, state: Any) -> None:
        """Equal shapes do not make equal actors."""
        own, theirs = (_head(actor) for actor in (state.actor.params, _networks(self.policies[0])[ACTOR]))
        if own != theirs:
            raise OffrlError(
                f"The actor of start_from ends in {theirs}, and this one in {own}, so it would act otherwise; match "
                "them (see tanh_mean and head), or give other start_parts."
            )


def _networks(policy: Policy) -> dict[str, nets.Network]:
    """By the names that states give them."""
    if isinstance(policy.params, dict) and ACTOR in policy.params:
        return policy.params | dict(policy.actor.critics)
    first = policy.params[0] if isinstance(policy.params, tuple) else policy.params
    acting = {ACTOR if hasattr(first.module, "head") else "critic": first} if isinstance(first, nets.Network) else {}
    return acting | dict(policy.actor.critics)


def _head(actor: nets.Network) -> str:
    head = getattr(actor.module, "head", actor.module)
    head = getattr(head, "head", None) or head  # that of a mixed action's numbers
    if isinstance(head, nets.heads.Gaussian | nets.heads.TanhGaussian | nets.heads.Deterministic):
        return "a mean with tanh" if getattr(head, "tanh_mean", True) else "a mean without tanh"
    return f"a {type(head).__name__} head"


def _filled(state: Any, networks: Mapping[str, nets.Network], chosen: set[str]) -> Any:
    given = trees.to_arrays(networks)
    # Every network's encoder starts from the first one's, which is the actor's where there is one.
    first = {path: array for path, array in given.items() if parts.network_of(path) == next(iter(networks))}
    encoder = {parts.within_encoder(path): array[0] if "/member/" in path else array for path, array in first.items()}
    arrays = trees.to_arrays(state)
    for path, fresh in arrays.items():
        network, inner = parts.network_of(path), parts.within_encoder(path)
        if "/moments/" in path or not parts.parts_of(path) & chosen:
            continue
        if network in chosen:
            name = f"{network}/params/{re.sub(r'^[^/]+(/params)+/', '', path)}"
            arrays[path] = _fitted(path, fresh, given.get(name))
        else:
            stacked = fresh.shape[:1] * ("/member/" in path)
            found = encoder.get(inner)
            arrays[path] = _fitted(
                path, fresh, None if found is None else np.broadcast_to(found, stacked + found.shape)
            )
    return trees.from_arrays(state, arrays)


def _check_all_used(name: str, source: nets.Network, own: nets.Network) -> None:
    for path in sorted(set(trees.paths(source)) - set(trees.paths(own)) - {"params/head/log_std"}):
        raise OffrlError(f"start_from has {name}/{path}, and this run has not; give the networks the same settings.")


def _fitted(path: str, fresh: np.ndarray, given: np.ndarray | None) -> np.ndarray:
    if given is not None and given.shape == fresh.shape:
        return given
    if path.endswith("head/log_std"):
        return fresh
    if given is not None and "head/output/" in path and given.shape[:-1] == fresh.shape[:-1]:
        # A head with a deviation for each state has the means in the first half of its outputs.
        size = min(given.shape[-1], fresh.shape[-1])
        return np.concatenate([given[..., :size], fresh[..., size:]], -1)
    found = "none" if given is None else f"one of shape {given.shape}"
    raise OffrlError(
        f"This run has {path} of shape {fresh.shape}, and start_from has {found}; give the networks the same settings, "
        "or name the parts that fit in start_parts."
    )
