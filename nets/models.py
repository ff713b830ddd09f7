"""Actors, critics and value functions, built for a `Spec` from the network settings of a config."""

from collections.abc import Callable
from typing import Any, Protocol

import distrax
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from offrl.data.batch import Observations, Spec, WithGoal
from offrl.nets import heads
from offrl.nets.custom import on_rows
from offrl.nets.encoders import encode
from offrl.nets.layers import MLP, Ensemble, output_layer
from offrl.nets.mixed import Mixed
from offrl.nets.network import Network


class NetworkSettings(Protocol):
    @property
    def hidden_sizes(self) -> tuple[int, ...]: ...
    @property
    def precision(self) -> str: ...
    @property
    def encoder(self) -> str | nn.Module: ...


class Torso(nn.Module):
    """Encoder and hidden layers. `actions` may have more leading axes than the observations, to score many at once."""

    hidden_sizes: tuple[int, ...]
    precision: str
    encoder: str | nn.Module
    layer_norm: bool = False
    dropout: float = 0.0
    network: str | nn.Module = "mlp"
    late_norm: bool = False

    @nn.compact
    def __call__(self, observations: Observations, actions: Array | None = None) -> Array:
        features = encode(self.encoder, observations)
        parts = [features] if actions is None else [features, actions]
        if isinstance(self.network, nn.Module):
            return on_rows(self.network, MLP(())(*parts))
        mlp = MLP(
            self.hidden_sizes, self.precision, self.layer_norm, self.dropout, late_norm=self.late_norm, name="mlp"
        )
        return mlp(*parts)


class Actor(nn.Module):
    torso: Torso
    head: nn.Module

    def __call__(self, observations: Observations, mask: Array | None = None) -> distrax.Distribution:
        return self.head(self.torso(observations), mask)


class Scalar(nn.Module):
    """V(s), or Q(s, a) for continuous actions."""

    torso: Torso

    @nn.compact
    def __call__(self, observations: Observations, actions: Array | None = None) -> Array:
        return output_layer(1)(self.torso(observations, actions))[..., 0]


class PerAction(nn.Module):
    """Q(s, ·) for discrete actions, or Q(s, a) if actions are given."""

    torso: Torso
    size: int
    dueling: bool = False  # the actions share a state's value, and start with no advantage (Wang et al., 2016)

    @nn.compact
    def __call__(self, observations: Observations, actions: Array | None = None) -> Array:
        features = self.torso(observations)
        values = output_layer(self.size, heads.OUTPUT_GAIN if self.dueling else 1.0)(features)
        if self.dueling:
            values += output_layer(1, name="value")(features) - values.mean(-1, keepdims=True)
        return values if actions is None else select(values, actions)


class Heads(nn.Module):
    """Several outputs for each discrete action, on one torso: shape (..., actions, heads)."""

    torso: Torso
    size: int
    heads: int

    @nn.compact
    def __call__(self, observations: Observations) -> Array:
        features = self.torso(observations)
        # Orthogonal columns shrink once they outnumber their length, and the heads would start too alike.
        gain = max(1, self.size * self.heads / features.shape[-1]) ** 0.5
        return output_layer(self.size * self.heads, gain)(features).reshape(*features.shape[:-1], self.size, self.heads)


class SeparateHeads(nn.Module):
    """Like `Heads`, with a whole network for each."""

    ensemble: Ensemble

    def __call__(self, observations: Observations) -> Array:
        return jnp.moveaxis(self.ensemble(observations), 0, -1)


def select(values: Array, actions: Array) -> Array:
    """`values[..., a]` for each row's action. Unlike a gather, its gradient needs no scatter."""
    return jnp.where(actions[..., None] == jnp.arange(values.shape[-1]), values, 0).sum(-1)


def example_observations(spec: Spec) -> Observations:
    shapes = spec.observation_shape if spec.goal_shape is None else WithGoal(spec.observation_shape, spec.goal_shape)
    return jax.tree.map(lambda shape: jnp.zeros((1, *shape)), shapes, is_leaf=lambda x: type(x) is tuple)


def torso(config: NetworkSettings, **options: Any) -> Torso:
    return Torso(
        config.hidden_sizes, config.precision, config.encoder, network=getattr(config, "network", "mlp"), **options
    )


def actor(
    key: Array, spec: Spec, config: NetworkSettings, head: Callable[[int], nn.Module] = heads.Gaussian, **options: Any
) -> Network:
    """`actor(observations, mask)` is a distribution: from `head`, or categorical if the actions are discrete."""
    module = Mixed.around(heads.Categorical if spec.discrete else head, spec.action_size, spec.choices)
    return Network.create(Actor(torso(config, **options), module), key, example_observations(spec))


def generative_actor(key: Array, spec: Spec, config: NetworkSettings, head: Callable[..., nn.Module]) -> Network:
    """An actor with a head from `generative`. The head has the hidden layers, as it reads the noise too."""
    module = Actor(torso(config).clone(hidden_sizes=()), head(spec.action_size, config.hidden_sizes, config.precision))
    return Network.create(module, key, example_observations(spec))


def critics(
    key: Array, spec: Spec, config: NetworkSettings, members: int = 2, dueling: bool = False, **options: Any
) -> Network:
    """`critics(observations, actions)` has shape (members, ...)."""
    if spec.discrete:
        module = Ensemble(PerAction(torso(config, **options), spec.action_size, dueling), members)
        return Network.create(module, key, example_observations(spec))
    module = Ensemble(Scalar(torso(config, **options)), members)
    return Network.create(module, key, example_observations(spec), jnp.zeros((1, spec.action_size)))


def action_values(key: Array, spec: Spec, config: NetworkSettings, heads: int = 1, separate: bool = False) -> Network:
    """`action_values(observations)` has shape (..., actions, heads): ensemble members, quantiles or atoms."""
    module: nn.Module = Heads(torso(config), spec.action_size, heads)
    if separate:
        module = SeparateHeads(Ensemble(PerAction(torso(config), spec.action_size), heads))
    return Network.create(module, key, example_observations(spec))


def member(ensemble: Network, index: int | Array) -> Network:
    """One of an ensemble's networks alone, so that the others cost nothing."""
    return Network(ensemble.module.member, jax.tree.map(lambda stacked: stacked[index], ensemble.params["member"]))


def first_member(ensemble: Network) -> Network:
    return member(ensemble, 0)


def over_members(function: Callable[[Network], Any], ensemble: Network) -> Any:
    """`function` of each of an ensemble's networks, vmapped."""
    return jax.vmap(function)(Network(ensemble.module.member, ensemble.params["member"]))


def value(key: Array, spec: Spec, config: NetworkSettings, **options: Any) -> Network:
    """`value(observations)` is V(s)."""
    return Network.create(Scalar(torso(config, **options)), key, example_observations(spec))
