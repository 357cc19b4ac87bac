"""The options and the output that benchmarks share."""

import re
from collections.abc import Sequence
from typing import Annotated

from typer import Option

from halfweight import InvalidArgument, _native
from halfweight.base.native_options import fill

TECHNIQUES = ["unified-softmax", "flat-gemm", "dispatch", "persistent"]

Batches = Annotated[list[str] | None, Option(metavar="N,...", help="The batch sizes to time.  [default: 1,16]")]
Profile = Annotated[bool, Option("--profile", help="Show a step's phases, each beside its floor.")]
Without = Annotated[
    list[str] | None, Option(metavar="NAME,...", help=f"Switch off, on the GPU: {', '.join(TECHNIQUES)}.")
]


def techniques_without(values: list[str] | None) -> _native.Techniques:
    off = names("--without", values, TECHNIQUES)
    return fill(_native.Techniques(), **{name.replace("-", "_"): False for name in off})


def batch_sizes(values: list[str] | None) -> list[int]:
    return sizes("--batch", values) or [1, 16]


def sizes(option: str, values: list[str] | None) -> list[int]:
    """The numbers of an option that takes a list and may be repeated."""
    if not values:
        return []
    joined = ",".join(values)
    if not re.fullmatch(r" *\d{1,9} *(, *\d{1,9} *)*", joined):
        raise InvalidArgument(f"{option} is {joined!r}: give sizes with commas between them, such as 1,16,64")
    return [int(size) for size in joined.split(",")]


def names(option: str, values: list[str] | None, choices: Sequence[str]) -> list[str]:
    """The distinct names in an option that takes a list and may be repeated."""
    given = [name.strip() for value in values or [] for name in value.split(",")]
    for name in given:
        if name not in choices:
            raise InvalidArgument(f"{option} is {name!r}: choose among {', '.join(choices)}")
    return list(dict.fromkeys(given))


def device_line(name: str, bytes_per_second: float) -> str:
    return f"Device: {name}, reading {bytes_per_second / 1e9:,.0f} GB/s"


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:,.1f}"
