"""Lets work that writes files clean up when the process is asked to end."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """Makes SIGTERM and SIGHUP raise an exception, as Ctrl-C does, so that clean-up code runs.

    It leaves alone a signal that the program handles itself, and does nothing outside the main thread.
    """
    endings = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    fatal = [number for number in endings if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda received, _frame: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
