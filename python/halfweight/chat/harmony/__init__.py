"""Harmony, the chat format of gpt-oss, through OpenAI's library openai-harmony.

A conversation is a row of messages like `<|start|>assistant<|channel|>final<|message|>Hello<|end|>`, whose part before
`<|message|>` is the header. A reply is several such messages. Its thought is on the channel "analysis", and its answer
on "final". A tool call is a message with a recipient, as in `to=functions.weather`, and ends the reply.

| Module | Job |
|---|---|
| `encoding` | Loads the library without a network |
| `rendering`, `schemas` | From a conversation to the text of its prompt |
| `reply` | From a reply to its messages, and from those to reasoning, content and calls |
| `prompt` | Joins these, and frames a grammar so that it binds only the answer or the call |
"""

from halfweight.chat.harmony.encoding import Encoding, load_encoding
from halfweight.chat.harmony.prompt import Model, prepare

__all__ = ["Encoding", "Model", "load_encoding", "prepare"]
