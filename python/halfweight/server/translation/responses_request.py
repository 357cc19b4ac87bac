"""Reads a request to OpenAI's `/v1/responses`, or to `/v1/responses/input_tokens`. Nothing is stored between them."""

import functools
from typing import Any

from halfweight.chat.messages import ONLY_TEXT, TEXT_PARTS
from halfweight.server import limits
from halfweight.server.errors import ContextExceededError, StreamedError
from halfweight.server.fields import Fields
from halfweight.server.job import IGNORED
from halfweight.server.model import ServedModel
from halfweight.server.plan import Plan
from halfweight.server.translation.chat_body import ChatBody, unpack_thought
from halfweight.server.translation.responses_builder import ResponseEvents, ResponsesBuilder
from halfweight.server.translation.responses_tools import Tool, add_tools, custom_arguments, function_name

_IGNORED = IGNORED | {"client_metadata", "stream_options", "access_programs", "storage_routing", "max_tool_calls"}
"""`max_tool_calls` limits only built-in tools."""
_UNSUPPORTED = {"background": False, "truncation": "disabled", "top_logprobs": 0, "context_management": []}
_NAMES = {"messages": "input", "response_format": "text.format"}
_TEXT_PARTS = {**TEXT_PARTS, "reasoning_text": "text", "summary_text": "text"}
_STATELESS = "halfweight stores nothing, so send the whole conversation as input, with store set to false"


def read_response(fields: Fields, model: ServedModel) -> Plan:
    max_tokens = fields.integer("max_output_tokens", 1)
    include = fields.get("include", list, [])
    if "message.output_text.logprobs" in include:
        fields.refuse("include", "only /v1/chat/completions returns log-probabilities, so ask for them there")
    body, tools = _translate(fields)
    events = ResponseEvents(fields, model.names[0])
    try:
        job = body.job(model, max_tokens)
    except ContextExceededError as error:
        if not fields.given("stream"):
            raise
        # Codex shortens its history only if it learns of this from the stream.
        raise StreamedError(error, events.created() + events.failed(error, [])) from None
    packs_thought = "reasoning.encrypted_content" in include
    return Plan(job, functools.partial(ResponsesBuilder, events=events, tools=tools, packs_thought=packs_thought))


def count_response_tokens(fields: Fields, model: ServedModel) -> dict[str, Any]:
    body, _ = _translate(fields)
    return {"object": "response.input_tokens", "input_tokens": body.count_tokens(model)}


def _translate(fields: Fields) -> tuple[ChatBody, dict[str, Tool]]:
    for name in ("previous_response_id", "conversation", "prompt"):
        if fields.has(name):
            fields.refuse(name, _STATELESS)
    if (cache_options := fields.inner("prompt_cache_options")).get("prewarm", bool):
        cache_options.refuse("prewarm", "every request fills the cache, so set max_output_tokens to 1 instead")

    body = ChatBody(fields, _NAMES)
    reasoning, text = fields.inner("reasoning"), fields.inner("text")
    body.for_prompt["reasoning_effort"] = reasoning.get("effort", str)
    reasoning.refuse_rest(frozenset({"summary", "generate_summary"}), {"context": "auto", "mode": "standard"})
    body.for_output["response_format"] = _response_format(text.inner("format"))
    text.refuse_rest(unsupported={"verbosity": "medium"})

    if instructions := fields.get("instructions", str):
        body.add_text("system", instructions)
    if isinstance(fields.given("input"), str):
        body.add_text("user", fields.need("input", str))
    for item in fields.objects("input", limits.MESSAGES):
        _add_item(body, item)
    if body.is_empty:
        fields.refuse("input", "give a string, or at least one message")
    tools = add_tools(body, fields)
    fields.refuse_rest(_IGNORED, _UNSUPPORTED)
    return body, tools


def _response_format(described: Fields) -> dict[str, Any]:
    kind = described.choice("type", ("text", "json_object", "json_schema"), "text")
    if kind != "json_schema":
        return {"type": kind}
    schema = {"schema": described.need("schema", dict), "strict": described.get("strict", bool)}
    return {"type": kind, "json_schema": schema}


def _add_item(body: ChatBody, item: Fields) -> None:
    """An item's other fields, such as `id` and `status`, mean nothing to a model."""
    match item.get("type", str, "item_reference" if item.has("id") and not item.has("role") else "message"):
        case "message":
            role = item.choice("role", ("user", "assistant", "system", "developer"))
            body.add_text(role, _text(item, "content", is_needed=True))
        case "reasoning":
            body.add_thought(
                _text(item, "content") or unpack_thought(item, "encrypted_content") or _text(item, "summary")
            )
        case "function_call":
            body.add_call(item.need("call_id", str), function_name(item), item.need("arguments", str))
        case "custom_tool_call":
            body.add_call(item.need("call_id", str), function_name(item), custom_arguments(item.need("input", str)))
        case "function_call_output" | "custom_tool_call_output":
            body.add_result(item.get("call_id", str), _text(item, "output", is_needed=True))
        case "item_reference":
            item.refuse("id", _STATELESS)
        case _:
            item.refuse("type", "halfweight reads only messages, reasoning, and your own tools' calls and outputs")


def _text(item: Fields, name: str, *, is_needed: bool = False) -> str:
    if isinstance(item.given(name), str):
        return item.need(name, str)
    if is_needed and not item.has(name):
        item.refuse(name, "give a string or a list of text parts")
    return "\n".join([_part_text(part) for part in item.objects(name)])


def _part_text(part: Fields) -> str:
    if (kind := part.need("type", str)) not in _TEXT_PARTS:
        part.refuse("type", ONLY_TEXT)
    return part.need(_TEXT_PARTS[kind], str)
