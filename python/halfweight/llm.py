"""Blocking generation, with vLLM's names."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, cast

from halfweight import _native
from halfweight.base_llm import BaseLLM, Prompt
from halfweight.errors import Error, InvalidArgument, naming_prompt
from halfweight.generation import Generation, Router
from halfweight.outputs import Delta, RequestOutput
from halfweight.progress import progress_bars
from halfweight.sampling_params import SamplingParams
from halfweight.tokenizer import Message

TextCallback = Callable[[int, int, str], object]
"""Called with the number of the prompt, the index of its completion and the new text."""


class Stream:
    """The `Delta`s of one submission. Each completion's last has a `finish_reason`. The model runs as they are read.

    What is unfinished is cancelled when the `with` block ends, when the stream is dropped, or on `cancel()`.
    """

    def __init__(self, llm: "LLM", generation: Generation) -> None:
        self._llm = llm
        self._generation = generation
        self._cancelled = False
        self.results = generation.results
        """One for each prompt. `prompt_token_ids` is there at once; the rest fills in, at or ahead of the deltas."""

    def cancel(self) -> None:
        # The engine may be in another thread's hands, and runs no step before the next turn has dropped these.
        if self._generation.unfinished and not self._cancelled:
            self._llm._cancelled.append(self._generation)
        self._cancelled = True

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        generation = self._generation
        while not generation.deltas:
            with self._llm._turn():
                if generation.deltas:
                    break
                if not generation.unfinished:
                    raise StopIteration
                self._llm._step()
        return generation.deltas.popleft()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        self.cancel()


class LLM(BaseLLM[_native.Engine]):
    """A model that runs on the caller's thread, so that the same calls make the same batches. Threads take turns."""

    _engine_type = _native.Engine

    def _set_up(self) -> None:
        self._lock = threading.RLock()
        self._generating = False
        self._router = Router(self._engine, _run_now)
        self._cancelled: collections.deque[Generation] = collections.deque()

    def stats(self) -> _native.EngineStats:
        """Counts since the model was loaded: `attention_heads`, and the `softmax_fallbacks` among them."""
        with self._lock:
            return self._engine.stats()

    def metrics(self) -> _native.EngineMetrics:
        """The queue, the KV cache and the token counts."""
        with self._lock:
            self._drop_cancelled()
            return self._engine.metrics()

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
        generation = self._prepare(prompts, sampling_params)
        total = generation.unfinished
        with self._turn(), progress_bars(enabled=use_tqdm) as progress:
            try:
                self._router.start(generation)
                while generation.unfinished:
                    progress("Generating", total - generation.unfinished, total)
                    self._step()
                    while generation.deltas:
                        delta = generation.deltas.popleft()
                        if delta.text and on_text:
                            on_text(delta.prompt_index, delta.index, delta.text)
            finally:
                self._router.cancel(generation)
        return generation.checked_results()

    def stream(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
    ) -> Stream:
        """Queues what `generate` would run, or raises `InvalidArgument`. Streams that are open together share steps."""
        generation = self._prepare(prompts, sampling_params)
        stream = Stream(self, generation)
        with self._turn():
            self._router.start(generation)
        return stream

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
        self.get_tokenizer()
        if isinstance(messages, str) or not isinstance(messages, Sequence):
            raise InvalidArgument(f'messages is {messages!r:.60}: give a list of {{"role": ..., "content": ...}}')
        is_batch = bool(messages) and isinstance(messages[0], list | tuple)
        conversations = cast("Sequence[Sequence[Message]]", messages if is_batch else [messages])
        prompts = []
        for number, conversation in enumerate(conversations):
            with naming_prompt(number, len(conversations)):
                prompt = self.chat_prompt(
                    conversation,
                    chat_template=chat_template,
                    add_generation_prompt=add_generation_prompt,
                    tools=tools,
                    chat_template_kwargs=chat_template_kwargs,
                )
            prompts.append(prompt)
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm, on_text=on_text)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Waits for other threads' calls. A call from within this thread's own could never have its turn."""
        with self._lock:
            if self._generating:
                raise InvalidArgument("the LLM was called from its own on_text: call it after generate or chat returns")
            try:
                self._generating = True
                self._drop_cancelled()
                yield
            finally:
                self._generating = False

    def _drop_cancelled(self) -> None:
        while self._cancelled:
            self._router.cancel(self._cancelled.popleft())

    def _step(self) -> None:
        try:
            self._router.deliver(self._engine.step())
        except BaseException as error:  # Outputs may be lost, and an open stream would wait for them forever.
            self._router.fail_all(error if isinstance(error, Error) else "the step was interrupted; submit it again")
            raise


def _run_now(work: Callable[[], None], on_error: Callable[[Exception], None]) -> None:
    try:
        work()
    except Error as error:
        on_error(error)
