"""Validates a request's JSON field by field, and stops at the first fault, so a huge bad body costs little."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar, overload

from halfweight.server import limits
from halfweight.server.errors import ApiError

T = TypeVar("T")

_KINDS: dict[type, str] = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}


def shown(value: object) -> str:
    """The start of a value's JSON. The rest, which may be megabytes, is not encoded."""
    text = ""
    for piece in json.JSONEncoder(ensure_ascii=False).iterencode(value):
        if len(text := text + piece) > 60:
            return f"{text[:57]}..."
    return text


class Fields:
    """A JSON object whose fields are taken one by one, so that the rest can be refused. A null counts as absent."""

    def __init__(self, value: object, path: str = "") -> None:
        if not isinstance(value, dict):
            raise ApiError(f"{path or 'the body'} is {shown(value)}: give an object", path or None)
        self._given: dict[str, Any] = value
        self._left = {name: item for name, item in value.items() if item is not None}
        self._prefix = f"{path}." if path else ""

    def refuse(self, name: str, remedy: str) -> NoReturn:
        value = self._given.get(name)
        path = self.path_of(name)
        raise ApiError(f"{path} is {'missing' if value is None else shown(value)}: {remedy}", path)

    def path_of(self, name: str) -> str:
        return f"{self._prefix}{name:.100}"

    def has(self, name: str) -> bool:
        return name in self._left

    def given(self, name: str) -> Any:
        """A field's value, whether or not it has been taken. This does not take it."""
        return self._given.get(name)

    def any(self, name: str) -> Any:
        return self._left.pop(name, None)

    @overload
    def get(self, name: str, kind: type[T]) -> T | None: ...
    @overload
    def get(self, name: str, kind: type[T], default: T) -> T: ...
    def get(self, name: str, kind: type[Any], default: Any = None) -> Any:
        value = self.any(name)
        if value is None:
            return default
        if kind is int and type(value) is float and value.is_integer():
            return int(value)
        if kind is float and type(value) is int and value.bit_length() < 1024:
            return float(value)
        if type(value) is not kind:
            self.refuse(name, f"give {_KINDS[kind]}")
        return value

    def need(self, name: str, kind: type[T]) -> T:
        value = self.get(name, kind)
        if value is None:
            self.refuse(name, f"give {_KINDS[kind]}")
        return value

    def integer(self, name: str, least: int, most: int = 2**31 - 1) -> int | None:
        value = self.get(name, int)
        if value is not None and not least <= value <= most:
            self.refuse(name, f"give an integer from {least} to {most}")
        return value

    def choice(self, name: str, options: Sequence[str], default: str | None = None) -> str:
        """One of `options`. Without a default, the field is needed."""
        value = default if (given := self.any(name)) is None else given
        if value not in options:
            self.refuse(name, f"choose one of {', '.join(options)}")
        return str(value)

    def items(self, name: str, most: int) -> list[Any]:
        items: list[Any] = self.get(name, list, [])
        if len(items) > most:
            self.refuse(name, f"give at most {most:,} items, not {len(items):,}")
        return items

    def objects(self, name: str, most: int = limits.JSON_NODES) -> Iterator["Fields"]:
        """The fields of each object in a list. An absent list counts as empty."""
        path = self.path_of(name)
        return (Fields(item, f"{path}[{number}]") for number, item in enumerate(self.items(name, most)))

    def inner(self, name: str) -> "Fields":
        """The fields of a nested object. An absent object counts as empty."""
        return Fields(self.get(name, dict, {}), self._prefix + name)

    def refuse_rest(
        self, ignored: frozenset[str] = frozenset(), unsupported: Mapping[str, object] | None = None
    ) -> None:
        """Refuses any field not yet taken, unless it is `ignored` or has the value that `unsupported` allows it."""
        for name, value in self._left.items():
            if name not in ignored and value != (unsupported or {}).get(name):
                self.refuse(name, "halfweight does not support this, so leave it out")
