"""Prepares a conversation for a model, along with all that is needed to constrain and to read its reply."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from halfweight.chat import harmony
from halfweight.chat.habits import as_model_expects
from halfweight.chat.messages import BadField, Message, as_list
from halfweight.chat.prompt import ChatPrompt
from halfweight.chat.reasoning import ANALYSIS, REASONING_PARSERS, THINK, find_start, find_thought_style
from halfweight.chat.rewrites import Dialect
from halfweight.chat.tool_choice import CallableTools, ToolChoice, read_functions
from halfweight.chat.tool_styles import HARMONY, HERMES, LLAMA, TOOL_CALL_PARSERS, find_tool_style
from halfweight.chat.whole_prompt import render_all
from halfweight.vocabulary.long_text import LengthLimit

if TYPE_CHECKING:
    from halfweight.tokenizer import Tokenizer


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
        self._harmony = harmony.load_encoding(tokenizer.vocabulary)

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
        if encoding := self._harmony_encoding(compiled.source):
            return harmony.prepare(
                harmony.Model(encoding, self._tokenizer, compiled),
                conversation,
                given,
                CallableTools(tool_choice, HARMONY, functions) if tool_choice and functions else None,
                by_template=bool(template or self._template),
                has_reasoning=self._reasoning_parser != "none",
                limit=limit,
            )

        known = find_thought_style(self._reasoning_parser, compiled.source)
        own = find_thought_style("auto", compiled.source)
        thought = known or own or THINK
        if own and "enable_thinking" in given:
            given.setdefault(own.switch, given["enable_thinking"])
        style = find_tool_style(self._tool_call_parser, compiled.source)
        dialect = Dialect(style or HERMES, is_native=style is not None and style.is_in(compiled.source))
        conversation = as_model_expects(conversation, compiled.source, dialect, own)
        rendered, described_tools = render_all(compiled, conversation, given, dialect)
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

    def _harmony_encoding(self, source: str) -> "harmony.Encoding | None":
        """None unless the conversation is in gpt-oss's format. Refuses a parser that does not go with that."""
        is_harmony = self._harmony is not None and HARMONY.is_in(source)
        for option, given, name in (
            ("tool_call_parser", self._tool_call_parser, HARMONY.name),
            ("reasoning_parser", self._reasoning_parser, ANALYSIS.names[0]),
        ):
            if given not in ("auto", "none") and (given == name) != is_harmony:
                verb = "has" if is_harmony else "lacks"
                raise BadField(option, given, f"the model {verb} gpt-oss's vocabulary and template, so choose auto")
        return self._harmony if is_harmony else None


def check_parsers(tool_call_parser: str | None, reasoning_parser: str | None) -> None:
    if tool_call_parser and tool_call_parser not in TOOL_CALL_PARSERS:
        raise BadField("tool_call_parser", tool_call_parser, f"choose one of {', '.join(TOOL_CALL_PARSERS)}")
    if reasoning_parser and reasoning_parser not in REASONING_PARSERS:
        raise BadField("reasoning_parser", reasoning_parser, f"choose one of {', '.join(REASONING_PARSERS)}")
