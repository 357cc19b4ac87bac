"""Rewrites a JSON schema into one that llguidance can enforce.

Every rewrite of a strict schema keeps or narrows the set of valid values, so that the output is valid under the
original. A schema that is not strict also loses the constraints that cannot be enforced.
"""

import json
import math
import re
from typing import Any

from llguidance import LLMatcher

Schema = dict[str, Any]

_HOLD_SCHEMAS = (
    *("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"),
    *("not", "if", "then", "else", "contains", "unevaluatedItems", "unevaluatedProperties"),
)
_MAP_TO_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_LARGEST_BOUND = 2**53  # The largest that a double holds with every integer below it.
_SMALLEST_BOUND = 1e-20
_KNOWN_ASSERTIONS = {
    r"^(?!\.)(?!.*\.\.)": r"^([^.]+\.?)*$",  # Zod's email.
    r"^(?!^[-+.]*$)": r"[^-+.]",  # pydantic's Decimal.
}
"""Look-aheads with which generators open a pattern, and a plain pattern that the same strings match."""
# An escape, a character class, the opening of a look-around, or any other character.
_PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)


def enforceable(root: Any, strict: bool) -> Any:
    """Changes `root` in place, and returns it."""
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if isinstance(node, list):
            waiting += node
        elif isinstance(node, dict):
            _drop_annotations(node)
            _spell_out_assertions(node)
            _narrow_bounds(node)
            _spell_out_property_names(node, root)
            _require_tag(node, root)
            if not strict:
                _drop_unenforceable(node)
            waiting += (node[key] for key in _HOLD_SCHEMAS if key in node)
            waiting += (list(node[key].values()) for key in _MAP_TO_SCHEMAS if isinstance(node.get(key), dict))
    if not strict and isinstance(root, dict) and isinstance(options := root.setdefault("x-guidance", {}), dict):
        options["lenient"] = True  # llguidance then skips the keywords that it lacks, and takes oneOf as anyOf.
    return root


def outlined(root: Any, strict: bool) -> Any:
    """The fallback for a grammar that is too large: a schema that is not strict is reduced to its type."""
    if strict or not isinstance(root, dict):
        return enforceable(root, strict)
    return {keyword: root[keyword] for keyword in ("type", "x-guidance") if keyword in root}


def _compiles(kind: str, keyword: str, value: Any, **more: Any) -> bool:
    """Whether llguidance takes the keyword. Asking it saves keeping a list of what each version can do."""
    return not LLMatcher.validate_grammar(
        LLMatcher.grammar_from_json_schema(json.dumps({"type": kind, keyword: value, **more}))
    )


def _drop_annotations(node: Schema) -> None:
    """JSON Schema makes `format` an annotation, so one that llguidance does not know constrains nothing."""
    name = node.get("format")
    if isinstance(name, str) and (uuid := re.fullmatch("uuid([1-8])", name)):  # pydantic's UUID4 and its like.
        node["format"] = "uuid"
        node.setdefault("pattern", f"^.{{14}}{uuid[1]}.{{4}}[89ab]")
    for keyword in ("format", "$schema"):
        if isinstance(node.get(keyword), str) and not _compiles("string", keyword, node[keyword]):
            del node[keyword]
    # Zod's local times have a pattern that forbids the time zone, which their format requires.
    pattern = node.get("pattern")
    if (
        isinstance(node.get("format"), str)
        and isinstance(pattern, str)
        and not _compiles("string", "pattern", pattern, format=node["format"])
        and _compiles("string", "pattern", pattern)
    ):
        del node["format"]
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]


def _spell_out_assertions(node: Schema) -> None:
    """llguidance has no look-ahead, but can enforce a second pattern that does the same."""
    for opening, equal in _KNOWN_ASSERTIONS.items():
        pattern, others = node.get("pattern"), node.get("allOf", [])
        if isinstance(pattern, str) and pattern.startswith(opening) and isinstance(others, list):
            node |= {"pattern": "^" + pattern.removeprefix(opening), "allOf": [*others, {"pattern": equal}]}


def _narrow_bounds(node: Schema) -> None:
    """Schema generators use the extremes of int64 or of a double as bounds, which are too long for llguidance."""
    sides = {keyword: node.get(keyword) for keyword in ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")}
    bounds = {keyword: bound for keyword, bound in sides.items() if isinstance(bound, int | float)}
    wide = {keyword: bound for keyword, bound in bounds.items() if abs(bound) > _LARGEST_BOUND}
    if all((bound < 0) == keyword.endswith("inimum") for keyword, bound in wide.items()):
        node |= {keyword: _LARGEST_BOUND if bound > 0 else -_LARGEST_BOUND for keyword, bound in wide.items()}
    for keyword, bound in bounds.items():
        if 0 < abs(bound) < _SMALLEST_BOUND:
            node[keyword] = math.copysign(_SMALLEST_BOUND, bound) if (bound > 0) == keyword.endswith("inimum") else 0


def _resolved(node: Any, root: Any) -> Any:
    """The definition that a bare local `$ref` names, or else the node itself."""
    if isinstance(node, dict) and len(node) == 1 and isinstance(reference := node.get("$ref"), str):
        match reference.split("/"):
            case ["#", section, name] if isinstance(root.get(section), dict):
                return root[section].get(name, node)
    return node


def _spell_out_property_names(node: Schema, root: Any) -> None:
    """Zod's records and pydantic's dictionaries describe their keys with `propertyNames`, which llguidance lacks."""
    names = _resolved(node.get("propertyNames"), root)
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return
    rules = {key: value for key, value in names.items() if key not in ("type", "title", "description")}
    values = node.get("additionalProperties", True)
    if rules and ("properties" in node or "patternProperties" in node or len(rules) > 1):
        return
    match rules:
        case {"enum": [*keys]} if all(isinstance(key, str) for key in keys):
            node |= {"properties": dict.fromkeys(keys, values), "additionalProperties": False}
        case {"const": str(key)}:
            node |= {"properties": {key: values}, "additionalProperties": False}
        case {"pattern": str(pattern)}:
            node |= {"patternProperties": {pattern: values}, "additionalProperties": False}
        case _ if rules:
            return
    del node["propertyNames"]


def _require_tag(node: Schema, root: Any) -> None:
    """A tagged union's branches exclude each other only if the tag is required, which one with a default is not."""
    if not isinstance(node.get("oneOf"), list) or not isinstance(required := node.get("required", []), list):
        return
    tags: list[str] | None = None
    for branch in node["oneOf"]:
        match _resolved(branch, root):
            case {"type": "object", "properties": dict(fields)}:
                fixed = [name for name, f in fields.items() if isinstance(f, dict) and ("const" in f or "enum" in f)]
                tags = fixed if tags is None else [name for name in tags if name in fixed]
            case _:
                return
    if missing := [tag for tag in tags or [] if tag not in required]:
        node["required"] = required + missing


def _drop_unenforceable(node: Schema) -> None:
    """Drops the constraints on which llguidance fails even when it is told to be lenient."""
    if isinstance(pattern := node.get("pattern"), str) and not _compiles("string", "pattern", pattern):
        node["pattern"] = _without_assertions(pattern)
        if not _compiles("string", "pattern", node["pattern"]):
            del node["pattern"]
    if "multipleOf" in node and not _compiles("number", "multipleOf", node["multipleOf"]):
        del node["multipleOf"]
    patterns = node.get("patternProperties")
    if isinstance(patterns, dict) and not _compiles("object", "patternProperties", dict.fromkeys(patterns, True)):
        values = [*node.pop("patternProperties").values(), node.get("additionalProperties", True)]
        node["additionalProperties"] = {"anyOf": values}


def _without_assertions(pattern: str) -> str:
    """The pattern without its look-arounds and word boundaries. It matches all that the original does, and more."""
    kept, depth = [], 0  # The depth of the groups within a look-around.
    for part in _PATTERN_PART.findall(pattern):
        if depth:
            depth += part.startswith("(") - (part == ")")
        elif part.startswith("(?"):
            depth = 1
        elif part not in (r"\b", r"\B"):
            kept.append(part)
    return "".join(kept)
