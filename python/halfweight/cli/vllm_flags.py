"""Lets `serve` take the command line of `vllm serve`. docs/reference/cli.md lists what is translated."""

import re
from collections import deque
from collections.abc import Sequence
from typing import Any

from typer.core import TyperCommand

from halfweight.cli.display import say
from halfweight.engine.options import (
    IGNORED_OPTIONS,
    IGNORED_SWITCHES,
    VLLM_NAMES,
    check_one_rounding,
    from_vllm,
    implied_by,
)

_SHORT = {
    "-tp": "tensor_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-dp": "data_parallel_size",
    "-q": "quantization",
}
_LISTS = ("served_model_name", "api_key")
"""vLLM takes several values after one of these, and typer takes the option once for each value."""


def translate(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The arguments as `serve` takes them, and the options that were dropped for having no effect."""
    words, result, ignored = deque(arguments), list[str](), list[str]()
    given: dict[str, str] = {}
    # A MODEL that comes last would otherwise pass for a further value of a list.
    named = {word.partition("=")[0] for word in words}
    lists_may_go_on = bool(words) and (not words[0].startswith("-") or not named.isdisjoint(("--model", "--shape")))
    while words and words[0] != "--":
        word = words.popleft()
        flag, equals, value = word.partition("=")
        flag = flag.replace("_", "-")
        if flag not in _SHORT and not re.fullmatch("--[a-z-]+", flag):
            result.append(word)
            continue
        name = _SHORT.get(flag) or flag.removeprefix("--").replace("-", "_")
        if name.removeprefix("no_") in IGNORED_SWITCHES:
            ignored.append(flag)
            continue
        if name in IGNORED_OPTIONS:
            ignored.append(flag)
        if name in (*VLLM_NAMES, *_LISTS, "model", "values", "activations") and (equals or words):
            given[name] = value if equals else words.popleft()
            result += _option(flag, name, given[name])
            while name in _LISTS and lists_may_go_on and words and not words[0].startswith("-"):
                result += [flag, words.popleft()]
        else:
            result.append(flag + equals + value)
    check_one_rounding(given.get("quantization"), given.get("values"))
    result += _words({k: v for k, v in implied_by(given.get("quantization")).items() if k not in given})
    return [*result, *words], ignored


def _option(flag: str, name: str, value: str) -> list[str]:
    if name == "model":
        return [value]
    if name == "data_parallel_size":
        return [] if value == "1" else ["--replicas", value]
    return _words(from_vllm(name, value, spelled=flag))


def _words(options: dict[str, Any]) -> list[str]:
    return [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", str(value))]


class ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        arguments, ignored = translate(args)
        rest = super().parse_args(ctx, arguments)
        if ignored:
            say(f"note: these options of vLLM's have no effect here: {', '.join(ignored)}")
        return rest
