"""Starts the server that a benchmark puts under load."""

import contextlib
import os
import secrets
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping

from halfweight.base.signals import unwinding_on_termination
from halfweight.errors import Error
from halfweight.server.settings import KEY_VARIABLES, READY


@contextlib.contextmanager
def own_server(flags: Mapping[str, object], say: Callable[[str], None]) -> Iterator[tuple[str, str]]:
    """Runs `serve` in another process, on a free loopback port. Yields its URL and its key. `say` gets its log."""
    arguments = [] if flags.get("model") is None else ["--", str(flags["model"])]
    for name, value in flags.items():
        option = name.replace("_", "-")
        if isinstance(value, bool):
            arguments.insert(0, f"--{option}" if value else f"--no-{option}")
        elif value is not None and name != "model":
            arguments.insert(0, f"--{option}={value}")
    key = secrets.token_hex(16)
    command = [sys.executable, "-m", "halfweight", "serve", "--port=0", "--drain-seconds=0", *arguments]
    with contextlib.ExitStack() as stack:
        stack.enter_context(unwinding_on_termination())  # Or the server would stay behind with the device's memory.
        server = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | {KEY_VARIABLES[0]: key})
        stack.callback(server.wait)
        stack.callback(server.terminate)
        lines = (line.rstrip() for line in server.stderr or ())

        for line in lines:
            if line.startswith("error: "):
                raise Error(line.removeprefix("error: "))
            if line.startswith(READY):
                threading.Thread(target=lambda: list(map(say, lines)), daemon=True).start()  # Passes on the later log.
                yield line.removeprefix(READY).split()[0], key
                return
            say(line)
        raise Error(f"the server ended with status {server.wait()} before it was ready: try `halfweight serve` alone")
