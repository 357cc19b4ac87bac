"""Has the library write a conversation in the Harmony format.

The library tokenizes whatever it renders. It does so without a limit, while it holds the GIL, and in quadratic time for
a long word. So it gets short stand-ins for users' texts, and the prompt that results is tokenized like any other.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

import openai_harmony as library

from halfweight.chat.harmony.encoding import Encoding
from halfweight.chat.harmony.schemas import spelled_out
from halfweight.chat.messages import BadField, Conversation
from halfweight.chat.tool_choice import ToolChoice, read_functions
from halfweight.chat.tool_styles import HARMONY
from halfweight.errors import InvalidArgument, first_line

_EFFORTS = {
    **dict.fromkeys(("none", "minimal", "low"), library.ReasoningEffort.LOW),
    "medium": library.ReasoningEffort.MEDIUM,
    **dict.fromkeys(("high", "xhigh", "max"), library.ReasoningEffort.HIGH),
}
_KEEP_THOUGHTS = library.RenderConversationConfig(auto_drop_analysis=False)  # It would miss all but the first turn's.
_LONGEST_KEPT = 64  # A shorter string of a schema gets no stand-in, since it may be a keyword that the library reads.
_ROOM_FOR_REFERENCES = 1 << 18  # In characters, for all tools together.
_INSTRUCTING = ("system", "developer")


class _StandIns:
    """A stand-in is a number between two characters of Unicode's private use area."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._numbers: dict[str, int] = {}

    def of(self, text: str) -> str:
        """Equal texts get the same one, as the library looks up a schema's properties among the required ones."""
        if (number := self._numbers.setdefault(text, len(self._texts))) == len(self._texts):
            self._texts.append(text)
        return f"\ue000{number}\ue001"

    def within(self, value: Any) -> Any:
        """A copy of a schema, with stand-ins for its long strings and for those that could be taken for one."""
        if isinstance(value, str):
            return self.of(value) if len(value) > _LONGEST_KEPT or "\ue000" in value else value
        if isinstance(value, dict):
            return {self.within(key): self.within(item) for key, item in value.items()}
        return list(map(self.within, value)) if isinstance(value, list) else value

    def restored(self, text: str) -> str:
        return re.sub("\ue000([0-9]+)\ue001", lambda match: self._texts[int(match[1])], text)


def render(encoding: Encoding, conversation: Conversation, variables: Mapping[str, Any]) -> str:
    """The text of the prompt. `variables` have the meaning that they have for gpt-oss's template."""
    stand_ins = _StandIns()
    given, continues = conversation.messages, bool(variables.get("continue_final_message"))
    if continues and variables.get("add_generation_prompt"):
        raise InvalidArgument("continue_final_message and add_generation_prompt are both true: choose one")
    if continues and (given[-1]["role"] != "assistant" or "tool_calls" in given[-1]):
        raise InvalidArgument("gpt-oss can only continue an assistant's message without calls: end with one")
    try:
        messages = [_system_message(variables, stand_ins), *_messages(conversation, variables, stand_ins)]
        whole = library.Conversation.from_messages(messages)
        if variables.get("add_generation_prompt"):
            tokens = encoding.render_conversation_for_completion(whole, library.Role.ASSISTANT, _KEEP_THOUGHTS)
        else:
            tokens = encoding.render_conversation_for_training(whole, _KEEP_THOUGHTS)
    except InvalidArgument:
        raise
    except (RecursionError, ValueError, library.HarmonyError) as error:
        raise InvalidArgument(
            f"the tools cannot be shown to gpt-oss ({first_line(error):.200}): simplify them"
        ) from None
    return stand_ins.restored(encoding.decode(tokens[:-1] if continues else tokens))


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


def _messages(
    conversation: Conversation, variables: Mapping[str, Any], stand_ins: _StandIns
) -> Iterator[library.Message]:
    """Harmony's messages after the system's. What OpenAI's API calls a system message is the developer's here."""

    def written(author: library.Author, text: str, **header: str) -> library.Message:
        return library.Message(author=author, content=[library.TextContent(text=stand_ins.of(text))], **header)

    given, assistant = conversation.messages, library.Author(role=library.Role.ASSISTANT)
    first = next((number for number, message in enumerate(given) if message["role"] not in _INSTRUCTING), len(given))
    instructions = "\n\n".join(filter(None, (message["content"] for message in given[:first])))
    if instructions or conversation.tools:
        yield _developer_message(instructions, conversation.tools or [], stand_ins)

    # The model was trained to see its thoughts only until it has given the answer that they lead to.
    past = given if variables.get("add_generation_prompt") else given[:-1]
    answers = (number for number, m in enumerate(past) if m["role"] == "assistant" and "tool_calls" not in m)
    last_answer = max(answers, default=-1)
    names: dict[str | None, str] = {}  # Of the functions that were called, by the call's id. None is the latest.
    for number, message in enumerate(given[first:], first):
        role, content = message["role"], message["content"]
        if role in _INSTRUCTING:
            yield _developer_message(content, [], stand_ins)
        elif role == "user":
            yield written(library.Author(role=library.Role.USER), content)
        elif role == "tool":
            name = names.get(message.get("tool_call_id")) or message.get("name") or names.get(None, "unknown")
            author = library.Author.new(library.Role.TOOL, stand_ins.of(f"functions.{name}"))
            yield written(author, content, channel="commentary", recipient="assistant")
        elif role == "assistant":
            thought = message.get("reasoning") if number > last_answer else None
            if has_thought := isinstance(thought, str) and bool(thought):
                yield written(assistant, message["reasoning"], channel="analysis")
            if content or not (has_thought or "tool_calls" in message):
                yield written(assistant, content, channel="commentary" if "tool_calls" in message else "final")
            for call in message.get("tool_calls", ()):
                name = names[call.get("id")] = names[None] = call["function"]["name"]
                arguments = HARMONY.arguments.write(call["function"]["arguments"])
                header = {"recipient": stand_ins.of(f"functions.{name}"), "content_type": "<|constrain|>json"}
                yield written(assistant, arguments, channel="commentary", **header)
        else:
            raise BadField("a message's role", role, "gpt-oss knows only system, developer, user, assistant and tool")
