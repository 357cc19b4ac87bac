"""A conversation that is ready for the engine."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from halfweight.chat.reasoning import Start, ThoughtSplitter, ThoughtStyle
from halfweight.chat.reply import ReplyParser, TaggedReplyParser
from halfweight.chat.tool_choice import CallableTools
from halfweight.sampling_params import SamplingParams

if TYPE_CHECKING:
    from halfweight.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class ChatPrompt:
    text: str | None
    """None if the prompt's start was cut off."""
    token_ids: list[int]
    thought: ThoughtStyle
    """The tags around a thought, <think> unless the model has others. A tool call inside a thought does not count."""
    start: Start
    has_reasoning: bool
    """Whether the model is known to think, so that its thought is returned apart from the content."""
    callables: CallableTools | None
    """None if no calls are to be found in the reply."""
    special_tag_ids: frozenset[int]
    """The special tokens that `reply_parser` must see in the reply's text."""

    def sampling_params(self, params: SamplingParams) -> SamplingParams:
        """A copy of `params` whose grammar forces any required tool call, and leaves the thought unconstrained."""
        constraint = params.structured_outputs
        if self.callables:
            constraint = self.callables.constraint(constraint)
        if self.start is Start.IN_THOUGHT:  # A call that was forced inside the thought would not count.
            thinks = self.has_reasoning or self.callables is not None
        else:
            thinks = self.has_reasoning and self.start is Start.BEFORE_THOUGHT
        if constraint and thinks and constraint.thought_end is None:
            opening = self.thought.opening if self.start is Start.BEFORE_THOUGHT else None
            constraint = replace(constraint, thought_start=opening, thought_end=self.thought.closing)
        kept = self.special_tag_ids.union(params.kept_special_token_ids)
        return replace(params, structured_outputs=constraint, kept_special_token_ids=kept)

    def thought_length(self, token_ids: Sequence[int], tokenizer: "Tokenizer") -> int:
        """How many tokens a reply that starts with a thought spends on it, with its tags. All, if it never ends."""
        tag = self.thought.closing
        if (token := tokenizer.token_to_id(tag)) is not None and token in token_ids:
            return token_ids.index(token) + 1
        pieces = list(map(tokenizer.piece_bytes, token_ids))
        if (start := b"".join(pieces).find(tag.encode())) < 0:
            return len(token_ids)
        return bisect.bisect_left(list(itertools.accumulate(map(len, pieces))), start + len(tag.encode())) + 1

    def reply_parser(self, *, is_constrained: bool = False) -> ReplyParser:
        """Creates the parser for one completion. `is_constrained` says that `sampling_params` gave it a grammar."""
        splitter = None
        if self.has_reasoning or self.callables:
            splitter = ThoughtSplitter(self.thought, self.start, verbatim=not self.has_reasoning)
        return TaggedReplyParser(
            splitter, self.callables, thought_apart=self.has_reasoning, is_constrained=is_constrained
        )
