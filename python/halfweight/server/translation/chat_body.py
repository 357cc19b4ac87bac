"""The body of a chat completion, as a request of another API is translated into it."""

import base64
import dataclasses
from collections.abc import Mapping
from typing import Any

from halfweight.server.chat_request import read_chat
from halfweight.server.errors import ApiError
from halfweight.server.fields import Fields
from halfweight.server.job import Job
from halfweight.server.model import ServedModel
from halfweight.server.tokens import tokenize

_SAME_FOR_PROMPT = ("model", "chat_template_kwargs")
_SAME_FOR_OUTPUT = (
    *("stream", "temperature", "top_p", "top_k", "min_p", "seed", "min_tokens", "ignore_eos", "cache_salt"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
"""The fields that need no translation. Those that an API lacks are extensions to it."""

_PACKED = "halfweight:"


def pack_thought(thought: str) -> str:
    """A thought, for the opaque field that a client sends back even if it drops the thought's text."""
    return _PACKED + base64.b64encode(thought.encode()).decode()


def unpack_thought(fields: Fields, name: str) -> str:
    """The thought in an opaque field. It is empty if another server wrote the field, which only that one can read."""
    if not (packed := fields.get(name, str, "")).startswith(_PACKED):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(_PACKED), validate=True).decode()
    except ValueError:
        fields.refuse(name, "send it back as it was received, or leave it out")


class _RenamedFields(Fields):
    """A translated body, whose errors name the fields that the client wrote."""

    def __init__(self, body: dict[str, Any], names: Mapping[str, str]) -> None:
        super().__init__(body)
        self._names = names

    def path_of(self, name: str) -> str:
        return self._names.get(name) or super().path_of(name)


@dataclasses.dataclass
class _Message:
    role: str
    texts: list[str] = dataclasses.field(default_factory=list)
    thoughts: list[str] = dataclasses.field(default_factory=list)
    calls: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    answered_call: str | None = None

    def as_chat(self) -> dict[str, Any]:
        return {
            "role": self.role,
            "content": "\n".join(filter(None, self.texts)),
            "reasoning": "\n".join(filter(None, self.thoughts)) or None,
            "tool_calls": self.calls or None,
            "tool_call_id": self.answered_call,
        }


class ChatBody:
    """Collects a conversation piece by piece. Consecutive pieces of one role make one message."""

    def __init__(self, fields: Fields, names: Mapping[str, str]) -> None:
        """Takes the fields that need no translation. `names` has the API's own name for each renamed chat field."""
        self.for_prompt: dict[str, Any] = {name: fields.any(name) for name in _SAME_FOR_PROMPT}
        """The chat fields that shape the prompt, besides the messages and the tools."""
        self.for_output: dict[str, Any] = {name: fields.any(name) for name in _SAME_FOR_OUTPUT}
        """All other chat fields."""
        self._names = names
        self._messages: list[_Message] = []
        self._tools: dict[str, dict[str, Any]] = {}

    @property
    def is_empty(self) -> bool:
        return not self._messages

    @property
    def ends_with_assistant_text(self) -> bool:
        return any(last.role == "assistant" and any(last.texts) and not last.calls for last in self._messages[-1:])

    def add_text(self, role: str, text: str) -> None:
        self._message_of(role).texts.append(text)

    def add_thought(self, thought: str) -> None:
        if thought:
            self._message_of("assistant").thoughts.append(thought)

    def add_call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._message_of("assistant").calls.append(call)

    def add_result(self, call_id: str | None, text: str) -> None:
        self._messages.append(_Message("tool", [text], answered_call=call_id))

    def add_tool(self, tool: Fields, name: str, descriptions: list[str], parameters: dict[str, Any] | None) -> None:
        """Offers a function to the model. `tool` is its definition, of which this reads what both APIs spell alike."""
        if not name or name in self._tools:
            tool.refuse("name", "give each tool a name of its own")
        if "direct" not in tool.get("allowed_callers", list, ["direct"]):
            tool.refuse("allowed_callers", "halfweight runs no code that could call a tool, so allow direct calls")
        function: dict[str, Any] = {
            "name": name,
            "description": "\n\n".join(filter(None, descriptions)) or None,
            "parameters": parameters,
            "strict": tool.get("strict", bool) or None,
        }
        self._tools[name] = {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}

    def job(self, model: ServedModel, max_tokens: int | None) -> Job:
        """Unlike a chat's, this `max_tokens` need not fit the context, since agents send a fixed and large one."""
        try:
            job = read_chat(self._fields(self.for_output), model)
        except ApiError as error:
            error.param = error.param and self._names.get(error.param, error.param)
            raise
        if max_tokens is not None:
            job.params = dataclasses.replace(job.params, max_tokens=max(max_tokens, 1))
            job.score_only = max_tokens == 0
        return job

    def count_tokens(self, model: ServedModel) -> int:
        return int(tokenize(self._fields({}), model)["count"])

    def _message_of(self, role: str) -> _Message:
        if not self._messages or self._messages[-1].role != role:
            self._messages.append(_Message(role))
        return self._messages[-1]

    def _fields(self, more: Mapping[str, Any]) -> Fields:
        conversation = {"messages": [m.as_chat() for m in self._messages], "tools": list(self._tools.values())}
        return _RenamedFields({**conversation, **self.for_prompt, **more}, self._names)
