"""How a server presents its model, and whom it lets in."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from halfweight.errors import InvalidArgument

KEY_VARIABLES = ("HALFWEIGHT_API_KEY", "VLLM_API_KEY")
"""vLLM's counts too, so that a deployment that moves over does not lose its lock."""


def _key_from_environment() -> str | None:
    return next((os.environ[name] for name in KEY_VARIABLES if name in os.environ), None)


@dataclass(kw_only=True)
class Settings:
    model_names: Sequence[str]
    api_key: str | None = field(default=None, repr=False)
    """None: the environment's, if it has one."""
    allowed_origins: Sequence[str] = ()
    allowed_hosts: Sequence[str] | None = ()
    """The names, besides loopback's, by which a server without a key may be reached. None is any."""
    chat_template: str | None = None
    """The text of one to use in place of the model's."""
    tool_call_parser: str = "auto"
    generation_config: str = "auto"
    """Whether sampling has the checkpoint's defaults, or with "vllm" neutral ones."""
    max_queue: int = 2048
    """The completions that may wait, beyond those that the engine runs at once."""
    drain_seconds: float = 25.0

    def __post_init__(self) -> None:
        if self.api_key is None:
            self.api_key = _key_from_environment()
        if self.api_key is not None and not re.fullmatch("[!-~]+", self.api_key):
            raise InvalidArgument("the API key is empty, or has a space or a character outside ASCII: choose another")
        if self.generation_config not in ("auto", "vllm"):
            raise InvalidArgument(f"generation_config is {self.generation_config!r}: choose auto or vllm")
        if self.max_queue < 0:
            raise InvalidArgument(f"max_queue is {self.max_queue}: give 0 or more")
        if not self.drain_seconds >= 0:
            raise InvalidArgument(f"drain_seconds is {self.drain_seconds}: give 0 or more")
