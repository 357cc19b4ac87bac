"""Reads a request to `/v1/completions`, and builds its response."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from halfweight.engine.text_stream import Detokenizer
from halfweight.outputs import Delta, Logprob, RequestOutput
from halfweight.server import limits
from halfweight.server.fields import Fields
from halfweight.server.job import IGNORED, UNSUPPORTED, Echo, Job, are_token_ids, read_job
from halfweight.server.json_pieces import array
from halfweight.server.model import ServedModel
from halfweight.server.response_builder import ResponseBuilder, by_rank, finite

_DEFAULT_MAX_TOKENS = 16


def read_completion(fields: Fields, model: ServedModel) -> Job:
    echo = fields.get("echo", bool, False)
    job = read_job(fields, model, default_tokens=_DEFAULT_MAX_TOKENS, may_score=echo)
    params = job.params
    params.logprobs = fields.integer("logprobs", 0, limits.TOP_LOGPROBS)
    if echo and params.logprobs is not None:
        params.prompt_logprobs = max(params.logprobs, params.prompt_logprobs or 0)
    add_special_tokens = fields.get("add_special_tokens", bool, True)
    prompts = _prompts(fields, params.n)
    fields.refuse_rest(IGNORED, {**UNSUPPORTED, "suffix": ""})

    for prompt in prompts:
        if isinstance(prompt, str):
            with job.refusing_length("prompt"):
                text, token_ids = model.tokenizer.encode_prompt(
                    prompt, job.limit, add_special_tokens=add_special_tokens
                )
            job.add_prompt(text, token_ids, "prompt")
        else:
            job.add_prompt(None, prompt, "prompt")
    if echo:
        job.echoes = [_echo(prompt, model, with_offsets=params.logprobs is not None) for prompt in job.prompts]
    return job


def _prompts(fields: Fields, n: int) -> list[str | list[int]]:
    prompt = fields.any("prompt")
    is_batch = isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], str | list)
    prompts: list[Any] = prompt if is_batch else [prompt]
    if len(prompts) * n > limits.CHOICES:
        fields.refuse("prompt", f"prompts times n may be {limits.CHOICES:,} at most, so split the batch")
    if not all(isinstance(p, str) or (isinstance(p, list) and are_token_ids(p)) for p in prompts):
        fields.refuse("prompt", "give a string or a list of token ids, or a list of those")
    return prompts


def _echo(prompt: dict[str, Any], model: ServedModel, *, with_offsets: bool) -> Echo:
    """Prepares a prompt's echo while the request is read, since doing so later would block the event loop."""
    text, token_ids = prompt["prompt"], prompt["prompt_token_ids"]
    if text is None:
        text = model.decode(token_ids, "prompt")
    if not with_offsets:
        return Echo(text, [])
    detokenizer = Detokenizer(model.tokenizer, skip_special_tokens=False)
    *starts, length = itertools.accumulate((len(detokenizer.add(token)) for token in token_ids), initial=0)
    # A tokenizer may begin with what the text lacks: a start token, or a space.
    return Echo(text, [max(0, start + len(text) - length) for start in starts])


class CompletionResponseBuilder(ResponseBuilder):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, job: Job, results: Sequence[RequestOutput], model: ServedModel) -> None:
        super().__init__(job, results, model)
        self._cursors: dict[int, tuple[Detokenizer, int]] = {}  # Where each choice's next token starts in its text.

    def _content(self, index: int, delta: Delta, *, first: bool) -> dict[str, Any] | None:
        echo = self._job.echoes[delta.prompt_index] if first and self._job.echoes else None
        text = echo.text + delta.text if echo else delta.text
        if not (text or self._must_send(delta)):
            return None
        return {
            "text": text,
            "logprobs": None if self._job.params.logprobs is None else self._logprobs(index, delta, echo),
        }

    def _logprobs(self, index: int, delta: Delta, echo: Echo | None) -> dict[str, Any]:
        if index not in self._cursors:
            detokenizer = Detokenizer(self._tokenizer, skip_special_tokens=self._job.params.skip_special_tokens)
            self._cursors[index] = detokenizer, len(echo.text) if echo else 0
        tokens = self._results[delta.prompt_index].prompt_token_ids + delta.token_ids if echo else delta.token_ids

        def positions() -> Iterator[dict[int, Logprob] | None]:
            return itertools.chain((echo and delta.prompt_logprobs) or (), delta.logprobs or ())

        columns = {
            "tokens": map(self._token, tokens),
            "token_logprobs": (finite(p[token]) if p else None for token, p in zip(tokens, positions(), strict=True)),
            "top_logprobs": (self._top(position) if position else None for position in positions()),
            "text_offset": itertools.chain(echo.offsets if echo else (), self._offsets(index, delta.token_ids)),
        }
        return {name: array(column, len(tokens)) for name, column in columns.items()}

    def _offsets(self, index: int, token_ids: Sequence[int]) -> Iterator[int]:
        """Where each token starts in the choice's text."""
        for token in token_ids:
            detokenizer, start = self._cursors[index]
            self._cursors[index] = detokenizer, start + len(detokenizer.add(token))
            yield start

    def _top(self, position: dict[int, Logprob]) -> dict[str, float]:
        """Two tokens can have one text, as "a" and SentencePiece's byte for it do. The likelier is kept."""
        top: dict[str, float] = {}
        for token, logprob in by_rank(position):
            top.setdefault(self._token(token), finite(logprob))
        return top
