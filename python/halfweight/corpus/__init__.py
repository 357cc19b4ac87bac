"""The texts and conversations that models are calibrated and scored on, read lazily from a file."""

import json
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from halfweight.base.progress import Progress, no_progress
from halfweight.corpus.records import has_records, plain_text, records
from halfweight.errors import Error

_CONVERSATION_KEYS = ("messages", "conversations", "conversation")
_SHAREGPT_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ["gpt", "chatgpt", "bing", "bard"], "assistant"
)
_FORM = 'give objects such as {"text": "A document."} or {"messages": [{"role": "user", "content": "Hello"}]}'


class RecordedChat(NamedTuple):
    messages: list[dict[str, Any]]
    tools: list[Any] | None
    place: str
    """Its position in the file, for error messages."""
    characters: int
    """Its length as JSON, which is about that of the text that a chat template makes of it."""


Entry = str | RecordedChat


def documents(path: Path, progress: Progress = no_progress) -> Iterator[Entry]:
    """The file's conversations, and its text in pieces, in their order.

    Joined, the pieces are the whole text: that of a text file, or those of the records with an empty line between them.
    """
    if not has_records(path):
        yield from plain_text(path, progress)
        return
    separator = ""
    for place, record in records(path, ("text", *_CONVERSATION_KEYS), ("system", "tools"), progress):
        document = _document(record, place)
        if isinstance(document, RecordedChat):
            if document.messages:
                yield document
        elif document:
            yield separator + document
            separator = "\n\n"


def read_corpus(path: Path) -> str:
    """All the text of a file that is small enough to hold in memory, without its conversations."""
    return "".join(document for document in documents(path) if isinstance(document, str))


def _document(record: object, place: str) -> Entry:
    fields = record if isinstance(record, dict) else {"messages" if isinstance(record, list) else "text": record}
    if isinstance(text := fields.get("text"), str):
        return _whole_characters(text, place)
    turns = _parsed(next((fields[key] for key in _CONVERSATION_KEYS if fields.get(key) is not None), None))
    if not isinstance(turns, list) or not all(map(_is_turn, turns)):
        raise Error(f'{place} has no "text" string or "messages" list, but is {reprlib.repr(record)}: {_FORM}')
    messages, tools = list(map(_message, turns)), _tools(fields.get("tools"), place)
    if isinstance(system := fields.get("system"), str) and system and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    as_json = json.dumps([messages, tools], ensure_ascii=False, default=str)
    return RecordedChat(messages, tools, place, len(_whole_characters(as_json, place)))


def _is_turn(turn: object) -> bool:
    return isinstance(turn, dict) and isinstance(turn.get("role", turn.get("from")), str)


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    if "role" not in turn:
        return {"role": _SHAREGPT_ROLES.get(turn["from"], turn["from"]), "content": turn.get("value")}
    # In Parquet, every message has all the keys that any message has, with null for those that it lacks.
    return {key: value for key, value in turn.items() if value is not None or key == "content"}


def _parsed(value: object) -> object:
    """Tables often hold messages and tools as JSON text, since their shapes differ from row to row."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _tools(tools: object, place: str) -> list[Any] | None:
    if not (listed := _parsed(tools)):
        return None
    if not isinstance(listed, list):
        raise Error(f'"tools" in {place} is {reprlib.repr(tools)}: give a list of function definitions')
    return listed


def _whole_characters(text: str, place: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Error(f"{place} has half of a character, {text[error.start]!a}: remove it or the record") from None
    return text
