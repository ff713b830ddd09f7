"""The one global JAX option that commands and launchers set. The library itself sets none."""

import os


def use_cpu_cores(members: int) -> None:
    """Makes a CPU device of each core that a population can fill. It must run before JAX's first computation."""
    import jax

    chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "host_platform_device_count" in os.environ.get(
        "XLA_FLAGS", ""
    )
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not chosen and min(members, cores) > 1:
        jax.config.update("jax_num_cpu_devices", min(members, cores))
