"""Flax modules, and builders that bind them to parameters."""

from offrl.nets import heads
from offrl.nets.distributions import acting_log_prob, choose, mask_logits
from offrl.nets.layers import MLP, Ensemble
from offrl.nets.models import action_values, actor, critics, first_member, select, value
from offrl.nets.network import Network

__all__ = [
    "MLP",
    "Ensemble",
    "Network",
    "acting_log_prob",
    "action_values",
    "actor",
    "choose",
    "critics",
    "first_member",
    "heads",
    "mask_logits",
    "select",
    "value",
]
