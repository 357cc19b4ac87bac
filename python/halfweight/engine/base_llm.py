"""What `LLM` and `AsyncLLM` share: loading, the tokenizer, and the way from prompts to the engine's requests."""

import abc
import functools
import itertools
import logging
import os
import random
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from halfweight import _native, hub
from halfweight.base.native_options import fill
from halfweight.base.progress import progress_bars
from halfweight.engine.completion import Completion
from halfweight.engine.options import Options
from halfweight.engine.prompts import ConversationPrompt, Prompt, as_batch, checked_token_ids
from halfweight.engine.submission import Submission
from halfweight.engine.text_stream import TextRules
from halfweight.engine.token_filter import TokenFilter
from halfweight.errors import InvalidArgument, naming_prompt
from halfweight.grammar.spec import GrammarSpec
from halfweight.outputs import RequestOutput
from halfweight.sampling_params import SamplingParams, native_params, read_defaults
from halfweight.tokenizer import Message, Tokenizer, end_token_ids, find_tokenizer, require
from halfweight.vocabulary.interface import Vocabulary
from halfweight.vocabulary.long_text import LengthLimit

if TYPE_CHECKING:
    from halfweight.chat import Chat

Params = SamplingParams | Sequence[SamplingParams] | None
"""One set of sampling parameters for all prompts, or one for each. None means the checkpoint's defaults."""
Batch = list[tuple[Mapping[str, Any], SamplingParams]]

NativeEngine = TypeVar("NativeEngine", _native.Engine, _native.EngineLoop)

_log = logging.getLogger("halfweight")


class BaseLLM(abc.ABC, Generic[NativeEngine]):
    """A model loaded on one device."""

    _engine_type: type[NativeEngine]
    _compact_logprobs: ClassVar[bool]

    def __init__(self, model: hub.Location | _native.SyntheticModel, **options: Any) -> None:
        """Loads a checkpoint folder, a Hub id or generated weights. The class `Options` lists the options."""
        self.options = chosen = Options.of(**options)
        source = hub.model_folder(model, chosen.revision) if isinstance(model, str | os.PathLike) else model
        folder = source if isinstance(source, Path) else None
        other = chosen.tokenizer_of(model)
        self._tokenizer = find_tokenizer(folder, other and hub.tokenizer_folder(other, chosen.tokenizer_revision))
        self.sampling_defaults = read_defaults(folder) if folder and chosen.generation_config == "auto" else {}
        """The keywords of `SamplingParams` that the checkpoint's generation_config.json sets."""
        token_count = self._tokenizer.token_count if self._tokenizer else 0
        with progress_bars() as progress:
            self._engine: NativeEngine = self._engine_type(source, chosen.native(), token_count, progress)
        self._request_ids = itertools.count()
        self._seeds = None if chosen.seed is None else random.Random(chosen.seed)

        self.info: _native.EngineInfo = self._engine.info
        """What the engine settled on: device, type, context length and memory."""
        for notice in self.info.notices:
            _log.warning("%s", notice)
        self._end_token_ids = end_token_ids(self._tokenizer, self.info)
        self._set_up(self._tokenizer.vocabulary if self._tokenizer else None)

    @abc.abstractmethod
    def _set_up(self, vocabulary: Vocabulary | None) -> None:
        """Called at the end of `__init__`, to create what only the subclass needs."""

    def get_tokenizer(self) -> Tokenizer:
        """Raises `InvalidArgument` if the model has no tokenizer."""
        return require(self._tokenizer)

    @functools.cached_property
    def chat_format(self) -> "Chat":
        """Prepares conversations with the model's template and parsers, for `chat_prompt` and for the server."""
        from halfweight.chat import Chat  # It imports Jinja, which only chats need.

        options = self.options
        return Chat(self.get_tokenizer(), options.chat_template, options.tool_call_parser, options.reasoning_parser)

    def get_default_sampling_params(self) -> SamplingParams:
        """The parameters that apply when a call gives none."""
        return SamplingParams(**self.sampling_defaults)

    def chat_prompt(
        self,
        messages: Sequence[Message],
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """A conversation as a prompt, with the keys "prompt" and "prompt_token_ids". Any thread may call it."""
        prepared = self.chat_format.prepare(
            messages,
            template=chat_template,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables=chat_template_kwargs,
        )
        return ConversationPrompt(prepared)

    def _batch(self, prompts: Prompt | Sequence[Prompt], sampling_params: Params) -> Batch:
        batch = as_batch(prompts)
        return [
            (prompt, prompt.prepared.sampling_params(params) if isinstance(prompt, ConversationPrompt) else params)
            for prompt, params in zip(batch, self._for_each(len(batch), sampling_params), strict=True)
        ]

    def _for_each(self, count: int, sampling_params: Params) -> Sequence[SamplingParams]:
        if sampling_params is None or isinstance(sampling_params, SamplingParams):
            return [sampling_params or self.get_default_sampling_params()] * count
        if not isinstance(sampling_params, Sequence) or not all(isinstance(p, SamplingParams) for p in sampling_params):
            raise InvalidArgument(f"sampling_params is {sampling_params!r:.60}: give SamplingParams(...) or a list")
        if len(sampling_params) != count:
            raise InvalidArgument(
                f"there are {count} prompts and {len(sampling_params)} sampling_params: give one, or one for each"
            )
        return sampling_params

    def _prepare(self, batch: Batch, client: Hashable = None, is_cancelled: Callable[[], bool] = bool) -> Submission:
        """Tokenizes and checks, without touching the engine or compiling a grammar. Any thread may call it."""
        submission = Submission()
        # The prompts of a batch usually share their parameters, which can be large.
        shared: SamplingParams | None = None
        for number, (prompt, params) in enumerate(batch):
            if is_cancelled():
                break
            with naming_prompt(number, len(batch)):
                if params is not shared:
                    shared, native = params, native_params(params, self._end_token_ids)
                    needs_seed = native.seed is None
                    grammar = GrammarSpec.of(params.structured_outputs, client) if params.structured_outputs else None
                    rules = self._text_rules(params)
                    vocab_size = self.info.vocab_size
                    token_filter = TokenFilter(params, self._tokenizer, vocab_size) if params.filters_tokens else None
                if self._seeds and needs_seed:
                    native.seed = self._seeds.getrandbits(64)
                result = self._new_result(prompt, self._most_kept(params))
                request = _native.Request(result.prompt_token_ids, native, params.n)
                _native.check_request(fill(request, cache_salt=prompt.get("cache_salt")), self.info)
            completions = [Completion(result, number, params, rules, self._compact_logprobs) for _ in range(params.n)]
            submission.include(result, request, grammar, completions)
            if token_filter:
                submission.filters[number] = token_filter
        return submission

    def _text_rules(self, params: SamplingParams) -> TextRules | None:
        """How the completions' tokens become text, or None if no text is wanted."""
        if params.stop_strings or (params.detokenize and self._tokenizer):
            return TextRules(self.get_tokenizer(), params)
        return None

    def _most_kept(self, params: SamplingParams) -> int | None:
        if params.truncate_prompt_tokens == -1:
            return max(1, self.info.max_model_len - (params.max_tokens or 1))
        return params.truncate_prompt_tokens

    def _new_result(self, prompt: Mapping[str, Any], keep: int | None) -> RequestOutput:
        for key in ("multi_modal_data", "prompt_embeds"):
            if prompt.get(key) is not None and len(prompt[key]):
                raise InvalidArgument(f"the prompt has {key}, but halfweight reads only text and tokens: leave it out")
        text = prompt.get("prompt")
        if "prompt_token_ids" in prompt:
            token_ids = checked_token_ids(prompt["prompt_token_ids"])
            if keep and keep < len(token_ids):
                text, token_ids = None, token_ids[-keep:]
        elif isinstance(text, str) and keep:
            text, token_ids = self.get_tokenizer().encode_prompt(text, LengthLimit(keep, keep))
        elif isinstance(text, str):
            token_ids = self.get_tokenizer().encode(text)
        else:
            given = prompt.get("prompt", prompt)
            raise InvalidArgument(f"{given!r:.60} is not a prompt: give a string or a list of token ids")
        return RequestOutput(str(next(self._request_ids)), text, token_ids)
