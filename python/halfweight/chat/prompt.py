"""Prepares a conversation for a model, along with all that is needed to constrain and to read its reply."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from halfweight.chat.fitting import find_rewrites, rewritten
from halfweight.chat.messages import BadField, Conversation, Message, as_list
from halfweight.chat.reasoning import (
    REASONING_PARSERS,
    THINK,
    Start,
    ThoughtSplitter,
    ThoughtStyle,
    find_start,
    find_thought_style,
)
from halfweight.chat.reply import ReplyParser
from halfweight.chat.rewrites import Dialect, tools_as_text
from halfweight.chat.sandbox import TemplateRefusal
from halfweight.chat.template import Template
from halfweight.chat.tool_choice import CallableTools, ToolChoice, read_functions
from halfweight.chat.tool_styles import HERMES, LLAMA, TOOL_CALL_PARSERS, find_tool_style
from halfweight.sampling_params import SamplingParams
from halfweight.vocabulary.long_text import LengthLimit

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

    def reply_parser(self) -> ReplyParser:
        """Creates the parser for one completion."""
        splitter = None
        if self.has_reasoning or self.callables:
            splitter = ThoughtSplitter(self.thought, self.start, verbatim=not self.has_reasoning)
        return ReplyParser(splitter, self.callables, thought_apart=self.has_reasoning)


class Chat:
    """Prepares conversations for one model. Any thread may use it."""

    def __init__(
        self,
        tokenizer: "Tokenizer",
        template: str | None = None,
        tool_call_parser: str | None = "auto",
        reasoning_parser: str | None = "auto",
    ) -> None:
        """`template` is a source to use in place of the model's. "auto" recognizes a style from the template."""
        self._tokenizer, self._template = tokenizer, template
        check_parsers(tool_call_parser, reasoning_parser)
        self._tool_call_parser, self._reasoning_parser = tool_call_parser or "auto", reasoning_parser or "auto"

    def source(self, template: str | None = None, tools: object = None) -> str:
        """The Jinja source of the template that a conversation would use. Raises `InvalidArgument` if there is none."""
        return self._tokenizer.get_chat_template(template or self._template, tools)

    def prepare(
        self,
        messages: Sequence[Message],
        *,
        template: str | None = None,
        tools: Sequence[Any] | None = None,
        tool_choice: ToolChoice | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        reasoning_effort: str | None = None,
        variables: Mapping[str, Any] | None = None,
        limit: LengthLimit | None = None,
    ) -> ChatPrompt:
        """The prompt in which the model sees all of the messages and the tools.

        Without a `tool_choice`, calls are neither forced nor looked for. `variables` reach the template, and win over
        the other arguments. By default there is a generation prompt unless the final message is continued.
        """
        given: dict[str, Any] = {"continue_final_message": continue_final_message}
        if reasoning_effort is not None:
            given |= {"reasoning_effort": reasoning_effort, "enable_thinking": reasoning_effort != "none"}
        given |= variables or {}
        continues = bool(given["continue_final_message"])
        given.setdefault(
            "add_generation_prompt", not continues if add_generation_prompt is None else add_generation_prompt
        )
        tools = as_list(given.pop("tools", tools), "tools")
        functions = read_functions(tools, tool_choice) if tool_choice else {}

        compiled = self._tokenizer.compiled_template(self.source(template, tools))
        conversation, given = compiled.read(messages, tools, given)
        style = find_tool_style(self._tool_call_parser, compiled.source)
        dialect = Dialect(style or HERMES, is_native=style is not None and style.is_in(compiled.source))
        rendered, described_tools = _render_all(compiled, conversation, given, dialect)
        callables = None
        if tool_choice and functions:
            if described_tools:
                style = dialect.style
            if style is None and not tool_choice.required:
                raise BadField(
                    "tool_choice",
                    "auto",
                    "the chat template teaches a style of calls that halfweight cannot read, so set tool_choice to "
                    "required or to a function, or start the server with another --chat-template or with "
                    "--tool-call-parser",
                )
            callables = CallableTools(tool_choice, style or LLAMA, functions)

        token_ids, is_whole = compiled.encode(rendered, limit)
        known = find_thought_style(self._reasoning_parser, compiled.source)
        thought = known or find_thought_style("auto", compiled.source) or THINK
        tags = [*(callables.style.tags if callables else ())]
        if known or callables:
            tags += (thought.opening, thought.closing)
        return ChatPrompt(
            text=compiled.text(rendered) if is_whole else None,
            token_ids=token_ids,
            thought=thought,
            start=find_start(thought, rendered, conversation.messages[-1]["content"] if continues else ""),
            has_reasoning=known is not None,
            callables=callables,
            special_tag_ids=self._tokenizer.special_token_ids.intersection(map(self._tokenizer.token_to_id, tags)),
        )


def _render_all(
    template: Template, conversation: Conversation, variables: Mapping[str, Any], dialect: Dialect
) -> tuple[str, bool]:
    """The prompt, and whether the tools are described in its system message rather than by the template."""
    rewrites = find_rewrites(template.source, conversation, {**template.special_tokens, **variables}, dialect)
    described_tools = tools_as_text in rewrites
    try:
        return template.render(rewritten(conversation, rewrites, dialect), variables), described_tools
    except TemplateRefusal:
        if described_tools or not conversation.tools:
            raise
    # A template that walks through the tools' schemas can fail on valid ones, as Hermes' does on the type "null".
    return _render_all(template, tools_as_text(conversation, dialect), variables, dialect)[0], True


def check_parsers(tool_call_parser: str | None, reasoning_parser: str | None) -> None:
    if tool_call_parser and tool_call_parser not in TOOL_CALL_PARSERS:
        raise BadField("tool_call_parser", tool_call_parser, f"choose one of {', '.join(TOOL_CALL_PARSERS)}")
    if reasoning_parser and reasoning_parser not in REASONING_PARSERS:
        raise BadField("reasoning_parser", reasoning_parser, f"choose one of {', '.join(REASONING_PARSERS)}")
