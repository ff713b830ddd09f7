"""Lets a round finish when the user presses Ctrl-C, because a half-donated state would be lost."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def deferred_interrupts(unless: bool = False) -> Iterator[threading.Event]:
    """The first interrupt sets the event. A second one raises as usual."""
    asked = threading.Event()
    previous = signal.getsignal(signal.SIGINT)
    if unless or threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield asked
        return

    def defer(*_: Any) -> None:
        asked.set()
        signal.signal(signal.SIGINT, previous)

    signal.signal(signal.SIGINT, defer)
    try:
        yield asked
    finally:
        signal.signal(signal.SIGINT, previous)
