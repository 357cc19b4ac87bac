"""Reads one reply as it streams, into its reasoning, its content and its tool calls."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

from halfweight.chat.call_readers import Call
from halfweight.chat.reasoning import ThoughtSplitter
from halfweight.chat.tool_choice import CallableTools


class ReplyPart(NamedTuple):
    reasoning: str
    content: str
    calls: list[Call]


class ReplyParser(abc.ABC):
    def __init__(self, callables: CallableTools | None) -> None:
        self._several = callables is None or callables.choice.several
        self.call_count = 0

    def add(self, piece: str, token_ids: Sequence[int] | None = None, *, last: bool) -> ReplyPart:
        """Takes more of the reply, and returns what is now certain. The total does not depend on how it is cut.

        `piece` and `token_ids` are a delta's. With the tokens, Harmony's control tokens are told from their spellings.
        """
        part = self._read(piece, token_ids, last)
        if not self._several:
            del part.calls[1 - self.call_count :]
        self.call_count += len(part.calls)
        return part

    @abc.abstractmethod
    def _read(self, piece: str, token_ids: Sequence[int] | None, last: bool) -> ReplyPart: ...


class TaggedReplyParser(ReplyParser):
    """First the thought is set apart by its tags, and then calls are looked for in the answer."""

    def __init__(
        self,
        splitter: ThoughtSplitter | None,
        callables: CallableTools | None,
        *,
        thought_apart: bool,
        is_constrained: bool,
    ) -> None:
        """Without `thought_apart`, the thought stays in the content. It is never searched for calls."""
        super().__init__(callables)
        self._splitter, self._thought_apart = splitter, thought_apart
        self._parser = callables.parser(is_constrained=is_constrained) if callables else None

    def _read(self, piece: str, token_ids: Sequence[int] | None, last: bool) -> ReplyPart:
        thought, content = self._splitter.add(piece, last=last) if self._splitter else ("", piece)
        calls: list[Call] = []
        if self._parser and (content or last):
            content, calls = self._parser.add(content, last=last)
        return ReplyPart(thought, content, calls) if self._thought_apart else ReplyPart("", thought + content, calls)
