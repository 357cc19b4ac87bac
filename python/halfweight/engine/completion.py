"""Builds the result of one engine request from what each step reports."""

from collections.abc import Sequence
from typing import Any

from halfweight import _native
from halfweight.engine.logprobs import LogprobTable
from halfweight.engine.text_stream import TextRules, TextStream
from halfweight.errors import InvalidArgument
from halfweight.outputs import CompletionOutput, Delta, RequestOutput, extended
from halfweight.sampling_params import SamplingParams


class Completion:
    """Adds a `CompletionOutput` to `request` and fills it.

    With `compact`, log-probabilities are kept as `Logprobs` views, which save memory, and otherwise as lists.
    """

    def __init__(
        self, request: RequestOutput, prompt_index: int, params: SamplingParams, rules: TextRules | None, compact: bool
    ) -> None:
        self.prompt_index = prompt_index
        self.output = CompletionOutput(index=len(request.outputs))
        self._request = request
        self._params = params
        self._compact = compact
        self._text = TextStream(rules) if rules else None
        self._cached_tokens = 0
        self._has_reported = False
        self._logprobs = self._prompt_logprobs = None
        tokenizer = rules.tokenizer if rules else None
        if params.logprobs is not None:
            self._logprobs = LogprobTable(tokenizer)
            self.output.logprobs, self.output.cumulative_logprob = self._from(self._logprobs, 0), 0.0
        if params.prompt_logprobs is not None and not request.outputs:
            self._prompt_logprobs = LogprobTable(tokenizer)
            self._prompt_logprobs.append(None)
            request.prompt_logprobs = self._from(self._prompt_logprobs, 0)
        request.outputs.append(self.output)

    def update(self, step: _native.Output) -> Delta | None:
        """Adds a step's output to the result. Returns None if it held only log-probabilities of the prompt."""
        if self._prompt_logprobs is not None and not self._has_reported:
            new, _ = self._record(self._prompt_logprobs, step.prompt_logprobs)
            self._request.prompt_logprobs = extended(self._request.prompt_logprobs, new)
        tokens, reason = step.tokens, step.finish_reason
        ended = reason is not _native.FinishReason.none
        if not tokens and not ended:
            return None
        output, stream = self.output, self._text
        if not self._has_reported:
            self._cached_tokens = step.cached_tokens
            if output.index == 0:
                self._request.num_cached_tokens = self._cached_tokens

        text = ""
        stop_position = len(tokens) - 1 if reason is _native.FinishReason.stop else None
        for position, token in enumerate(tokens):
            if position == stop_position and token in (self._params.stop_token_ids or []):
                output.stop_reason = token
            if stream and (position != stop_position or self._params.include_stop_str_in_output):
                text += stream.add(token, may_stop=len(output.token_ids) + position >= self._params.min_tokens)
                if stream.stop is not None:
                    tokens = tokens[: position + 1]
                    break
        if ended and stream:
            text += stream.flush()

        if stream and stream.stop is not None:
            output.finish_reason, output.stop_reason = "stop", stream.stop
        elif ended:
            output.finish_reason = reason.name
        positions = () if self._logprobs is None else step.logprobs[: len(tokens)]
        return self._report(text, tokens, positions, step.error if output.finish_reason == "error" else None)

    def fail(self, cause: object) -> Delta:
        self.output.finish_reason = "error"
        delta = self._report("", [], (), str(cause))
        delta.is_invalid_argument = isinstance(cause, InvalidArgument)
        return delta

    def _report(
        self, text: str, tokens: list[int], positions: Sequence[_native.PositionLogprobs], error: str | None
    ) -> Delta:
        output = self.output
        output.text += text
        output.token_ids += tokens
        logprobs = None
        if self._logprobs is not None:
            logprobs, output.cumulative_logprob = self._record(self._logprobs, positions, output.cumulative_logprob)
            output.logprobs = extended(output.logprobs, logprobs)
        prompt_logprobs = None if self._has_reported else self._request.prompt_logprobs
        self._has_reported = True
        return Delta(
            prompt_index=self.prompt_index,
            index=output.index,
            text=text,
            token_ids=tokens,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            num_cached_tokens=self._cached_tokens,
            finish_reason=output.finish_reason,
            stop_reason=output.stop_reason,
            error=error,
        )

    def _record(
        self, table: LogprobTable, positions: Sequence[_native.PositionLogprobs], total: float | None = None
    ) -> tuple[Any, float]:
        """Appends to `table`. Returns the new positions, and `total` plus the chosen tokens' log-probabilities."""
        start = len(table)
        total = sum(map(table.append, positions), total or 0.0)
        return self._from(table, start), total

    def _from(self, table: LogprobTable, start: int) -> Any:
        return table.view(start) if self._compact else list(table.view(start))
