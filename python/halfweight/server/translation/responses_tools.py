"""The Responses API's kinds of tool, as the plain functions that chat templates know.

A tool in a namespace is shown to the model as `NAMESPACE__NAME`. A custom tool, whose input is free text, is shown as a
function with one string parameter.
"""

import json
from typing import Any, NamedTuple

from halfweight.server import limits
from halfweight.server.fields import Fields
from halfweight.server.translation.chat_body import ChatBody

_INPUT = "input"


class Tool(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None
    is_custom: bool


def function_name(named: Fields, namespace: str | None = None) -> str:
    """The model's name for the tool that a definition, a call or a choice names."""
    name, namespace = named.need("name", str), namespace or named.get("namespace", str)
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def custom_arguments(text: str) -> dict[str, Any]:
    return {_INPUT: text}


def custom_input(arguments: str) -> str:
    """If the model did not use the one parameter, the tool gets all the arguments, and can say what is wrong."""
    text = json.loads(arguments).get(_INPUT)
    return text if isinstance(text, str) else arguments


def add_tools(body: ChatBody, fields: Fields) -> dict[str, Tool]:
    """Translates `tools` and the choice among them. Returns the tools by the names under which the model calls them."""
    tools: dict[str, Tool] = {}
    for tool in fields.objects("tools", limits.TOOLS):
        if tool.given("type") != "namespace":
            tools |= _add_tool(body, tool, None, "")
            continue
        namespace, preface = tool.need("name", str), tool.get("description", str, "")
        for member in tool.objects("tools", limits.TOOLS):
            tools |= _add_tool(body, member, namespace, preface)
            preface = ""  # A namespace's description may be pages long, so only its first tool has it.
    body.for_prompt["tool_choice"] = _tool_choice(fields)
    body.for_prompt["parallel_tool_calls"] = fields.get("parallel_tool_calls", bool)
    return tools


def _add_tool(body: ChatBody, tool: Fields, namespace: str | None, preface: str) -> dict[str, Tool]:
    match kind := tool.need("type", str):
        case "function":
            parameters = tool.get("parameters", dict)
        case "custom":
            parameters = _custom_parameters(tool.inner("format"))
        case "web_search":
            tool.refuse("type", 'halfweight cannot search, so leave the tool out (in Codex, web_search = "disabled")')
        case _:
            tool.refuse("type", "halfweight has no built-in tools, so give a function, a custom tool or a namespace")
    name = function_name(tool, namespace)
    body.add_tool(tool, name, [preface, tool.get("description", str, "")], parameters)
    return {name: Tool(tool.given("name"), namespace, is_custom=kind == "custom")}


def _custom_parameters(form: Fields) -> dict[str, Any]:
    description = "The tool's input, as plain text."
    if form.choice("type", ("text", "grammar"), "text") == "grammar":
        syntax = form.choice("syntax", ("lark", "regex"))
        description += f" It must match this {syntax} grammar:\n{form.need('definition', str)}"
    properties = {_INPUT: {"type": "string", "description": description}}
    return {"type": "object", "properties": properties, "required": [_INPUT], "additionalProperties": False}


def _tool_choice(fields: Fields) -> str | dict[str, Any]:
    if not isinstance(fields.given("tool_choice"), dict):
        return fields.choice("tool_choice", ("auto", "none", "required"), "auto")
    choice = fields.inner("tool_choice")
    if choice.given("type") != "allowed_tools":
        return _chosen(choice)
    mode = choice.choice("mode", ("auto", "required"), "auto")
    allowed = list(map(_chosen, choice.objects("tools", limits.TOOLS)))
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": allowed}}


def _chosen(tool: Fields) -> dict[str, Any]:
    tool.choice("type", ("function", "custom"))
    return {"type": "function", "function": {"name": function_name(tool)}}
