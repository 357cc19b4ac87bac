"""One chat template with its vocabulary: from a conversation to the text and the tokens of a prompt."""

import contextlib
import secrets
from collections.abc import Collection, Mapping
from typing import Any

from halfweight.chat import sandbox
from halfweight.chat.control_tokens import ControlTokens, Escaper
from halfweight.chat.messages import THOUGHT_MARKS, Conversation, as_list, read_messages
from halfweight.chat.reasoning import THOUGHT_TAGS, find_thought_style
from halfweight.chat.tool_styles import TOOL_TAGS
from halfweight.errors import InvalidArgument
from halfweight.vocabulary.interface import Vocabulary
from halfweight.vocabulary.long_text import LengthLimit, checked_unicode, encode_within

_END = f"{secrets.randbits(64):020} "
"""Put after a message that is to be continued. Its space shows whether the template trims the message."""


class Template:
    def __init__(
        self, source: str, vocabulary: Vocabulary, special_tokens: Mapping[str, str], control_tokens: Collection[str]
    ) -> None:
        """`special_tokens` are template variables such as `bos_token`. `control_tokens` come from the config."""
        self.source = source
        self.special_tokens = special_tokens
        markup = [source, *special_tokens.values(), *THOUGHT_TAGS, *TOOL_TAGS]
        # Some templates put a role's token together from its name, so their source does not spell it.
        for roles in (("user", "assistant"), ("system", "user"), ("user", "assistant", "tool")):
            messages = [{"role": role, "content": "a"} for role in roles]
            with contextlib.suppress(sandbox.TemplateRefusal):
                given = {**special_tokens, "messages": messages, "tools": None, "add_generation_prompt": True}
                markup.append(sandbox.render(source, given))
        self._control_tokens = ControlTokens(vocabulary, "\n".join(markup), control_tokens)

    def read(
        self, messages: object, tools: object, variables: Mapping[str, object]
    ) -> tuple[Conversation, dict[str, Any]]:
        """Checks and copies the inputs, escaping control tokens everywhere but in the assistant's content."""
        escaper = self.escaper()
        knows_developer = "'developer'" in self.source or '"developer"' in self.source
        copies = []
        for message in read_messages(messages):
            if message["role"] == "developer" and not knows_developer:
                message["role"] = "system"
            content = str.__str__(message["content"])  # A template must not reach a subclass's methods.
            copies.append(escaper.copy(message | {"content": ""}))
            copies[-1]["content"] = self._with_thought_tags(
                content if message["role"] == "assistant" else escaper.marked(content)
            )
        return Conversation(copies, escaper.copy(as_list(tools, "tools")) or None), escaper.copy(variables)

    def escaper(self) -> Escaper:
        return Escaper(self._control_tokens.marks)

    def render(self, conversation: Conversation, variables: Mapping[str, Any]) -> str:
        """With the variable `continue_final_message`, the text stops where the last message's content does."""
        given = {"documents": None, **self.special_tokens, **variables, **vars(conversation)}
        if not variables.get("continue_final_message"):
            return self._render(given)
        if variables.get("add_generation_prompt"):
            raise InvalidArgument("continue_final_message and add_generation_prompt are both true: choose one")
        *earlier, last = conversation.messages
        text = self._render(given | {"messages": [*earlier, last | {"content": last["content"] + _END}]})
        before, found, after = text.rpartition(_END.rstrip())
        if not found:
            raise InvalidArgument("the chat template leaves out the message to be continued: end with another")
        return before if after.startswith(" ") else before.rstrip()

    def text(self, rendered: str) -> str:
        """What `render` gave, without the marks that protect users' text."""
        return self._control_tokens.unmarked(rendered)

    def encode(self, rendered: str, limit: LengthLimit | None = None) -> tuple[list[int], bool]:
        """The tokens, and whether they are those of the whole text."""
        return encode_within(checked_unicode(rendered), self._control_tokens.encode, limit)

    def _with_thought_tags(self, content: str) -> str:
        opening, closing = THOUGHT_MARKS
        if opening not in content:
            return content
        if (style := find_thought_style("auto", self.source)) is None:
            raise InvalidArgument("a message has a thinking part, but the chat template has no tags for one: send text")
        return content.replace(opening, style.opening).replace(closing, style.closing)

    def _render(self, variables: Mapping[str, object]) -> str:
        try:
            return sandbox.render(self.source, variables)
        except sandbox.TemplateRefusal as error:  # It may quote a message, marks included.
            raise sandbox.TemplateRefusal(self.text(str(error))) from error.__cause__
