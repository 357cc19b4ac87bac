"""Lets a command clean up when it is asked to end."""

import contextlib
import signal
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """Makes the signals that ask a process to end raise, as Ctrl-C does, so that what the command began is undone."""
    fatal = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda received, _frame: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
