"""Spreads a population over the devices: a share of its members on each, or a share of every batch."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from offrl.data.errors import OffrlError
from offrl.runtime.devices import compiling, hosts, trees

AXIS = "members"
EACH, REPLICATED = PartitionSpec(AXIS), PartitionSpec()


@dataclasses.dataclass(frozen=True)
class Layout:
    """Each device holds `per_device` members. Places past the last member are idle."""

    mesh: Mesh
    members: int
    per_device: int
    vectorised: bool
    split_batch: bool = False  # every device holds every member
    eager: bool = False  # nothing is compiled, so a debugger sees values

    @classmethod
    def of(cls, members: int, devices: Sequence[Any] | None = None, split_batch: bool = False) -> Layout:
        """By default on this process's own devices."""
        devices = devices or jax.local_devices()
        per_device = members if split_batch else math.ceil(members / len(devices))
        # Every process must take part in a program, if only with idle places.
        everyone = split_batch or len(devices) > jax.local_device_count()
        mesh = Mesh(np.array(devices if everyone else devices[: math.ceil(members / per_device)]), (AXIS,))
        # On a CPU, vmapped members are slower than one after another.
        return cls(mesh, members, per_device, devices[0].platform != "cpu" and per_device > 1, split_batch)

    @classmethod
    def for_debugging(cls, members: int) -> Layout:
        return dataclasses.replace(cls.of(members, jax.local_devices()[:1]), vectorised=False, eager=True)

    @property
    def platform(self) -> str:
        return str(self.mesh.devices.flat[0].platform)

    @property
    def spans_processes(self) -> bool:
        return self.mesh.size > len(self.mesh.local_devices)

    def place(self, each: Sequence[Any], idle: Any = None) -> Any:
        """Stacks one tree per member across the devices. Idle places hold `idle`, or a copy of the first."""
        if self.split_batch:
            return self.replicate(trees.stack(each))
        padding = [each[0] if idle is None else idle] * (self.per_device * self.mesh.size - self.members)
        return hosts.put(trees.stack([*each, *padding]), NamedSharding(self.mesh, EACH))

    def replicate(self, tree: Any) -> Any:
        return hosts.put(tree, NamedSharding(self.mesh, REPLICATED))

    def split(self, batch: Any) -> Any:
        """Inside a program. The compiler then sums the gradients across devices, so algorithms need not know."""
        if not self.split_batch:
            return batch
        if (rows := len(batch.rewards)) % self.mesh.size:
            raise OffrlError(f"A batch of {rows} does not split over {self.mesh.size} devices; change batch_size.")
        return jax.lax.with_sharding_constraint(batch, NamedSharding(self.mesh, EACH))

    def fetch(self, stacked: Any) -> list[Any]:
        """The inverse of `place`."""
        on_host = trees.to_host(stacked)
        return [trees.member(on_host, index) for index in range(self.members)]

    def compile(self, function: Callable[..., Any], *specs: PartitionSpec) -> Callable[..., Any]:
        """`function` on each device's members, with its first argument donated."""
        if self.eager:
            return jax.disable_jit()(function)
        options = compiling.known(compiling.FOR_ROUNDS, self.platform)
        if self.split_batch:
            whole = NamedSharding(self.mesh, REPLICATED)
            return jax.jit(function, out_shardings=whole, donate_argnums=0, compiler_options=options)
        sharded = jax.shard_map(function, mesh=self.mesh, in_specs=specs, out_specs=EACH, check_vma=False)
        return jax.jit(sharded, donate_argnums=0, compiler_options=options)

    def over_members(self, function: Callable[..., Any], alive: jax.Array, *stacked: Any) -> Any:
        """Maps over one device's members. One that is not `alive` may be skipped, giving its first input and zeros."""
        if self.vectorised:
            return jax.vmap(function)(*stacked)
        if self.members == self.mesh.size == 1 or self.split_batch or self.eager or self.platform != "cpu":
            return jax.lax.map(lambda member: function(*member), stacked)
        function = jax.jit(function)  # so that it is traced once
        shapes = jax.eval_shape(function, *trees.member(stacked, 0))

        def skip(first: Any, *_: Any) -> Any:
            return first, *jax.tree.map(jnp.zeros_like, shapes[1:])

        return jax.lax.map(lambda member: jax.lax.cond(member[0], function, skip, *member[1]), (alive, stacked))
