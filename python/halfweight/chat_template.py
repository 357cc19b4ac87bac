"""Renders chat templates in Jinja's sandbox, with the settings and helpers that transformers gives them."""

import functools
import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from halfweight.errors import InvalidArgument


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares the type

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().astimezone().strftime(pattern)
    return environment.from_string(source)


def _plain_message(message: object) -> dict[str, Any]:
    """The message without null fields, and with content that is a list of text parts joined."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidArgument(f'{message!r:.60} is not a message: give {{"role": ..., "content": ...}}')
    plain = {key: value for key, value in message.items() if value is not None}
    content = plain.get("content", "")
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        plain["content"] = "\n".join(part["text"] for part in content)
    elif not isinstance(content, str):
        raise InvalidArgument(f"a message's content is {content!r:.60}: give a string or a list of text parts")
    if "content" not in plain and plain["role"] != "assistant":
        raise InvalidArgument(f"a {plain['role']} message has no content: add it")
    return plain


def plain_messages(messages: Sequence[object]) -> list[dict[str, Any]]:
    """Checked copies of the messages. Only the assistant's may lack content, which is a string."""
    if not messages:
        raise InvalidArgument("the conversation is empty: give at least one message")
    return [_plain_message(message) for message in messages]


def edit_users_text(
    messages: Sequence[Mapping[str, Any]], variables: Mapping[str, object], edit: Callable[[str], str]
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Copies with `edit` applied to every string, at any depth and in keys too, except the assistant's content."""

    def edited(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {edited(key): edited(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return tuple(map(edited, value))
        return edit(value) if isinstance(value, str) else value

    try:
        copies, variables_copy = edited((messages, variables))
    except RecursionError:
        raise InvalidArgument("a message or a template variable is nested too deeply: flatten it") from None
    for message, copy in zip(messages, copies, strict=True):
        if message["role"] == "assistant" and "content" in message:
            copy["content"] = message["content"]
    return list(copies), variables_copy


def render(source: str, variables: Mapping[str, Any]) -> str:
    """With the variable `continue_final_message`, the text stops where the last message's content does."""
    if not variables.get("continue_final_message"):
        return _render(source, variables)
    if variables.get("add_generation_prompt"):
        raise InvalidArgument("continue_final_message and add_generation_prompt are both true: choose one")
    *earlier, last = variables["messages"]
    end = f"{secrets.randbits(64):020}"
    text = _render(source, {**variables, "messages": [*earlier, {**last, "content": last.get("content", "") + end}]})
    if end not in text:
        raise InvalidArgument("the chat template leaves out the message to be continued: end with another")
    return text[: text.rindex(end)]


def _render(source: str, variables: Mapping[str, object]) -> str:
    try:
        # By way of JSON, so that a template reaches no method of the caller's objects.
        return _compile(source).render(json.loads(json.dumps({"tools": None, "documents": None, **variables})))
    except Exception as error:  # A template is a program, and can fail as one.
        raise InvalidArgument(f"the chat template refused the conversation: {error}") from error
