"""Divides a reply into blocks: a thought, texts and tool calls. Both APIs stream a block's start, pieces and end."""

import abc
import enum
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from halfweight.chat import Call
from halfweight.outputs import Delta, RequestOutput
from halfweight.server.errors import ApiError
from halfweight.server.job import Job
from halfweight.server.json_pieces import to_json
from halfweight.server.model import ServedModel


class Block(enum.Enum):
    """The kinds of block that arrive piece by piece. A call arrives whole."""

    THOUGHT = enum.auto()
    TEXT = enum.auto()


EVENT_END = "}\n\n"


def event_start(kind: str, **fields: Any) -> str:
    """A named server-sent event, up to its JSON's closing brace, so that the caller can append fields."""
    return f"event: {kind}\ndata: {to_json({'type': kind, **fields})[:-1]}"


class BlockBuilder(abc.ABC):
    """Builds the response to a job of one completion. It is used as a `ResponseBuilder` is.

    A subclass's methods for blocks return the events to send, and keep what the final response needs.
    """

    def __init__(self, job: Job, results: Sequence[RequestOutput], model: ServedModel) -> None:
        assert job.chat is not None
        self._job, self._result, self._tokenizer = job, results[0], model.tokenizer
        self._output = self._result.outputs[0]
        self._chat, self._parser = job.chat, job.reply_parser()
        self._has_thought = False
        self._open: Block | None = None
        self._pieces: list[str] = []
        self._was_silent = True

    @abc.abstractmethod
    def _start_block(self, kind: Block) -> str: ...

    @abc.abstractmethod
    def _extend_block(self, piece: str) -> str:
        """Runs for every token, so it encodes nothing but the piece."""

    @abc.abstractmethod
    def _end_block(self, kind: Block, text: str, *, is_cut_short: bool) -> str: ...

    @abc.abstractmethod
    def _call_block(self, call: Call) -> str: ...

    @abc.abstractmethod
    def _idle_event(self) -> str: ...

    @abc.abstractmethod
    def _last_events(self) -> str: ...

    @abc.abstractmethod
    def _whole_json(self) -> str: ...

    @abc.abstractmethod
    def failure(self, error: ApiError) -> str:
        """The events that end a stream in place of `closing`."""

    def opening(self) -> bytes:
        return b""

    def chunk(self, delta: Delta) -> bytes:
        if events := self._add(delta.text, delta.token_ids, last=delta.finish_reason is not None):
            self._was_silent = False
        return events.encode()

    def keep_alive(self) -> bytes:
        """An event that says nothing new, unless there have been others since the last call."""
        was_silent, self._was_silent = self._was_silent, True
        return self._idle_event().encode() if was_silent else b""

    def closing(self) -> Iterable[str]:
        return self._close(is_cut_short=self._is_cut_short), self._last_events()

    def whole(self) -> Iterator[str]:
        self._add(self._output.text, self._output.token_ids, last=True)
        self._close(is_cut_short=self._is_cut_short)
        yield self._whole_json()

    @property
    def _is_cut_short(self) -> bool:
        return self._job.score_only or self._output.finish_reason == "length"

    @property
    def _output_tokens(self) -> int:
        return 0 if self._job.score_only else len(self._output.token_ids)

    def _thought_tokens(self) -> int:
        return self._chat.thought_length(self._output.token_ids, self._tokenizer) if self._has_thought else 0

    def _add(self, piece: str, token_ids: Sequence[int], *, last: bool) -> str:
        if self._job.score_only:
            return ""
        thought, text, calls = self._parser.add(piece, token_ids, last=last)
        events = ""
        if thought:
            self._has_thought = True
            if self._job.include_reasoning:
                events = self._write(Block.THOUGHT, thought)
        if text:
            events += self._write(Block.TEXT, text)
        for call in calls:
            events += self._close() + self._call_block(call)
        return events

    def _write(self, kind: Block, piece: str) -> str:
        events = ""
        if self._open is not kind:
            events = self._close() + self._start_block(kind)
            self._open = kind
        self._pieces.append(piece)
        return events + self._extend_block(piece)

    def _close(self, *, is_cut_short: bool = False) -> str:
        kind, text = self._open, "".join(self._pieces)
        self._open, self._pieces = None, []
        return "" if kind is None else self._end_block(kind, text, is_cut_short=is_cut_short)
