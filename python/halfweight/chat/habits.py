"""Puts into a conversation what a model was trained to see, but its template leaves to the caller."""

from typing import Any

from halfweight.chat.argument_syntax import to_json
from halfweight.chat.messages import Conversation
from halfweight.chat.reasoning import ThoughtStyle
from halfweight.chat.rewrites import Dialect


def as_model_expects(
    conversation: Conversation, source: str, dialect: Dialect, thought: ThoughtStyle | None
) -> Conversation:
    """`source` is the template's, and `thought` is the style that it shows."""
    messages, tools = conversation.messages, conversation.tools
    if dialect.is_native and (role := dialect.style.result_role) != "tool":
        messages = [{**message, "role": role} if message["role"] == "tool" else message for message in messages]
    if thought and thought.stays_in_content and "reasoning_content" not in source:
        messages = [_with_thought_in_content(message, thought) for message in messages]
    if tools and dialect.is_native and "message['tools']" in source:
        messages, tools = _with_tools_in_system_message(messages, tools), None
    return Conversation(messages, tools)


def _with_thought_in_content(message: dict[str, Any], style: ThoughtStyle) -> dict[str, Any]:
    if message["role"] != "assistant" or not isinstance(thought := message.get("reasoning"), str) or not thought:
        return message
    return {**message, "content": f"{style.opening}{thought}{style.closing}{message['content']}"}


def _with_tools_in_system_message(messages: list[dict[str, Any]], tools: list[Any]) -> list[dict[str, Any]]:
    """Phi-4-mini's template ignores `tools`, and takes the functions as JSON text in a field of the system message."""
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": "You are a helpful assistant with some tools."}, *messages]
    functions = [tool.get("function", tool) if isinstance(tool, dict) else tool for tool in tools]
    return [{**messages[0], "tools": to_json(functions)}, *messages[1:]]
