"""What `LLM` and `AsyncLLM` share: loading, the tokenizer, and the way from prompts to the engine's requests."""

import abc
import itertools
import logging
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Generic, Literal, TypeVar

from halfweight import _native, hub
from halfweight.convert import fill
from halfweight.errors import InvalidArgument, naming_prompt
from halfweight.generation import Generation
from halfweight.grammar import GrammarCompiler
from halfweight.min_tokens import MinTokens
from halfweight.outputs import RequestOutput
from halfweight.progress import progress_bars
from halfweight.sampling_params import SamplingParams, native_params
from halfweight.tokenizer import Message, Tokenizer, find_tokenizer, require

Prompt = str | Mapping[str, Any]
"""Text, `{"prompt": text}` or `{"prompt_token_ids": ids}`."""

NativeEngine = TypeVar("NativeEngine", _native.Engine, _native.EngineLoop)

_log = logging.getLogger("halfweight")


class BaseLLM(abc.ABC, Generic[NativeEngine]):
    """A model loaded on one device."""

    _engine_type: type[NativeEngine]

    def __init__(
        self,
        model: hub.Location | _native.SyntheticModel,
        *,
        tokenizer: hub.Location | None = None,
        device: Literal["auto", "cpu", "cuda"] = "auto",
        format: Literal["auto", "bitmap", "three-layer", "dense"] = "auto",
        values: Literal["exact", "int8"] = "exact",
        dtype: Literal["auto", "bfloat16", "float16"] = "auto",
        max_model_len: int | None = None,
        kv_cache_tokens: int | None = None,
        gpu_memory_utilization: float | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        max_mixed_tokens: int | None = None,
        enable_prefix_caching: bool | None = None,
        num_speculative_tokens: int | None = None,
    ) -> None:
        """Loads a checkpoint folder, a Hub id or generated weights. None leaves an option to the engine."""
        options = fill(
            _native.EngineOptions(),
            device=device,
            format=format,
            values=values,
            dtype=dtype,
            max_model_len=max_model_len,
            kv_cache_tokens=kv_cache_tokens,
            gpu_memory_utilization=gpu_memory_utilization,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            max_mixed_tokens=max_mixed_tokens,
            enable_prefix_caching=enable_prefix_caching,
            num_speculative_tokens=num_speculative_tokens,
        )
        source = model if isinstance(model, _native.SyntheticModel) else hub.model_folder(model)
        self._tokenizer = find_tokenizer(None if isinstance(source, _native.SyntheticModel) else source, tokenizer)
        token_count = self._tokenizer.token_count if self._tokenizer else 0
        with progress_bars() as progress:
            self._engine: NativeEngine = self._engine_type(source, options, token_count, progress)
        self._request_ids = itertools.count()

        self.info: _native.EngineInfo = self._engine.info
        """What the engine settled on: device, type, context length and memory."""
        for notice in self.info.notices:
            _log.warning("%s", notice)
        eos = self._tokenizer.eos_token_id if self._tokenizer else None
        self._eos_token_id = eos if eos is not None and eos < self.info.vocab_size else None
        self._ends = [token for token in (self._eos_token_id, *self.info.eos_token_ids) if token is not None]
        self._grammars = GrammarCompiler(self._tokenizer, self._ends)
        self._set_up()

    @abc.abstractmethod
    def _set_up(self) -> None:
        """The rest of `__init__`, whose long signature is thus written once."""

    def get_tokenizer(self) -> Tokenizer:
        """Raises `InvalidArgument` if the model has none."""
        return require(self._tokenizer)

    def chat_prompt(
        self,
        messages: Sequence[Message],
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """A conversation as a prompt, with the keys "prompt" and "prompt_token_ids". Any thread may call it."""
        variables = {"add_generation_prompt": add_generation_prompt, "tools": tools, **(chat_template_kwargs or {})}
        text, token_ids = self.get_tokenizer().encode_chat(messages, chat_template=chat_template, **variables)
        return {"prompt": text, "prompt_token_ids": token_ids}

    def _prepare(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: SamplingParams | Sequence[SamplingParams] | None
    ) -> Generation:
        """Tokenizes, compiles and checks, without touching the engine. Any thread may call it."""
        batch = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        if sampling_params is None or isinstance(sampling_params, SamplingParams):
            sampling_params = [sampling_params or SamplingParams()] * len(batch)
        if not isinstance(sampling_params, Sequence) or not all(isinstance(p, SamplingParams) for p in sampling_params):
            raise InvalidArgument(f"sampling_params is {sampling_params!r:.60}: give SamplingParams(...) or a list")
        if len(sampling_params) != len(batch):
            raise InvalidArgument(
                f"there are {len(batch)} prompts and {len(sampling_params)} sampling_params: give one, or one for each"
            )
        generation = Generation(self._tokenizer)
        for number, (prompt, params) in enumerate(zip(batch, sampling_params, strict=True)):
            with naming_prompt(number, len(batch)):
                result = self._new_result(prompt)
                native = native_params(params, self._eos_token_id)
                if minimum := MinTokens.of(params, self._ends, self.info.token_count):
                    native.constrained = True
                request = _native.Request(result.prompt_token_ids, native, params.n)
                _native.check_request(request, self.info)
                grammar = self._grammars.compile(params.structured_outputs) if params.structured_outputs else None
                generation.include(result, params, request, grammar or minimum)
        return generation

    def _new_result(self, prompt: Prompt) -> RequestOutput:
        fields = prompt if isinstance(prompt, Mapping) else {"prompt": prompt}
        text = fields.get("prompt")
        if "prompt_token_ids" in fields:
            token_ids = _token_ids(fields["prompt_token_ids"])
        elif isinstance(text, str):
            token_ids = self.get_tokenizer().encode(text)
        else:
            raise InvalidArgument(f'{prompt!r:.60} is not a prompt: give a string or {{"prompt_token_ids": [...]}}')
        return RequestOutput(str(next(self._request_ids)), text, token_ids)


def _token_ids(values: Any) -> list[int]:
    """The values as integers that fit the engine's type. The engine checks them against the vocabulary."""
    try:
        token_ids = [operator.index(value) for value in values]
    except TypeError:
        raise InvalidArgument(f"prompt_token_ids is {values!r:.60}: give a list of integers") from None
    if abs(largest := max(token_ids, key=abs, default=0)) >= 2**31:
        raise InvalidArgument(f"token id {largest} is outside the vocabulary: use the model's own tokenizer")
    return token_ids
