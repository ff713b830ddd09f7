"""How each method's published D4RL scores were made, read from the code that made them.

A `Protocol` holds what one method's runs share on locomotion or on AntMaze, in offrl's settings.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

LOCOMOTION, ANTMAZE = "locomotion", "antmaze"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Protocol:
    source: str  # a GitHub repository and its commit
    version: str = "v2"  # of the data
    steps: int = 1_000_000
    seeds: int | None = 4  # None where it is not known, here and below
    episodes: int = 10
    checkpoint: str | None = "last"
    # The last step of an episode that ran out of time is "dropped", as by D4RL's `qlearning_dataset`, or "kept".
    time_limits: str = "dropped"
    goal_ends: bool = False  # AntMaze logs go on past the goal; this ends an episode at each step there
    preset: str | None = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # over the preset's
    differences: tuple[str, ...] = ()  # what the source does, and no setting makes offrl do


def _corl(preset: str | None, settings: Mapping[str, Any], *differences: str, **more: Any) -> Protocol:
    return Protocol(source="corl-team/CORL@eeeeef2", preset=preset, settings=settings, differences=differences, **more)


def _kit(settings: Mapping[str, Any], *differences: str, steps: int = 3_000_000) -> Protocol:
    return Protocol(
        source="yihaosun1124/OfflineRL-Kit@bba51af",
        steps=steps,
        checkpoint=None,
        preset=LOCOMOTION,
        settings={"actor_learning_rate": 1e-4, "actor_decay": True, **settings},
        differences=(_MODEL, *differences),
    )


def _maple(preset: str) -> Protocol:
    return Protocol(
        source="xionghuichen/MAPLE@5b83e05",
        version="v0",
        seeds=None,
        checkpoint=None,
        preset=preset,
        settings={"target_entropy": -3.0},
        differences=(_MODEL, "draws a new model at each step", "never trains the actor's GRU"),
    )


_STANDARD = {"observation_scaling": "standard"}
_MODEL = "fits a model for each seed, by another schedule"
_CRITICS_FIRST = "steps the actor after the critics"
_KIT_SAC = _CRITICS_FIRST, "caps α at 1"
_BC = "minimises the squared error at a constant learning rate", "does not clone the step at a time limit"
_ALPHA_FIRST = "steps α, the actor and the critics in turn"
_SCHEDULE = "has another noise schedule"
_CQL = {"cloning_share": 0.0, "rescaled_std": True}
_CQL_ANTMAZE = {
    "reward_scale": 10.0,
    "reward_shift": -5.0,
    "backup_actions": 10,
    "gap_threshold": 0.8 - math.log(30),  # CORL's gap leaves out the 1/N of its 30 proposals
}
_CQL_ANTMAZE_DIFFERENCES = (
    "gives one critic five layers",
    "backs up the best draw under the lower critic",
    "floors each gap at -200",
    "starts the multiplier at e",
)
_IDQL = Protocol(
    source="philippe-eecs/IDQL@7582571",
    steps=3_000_000,
    seeds=10,
    episodes=50,
    checkpoint=None,
    preset=LOCOMOTION,
    # As its launch script asks, though the learner of that commit has no such LayerNorm.
    settings={"batch_size": 512, "value_layer_norm": True},
    differences=("has a larger denoiser and acts with its average", _SCHEDULE, "steps V first", "holds out 5%"),
)

# The presets that are named for a robot differ only in what each dataset's record sets anew.
_LOCOMOTION = {
    "bc": _corl(None, {}, *_BC),
    "td3_bc": _corl(LOCOMOTION, {}),
    "awac": _corl(LOCOMOTION, _STANDARD, _CRITICS_FIRST),
    "cql": _corl(LOCOMOTION, _STANDARD | _CQL | {"penalty_weight": 10.0, "actor_learning_rate": 3e-5}),
    "iql": _corl(LOCOMOTION, _STANDARD | {"reward_scaling": "none"}),
    "rebrac": _corl("halfcheetah", {}),
    "sac_n": _corl("halfcheetah", {}, _ALPHA_FIRST, steps=3_000_000),
    "edac": _corl("halfcheetah", {}, _ALPHA_FIRST, steps=3_000_000),
    "dt": _corl(
        "halfcheetah",
        {"batch_size": 4096, "learning_rate": 8e-4},
        "scales returns by 0.001",
        "has GELU, and more dropout",
        "pads windows at the end of an episode",
        steps=100_000,
        episodes=100,
        time_limits="kept",
    ),
    "mopo": _kit({"target_entropy": None}, *_KIT_SAC),
    "mobile": _kit({}, *_KIT_SAC, "backs up no entropy", "floors targets at 0", "leaves rewards out of the penalty"),
    "combo": _kit(
        {}, "steps the critics after the actor", "takes the soft maximum over 3 proposals at a time", steps=1_000_000
    ),
    "maple": _maple("maple"),
    "maple_200": _maple("maple_200"),
    "diffusion_ql": Protocol(
        source="Zhendong-Wang/Diffusion-Policies-for-Offline-RL@d871f5c",
        steps=2_000_000,
        seeds=None,
        checkpoint="best",
        preset=LOCOMOTION,
        settings={"critic_decay": True},
        differences=("clips gradients", "has Mish critics", _SCHEDULE, "acts by a softmax over Q", _CRITICS_FIRST),
    ),
    "idql": _IDQL,
}
_ANTMAZE = {
    "bc": _corl(None, {}, *_BC, episodes=100),
    "td3_bc": _corl(ANTMAZE, _STANDARD, episodes=100),
    "awac": _corl(LOCOMOTION, _STANDARD | {"beta": 10.0, "reward_shift": -1.0}, _CRITICS_FIRST, episodes=100),
    "cql": _corl(ANTMAZE, _CQL | _CQL_ANTMAZE, *_CQL_ANTMAZE_DIFFERENCES, episodes=100),
    "iql": _corl(ANTMAZE, _STANDARD, episodes=100),
    "rebrac": _corl(ANTMAZE, {}, episodes=100),
    "sac_n": _LOCOMOTION["sac_n"],
    "edac": _LOCOMOTION["edac"],
    "dt": dataclasses.replace(
        _LOCOMOTION["dt"], settings={}, goal_ends=True, differences=_LOCOMOTION["dt"].differences[1:]
    ),
    "idql": dataclasses.replace(_IDQL, preset=ANTMAZE),
    "fql": Protocol(
        source="seohongpark/fql@e8cd16e",
        steps=500_000,
        seeds=None,
        episodes=50,
        checkpoint=None,
        preset=ANTMAZE,
        settings={"relative_q": False},
        differences=("has GELU, with LayerNorm after it",),
    ),
}
PROTOCOLS = {LOCOMOTION: _LOCOMOTION, ANTMAZE: _ANTMAZE}
# Methods that are not themselves names in the registry.
ALGORITHMS = {"maple_200": "maple"}
