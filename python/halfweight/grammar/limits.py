"""What a grammar may cost. docs/reference/limits.md states the main limits. Times are the worker's processor time."""

import os
from dataclasses import dataclass

SOURCE_BYTES = 4 << 20
"""The largest schema, pattern, list of choices or grammar, written as JSON."""


@dataclass(frozen=True)
class Limits:
    compile_seconds: float = 5.0
    mask_seconds: float = 1.0
    """The longest time for the mask of one token."""
    worker_bytes: int = 512 << 20
    """The most memory of one worker: its grammar, and the completions that share it."""
    stack_bytes: int = 8 << 20
    """This bounds the depth of a grammar's references."""

    quick_seconds: float = 0.25
    """A grammar that takes longer to compile starts again in a second queue, so that it holds up no quick one."""
    quick_compilers: int = 4
    slow_compilers: int = 2
    quick_mask_seconds: float = 0.002
    mask_grace_seconds: float = 0.05
    """Once its masks have taken this much longer than quick ones would, a worker waits in a queue to compute more."""
    slow_maskers: int = max(2, len(os.sched_getaffinity(0)) // 4)
    """How many workers with slow masks may compute at once."""
    completions_per_worker: int = 64
    """More completions of one grammar are spread over more workers, which compute their masks in parallel."""

    all_bytes: int = 4 << 30
    """The most memory of all workers together. Past it, the largest is killed."""
    cache_bytes: int = 256 << 20
    """The most memory of idle workers, which are kept in case their grammar is used again."""
    cache_workers: int = 32
