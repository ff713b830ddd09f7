"""The flags that spread a run over processes: on several hosts, or on this one's cores."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import IO, Any

from absl import flags

import offrl
from offrl.devices import cores

LOOPBACK = "127.0.0.1"
HEARTBEAT_SECONDS, PARTING_SECONDS = 60, 10


def define(options: flags.FlagValues) -> None:
    own: dict[str, Any] = {"flag_values": options}
    flags.DEFINE_integer("processes", 1, "This many processes share the run; by default they start here.", 1, **own)
    flags.DEFINE_bool("distributed", False, "Share the run among Slurm's tasks, or a TPU pod's hosts.", **own)
    flags.DEFINE_string("coordinator", None, "HOST:PORT, where the first of several hosts listens.", **own)
    flags.DEFINE_integer("process_id", None, "This host's number from 0, with --coordinator.", 0, **own)
    flags.DEFINE_list("cores", None, "The numbers of the cores to run on.", **own)


def start(options: flags.FlagValues, arguments: list[str]) -> Any:
    """Returns the result of processes that it starts with these `arguments` too, or None if this one is to train."""
    if options.cores and hasattr(os, "sched_setaffinity"):
        if not set(options.cores) <= set(map(str, cores())):
            raise offrl.OffrlError(f"--cores must be among {', '.join(map(str, cores()))}.")
        os.sched_setaffinity(0, map(int, options.cores))
    if options.process_id is not None and not (options.coordinator and options.process_id < options.processes):
        raise offrl.OffrlError("--process_id needs --coordinator, and must be less than --processes.")
    if options.distributed and (options.processes > 1 or options.process_id is not None):
        raise offrl.OffrlError("--distributed finds the processes by itself; drop --processes and --process_id.")
    # As one of that many tasks of srun, it has its peers already.
    if (
        options.processes > 1
        and not options.coordinator
        and os.getenv("SLURM_STEP_NUM_TASKS") == str(options.processes)
    ):
        options["distributed"].parse("true")
    elif options.processes > 1 and options.coordinator is None:
        given = [line for name in options if options[name].present for line in options[name].serialize().splitlines()]
        with tempfile.TemporaryFile("w+") as result:
            status = _run_here(options.processes, [*arguments, *given, "--json"], result)
            result.seek(0)
            return json.loads(result.read() or sys.exit(status))
    return None


@contextlib.contextmanager
def joined(options: flags.FlagValues) -> Iterator[None]:
    if options.processes == 1 and not options.distributed:
        yield
        return
    _join(options)
    try:
        yield
    except Exception:
        # At its exit this process waits for the others, which, unless they failed too, are waiting for it.
        timer = threading.Timer(PARTING_SECONDS, os._exit, [1])
        timer.daemon = True
        timer.start()
        raise


def _join(options: flags.FlagValues) -> None:
    """Without a number of processes or a coordinator, JAX asks Slurm, Open MPI, Kubernetes or the TPU pod."""
    import jax

    from offrl.runtime.devices import hosts

    name = (options.coordinator or "").rpartition(":")[0]
    if name == socket.gethostname() and socket.gethostbyname(name).startswith("127.0.1."):  # as Debian has it
        raise offrl.OffrlError(f"On this host {name} means a loopback address; give --coordinator its IP address.")
    # That service would swallow SIGTERM, on which the loop saves.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            options.coordinator,
            None if options.distributed else options.processes,
            options.process_id,
            # JAX would listen on every interface.
            coordinator_bind_address=options.coordinator,
            cluster_detection_method=None if options.process_id is None else "deactivate",
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        )
    except ValueError:
        raise offrl.OffrlError(
            "This is no task of srun, and no host of a TPU pod; give --processes, --coordinator and --process_id."
        ) from None
    hosts.connect()


def _run_here(count: int, arguments: list[str], result: IO[str]) -> int:
    """Each process has cores of its own, so that their threads do not wait on each other."""
    with socket.create_server((LOOPBACK, 0)) as free:
        command = [sys.executable, "-m", "offrl", *arguments, f"--coordinator={LOOPBACK}:{free.getsockname()[1]}"]
    children: list[subprocess.Popen[bytes]] = []

    def pass_on(*_: Any) -> None:
        for child in children:
            child.terminate()

    # Ctrl-C becomes SIGTERM too, since a terminal has already sent it to them, and a second would not let them save.
    handlers = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        for number in range(count):
            own = ",".join(map(str, cores()[number::count] or cores()))
            output = subprocess.DEVNULL if number else result
            children.append(subprocess.Popen([*command, f"--process_id={number}", f"--cores={own}"], stdout=output))
        while not any(statuses := [child.poll() for child in children]) and None in statuses:
            time.sleep(0.1)
        status = next(filter(None, statuses), 0)
        return 128 - status if status < 0 else status
    finally:
        for child in children:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(1)
            child.kill()
            child.wait()
        for number, handler in handlers.items():
            signal.signal(number, handler)
