"""What commands print: results on standard output, everything else on standard error.

Text from a model or a file can hold control characters, which a terminal would obey. They are spelled out, as in
`\\x1b`, in every message, and in all results that go to a terminal. Results that go to a file or a pipe stay exact.
"""

import contextlib
import enum
import json
import logging
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from halfweight.base.native_options import fields_of

# Tabs and line feeds are layout. A carriage return is dropped: it is half of a line end, or it would hide the line.
_SPELLED = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"}
_SPELLED[ord("\r")] = ""


class _Escaping:
    """A text stream that spells out control characters."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(text.translate(_SPELLED))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def escaping_output() -> Iterator[None]:
    """Keeps the control characters in what is printed or logged from the terminal."""
    last_resort = logging.lastResort
    logging.lastResort = logging.StreamHandler(_Escaping(sys.stderr))
    logging.lastResort.setLevel(logging.WARNING)
    is_terminal = sys.stdout is not None and sys.stdout.isatty()
    try:
        with contextlib.redirect_stdout(_Escaping(sys.stdout)) if is_terminal else contextlib.nullcontext():
            yield
    finally:
        logging.lastResort = last_resort


def say(message: str) -> None:
    """Prints one line on standard error."""
    print(" ".join(message.splitlines()), file=_Escaping(sys.stderr))


def say_all(messages: Iterable[str]) -> None:
    for message in messages:
        say(message)


def print_json(report: object) -> None:
    print(json.dumps(_plain(report)))


def _plain(value: object) -> object:
    """A value for JSON. A native report or a dataclass becomes an object of its fields."""
    match value:
        case float():
            return value if math.isfinite(value) else None
        case None | int() | str():
            return value
        case enum.Enum():
            return value.name
        case Path():
            return str(value)
        case list():
            return [_plain(item) for item in value]
        case dict():
            return {key: _plain(item) for key, item in value.items()}
    return _plain(fields_of(value))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The first column is flush left, the others flush right."""
    from rich.console import Console
    from rich.table import Column, Table

    columns = [Column(name, justify="right" if number else "left") for number, name in enumerate(header)]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    # On a narrow terminal, a line that wraps is better than a figure cut short.
    Console(markup=False, highlight=False, emoji=False, color_system=None, width=1000).print(table)
