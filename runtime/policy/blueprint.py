"""All that it takes to rebuild a learner's networks. Policies and runs store it as JSON."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from offrl.algos import registry
from offrl.algos.interface import Algorithm
from offrl.algos.settings import settings_to_store, with_settings
from offrl.data import Dataset, Spec
from offrl.data.codec import Codec
from offrl.data.errors import OffrlError, OffrlWarning
from offrl.data.schema import with_tuples
from offrl.runtime.policy.fingerprints import Fingerprint
from offrl.runtime.storage import releases

CODEC_SETTINGS = (
    "frame_stack",
    "observation_scaling",
    "state_encoding",
    "reward_scaling",
    "reward_scale",
    "reward_shift",
    "goal_parts",
)


@dataclasses.dataclass(frozen=True)
class Blueprint:
    algorithm: Algorithm
    config: Any
    spec: Spec
    codec: Codec
    trained_on: tuple[Fingerprint, ...] = ()

    def with_settings(self, settings: Mapping[str, Any]) -> Blueprint:
        return dataclasses.replace(self, config=with_settings(self.config, settings))

    def with_changes(self, settings: Mapping[str, Any]) -> Blueprint:
        """`with_settings` after training: it refuses those that the trained arrays or the codec depend on."""
        changed = self.with_settings(settings)
        for name in (name for name in settings if getattr(changed.config, name) != getattr(self.config, name)):
            if name == "optimizer":  # fine-tuning starts its state afresh
                continue
            if name in CODEC_SETTINGS or self.algorithm.solve or self._reshapes(name, settings[name]):
                raise OffrlError(f"{name} shaped what was learned, so it cannot change now; train again with it.")
        if settings.get("discount") == 1 and (centres := self.codec.reward_centres) is not None and np.ptp(centres):
            raise OffrlError("No episode of the training log terminated, so its values need a discount below 1.")
        return changed

    def also_trained_on(self, logs: Sequence[Dataset]) -> Blueprint:
        fingerprints = (*self.trained_on, *(Fingerprint.of(log, self.codec) for log in logs))
        return dataclasses.replace(self, trained_on=tuple(dict.fromkeys(fingerprints)))

    def was_trained_on(self, data: Dataset) -> bool:
        """Whether any episodes of this log are recognised from training."""
        return any(fingerprint.found_in(data, self.codec) for fingerprint in self.trained_on)

    def warn(self, *more: str) -> list[str]:
        """Issues the algorithm's cautions about these settings, and any `more`, as warnings, and returns them."""
        cautions = [*self.algorithm.cautions(self.spec, self.config), *filter(None, more)]
        for caution in cautions:
            warnings.warn(caution, OffrlWarning, stacklevel=3)
        return cautions

    def _reshapes(self, name: str, value: Any) -> bool:
        before, after = (jax.tree.leaves(each.state_shapes()) for each in (self, self.with_settings({name: value})))
        return before != after

    def state_shapes(self) -> Any:
        return jax.eval_shape(lambda: self.algorithm.init(jax.random.key(0), self.spec, self.config))

    def kept_by_policy(self, state: Any) -> tuple[Any, dict[str, Any]]:
        return self.algorithm.acting_params(state), self.algorithm.value_params(state)

    def for_acting(self) -> tuple[Blueprint, Any]:
        """This blueprint in float32, and the shapes of `kept_by_policy`. Those of a solver depend on its data."""
        if self.algorithm.solve:
            return self, (None, {})
        exact = self.with_settings({"precision": "float32"}) if hasattr(self.config, "precision") else self
        return exact, jax.eval_shape(self.kept_by_policy, exact.state_shapes())

    def to_json(self) -> dict[str, Any]:
        return {
            "algorithm": self.algorithm.name,
            "builtin": self.algorithm.builtin,
            "config": settings_to_store(self.config),
            "spec": {name: value for name, value in dataclasses.asdict(self.spec).items() if value is not None},
            "codec": self.codec.to_json(),
            "trained_on": list(map(dataclasses.asdict, self.trained_on)),
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any], algo: Any = None) -> Blueprint:
        """A file can name only built-in algorithms. Any other must be handed in as `algo`."""
        name, codec = saved["algorithm"], Codec.from_json(saved["codec"])
        if algo is None and not (saved["builtin"] and name in registry.names()):
            raise OffrlError(
                f"This was trained by {name!r}, which is not built in; pass its module as algo=, or --algo=FILE.py."
            )
        algorithm = registry.resolve(name if algo is None else algo, codec.actions.kind)
        config = registry.make_config(
            algorithm, values=releases.stored_settings(saved) if saved["builtin"] else saved["config"]
        )
        trained_on = tuple(Fingerprint(**each) for each in saved.get("trained_on", ()))
        return cls(algorithm, config, Spec(**with_tuples(saved["spec"])), codec, trained_on)
