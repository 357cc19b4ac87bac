"""Builds the result of one engine request from what each step reports."""

from halfweight import _native
from halfweight.outputs import CompletionOutput, Delta, Logprob, RequestOutput
from halfweight.sampling_params import SamplingParams
from halfweight.text_stream import Detokenizer, StopScanner
from halfweight.tokenizer import Tokenizer, require


class Completion:
    """Adds a `CompletionOutput` to `request` and fills it."""

    def __init__(
        self, request: RequestOutput, prompt_index: int, params: SamplingParams, tokenizer: Tokenizer | None
    ) -> None:
        self._request = request
        self._prompt_index = prompt_index
        self._params = params
        self._tokenizer = tokenizer if params.detokenize else None
        if params.stop_strings:
            self._tokenizer = require(tokenizer)
        self._detokenizer = (
            Detokenizer(self._tokenizer, skip_special_tokens=params.skip_special_tokens) if self._tokenizer else None
        )
        self._scanner = StopScanner(params.stop_strings, include_stop=params.include_stop_str_in_output)
        self._cached_tokens = 0
        self._has_reported = False
        self.output = CompletionOutput(index=len(request.outputs))
        if params.logprobs is not None:
            self.output.logprobs, self.output.cumulative_logprob = [], 0.0
        request.outputs.append(self.output)

    def update(self, step: _native.Output) -> Delta | None:
        """Takes in what is new. None: that was only log-probabilities of the prompt."""
        if self._request.prompt_logprobs is not None:
            self._request.prompt_logprobs.extend(map(self._by_token, step.prompt_logprobs))
        tokens, reason = step.tokens, step.finish_reason
        ended = reason is not _native.FinishReason.none
        if not tokens and not ended:
            return None
        output = self.output
        if not self._has_reported:
            self._cached_tokens = step.cached_tokens
            if output.index == 0:
                self._request.num_cached_tokens = self._cached_tokens

        text = ""
        stop_position = len(tokens) - 1 if reason is _native.FinishReason.stop else None
        for position, token in enumerate(tokens):
            if position == stop_position and token in (self._params.stop_token_ids or []):
                output.stop_reason = token
            if self._detokenizer and (position != stop_position or self._params.include_stop_str_in_output):
                may_stop = len(output.token_ids) + position >= self._params.min_tokens
                text += self._scanner.add(self._detokenizer.add(token), may_stop=may_stop)
            if self._scanner.found is not None:
                tokens = tokens[: position + 1]
                break
        if ended and self._detokenizer:
            text += self._scanner.add(self._detokenizer.finish()) + self._scanner.finish()

        if self._scanner.found is not None:
            output.stop_reason = self._scanner.found
            self.finish("stop")
        elif ended:
            self.finish(reason.name)
        logprobs = None if output.logprobs is None else list(map(self._by_token, step.logprobs[: len(tokens)]))
        return self._report(text, tokens, logprobs, step.error if output.finish_reason == "error" else None)

    def finish(self, reason: str) -> None:
        self.output.finish_reason = reason

    def fail(self, cause: str) -> Delta:
        self.finish("error")
        return self._report("", [], None if self.output.logprobs is None else [], cause)

    def _report(
        self, text: str, tokens: list[int], logprobs: list[dict[int, Logprob]] | None, error: str | None
    ) -> Delta:
        output = self.output
        output.text += text
        output.token_ids += tokens
        if logprobs and output.logprobs is not None:
            output.logprobs += logprobs
            chosen = (position[token].logprob for token, position in zip(tokens, logprobs, strict=True))
            output.cumulative_logprob = sum(chosen, output.cumulative_logprob or 0.0)
        prompt_logprobs = None if self._has_reported else self._request.prompt_logprobs
        self._has_reported = True
        return Delta(
            prompt_index=self._prompt_index,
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

    def _by_token(self, position: _native.PositionLogprobs) -> dict[int, Logprob]:
        tokenizer = self._tokenizer
        return {
            token: Logprob(logprob, rank, tokenizer.piece(token) if tokenizer else None)
            for token, logprob, rank in position.entries()
        }
