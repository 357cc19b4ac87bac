"""The thought that a reasoning model writes before its answer: how it is marked, and where it ends in a reply."""

import enum
from dataclasses import dataclass, replace

from halfweight.chat.tool_parsers import unfinished_tag


@dataclass(frozen=True)
class ThoughtStyle:
    opening: str
    closing: str
    always: bool = False
    """Whether a reply starts with a thought even if neither it nor the prompt has the opening tag."""


THINK = ThoughtStyle("<think>", "</think>")
_STYLES = {
    "qwen3": THINK,
    "deepseek_r1": replace(THINK, always=True),
    "deepseek_v3": THINK,
    "glm45": THINK,
    "mistral": ThoughtStyle("[THINK]", "[/THINK]"),
    "seed_oss": ThoughtStyle("<seed:think>", "</seed:think>"),
}
"""The styles under vLLM's names for its reasoning parsers. "auto" takes the first whose tags the template has."""

REASONING_PARSERS = ("auto", "none", *_STYLES)
THOUGHT_TAGS = tuple(tag for style in _STYLES.values() for tag in (style.opening, style.closing))


def find_thought_style(name: str, source: str) -> ThoughtStyle | None:
    if name != "auto":
        return _STYLES.get(name)
    return next((style for style in _STYLES.values() if style.opening in source or style.closing in source), None)


class Start(enum.Enum):
    """Where a reply starts."""

    BEFORE_THOUGHT = enum.auto()  # The model may open one, or answer at once.
    IN_THOUGHT = enum.auto()
    IN_ANSWER = enum.auto()


def find_start(style: ThoughtStyle, prompt: str, continued: str) -> Start:
    """Where the reply to `prompt` starts. `continued` is the text of the message that the reply continues, if any."""
    end = prompt[-256:].rstrip()
    if end.endswith(style.opening) or continued.rfind(style.opening) > continued.rfind(style.closing):
        return Start.IN_THOUGHT
    if end.endswith(style.closing) or continued.strip():
        return Start.IN_ANSWER
    return Start.IN_THOUGHT if style.always else Start.BEFORE_THOUGHT


class ThoughtSplitter:
    """Splits a streaming reply into its thought and its answer. Only the start of a reply can be a thought."""

    def __init__(self, style: ThoughtStyle, start: Start, *, verbatim: bool = False) -> None:
        """With `verbatim`, the thought keeps its tags and the blank space around them."""
        self._style, self._verbatim = style, verbatim
        self._opened = start is Start.IN_THOUGHT
        self._held = ""
        self._step = self._answer if start is Start.IN_ANSWER else self._opening

    def add(self, piece: str, *, last: bool) -> tuple[str, str]:
        """What is now certain to belong to the thought, and to the answer."""
        text, self._held = self._held + piece, ""
        return self._step(text, last)

    def _opening(self, text: str, last: bool) -> tuple[str, str]:
        """Looks for the opening tag, which a model may write even if the prompt ends with one."""
        tag, rest = self._style.opening, text.lstrip()
        if rest.startswith(tag):
            self._step = self._thought
            return self._step(text if self._verbatim else rest[len(tag) :], last)
        if tag.startswith(rest) and not last:
            self._held = text
            return "", ""
        self._step = self._thought if self._opened else self._answer
        return self._step(text, last)

    def _thought(self, text: str, last: bool) -> tuple[str, str]:
        thought, tag, rest = text.partition(self._style.closing)
        if not tag:
            certain = len(text) - (0 if last else unfinished_tag(text, self._style.closing))
            self._held = text[certain:]
            return text[:certain], ""
        self._step = self._answer if self._verbatim else self._gap
        return thought + (tag if self._verbatim else ""), self._step(rest, last)[1]

    def _gap(self, text: str, _last: bool) -> tuple[str, str]:
        if answer := text.lstrip():
            self._step = self._answer
        return "", answer

    def _answer(self, text: str, _last: bool) -> tuple[str, str]:
        return "", text
