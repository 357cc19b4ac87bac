"""From a conversation to a model's prompt, and from its reply to reasoning, content and tool calls.

`LLM.chat` and the server both come through `Chat`. Nothing here knows of HTTP or of the engine. A "thought" is the
reasoning that a model writes before its answer, between tags such as <think> and </think>.
"""

from halfweight.chat.call_readers import Call
from halfweight.chat.messages import BadField
from halfweight.chat.preparation import Chat, check_parsers
from halfweight.chat.prompt import ChatPrompt
from halfweight.chat.tool_choice import ToolChoice

__all__ = ["BadField", "Call", "Chat", "ChatPrompt", "ToolChoice", "check_parsers"]
