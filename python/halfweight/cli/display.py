"""What commands print: results on standard output, everything else on standard error."""

import dataclasses
import enum
import json
import math
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path


def say(message: str) -> None:
    """One line on standard error."""
    print(" ".join(message.splitlines()), file=sys.stderr)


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


def fields_of(report: object) -> dict[str, object]:
    if dataclasses.is_dataclass(report):
        return vars(report)
    return {name: getattr(report, name) for name, member in vars(type(report)).items() if isinstance(member, property)}


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The first column is flush left, the others flush right."""
    from rich.console import Console
    from rich.table import Column, Table

    columns = [Column(name, justify="right" if number else "left") for number, name in enumerate(header)]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    # On a narrow terminal, a line that wraps is better than a figure cut short.
    Console(markup=False, highlight=False, emoji=False, width=1000).print(table)


def size_text(size: int) -> str:
    unit, name = (1e9, "GB") if size >= 1e9 else (1e6, "MB") if size >= 1e6 else (1e3, "kB")
    return f"{size / unit:.1f} {name}"
