"""Reads a reply in the Harmony format as it streams.

The library reads each message's header. The bodies are taken from the engine's text, where stop strings have been
applied. A reply that breaks the format never fails: what is neither a thought nor a call is content.
"""

import codecs
import collections
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from halfweight.chat.call_readers import Call, json_at, skip
from halfweight.chat.harmony.encoding import Encoding
from halfweight.chat.messages import arguments_json
from halfweight.chat.reasoning import Start
from halfweight.chat.reply import ReplyParser, ReplyPart
from halfweight.chat.tool_choice import CallableTools
from halfweight.chat.tool_styles import HARMONY

if TYPE_CHECKING:
    from halfweight.tokenizer import Tokenizer

_TAG = re.compile(f"({'|'.join(map(re.escape, HARMONY.tags))})")
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_HEADER = re.compile(r"(?:<\|start\|>|assistant| ?to=[^\s<]*| to\Z| ?<\|(?:channel|constrain)\|>\w*)*\s*")
_LONGEST_HEADER = 1000  # In characters. Longer text is a body that the model wrote without a header.


class Segment(NamedTuple):
    text: str
    is_tag: bool
    """Whether it is a control token."""


def spelled_segments(text: str) -> Iterator[Segment]:
    """For text whose tokens are not known: every spelling of a control token is taken for that token."""
    return (Segment(part, number % 2 == 1) for number, part in enumerate(_TAG.split(text)) if part)


class _TokenSegments:
    """Cuts a reply's text at its control tokens, and not where other tokens spell one.

    The text can lag behind the tokens or end before them, because of stop strings. So a token waits for its text.
    """

    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._tokenizer = tokenizer
        self._decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
        self._places: collections.deque[tuple[int, str]] = collections.deque()  # Of the control tokens that wait.
        self._decoded = 0  # The length of the text of all tokens so far.
        self._released = 0
        self._held = ""

    def add(self, piece: str, token_ids: Sequence[int], *, last: bool) -> Iterator[Segment]:
        for token in token_ids:
            self._decoded += len(self._decode(self._tokenizer.piece_bytes(token)))
            if token in self._tokenizer.special_token_ids:
                tag = self._tokenizer.piece(token)
                self._places.append((self._decoded - len(tag), tag))
        text, position = self._held + piece, 0
        while self._places and (start := self._places[0][0] - self._released) < len(text):
            yield Segment(text[position:start], False)
            position = start + len(tag := self._places[0][1])
            if position > len(text) and not last:  # A stop string may begin inside the tag.
                self._held, self._released = text[start:], self._released + start
                return
            yield Segment(tag, True)
            self._places.popleft()
        self._held, self._released = "", self._released + len(text)
        yield Segment(text[position:], False)


class MessageReader:
    """Turns the segments of a reply into reasoning, content and calls. A blank line separates two messages' texts."""

    def __init__(
        self, encoding: Encoding, functions: Container[str] | None, start: Start, *, thought_apart: bool = True
    ) -> None:
        """`functions` are the names that may be called, or None for any."""
        self._encoding, self._functions, self._thought_apart = encoding, functions, thought_apart
        self._header: list[Segment] | None = [] if start is Start.BEFORE_THOUGHT else None  # None within a body.
        self._header_length = 0
        self._is_thought = start is Start.IN_THOUGHT
        self._recipient = ""
        self._arguments: list[str] = []
        self._gaps = {"reasoning": "", "content": ""}  # What comes before the next text in each.
        self._written: set[str] = set()
        self._new: dict[str, list[str]] = {}
        self._calls: list[Call] = []

    def add(self, segments: Iterable[Segment], *, last: bool) -> ReplyPart:
        self._new, self._calls = {"reasoning": [], "content": []}, []
        for segment in segments:
            if segment.is_tag:
                self._add_tag(segment)
            elif segment.text:
                self._add_text(segment)
        if last:
            self._end_message()
        return ReplyPart("".join(self._new["reasoning"]), "".join(self._new["content"]), self._calls)

    def _add_tag(self, tag: Segment) -> None:
        if tag.text in _ENDS:
            self._end_message()
        elif tag.text == "<|message|>":
            if self._header is not None:
                self._begin_body(self._header)
        elif tag.text in HARMONY.tags:
            # A model may begin the next header without having ended its message.
            if tag.text == "<|start|>" or (tag.text == "<|channel|>" and self._header is None):
                self._end_message()
            if self._header is not None:
                self._header.append(tag)

    def _add_text(self, segment: Segment) -> None:
        if self._header is not None:
            self._header.append(segment)
            self._header_length += len(segment.text)
            if self._header_length > _LONGEST_HEADER:
                self._give_up(self._header)
        elif self._recipient:
            self._arguments.append(segment.text)
        else:
            self._write(segment.text)

    def _begin_body(self, header: list[Segment]) -> None:
        import openai_harmony

        self._header = None
        text = "".join(part.text for part in header).removeprefix("<|start|>") + "<|message|>"
        parser = openai_harmony.StreamableParser(self._encoding, openai_harmony.Role.ASSISTANT)
        try:
            for token in self._encoding.encode(text, allowed_special=set(HARMONY.tags), disallowed_special=()):
                parser.process(token)
        except openai_harmony.HarmonyError:
            self._is_thought = "<|channel|>analysis" in text
            return
        self._is_thought = parser.current_channel == "analysis"
        # The library also takes a lone content type for a recipient, and leaves a repeated channel in the name.
        recipient = (parser.current_recipient or "").partition("<|")[0]
        if "to=" in text and recipient not in ("assistant", "user", "all"):
            self._recipient = recipient

    def _give_up(self, header: list[Segment]) -> None:
        """Takes a header that no `<|message|>` ended for a body, less what does look like a header at its start."""
        self._header = None
        text = "".join(part.text for part in header)[:_LONGEST_HEADER]
        length = skip(_HEADER, text, 0) if any(part.is_tag for part in header) else 0
        self._is_thought = "<|channel|>analysis" in text[:length]
        for part in header:
            if not part.is_tag and len(part.text) > length:
                self._write(part.text[length:])
            length = max(0, length - len(part.text))

    def _end_message(self) -> None:
        if self._header:
            self._give_up(self._header)
        elif self._recipient:
            self._end_call("".join(self._arguments))
        self._gaps |= dict.fromkeys(self._written, "\n\n")
        self._header, self._header_length, self._is_thought, self._recipient, self._arguments = [], 0, False, "", []

    def _end_call(self, body: str) -> None:
        name = self._recipient.removeprefix("functions.")
        value, end = json_at(body, 0) if body.strip() else ({}, 0)
        arguments = None if body[end:].strip() else arguments_json(value)
        if arguments is not None and (self._functions is None or name in self._functions):
            self._calls.append(Call(name, arguments))
        else:
            self._is_thought = False
            self._write(f"to={self._recipient} {body}")

    def _write(self, text: str) -> None:
        field = "reasoning" if self._is_thought and self._thought_apart else "content"
        self._new[field] += (self._gaps[field], text)
        self._gaps[field] = ""
        self._written.add(field)


class HarmonyReplyParser(ReplyParser):
    def __init__(self, tokenizer: "Tokenizer", reader: MessageReader, callables: CallableTools | None) -> None:
        super().__init__(callables)
        self._segments, self._reader = _TokenSegments(tokenizer), reader

    def _read(self, piece: str, token_ids: Sequence[int] | None, last: bool) -> ReplyPart:
        segments = spelled_segments(piece) if token_ids is None else self._segments.add(piece, token_ids, last=last)
        return self._reader.add(segments, last=last)
