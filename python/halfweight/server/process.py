"""Settings of the whole Python process that a server needs."""

import contextlib
import gc
import logging
import os
import resource
import sys
import threading

_SWITCH_SECONDS = 0.0005  # The longest that a thread which runs Python code keeps the GIL from the event loop.


def allow_many_connections() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def favour_event_loop() -> None:
    """Tunes the interpreter so that the event loop is not kept waiting. Call it once the model is loaded."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # A full collection would otherwise stall every stream while it walks the imported modules.


def exit_within(seconds: float) -> None:
    """Kills the process if it still runs after `seconds`, as it would for ever if the device hangs."""

    def force() -> None:
        logging.getLogger("halfweight.server").error(
            "work still runs %g s after the drain, so it is abandoned", seconds
        )
        os._exit(1)

    timer = threading.Timer(seconds, force)
    timer.daemon = True
    timer.start()
