"""All that it takes to rebuild a learner's networks. Policies and runs store it as JSON."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from offrl.algos import registry
from offrl.algos.config import settings_of, with_settings
from offrl.algos.interface import Algorithm
from offrl.data import Spec
from offrl.data.codec import Codec, with_tuples
from offrl.data.errors import OffrlError


@dataclasses.dataclass(frozen=True)
class Blueprint:
    algorithm: Algorithm
    config: Any
    spec: Spec
    codec: Codec

    def with_settings(self, settings: Mapping[str, Any]) -> "Blueprint":
        return dataclasses.replace(self, config=with_settings(self.config, settings))

    def state_shapes(self) -> Any:
        return jax.eval_shape(lambda: self.algorithm.init(jax.random.key(0), self.spec, self.config))

    def for_acting(self) -> tuple["Blueprint", Any]:
        """This blueprint in float32, and the shapes of its acting parameters. Those of a solver depend on its data."""
        if self.algorithm.solve:
            return self, None
        exact = self.with_settings({"precision": "float32"}) if hasattr(self.config, "precision") else self
        return exact, jax.eval_shape(self.algorithm.acting_params, exact.state_shapes())

    def to_json(self) -> dict[str, Any]:
        return {
            "algorithm": self.algorithm.name,
            "builtin": self.algorithm.builtin,
            "config": settings_of(self.config),
            "spec": dataclasses.asdict(self.spec),
            "codec": self.codec.to_json(),
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any], algo: Any = None) -> "Blueprint":
        """A file can name only built-in algorithms. Any other must be handed in as `algo`."""
        name, codec = saved["algorithm"], Codec.from_json(saved["codec"])
        if algo is None and not (saved["builtin"] and name in registry.names()):
            raise OffrlError(
                f"This was trained by {name!r}, which is not built in; pass its module as algo=, or --algo=FILE.py."
            )
        algorithm = registry.resolve(name if algo is None else algo, codec.actions.kind)
        config = registry.make_config(algorithm, values=saved["config"])
        return cls(algorithm, config, Spec(**with_tuples(saved["spec"])), codec)
