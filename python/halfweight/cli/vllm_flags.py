"""Lets `serve` take the command line of `vllm serve`. docs/server.md lists what is translated."""

import re
from collections import deque
from collections.abc import Sequence
from typing import Any

from typer.core import TyperCommand

from halfweight import InvalidArgument
from halfweight.cli.display import say

_IDLE_SWITCHES = (
    *("--trust-remote-code", "--enforce-eager", "--enable-chunked-prefill", "--async-scheduling"),
    *("--enable-auto-tool-choice", "--enable-prompt-tokens-details"),
    *("--disable-log-requests", "--no-enable-log-requests", "--disable-log-stats", "--disable-uvicorn-access-log"),
)
_IDLE_OPTIONS = ("--seed", "--swap-space", "--block-size", "--uvicorn-log-level")
_ONE_GPU = "1", "a model runs on one GPU, and --replicas runs copies on more"
_FIXED_OPTIONS = {
    **dict.fromkeys(("--tensor-parallel-size", "-tp", "--pipeline-parallel-size", "-pp"), _ONE_GPU),
    **dict.fromkeys(("--kv-cache-dtype", "--load-format", "--tokenizer-mode"), ("auto", "halfweight has no other")),
}
"""Each with the one value that it may have, and why."""
_RENAMED = {"--data-parallel-size": "--replicas", "-dp": "--replicas"}
_COUNTS = ("--max-model-len", "--max-num-batched-tokens")
_UNITS = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}
_WITH_VALUE = {*_IDLE_OPTIONS, *_FIXED_OPTIONS, *_RENAMED, *_COUNTS, "--model", "--dtype", "--served-model-name"}


def translate(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The arguments as `serve` takes them, and the options that were dropped for having no effect."""
    words, result, idle = deque(arguments), list[str](), list[str]()
    # A MODEL that comes last would otherwise pass for a further name.
    names_may_follow = bool(words) and (not words[0].startswith("-") or "--model" in words)
    while words and words[0] != "--":
        word = words.popleft()
        name, equals, value = word.partition("=")
        name = name.replace("_", "-")
        if name in _IDLE_SWITCHES:
            idle.append(name)
        elif name in _WITH_VALUE and (equals or words):
            result += _option(name, value if equals else words.popleft())
            idle += [name] if name in _IDLE_OPTIONS else []
            while name == "--served-model-name" and names_may_follow and words and not words[0].startswith("-"):
                result += [name, words.popleft()]
        elif re.fullmatch("--[a-z-]+", name) and result[-1:] != ["--api-key"]:
            result.append(name + equals + value)
        else:
            result.append(word)
    return [*result, *words], idle


def _option(name: str, value: str) -> list[str]:
    if name in _FIXED_OPTIONS:
        only, reason = _FIXED_OPTIONS[name]
        if value != only:
            raise InvalidArgument(f"{name} is {value}, but {reason}: leave it out")
        return []
    if name in _IDLE_OPTIONS or (name == "--max-model-len" and value in ("auto", "-1")):
        return []
    if name in _RENAMED:
        return [] if value == "1" else [_RENAMED[name], value]
    if name == "--model":
        return [value]
    if name == "--dtype" and value == "half":
        value = "float16"
    elif name in _COUNTS and (count := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", value)):
        value = str(round(float(count[1]) * _UNITS[count[2]]))
    return [name, value]


class ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        arguments, idle = translate(args)
        rest = super().parse_args(ctx, arguments)
        if idle:
            say(f"note: these options of vLLM's have no effect here: {', '.join(idle)}")
        return rest
