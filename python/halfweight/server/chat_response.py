"""Builds the response of `/v1/chat/completions`."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from halfweight.chat import Call
from halfweight.outputs import Delta, Logprob, RequestOutput
from halfweight.server.job import Job
from halfweight.server.json_pieces import array
from halfweight.server.model import ServedModel
from halfweight.server.response_builder import ResponseBuilder, by_rank, finite


class ChatResponseBuilder(ResponseBuilder):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    prompt_in_envelope = True

    def __init__(self, job: Job, results: Sequence[RequestOutput], model: ServedModel) -> None:
        super().__init__(job, results, model)
        assert job.chat is not None
        self._parsers = [job.reply_parser() for _ in range(job.choices)]
        self._has_reasoning = job.chat.has_reasoning
        self._ends_with_calls = job.chat.callables is not None and not job.chat.callables.choice.is_named

    def opening(self) -> bytes:
        choice = {"finish_reason": None, "delta": {"role": "assistant", "content": ""}, "logprobs": None}
        events = (self._event_or_pieces({"index": index, **choice}) for index in range(self._job.choices))
        return b"".join(event if isinstance(event, bytes) else "".join(event).encode() for event in events)

    def _content(self, index: int, delta: Delta, *, first: bool) -> dict[str, Any] | None:
        parser = self._parsers[index]
        earlier_calls = parser.call_count
        thought, text, found = parser.add(delta.text, delta.token_ids, last=delta.finish_reason is not None)
        reasoning = thought if self._job.include_reasoning else ""
        if not (reasoning or text or found or self._must_send(delta)):
            return None

        message: dict[str, Any]
        if self._job.stream:
            key, message = "delta", {"content": text} if text else {}
            if reasoning:
                message["reasoning"] = reasoning
        else:
            key, message = "message", {"role": "assistant", "content": (text or None) if found or thought else text}
            if self._has_reasoning:
                message["reasoning"] = reasoning or None
        if found:
            message["tool_calls"] = list(map(self._tool_call, found, itertools.count(earlier_calls)))
        content: dict[str, Any] = {key: message, "logprobs": None}
        if delta.logprobs is not None:
            content["logprobs"] = {
                "content": array(map(self._position, delta.token_ids, delta.logprobs), len(delta.token_ids))
            }
        if delta.finish_reason == "stop" and parser.call_count and self._ends_with_calls:
            content["finish_reason"] = "tool_calls"
        return content

    def _tool_call(self, call: Call, index: int) -> dict[str, Any]:
        place = {"index": index} if self._job.stream else {}
        return {
            **place,
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }

    def _position(self, token_id: int, position: Mapping[int, Logprob]) -> dict[str, Any]:
        top = [self._entry(*entry) for entry in by_rank(position)[: self._job.params.logprobs]]
        return {**self._entry(token_id, position[token_id]), "top_logprobs": top}

    def _entry(self, token_id: int, logprob: Logprob) -> dict[str, Any]:
        raw = list(self._tokenizer.piece_bytes(token_id))
        return {"token": self._token(token_id), "logprob": finite(logprob), "bytes": raw}
