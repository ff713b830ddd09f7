"""Holds back the signals that ask a run to stop, until its state is whole and can be saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

# submitit's warning that a job is about to be queued again. Windows does not have it.
REQUEUE = [signal.SIGUSR2] if hasattr(signal, "SIGUSR2") else []


class Signals:
    """While it is entered, a signal is only noted. A second Ctrl-C raises as usual.

    The others are held only if there is somewhere to save, and `deliver` then does what they would have done.
    """

    def __init__(self, saves: bool):
        self.interrupted = False  # by Ctrl-C
        self._at_once: Callable[[], None] | None = None
        held = [signal.SIGINT, signal.SIGTERM, *REQUEUE] if saves else [signal.SIGINT]
        handlers = {number: signal.getsignal(number) for number in held}
        self._handlers: dict[int, Any] = {
            number: handler
            for number, handler in handlers.items()
            if threading.current_thread() is threading.main_thread()
            and (callable(handler) or (number, handler) == (signal.SIGTERM, signal.SIG_DFL))
        }
        self._others: list[int] = []  # all but Ctrl-C, in the order that they came

    def __enter__(self) -> Signals:
        for number in self._handlers:
            signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    @property
    def pending(self) -> int:
        """The number of a signal that awaits `deliver`, or 0."""
        return max(self._others, default=0)

    def deliver(self, agreed: int = 0) -> None:
        """Calls the handlers of those that came, or of the one that another process got. They may return."""
        numbers, self._others = dict.fromkeys([*self._others, *filter(None, [agreed])]), []
        for number in numbers:
            if not callable(handler := self._handlers.get(number)):
                raise SystemExit(128 + number)  # as a shell reports it, but files are closed and uploaded first
            handler(number, None)

    @contextlib.contextmanager
    def handled_at_once(self, save: Callable[[], None]) -> Iterator[None]:
        """For long work that leaves the state alone, which a scheduler would not wait for."""

        def handle() -> None:
            self._at_once = None
            save()
            self.deliver()
            self._at_once = handle

        self._at_once = handle
        try:
            if self._others:
                handle()
            yield
        finally:
            self._at_once = None

    def _note(self, number: int, _: Any) -> None:
        if number == signal.SIGINT:
            self.interrupted = True
            signal.signal(number, self._handlers[number])
            return
        self._others.append(number)
        if self._at_once:
            self._at_once()
