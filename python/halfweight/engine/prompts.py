"""The forms that a prompt can have."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

from halfweight.errors import InvalidArgument
from halfweight.sampling_params import integers

if TYPE_CHECKING:
    from halfweight.chat import ChatPrompt


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]
    """Only prompts with the same salt share the prefix cache."""


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    cache_salt: NotRequired[str]


class ConversationPrompt(dict[str, Any]):
    """What `chat_prompt` returns. `prepared` tells a grammar whether to let the model reason before it answers."""

    def __init__(self, prepared: "ChatPrompt") -> None:
        super().__init__(prompt=prepared.text, prompt_token_ids=prepared.token_ids)
        self.prepared = prepared


Prompt = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, a `TextPrompt` or a `TokensPrompt`."""


def as_batch(prompts: Prompt | Sequence[Prompt]) -> list[Mapping[str, Any]]:
    """One prompt or several, each as a mapping. `BaseLLM` checks what the mappings hold."""
    try:
        batch: list[Any] = [prompts] if isinstance(prompts, str | bytes | Mapping) else list(prompts)
    except TypeError:
        batch = [prompts]
    if batch and isinstance(batch[0], Integral):
        return [{"prompt_token_ids": prompts if isinstance(prompts, Integral) else batch}]
    return list(map(_as_mapping, batch))


def _as_mapping(prompt: object) -> Mapping[str, Any]:
    if isinstance(prompt, Mapping):
        return prompt
    return {
        "prompt_token_ids" if isinstance(prompt, Iterable) and not isinstance(prompt, str | bytes) else "prompt": prompt
    }


def checked_token_ids(values: Any) -> list[int]:
    """The values as integers that fit the engine's type. The engine checks them against the vocabulary."""
    token_ids = integers("prompt_token_ids", values)
    if abs(largest := max(max(token_ids, default=0), min(token_ids, default=0), key=abs)) >= 2**31:
        raise InvalidArgument(f"token id {largest} is outside the vocabulary: use the model's own tokenizer")
    return token_ids
