"""The parts of a response that completions and chats share: the top-level fields, the usage and stream events."""

import abc
import itertools
import math
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from halfweight.outputs import Delta, Logprob, RequestOutput
from halfweight.server.job import Job
from halfweight.server.json_pieces import array, numbers, pieces, to_json
from halfweight.server.model import ServedModel

DONE = "data: [DONE]\n\n"
_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


def finite(logprob: Logprob) -> float:
    return logprob.logprob if math.isfinite(logprob.logprob) else _IMPOSSIBLE


def by_rank(position: Mapping[int, Logprob]) -> list[tuple[int, Logprob]]:
    return sorted(position.items(), key=lambda entry: entry[1].rank)


class ResponseBuilder(abc.ABC):
    """Builds one job's response: call `whole`, or for a stream `opening`, `chunk` for each delta, and `closing`.

    Long output is returned as a lazy iterator of text. Exhaust it before calling another method.
    """

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    prompt_in_envelope: ClassVar[bool] = False
    """Whether the one prompt's token ids and log-probabilities are at the top level too, as in vLLM's chat."""

    def __init__(self, job: Job, results: Sequence[RequestOutput], model: ServedModel) -> None:
        self._job, self._results, self._tokenizer = job, results, model.tokenizer
        self._envelope = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "object": self.chunk_object if job.stream else self.whole_object,
            "created": int(time.time()),
            "model": job.model_name,
        }
        self._head = f'data: {to_json(self._envelope)[:-1]},"choices":['
        self._tail = '],"usage":null}\n\n' if job.include_usage else "]}\n\n"
        self._prompt_tokens = sum(len(result.prompt_token_ids) for result in results)
        self._output_tokens = 0
        self._begun: set[int] = set()
        self._prompt_is_due = self.prompt_in_envelope and job.return_token_ids

    @abc.abstractmethod
    def _content(self, index: int, delta: Delta, *, first: bool) -> dict[str, Any] | None:
        """The endpoint's own fields of choice `index`, or None if the delta has nothing to show."""

    def opening(self) -> bytes:
        return b""

    def chunk(self, delta: Delta) -> bytes | Iterator[str]:
        choice = self._choice(delta)
        return b"" if choice is None else self._event_or_pieces(choice)

    def closing(self) -> Iterator[str]:
        if self._job.include_usage:
            yield f"data: {to_json({**self._envelope, 'choices': [], 'usage': self._usage()})}\n\n"
        yield DONE

    def whole(self) -> Iterator[str]:
        yield f'{to_json(self._envelope)[:-1]},"choices":['
        for number, result in enumerate(self._results):
            for output in result.outputs:
                all_of_it = Delta(
                    prompt_index=number,
                    index=output.index,
                    text=output.text,
                    token_ids=output.token_ids,
                    logprobs=output.logprobs,
                    prompt_logprobs=result.prompt_logprobs,
                    finish_reason=output.finish_reason,
                    stop_reason=output.stop_reason,
                )
                yield "," if self._begun else ""
                yield from pieces(self._choice(all_of_it))
        yield "]"
        for name, value in (self._prompt_fields(self._results[0]) if self.prompt_in_envelope else {}).items():
            yield f',"{name}":'
            yield from pieces(value)
        yield f',"usage":{to_json(self._usage())}}}'

    def _event_or_pieces(self, choice: Mapping[str, Any]) -> bytes | Iterator[str]:
        job, tail = self._job, self._tail
        if job.continuous_usage:
            tail = f'],"usage":{to_json(self._usage())}}}\n\n'
        if self._prompt_is_due:
            self._prompt_is_due = False
            tail = f'],"prompt_token_ids":{to_json(self._results[0].prompt_token_ids)}{tail[1:]}'
        text = pieces(choice)
        if isinstance(text, tuple):  # The usual chunk, which is made for every token.
            return f"{self._head}{text[0]}{tail}".encode()
        return itertools.chain((self._head,), text, (tail,))

    def _choice(self, delta: Delta) -> dict[str, Any] | None:
        job = self._job
        if job.score_only:
            logprobs = None if delta.logprobs is None else delta.logprobs[:0]
            delta = Delta(delta.prompt_index, delta.index, "", [], logprobs, delta.prompt_logprobs, 0, "length")
        index = delta.prompt_index * job.params.n + delta.index
        first = index not in self._begun
        self._begun.add(index)
        self._output_tokens += len(delta.token_ids)

        content = self._content(index, delta, first=first)
        if content is None:
            return None
        choice = {"index": index, "finish_reason": delta.finish_reason, **content}
        if delta.finish_reason:
            choice["stop_reason"] = delta.stop_reason
        if job.return_token_ids:
            choice["token_ids"] = numbers(delta.token_ids)
        if first:
            choice |= self._prompt_fields(self._results[delta.prompt_index])
        return choice

    def _prompt_fields(self, result: RequestOutput) -> dict[str, Any]:
        fields = {}
        if self._job.return_token_ids:
            fields["prompt_token_ids"] = numbers(result.prompt_token_ids)
        if self._job.return_prompt_logprobs:
            positions = result.prompt_logprobs or []
            fields["prompt_logprobs"] = array(map(_vllm_position, positions), len(positions))
        return fields

    def _must_send(self, delta: Delta) -> bool:
        """Whether a delta must be sent even if it has no text."""
        return bool(delta.finish_reason or delta.logprobs or self._job.return_token_ids)

    def _token(self, token_id: int) -> str:
        """A token's text. A token that is part of a character is written as its bytes, as OpenAI does."""
        piece, raw = self._tokenizer.piece(token_id), self._tokenizer.piece_bytes(token_id)
        if self._job.tokens_as_ids or not raw:  # An id beyond the tokenizer's vocabulary has no text.
            return f"token_id:{token_id}"
        return piece if raw == piece.encode() else "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._output_tokens,
            "total_tokens": self._prompt_tokens + self._output_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(result.num_cached_tokens for result in self._results)},
        }


def _vllm_position(position: Mapping[int, Logprob] | None) -> dict[int, Any] | None:
    if position is None:
        return None
    return {
        token: {"logprob": finite(entry), "rank": entry.rank, "decoded_token": entry.decoded_token}
        for token, entry in position.items()
    }
