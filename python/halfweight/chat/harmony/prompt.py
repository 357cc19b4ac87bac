"""A conversation in the Harmony format, ready for the engine."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from halfweight.chat.harmony.encoding import Encoding
from halfweight.chat.harmony.reply import HarmonyReplyParser, MessageReader, spelled_segments
from halfweight.chat.messages import BadField, Conversation
from halfweight.chat.prompt import ChatPrompt
from halfweight.chat.reasoning import ANALYSIS, Start
from halfweight.chat.reply import ReplyParser
from halfweight.chat.rewrites import Dialect, one_call_each
from halfweight.chat.template import Template
from halfweight.chat.tool_choice import CallableTools
from halfweight.chat.tool_styles import HARMONY
from halfweight.chat.whole_prompt import render_all
from halfweight.grammar.spec import FramedOutputs
from halfweight.sampling_params import SamplingParams, StructuredOutputsParams
from halfweight.vocabulary.long_text import LengthLimit

if TYPE_CHECKING:
    from halfweight.tokenizer import Tokenizer

_NEXT_MESSAGE = "<|end|><|start|>assistant"


class Model(NamedTuple):
    encoding: Encoding
    tokenizer: "Tokenizer"
    template: Template


@dataclass(frozen=True, kw_only=True)
class HarmonyPrompt(ChatPrompt):
    model: Model
    may_think: bool

    def sampling_params(self, params: SamplingParams) -> SamplingParams:
        """Also ends the reply at a call, which early copies of gpt-oss do not list among their end tokens."""
        ends = [] if params.ignore_eos else self.model.encoding.stop_tokens_for_assistant_actions()
        return replace(
            params,
            structured_outputs=self._constraint(params.structured_outputs),
            stop_token_ids=[*(params.stop_token_ids or ()), *set(ends) - {self.model.tokenizer.eos_token_id}],
            skip_special_tokens=False,  # Without its control tokens, a reply's messages would run together.
        )

    def reply_parser(self, *, is_constrained: bool = False) -> ReplyParser:
        functions = self.callables.functions if self.callables else ()
        reader = MessageReader(self.model.encoding, functions, self.start, thought_apart=self.has_reasoning)
        return HarmonyReplyParser(self.model.tokenizer, reader, self.callables)

    def _constraint(self, answer: StructuredOutputsParams | None) -> StructuredOutputsParams | None:
        """A grammar for a free thought, and then for a call or for the structured `answer`."""
        must_call = self.callables is not None and self.callables.choice.required
        if not must_call and (answer is None or self.start is Start.IN_ANSWER):
            return answer
        lark = HARMONY.layout_lark
        before = f"TEXT? {lark(_NEXT_MESSAGE)}"  # The rest of a message that is open.
        if self.start is Start.BEFORE_THOUGHT:
            before = f"({lark(ANALYSIS.opening)} {before})?" if self.may_think else ""
        rules = "TEXT: /(?s:.+)/\n" + (self.callables.lark() if self.callables else "")
        if must_call or answer is None:
            return StructuredOutputsParams(grammar=f"start: {before} calls\n{rules}", label="tools")
        final = f"{lark('<|channel|>final')} ({lark(' <|constrain|>json')})? {lark('<|message|>')} @answer"
        frame = f"start: {before} ({'calls | ' if self.callables else ''}{final})\n{rules}"
        fields: dict[str, Any] = vars(answer) | {"frame": frame}
        return FramedOutputs(**fields)


def prepare(
    model: Model,
    conversation: Conversation,
    variables: Mapping[str, Any],
    callables: CallableTools | None,
    *,
    by_template: bool,
    has_reasoning: bool,
    limit: LengthLimit | None,
) -> HarmonyPrompt:
    """`by_template` has the user's own template render the conversation, in place of the library."""
    from halfweight.chat.harmony.rendering import render  # It imports the library.

    for name in callables.functions if callables else ():
        if re.search(r"\s|<\|", name):  # A call's header could not be read.
            raise BadField("a tool's name", name, "gpt-oss ends a name at white space or at <|, so rename the tool")
    dialect = Dialect(HARMONY, is_native=True)
    conversation = one_call_each(_with_plain_replies(conversation, model), dialect)
    if by_template:
        rendered, _ = render_all(model.template, conversation, variables, dialect)
    else:
        rendered = render(model.encoding, conversation, variables)
    start = Start.BEFORE_THOUGHT
    if variables.get("continue_final_message"):
        is_thinking = rendered.rpartition("<|start|>")[2].startswith(f"assistant{ANALYSIS.opening}")
        start = Start.IN_THOUGHT if is_thinking else Start.IN_ANSWER
    may_think = variables.get("enable_thinking", variables.get("reasoning_effort") != "none") is not False
    if not may_think and variables.get("add_generation_prompt"):
        rendered += ANALYSIS.opening + _NEXT_MESSAGE  # gpt-oss always thinks, so give it an empty thought.
    token_ids, is_whole = model.template.encode(rendered, limit)
    return HarmonyPrompt(
        text=model.template.text(rendered) if is_whole else None,
        token_ids=token_ids,
        thought=ANALYSIS,
        start=start,
        has_reasoning=has_reasoning,
        callables=callables,
        special_tag_ids=model.tokenizer.special_token_ids,
        model=model,
        may_think=may_think,
    )


def _with_plain_replies(conversation: Conversation, model: Model) -> Conversation:
    """`LLM.chat` returns a reply with its headers. If one is sent back, this splits it into thought, content and calls.

    In any other message of the assistant's, a control token's spelling stays text.
    """
    escaper = model.template.escaper()
    messages = []
    for message in conversation.messages:
        if message["role"] == "assistant":
            text = message["content"]
            message = {**message, "content": escaper.marked(text)}
            if text.startswith(("<|channel|>", " to=")) and "tool_calls" not in message:
                reader = MessageReader(model.encoding, None, Start.BEFORE_THOUGHT)
                thought, content, calls = reader.add(spelled_segments(text), last=True)
                parts: dict[str, Any] = {"content": content}
                if thought:
                    parts |= dict.fromkeys(("reasoning", "thinking"), thought)
                if calls:
                    functions = ({"name": call.name, "arguments": json.loads(call.arguments)} for call in calls)
                    parts["tool_calls"] = [{"type": "function", "function": function} for function in functions]
                message |= escaper.copy(parts)
        messages.append(message)
    return replace(conversation, messages=messages)
