"""Ways to say the same conversation to a template that would refuse it, or leave a part of it out.

Each rewrite returns a new conversation, which equals the old one if the rewrite does not apply to it.
"""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from halfweight.chat.argument_syntax import to_json
from halfweight.chat.messages import Conversation
from halfweight.chat.tool_styles import RESULT_TAGS, ToolStyle

_Message = dict[str, Any]


@dataclass(frozen=True)
class Dialect:
    """The style in which rewrites write tool calls as plain text, for a template that cannot show them."""

    style: ToolStyle
    is_native: bool
    """Whether the template has the same style."""


Rewrite = Callable[[Conversation, Dialect], Conversation]


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def short_call_ids(conversation: Conversation, _: Dialect) -> Conversation:
    """Mistral's templates want nine letters or digits. A result without an id answers the first call still open."""

    def short(call_id: str) -> str:
        if re.fullmatch("[a-zA-Z0-9]{9}", call_id):
            return call_id
        return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]

    messages, unanswered = [], {}
    for number, message in enumerate(conversation.messages):
        if "tool_calls" in message:
            calls = [{**c, "id": short(c.get("id") or f"{number} {i}")} for i, c in enumerate(message["tool_calls"])]
            unanswered = dict.fromkeys(call["id"] for call in calls)
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool":
            call_id = short(message.get("tool_call_id") or next(iter(unanswered), ""))
            unanswered.pop(call_id, None)
            message = {**message, "tool_call_id": call_id}
        messages.append(message)
    return replace(conversation, messages=messages)


def complete_tools(conversation: Conversation, _: Dialect) -> Conversation:
    """Hermes' template fails on a function without a description or parameters, which the API leaves optional."""

    def complete(tool: Any) -> Any:
        if not isinstance(tool, dict) or not isinstance(function := tool.get("function"), dict):
            return tool
        parameters = {"type": "object", "properties": {}} | (function.get("parameters") or {})
        description = function.get("description") or ""
        return {**tool, "function": {**function, "description": description, "parameters": parameters}}

    return replace(conversation, tools=conversation.tools and list(map(complete, conversation.tools)))


def tools_as_text(conversation: Conversation, dialect: Dialect) -> Conversation:
    """Lists the tools in the system message, and says how to call one."""
    if not conversation.tools:
        return conversation
    lesson = _joined(
        "You can call these tools:",
        "\n".join(map(to_json, conversation.tools)),
        "To call one, reply in this form:",
        dialect.style.write([("the tool's name", {"a parameter": "its value"})]),
    )
    if not dialect.is_native:  # The model will imitate its past calls, so they must look as it is told to write them.
        conversation = results_as_text(calls_as_text(conversation, dialect), dialect)
    first, *rest = conversation.messages
    if first["role"] != "system":
        first, rest = {"role": "system", "content": ""}, conversation.messages
    return Conversation([{**first, "content": _joined(first["content"], lesson)}, *rest], None)


def one_call_each(conversation: Conversation, _: Dialect) -> Conversation:
    """Llama 3's templates take one call in a message. Each is followed by its result, as if they were made in turn."""
    messages: list[_Message] = []
    waiting = conversation.messages[::-1]
    while waiting:
        message = waiting.pop()
        if len(calls := message.get("tool_calls", ())) < 2:
            messages.append(message)
            continue
        places = {call.get("id"): place for place, call in enumerate(calls) if call.get("id")}
        turns = [[{"role": "assistant", "content": "", "tool_calls": [call]}] for call in calls]
        turns[0] = [{**message, "tool_calls": calls[:1]}]
        count = 0
        while waiting and waiting[-1]["role"] == "tool":
            result = waiting.pop()
            in_order = min(count, len(calls) - 1)
            place = places.get(result.get("tool_call_id"), in_order) if len(places) == len(calls) else in_order
            turns[place].append(result)
            count += 1
        messages += (part for turn in turns for part in turn)
    return replace(conversation, messages=messages)


def content_before_calls(conversation: Conversation, _: Dialect) -> Conversation:
    """Many templates write a message's calls or its content, never both. The content gets a message of its own."""
    messages = []
    for message in conversation.messages:
        if "tool_calls" in message and message["content"]:
            messages += [{"role": "assistant", "content": message["content"]}, {**message, "content": ""}]
        else:
            messages.append(message)
    return replace(conversation, messages=messages)


def calls_as_text(conversation: Conversation, dialect: Dialect) -> Conversation:
    """Writes past calls into the content, as the model wrote them."""

    def rewritten(message: _Message) -> _Message:
        message = dict(message)
        functions = (call["function"] for call in message.pop("tool_calls"))
        calls = dialect.style.write((function["name"], function["arguments"]) for function in functions)
        return {**message, "content": _joined(message["content"], calls)}

    return replace(conversation, messages=[rewritten(m) if "tool_calls" in m else m for m in conversation.messages])


def results_as_text(conversation: Conversation, _: Dialect) -> Conversation:
    """Turns tool results, and messages of other unusual roles, into user messages."""
    messages = []
    for message in conversation.messages:
        if message["role"] not in ("system", "user", "assistant"):
            message = {"role": "user", "content": f"\n{message['content']}\n".join(RESULT_TAGS)}
        messages.append(message)
    return replace(conversation, messages=messages)


def one_system_message(conversation: Conversation, _: Dialect) -> Conversation:
    """Merges the leading system messages into one, and turns later ones into user messages."""
    messages = conversation.messages
    count = next((number for number, message in enumerate(messages) if message["role"] != "system"), len(messages))
    opening = [{**messages[0], "content": _joined(*(m["content"] for m in messages[:count]))}] if count else []
    later = [{**message, "role": "user"} if message["role"] == "system" else message for message in messages[count:]]
    return replace(conversation, messages=opening + later)


def system_as_user(conversation: Conversation, _: Dialect) -> Conversation:
    """Puts the system message at the start of the user's first."""
    system, *rest = conversation.messages
    if system["role"] != "system":
        return conversation
    first = rest.pop(0) if rest and rest[0]["role"] == "user" else {"role": "user", "content": ""}
    return replace(conversation, messages=[{**first, "content": _joined(system["content"], first["content"])}, *rest])


def alternate_roles(conversation: Conversation, _: Dialect) -> Conversation:
    """Makes the user and the assistant take turns. As in Mistral's templates, calls and results are not turns."""
    slots: list[tuple[_Message, list[str]] | None] = []  # Each message, with the texts that make its content.
    previous: int | None = None  # The slot of the last turn.
    previous_role = "assistant"
    for message in conversation.messages:
        role, texts = message["role"], [message["content"]]
        if role in ("user", "assistant") and "tool_calls" not in message:
            if role == previous_role and previous is not None and (role == "assistant" or previous == len(slots) - 1):
                earlier, slots[previous] = slots[previous], None
                texts = earlier[1] if earlier else []
                texts.append(message["content"])
            elif role == previous_role:
                slots.append(({"role": "assistant" if role == "user" else "user"}, []))
            previous, previous_role = len(slots), role
        slots.append((message, texts))
    messages = [{**message, "content": _joined(*texts)} for message, texts in filter(None, slots)]
    return replace(conversation, messages=messages)


def fill_empty_replies(conversation: Conversation, _: Dialect) -> Conversation:
    """Puts a space in each empty reply, such as one cut off while thinking, since some templates refuse those."""
    *earlier, last = conversation.messages
    filled = [
        {**message, "content": " "}
        if message["role"] == "assistant" and not message["content"] and "tool_calls" not in message
        else message
        for message in earlier
    ]
    return replace(conversation, messages=[*filled, last])


IN_ORDER: tuple[Rewrite, ...] = (
    short_call_ids,
    complete_tools,
    one_call_each,
    content_before_calls,
    tools_as_text,
    calls_as_text,
    results_as_text,
    one_system_message,
    system_as_user,
    alternate_roles,
    fill_empty_replies,
)
"""All rewrites, in order. Together they leave only alternating user and assistant turns, which any template shows."""

LAST_RESORTS: tuple[Rewrite, ...] = (tools_as_text, calls_as_text, results_as_text, system_as_user)
"""The rewrites that stray furthest from the model's training format. The search tries to drop these first."""
