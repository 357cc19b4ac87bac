"""How a request is sampled and when it stops."""

import copy
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from halfweight import _native
from halfweight.base.files import read_json_object
from halfweight.base.native_options import fill
from halfweight.errors import InvalidArgument

MAX_N = 16384

_FORMS = ("json", "json_object", "regex", "choice", "grammar")
_CHECKPOINT_DEFAULTS = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p")},
    **{name: name for name in ("repetition_penalty", "presence_penalty", "frequency_penalty")},
    "max_new_tokens": "max_tokens",
}
"""The keys of generation_config.json that vLLM applies, and the fields that they set."""


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """What a completion's text must match. Give one of the five forms. It takes the extra `halfweight[structured]`."""

    json: Mapping[str, Any] | str | None = None
    """A JSON schema, or its text."""
    json_object: bool = False
    """Any JSON object."""
    regex: str | None = None
    choice: Sequence[str] | None = None
    """One of these strings."""
    grammar: str | None = None
    """In GBNF, or llguidance's dialect of Lark, which has `%json {schema}` and special tokens like `<|python_tag|>`."""

    strict: bool = True
    """True refuses a `json` schema that cannot be enforced in full. False enforces it as far as that can be done."""
    thought_end: str | None = None
    """The text that ends the model's reasoning, such as "</think>". Only the answer after it is then constrained."""
    thought_start: str | None = None
    """The text with which the model may begin its reasoning. None means that the prompt has begun it already."""
    label: str = "structured_outputs"
    """The name by which error messages refer to this constraint."""

    def __post_init__(self) -> None:
        self.form()
        if not all(mark is None or (isinstance(mark, str) and mark) for mark in (self.thought_start, self.thought_end)):
            raise InvalidArgument(f"{self.label} has an empty thought_start or thought_end: give text, or None")
        if self.thought_start and not self.thought_end:
            raise InvalidArgument(f"{self.label} has a thought_start but no thought_end: give both")

    def form(self) -> tuple[str, Any]:
        """The name and the value of the one form that is given."""
        given = [name for name in _FORMS if (value := getattr(self, name)) is not None and value is not False]
        if len(given) != 1:
            raise InvalidArgument(
                f"{self.label} has {' and '.join(given) or 'no field'}: give one of {', '.join(_FORMS)}"
            )
        return given[0], getattr(self, given[0])


@dataclass(kw_only=True)
class SamplingParams:
    """Names and meanings follow vLLM."""

    n: int = 1
    """The number of completions. Completion i uses `seed + i`."""
    max_tokens: int | None = 16
    """None: until the context is full."""
    min_tokens: int = 0
    """Until there are this many, no token that would end the completion is drawn, and stop strings do not count."""
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    """0 or -1 keeps every token."""
    top_p: float = 1.0
    """0 keeps only the likeliest token."""
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    """Added to the logits of these token ids, before penalties. From -100 to 100."""
    allowed_token_ids: Sequence[int] | None = None
    """Only these tokens are drawn."""
    bad_words: Sequence[str] | None = None
    """Words that the completion does not write in their usual tokens, with or without a space before them."""
    structured_outputs: StructuredOutputsParams | None = None
    """The completion ends where its grammar does, even with `ignore_eos`; `max_tokens` and `stop` can cut it short."""
    seed: int | None = None
    """None or -1 draws a random seed."""
    stop: str | Sequence[str] | None = None
    """Strings that end the completion where they first appear in its text."""
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    logprobs: int | None = None
    """Report the log-probability of each output token and of this many likeliest ones; -1 is the whole vocabulary."""
    prompt_logprobs: int | None = None
    """Like `logprobs`, for each prompt token after the first."""
    truncate_prompt_tokens: int | None = None
    """Keep this many tokens from the prompt's end; -1 is as many as leave room for `max_tokens`."""
    detokenize: bool = True
    spaces_between_special_tokens: bool = True
    """Accepted for scripts written for vLLM. It has no effect: no space is ever added."""
    skip_special_tokens: bool = True
    kept_special_token_ids: Collection[int] = ()
    """Special tokens that stay in the text despite `skip_special_tokens`, such as the tags of a tool call."""

    def __post_init__(self) -> None:
        for name in ("n", "seed", "max_tokens", "min_tokens", "truncate_prompt_tokens"):
            if hasattr(value := getattr(self, name), "__index__"):  # Such as NumPy's integers.
                setattr(self, name, operator.index(value))
        for name in ("stop_token_ids", "allowed_token_ids"):
            setattr(self, name, None if (ids := getattr(self, name)) is None else integers(name, ids))
        if not isinstance(self.n, int) or not 1 <= self.n <= MAX_N:
            raise InvalidArgument(f"n is {self.n!r}: ask for 1 to {MAX_N} completions")
        if not isinstance(self.seed, int | None):
            raise InvalidArgument(f"seed is {self.seed!r}: give an integer")
        if not isinstance(self.logit_bias, Mapping | None):
            raise InvalidArgument(f"logit_bias is {self.logit_bias!r:.60}: give a dictionary from token ids to numbers")
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise InvalidArgument(
                f"structured_outputs is {self.structured_outputs!r:.60}: give StructuredOutputsParams(...)"
            )
        if not isinstance(self.min_tokens, int) or self.min_tokens < 0:
            raise InvalidArgument(f"min_tokens is {self.min_tokens!r}: give an integer, 0 or more")
        if self.min_tokens and isinstance(self.max_tokens, int) and self.min_tokens > self.max_tokens:
            raise InvalidArgument(f"min_tokens is {self.min_tokens}: give at most max_tokens, {self.max_tokens}")
        if (keep := self.truncate_prompt_tokens) not in (None, -1) and not (isinstance(keep, int) and keep > 0):
            raise InvalidArgument(f"truncate_prompt_tokens is {keep!r}: give the number of tokens to keep, or -1")
        if not _are_texts(self.stop_strings):
            raise InvalidArgument(f"stop is {self.stop!r}: give strings that are not empty")
        if not _are_texts(self.bad_words or ()):
            raise InvalidArgument(f"bad_words is {self.bad_words!r:.60}: give a list of strings that are not empty")

    def clone(self) -> Self:
        return copy.deepcopy(self)

    @property
    def filters_tokens(self) -> bool:
        return self.allowed_token_ids is not None or bool(self.bad_words)

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


def integers(name: str, values: Any) -> list[int]:
    try:
        return list(map(operator.index, values))
    except TypeError:
        raise InvalidArgument(f"{name} is {values!r:.60}: give a list of integers") from None


def _are_texts(values: object) -> bool:
    if isinstance(values, str) or not isinstance(values, Collection):
        return False
    return all(isinstance(value, str) and value for value in values)


def read_defaults(folder: Path) -> dict[str, Any]:
    """The keywords of `SamplingParams` that a checkpoint's generation_config.json sets."""
    config = read_json_object(folder / "generation_config.json")
    return {field: config[key] for key, field in _CHECKPOINT_DEFAULTS.items() if config.get(key) is not None}


def native_params(params: SamplingParams, end_token_ids: Sequence[int]) -> _native.SamplingParams:
    """The same parameters as the C++ engine takes them."""
    has_grammar = params.structured_outputs is not None
    if has_grammar and params.filters_tokens:
        raise InvalidArgument("structured_outputs does not go with allowed_token_ids or bad_words: keep one")
    ignore_eos = False if has_grammar else params.ignore_eos
    stop_token_ids = [*(params.stop_token_ids or ()), *(() if ignore_eos else end_token_ids)]
    native = _native.SamplingParams()
    native.max_tokens = None
    return fill(
        native,
        max_tokens=params.max_tokens,
        min_tokens=params.min_tokens,
        temperature=params.temperature,
        top_k=1 if params.top_p == 0 else params.top_k,
        top_p=1.0 if params.top_p == 0 else params.top_p,
        min_p=params.min_p,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        repetition_penalty=params.repetition_penalty,
        logit_bias=list((params.logit_bias or {}).items()),
        constrained=has_grammar or params.filters_tokens,
        seed=None if params.seed is None or params.seed == -1 else params.seed % 2**64,
        stop_token_ids=stop_token_ids,
        ignore_eos=ignore_eos,
        logprobs=params.logprobs,
        prompt_logprobs=params.prompt_logprobs,
    )
