"""Fills the native option structs. The C++ library judges the values; here they only have to fit its types."""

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
