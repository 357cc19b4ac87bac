"""Checks a conversation in OpenAI's form, and puts it into the one form that templates expect."""

import json
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from halfweight.errors import InvalidArgument

Message = Mapping[str, Any]

JSON = json.JSONDecoder(strict=False)
"""A JSON decoder that accepts the raw line breaks that models write in strings."""

THOUGHT_MARKS = tuple(f"{secrets.randbits(64):020}" for _ in range(2))
"""These stand around a thought that was given as a part of a message's content, until the model's tags replace them."""

ONLY_TEXT = "halfweight reads only text parts, also for a model that can see images"
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
"""For each type of part that is text, the key of its text."""

_MEDIA_KEYS = ("image_url", "image", "images", "input_audio", "audio_url", "video_url")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MAX_NESTING = 64  # The deepest nesting of a tool call's arguments.
_MAX_PARSED_VALUES = 100_000  # The most argument values in one message. Parsing more would hold the GIL too long.


class BadField(InvalidArgument):
    """An error in one field of a conversation, whose path is like `messages[2].content`."""

    def __init__(self, path: str, value: object, remedy: str) -> None:
        super().__init__(f"{path} is {'missing' if value is None else _brief(value)}: {remedy}")
        self.path = path


def _brief(value: object) -> str:
    if isinstance(value, list | dict) and len(value) > 8:  # Writing out megabytes would keep the GIL.
        return f"a {type(value).__name__} of {len(value):,} items"
    return f"{value!r:.60}"


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    """Each has a role and content, both strings. No field is null, and `tool_calls` is not empty."""
    tools: list[Any] | None


def as_object(value: Any, path: str, remedy: str = "give an object") -> Mapping[str, Any]:
    """Also takes a pydantic model, such as the message that OpenAI's client returned."""
    if hasattr(value, "model_dump"):
        value = value.model_dump()
    if not isinstance(value, Mapping):
        raise BadField(path, value, remedy)
    return value


def as_list(value: Any, path: str) -> Sequence[Any]:
    """Also takes a NumPy array, which is how pandas reads a column of conversations."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, Sequence | None) or isinstance(value, str):
        raise BadField(path, value, "give a list")
    return value or []


def string_in(fields: Mapping[str, Any], key: str, path: str) -> str:
    if not isinstance(value := fields.get(key), str):
        raise BadField(f"{path}.{key}", value, "give a string")
    return value


def arguments_json(arguments: object) -> str | None:
    """A call's arguments as JSON text. None unless they are an object that any client could read and send back."""
    if not isinstance(arguments, dict):
        return None
    level: list[Any] = [arguments]
    for _ in range(_MAX_NESTING):
        inside = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [item for item in inside if isinstance(item, dict | list)]):
            try:
                text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                text.encode()  # Fails on half of a surrogate pair.
            except ValueError:
                return None
            return text
    return None


def read_messages(messages: object) -> Iterator[dict[str, Any]]:
    """Copies of the messages, as `Conversation` holds them. One at a time, so that a caller can stop at a limit."""
    if not (given := as_list(messages, "messages")):
        raise BadField("messages", messages, "the conversation is empty, so give at least one message")
    return (_read_message(message, f"messages[{number}]") for number, message in enumerate(given))


def _read_message(given: object, path: str) -> dict[str, Any]:
    fields = as_object(given, path, 'that is not a message, so give {"role": ..., "content": ...}')
    message = {key: value for key, value in fields.items() if value is not None}
    role = string_in(message, "role", path)
    _refuse_media(message, path)
    if role == "assistant":
        message["content"] = message.get("content") or message.get("refusal") or ""
    message["content"] = _read_content(message.get("content"), f"{path}.content")
    if THOUGHT_MARKS[0] in message["content"] and role not in ("system", "developer", "assistant"):
        raise BadField(f"{path}.role", role, "only the system's and the assistant's messages can have thinking parts")
    for key in ("name", "tool_call_id"):
        if key in message:
            string_in(message, key, path)

    calls = as_list(message.pop("tool_calls", None), f"{path}.tool_calls")
    if calls and role != "assistant":
        raise BadField(f"{path}.role", role, "only the assistant's messages can have tool_calls")
    if calls:
        message["tool_calls"] = [_read_call(call, f"{path}.tool_calls[{number}]") for number, call in enumerate(calls)]
        values = 0
        for function in (call["function"] for call in message["tool_calls"]):
            if isinstance(text := function["arguments"], str):
                values += sum(map(text.count, ",[{"))  # An upper bound on the number of values.
            function["arguments"] = _read_arguments(function["arguments"], parse=values <= _MAX_PARSED_VALUES)
    # Clients and templates know the reasoning by different names.
    if reasoning := next((message[key] for key in _REASONING_KEYS if isinstance(message.get(key), str)), None):
        message |= dict.fromkeys(_REASONING_KEYS, reasoning)
    return message


def _read_content(content: object, path: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        problem = "the message has no content, so " if content is None else ""
        raise BadField(path, content, f"{problem}give a string or a list of text parts")
    text = "\n".join([_read_part(part, f"{path}[{number}]") for number, part in enumerate(content)])
    opening, closing = THOUGHT_MARKS
    return text.replace(f"\n{opening}", opening).replace(f"{closing}\n", closing)


def _refuse_media(fields: Mapping[str, Any], path: str) -> None:
    """Some clients send an image without a type, or beside the content."""
    for key in _MEDIA_KEYS:
        if fields.get(key) is not None and fields[key] != []:
            raise BadField(f"{path}.{key}", "given", ONLY_TEXT)


def _read_part(given: object, path: str) -> str:
    if isinstance(given, str):
        return given
    part = as_object(given, path)
    kind = part.get("type") or "text"
    if kind == "thinking":  # Mistral's form, also in the system message that it recommends for its reasoning models.
        return string_in(part, kind, path).join(THOUGHT_MARKS)
    if not isinstance(kind, str) or kind not in TEXT_PARTS:
        raise BadField(f"{path}.type", kind, ONLY_TEXT)
    _refuse_media(part, path)
    return string_in(part, TEXT_PARTS[kind], path)


def _read_call(given: object, path: str) -> dict[str, Any]:
    call = {key: value for key, value in as_object(given, path).items() if value is not None}
    if "id" in call:
        string_in(call, "id", path)
    # transformers also takes a bare function in place of a call.
    function = as_object(call.get("function", call if "name" in call else None), f"{path}.function")
    name = string_in(function, "name", f"{path}.function")
    return {"type": "function", **call, "function": {"name": name, "arguments": function.get("arguments")}}


def _read_arguments(given: object, *, parse: bool) -> Mapping[str, Any]:
    """Converts a call's arguments from JSON text, as the API has them, to the object that templates expect.

    Malformed arguments are shown to the model as text. Refusing them would fail every later turn of the conversation.
    """
    if given is None or isinstance(given, Mapping):
        return given or {}
    if isinstance(given, str) and parse:
        try:
            parsed = JSON.decode(given.strip() or "null")
        except (RecursionError, ValueError):
            parsed = given
        if parsed is None or arguments_json(parsed) is not None:
            return parsed or {}
    return {"unparsed_arguments": given}
