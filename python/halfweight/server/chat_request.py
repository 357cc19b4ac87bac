"""Reads a request to `/v1/chat/completions`."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from halfweight.sampling_params import StructuredOutputsParams
from halfweight.server import limits
from halfweight.server.errors import ApiError
from halfweight.server.fields import Fields, parse_json
from halfweight.server.job import HARMLESS, NEUTRAL, Job, read_job
from halfweight.server.model import ServedModel
from halfweight.server.tools import CLOSE, LLAMA, OPEN

_NEUTRAL = {
    **NEUTRAL,
    "add_special_tokens": False,
    "echo": False,
    "function_call": "none",
    "functions": [],
    "include_reasoning": True,
    "modalities": ["text"],
    "verbosity": "medium",
}
_ROLES = ("system", "developer", "user", "assistant", "tool")
_RESERVED = ("chat_template", "check_text", "messages", "tools", "self")
"""As template variables, these would replace the template or what has been checked."""


def read_chat(fields: Fields, model: ServedModel) -> Job:
    job = read_job(fields, model)
    params = job.params
    top_logprobs = fields.integer("top_logprobs", 0, limits.TOP_LOGPROBS)
    if fields.get("logprobs", bool):
        params.logprobs = top_logprobs or 0
    elif top_logprobs:
        fields.refuse("top_logprobs", "set logprobs to true as well")

    tools = _read_tools(fields, model, job)
    template = model.tool_template if tools else model.template
    if template is None:
        raise ApiError("the model has no chat template: use /v1/completions, or start with --chat-template", "messages")
    messages = [
        _read_message(message, f"messages[{number}]", template)
        for number, message in enumerate(fields.items("messages", limits.MESSAGES))
    ]
    if not messages:
        fields.refuse("messages", "give at least one")
    variables = _template_variables(fields)
    fields.finish(HARMLESS, _NEUTRAL)

    check = functools.partial(job.check_text, model.tokenizer, "messages")
    text, token_ids = model.tokenizer.encode_chat(
        messages, chat_template=template, check_text=check, tools=tools or None, **variables
    )
    job.add_prompt(text, token_ids, "messages")
    return job


def _template_variables(fields: Fields) -> dict[str, Any]:
    extra: dict[str, Any] = fields.get("chat_template_kwargs", dict, {})
    for name in extra:
        if name in _RESERVED or re.fullmatch("(bos|eos|unk|pad)_token", name):
            fields.refuse("chat_template_kwargs", f"{name} is the server's to set, so leave it out")
    continues = fields.get("continue_final_message", bool, False)
    given = {
        "add_generation_prompt": fields.get("add_generation_prompt", bool, not continues),
        "continue_final_message": continues,
        "documents": fields.get("documents", list),
        "reasoning_effort": fields.get("reasoning_effort", str),
    }
    return {name: value for name, value in given.items() if value is not None} | extra


def _read_message(message: Any, path: str, template: str) -> dict[str, Any]:
    """The message as templates expect it."""
    fields = Fields(message, path)
    role = fields.need("role", str)
    if role not in _ROLES and not _names(template, role):
        fields.refuse("role", f"choose one of {', '.join(_ROLES)}")
    if role == "developer" and not _names(template, role):
        role = "system"
    for name in ("audio", "function_call"):
        if fields.any(name) is not None:
            fields.refuse(name, "halfweight does not support this, so leave it out")

    content = fields.any("content")
    if isinstance(content, list):
        content = [{"text": item} if isinstance(item, str) else item for item in content]
        for number, item in enumerate(content):
            part = Fields(item, f"{path}.content[{number}]")
            if part.get("type", str, "text") not in ("text", "input_text", "output_text"):
                part.refuse("type", "the model reads only text")
            part.need("text", str)
    elif not isinstance(content, str) and not (content is None and role == "assistant"):
        fields.refuse("content", "give a string or a list of text parts")

    calls = fields.items("tool_calls", limits.TOOLS)
    read = [_read_past_call(call, f"{path}.tool_calls[{number}]") for number, call in enumerate(calls)]
    return {**message, "role": role, "content": content or "", "tool_calls": read or None}


def _names(template: str, role: str) -> bool:
    return f'"{role}"' in template or f"'{role}'" in template


def _read_past_call(call: Any, path: str) -> dict[str, Any]:
    """The API has the arguments as JSON text, and templates as an object."""
    function = Fields(call, path).inner("function")
    name, arguments = function.need("name", str), function.any("arguments") or {}
    if isinstance(arguments, str):
        path += ".function.arguments"
        arguments = parse_json(arguments, path, path)
    return {**call, "function": {"name": name, "arguments": arguments}}


def _read_tools(fields: Fields, model: ServedModel, job: Job) -> list[Any]:
    """Sets the job up to force and find calls. Returns the tools that the model is to be shown."""
    tools = fields.items("tools", limits.TOOLS)
    schemas = _schemas(tools)
    several = fields.get("parallel_tool_calls", bool, True)
    choice = fields.any("tool_choice") or "auto"
    if isinstance(choice, dict):
        name = Fields(choice, "tool_choice").inner("function").need("name", str)
        if name not in schemas:
            fields.refuse("tool_choice", "name a function that is in tools")
        schemas, several = {name: schemas[name]}, False
    elif choice not in ("auto", "none", "required"):
        fields.refuse("tool_choice", "give auto, none, required or a function")
    elif choice == "required" and not tools:
        fields.refuse("tool_choice", "give tools as well")
    if choice == "none" or not tools:
        return []
    if choice == "auto" and model.tool_style is None:
        fields.refuse(
            "tools",
            "the model's chat template has neither Llama 3's nor Hermes' style of calls, so force a call with "
            "tool_choice, or start the server with --chat-template or --tool-call-parser",
        )

    style, params = model.tool_style or LLAMA, job.params
    job.tool_parser, job.most_calls = functools.partial(style.parser, schemas), None if several else 1
    tags = {tag: model.tokenizer.encode(tag, add_special_tokens=False) for tag in (OPEN, CLOSE) if style.tagged}
    if any(not model.tokenizer.special_token_ids.isdisjoint(tokens) for tokens in tags.values()):
        params.skip_special_tokens = False

    if choice != "auto" or params.structured_outputs is not None:
        if params.min_tokens:
            fields.refuse("min_tokens", "a forced call decides its own end, so leave it out")
        answer = _answer_schema(params.structured_outputs) if choice == "auto" else None
        spelled = {tag: f"<[{tokens[0]}]>" if len(tokens) == 1 else json.dumps(tag) for tag, tokens in tags.items()}
        grammar = style.grammar(schemas, spelled, several=several, answer=answer)
        params.structured_outputs = StructuredOutputsParams(grammar=grammar)
    return tools


def _schemas(tools: Sequence[Any]) -> dict[str, Any]:
    """The schema of each tool's arguments, by its name."""
    schemas: dict[str, Any] = {}
    for number, tool in enumerate(tools):
        fields = Fields(tool, f"tools[{number}]")
        if fields.get("type", str, "function") != "function":
            fields.refuse("type", "the only type is function")
        function = fields.inner("function")
        name = function.need("name", str)
        if not name or name in schemas:
            function.refuse("name", "give each tool a name of its own")
        schemas[name] = function.get("parameters", dict) or {"additionalProperties": False}
    return schemas


def _answer_schema(asked: StructuredOutputsParams | None) -> Mapping[str, Any]:
    """Of what the model may write in place of a call."""
    if asked is not None and asked.json_object:
        return {"type": "object"}
    schema = asked and asked.json
    if isinstance(schema, str):
        schema = parse_json(schema, "the schema")
    if not isinstance(schema, Mapping):
        raise ApiError("beside tools, only a JSON schema can constrain the output: give one, or no tools", "tools")
    return schema
