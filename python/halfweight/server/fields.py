"""Reads a request's JSON, and its fields by type."""

import json
import math
from collections.abc import Mapping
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


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.30} is not a finite number")
    return number


STRICT_JSON = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)
"""Python's own takes NaN and Infinity."""


def parse_json(text: str | bytes, name: str, param: str | None = None) -> Any:
    """A value within the limit of nesting, whose strings are all valid Unicode."""
    too_deep = ApiError(f"{name} is nested over {limits.NESTING} levels deep: flatten it", param)
    try:
        value = STRICT_JSON.decode(text if isinstance(text, str) else text.decode("utf-8-sig"))
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(f"{name} is not valid JSON in UTF-8: {error}", param) from None

    level: list[Any] = [[value]]
    for _ in range(limits.NESTING + 1):
        inside = []
        for container in level:
            for item in (*container, *container.values()) if type(container) is dict else container:
                if type(item) is dict or type(item) is list:
                    inside.append(item)
                elif type(item) is str and not item.isascii():
                    _check_unicode(item, name, param)
        if not (level := inside):
            return value
    raise too_deep


def _check_unicode(text: str, name: str, param: str | None) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise ApiError(f"{name} holds {half}, half of a surrogate pair: cut text between characters", param) from None


def shown(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."


class Fields:
    """A JSON object whose fields are taken one by one, so that those left over can be refused. Null is absent."""

    def __init__(self, value: object, path: str = "") -> None:
        if not isinstance(value, dict):
            raise ApiError(f"{path or 'the body'} is {shown(value)}: give an object", path or None)
        self._given: dict[str, Any] = value
        self._left = {name: item for name, item in value.items() if item is not None}
        self._prefix = f"{path}." if path else ""

    def refuse(self, name: str, remedy: str) -> NoReturn:
        value = self._given.get(name)
        path = f"{self._prefix}{name:.100}"
        raise ApiError(f"{path} is {'missing' if value is None else shown(value)}: {remedy}", path)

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

    def items(self, name: str, most: int) -> list[Any]:
        items: list[Any] = self.get(name, list, [])
        if len(items) > most:
            self.refuse(name, f"give at most {most:,} items, not {len(items):,}")
        return items

    def inner(self, name: str) -> "Fields":
        """An object's fields; none if it is absent."""
        return Fields(self.get(name, dict, {}), self._prefix + name)

    def finish(self, harmless: frozenset[str] = frozenset(), neutral: Mapping[str, object] | None = None) -> None:
        """Refuses what is left, unless it is `harmless` or has the `neutral` value that asks for nothing."""
        for name, value in self._left.items():
            if name not in harmless and value != (neutral or {}).get(name):
                self.refuse(name, "halfweight does not support this, so leave it out")
