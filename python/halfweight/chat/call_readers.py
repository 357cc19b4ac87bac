"""One reader for each syntax of tool calls. Only a well-formed call of a tool that was offered counts."""

import ast
import json
import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from halfweight.chat.messages import JSON, arguments_json
from halfweight.chat.parameters import Parameter, Parameters, type_name

Functions = Mapping[str, Mapping[str, Any]]
"""The functions that may be called, by name."""

SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"[\s;,]*")
_NAME_THEN_ARGUMENTS = re.compile(r"([^\[{]*)(?:\[CALL_ID\]\w*)?\[ARGS\]")

_XML_FUNCTION = re.compile(r"\s*+<function=([^\n]*?)>\s*+(?=<parameter=|</function>)")
_XML_PARAMETER = re.compile(r"<parameter=([^>\n]*)>\n?")
# Models sometimes leave out a value's closing tag. That tag in the middle of a value does not end it.
_XML_VALUE_END = re.compile(r"(?:\n?</parameter>\s*+|\n)(?=<parameter=|</function>)")

_PYTHON_FUNCTION = re.compile(r"[\s,]*+([^\n(),<]++)\(\s*")
_PYTHON_KEYWORD = re.compile(r"([^\n=(),]++)=\s*")
_PYTHON_PART = re.compile(r""" "(?:\\.|[^"\\])*+" | '(?:\\.|[^'\\])*+' | [^"'()\[\]{},]++ | [^"'] """, re.S | re.X)
_NOT_A_VALUE = object()


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str
    """A JSON object."""
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}")


class Found(NamedTuple):
    calls: list[Call]
    others: str
    """The text of the entries that are well-formed but are not calls, such as those that name an unknown tool."""
    end: int


Reader = Callable[[str, int, Functions], Found | None]
"""Reads what is written from a position in a text. None: it is malformed, or has not ended yet."""


def skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def json_at(text: str, start: int) -> tuple[Any, int]:
    """The value, or None if there is none, and its end."""
    try:
        return JSON.raw_decode(text, skip(SPACE, text, start))
    except (RecursionError, ValueError):
        return None, start


def _call(name: object, arguments: object, functions: Functions) -> Call | None:
    if isinstance(name, str) and name in functions and (written := arguments_json(arguments)) is not None:
        return Call(name, written)
    return None


def _json_call(value: Any, functions: Functions) -> Call | None:
    if not isinstance(value, dict):
        return None
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):  # Some models write the arguments as JSON text.
        arguments, _ = json_at(arguments, 0)
    return _call(value.get("name"), arguments, functions)


def read_objects(text: str, start: int, functions: Functions) -> Found | None:
    """`{"name": ..., "parameters": ...}`, once or several times in a row."""
    calls: list[Call] = []
    while True:
        value, end = json_at(text, start)
        if (call := _json_call(value, functions)) is None:
            return Found(calls, "", start) if calls else None
        calls.append(call)
        start = skip(_SEPARATOR, text, end)


def read_json(text: str, start: int, functions: Functions) -> Found | None:
    """`{"name": ..., "arguments": ...}`, or a list of such objects."""
    value, end = json_at(text, start)
    if not isinstance(value, list | dict):
        return None
    entries = [(entry, _json_call(entry, functions)) for entry in (value if isinstance(value, list) else [value])]
    others = "".join(json.dumps(entry) for entry, call in entries if not call)
    return Found([call for _, call in entries if call], others, end)


def read_mistral(text: str, start: int, functions: Functions) -> Found | None:
    """`name[ARGS]{...}`, or JSON as Mistral's earlier models write it."""
    if not (head := _NAME_THEN_ARGUMENTS.match(text, start)):
        return read_json(text, start, functions)
    arguments, end = json_at(text, head.end())
    if not isinstance(arguments, dict | str):
        return None
    call = _json_call({"name": head[1].strip(), "arguments": arguments}, functions)
    return Found([call] if call else [], "", end)


def _literal(text: str) -> Any:
    """A value in JSON or in Python, between which models waver. Nothing is executed."""
    try:
        return JSON.decode(text)
    except (RecursionError, ValueError):
        try:
            return json.loads(json.dumps(ast.literal_eval(text.strip())))
        except (MemoryError, OverflowError, RecursionError, SyntaxError, TypeError, ValueError):
            return _NOT_A_VALUE


def _typed(text: str, parameter: Parameter, *, is_constrained: bool) -> Any:
    """The value of bare text. Only the schema can tell the string "12" from the number."""
    if text in parameter.choices:
        return text
    if parameter.is_free_text:
        return None if text in ("null", "None") and "null" in (parameter.types or ()) else text
    value = _literal(text)
    if isinstance(value, str) and not is_constrained and value not in parameter.choices:
        return text  # The quotes are a part of the string.
    fits = value is not _NOT_A_VALUE and (parameter.types is None or type_name(value) in parameter.types)
    return value if fits else text


def read_xml(text: str, start: int, functions: Functions, *, is_constrained: bool = False) -> Found | None:
    """`<function=name>`, then `<parameter=name>value</parameter>` for each argument, and `</function>`.

    A model writes every string bare. But if the call `is_constrained`, the grammar has put JSON's quotes around each
    string whose schema says more than its type, such as its pattern or its length.
    """
    if not (head := _XML_FUNCTION.match(text, start)):
        return None
    parameters, arguments, position = Parameters(functions.get(head[1], {})), {}, head.end()
    while name := _XML_PARAMETER.match(text, position):
        # The search starts at the line break after the name, which is also the last one of an empty value.
        if not (end := _XML_VALUE_END.search(text, name.end(1) + 1)):
            return None
        written = text[name.end() : end.start()]
        arguments[name[1]] = _typed(written, parameters[name[1]], is_constrained=is_constrained)
        position = end.end()
    if not text.startswith("</function>", position):
        return None
    call = _call(head[1], arguments, functions)
    return Found([call] if call else [], "", position + len("</function>"))


def _python_value_end(text: str, position: int) -> int | None:
    """The position of the comma or the parenthesis after an argument."""
    depth = 0
    while part := _PYTHON_PART.match(text, position):
        if depth == 0 and part[0] in (",", ")"):
            return position
        depth += (part[0] in ("(", "[", "{")) - (part[0] in (")", "]", "}"))
        position = part.end()
    return None


def read_python(text: str, start: int, functions: Functions) -> Found | None:
    """`name(parameter=value, ...)`, once or several times in a row."""
    calls, others, position = [], "", start
    while head := _PYTHON_FUNCTION.match(text, position):
        arguments, position = {}, head.end()
        while keyword := _PYTHON_KEYWORD.match(text, position):
            end = _python_value_end(text, keyword.end())
            if end is None or (value := _literal(text[keyword.end() : end])) is _NOT_A_VALUE:
                return None
            arguments[keyword[1].rstrip()], position = value, skip(_SEPARATOR, text, end)
        if not text.startswith(")", position):
            return None
        position += 1
        if call := _call(head[1], arguments, functions):
            calls.append(call)
        else:
            others += text[head.start(1) : position]
    return Found(calls, others, position) if position > start else None
