"""`/v1/completions`."""

import itertools
from collections.abc import Sequence
from typing import Any

from halfweight.outputs import Delta, Logprob, RequestOutput
from halfweight.server import limits
from halfweight.server.fields import Fields
from halfweight.server.job import HARMLESS, NEUTRAL, Job, are_token_ids, read_job
from halfweight.server.model import ServedModel
from halfweight.server.reply import Reply, by_rank, finite
from halfweight.text_stream import Detokenizer

_DEFAULT_MAX_TOKENS = 16


def read_completion(fields: Fields, model: ServedModel) -> Job:
    echo = fields.get("echo", bool, False)
    job = read_job(fields, model, default_tokens=_DEFAULT_MAX_TOKENS, may_score=echo)
    params, job.echo = job.params, echo
    params.logprobs = fields.integer("logprobs", 0, limits.TOP_LOGPROBS)
    if job.echo and params.logprobs is not None:
        params.prompt_logprobs = max(params.logprobs, params.prompt_logprobs or 0)
    add_special_tokens = fields.get("add_special_tokens", bool, True)
    prompts = _prompts(fields)
    if len(prompts) * params.n > limits.CHOICES:
        fields.refuse("prompt", f"prompts times n may be {limits.CHOICES:,} at most, so split the batch")
    fields.finish(HARMLESS, {**NEUTRAL, "suffix": ""})

    for prompt in prompts:
        if isinstance(prompt, str):
            job.check_text(model.tokenizer, "prompt", prompt)
            job.add_prompt(prompt, model.tokenizer.encode(prompt, add_special_tokens=add_special_tokens), "prompt")
        else:
            job.add_prompt(None, prompt, "prompt")
    return job


def _prompts(fields: Fields) -> list[str | list[int]]:
    prompt = fields.any("prompt")
    is_batch = isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], str | list)
    prompts: list[Any] = prompt if is_batch else [prompt]
    if not all(isinstance(p, str) or (isinstance(p, list) and are_token_ids(p)) for p in prompts):
        fields.refuse("prompt", "give a string or a list of token ids, or a list of those")
    return prompts


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, job: Job, results: Sequence[RequestOutput], model: ServedModel) -> None:
        super().__init__(job, results, model)
        self._cursors: dict[int, tuple[Detokenizer, int]] = {}  # Where each choice's next token starts in its text.

    def _content(self, index: int, delta: Delta, *, first: bool) -> dict[str, Any] | None:
        echoed = ""
        if first and self._job.echo:
            result = self._results[delta.prompt_index]
            echoed = self._tokenizer.decode(result.prompt_token_ids) if result.prompt is None else result.prompt
        if not (echoed or delta.text or self._is_news(delta)):
            return None
        logprobs = None if self._job.params.logprobs is None else self._logprobs(index, delta, echoed, first=first)
        return {"text": echoed + delta.text, "logprobs": logprobs}

    def _logprobs(self, index: int, delta: Delta, echoed: str, *, first: bool) -> dict[str, list[Any]]:
        if first:
            skip = self._job.params.skip_special_tokens
            self._cursors[index] = Detokenizer(self._tokenizer, skip_special_tokens=skip), len(echoed)
        detokenizer, start = self._cursors[index]
        *offsets, end = _offsets(detokenizer, delta.token_ids, start)
        self._cursors[index] = detokenizer, end

        tokens = delta.token_ids
        positions: list[dict[int, Logprob] | None] = [*(delta.logprobs or [])]
        if first and self._job.echo:
            prompt = self._results[delta.prompt_index].prompt_token_ids
            *before, length = _offsets(Detokenizer(self._tokenizer, skip_special_tokens=False), prompt, 0)
            # A tokenizer may begin with what the text lacks: a start token, or a space.
            offsets = [max(0, offset + len(echoed) - length) for offset in before] + offsets
            tokens, positions = prompt + tokens, [*(delta.prompt_logprobs or []), *positions]
        return {
            "tokens": list(map(self._token, tokens)),
            "token_logprobs": [finite(p[token]) if p else None for token, p in zip(tokens, positions, strict=True)],
            "top_logprobs": [self._top(position) if position else None for position in positions],
            "text_offset": offsets,
        }

    def _top(self, position: dict[int, Logprob]) -> dict[str, float]:
        """Two tokens can have one text, as "a" and SentencePiece's byte for it do. The likelier is kept."""
        top: dict[str, float] = {}
        for token, logprob in by_rank(position):
            top.setdefault(self._token(token), finite(logprob))
        return top


def _offsets(detokenizer: Detokenizer, token_ids: Sequence[int], start: int) -> list[int]:
    """Where each token's text starts, and where the last ends."""
    return list(itertools.accumulate((len(detokenizer.add(token)) for token in token_ids), initial=start))
