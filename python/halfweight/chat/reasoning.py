"""The thought that a reasoning model writes before its answer: how it is marked, and where it ends in a reply."""

import enum
from dataclasses import dataclass, replace

from halfweight.chat.signs import Signs, has, has_either
from halfweight.chat.tool_parsers import unfinished_tag


@dataclass(frozen=True)
class ThoughtStyle:
    names: tuple[str, ...]
    """The values of `--reasoning-parser`, as in vLLM."""
    opening: str
    closing: str
    is_in: Signs
    """Whether a template's source shows that the model has this style."""
    always: bool = False
    """Whether a reply starts with a thought even if neither it nor the prompt has the opening tag."""
    around_answer: tuple[str, str] | None = None
    """The tags that the model puts around its answer."""
    switch: str = "enable_thinking"
    """The template's variable that turns thinking on."""
    stays_in_content: bool = False
    """Whether a template expects past thoughts in the content, unless it reads a field for them."""


def _tagged(names: tuple[str, ...], opening: str, closing: str) -> ThoughtStyle:
    return ThoughtStyle(names, opening, closing, is_in=has_either(opening, closing))


THINK = _tagged(("qwen3", "deepseek_v3", "glm45", "olmo3"), "<think>", "</think>")
_GRANITE = replace(
    THINK,
    names=("granite",),
    is_in=has("<think>", "<response>", "<|start_of_role|>"),
    around_answer=("<response>", "</response>"),
    switch="thinking",
)
_STYLES = (
    replace(_tagged(("granite",), "Here is my thought process:", "Here is my response:"), switch="thinking"),
    _GRANITE,
    THINK,
    replace(THINK, names=("deepseek_r1",), always=True),
    replace(THINK, names=(), is_in=has("Your name is Phi, an AI math expert")),  # Phi-4-mini-reasoning.
    replace(_tagged(("mistral",), "[THINK]", "[/THINK]"), stays_in_content=True),
    _tagged(("seed_oss",), "<seed:think>", "</seed:think>"),
)
"""A template's style is the first of these that matches it."""
ANALYSIS = _tagged(("openai_gptoss",), "<|channel|>analysis<|message|>", "<|end|>")
"""Harmony's thought, which is a message on the channel "analysis"."""

REASONING_PARSERS = ("auto", "none", *dict.fromkeys(n for style in (THINK, *_STYLES, ANALYSIS) for n in style.names))
THOUGHT_TAGS = tuple(tag for style in _STYLES for tag in (style.opening, style.closing))


def find_thought_style(name: str, source: str) -> ThoughtStyle | None:
    """The style of that name, or with "auto" the one that the template shows. "none" gives None."""
    named = [style for style in _STYLES if name in style.names]
    candidates = _STYLES if name == "auto" else named
    return next((style for style in candidates if style.is_in(source)), named[0] if named else None)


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
        self._step = self._thought if self._opened else self._answer_opening
        return self._step(text, last)

    def _thought(self, text: str, last: bool) -> tuple[str, str]:
        thought, tag, rest = text.partition(self._style.closing)
        if not tag:
            certain = len(text) - (0 if last else unfinished_tag(text, self._style.closing))
            self._held = text[certain:]
            return text[:certain], ""
        self._step = self._answer if self._verbatim else self._gap
        return thought + (tag if self._verbatim else ""), self._step(rest, last)[1]

    def _gap(self, text: str, last: bool) -> tuple[str, str]:
        if answer := text.lstrip():
            self._step = self._answer_opening
            return self._step(answer, last)
        return "", ""

    def _answer_opening(self, text: str, last: bool) -> tuple[str, str]:
        """Drops the tag before the answer, if the style has one and the model wrote it."""
        self._step = self._answer
        if self._style.around_answer and not self._verbatim:
            tag, rest = self._style.around_answer[0], text.lstrip()
            if rest.startswith(tag):
                self._step, text = self._enclosed_answer, rest[len(tag) :]
            elif tag.startswith(rest) and not last:
                self._step, self._held = self._answer_opening, text
                return "", ""
        return self._step(text, last)

    def _enclosed_answer(self, text: str, last: bool) -> tuple[str, str]:
        """Drops the tag after the answer if the reply ends with it."""
        assert self._style.around_answer
        tag, trimmed = self._style.around_answer[1], text.rstrip()
        if trimmed.endswith(tag):
            certain = len(trimmed) - len(tag)
        else:
            certain = len(text) - (0 if last else unfinished_tag(text, tag))
        self._held = text[certain:]
        return "", text[:certain]

    def _answer(self, text: str, _last: bool) -> tuple[str, str]:
        return "", text
