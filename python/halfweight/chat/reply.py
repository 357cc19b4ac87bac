"""Reads one reply as it streams: first the thought is set apart, and then calls are looked for in the answer."""

from typing import NamedTuple

from halfweight.chat.reasoning import ThoughtSplitter
from halfweight.chat.tool_choice import CallableTools
from halfweight.chat.tool_parsers import Call


class ReplyPart(NamedTuple):
    reasoning: str
    content: str
    calls: list[Call]


class ReplyParser:
    def __init__(
        self, splitter: ThoughtSplitter | None, callables: CallableTools | None, *, thought_apart: bool
    ) -> None:
        """Without `thought_apart`, the thought stays in the content. It is never searched for calls."""
        self._splitter, self._thought_apart = splitter, thought_apart
        self._parser = callables.style.parser(callables.functions) if callables else None
        self._several = callables is None or callables.choice.several
        self.call_count = 0

    def add(self, piece: str, *, last: bool) -> ReplyPart:
        """Takes more of the reply, and returns what is now certain. The total does not depend on how it is cut."""
        thought, content = self._splitter.add(piece, last=last) if self._splitter else ("", piece)
        calls: list[Call] = []
        if self._parser and (content or last):
            content, calls = self._parser.add(content, last=last)
            calls = calls if self._several else calls[: 1 - self.call_count]
            self.call_count += len(calls)
        return ReplyPart(thought, content, calls) if self._thought_apart else ReplyPart("", thought + content, calls)
