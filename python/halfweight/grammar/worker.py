"""The process that compiles one grammar and computes the masks of its completions.

The kernel enforces the limits, by ending the process: with SIGPROF for time, with SIGSEGV for the stack, and through
Rust's abort for memory.
"""

import contextlib
import os
import resource
import signal
import socket
import time
from pathlib import Path

from llguidance import LLMatcher

from halfweight.errors import InvalidArgument
from halfweight.grammar import messages
from halfweight.grammar.limits import Limits
from halfweight.grammar.translation import cause_of, compile_matcher
from halfweight.grammar.vocabulary import GrammarVocabulary

_LOW_PRIORITY = 5  # The niceness of a worker whose grammar is slow, so that it takes little from the engine.
_SLOW_MASK_SECONDS = 0.02
_COPIED_BYTES = 3 << 20  # About what a worker copies of the spawner's memory by writing to it.


def serve(connection: socket.socket, vocabulary: GrammarVocabulary, limits: Limits) -> int:
    """Answers until the program closes the connection. Returns the exit status."""
    inherited = _address_space()
    _set_limit(resource.RLIMIT_AS, inherited + limits.worker_bytes)
    _set_limit(resource.RLIMIT_STACK, limits.stack_bytes)
    _set_limit(resource.RLIMIT_CORE, 0)

    def reply(value: object, seconds: float = 0.0) -> None:
        _allow_seconds(0)
        private_bytes = _address_space() - inherited + _COPIED_BYTES
        connection.sendall(messages.encode(messages.Reply(value, private_bytes, seconds)))

    requests = connection.makefile("rb")
    try:
        spec, is_slow = messages.read(requests)
        if is_slow:
            os.nice(_LOW_PRIORITY)
        _allow_seconds(limits.compile_seconds if is_slow else limits.quick_seconds)
        try:
            start = compile_matcher(spec, vocabulary)
        except InvalidArgument as refusal:
            reply(str(refusal))
            return 0
        reply(start.compute_bitmask())
        matchers: dict[int, LLMatcher] = {}
        while True:
            tokens, ended = messages.read(requests)
            masks, began = [], time.process_time()
            for completion, token in tokens:
                _allow_seconds(limits.mask_seconds)
                if completion not in matchers:
                    matchers[completion] = start.deep_copy()
                masks.append(_mask_after(matchers[completion], token))
            for completion in ended:
                matchers.pop(completion, None)
            reply(masks, seconds := time.process_time() - began)
            if not is_slow and seconds > _SLOW_MASK_SECONDS * len(tokens):
                is_slow = True
                os.nice(_LOW_PRIORITY)
    except MemoryError:  # Report a limit that Python code hit with the same signal as one that Rust code hit.
        signal.raise_signal(signal.SIGABRT)
    except RecursionError:
        signal.raise_signal(signal.SIGSEGV)
    except (EOFError, ConnectionError):
        pass
    return 0


def _mask_after(matcher: LLMatcher, token: int) -> bytes | str:
    """Where the grammar is complete, the mask allows only the end of the text."""
    matcher.consume_token(token)
    mask = matcher.compute_bitmask()
    return cause_of(matcher.get_error()) if matcher.is_error() else mask


def _allow_seconds(seconds: float) -> None:
    """Ends the process after that much more processor time. 0 lifts the limit."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _set_limit(kind: int, value: int) -> None:
    with contextlib.suppress(ValueError):  # The program already runs under a tighter one.
        resource.setrlimit(kind, (value, value))


def _address_space() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()
