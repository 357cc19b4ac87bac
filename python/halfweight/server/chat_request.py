"""Reads a request to `/v1/chat/completions`. `halfweight.chat` does the rest."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from halfweight.chat import BadField, ChatPrompt, ToolChoice
from halfweight.errors import InvalidArgument
from halfweight.server import limits
from halfweight.server.errors import ApiError
from halfweight.server.fields import Fields
from halfweight.server.job import IGNORED, UNSUPPORTED, Job, read_job
from halfweight.server.model import ServedModel
from halfweight.vocabulary.long_text import LengthLimit

_UNSUPPORTED = {
    **UNSUPPORTED,
    "add_special_tokens": False,
    "echo": False,
    "function_call": "none",
    "functions": [],
    "modalities": ["text"],
    "verbosity": "medium",
}
_ROLES = ("system", "developer", "user", "assistant", "tool")
_RESERVED = re.compile("chat_template|messages|tools|self|(bos|eos|unk|pad)_token")
"""Names that `chat_template_kwargs` may not set, since they would replace the template or the checked inputs."""


def read_chat(fields: Fields, model: ServedModel) -> Job:
    job = read_job(fields, model)
    top_logprobs = fields.integer("top_logprobs", 0, limits.TOP_LOGPROBS)
    if fields.get("logprobs", bool):
        job.params.logprobs = top_logprobs or 0
    elif top_logprobs:
        fields.refuse("top_logprobs", "set logprobs to true as well")
    job.include_reasoning = fields.get("include_reasoning", bool, True)

    with job.refusing_length("messages"):
        job.chat = read_conversation(fields, model, job.limit)
    with _naming_field():
        job.params = job.chat.sampling_params(job.params)
    job.add_prompt(job.chat.text, job.chat.token_ids, "messages")
    return job


def read_conversation(fields: Fields, model: ServedModel, limit: LengthLimit) -> ChatPrompt:
    """Takes the messages, the tools and the template's fields, and refuses any field that is then left."""
    tools = fields.items("tools", limits.TOOLS)
    tool_choice = _tool_choice(fields)
    if tool_choice is None:
        tools = []
    try:
        template = model.chat.source(tools=tools)
    except InvalidArgument:
        message = "the model has no chat template: use /v1/completions, or start with --chat-template"
        raise ApiError(message, "messages") from None
    messages = fields.items("messages", limits.MESSAGES)
    for number, given in enumerate(messages):
        _check_message(Fields(given, f"messages[{number}]"), template)
    options: dict[str, Any] = {
        "add_generation_prompt": fields.get("add_generation_prompt", bool),
        "continue_final_message": fields.get("continue_final_message", bool, False),
        "reasoning_effort": fields.get("reasoning_effort", str),
        "variables": _template_variables(fields),
    }
    fields.refuse_rest(IGNORED, _UNSUPPORTED)
    with _naming_field():
        return model.chat.prepare(messages, tools=tools, tool_choice=tool_choice, limit=limit, **options)


@contextlib.contextmanager
def _naming_field() -> Iterator[None]:
    try:
        yield
    except BadField as error:
        raise ApiError(str(error), error.path) from None


def _template_variables(fields: Fields) -> dict[str, Any]:
    variables: dict[str, Any] = fields.get("chat_template_kwargs", dict, {})
    for name in variables:
        if _RESERVED.fullmatch(name):
            fields.refuse("chat_template_kwargs", f"{name} is the server's to set, so leave it out")
    return {"documents": fields.get("documents", list), **variables}


def _check_message(fields: Fields, template: str) -> None:
    """Refuses unknown roles and unsupported fields. `LLM.chat` allows these, since its caller is trusted."""
    role = fields.need("role", str)
    if role not in _ROLES and f'"{role}"' not in template and f"'{role}'" not in template:
        fields.refuse("role", f"choose one of {', '.join(_ROLES)}")
    for name in ("audio", "function_call"):
        if fields.has(name):
            fields.refuse(name, "halfweight does not support this, so leave it out")


def _tool_choice(fields: Fields) -> ToolChoice | None:
    """Returns None for the choice "none", with which the model is not shown the tools."""
    several = fields.get("parallel_tool_calls", bool, True)
    given = fields.any("tool_choice") or "auto"
    if given in ("auto", "required"):
        return ToolChoice(required=given == "required", several=several)
    if given == "none":
        return None
    if not isinstance(given, dict):
        fields.refuse("tool_choice", "give auto, none, required, a function or allowed_tools")
    choice = Fields(given, "tool_choice")
    if choice.get("type", str) != "allowed_tools":
        return ToolChoice(required=True, names=[_function_name(choice)], several=False, is_named=True)

    allowed = choice.inner("allowed_tools")
    if (mode := allowed.get("mode", str, "auto")) not in ("auto", "required"):
        allowed.refuse("mode", "choose auto or required")
    names = [
        _function_name(Fields(tool, f"tool_choice.allowed_tools.tools[{number}]"))
        for number, tool in enumerate(allowed.items("tools", limits.TOOLS))
    ]
    return ToolChoice(required=mode == "required", names=names, several=several)


def _function_name(tool: Fields) -> str:
    return tool.inner("function").need("name", str)
