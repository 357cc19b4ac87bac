"""Results, in vLLM's shapes, and the pieces in which they are streamed."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(slots=True)
class Logprob:
    """A log-probability under the model, before penalties and temperature. The likeliest token has rank 1."""

    logprob: float
    rank: int
    decoded_token: str | None


@dataclass
class CompletionOutput:
    """One of a prompt's `n` completions."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: Sequence[dict[int, Logprob]] | None = None
    finish_reason: str | None = None
    """Why it ended: "stop", "length", "error", or "abort" if its stream was cancelled."""
    stop_reason: int | str | None = None
    """The stop string or the member of `stop_token_ids` that ended it."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """A prompt and its completions."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: Sequence[dict[int, Logprob] | None] | None = None
    """One entry for each prompt token; the first is None."""
    outputs: list[CompletionOutput] = field(default_factory=list)
    num_cached_tokens: int = 0
    """The prompt tokens that the first completion found in the prefix cache."""

    @property
    def finished(self) -> bool:
        return all(output.finished() for output in self.outputs)

    def snapshot(self) -> "RequestOutput":
        """A copy that later tokens leave as it is."""
        outputs = [replace(o, token_ids=o.token_ids.copy(), logprobs=copy.copy(o.logprobs)) for o in self.outputs]
        return replace(self, outputs=outputs)


@dataclass(slots=True)
class Delta:
    """What is new in one completion: one token, or several if the reader is slower than the engine.

    The deltas of a completion add up to its `CompletionOutput`. Only one with a `finish_reason` can lack tokens.
    """

    prompt_index: int
    index: int
    """Which of the prompt's `n` completions."""
    text: str
    """May be empty, since an incomplete character, or text that may start a stop string, is held back."""
    token_ids: list[int]
    logprobs: Sequence[dict[int, Logprob]] | None = None
    """One for each of `token_ids`, if asked for: the chosen token first, then the likeliest."""
    prompt_logprobs: Sequence[dict[int, Logprob] | None] | None = None
    """If asked for, in the first delta of each completion: all of `RequestOutput.prompt_logprobs`."""
    num_cached_tokens: int = 0
    """The prompt tokens that this completion found in the prefix cache. The same in each of its deltas."""
    finish_reason: str | None = None
    """In the last delta: "stop", "length" or "error"."""
    stop_reason: int | str | None = None
    error: str | None = None
    """The cause, with the `finish_reason` "error"."""
    is_invalid_argument: bool = False
    """The error lies in the request, as when its grammar is too slow. Sending it again would not help."""

    def absorb(self, later: "Delta") -> None:
        """Merges the next delta of the same completion into this one."""
        self.text += later.text
        self.token_ids += later.token_ids
        if self.logprobs is not None:
            self.logprobs = extended(self.logprobs, later.logprobs)
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason
        self.error, self.is_invalid_argument = later.error, later.is_invalid_argument


def extended(positions: Any, more: Any) -> Any:
    """Appends log-probabilities. A list grows in place; a `Logprobs` view is replaced by a longer one."""
    positions += more
    return positions
