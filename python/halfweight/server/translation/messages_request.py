"""Reads a request to Anthropic's `/v1/messages`, or to `/v1/messages/count_tokens`."""

import functools
import json
import re
from collections.abc import Iterable
from typing import Any

from halfweight.server import limits
from halfweight.server.errors import ApiError, ContextExceededError
from halfweight.server.fields import Fields
from halfweight.server.model import ServedModel
from halfweight.server.plan import Plan
from halfweight.server.translation.chat_body import ChatBody, unpack_thought
from halfweight.server.translation.messages_builder import MessagesBuilder

_IGNORED = frozenset(
    {
        *("metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"),
        "safeguards",  # Asks for verdicts on the tool calls. Claude Code makes its own when a reply has none.
    }
)
_NAMES = {"stop": "stop_sequences", "response_format": "output_config.format"}

_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
"""Claude Code starts its system prompt with this. It differs in each request, so it would defeat the prefix cache."""


class _NoThreadsError(ApiError):
    """Refuses to store a conversation. On this code, the tool runner of Anthropic's SDK sends it whole instead."""

    def as_anthropic(self) -> dict[str, Any]:
        return {**super().as_anthropic(), "details": {"error_code": "thread_unsupported_request"}}


def read_message(fields: Fields, model: ServedModel) -> Plan:
    if (max_tokens := fields.integer("max_tokens", 0)) is None:
        fields.refuse("max_tokens", "give the most tokens to generate")
    body, omits_thought = _translate(fields)
    try:
        job = body.job(model, max_tokens)
    except ContextExceededError as error:
        # Clients recognize Anthropic's opening words here, and react by shortening their history.
        raise ApiError(
            f"prompt is too long: {error.length} tokens > {model.context - 1} maximum: shorten the conversation"
        ) from None
    return Plan(job, functools.partial(MessagesBuilder, omits_thought=omits_thought))


def count_message_tokens(fields: Fields, model: ServedModel) -> dict[str, Any]:
    fields.integer("max_tokens", 0)
    body, _ = _translate(fields)
    return {"input_tokens": body.count_tokens(model)}


def _translate(fields: Fields) -> tuple[ChatBody, bool]:
    """Returns the body, and whether the client wants thinking blocks without their text."""
    if fields.has("thread"):
        raise _NoThreadsError("thread is given, but halfweight stores nothing: send all the messages without it")
    body = ChatBody(fields, _NAMES)
    body.for_output["stop"] = fields.any("stop_sequences")
    config = fields.inner("output_config")
    body.for_output["response_format"] = _response_format(config, "format") or _response_format(fields, "output_format")
    body.for_prompt["reasoning_effort"] = config.get("effort", str)
    config.refuse_rest()

    if system := _BILLING_LINE.sub("", _text(fields, "system")):
        body.add_text("system", system)
    _add_messages(body, fields)
    _add_tools(body, fields)
    omits_thought = _set_thinking(body, fields)
    _check_context_edits(fields.inner("context_management"))
    fields.refuse_rest(_IGNORED, {"mcp_servers": []})
    return body, omits_thought


def _response_format(holder: Fields, name: str) -> dict[str, Any] | None:
    if not holder.has(name):
        return None
    described = holder.inner(name)
    described.choice("type", ("json_schema",))
    return {"type": "json_schema", "json_schema": {"schema": described.need("schema", dict), "strict": True}}


def _set_thinking(body: ChatBody, fields: Fields) -> bool:
    """A client that did not ask for thinking expects the answer in the first block, so it gets no thought."""
    is_given, thinking = fields.has("thinking"), fields.inner("thinking")
    kinds = ("enabled", "adaptive", "between_tools", "disabled")
    if not is_given or thinking.choice("type", kinds) == "disabled":
        body.for_prompt["reasoning_effort"], body.for_output["include_reasoning"] = "none", False
        return False
    variables: dict[str, Any] = {"enable_thinking": True}
    if (budget := thinking.integer("budget_tokens", 0)) is not None:
        variables["thinking_budget"] = budget
    given = Fields(body.for_prompt).get("chat_template_kwargs", dict, {})
    body.for_prompt["chat_template_kwargs"] = variables | given
    return thinking.get("display", str) == "omitted"


def _check_context_edits(management: Fields) -> None:
    """Allows only the edit that removes nothing, which Claude Code sends with every request."""
    for edit in management.objects("edits"):
        keeps_all = edit.any("keep") in ("all", {"type": "all"})
        if not (edit.need("type", str).startswith("clear_thinking_") and keeps_all):
            edit.refuse("type", "halfweight does not edit the context, so shorten the messages in the client")
    management.refuse_rest()


def _add_messages(body: ChatBody, fields: Fields) -> None:
    messages = list(fields.objects("messages", limits.MESSAGES))
    if not messages:
        fields.refuse("messages", "give at least one message")
    roles = [message.choice("role", ("user", "assistant", "system")) for message in messages]
    last_user = max((number for number, role in enumerate(roles) if role == "user"), default=0)
    for number, (role, message) in enumerate(zip(roles, messages, strict=True)):
        if role == "system":
            if effort := message.inner("output_config").get("effort", str):
                body.for_prompt["reasoning_effort"] = effort
            is_cleared = message.get("clear_at", str) == "next_user_message" and number < last_user
            if not is_cleared and (text := _text(message, "content")):
                body.add_text(role, text)
        elif not message.has("content"):
            message.refuse("content", "give a string or a list of blocks")
        else:
            for block in _blocks(message, "content"):
                _add_block(body, role, block)
    body.for_prompt["continue_final_message"] = body.ends_with_assistant_text


def _add_block(body: ChatBody, role: str, block: Fields) -> None:
    match role, block.need("type", str):
        case "assistant", "thinking":
            body.add_thought(block.get("thinking", str) or unpack_thought(block, "signature"))
        case "assistant", "redacted_thinking":
            pass  # Only the server that wrote it can read it.
        case "assistant", "tool_use":
            body.add_call(block.need("id", str), block.need("name", str), block.need("input", dict))
        case "user", "tool_result":
            mark = "Error: " if block.get("is_error", bool) else ""  # Templates have no other place for it.
            body.add_result(block.need("tool_use_id", str), mark + _text(block, "content"))
        case _, "thinking" | "redacted_thinking" | "tool_use" | "tool_result":
            block.refuse("type", f"a message of the {role} cannot have this block, so give it the other role")
        case _, kind:
            body.add_text(role, _block_text(block, kind))


def _blocks(holder: Fields, name: str) -> Iterable[Fields]:
    """A string stands for one text block."""
    if isinstance(holder.given(name), str):
        return [Fields({"type": "text", "text": holder.any(name)})]
    return holder.objects(name)


def _text(holder: Fields, name: str) -> str:
    return "\n".join([_block_text(block, block.need("type", str)) for block in _blocks(holder, name)])


def _block_text(block: Fields, kind: str) -> str:
    if kind == "text":
        return block.need("text", str)
    if kind == "tool_reference":  # The model already sees every tool, deferred or not.
        return block.need("tool_name", str)
    if kind != "document":
        block.refuse("type", "halfweight reads only text, thinking, and the calls and results of your own tools")
    if (source := block.inner("source")).need("type", str) != "text":
        source.refuse("type", "halfweight reads only documents of plain text")
    block.inner("citations").refuse_rest(unsupported={"enabled": False})
    return "\n".join(filter(None, (block.get("title", str), block.get("context", str), source.need("data", str))))


def _add_tools(body: ChatBody, fields: Fields) -> None:
    for tool in fields.objects("tools", limits.TOOLS):
        if tool.get("type", str, "custom") != "custom":
            tool.refuse("type", "halfweight has no built-in tools, so define the tool with an input_schema")
        examples = [f"Example input: {json.dumps(e, ensure_ascii=False)}" for e in tool.get("input_examples", list, [])]
        descriptions = [tool.get("description", str, ""), *examples]
        body.add_tool(tool, tool.need("name", str), descriptions, tool.need("input_schema", dict))

    choice = fields.inner("tool_choice")
    kind = choice.choice("type", ("auto", "any", "tool", "none"), "auto")
    if kind == "tool":
        body.for_prompt["tool_choice"] = {"type": "function", "function": {"name": choice.need("name", str)}}
    else:
        body.for_prompt["tool_choice"] = "required" if kind == "any" else kind
    body.for_prompt["parallel_tool_calls"] = not choice.get("disable_parallel_tool_use", bool)
