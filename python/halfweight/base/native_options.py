"""Fills the C++ library's option structs, and reads its reports. The library itself checks the options' ranges."""

import dataclasses
import enum
import reprlib
from typing import TypeVar

from halfweight.errors import InvalidArgument

Struct = TypeVar("Struct")


def fill(struct: Struct, **values: object) -> Struct:
    """Sets fields of `struct`, and returns it. An enum is given by its member's name. None keeps the default."""
    for name, value in values.items():
        if value is None:
            continue
        default = getattr(struct, name)
        if isinstance(default, enum.Enum):
            choices = {member.name.replace("_", "-"): member for member in type(default)}
            if not isinstance(value, str) or value not in choices:
                raise InvalidArgument(f"{name} is {value!r}: choose one of {', '.join(choices)}")
            setattr(struct, name, choices[value])
            continue
        try:
            setattr(struct, name, value)
        except TypeError:
            raise InvalidArgument(f"{name} cannot be {reprlib.repr(value)}: check its type and range") from None
    return struct


def fields_of(report: object) -> dict[str, object]:
    """The fields of a native report, inherited ones included, or of a dataclass."""
    if dataclasses.is_dataclass(report):
        return vars(report)
    members = (member for kind in reversed(type(report).__mro__) for member in vars(kind).items())
    return {name: getattr(report, name) for name, member in members if isinstance(member, property)}
