import os
import signal
from pathlib import Path

import jax
import pytest
from hypothesis import settings

# Two devices, so that populations are really sharded.
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_platforms", "cpu")
# The tests' programs are small, so compiling them takes longer than running them.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=1"
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
jax.config.update("jax_enable_compilation_cache", False)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def private_folders(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path_factory.getbasetemp() / "minari"))


@pytest.fixture
def public_data():
    if not os.environ.get("OFFRL_TEST_DATA"):
        pytest.skip("OFFRL_TEST_DATA does not name a folder of public data")
    return Path(os.environ["OFFRL_TEST_DATA"])


@pytest.fixture
def ctrl_c():
    """A function that presses it. A shell's background jobs would ignore the signal."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, previous)
