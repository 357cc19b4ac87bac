"""How a request is sampled and when it stops."""

from collections.abc import Sequence
from dataclasses import dataclass

from halfweight import _native
from halfweight.convert import fill
from halfweight.errors import InvalidArgument

MAX_N = 16384


@dataclass(kw_only=True)
class SamplingParams:
    """Names and meanings follow vLLM."""

    n: int = 1
    """The number of completions. Completion i uses `seed + i`."""
    max_tokens: int | None = 16
    """None: until the context is full."""
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    """0 or -1 keeps every token."""
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    """Strings that end the completion where they first appear in its text."""
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    logprobs: int | None = None
    """Report each output token's log-probability and this many of the likeliest; -1 is the whole vocabulary."""
    prompt_logprobs: int | None = None
    """The same for each prompt token after the first."""
    detokenize: bool = True
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.n, int) or not 1 <= self.n <= MAX_N:
            raise InvalidArgument(f"n is {self.n!r}: ask for 1 to {MAX_N} completions")
        if not isinstance(self.seed, int | None):
            raise InvalidArgument(f"seed is {self.seed!r}: give an integer")
        if not all(isinstance(stop, str) and stop for stop in self.stop_strings):
            raise InvalidArgument(f"stop is {self.stop!r}: give strings that are not empty")

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


def native_params(params: SamplingParams, index: int, eos_token_id: int | None) -> _native.SamplingParams:
    """The engine's parameters for completion `index`. `eos_token_id` is the tokenizer's, which a config may omit."""
    stop_token_ids = list(params.stop_token_ids or [])
    if eos_token_id is not None and not params.ignore_eos:
        stop_token_ids.append(eos_token_id)
    native = _native.SamplingParams()
    native.max_tokens = None
    return fill(
        native,
        max_tokens=params.max_tokens,
        temperature=params.temperature,
        top_k=params.top_k,
        top_p=params.top_p,
        min_p=params.min_p,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        repetition_penalty=params.repetition_penalty,
        seed=None if params.seed is None else (params.seed + index) % 2**64,
        stop_token_ids=stop_token_ids,
        ignore_eos=params.ignore_eos,
        logprobs=params.logprobs,
        prompt_logprobs=params.prompt_logprobs if index == 0 else None,
    )
