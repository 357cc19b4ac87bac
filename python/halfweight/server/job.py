"""`Job` is a validated request to generate. `read_job` reads the fields that completions and chats share."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from halfweight.chat import ChatPrompt
from halfweight.chat.reply import ReplyParser
from halfweight.sampling_params import SamplingParams, StructuredOutputsParams
from halfweight.server import limits
from halfweight.server.body import parse_json
from halfweight.server.errors import ApiError, ContextExceededError
from halfweight.server.fields import Fields
from halfweight.server.model import ServedModel
from halfweight.vocabulary.long_text import LengthLimit, PromptTooLong

IGNORED = frozenset(
    {
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "request_id", "priority"),
        *("session_id", "chat_id", "guided_decoding_backend", "mm_processor_kwargs"),
        *("cache_prompt", "id_slot", "timings_per_token", "keep_alive", "usage"),
    }
)
"""Fields of OpenAI's, vLLM's and other servers' APIs that do not affect the answer, and so are ignored."""

UNSUPPORTED: Mapping[str, object] = {
    "bad_words": [],
    "early_stopping": False,
    "logits_processors": [],
    "spaces_between_special_tokens": True,
    "use_beam_search": False,
    **dict.fromkeys(("length_penalty", "num_beams", "repeat_penalty", "typical_p", "tfs_z"), 1),
    **dict.fromkeys(("top_a", "mirostat", "no_repeat_ngram_size"), 0),
    "extra_body": {},
    "vllm_xargs": {},
}
"""Fields that are refused, unless they have the value given here, which leaves the feature off."""

_SAMPLING: Mapping[str, type] = {
    **dict.fromkeys(("temperature", "top_p", "min_p"), float),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "repetition_penalty"), float),
    **dict.fromkeys(("top_k", "seed", "min_tokens"), int),
    **dict.fromkeys(("ignore_eos", "include_stop_str_in_output", "skip_special_tokens"), bool),
}


class Echo(NamedTuple):
    """A prompt as an answer repeats it."""

    text: str
    offsets: list[int]
    """Where each token starts in the text, if log-probabilities are asked for."""


@dataclass(kw_only=True)
class Job:
    model_name: str
    context: int
    params: SamplingParams
    output_room: int
    """The tokens that a prompt must leave free: the `max_tokens` that was asked for, or else the least possible."""
    cache_salt: str
    stream: bool
    include_usage: bool
    continuous_usage: bool
    return_token_ids: bool
    tokens_as_ids: bool
    return_prompt_logprobs: bool
    truncate: int | None
    """The most tokens to keep, from a prompt's end. -1 is as many as leave room for the output."""
    prompts: list[dict[str, Any]] = field(default_factory=list)
    """Each has "prompt_token_ids", and its text or None as "prompt"."""
    echoes: list[Echo] = field(default_factory=list)
    """One for each prompt if the request has `echo`, and otherwise empty."""
    score_only: bool
    """Whether `max_tokens` is 0. The engine then generates one token, which is dropped."""
    chat: ChatPrompt | None = None
    """For a chat, the prepared conversation, which also says how to parse the replies."""
    include_reasoning: bool = True
    prompt_tokens: int = 0
    """The prompt tokens of all choices together."""
    prompt_logprobs: int = 0
    _output_logprobs: int = 0

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.params.n

    @property
    def limit(self) -> LengthLimit:
        """The length limit of each prompt."""
        room = max(0, self.context - self.output_room)
        return LengthLimit(room, (room or None) if self.truncate == -1 else self.truncate)

    def reply_parser(self) -> ReplyParser:
        """Creates the parser for one completion of a chat."""
        assert self.chat is not None
        return self.chat.reply_parser(is_constrained=self.params.structured_outputs is not None)

    @contextlib.contextmanager
    def refusing_length(self, param: str) -> Iterator[None]:
        try:
            yield
        except PromptTooLong as error:
            self._refuse_length(error.length, param)

    def add_prompt(self, text: str | None, token_ids: list[int], param: str) -> None:
        """Adds a prompt. Refuses it if it leaves no room for the output, or makes the request too large."""
        params = self.params
        if (keep := self.limit.keep) is not None and keep < len(token_ids):
            text, token_ids = None, token_ids[-keep:]
        if (room := self.context - (length := len(token_ids))) < self.output_room:
            self._refuse_length(str(length), param)
        self.prompt_tokens += params.n * length
        if self.prompt_tokens > limits.PROMPT_TOKENS:
            raise ApiError(f"the prompts times n have over {limits.PROMPT_TOKENS:,} tokens: split the batch", param)
        if params.logprobs is not None:
            self._output_logprobs += params.n * min(params.max_tokens or room, room) * (params.logprobs + 1)
        if params.prompt_logprobs is not None:
            self.prompt_logprobs += params.n * length * (params.prompt_logprobs + 1)
        if self.prompt_logprobs + self._output_logprobs > limits.LOGPROBS:
            raise ApiError(
                f"the answer could hold over {limits.LOGPROBS:,} log-probabilities: lower max_tokens, or ask for fewer",
                "logprobs",
            )
        self.prompts.append({"prompt": text, "prompt_token_ids": token_ids})

    def _refuse_length(self, length: str, param: str) -> NoReturn:
        # Clients recognize OpenAI's opening words here, and react by shortening their history.
        raise ContextExceededError(
            f"This model's maximum context length is {self.context} tokens, but the prompt has {length} and the output "
            f"needs {self.output_room}: shorten the prompt or lower max_tokens",
            param,
            length,
        )


def read_job(fields: Fields, model: ServedModel, *, default_tokens: int | None = None, may_score: bool = False) -> Job:
    """Reads the shared fields; the caller adds the prompts and `logprobs`. `may_score` allows a `max_tokens` of 0."""
    name = model.named_in(fields)
    given: dict[str, Any] = {key: fields.get(key, kind) for key, kind in _SAMPLING.items()}
    given = {key: value for key, value in given.items() if value is not None}
    asked = [fields.integer(key, 0 if may_score else 1) for key in ("max_completion_tokens", "max_tokens")]
    max_tokens = next((count for count in asked if count is not None), None)
    sampling = {**model.llm.sampling_defaults, **given}
    if max_tokens is None:
        defaults = [count for count in (default_tokens, sampling.get("max_tokens")) if count is not None]
        sampling["max_tokens"] = max(min(defaults), given.get("min_tokens", 0)) if defaults else None
    else:
        sampling["max_tokens"] = max(max_tokens, 1)
    params = SamplingParams(
        **sampling,
        n=fields.integer("n", 1, limits.N) or 1,
        stop=_stop_strings(fields),
        stop_token_ids=_stop_token_ids(fields),
        logit_bias=_logit_bias(fields),
        structured_outputs=_structured_outputs(fields),
        prompt_logprobs=fields.integer("prompt_logprobs", 0, limits.TOP_LOGPROBS),
    )
    if fields.get("best_of", int, 1) not in (1, params.n):
        fields.refuse("best_of", "halfweight returns every completion, so use n")

    stream = fields.get("stream", bool, False)
    if stream and params.prompt_logprobs is not None:
        fields.refuse("prompt_logprobs", "they are not streamed, so leave out stream")
    options = fields.inner("stream_options")
    include_usage = options.get("include_usage", bool, False)
    truncate = fields.integer("truncate_prompt_tokens", -1)
    if truncate == 0:
        fields.refuse("truncate_prompt_tokens", "give the number of tokens to keep, or -1 for as many as fit")
    cache_salt = fields.get("cache_salt", str)
    if cache_salt is not None and not 1 <= len(cache_salt) <= limits.CACHE_SALT_LENGTH:
        fields.refuse("cache_salt", f"give 1 to {limits.CACHE_SALT_LENGTH:,} characters that others cannot guess")
    return Job(
        model_name=name,
        context=model.context,
        params=params,
        output_room=1 if max_tokens is None and default_tokens is None else params.max_tokens or 1,
        cache_salt=cache_salt or "",
        stream=stream,
        include_usage=include_usage,
        continuous_usage=options.get("continuous_usage_stats", bool, False) and include_usage,
        return_token_ids=fields.get("return_token_ids", bool, False),
        tokens_as_ids=fields.get("return_tokens_as_token_ids", bool, False),
        return_prompt_logprobs=params.prompt_logprobs is not None,
        truncate=truncate,
        score_only=max_tokens == 0,
    )


def _stop_strings(fields: Fields) -> list[str]:
    stop = fields.any("stop")
    stops = [] if stop is None else stop if isinstance(stop, list) else [stop]
    if len(stops) > limits.STOP_STRINGS or not all(type(s) is str and len(s) <= limits.STOP_LENGTH for s in stops):
        fields.refuse("stop", f"give at most {limits.STOP_STRINGS} strings of at most {limits.STOP_LENGTH} characters")
    return [stop for stop in stops if stop]


def are_token_ids(values: list[Any]) -> bool:
    """Whether all values are 32-bit integers. The engine checks them against the vocabulary later."""
    return all(type(value) is int and abs(value) < 2**31 for value in values)


def _stop_token_ids(fields: Fields) -> list[int]:
    token_ids = fields.items("stop_token_ids", limits.TOKEN_IDS)
    if not are_token_ids(token_ids):
        fields.refuse("stop_token_ids", "give a list of token ids")
    return token_ids


def _logit_bias(fields: Fields) -> dict[int, float] | None:
    given: dict[str, Any] = fields.get("logit_bias", dict, {})
    if len(given) > limits.TOKEN_IDS:
        fields.refuse("logit_bias", f"give at most {limits.TOKEN_IDS:,} tokens")
    for token, bias in given.items():
        is_id = token.isascii() and token.isdecimal() and len(token) < 10
        if not is_id or type(bias) not in (int, float) or abs(bias) > 100:
            fields.refuse("logit_bias", f"map token ids to numbers from -100 to 100, unlike the entry {token!r:.30}")
    return {int(token): float(bias) for token, bias in given.items()} or None


def _structured_outputs(fields: Fields) -> StructuredOutputsParams | None:
    """Reads OpenAI's `response_format`, vLLM's `structured_outputs`, or its older `guided_` fields."""
    inner = fields.inner("structured_outputs")
    asked = [*_constraints(fields, "guided_"), *_constraints(inner, "")]
    inner.refuse_rest(unsupported=dict.fromkeys(("disable_any_whitespace", "disable_additional_properties"), False))

    response_format, label = fields.inner("response_format"), fields.path_of("response_format")
    match response_format.get("type", str, "text"):
        case "json_schema":
            described = response_format.inner("json_schema")
            schema, strict = described.need("schema", dict), described.get("strict", bool, False)
            asked.append(StructuredOutputsParams(json=schema, strict=strict, label=label))
        case "json_object":
            asked.append(StructuredOutputsParams(json_object=True, label=label))
        case other if other != "text":
            response_format.refuse("type", "choose text, json_object or json_schema")
    response_format.refuse_rest()
    if len(asked) > 1:
        raise ApiError("the request constrains its output in more than one way: keep one", "response_format")
    return asked[0] if asked else None


def _constraints(fields: Fields, prefix: str) -> list[StructuredOutputsParams]:
    given: dict[str, Any] = {
        "json": fields.any(f"{prefix}json"),
        "json_object": fields.get(f"{prefix}json_object", bool) or None,
        "regex": fields.get(f"{prefix}regex", str),
        "choice": fields.get(f"{prefix}choice", list),
        "grammar": fields.get(f"{prefix}grammar", str),
    }
    if isinstance(given["json"], str):  # A schema as text is held to the body's limits too.
        given["json"] = parse_json(given["json"].encode(), fields.path_of(f"{prefix}json"))
    if not isinstance(given["json"], dict | None):
        fields.refuse(f"{prefix}json", "give a JSON schema")
    if given["choice"] is not None and not (given["choice"] and all(type(text) is str for text in given["choice"])):
        fields.refuse(f"{prefix}choice", "give a list of strings")
    return [StructuredOutputsParams(**{kind: value}) for kind, value in given.items() if value is not None]
