"""The process that holds a model's vocabulary, and forks a worker for each socket that the program sends it.

The program cannot safely fork, since it has threads and a GPU. This process has neither, and its workers start in a few
milliseconds and share its vocabulary. It keeps a copy of each worker's socket: when the program hangs up it kills the
worker, and when a worker dies it tells the program how. When the program itself is gone, everything ends.
"""

import contextlib
import gc
import os
import select
import signal
import socket
import sys

from halfweight.errors import first_line
from halfweight.grammar import messages, worker
from halfweight.grammar.limits import Limits
from halfweight.grammar.vocabulary import GrammarVocabulary


class _Spawner:
    def __init__(self, control: socket.socket, vocabulary: GrammarVocabulary, limits: Limits) -> None:
        self._control, self._vocabulary, self._limits = control, vocabulary, limits
        self._workers: dict[int, socket.socket] = {}  # By process id.
        self._deaths, self._signals = socket.socketpair()
        self._signals.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._signals.fileno(), warn_on_full_buffer=False)
        self._poll = select.poll()
        self._poll.register(control, select.POLLIN)
        self._poll.register(self._deaths, select.POLLIN)

    def run(self) -> None:
        try:
            while True:
                ready = {descriptor for descriptor, _ in self._poll.poll()}
                for pid, connection in self._workers.items():
                    if connection.fileno() in ready:
                        os.kill(pid, signal.SIGKILL)
                        self._poll.unregister(connection)
                if self._deaths.fileno() in ready:
                    self._deaths.recv(4096)
                    self._report_deaths()
                if self._control.fileno() in ready:
                    data, descriptors, _, _ = socket.recv_fds(self._control, 1, 1)
                    if not data:
                        return
                    for descriptor in descriptors:
                        self._fork(socket.socket(fileno=descriptor))
        finally:
            for pid in self._workers:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)

    def _fork(self, connection: socket.socket) -> None:
        try:
            pid = os.fork()
        except OSError:
            connection.close()
            return
        if pid:
            self._workers[pid] = connection
            self._poll.register(connection, select.POLLRDHUP)
            return
        status = 1
        try:
            signal.set_wakeup_fd(-1)
            for other in (self._control, self._deaths, self._signals, *self._workers.values()):
                other.close()
            status = worker.serve(connection, self._vocabulary, self._limits)
        finally:
            os._exit(status)

    def _report_deaths(self) -> None:
        while self._workers:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return
            with self._workers.pop(pid) as connection:
                with contextlib.suppress(KeyError):
                    self._poll.unregister(connection)
                with contextlib.suppress(OSError):
                    died = messages.Died(os.waitstatus_to_exitcode(status))
                    connection.send(messages.encode(died), socket.MSG_DONTWAIT)


def main() -> None:
    """Standard input is a socket to the program. The first reply is None, or why the vocabulary cannot be used."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A service manager sends it to all, while requests are still served.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    control = socket.socket(fileno=sys.stdin.fileno())
    with control.makefile("rb") as stream:
        source, token_count, end_token_ids, limits = messages.read(stream)
    try:
        vocabulary = GrammarVocabulary(source, token_count, end_token_ids)
    except Exception as error:
        control.sendall(messages.encode(first_line(error)))
        return
    del source
    gc.freeze()  # A worker's garbage collector would otherwise write to the shared pages, and so copy them.
    control.sendall(messages.encode(None))
    _Spawner(control, vocabulary, limits).run()
