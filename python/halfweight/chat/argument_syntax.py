"""The ways to write a call's arguments: as text in a prompt, and as a grammar for a reply."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from halfweight import grammar
from halfweight.chat.parameters import Parameter, Parameters
from halfweight.errors import InvalidArgument

# Any text in which `call_readers.read_xml` would not find the end of a value.
_BARE_TEXT = r"(/(?s:.*)/ & ~/(?s:.*)(<\/parameter>|<parameter=|<\/function>)(?s:.*)/)"


def to_json(value: Any) -> str:
    """JSON as chat templates write it, without escaping characters outside ASCII."""
    return json.dumps(value, ensure_ascii=False)


class ArgumentSyntax(Protocol):
    def write(self, arguments: Mapping[str, Any]) -> str: ...

    def lark(self, rule: str, function: Mapping[str, Any]) -> Iterable[str]:
        """Lark rules, of which `rule` matches the function's arguments. The others' names start with its name."""


def _label(function: Mapping[str, Any]) -> str:
    return f"the parameters of the tool {function['name']!r:.80}"


@dataclass(frozen=True)
class JsonArguments:
    """One JSON object, spaced as in the model's training. With free spacing it can write blanks for ever."""

    separators: tuple[str, str] = (", ", ": ")

    def write(self, arguments: Mapping[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False, separators=self.separators)

    def lark(self, rule: str, function: Mapping[str, Any]) -> list[str]:
        schema = {"type": "object", **(function.get("parameters") or {"additionalProperties": False})}
        return [f"{rule}: {self.value_lark(schema, strict=function.get('strict') is True, label=_label(function))}"]

    def value_lark(self, schema: Mapping[str, Any], *, strict: bool, label: str) -> str:
        item, key = self.separators
        spacing = {"whitespace_flexible": False, "item_separator": item, "key_separator": key}
        return grammar.json_schema({**schema, "x-guidance": spacing}, strict=strict, label=label)


JSON_ARGUMENTS = JsonArguments()


@dataclass(frozen=True, kw_only=True)
class NamedArguments:
    """Each argument by itself, as `before_name`, its name, `before_value`, its value in JSON, and `after_value`."""

    before_name: str = ""
    before_value: str
    after_value: str = ""
    separator: str = ""
    bare_strings: bool = False
    """Whether a string is written as it is, without JSON's quotes and escapes."""

    def write(self, arguments: Mapping[str, Any]) -> str:
        return self.separator.join(
            f"{self.before_name}{name}{self.before_value}{self._text(value)}{self.after_value}"
            for name, value in arguments.items()
        )

    def lark(self, rule: str, function: Mapping[str, Any]) -> Iterator[str]:
        parameters, separator = Parameters(function), grammar.literal(self.separator)
        if function.get("strict") is True and (keywords := parameters.joint_keywords()):
            raise InvalidArgument(
                f"{_label(function)} cannot be used ({', '.join(keywords):.80} cannot be enforced in this model's "
                "style of calls): change them, or turn the tool's strict off"
            )
        if unnamed := parameters.unnamed():
            name = rf"{grammar.literal(self.before_name)} /[\w.\-]+/ {grammar.literal(self.before_value)}"
            yield from [
                f"{rule}: ({rule}_item ({separator} {rule}_item)*)?",
                f"{rule}_item: {rule.upper()}_NAME {rule}_value",
                f"{rule.upper()}_NAME: {name}",
                *self._value_lark(f"{rule}_value", unnamed, function),
            ]
            return

        # `first_N` matches the arguments from number N on if none came before them, and `more_N` if one did.
        names = list(parameters)
        yield from [f"{rule}: {rule}_first_0", f'{rule}_first_{len(names)}: ""', f'{rule}_more_{len(names)}: ""']
        for number, name in enumerate(names):
            value, first, more = f"{rule}_value_{number}", f"{rule}_first_{number + 1}", f"{rule}_more_{number + 1}"
            item = f"{grammar.literal(self.before_name + name + self.before_value)} {value}"
            is_optional = name not in parameters.required
            yield from [
                f"{rule}_first_{number}: {item} {more}" + (f" | {first}" if is_optional else ""),
                f"{rule}_more_{number}: {separator} {item} {more}" + (f" | {more}" if is_optional else ""),
                *self._value_lark(value, parameters[name], function),
            ]

    def _text(self, value: Any) -> str:
        return value if self.bare_strings and isinstance(value, str) else to_json(value)

    def _value_lark(self, rule: str, parameter: Parameter, function: Mapping[str, Any]) -> list[str]:
        """A bare string shares a terminal with `after_value`, since the lexer would otherwise run on past its end.

        llguidance applies a pattern, a format or a length only to JSON, so a string that has one keeps its quotes.
        """
        end, terminal = grammar.literal(self.after_value), rule.upper()
        if self.bare_strings and (parameter.is_free_text or parameter.choices):
            text = " | ".join(grammar.literal(self._text(choice)) for choice in parameter.choices) or _BARE_TEXT
            return [f"{rule}: {terminal}", f"{terminal}: ({text}) {end}"]
        strict, label = function.get("strict") is True, _label(function)
        value = JSON_ARGUMENTS.value_lark(parameter.standalone_schema(), strict=strict, label=label)
        return [f"{rule}: {rule}_json {end}", f"{rule}_json: {value}"]
