"""Spreads a population over the local devices."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from offrl.runtime import trees

AXIS = "members"
EACH, SHARED = PartitionSpec(AXIS), PartitionSpec()
COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    # XLA keeps to 256-bit vectors even where the processor has wider ones.
    "cpu": {"xla_cpu_prefer_vector_width": 512},
    # Small networks leave a GPU waiting on one kernel after another, unless independent ones may overlap.
    "gpu": {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"},
}


@dataclasses.dataclass(frozen=True)
class Layout:
    """Each device holds `per_device` slots. Slots past the last member are idle."""

    mesh: Mesh
    members: int
    per_device: int
    vectorised: bool

    @classmethod
    def of(cls, members: int) -> "Layout":
        devices = jax.local_devices()
        per_device = math.ceil(members / len(devices))
        mesh = Mesh(np.array(devices[: math.ceil(members / per_device)]), (AXIS,))
        # On a CPU, vmapped members are slower than one after another.
        return cls(mesh, members, per_device, vectorised=devices[0].platform != "cpu" and per_device > 1)

    @property
    def platform(self) -> str:
        return str(self.mesh.devices.flat[0].platform)

    def place(self, each: Sequence[Any], idle: Any = None) -> Any:
        """Stacks one tree per member across the devices. Idle slots hold `idle`, or a copy of the first."""
        padding = [each[0] if idle is None else idle] * (self.per_device * self.mesh.size - self.members)
        return jax.device_put(trees.stack([*each, *padding]), NamedSharding(self.mesh, EACH))

    def share(self, tree: Any) -> Any:
        return jax.device_put(tree, NamedSharding(self.mesh, SHARED))

    def fetch(self, stacked: Any) -> list[Any]:
        """The inverse of `place`."""
        on_host = trees.to_host(stacked)
        return [trees.member(on_host, index) for index in range(self.members)]

    def compile(self, function: Callable[..., Any], *specs: PartitionSpec) -> Callable[..., Any]:
        """`function` on each device's slots, with its first argument donated."""
        sharded = jax.shard_map(function, mesh=self.mesh, in_specs=specs, out_specs=EACH, check_vma=False)
        options = {
            name: value for name, value in COMPILER_OPTIONS.get(self.platform, {}).items() if _is_known(name, value)
        }
        return jax.jit(sharded, donate_argnums=0, compiler_options=options)

    def over_slots(self, function: Callable[..., Any], alive: jax.Array, *stacked: Any) -> Any:
        """Maps over one device's slots. What it returns for those not `alive` is to be ignored."""
        if self.vectorised:
            return jax.vmap(function)(*stacked)
        if self.members == 1 or self.platform != "cpu":
            return jax.lax.map(lambda slot: function(*slot), stacked)
        function = jax.jit(function)  # so that it is traced once
        shapes = jax.eval_shape(function, *trees.member(stacked, 0))

        def skip(*_: Any) -> Any:
            return jax.tree.map(jnp.zeros_like, shapes)

        return jax.lax.map(lambda slot: jax.lax.cond(slot[0], function, skip, *slot[1]), (alive, stacked))


@functools.cache
def _is_known(option: str, value: Any) -> bool:
    try:
        jax.jit(lambda: jnp.zeros(()), compiler_options={option: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
