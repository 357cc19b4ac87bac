"""What a server calls its model, whom it lets in, and how many. The model's own options are `LLM`'s."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from halfweight.errors import InvalidArgument

KEY_VARIABLES = ("HALFWEIGHT_API_KEY", "VLLM_API_KEY")
"""vLLM's variable is read too, so that a deployment that moves from vLLM stays protected."""
READY = "Serving at "
"""Starts the line on standard error that gives the server's address, once it takes requests."""


def _keys_from_environment() -> list[str]:
    """White space separates several keys, since a key has none. An empty variable gives an empty key."""
    return next((os.environ[name].split() or [""] for name in KEY_VARIABLES if name in os.environ), [])


def _strings(name: str, value: object) -> list[str]:
    """One string stands for a list of it, rather than for a list of its characters."""
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, list | tuple) or not all(isinstance(item, str) for item in strings):
        raise InvalidArgument(f"{name} is not a string or a list of strings: in YAML, put quotes around each")
    return list(strings)


@dataclass(kw_only=True)
class Settings:
    """The values may come from a config file, so their types are checked."""

    model_names: Sequence[str]
    api_key: Sequence[str] | None = field(default=None, repr=False)
    """The keys, any of which lets a client in. If there are none: the environment's, if it has any."""
    allowed_origins: Sequence[str] = ()
    allowed_hosts: Sequence[str] | None = ()
    """The names, besides loopback's, by which a server without a key may be reached. None is any."""
    max_queue: int = 2048
    """The completions that may wait, beyond those that the engine runs at once."""
    drain_seconds: float = 25.0

    def __post_init__(self) -> None:
        # A name may be a path, whose bytes need not be UTF-8. JSON and the labels of metrics must be.
        self.model_names = [re.sub("[\ud800-\udfff]", "\ufffd", n) for n in _strings("model_names", self.model_names)]
        if not self.model_names:
            raise InvalidArgument("model_names is empty: give at least one name")
        self.api_key = _strings("api_key", () if self.api_key is None else self.api_key) or _keys_from_environment()
        if not all(re.fullmatch("[!-~]+", key) for key in self.api_key):
            raise InvalidArgument("an API key is empty, or has a space or a character outside ASCII: choose another")
        self.allowed_origins = _strings("allowed_origins", self.allowed_origins)
        if self.allowed_hosts is not None:
            self.allowed_hosts = _strings("allowed_hosts", self.allowed_hosts)
        for name, allowed in (("allowed_origins", self.allowed_origins), ("allowed_hosts", self.allowed_hosts or ())):
            has_pattern = any("*" in item and item != "*" for item in allowed)
            require(name, allowed, not has_pattern, "each in full, or * alone, since patterns are not matched")

        require("max_queue", self.max_queue, type(self.max_queue) is int and self.max_queue >= 0, "0 or more")
        is_duration = type(self.drain_seconds) in (int, float) and self.drain_seconds >= 0
        require("drain_seconds", self.drain_seconds, is_duration, "0 or more")


def require(name: str, value: object, is_valid: bool, wanted: str) -> None:
    if not is_valid:
        raise InvalidArgument(f"{name} is {value!r:.60}: give {wanted}")
