"""The global JAX options that commands and launchers set, before JAX's first computation. The library sets none."""

import os

CACHE_BYTES = 2**30


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def use_cpu_cores(members: int) -> None:
    """Makes a CPU device of each core that a population can fill."""
    import jax

    chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "host_platform_device_count" in os.environ.get(
        "XLA_FLAGS", ""
    )
    if not chosen and min(members, len(cores())) > 1:
        jax.config.update("jax_num_cpu_devices", min(members, len(cores())))


def use_compilation_cache() -> None:
    """Keeps compiled programs in the user's cache folder, unless JAX's own variables say otherwise."""
    import jax

    from offrl.data.outputs import made_cache_folder

    if jax.config.values["jax_compilation_cache_dir"] or not jax.config.values["jax_enable_compilation_cache"]:
        return
    try:
        folder = made_cache_folder()
    except OSError:
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
