"""A reply is read into reasoning, content and calls, however it is cut into pieces."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chat_models import (
    HERMES_OSLO,
    LISTED_OSLO,
    LLAMA_OSLO,
    MISTRAL_OSLO,
    OLMO_OSLO,
    OSLO,
    TEMPLATES,
    TIME,
    TOOLS,
    XML_OSLO,
    message,
)
from checkpoints import write_byte_tokenizer
from halfweight import InvalidArgument, SamplingParams
from halfweight.chat import Chat, ToolChoice, call_readers
from halfweight.tokenizer import Tokenizer

OPEN, CLOSE = "<tool_call>", "</tool_call>"
HI = [message("user", "Hi")]
SAME = object()
CALLS = {
    "hermes": [
        (HERMES_OSLO, "", [OSLO]),
        (f'Let me look.\n\n{HERMES_OSLO}\n{OPEN}{{"name": "time"}}{CLOSE}\n', "Let me look.", [OSLO, TIME]),
        (HERMES_OSLO.removesuffix(CLOSE), "", [OSLO]),
        (HERMES_OSLO.replace("Oslo", CLOSE), "", [("weather", {"city": CLOSE})]),
        (HERMES_OSLO.replace("Oslo", "a\nb"), "", [("weather", {"city": "a\nb"})]),
        (f'{OPEN}{{"name": "time", "arguments": "{{}}"}}{CLOSE}', "", [TIME]),
        (f"Use {OPEN} so: {HERMES_OSLO}", f"Use {OPEN} so:", [OSLO]),
        (f"<think>{HERMES_OSLO}</think> No.", SAME, []),
        (f"<think>Hm</think>\n{HERMES_OSLO}", "<think>Hm</think>", [OSLO]),
        (HERMES_OSLO.replace("weather", "delete"), SAME, []),
        (HERMES_OSLO[:40], SAME, []),
        (HERMES_OSLO.replace('"Oslo"', "NaN"), SAME, []),
        (HERMES_OSLO.replace("Oslo", "\\ud800"), SAME, []),
        (f"{OPEN}[1]{CLOSE}", SAME, []),
        (" a < b <tool ", SAME, []),
    ],
    "llama3_json": [
        (LLAMA_OSLO, "", [OSLO]),
        (f'<|python_tag|>{LLAMA_OSLO}; {{"type": "function", "name": "time", "parameters": {{}}}}\n', "", [OSLO, TIME]),
        (f"{LLAMA_OSLO}\n\nThat will tell.", "That will tell.", [OSLO]),
        ('{"name": "Ada", "age": 36}', SAME, []),
        (LLAMA_OSLO[:-1], SAME, []),
        (f"Write {LLAMA_OSLO}", SAME, []),
        ("<b> ", SAME, []),
        ("", SAME, []),
    ],
    "mistral": [
        (MISTRAL_OSLO, "", [OSLO]),
        ('Wait. [TOOL_CALLS] [{"name": "time", "arguments": {}, "id": "a"}, {"name": "time"}]', "Wait.", [TIME, TIME]),
        ('[TOOL_CALLS]time[ARGS]{}[TOOL_CALLS]weather[CALL_ID]a1[ARGS]{"city": "Oslo"}', "", [TIME, OSLO]),
        (f"{MISTRAL_OSLO}\n\nThat will tell.", "That will tell.", [OSLO]),
        ('[TOOL_CALLS][{"name": "delete"}, {"name": "time"}]', '{"name": "delete"}', [TIME]),
        ("[TOOL_CALLS]delete[ARGS]{}", SAME, []),
        (MISTRAL_OSLO[:-3], SAME, []),
        ("See [1] or [TOOL ", SAME, []),
    ],
    "granite": [
        (f"<|tool_call|>{LISTED_OSLO}", "", [OSLO]),
        (f"Wait. {OPEN}{LISTED_OSLO}", "Wait.", [OSLO]),
        (f" {LISTED_OSLO.replace('[', '[ ')}", "", [OSLO]),
        (LISTED_OSLO[1:-1], "", [OSLO]),
        ('[{"name": "Ada"}]', SAME, []),
        (f"[A link](b) {LISTED_OSLO}", SAME, []),
    ],
    "phi4_mini_json": [
        (f"Wait.<|tool_call|>{LISTED_OSLO}<|/tool_call|>", "Wait.", [OSLO]),
        (f"<|tool_call|>{LISTED_OSLO}", "", [OSLO]),
        (LISTED_OSLO, "", [OSLO]),
    ],
    "qwen3_coder": [
        (f"Wait.\n\n{XML_OSLO}\n{OPEN}\n<function=time>\n</function>\n{CLOSE}", "Wait.", [OSLO, TIME]),
        (XML_OSLO.replace("\n", ""), "", [OSLO]),
        (XML_OSLO.replace("</parameter>\n", ""), "", [OSLO]),
        (XML_OSLO.replace("Oslo\n", ""), "", [("weather", {"city": ""})]),
        *(
            (XML_OSLO.replace("Oslo", city), "", [("weather", {"city": city})])
            for city in ("", "\n  a\n\n", f"</parameter> {CLOSE} </function>")
        ),
        (XML_OSLO.replace("weather", "delete"), SAME, []),
        (XML_OSLO[:50], SAME, []),
        (HERMES_OSLO, SAME, []),
    ],
    "olmo3": [
        (OLMO_OSLO.replace(")", ")\ntime()"), "", [OSLO, TIME]),
        (OLMO_OSLO.replace('"Oslo"', "'a), \\'b',"), "", [("weather", {"city": "a), 'b"})]),
        (
            OLMO_OSLO.replace('"Oslo"', "(True, {'a': None}), b=[null]"),
            "",
            [("weather", {"city": [True, {"a": None}], "b": [None]})],
        ),
        (OLMO_OSLO.replace(")", ")\ndelete(a=1)"), "delete(a=1)", [OSLO]),
        *((OLMO_OSLO.replace('"Oslo"', value), SAME, []) for value in ("open('a')", "{1}", "NaN", '"a', "[" * 9999)),
        (OLMO_OSLO.replace("city=", ""), SAME, []),
    ],
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(write_byte_tokenizer(tmp_path_factory.mktemp("tokenizer")))


def prepare(tokenizer, family="hermes", style="auto", reasoning="auto", messages=HI, **options):
    chat = Chat(tokenizer, TEMPLATES.get(family, family), style, reasoning)
    return chat.prepare(messages, tools=TOOLS, **{"tool_choice": ToolChoice(), **options})


def read(prompt, text, size=None):
    """The reasoning, the content and the calls, from pieces of `size` characters or from the whole."""
    pieces = [*(text[start : start + size] for start in range(0, len(text), size)), ""] if size else [text]
    parser = prompt.reply_parser()
    parts = [parser.add(piece, last=number == len(pieces)) for number, piece in enumerate(pieces, 1)]
    calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


@pytest.mark.parametrize("style", CALLS)
def test_only_whole_calls_of_offered_tools_are_calls(tokenizer, style):
    prompt = prepare(tokenizer, style=style)
    for text, content, calls in CALLS[style]:
        assert read(prompt, text) == read(prompt, text, 1) == ("", text if content is SAME else content, calls)


FRAGMENTS = [
    *(OPEN, CLOSE, "<tool", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "<think>", "</think>", "time", "{}"),
    *(" ", "\n", "a", ";", "{", '"', "1", LLAMA_OSLO, HERMES_OSLO, MISTRAL_OSLO, HERMES_OSLO.replace("weather", "a")),
]
OWN_FRAGMENTS = {
    "granite": ["<|tool_call|>", LISTED_OSLO, "[", "]"],
    "phi4_mini_json": ["<|tool_call|>", "<|/tool_call|>", LISTED_OSLO, "["],
    "qwen3_coder": [XML_OSLO, f"{OPEN}<function=time>", "<parameter=a>", "</parameter>", f"</function>{CLOSE}"],
    "olmo3": [OLMO_OSLO, "<function_calls>", "</function_calls>", "time(", "a=", ")", "'"],
}
THOUGHTS = ["<response>", "</response>", "Here is my thought process:", "Here is my response:"]


@pytest.mark.parametrize("style", CALLS)
@given(st.sampled_from(["hermes", "qwen3", "r1", "granite3.2", "granite3.3"]), st.data(), st.integers(1, 30))
def test_it_does_not_matter_where_a_reply_is_cut(tokenizer, style, family, data, size):
    fragments = st.sampled_from(OWN_FRAGMENTS.get(style, FRAGMENTS)) | st.sampled_from(FRAGMENTS + THOUGHTS)
    text = "".join(data.draw(st.lists(fragments, max_size=8)))
    prompt = prepare(tokenizer, family, style)
    assert read(prompt, text, size) == read(prompt, text)


def test_text_and_finished_calls_are_released_at_once(tokenizer):
    for style in CALLS:
        assert prepare(tokenizer, "qwen3", style).reply_parser().add("<think>A</think>B", last=False) == ("A", "B", [])
    part = prepare(tokenizer).reply_parser().add(f"Hi {HERMES_OSLO}", last=False)
    assert (part.content, len(part.calls)) == ("Hi", 1)


@pytest.mark.parametrize(("style", "tag"), [("hermes", OPEN), ("mistral", "[TOOL_CALLS]")])
def test_a_reply_of_nothing_but_tags_is_not_parsed_again_and_again(tokenizer, monkeypatch, style, tag):
    json_at, tries = call_readers.json_at, []
    monkeypatch.setattr(call_readers, "json_at", lambda text, start: tries.append(start) or json_at(text, start))
    assert read(prepare(tokenizer, style=style), tag * 5000, len(tag)) == ("", tag * 5000, [])
    assert len(tries) < 100


@pytest.mark.parametrize(
    ("family", "options", "marks"),
    [
        ("hermes", {}, (None, None)),
        ("qwen3", {}, ("<think>", "</think>")),
        ("qwen3", {"reasoning_effort": "none"}, (None, None)),
        ("qwen3", {"reasoning": "none"}, (None, None)),
        ("r1", {}, (None, "</think>")),
        ("r1", {"reasoning": "none"}, (None, "</think>")),
    ],
)
def test_a_forced_call_waits_for_the_end_of_the_thought(tokenizer, family, options, marks):
    prompt = prepare(tokenizer, family, tool_choice=ToolChoice(required=True), **options)
    constraint = prompt.sampling_params(SamplingParams()).structured_outputs
    assert (constraint.thought_start, constraint.thought_end) == marks


def test_a_call_is_forced_with_the_spacing_of_mistral_7bs_template(tokenizer):
    template = TEMPLATES["mistral"].replace("[TOOL_CALLS]", "[TOOL_CALLS] [")
    prompt = prepare(tokenizer, template)
    written = prompt.callables.style.write([TIME])
    assert written == '[TOOL_CALLS] [{"name": "time", "arguments": {}}]'
    assert read(prompt, written) == ("", "", [TIME])


@pytest.mark.parametrize("family", ["hermes", "llama"])
def test_calls_in_xml_are_not_taken_for_a_known_style(tokenizer, family):
    template = TEMPLATES[family] + "Write <function=NAME> to call one."
    with pytest.raises(InvalidArgument, match=r"calls that halfweight cannot read.*--tool-call-parser"):
        prepare(tokenizer, template)


def test_the_choice_limits_which_calls_count(tokenizer):
    text = f'{OPEN}{{"name": "time"}}{CLOSE}'
    assert read(prepare(tokenizer, tool_choice=ToolChoice(several=False)), HERMES_OSLO + text, 1) == ("", "", [OSLO])
    assert read(prepare(tokenizer, tool_choice=ToolChoice(names=["weather"])), text) == ("", text, [])
    assert read(prepare(tokenizer, tool_choice=None), text) == ("", text, [])


def test_the_style_comes_from_the_template_or_the_option(tokenizer):
    styles = {"hermes": "hermes", "llama": "llama3_json", "mistral": "mistral", "r1": "hermes", "mistral3": "mistral"}
    styles |= {"qwen3.5": "qwen3_xml", "olmo3": "olmo3", "granite3.1": "granite", "phi4-mini": "phi4_mini_json"}
    assert {family: prepare(tokenizer, family).callables.style.name for family in styles} == styles
    with pytest.raises(InvalidArgument, match="'openai': the model lacks gpt-oss's vocabulary"):
        prepare(tokenizer, style="openai")
    assert prepare(tokenizer, "llama", "hermes").callables.style.name == "hermes"
    with pytest.raises(InvalidArgument, match=r"tool_call_parser is 'pythonic': choose one of auto, hermes"):
        Chat(tokenizer, tool_call_parser="pythonic")
    with pytest.raises(InvalidArgument, match=r"reasoning_parser is 'qwen': choose one of auto, none, qwen3"):
        Chat(tokenizer, reasoning_parser="qwen")


def continuing(content):
    return {"messages": [*HI, message("assistant", content)], "continue_final_message": True}


@pytest.mark.parametrize(
    ("family", "options", "text", "expected"),
    [
        ("qwen3", {}, "<think>\nEasy.\n</think>\n\nFour.", ("\nEasy.\n", "Four.", [])),
        ("qwen3", {}, " Four, as in <think>a</think>.", ("", " Four, as in <think>a</think>.", [])),
        ("qwen3", {}, "<think>Cut off at </thi", ("Cut off at </thi", "", [])),
        ("qwen3", {}, f"<think>{HERMES_OSLO}</think>No.", (HERMES_OSLO, "No.", [])),
        ("qwen3", {}, f"<think>{HERMES_OSLO}", (HERMES_OSLO, "", [])),
        ("qwen3", {}, f"<think>Yes.</think>\n\n{HERMES_OSLO}", ("Yes.", "", [OSLO])),
        ("qwen3", {"reasoning_effort": "none"}, "<think> is a tag.", ("", "<think> is a tag.", [])),
        ("qwen3", {"reasoning_effort": "none", "variables": {"enable_thinking": True}}, "<think>A", ("A", "", [])),
        ("qwen3", continuing("<think>So"), " then.</think>Four.", (" then.", "Four.", [])),
        ("qwen3", continuing("<think>So.</think>It is"), " four.", ("", " four.", [])),
        ("r1", {}, "Easy.</think>\n\nFour.", ("Easy.", "Four.", [])),
        ("r1", {}, "<think>Easy.</think>Four.", ("Easy.", "Four.", [])),
        ("r1", continuing("It is"), " four.", ("", " four.", [])),
        ("r1", {"reasoning": "none"}, f"{HERMES_OSLO}</think> No.", ("", f"{HERMES_OSLO}</think> No.", [])),
        ("hermes", {"reasoning": "qwen3"}, "<think>Easy.</think>Four.", ("Easy.", "Four.", [])),
        ("hermes", {"reasoning": "deepseek_r1"}, "Easy.</think>Four.", ("Easy.", "Four.", [])),
        ("mistral", {"reasoning": "mistral"}, f"[THINK]Yes.[/THINK]{MISTRAL_OSLO}", ("Yes.", "", [OSLO])),
        ("mistral3", {}, '[THINK]Yes.[/THINK][TOOL_CALLS]weather[ARGS]{"city": "Oslo"}', ("Yes.", "", [OSLO])),
        ("granite3.2", {}, "Here is my thought process:Easy. Here is my response:\nFour.", ("Easy. ", "Four.", [])),
        ("granite3.2", {}, "Here is a poem.", ("", "Here is a poem.", [])),
        ("granite3.3", {}, "<think>Easy.</think>\n<response>Four.</response>\n", ("Easy.", "Four.", [])),
        ("granite3.3", {}, "<response>Use </response> so.</response>", ("", "Use </response> so.", [])),
        ("granite3.3", {}, "It ends in </response>", ("", "It ends in </response>", [])),
    ],
    ids=lambda value: f"{value!s:.24}",
)
def test_the_thought_is_set_apart(tokenizer, family, options, text, expected):
    prompt = prepare(tokenizer, family, **options)
    assert read(prompt, text) == read(prompt, text, 1) == expected


@pytest.mark.parametrize("family", ["granite3.2", "granite3.3"])
def test_reasoning_effort_turns_on_granites_thinking(tokenizer, family):
    asked = [prepare(tokenizer, family, reasoning_effort=e).text.startswith("Write") for e in (None, "none", "low")]
    assert asked == [False, False, True]


def test_the_tokens_of_a_thought_are_counted(tokenizer):
    prompt = prepare(tokenizer, "qwen3")
    for text, length in (("<think>é</think>Four.", 17), ("<think>Cut", 10)):
        assert prompt.thought_length(tokenizer.encode(text, add_special_tokens=False), tokenizer) == length
