"""Encodes JSON in small pieces. One call of the encoder keeps the GIL until it ends, on whichever thread it runs."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

_OBJECTS = 16
_NUMBERS = 4096
"""How many objects, or numbers, are encoded in one piece. That takes about a millisecond at most."""


@dataclass(frozen=True)
class _LazyArray:
    items: Iterator[Any]
    batch: int


class _HoldsLazyArrayError(Exception):
    pass


def _unknown(value: object) -> NoReturn:
    raise _HoldsLazyArrayError if isinstance(value, _LazyArray) else TypeError(f"{type(value)} is not JSON")


# The output is pure ASCII, since some clients treat U+2028 or U+0085 in a stream as the end of a line.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False, default=_unknown).encode


def array(items: Iterable[Any], count: int, batch: int = _OBJECTS) -> Any:
    """A JSON array of `count` items. If they are many, each is made only when `pieces` comes to it."""
    return list(items) if count <= batch else _LazyArray(iter(items), batch)


def numbers(values: Sequence[int]) -> Any:
    return array(values, len(values), _NUMBERS)


def pieces(value: object) -> Iterable[str]:
    """The value's JSON text. It may hold the results of `array` and `numbers`, which are used up."""
    try:
        return (to_json(value),)
    except _HoldsLazyArrayError:
        return _split(value)


def _split(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield "{"
        for number, (key, item) in enumerate(value.items()):
            yield f"{',' if number else ''}{to_json(key)}:"
            yield from pieces(item)
        yield "}"
        return
    yield "["
    if isinstance(value, _LazyArray):
        for number, batch in enumerate(iter(lambda: list(itertools.islice(value.items, value.batch)), [])):
            yield f"{',' if number else ''}{to_json(batch)[1:-1]}"
    else:
        for number, item in enumerate(value):
            yield "," if number else ""
            yield from pieces(item)
    yield "]"
