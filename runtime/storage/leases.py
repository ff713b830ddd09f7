"""Keeps two writers apart where a file lock cannot: in an object store, or on a disk that several hosts share.

Each writes a file of its own and then looks for others', so of two that start together at least one sees the other.
A writer changes its file every few seconds, so no two clocks need agree on whether it is alive.
"""

import contextlib
import hashlib
import itertools
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

import psutil

from offrl.data import stores
from offrl.data.errors import OffrlError

PREFIX = ".lease-"
RENEWAL_SECONDS, EXPIRY_SECONDS = 5.0, 60.0


def busy(folder: Any) -> OffrlError:
    return OffrlError(f"Another run is writing to {folder}; wait for it, or choose another workdir.")


class Lease:
    """Of a local folder, or of a URL as `stores.as_path` gives it."""

    def __init__(self, folder: Any):
        self._folder, self._host = folder, hashlib.sha256(socket.gethostname().encode()).hexdigest()[:12]
        self._name = f"{PREFIX}{self._host}-{os.getpid()}-{uuid.uuid4().hex[:8]}"

    @contextlib.contextmanager
    def held(self) -> Iterator[Lease]:
        released = threading.Event()
        renewing = threading.Thread(target=self._renew, args=(released,), daemon=True)
        with stores.reaching(self._folder):
            (self._folder / self._name).write_text("0")
        renewing.start()
        try:
            with stores.reaching(self._folder):
                self._wait_for_others()
            yield self
        finally:
            released.set()
            renewing.join()
            with contextlib.suppress(Exception):  # it expires by itself
                (self._folder / self._name).unlink()

    def check(self) -> None:
        """Before writing. A process that was paused for longer than the expiry may have been replaced."""
        if self._name not in self._leases():
            raise OffrlError(f"Another run has taken over {self._folder}, or it was deleted; this one has stopped.")

    def _leases(self) -> set[str]:
        return {name for name in stores.names_in(self._folder, deep=False) if name.startswith(PREFIX)}

    def _renew(self, released: threading.Event) -> None:
        for count in itertools.count(1):
            if released.wait(RENEWAL_SECONDS):
                return
            with contextlib.suppress(Exception):  # the next renewal may get through
                self.check()
                (self._folder / self._name).write_text(str(count))

    def _wait_for_others(self) -> None:
        began, first, told = time.monotonic(), dict[str, str](), False
        while others := self._leases() - {self._name}:
            for name in others:
                # It may be released, or replaced by its renewal, while it is read.
                with contextlib.suppress(OSError):
                    if first.setdefault(name, content := (self._folder / name).read_text()) != content:
                        raise busy(self._folder)
                if self._has_ended(name) or time.monotonic() - began > EXPIRY_SECONDS:
                    (self._folder / name).unlink(missing_ok=True)
            if self._leases() - {self._name}:
                time.sleep(RENEWAL_SECONDS / 5)
                if not told and (told := time.monotonic() - began > 2 * RENEWAL_SECONDS):
                    print(f"Waiting for an earlier run's hold on {self._folder} to expire.", file=sys.stderr)

    def _has_ended(self, name: str) -> bool:
        host, _, rest = name.removeprefix(PREFIX).partition("-")
        # A local folder's file lock has already shown that no process of this host is writing.
        running = stores.is_url(self._folder) and psutil.pid_exists(int(rest.partition("-")[0]))
        return host == self._host and not running
