"""Builds the response of Anthropic's `/v1/messages`."""

import json
import secrets
from collections.abc import Sequence
from typing import Any

from halfweight.chat import Call
from halfweight.outputs import Delta, RequestOutput
from halfweight.server.errors import ApiError
from halfweight.server.job import Job
from halfweight.server.json_pieces import to_json
from halfweight.server.model import ServedModel
from halfweight.server.translation.block_builder import EVENT_END, Block, BlockBuilder, event_start
from halfweight.server.translation.chat_body import pack_thought


def _event(kind: str, **fields: Any) -> str:
    return event_start(kind, **fields) + EVENT_END


class MessagesBuilder(BlockBuilder):
    def __init__(self, job: Job, results: Sequence[RequestOutput], model: ServedModel, *, omits_thought: bool) -> None:
        """With `omits_thought`, a thinking block has no text, and only its signature holds the thought."""
        super().__init__(job, results, model)
        self._omits_thought = omits_thought
        self._id = f"msg_{secrets.token_hex(16)}"
        self._content: list[dict[str, Any]] = []
        self._has_begun = False
        self._piece_start = ""  # The event for a piece of the open block, up to its text. Empty if none is sent.

    def chunk(self, delta: Delta) -> bytes:
        if self._has_begun:
            return super().chunk(delta)
        self._has_begun = True  # The first event waits until now, since it says how much of the prompt was cached.
        message = self._message([], {"stop_reason": None, "stop_sequence": None}, self._input_usage())
        return _event("message_start", message=message).encode() + super().chunk(delta)

    def failure(self, error: ApiError) -> str:
        return _event("error", error=error.as_anthropic())

    def _start_block(self, kind: Block) -> str:
        name = "text" if kind is Block.TEXT else "thinking"
        block = {"type": name, name: ""}
        start = event_start("content_block_delta", index=len(self._content))
        self._piece_start = f'{start},"delta":{{"type":"{name}_delta","{name}":'
        if kind is Block.THOUGHT:
            block["signature"] = ""
            if self._omits_thought:
                self._piece_start = ""
        return self._start(block)

    def _extend_block(self, piece: str) -> str:
        return f"{self._piece_start}{to_json(piece)}}}{EVENT_END}" if self._piece_start else ""

    def _end_block(self, kind: Block, text: str, *, is_cut_short: bool) -> str:
        if kind is Block.TEXT:
            return self._stop({"type": "text", "text": text})
        shown, packed = ("", text) if self._omits_thought else (text, "")
        signature = pack_thought(packed)  # Never empty, since some clients drop a block without a signature.
        events = self._delta(type="signature_delta", signature=signature)
        return events + self._stop({"type": "thinking", "thinking": shown, "signature": signature})

    def _call_block(self, call: Call) -> str:
        block = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
        events = self._start(block) + self._delta(type="input_json_delta", partial_json=call.arguments)
        return events + self._stop({**block, "input": json.loads(call.arguments)})

    def _start(self, block: dict[str, Any]) -> str:
        return _event("content_block_start", index=len(self._content), content_block=block)

    def _delta(self, **delta: str) -> str:
        return _event("content_block_delta", index=len(self._content), delta=delta)

    def _stop(self, block: dict[str, Any]) -> str:
        self._content.append(block)
        return _event("content_block_stop", index=len(self._content) - 1)

    def _idle_event(self) -> str:
        return _event("ping")

    def _last_events(self) -> str:
        return _event("message_delta", delta=self._ending(), usage=self._usage()) + _event("message_stop")

    def _whole_json(self) -> str:
        return to_json(self._message(self._content, self._ending(), self._usage()))

    def _message(self, content: list[dict[str, Any]], ending: dict[str, Any], usage: dict[str, Any]) -> dict[str, Any]:
        identity = {"id": self._id, "type": "message", "role": "assistant", "model": self._job.model_name}
        return {**identity, "content": content, **ending, "usage": usage}

    def _ending(self) -> dict[str, Any]:
        sequence = None
        if self._is_cut_short:
            has_all_tokens = len(self._output.token_ids) == self._job.params.max_tokens
            reason = "max_tokens" if has_all_tokens else "model_context_window_exceeded"
        elif any(block["type"] == "tool_use" for block in self._content):
            reason = "tool_use"
        elif isinstance(self._output.stop_reason, str):
            reason, sequence = "stop_sequence", self._output.stop_reason
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _input_usage(self) -> dict[str, Any]:
        """Anthropic's `input_tokens` leaves out the cached tokens. Writing to our cache costs nothing extra."""
        cached = self._result.num_cached_tokens
        return {
            "input_tokens": len(self._result.prompt_token_ids) - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": 0,
        }

    def _usage(self) -> dict[str, Any]:
        details = {"thinking_tokens": self._thought_tokens()}
        return self._input_usage() | {"output_tokens": self._output_tokens, "output_tokens_details": details}
