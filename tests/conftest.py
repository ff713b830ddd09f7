import functools
import os
import signal
from pathlib import Path
from unittest import mock

import jax
import pytest
from hypothesis import settings

from offrl.runtime.devices import compiling
from offrl.runtime.loop import rounds
from tests.helpers import ROUND

LEVEL = "xla_backend_optimization_level"

# Two devices, so that populations are really sharded.
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_platforms", "cpu")

# Most of the tests' time is compiling, so workers and later runs share what is compiled.
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parents[1] / "build" / "compiled"))
jax.config.update("jax_enable_compilation_cache", True)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.03)
jax.config.update("jax_traceback_in_locations_limit", 0)

# Only the rounds of real learning checks repay optimising. XLA reads its flags once, so the second go to subprocesses.
os.environ["XLA_FLAGS"] = f"--{LEVEL}=0"
jax.devices()
os.environ |= {"XLA_FLAGS": f"--{LEVEL}=1", "JAX_ENABLE_COMPILATION_CACHE": "false"}
compiling.FOR_RARE_CALLS.clear()


@functools.lru_cache(maxsize=64)
def compile_round(algorithm, sampler, updates, *rest, original=rounds.compile_round.__wrapped__):
    with mock.patch.dict(compiling.FOR_ROUNDS["cpu"], {LEVEL: int(updates > ROUND)}):
        return original(algorithm, sampler, updates, *rest)


rounds.compile_round = compile_round

# Whatever a test does with a URL, it stays on this machine.
os.environ |= {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}
os.environ |= {"AWS_ENDPOINT_URL": "http://127.0.0.1:1", "STORAGE_EMULATOR_HOST": "http://127.0.0.1:1"}
os.environ |= {"FSSPEC_GCS": '{"token": "anon"}', "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}
os.environ |= {"GCE_METADATA_HOST": "127.0.0.1:1"}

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
