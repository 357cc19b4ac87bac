"""The order in which `LLM.generate` starts its prompts.

A batch ends with its slowest output. If a long one starts late, the device ends up running it almost alone, in steps
that take nearly as long as full ones. So prompts start in the order given, except that one with a large `max_tokens`
moves ahead as far as it must to end with the rest. Starting all long outputs first would fill the cache with them.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

_HEAD_START = 1.5
"""A prompt starts this many times its `max_tokens` before the estimated end, which is late if outputs stop early."""


class Job(NamedTuple):
    prompt: list[int]
    max_tokens: int
    completions: int = 1


def start_order(jobs: Sequence[Job], slots: int, cache_tokens: int) -> list[int]:
    """The indices of the jobs, for an engine with that many slots and tokens of KV cache."""
    if len({job.max_tokens for job in jobs}) <= 1:
        return list(range(len(jobs)))

    def steps_taken(job: Job) -> float:
        """The job's steps, times its share of the slots or of the cache, whichever is scarcer."""
        share = max(1 / slots, (len(job.prompt) + job.max_tokens / 2) / cache_tokens)
        return job.completions * job.max_tokens * share

    *starts, end = itertools.accumulate(map(steps_taken, jobs), initial=0.0)
    runs = _runs_of_like_prompts([job.prompt for job in jobs])
    runs.sort(key=lambda run: min(starts[run[0]], end - _HEAD_START * max(jobs[i].max_tokens for i in run)))
    return [index for run in runs for index in run]


def _runs_of_like_prompts(prompts: Sequence[list[int]]) -> list[list[int]]:
    """Groups neighbours that share most of their tokens, so that they stay together and hit the prefix cache.

    The start that all prompts share does not count, since it stays in the cache in any order.
    """
    first, last = min(prompts), max(prompts)
    common = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, first, last)))
    runs = [[0]]
    for index, (before, prompt) in enumerate(itertools.pairwise(prompts), 1):
        most = (common + len(prompt)) // 2 + 1
        if before[:most] == prompt[:most]:
            runs[-1].append(index)
        else:
            runs.append([index])
    return runs
