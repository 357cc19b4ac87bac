"""Finds the fewest rewrites with which a template shows all of a conversation.

What a template leaves out can depend on where it stands: Mistral's shows the system message only if a user's message
comes last. So the template is tried on an outline of the conversation itself, with a short label for each text, and
the labels are looked for in the prompt. Outlines repeat from request to request, so the answer is remembered.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from halfweight.chat import sandbox
from halfweight.chat.messages import Conversation
from halfweight.chat.rewrites import IN_ORDER, LAST_RESORTS, Dialect, Rewrite

_OPTIONAL_FIELDS = ("name", "tool_call_id", "reasoning_content")
_MOST_VARIABLES = 64
_LONGEST_VARIABLE = 100


class _Shape(NamedTuple):
    """What a template may treat differently in a message."""

    role: str
    has_content: bool
    calls: int  # Counted up to 2, since templates treat all larger numbers alike.
    calls_have_ids: bool
    fields: tuple[str, ...]


class _Outline(NamedTuple):
    messages: tuple[_Shape, ...]
    tools: frozenset[tuple[bool, bool]]
    """For each kind of tool, whether it has a description, and whether its parameters have properties."""
    variables: tuple[tuple[str, object], ...]


def find_rewrites(
    source: str, conversation: Conversation, variables: Mapping[str, object], dialect: Dialect
) -> Sequence[Rewrite]:
    """The rewrites to apply, in order. There are none if the template already shows the whole conversation."""
    small = (
        (name, value)
        for name, value in variables.items()
        if isinstance(value, bool | int | str) and len(name) + len(str(value)) <= _LONGEST_VARIABLE
    )
    outline = _Outline(
        _thinned(map(_shape, conversation.messages), ("user", "assistant")),
        frozenset(map(_tool_shape, conversation.tools or ())),
        tuple(itertools.islice(small, _MOST_VARIABLES)),
    )
    return _search(source, outline, dialect)


def rewritten(conversation: Conversation, rewrites: Iterable[Rewrite], dialect: Dialect) -> Conversation:
    for rewrite in rewrites:
        conversation = rewrite(conversation, dialect)
    return conversation


def _shape(message: Mapping[str, Any]) -> _Shape:
    calls = message.get("tool_calls", ())
    fields = tuple(name for name in _OPTIONAL_FIELDS if name in message)
    return _Shape(message["role"], bool(message["content"]), min(len(calls), 2), all("id" in c for c in calls), fields)


def _tool_shape(tool: Any) -> tuple[bool, bool]:
    function = tool.get("function") if isinstance(tool, dict) else None
    if not isinstance(function, dict):
        return True, True
    parameters = function.get("parameters")
    return isinstance(function.get("description"), str), isinstance(parameters, dict) and "properties" in parameters


def _thinned(shapes: Iterable[_Shape], roles: Sequence[str]) -> tuple[_Shape, ...]:
    """Shortens an outline by dropping repeats, so that a growing conversation keeps the same outline.

    The messages are split into stretches that each start with `roles[0]`, and each stretch is thinned by the remaining
    roles. The first two stretches of each kind are kept, and so is the last stretch.
    """
    stretches: list[list[_Shape]] = []
    for shape in shapes:
        if not stretches or not roles or shape.role == roles[0]:
            stretches.append([])
        stretches[-1].append(shape)
    seen: collections.Counter[tuple[_Shape, ...]] = collections.Counter()
    kept: list[_Shape] = []
    for stretch in stretches:
        kind = _thinned(stretch, roles[1:]) if len(stretch) > 2 else tuple(stretch)
        seen[kind] += 1
        if seen[kind] <= 2 or stretch is stretches[-1]:
            kept += kind
    return tuple(kept)


def _example(outline: _Outline) -> tuple[Conversation, list[str]]:
    """A conversation of that outline, and the labels that stand for its texts."""
    labels: list[str] = []

    def label() -> str:
        labels.append(f"8642{len(labels):06}")
        return labels[-1]

    messages: list[dict[str, Any]] = []
    call_ids = ["call_0", "call_1"]
    for shape in outline.messages:
        message = {"role": shape.role, "content": label() if shape.has_content else ""}
        calls = [
            {"type": "function", "function": {"name": label(), "arguments": {"text": label()}}}
            | ({"id": call_id} if shape.calls_have_ids else {})
            for call_id in call_ids[: shape.calls]
        ]
        message |= dict.fromkeys(shape.fields, call_ids[bool(messages) and messages[-1]["role"] == "tool"])
        messages.append({**message, "tool_calls": calls} if calls else message)
    tools = []
    for has_description, has_properties in sorted(outline.tools):
        function: dict[str, Any] = {"name": label()}
        if has_description:
            function["description"] = "A tool."
        if has_properties:
            text = {"type": "string", "description": "A text."}
            function["parameters"] = {"type": "object", "properties": {"text": text}, "required": ["text"]}
        tools.append({"type": "function", "function": function})
    return Conversation(messages, tools or None), labels


@functools.lru_cache(maxsize=64)
def _search(source: str, outline: _Outline, dialect: Dialect) -> tuple[Rewrite, ...]:
    example, labels = _example(outline)

    def missing_texts(conversation: Conversation) -> float:
        given = {"documents": None, **dict(outline.variables), **vars(conversation)}
        try:
            prompt = sandbox.render(source, given)
        except sandbox.TemplateRefusal:
            return math.inf
        shown = {part[:6] for part in prompt.split("8642")}
        return sum(label[4:] not in shown for label in labels)

    as_given = missing_texts(example)
    if as_given == 0:
        return ()
    if not outline.tools and not any(shape.calls or shape.role == "tool" for shape in outline.messages):
        turns = [{**message, "content": "a"} for message in example.messages if message["role"] != "system"]
        if turns and missing_texts(Conversation(turns, None)) == math.inf:
            return ()  # The template refuses the order of the turns, and its own words say what to change.

    kept, best = IN_ORDER, rewritten(example, IN_ORDER, dialect)
    least = missing_texts(best)
    # Start from all rewrites, and drop each that is not needed. Two passes, since dropping one can free another.
    for rewrite in 2 * [*LAST_RESORTS, *(rewrite for rewrite in reversed(IN_ORDER) if rewrite not in LAST_RESORTS)]:
        if rewrite in kept:
            fewer = tuple(other for other in kept if other is not rewrite)
            candidate = rewritten(example, fewer, dialect)
            lost = least if candidate == best else missing_texts(candidate)
            if lost <= least:
                kept, best, least = fewer, candidate, lost
    return kept if least < as_given else ()
