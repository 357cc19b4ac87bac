"""Respells a tool's schema in the keywords that the library shows to the model.

The library writes `any` for a `$ref`, an `anyOf` or an `enum` without a type. pydantic and Zod use these for every
nested object and optional field, whose form the model would then have to guess.
"""

import json
from collections.abc import Mapping
from typing import Any

from halfweight.chat.parameters import list_in, resolved

_DEEPEST = 4  # The most references within one another.


class JsonText(str):
    """A list or an object as text, to be shown without quotes. The library would write it as one word of any length."""


def spelled_out(parameters: Mapping[str, Any], room: int) -> dict[str, Any]:
    """`room` is about how many characters the references may add. They could double the schema at each level.

    A reference stays past these limits, or if it is within its own definition.
    """

    def respelled(given: Any, within: tuple[str, ...]) -> Any:
        nonlocal room
        if not isinstance(given, Mapping):
            return given
        schema = dict(given)
        if "$ref" in schema and schema["$ref"] not in within and len(within) < _DEEPEST and room > 0:
            within, schema = (*within, schema["$ref"]), dict(resolved(schema, parameters))
            room -= len(str(schema))
        if isinstance(properties := schema.get("properties"), Mapping):
            schema["properties"] = {name: respelled(inner, within) for name, inner in properties.items()}
        if "items" in schema:
            schema["items"] = respelled(schema["items"], within)
        if branches := list_in(schema, "anyOf") or list_in(schema, "oneOf"):
            others = [respelled(branch, within) for branch in branches if branch != {"type": "null"}]
            schema = {keyword: value for keyword, value in schema.items() if keyword not in ("anyOf", "oneOf")}
            if len(others) == 1 and isinstance(others[0], Mapping):
                schema = {**others[0], **schema, "nullable": len(others) < len(branches)}
            elif others and "properties" not in schema:
                schema["oneOf"] = others
        if isinstance(default := schema.get("default"), list | dict):
            schema["default"] = JsonText(json.dumps(default, ensure_ascii=False, separators=(",", ":")))
        if isinstance(schema.get("const"), str):
            schema["enum"] = [schema["const"]]
        if (choices := list_in(schema, "enum")) and all(isinstance(choice, str) for choice in choices):
            schema.setdefault("type", "string")
        return schema

    shown = respelled(parameters, ())
    return {"type": "object", **{key: value for key, value in shown.items() if key not in ("$defs", "definitions")}}
