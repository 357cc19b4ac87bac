"""The results of `LLM.generate`, in vLLM's shapes."""

from dataclasses import dataclass, field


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
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: str | None = None
    """Why it ended: "stop", "length" or "error"."""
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
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    """One entry for each prompt token; the first is None."""
    outputs: list[CompletionOutput] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        return all(output.finished() for output in self.outputs)
