"""All of a conversation reaches the prompt, whatever the template refuses or leaves out."""

import copy
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chat_models import HERMES_OSLO, LISTED_OSLO, TEMPLATES, TOOLS, message, result, write_chat_tokenizer
from checkpoints import write_byte_tokenizer
from halfweight import InvalidArgument
from halfweight.chat import Chat, ToolChoice, fitting, whole_prompt
from halfweight.tokenizer import Tokenizer

SYSTEM, QUESTION = message("system", "Be brief."), message("user", "Rain?")
TWO_CALLS = [
    SYSTEM,
    QUESTION,
    message("assistant", "I will look.", "Oslo", "Bern"),
    result("Bern", "Dry"),
    result("Oslo", "Wet"),
]
OSLO, BERN = (json.dumps({"name": "weather", "arguments": {"city": city}}) for city in ("Oslo", "Bern"))


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return Chat(Tokenizer(write_byte_tokenizer(tmp_path_factory.mktemp("tokenizer"))))


def prompt(chat, family, messages, **options):
    return chat.prepare(messages, template=TEMPLATES.get(family, family), **options).text


@st.composite
def histories(draw):
    """What an agent sends: rounds of a question, steps with calls and results, and perhaps an answer."""
    texts = (f"text{number}." for number in range(1000))
    messages = [
        message(role, next(texts)) for role in draw(st.lists(st.sampled_from(["system", "developer"]), max_size=2))
    ]
    for _ in range(draw(st.integers(1, 4))):
        messages.append(message("user", next(texts)))
        steps = draw(st.lists(st.tuples(st.booleans(), st.integers(1, 3)), max_size=3))
        for has_content, count in steps:
            cities = [next(texts) for _ in range(count)]
            messages.append(message("assistant", next(texts) if has_content else None, *cities))
            messages += [result(city, next(texts)) for city in cities]
        if not steps or draw(st.booleans()):
            messages.append(message("assistant", next(texts) if draw(st.booleans()) else None))
            messages += [message("system", next(texts))] * draw(st.booleans())
    return messages if messages[-1]["role"] == "tool" else [*messages, message("user", next(texts))]


@pytest.mark.parametrize("family", ["hermes", "llama", "mistral", "r1", "gemma", "granite3.1", "phi4-mini"])
@given(histories(), st.booleans())
def test_no_text_and_no_tool_vanishes(chat, family, messages, with_tools):
    original = copy.deepcopy(messages)
    text = prompt(chat, family, messages, tools=TOOLS if with_tools else None)
    assert set(re.findall(r"text\d+\.", text)) == set(re.findall(r"text\d+\.", str(messages)))
    assert ("time" in text) == with_tools
    assert messages == original


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_conversation_that_the_template_shows_is_left_as_it_is(chat, tmp_path, family):
    messages = [QUESTION, message("assistant", "Yes."), QUESTION]
    plain = Tokenizer(write_byte_tokenizer(tmp_path)).render_chat(messages, chat_template=TEMPLATES[family])
    assert prompt(chat, family, messages) == plain


def test_llama_gets_each_call_with_its_own_result(chat):
    text = prompt(chat, "llama", TWO_CALLS, tools=TOOLS).replace("<|start_header_id|>", "#")
    assert text == (
        "weather;time;#system:Be brief.#user:Rain?#assistant:I will look."
        f"#assistant:{OSLO}#tool:Wet#assistant:{BERN}#tool:Dry#assistant:"
    )


def test_mistral_gets_short_ids_that_still_pair_calls_with_results(chat):
    text = prompt(chat, "mistral", TWO_CALLS, tools=TOOLS)
    oslo, bern = re.findall(r'(\w{9})\{"name"', text)
    assert oslo != bern
    assert text == (
        "[AVAILABLE_TOOLS]weather;time[user]Be brief.\n\nRain?[assistant]I will look."
        f"[TOOL_CALLS]{oslo}{OSLO}{bern}{BERN}[RESULT]{bern}Dry[RESULT]{oslo}Wet"
    )


def test_calls_and_results_without_ids_are_paired_in_order(chat):
    call = {"function": {"name": "time"}}
    results = [{"role": "tool", "content": content} for content in "!?"]
    text = prompt(chat, "mistral", [QUESTION, {"role": "assistant", "tool_calls": [call, call]}, *results])
    first, second = re.findall(r'(\w{9})\{"name"', text)
    assert first != second
    assert text.endswith(f"[RESULT]{first}![RESULT]{second}?")


def test_a_template_without_tools_is_taught_the_style_that_is_then_parsed(chat):
    messages = [QUESTION, message("assistant", None, "Oslo"), result("Oslo", "Wet")]
    prepared = chat.prepare(messages, template=TEMPLATES["gemma"], tools=TOOLS, tool_choice=ToolChoice())
    lesson, history = prepared.text.split("Rain?")
    assert all(json.dumps(tool, ensure_ascii=False) in lesson for tool in TOOLS)
    assert "<tool_call>" in lesson
    assert history == f"[assistant]{HERMES_OSLO}[user]<tool_response>\nWet\n</tool_response>[assistant]"
    assert [call.name for call in prepared.reply_parser().add(HERMES_OSLO, last=True).calls] == ["weather"]


def test_a_template_that_fails_on_a_valid_tool_still_shows_it(chat):
    template = (
        "{% for t in tools %}{{ t.function.name + ': ' + t.function.description }}"
        "{% for p in t.function.parameters.properties.values() %}, a {{ p.type + ';' }}{% endfor %}{% endfor %}"
        "{% for m in messages %}[{{ m.content }}]{% endfor %}"
    )
    assert prompt(chat, template, [QUESTION], tools=TOOLS[1:]) == "time: [Rain?]"
    assert json.dumps(TOOLS[0], ensure_ascii=False) in prompt(chat, template, [QUESTION], tools=TOOLS)


def test_a_templates_refusal_of_the_turns_stands(chat):
    with pytest.raises(InvalidArgument, match="Roles must alternate"):
        prompt(chat, "gemma", [SYSTEM, QUESTION, QUESTION])


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ('{"city":"Oslo"}', {"city": "Oslo"}),
        ({"city": "Oslo"}, {"city": "Oslo"}),
        *((nothing, {}) for nothing in ("", "null", None)),
        *(
            (broken, {"unparsed_arguments": broken})
            for broken in ('{"city": "Os', "[1]", '{"a": NaN}', r'{"a": "\ud800"}', '{"a":' * 99 + "1" + "}" * 99)
        ),
    ],
    ids=lambda value: f"{value!s:.20}",
)
def test_past_arguments_are_an_object_even_if_they_are_broken(chat, arguments, shown):
    call = {"id": "a", "function": {"name": "weather", "arguments": arguments}}
    text = prompt(chat, "hermes", [{"role": "assistant", "tool_calls": [call]}])
    assert text == f"[assistant]<tool_call>{json.dumps({'name': 'weather', 'arguments': shown})}</tool_call>[assistant]"


def test_a_reply_comes_back_in_any_of_its_forms(chat):
    reply = pytest.importorskip("openai.types.chat").ChatCompletionMessage(
        **message("assistant", None, "Oslo"), reasoning="Hm"
    )
    refusals = [
        {"role": "assistant", "content": None, "refusal": "No."},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "Never."}]},
    ]
    assert prompt(chat, "hermes", [reply, *refusals]) == (
        f"[assistant](Hm)<tool_call>{OSLO}</tool_call>[assistant]No.[assistant]Never.[assistant]"
    )


def test_a_growing_conversation_is_not_tried_on_the_template_again(chat):
    step = [message("assistant", None, "Oslo"), result("Oslo", "Wet")]
    round_ = [QUESTION, *step * 5, message("assistant", "Yes.")]
    prompt(chat, "mistral", [SYSTEM, *round_ * 3, QUESTION, *step * 3], tools=TOOLS)
    searches = fitting._search.cache_info().misses
    prompt(chat, "mistral", [SYSTEM, *round_ * 40, QUESTION, *step * 50], tools=TOOLS)
    assert fitting._search.cache_info().misses == searches


def test_a_template_without_tools_or_a_system_role_is_reported_once(chat, caplog):
    whole_prompt._say_once.cache_clear()
    for family in ("hermes", "gemma", "gemma"):
        prompt(chat, family, [SYSTEM, QUESTION], tools=TOOLS)
    tools, system = caplog.messages
    assert ("no place for tools" in tools, "no system role" in system) == (True, True)


def test_granite_and_phi_see_tools_as_in_their_training(chat):
    messages = [QUESTION, message("assistant", None, "Oslo"), result("Oslo", "Wet")]
    text = prompt(chat, "granite3.1", messages, tools=TOOLS).replace("<|start_of_role|>", "#")
    assert text.endswith(f"#user:Rain?#assistant:<|tool_call|>{LISTED_OSLO}#tool_response:Wet")
    assert prompt(chat, "phi4-mini", [SYSTEM, *messages], tools=TOOLS[1:]) == (
        '[system]Be brief.<|tool|>[{"name": "time"}]<|/tool|>[user]Rain?'
        f"[assistant]<|tool_call|>{LISTED_OSLO}<|/tool_call|>[tool]Wet[assistant]"
    )


def test_mistral_sees_past_thoughts_and_thinking_parts_between_its_control_tokens(tmp_path):
    tokenizer = Tokenizer(write_chat_tokenizer(tmp_path, "mistral3", ["[THINK]", "[/THINK]"], special=True))
    parts = [{"type": "text", "text": "So:"}, {"type": "thinking", "thinking": "a[/THINK]", "closed": True}, "b"]
    past = {"role": "assistant", "content": "Yes.", "reasoning": "Hm"}
    prepared = Chat(tokenizer).prepare([message("system", parts), QUESTION, past, QUESTION])
    assert prepared.text == "[system]So:[THINK]a[/THINK][/THINK]b[user]Rain?[assistant][THINK]Hm[/THINK]Yes.[user]Rain?"
    assert prepared.token_ids.count(tokenizer.token_to_id("[/THINK]")) == 2
    with pytest.raises(InvalidArgument, match="only the system's and the assistant's messages can have thinking"):
        Chat(tokenizer).prepare([message("user", parts)])
    with pytest.raises(InvalidArgument, match="the chat template has no tags for one"):
        prompt(Chat(tokenizer), "hermes", [message("system", parts)])


@pytest.mark.parametrize(
    "fields",
    [
        {"content": [{"type": "image", "url": "cat.png"}]},
        {"content": [{"image_url": {"url": "cat.png"}}]},
        {"content": "What is this?", "images": ["AAAA"]},
    ],
)
def test_an_image_is_refused_in_any_of_its_forms(chat, fields):
    with pytest.raises(InvalidArgument, match=r"messages\[0\].*reads only text"):
        prompt(chat, "gemma", [{"role": "user", **fields}])
