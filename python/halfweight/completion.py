"""Builds the result of one engine request from what each step reports."""

from halfweight import _native
from halfweight.outputs import CompletionOutput, Logprob, RequestOutput
from halfweight.sampling_params import SamplingParams
from halfweight.text_stream import Detokenizer, StopScanner
from halfweight.tokenizer import Tokenizer, require


class Completion:
    """Adds a `CompletionOutput` to `request` and fills it."""

    def __init__(self, request: RequestOutput, params: SamplingParams, tokenizer: Tokenizer | None) -> None:
        self._request = request
        self._params = params
        self._tokenizer = tokenizer if params.detokenize else None
        if params.stop_strings:
            self._tokenizer = require(tokenizer)
        self._detokenizer = (
            Detokenizer(self._tokenizer, skip_special_tokens=params.skip_special_tokens) if self._tokenizer else None
        )
        self._scanner = StopScanner(params.stop_strings, include_stop=params.include_stop_str_in_output)
        self._pieces: list[str] = []
        self.output = CompletionOutput(index=len(request.outputs))
        if params.logprobs is not None:
            self.output.logprobs = []
        request.outputs.append(self.output)

    def update(self, step: _native.Output) -> str:
        """Takes in what is new, and returns the text that it releases."""
        if self._request.prompt_logprobs is not None:
            self._request.prompt_logprobs.extend(map(self._by_token, step.prompt_logprobs))

        text = ""
        tokens, logprobs = step.tokens, step.logprobs
        for position, token in enumerate(tokens):
            self.output.token_ids.append(token)
            if self.output.logprobs is not None:
                self.output.logprobs.append(self._by_token(logprobs[position]))
            is_stop_token = step.finish_reason == _native.FinishReason.stop and position == len(tokens) - 1
            if is_stop_token and token in (self._params.stop_token_ids or []):
                self.output.stop_reason = token
            if self._detokenizer and (not is_stop_token or self._params.include_stop_str_in_output):
                text += self._scanner.add(self._detokenizer.add(token))
            if self._scanner.found is not None:
                break

        ended = step.finish_reason != _native.FinishReason.none
        if ended and self._detokenizer:
            text += self._scanner.add(self._detokenizer.finish()) + self._scanner.finish()
        self._pieces.append(text)
        if self._scanner.found is not None:
            self.output.stop_reason = self._scanner.found
            self._finish("stop")
        elif ended:
            self._finish(step.finish_reason.name)
        return text

    def _finish(self, reason: str) -> None:
        output = self.output
        output.finish_reason = reason
        output.text = "".join(self._pieces)
        if output.logprobs is not None:
            chosen = zip(output.token_ids, output.logprobs, strict=True)
            output.cumulative_logprob = sum(logprobs[token].logprob for token, logprobs in chosen)

    def _by_token(self, position: _native.PositionLogprobs) -> dict[int, Logprob]:
        tokenizer = self._tokenizer
        return {
            token: Logprob(logprob, rank, tokenizer.piece(token) if tokenizer else None)
            for token, logprob, rank in position.entries()
        }
