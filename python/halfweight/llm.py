"""Offline generation, with vLLM's names."""

import contextlib
import itertools
import logging
import operator
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, cast

from halfweight import _native, hub
from halfweight.completion import Completion
from halfweight.convert import fill
from halfweight.errors import GenerationError, InvalidArgument
from halfweight.outputs import RequestOutput
from halfweight.progress import progress_bars
from halfweight.sampling_params import SamplingParams, native_params
from halfweight.tokenizer import Message, Tokenizer, find_tokenizer, require

Prompt = str | Mapping[str, Any]
"""Text, `{"prompt": text}` or `{"prompt_token_ids": ids}`."""

TextCallback = Callable[[int, int, str], object]
"""Called with the number of the prompt, the index of its completion and the new text."""

_log = logging.getLogger("halfweight")


class LLM:
    """A model loaded on one device. Calls from several threads take turns."""

    def __init__(
        self,
        model: hub.Location | _native.SyntheticModel,
        *,
        tokenizer: hub.Location | None = None,
        device: Literal["auto", "cpu", "cuda"] = "auto",
        format: Literal["auto", "bitmap", "three-layer", "dense"] = "auto",
        dtype: Literal["auto", "bfloat16", "float16"] = "auto",
        max_model_len: int | None = None,
        kv_cache_tokens: int | None = None,
        gpu_memory_utilization: float | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
    ) -> None:
        """Loads a checkpoint folder, a Hub id or generated weights. None leaves an option to the engine."""
        options = fill(
            _native.EngineOptions(),
            device=device,
            format=format,
            dtype=dtype,
            max_model_len=max_model_len,
            kv_cache_tokens=kv_cache_tokens,
            gpu_memory_utilization=gpu_memory_utilization,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
        )
        source = model if isinstance(model, _native.SyntheticModel) else hub.model_folder(model)
        self._tokenizer = find_tokenizer(None if isinstance(source, _native.SyntheticModel) else source, tokenizer)
        token_count = self._tokenizer.token_count if self._tokenizer else 0
        with progress_bars() as progress:
            self._engine = _native.Engine(source, options, token_count, progress)
        self._lock = threading.RLock()
        self._generating = False
        self._request_ids = itertools.count()

        self.info = self._engine.info
        """What the engine settled on: device, type, context length and memory."""
        for notice in self.info.notices:
            _log.warning("%s", notice)
        eos = self._tokenizer.eos_token_id if self._tokenizer else None
        self._eos_token_id = eos if eos is not None and eos < self.info.vocab_size else None

    def stats(self) -> _native.EngineStats:
        """Counts since the model was loaded: `attention_heads`, and the `softmax_fallbacks` among them."""
        with self._lock:
            return self._engine.stats()

    def get_tokenizer(self) -> Tokenizer:
        return require(self._tokenizer)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = False,
        on_text: TextCallback | None = None,
    ) -> list[RequestOutput]:
        """Completes the prompts as one batch, with one set of parameters for all or one for each.

        `use_tqdm` shows a progress bar on a terminal. The pieces that `on_text` gets add up to each completion's text.
        """
        batch = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        if sampling_params is None or isinstance(sampling_params, SamplingParams):
            sampling_params = [sampling_params or SamplingParams()] * len(batch)
        if not isinstance(sampling_params, Sequence) or not all(isinstance(p, SamplingParams) for p in sampling_params):
            raise InvalidArgument(f"sampling_params is {sampling_params!r:.60}: give SamplingParams(...) or a list")
        if len(sampling_params) != len(batch):
            raise InvalidArgument(
                f"there are {len(batch)} prompts and {len(sampling_params)} sampling_params: give one, or one for each"
            )
        results = []
        for number, prompt in enumerate(batch):
            with _naming_prompt(number, len(batch)):
                results.append(self._new_result(prompt))

        running: dict[int, tuple[int, Completion]] = {}
        with self._turn(), progress_bars(enabled=use_tqdm) as progress:
            try:
                for number, (result, params) in enumerate(zip(results, sampling_params, strict=True)):
                    if params.prompt_logprobs is not None:
                        result.prompt_logprobs = [None]
                    with _naming_prompt(number, len(batch)):
                        for index in range(params.n):
                            completion = Completion(result, params, self._tokenizer)
                            native = native_params(params, index, self._eos_token_id)
                            running[self._engine.add(result.prompt_token_ids, native)] = number, completion
                failures = self._run(running, on_text, progress)
            finally:
                for request in running:
                    self._engine.abort(request)
        if failures:
            number, cause = failures[0]
            raise GenerationError(_about_prompt(number, len(batch), cause), results)
        return results

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        use_tqdm: bool = False,
        on_text: TextCallback | None = None,
    ) -> list[RequestOutput]:
        """Replies to a conversation, or to each of a list of them, through the model's chat template."""
        tokenizer = self.get_tokenizer()
        if isinstance(messages, str) or not isinstance(messages, Sequence):
            raise InvalidArgument(f'messages is {messages!r:.60}: give a list of {{"role": ..., "content": ...}}')
        is_batch = bool(messages) and isinstance(messages[0], list | tuple)
        conversations = cast("Sequence[Sequence[Message]]", messages if is_batch else [messages])
        variables = {"add_generation_prompt": add_generation_prompt, "tools": tools, **(chat_template_kwargs or {})}
        prompts = []
        for number, conversation in enumerate(conversations):
            with _naming_prompt(number, len(conversations)):
                text, token_ids = tokenizer.encode_chat(conversation, chat_template=chat_template, **variables)
            prompts.append({"prompt": text, "prompt_token_ids": token_ids})
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm, on_text=on_text)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Waits for other threads' calls. A call from within this thread's own could never have its turn."""
        with self._lock:
            if self._generating:
                raise InvalidArgument("the LLM was called from its own on_text: call it after generate or chat returns")
            try:
                self._generating = True
                yield
            finally:
                self._generating = False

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

    def _run(
        self,
        running: dict[int, tuple[int, Completion]],
        on_text: TextCallback | None,
        progress: Callable[[str, int, int], None],
    ) -> list[tuple[int, str]]:
        """Steps until `running` is empty. Returns the number of each prompt that failed, with the cause."""
        failures = []
        total = len(running)
        while running:
            progress("Generating", total - len(running), total)
            for step in self._engine.step():
                number, completion = running[step.request]
                text = completion.update(step)
                if text and on_text:
                    on_text(number, completion.output.index, text)
                if completion.output.finish_reason == "error":
                    failures.append((number, step.error))
                if completion.output.finished():
                    self._engine.abort(step.request)  # The engine does not know of stop strings.
                    del running[step.request]
        return failures


def _about_prompt(number: int, count: int, cause: object) -> str:
    return f"{cause}" if count == 1 else f"prompt {number}: {cause}"


@contextlib.contextmanager
def _naming_prompt(number: int, count: int) -> Iterator[None]:
    try:
        yield
    except InvalidArgument as error:
        raise InvalidArgument(_about_prompt(number, count, error)) from error.__cause__


def _token_ids(values: Any) -> list[int]:
    """The values as integers that fit the engine's type. The engine checks them against the vocabulary."""
    try:
        token_ids = [operator.index(value) for value in values]
    except TypeError:
        raise InvalidArgument(f"prompt_token_ids is {values!r:.60}: give a list of integers") from None
    if abs(largest := max(token_ids, key=abs, default=0)) >= 2**31:
        raise InvalidArgument(f"token id {largest} is outside the vocabulary: use the model's own tokenizer")
    return token_ids
