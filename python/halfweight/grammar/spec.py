"""A `StructuredOutputsParams` as it travels to a worker."""

import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from halfweight.errors import InvalidArgument
from halfweight.grammar.limits import SOURCE_BYTES
from halfweight.sampling_params import StructuredOutputsParams


@dataclass(kw_only=True)
class FramedOutputs(StructuredOutputsParams):
    """A constraint on the answer of a reply that has other parts too."""

    frame: str
    """Lark for the whole reply, in which `@answer` stands for the answer."""


class GrammarSpec(NamedTuple):
    """Equal specs share their workers."""

    label: str
    data: bytes
    """A JSON object, which `translation.compile_matcher` reads."""
    client: Hashable
    """Whose grammar it is. Clients never share a worker, so none can crash another's or learn from its cache."""

    @classmethod
    def of(cls, params: StructuredOutputsParams, client: Hashable = None) -> "GrammarSpec":
        form, value = params.form()
        fields = {name: getattr(params, name) for name in ("label", "strict", "thought_start", "thought_end")}
        fields["frame"] = params.frame if isinstance(params, FramedOutputs) else None
        try:
            data = json.dumps({**fields, "form": form, "value": value}, ensure_ascii=False, default=_plain).encode()
        except RecursionError:
            raise InvalidArgument(f"{params.label} is nested too deeply: simplify it") from None
        except UnicodeEncodeError:
            raise InvalidArgument(f"{params.label} has text that is not valid Unicode: use UTF-8") from None
        except (TypeError, ValueError) as error:
            raise InvalidArgument(f"{params.label} cannot be used ({error}): give only what JSON can hold") from None
        if len(data) > SOURCE_BYTES:
            raise InvalidArgument(f"{params.label} has {len(data):,} bytes: give at most {SOURCE_BYTES:,}")
        return cls(params.label, data, client)


def _plain(value: object) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence):
        return list(value)
    raise TypeError(f"it holds a {type(value).__name__}")
