"""The thread-safe interface to the grammar workers.

The workers are managed on a thread with an event loop of its own. So masks flow while the program's loop is busy, and
Ctrl-C, which only the main thread gets, never leaves a message half sent. Results come back through callbacks on that
thread. No method waits for a worker.
"""

import asyncio
import contextlib
import importlib.util
import os
import selectors
import threading
from collections.abc import Callable, Sequence

from halfweight.errors import EngineDeadError, InvalidArgument
from halfweight.grammar.limits import Limits
from halfweight.grammar.spec import GrammarSpec
from halfweight.grammar.supervisor import MaskRequest, OnCompiled, OnMasks, Supervisor
from halfweight.vocabulary.interface import Vocabulary


class GrammarPool:
    """The grammars of one model. Nothing is started before the first is compiled."""

    def __init__(self, vocabulary: Vocabulary | None, end_token_ids: Sequence[int], on_masks: OnMasks) -> None:
        self.limits = Limits()
        self._vocabulary, self._end_token_ids, self._on_masks = vocabulary, end_token_ids, on_masks
        self._lock = threading.RLock()
        self._closed = False
        self._threads: dict[int, _Thread] = {}  # Keyed by process id, since a forked child needs its own thread.

    def compile(self, specs: Sequence[GrammarSpec], on_compiled: OnCompiled) -> Callable[[], None]:
        """Calls `on_compiled` once, unless the function that is returned cancels the work first."""
        thread = self._thread()
        thread.call(thread.supervisor.compile, specs, on_compiled)
        return lambda: thread.call(thread.supervisor.cancel, on_compiled)

    def advance(self, needed: Sequence[MaskRequest]) -> None:
        """Asks for masks. `on_masks` gets a mask or an error for each request, unless that is released first."""
        with contextlib.suppress(EngineDeadError):
            thread = self._thread()
            thread.call(thread.supervisor.advance, needed)

    def release(self, requests: Sequence[int]) -> None:
        """Forgets the completions, and stops the work that only they waited for."""
        if thread := self._threads.get(os.getpid()):
            thread.call(thread.supervisor.release, requests)

    def close(self) -> None:
        """Ends every process at once, whatever it is doing."""
        with self._lock:
            self._closed = True
            thread = self._threads.pop(os.getpid(), None)
        if thread:
            thread.call(thread.supervisor.closing.set)
            if thread is not threading.current_thread():  # The garbage collector may call this on any thread.
                thread.join()

    def _thread(self) -> "_Thread":
        with self._lock:
            if self._closed:
                raise EngineDeadError("the engine was shut down")
            if os.getpid() not in self._threads:
                thread = _Thread(self._new_supervisor())
                thread.start()
                self._threads[os.getpid()] = thread
            return self._threads[os.getpid()]

    def _new_supervisor(self) -> Supervisor:
        if importlib.util.find_spec("llguidance") is None:
            raise InvalidArgument(
                "structured_outputs takes llguidance, which is not installed: pip install 'halfweight[structured]'"
            )
        if self._vocabulary is None:
            raise InvalidArgument("structured_outputs needs a tokenizer, and the model has none: name one as tokenizer")
        ends = [token for token in self._end_token_ids if token < self._vocabulary.token_count]
        if not ends:
            raise InvalidArgument("structured_outputs needs an end of text: set the tokenizer's eos_token")
        return Supervisor(self._vocabulary, ends, self.limits, self._on_masks)


class _Thread(threading.Thread):
    def __init__(self, supervisor: Supervisor) -> None:
        super().__init__(name="halfweight-grammars", daemon=True)
        self.supervisor = supervisor
        # An epoll object would be shared with a fork of the program, whose exit could then change it.
        self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())

    def run(self) -> None:
        with contextlib.closing(self._loop):
            self._loop.run_until_complete(self.supervisor.run())

    def call(self, function: Callable[..., object], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # The pool has been closed.
            self._loop.call_soon_threadsafe(function, *arguments)
