"""Builds the response of OpenAI's `/v1/responses`, in which a block of the reply is called an item."""

import itertools
import secrets
import time
from collections.abc import Mapping, Sequence
from typing import Any

from halfweight.chat import Call
from halfweight.outputs import RequestOutput
from halfweight.server.errors import ApiError
from halfweight.server.fields import Fields
from halfweight.server.job import Job
from halfweight.server.json_pieces import array, pieces, to_json
from halfweight.server.model import ServedModel
from halfweight.server.translation.block_builder import EVENT_END, Block, BlockBuilder, event_start
from halfweight.server.translation.chat_body import pack_thought
from halfweight.server.translation.responses_tools import Tool, custom_input

_ECHOED: Mapping[str, object] = {
    **dict.fromkeys(("instructions", "max_output_tokens", "temperature", "top_p", "reasoning")),
    "metadata": {},
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}
"""The request's fields that a response repeats, with their defaults."""
_FIXED = {"store": False, "background": False, "previous_response_id": None, "truncation": "disabled"}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


class ResponseEvents:
    """Numbers one response's events, and writes the response object that the first and the last of them hold."""

    def __init__(self, request: Fields, default_model: str) -> None:
        """Encodes the repeated fields now, off the event loop, since an agent's tools can be megabytes."""
        echoed = {
            name: default if (given := request.given(name)) is None else given for name, default in _ECHOED.items()
        }
        echoed["tools"] = array(tools := request.given("tools") or [], len(tools))
        identity = {"id": _new_id("resp"), "object": "response", "created_at": int(time.time())}
        constant = {**identity, "model": request.given("model") or default_model, **echoed, **_FIXED}
        self._object_start = "".join(pieces(constant))[:-1]
        self._numbers = itertools.count()

    def finish(self, start: str) -> str:
        """Completes an event that `event_start` began."""
        return f'{start},"sequence_number":{next(self._numbers)}{EVENT_END}'

    def event(self, kind: str, **fields: Any) -> str:
        return self.finish(event_start(f"response.{kind}", **fields))

    def response(self, status: str, output: Sequence[Any], **more: Any) -> str:
        state = {"status": status, "output": output, "error": None, "incomplete_details": None, "usage": None, **more}
        return f"{self._object_start},{to_json(state)[1:]}"

    def about_response(self, kind: str, response: str) -> str:
        return self.finish(f'{event_start(f"response.{kind}")},"response":{response}')

    def created(self) -> str:
        return self.about_response("created", self.response("in_progress", [])) + self.in_progress([])

    def in_progress(self, output: Sequence[Any]) -> str:
        return self.about_response("in_progress", self.response("in_progress", output))

    def failed(self, error: ApiError, output: Sequence[Any]) -> str:
        """OpenAI's SDK raises at the `error` inside the first event, while Codex reads only the second."""
        details = error.as_openai()
        flat = {name: details[name] for name in ("code", "message", "param")}
        events = self.finish(event_start("error", **flat, error=details))
        cause = {"code": _failure_code(error), "message": details["message"]}
        return events + self.about_response("failed", self.response("failed", output, error=cause))


def _failure_code(error: ApiError) -> str:
    """Clients decide by this whether to try again."""
    if error.status == 400:
        return error.code or "invalid_prompt"
    return "rate_limit_exceeded" if error.status == 429 else "server_error"


class ResponsesBuilder(BlockBuilder):
    def __init__(
        self,
        job: Job,
        results: Sequence[RequestOutput],
        model: ServedModel,
        *,
        events: ResponseEvents,
        tools: Mapping[str, Tool],
        packs_thought: bool,
    ) -> None:
        """With `packs_thought`, a reasoning item has its thought in `encrypted_content` too."""
        super().__init__(job, results, model)
        self._events, self._tools, self._packs_thought = events, tools, packs_thought
        self._items: list[dict[str, Any]] = []
        self._item: dict[str, Any] = {}  # The open item, as it began.
        self._piece_start = ""  # The event for a piece of the open item, up to its text.

    def opening(self) -> bytes:
        return self._events.created().encode()

    def failure(self, error: ApiError) -> str:
        return self._events.failed(error, self._items)

    def _start_block(self, kind: Block) -> str:
        if kind is Block.TEXT:
            events = self._add_item({"id": _new_id("msg"), "type": "message", "role": "assistant", "content": []})
        else:
            events = self._add_item({"id": _new_id("rs"), "type": "reasoning", "summary": [], "content": []})
        part = _part(kind, "")
        self._piece_start = event_start(f"response.{part['type']}.delta", **self._text_fields(kind)) + ',"delta":'
        return events + self._events.event("content_part.added", **self._place(), content_index=0, part=part)

    def _extend_block(self, piece: str) -> str:
        return self._events.finish(self._piece_start + to_json(piece))

    def _end_block(self, kind: Block, text: str, *, is_cut_short: bool) -> str:
        part = _part(kind, text)
        events = self._events.event(f"{part['type']}.done", **self._text_fields(kind), text=text)
        events += self._events.event("content_part.done", **self._place(), content_index=0, part=part)
        packed = {"encrypted_content": pack_thought(text)} if kind is Block.THOUGHT and self._packs_thought else {}
        return events + self._end_item("incomplete" if is_cut_short else "completed", content=[part], **packed)

    def _call_block(self, call: Call) -> str:
        tool = self._tools[call.name]
        if tool.is_custom:
            prefix, kind, key, value = "ctc", "custom_tool_call", "input", custom_input(call.arguments)
        else:
            prefix, kind, key, value = "fc", "function_call", "arguments", call.arguments
        item = {"id": _new_id(prefix), "type": kind, "call_id": call.id, "name": tool.name, key: ""}
        events = self._add_item({**item, "namespace": tool.namespace} if tool.namespace else item)
        events += self._events.event(f"{kind}_{key}.delta", **self._place(), delta=value)
        events += self._events.event(f"{kind}_{key}.done", **self._place(), name=tool.name, **{key: value})
        return events + self._end_item("completed", **{key: value})

    def _add_item(self, item: dict[str, Any]) -> str:
        self._item = {**item, "status": "in_progress"}
        return self._events.event("output_item.added", output_index=len(self._items), item=self._item)

    def _end_item(self, status: str, **final: Any) -> str:
        self._items.append({**self._item, **final, "status": status})
        return self._events.event("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _place(self) -> dict[str, Any]:
        return {"item_id": self._item["id"], "output_index": len(self._items)}

    def _text_fields(self, kind: Block) -> dict[str, Any]:
        return {**self._place(), "content_index": 0, **({"logprobs": []} if kind is Block.TEXT else {})}

    def _idle_event(self) -> str:
        return self._events.in_progress(self._items)

    def _last_events(self) -> str:
        return self._events.about_response("incomplete" if self._is_cut_short else "completed", self._whole_json())

    def _whole_json(self) -> str:
        input_tokens = len(self._result.prompt_token_ids)
        usage = {
            "input_tokens": input_tokens,
            "input_tokens_details": {"cached_tokens": self._result.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._thought_tokens()},
            "total_tokens": input_tokens + self._output_tokens,
        }
        if self._is_cut_short:
            details = {"reason": "max_output_tokens"}
            return self._events.response("incomplete", self._items, usage=usage, incomplete_details=details)
        return self._events.response("completed", self._items, usage=usage, completed_at=int(time.time()))


def _part(kind: Block, text: str) -> dict[str, Any]:
    if kind is Block.THOUGHT:
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
