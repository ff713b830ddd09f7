"""Flax modules, and builders that bind them to parameters."""

from offrl.nets import generative, heads
from offrl.nets.distributions import acting_log_prob, allowed_count, before_tanh, choose, fixed_key, mask_logits
from offrl.nets.generative import cloning_loss
from offrl.nets.layers import MLP, Ensemble
from offrl.nets.models import (
    action_values,
    actor,
    critics,
    example_observations,
    first_member,
    generative_actor,
    member,
    over_members,
    select,
    value,
)
from offrl.nets.network import Network

__all__ = [
    "MLP",
    "Ensemble",
    "Network",
    "acting_log_prob",
    "action_values",
    "actor",
    "allowed_count",
    "before_tanh",
    "choose",
    "cloning_loss",
    "critics",
    "example_observations",
    "first_member",
    "fixed_key",
    "generative",
    "generative_actor",
    "heads",
    "mask_logits",
    "member",
    "over_members",
    "select",
    "value",
]
