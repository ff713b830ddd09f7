"""The names an algorithm file provides, and the values they exchange with the runtime."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from flax import struct
from jax import Array

from offrl.algos.config import ModelConfig, NetworkConfig, ValueConfig
from offrl.algos.revisions import Revised, library_edits
from offrl.data.batch import Observations, Spec
from offrl.data.errors import OffrlError
from offrl.data.sampling import LOG, Sampling
from offrl.nets import Network

type Metrics = dict[str, Array]


class Inputs(struct.PyTreeNode):
    """What `act` is given, with a leading batch axis."""

    observations: Observations  # a `WithGoal`, for a goal-conditioned algorithm
    last_rewards: Array | None = None  # 0 at an episode's start
    action_masks: Array | None = None
    sample: bool = struct.field(pytree_node=False, default=False)  # draw an action instead of acting greedily


class Prepared(NamedTuple):
    """What the `prepare` hook derives from the log, once for all members."""

    columns: dict[str, Array]  # one row per logged step; batches carry them as `extras`
    shared: dict[str, Any]  # nested dicts of arrays, handed to `refresh`


class Choice(NamedTuple):
    """What the `choose_settings` hook reads from the log. The user's own settings and steps win over it."""

    settings: dict[str, Any]
    reason: str = ""  # is shown to the user
    steps: int | None = None
    warning: str = ""  # that the log does not suit the algorithm


def _transitions(config: Any) -> Sampling:
    return Sampling()


def _params(state: Any) -> Any:
    if not hasattr(state, "params"):
        raise OffrlError("The algorithm must define acting_params(state), or keep what `act` needs in state.params.")
    return state.params


def _value_params(state: Any) -> dict[str, Network]:
    found = {name: getattr(getattr(state, name, None), "params", None) for name in ("critics", "value")}
    return {name: network for name, network in found.items() if isinstance(network, Network)}


def _no_carry(params: Any, batch_size: int, config: Any) -> Any:
    return ()


def _no_cautions(spec: Spec, config: Any) -> list[str]:
    return []


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """An algorithm file's functions, with defaults for the optional ones. docs/extending.md has their signatures."""

    name: str
    Config: Any
    act: Any = None
    init: Any = None  # a solver has `solve` in place of these two
    update: Any = None
    solve: Callable[..., dict[str, Any]] | None = None
    sampling: Callable[[Any], Sampling] = _transitions
    acting_params: Callable[[Any], Any] = _params
    init_carry: Callable[..., Any] = _no_carry
    log_prob: Callable[..., Array | None] | None = None  # may return None under settings that have no density
    q_values: Callable[..., Array] | None = None
    q_spread: Callable[..., Array] | None = None
    value_params: Callable[[Any], dict[str, Network]] = _value_params
    prepare: Callable[..., Prepared] | None = None
    refresh: Callable[..., tuple[Any, Mapping[str, Any]]] | None = None
    reward_params: Callable[[Any], Any] | None = None
    reward: Callable[..., Array] | None = None
    cautions: Callable[[Spec, Any], list[str]] = _no_cautions
    choose_settings: Callable[[Any], Choice] | None = None
    online_settings: Callable[[Any, float], Mapping[str, Any]] | None = None
    builtin: bool = False
    module: Any = dataclasses.field(default=None, compare=False)
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, module: Any, name: str, **fields: Any) -> Algorithm:
        required = ("Config", "solve", "act") if hasattr(module, "solve") else ("Config", "init", "update", "act")
        if missing := [function for function in required if not hasattr(module, function)]:
            raise OffrlError(f"The algorithm {name} lacks {', '.join(missing)}; define {', '.join(required)}.")
        if not dataclasses.is_dataclass(module.Config):
            raise OffrlError(f"The Config of {name} must be a flax.struct.dataclass.")
        found = {function: getattr(module, function) for function in FUNCTIONS if hasattr(module, function)}
        return cls(name, module.Config, module=module, **found, **fields).afresh()

    @classmethod
    def without_policy(cls, module: Any) -> Algorithm:
        """What fits a model or an estimator's network: `Config`, `init` and `update`, with nothing to act."""
        found = {name: getattr(module, name) for name in ("init", "update", "sampling") if hasattr(module, name)}
        return cls(module.__name__.rpartition(".")[2], module.Config, **found)

    @property
    def model_based(self) -> bool:
        """Whether the runtime fits it a dynamics model, which `refresh` gets as `prepared["model"]`."""
        return issubclass(self.Config, ModelConfig)

    def afresh(self) -> Algorithm:
        """The code as it is now. A user's may have been edited since JAX last traced it."""
        revision = library_edits() if self.builtin else object()
        return self.revised(revision) if revision else self

    def revised(self, revision: Hashable) -> Algorithm:
        """The same functions, which share traces and compiled programs only with those of an equal revision."""
        own = (name for name in FUNCTIONS if getattr(self.module, name, None))
        functions: dict[str, Any] = {name: Revised(getattr(self.module, name), revision) for name in own}
        return dataclasses.replace(self, **functions)

    def batches(self, config: Any) -> Sampling:
        """The algorithm's `sampling`, under those shared settings that the sampler serves."""
        sampling = self.sampling(config)
        # Windows are summed by the algorithm itself, and a model's or a learned reward is for one step.
        if (
            sampling.length is None
            and sampling.needs_rewards
            and self.refresh is None
            and isinstance(config, ValueConfig)
        ):
            sampling = dataclasses.replace(sampling, n_step=max(sampling.n_step, config.n_step))
        if isinstance(config, NetworkConfig) and sampling.uses(LOG):
            sampling = dataclasses.replace(sampling, return_weight=config.return_weight or sampling.return_weight)
        if isinstance(config, NetworkConfig) and self.refresh is None:
            sampling = dataclasses.replace(sampling, random_shift=config.random_shift)
        return sampling

    @property
    def paper(self) -> str:
        return (self.module.__doc__ or "").partition("\n")[0]

    @property
    def presets(self) -> Mapping[str, Mapping[str, Any]]:
        return getattr(self.module, "PRESETS", {})


_NOT_FUNCTIONS = ("name", "Config", "builtin", "module", "overrides")
FUNCTIONS = tuple(field.name for field in dataclasses.fields(Algorithm) if field.name not in _NOT_FUNCTIONS)
