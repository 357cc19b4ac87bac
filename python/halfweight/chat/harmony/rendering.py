"""Has the library write a conversation in the Harmony format.

The library tokenizes whatever it renders. It does so without a limit, while it holds the GIL, and in quadratic time for
a long word. So it gets short stand-ins for users' texts, and the prompt that results is tokenized like any other. It is
also slow for each message, so after the instructions and the tools it writes each kind of message only once.
"""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import openai_harmony as library

from halfweight.chat.harmony.encoding import Encoding
from halfweight.chat.harmony.schemas import JsonText, spelled_out
from halfweight.chat.messages import BadField, Conversation
from halfweight.chat.tool_choice import ToolChoice, read_functions
from halfweight.chat.tool_styles import HARMONY
from halfweight.errors import InvalidArgument, first_line

_EFFORTS = {
    **dict.fromkeys(("none", "minimal", "low"), library.ReasoningEffort.LOW),
    "medium": library.ReasoningEffort.MEDIUM,
    **dict.fromkeys(("high", "xhigh", "max"), library.ReasoningEffort.HIGH),
}
_LONGEST_KEPT = 64  # A shorter string of a schema gets no stand-in, since it may be a keyword that the library reads.
_ROOM_FOR_REFERENCES = 1 << 18  # In characters, for all tools together.
_INSTRUCTING = ("system", "developer")
_STAND_IN = re.compile('\ue000([0-9]+)\ue001|"?\ue000([0-9]+)\ue002"?')


class _StandIns:
    """A stand-in is a number between two characters of Unicode's private use area.

    That of a `JsonText` ends in another character, which shows that the library's quotes around it must go too.
    """

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._numbers: dict[str, int] = {}

    def of(self, text: str) -> str:
        """Equal texts get the same one, as the library looks up a schema's properties among the required ones."""
        if (number := self._numbers.setdefault(text, len(self._texts))) == len(self._texts):
            self._texts.append(text)
        return f"\ue000{number}" + ("\ue002" if isinstance(text, JsonText) else "\ue001")

    def within(self, value: Any) -> Any:
        """A copy of a schema, with stand-ins for its long strings and for those that could be taken for one."""
        if isinstance(value, str):
            is_kept = len(value) <= _LONGEST_KEPT and "\ue000" not in value and not isinstance(value, JsonText)
            return value if is_kept else self.of(value)
        if isinstance(value, dict):
            return {self.within(key): self.within(item) for key, item in value.items()}
        return list(map(self.within, value)) if isinstance(value, list) else value

    def restored(self, text: str) -> str:
        return _STAND_IN.sub(lambda match: self._texts[int(match[1] or match[2])], text)


class _Message(NamedTuple):
    """A message of Harmony's that holds only text."""

    role: library.Role
    text: str
    channel: str | None = None
    function: str | None = None
    """The function that it calls, or whose result it is."""


def render(encoding: Encoding, conversation: Conversation, variables: Mapping[str, Any]) -> str:
    """The text of the prompt. `variables` have the meaning that they have for gpt-oss's template."""
    given = conversation.messages
    continues, asks_reply = (bool(variables.get(name)) for name in ("continue_final_message", "add_generation_prompt"))
    if continues and asks_reply:
        raise InvalidArgument("continue_final_message and add_generation_prompt are both true: choose one")
    if continues and (given[-1]["role"] != "assistant" or "tool_calls" in given[-1]):
        raise InvalidArgument("gpt-oss can only continue an assistant's message without calls: end with one")
    first = next((number for number, message in enumerate(given) if message["role"] not in _INSTRUCTING), len(given))
    instructions = "\n\n".join(filter(None, (message["content"] for message in given[:first])))
    text = _opening(encoding, instructions, conversation.tools or [], variables)
    messages = list(_messages(given[first:], asks_reply=asks_reply))
    text += "".join(
        _layout(encoding, role, channel, names_function=function is not None).format(text=body, function=function)
        for role, body, channel, function in messages
    )
    if asks_reply:
        return f"{text}<|start|>assistant"
    if continues:
        return text.removesuffix("<|end|>")
    return text.removesuffix("<|end|>") + "<|return|>" if messages and messages[-1].channel == "final" else text


def _opening(encoding: Encoding, instructions: str, tools: Sequence[Any], variables: Mapping[str, Any]) -> str:
    """Harmony's system message, and the developer's, which holds what OpenAI's API calls the system message."""
    stand_ins = _StandIns()
    try:
        messages = [_system_message(variables, stand_ins)]
        if instructions or tools:
            messages.append(_developer_message(instructions, tools, stand_ins))
        tokens = encoding.render_conversation(library.Conversation.from_messages(messages))
    except InvalidArgument:
        raise
    except (RecursionError, ValueError, library.HarmonyError) as error:
        raise InvalidArgument(
            f"the tools cannot be shown to gpt-oss ({first_line(error):.200}): simplify them"
        ) from None
    return stand_ins.restored(encoding.decode(tokens))


def _system_message(variables: Mapping[str, Any], stand_ins: _StandIns) -> library.Message:
    effort = variables.get("reasoning_effort") or ("none" if variables.get("enable_thinking") is False else "medium")
    if not isinstance(effort, str) or effort not in _EFFORTS:
        raise BadField("reasoning_effort", effort, "choose none, low, medium or high")
    if variables.get("builtin_tools"):
        raise BadField("builtin_tools", variables["builtin_tools"], "halfweight runs no tools, so offer functions")
    today = datetime.now().astimezone().date().isoformat()
    content = library.SystemContent(reasoning_effort=_EFFORTS[effort], conversation_start_date=today)
    if (identity := variables.get("model_identity")) is not None:
        content.model_identity = stand_ins.of(str(identity))
    return library.Message.from_role_and_content(library.Role.SYSTEM, content)


def _developer_message(instructions: str, tools: Sequence[Any], stand_ins: _StandIns) -> library.Message:
    content = library.DeveloperContent(instructions=stand_ins.of(instructions) if instructions else None)
    described = []
    for name, function in read_functions(tools, ToolChoice()).items():
        # The library makes a comment of each line of a description, but sees only the one line of the stand-in.
        comment = "\n// ".join(str(function.get("description") or "").splitlines())
        parameters = function.get("parameters") or None
        described.append(
            library.ToolDescription.new(
                stand_ins.of(name),
                comment and stand_ins.of(comment),
                parameters and stand_ins.within(spelled_out(parameters, _ROOM_FOR_REFERENCES // len(tools))),
            )
        )
    if described:
        content.with_function_tools(described)
    return library.Message.from_role_and_content(library.Role.DEVELOPER, content)


@functools.cache
def _layout(encoding: Encoding, role: library.Role, channel: str | None, *, names_function: bool) -> str:
    """One kind of `_Message` as the library writes it, with `{text}` and `{function}` for `str.format` to fill."""
    is_developers = role is library.Role.DEVELOPER
    content = library.DeveloperContent(instructions="{text}") if is_developers else library.TextContent(text="{text}")
    message = library.Message(author=library.Author(role=role), content=[content], channel=channel)
    if role is library.Role.TOOL:
        message.author.name, message.recipient = "functions.{function}", "assistant"
    elif names_function:
        message.recipient, message.content_type = "functions.{function}", "<|constrain|>json"
    return encoding.decode(encoding.render(message))


def _messages(given: Sequence[Mapping[str, Any]], *, asks_reply: bool) -> Iterator[_Message]:
    """Harmony's messages for those that follow the opening instructions."""
    # The model was trained to see its thoughts only until it has given the answer that they lead to.
    past = given if asks_reply else given[:-1]
    answers = (number for number, m in enumerate(past) if m["role"] == "assistant" and "tool_calls" not in m)
    last_answer = max(answers, default=-1)
    names: dict[str | None, str] = {}  # Of the functions that were called, by the call's id. None is the latest.
    for number, message in enumerate(given):
        role, content = message["role"], message["content"]
        if role in _INSTRUCTING:
            yield _Message(library.Role.DEVELOPER, content)
        elif role == "user":
            yield _Message(library.Role.USER, content)
        elif role == "tool":
            name = names.get(message.get("tool_call_id")) or message.get("name") or names.get(None, "unknown")
            yield _Message(library.Role.TOOL, content, "commentary", name)
        elif role == "assistant":
            thought = message.get("reasoning") if number > last_answer else None
            if has_thought := isinstance(thought, str) and bool(thought):
                yield _Message(library.Role.ASSISTANT, message["reasoning"], "analysis")
            if content or not (has_thought or "tool_calls" in message):
                yield _Message(library.Role.ASSISTANT, content, "commentary" if "tool_calls" in message else "final")
            for call in message.get("tool_calls", ()):
                name = names[call.get("id")] = names[None] = call["function"]["name"]
                arguments = HARMONY.arguments.write(call["function"]["arguments"])
                yield _Message(library.Role.ASSISTANT, arguments, "commentary", name)
        else:
            raise BadField("a message's role", role, "gpt-oss knows only system, developer, user, assistant and tool")
