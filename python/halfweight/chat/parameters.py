"""A tool's parameters one by one, for the styles that do not write a call's arguments as one JSON object."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

_ANNOTATIONS = frozenset({"title", "description", "default", "examples", "deprecated", "$comment", "$schema"})
_DEFINITIONS = ("$defs", "definitions")
_TYPE_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_MOST_BRANCHES = 64  # Where the search through unions and references ends, since those can form a cycle.
_OTHER_REFERENCE = re.compile(r'"\$ref": "#(?!/\$defs/|/definitions/)')


def type_name(value: object) -> str:
    """The type of a value in JSON Schema. An integer counts as a number."""
    return _TYPE_NAMES.get(type(value), "null")


def list_in(schema: Mapping[str, Any], keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []


def resolved(schema: Any, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """The schema, with the keywords of the definition that its `$ref` names in place of that."""
    if not isinstance(schema, Mapping):
        return {}
    match str(schema.get("$ref")).split("/"):
        case ["#", section, name] if isinstance(root.get(section), Mapping) and name in root[section]:
            definition = root[section][name]
            rest = {keyword: value for keyword, value in schema.items() if keyword != "$ref"}
            return {**definition, **rest} if isinstance(definition, Mapping) else rest
    return schema


class Parameter:
    """The schema of one parameter. `root` is the schema of all of them, into which its references point."""

    def __init__(self, schema: Any, root: Mapping[str, Any]) -> None:
        self._schema, self._root = schema, root

    def standalone_schema(self) -> Mapping[str, Any]:
        """The schema, together with what it refers to."""
        schema = self._schema if isinstance(self._schema, Mapping) else {}
        if '"$ref"' not in json.dumps(schema):
            return schema
        whole = {**schema, **{section: self._root[section] for section in _DEFINITIONS if section in self._root}}
        if not _OTHER_REFERENCE.search(json.dumps(whole)) or not isinstance(whole.get("$defs", {}), Mapping):
            return whole
        whole["$defs"] = {**whole.get("$defs", {}), "all-parameters": self._root}
        return dict(json.loads(_OTHER_REFERENCE.sub('"$ref": "#/$defs/all-parameters', json.dumps(whole))))

    @cached_property
    def types(self) -> frozenset[str] | None:
        """The types that a value may have, by `type_name`. None if the schema does not say."""
        found: set[str] = set()
        for branch in self._branches:
            named = [branch["type"]] if isinstance(branch.get("type"), str) else list_in(branch, "type")
            named = named or list(map(type_name, self._listed(branch)))
            if not named:
                return None
            found.update("number" if name == "integer" else str(name) for name in named)
        return frozenset(found)

    @cached_property
    def is_free_text(self) -> bool:
        """Whether a value may be any string, and nothing else but perhaps null."""
        return self.types is not None and self.types - {"null"} == {"string"} and self._has_only("type")

    @cached_property
    def choices(self) -> list[Any]:
        """The values that are allowed, if the schema does no more than list strings and perhaps null."""
        choices: list[Any] = []
        for branch in self._branches:
            listed = [None] if branch.get("type") == "null" else self._listed(branch)
            if not listed:
                return []
            choices += listed
        are_strings = all(isinstance(choice, str | None) for choice in choices)
        return choices if are_strings and self._has_only("type", "enum", "const") else []

    def _has_only(self, *keywords: str) -> bool:
        return all(_ANNOTATIONS.union(keywords).issuperset(branch) for branch in self._branches)

    @staticmethod
    def _listed(branch: Mapping[str, Any]) -> list[Any]:
        return [branch["const"]] if "const" in branch else list_in(branch, "enum")

    @cached_property
    def _branches(self) -> list[Mapping[str, Any]]:
        """The alternatives of a union, or else the schema alone."""
        branches: list[Mapping[str, Any]] = []
        waiting = [self._schema]
        for _ in range(_MOST_BRANCHES):
            if not waiting:
                return branches
            schema = resolved(waiting.pop(), self._root)
            only = list_in(schema, "allOf") if len(list_in(schema, "allOf")) == 1 else []
            inner = list_in(schema, "anyOf") or list_in(schema, "oneOf") or only
            if inner and len(schema.keys() - _ANNOTATIONS) == 1:
                waiting += reversed(inner[:_MOST_BRANCHES])
            else:
                branches.append(schema)
        return [{}]


class Parameters:
    """The parameters of one function."""

    def __init__(self, function: Mapping[str, Any]) -> None:
        self._root = function.get("parameters") or {"additionalProperties": False}
        self._schema = resolved(self._root, self._root)
        properties = self._schema.get("properties")
        self._properties: Mapping[str, Any] = properties if isinstance(properties, Mapping) else {}
        self._others = self._schema.get("additionalProperties", True)
        self.required = dict.fromkeys(name for name in list_in(self._schema, "required") if isinstance(name, str))

    def __iter__(self) -> Iterator[str]:
        """The names that the schema mentions, in its order."""
        return (name for name in {**self._properties, **self.required} if self._properties.get(name) is not False)

    def __getitem__(self, name: str) -> Parameter:
        return Parameter(self._properties.get(name, self._others), self._root)

    def unnamed(self) -> Parameter | None:
        """The schema of every value, if the parameters are a dictionary whose keys the caller chooses."""
        is_dictionary = "properties" not in self._schema and not self.required and self._others is not False
        return Parameter(self._others, self._root) if is_dictionary else None

    def joint_keywords(self) -> list[str]:
        """The keywords that constrain several parameters together, such as `oneOf`."""
        single = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *_ANNOTATIONS}
        return [keyword for keyword in self._schema if keyword not in single]
