"""Blocking generation, with vLLM's names."""

import functools
import queue
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar, cast

from halfweight import _native
from halfweight.base.progress import progress_bars
from halfweight.engine.base_llm import BaseLLM, Params
from halfweight.engine.output_processor import OutputProcessor
from halfweight.engine.prompts import Prompt
from halfweight.engine.start_order import Job, start_order
from halfweight.engine.submission import Submission
from halfweight.errors import Error, InvalidArgument, naming_prompt
from halfweight.grammar.pool import GrammarPool
from halfweight.grammar.supervisor import Compiled, Masks
from halfweight.outputs import Delta, RequestOutput
from halfweight.sampling_params import SamplingParams
from halfweight.tokenizer import Message
from halfweight.vocabulary.interface import Vocabulary

Result = TypeVar("Result")

_INTERRUPTED = "the step was interrupted; submit it again"

TextCallback = Callable[[int, int, str], object]
"""Called with the number of the prompt, the index of its completion and the new text."""


class Stream:
    """The `Delta`s of one submission. Each completion's last has a `finish_reason`. The model runs as they are read.

    What is unfinished is cancelled when the `with` block ends, when the stream is dropped, or on `cancel()`.
    """

    def __init__(self, llm: "LLM", submission: Submission) -> None:
        self._llm = llm
        self._submission = submission
        # Cancels the submission when this stream is dropped. Unlike `__del__`, a C callback is safe from Ctrl-C.
        submission.watcher = weakref.ref(self, functools.partial(llm._abandoned.__setitem__, submission))
        self.results = submission.results
        """One result for each prompt. It starts with `prompt_token_ids`, and grows as soon as tokens arrive."""

    def cancel(self) -> None:
        # Another thread may be using the engine, so this only leaves a note, which `LLM._clean_up` acts on.
        self._llm._abandoned[self._submission] = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        while (delta := self._llm._exclusively(self._read_or_step)) is None:
            pass
        return delta

    def _read_or_step(self) -> Delta | None:
        if self._submission.unread:
            return self._submission.read()
        if not self._submission.unfinished:
            raise StopIteration
        self._llm._step()
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class LLM(BaseLLM[_native.Engine]):
    """A model that runs on the caller's thread, so that the same calls make the same batches. Threads take turns."""

    _engine_type = _native.Engine
    _compact_logprobs = False

    def _set_up(self, vocabulary: Vocabulary | None) -> None:
        self._lock = threading.RLock()
        self._is_busy = False
        self._masks: queue.SimpleQueue[Masks] = queue.SimpleQueue()
        self._grammars = GrammarPool(vocabulary, self._end_token_ids, self._masks.put)
        self._processor = OutputProcessor(self._engine, self._grammars)
        weakref.finalize(self, self._grammars.close)
        # Ctrl-C can cut any clean-up short. So what would have to be cleaned up is noted before the work begins, and
        # `_clean_up` runs both at the end of each `_exclusively` call and at the start of the next.
        self._abandoned: dict[Submission, object] = {}
        self._step_failure: object = None

    def stats(self) -> _native.EngineStats:
        """Counts since the model was loaded: `attention_heads`, and the `softmax_fallbacks` among them."""
        with self._lock:
            return self._engine.stats()

    def metrics(self) -> _native.EngineMetrics:
        """The queue, the KV cache and the token counts."""
        with self._lock:
            return self._engine.metrics() if self._is_busy else self._exclusively(self._engine.metrics)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = False,
        on_text: TextCallback | None = None,
        lora_request: None = None,
    ) -> list[RequestOutput]:
        """Completes the prompts as one batch, with one set of parameters for all or one for each.

        `use_tqdm` shows a progress bar on a terminal. The pieces that `on_text` gets add up to each completion's text.
        """
        if lora_request is not None:
            raise InvalidArgument("lora_request is not supported: merge the adapter into the weights, and load those")
        submission = self._compiled(prompts, sampling_params)
        if on_text is None:  # Whoever watches the text expects it in order.
            self._shorten_tail(submission, self._for_each(len(submission.results), sampling_params))
        total = len(submission.unfinished)

        def run() -> None:
            self._abandoned[submission] = None  # Cancels whatever is unfinished when `run` ends.
            self._start(submission)
            while submission.unfinished:
                progress("Generating", total - len(submission.unfinished), total)
                self._step()
                while submission.unread:
                    delta = submission.read()
                    if delta.text and on_text:
                        on_text(delta.prompt_index, delta.index, delta.text)

        with progress_bars(enabled=use_tqdm) as progress:
            self._exclusively(run)
        return submission.checked_results()

    def stream(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
    ) -> Stream:
        """Queues what `generate` would run, or raises `InvalidArgument`. Streams that are open together share steps."""
        submission = self._compiled(prompts, sampling_params)
        stream = Stream(self, submission)
        try:
            self._exclusively(lambda: self._start(submission))
        except BaseException:  # The traceback keeps the stream alive, so dropping it would not cancel it.
            self._abandoned[submission] = None
            raise
        return stream

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        use_tqdm: bool = False,
        on_text: TextCallback | None = None,
        lora_request: None = None,
    ) -> list[RequestOutput]:
        """Replies to a conversation, or to each of a list of them, through the model's chat template.

        vLLM's `chat_template_content_format` has no effect: a template always gets a message's content as text.
        """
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
                    continue_final_message=continue_final_message,
                    tools=tools,
                    chat_template_kwargs=chat_template_kwargs,
                )
            prompts.append(prompt)
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm, on_text=on_text, lora_request=lora_request)

    def _compiled(self, prompts: Prompt | Sequence[Prompt], sampling_params: Params) -> Submission:
        submission = self._prepare(self._batch(prompts, sampling_params))
        if grammars := submission.distinct_grammars():
            answer: queue.SimpleQueue[Compiled] = queue.SimpleQueue()
            cancel = self._grammars.compile(grammars, answer.put)
            try:
                submission.set_first_masks(answer.get())
            finally:
                cancel()
        return submission

    def _shorten_tail(self, submission: Submission, params: Sequence[SamplingParams]) -> None:
        info = self.info
        jobs = [
            Job(result.prompt_token_ids, min(each.max_tokens or info.max_model_len, info.max_model_len), each.n)
            for result, each in zip(submission.results, params, strict=True)
        ]
        submission.reorder(start_order(jobs, info.max_num_seqs, info.kv_cache_tokens))

    def _exclusively(self, work: Callable[[], Result]) -> Result:
        """Runs `work` while no other thread uses the engine. A nested call, as from `on_text`, is refused."""
        with self._lock:
            if self._is_busy:
                raise InvalidArgument("the LLM was called from its own on_text: call it after generate or chat returns")
            try:
                self._is_busy = True
                self._clean_up()
                return work()
            finally:
                self._is_busy = False
                self._clean_up()

    def _clean_up(self) -> None:
        for submission in list(self._abandoned):
            self._processor.cancel(submission)
            del self._abandoned[submission]
        if self._step_failure is not None:  # Outputs may be lost, and an open stream would wait for them forever.
            self._processor.fail_all(self._step_failure)
            self._step_failure = None

    def _start(self, submission: Submission) -> None:
        self._processor.start(submission)
        self._processor.fail(self._processor.allow(self._processor.first_masks(submission)))

    def _step(self) -> None:
        """Runs one engine step, and waits for its grammar masks, so that the next batch does not depend on timing."""
        self._step_failure = _INTERRUPTED
        try:
            waiting = {asked.request for asked in self._processor.deliver(self._engine.step())}
        except Error as error:
            self._step_failure = error
            raise
        while waiting:
            masks = self._masks.get()
            self._processor.fail(self._processor.allow(masks))
            waiting.difference_update(request for request, _ in masks)
        self._step_failure = None
