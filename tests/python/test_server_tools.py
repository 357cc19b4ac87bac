"""Tool calls: the parsers alone, then end to end with scripted and with forced replies."""

import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from checkpoints import write_byte_tokenizer, write_model
from halfweight import AsyncLLM
from halfweight.server.tools import CLOSE, HERMES, LLAMA, OPEN, find_style
from scripted import ScriptedLLM
from serving import CHAT, HI, server_thread

TEMPLATES = {
    "hermes": """
        {%- for tool in tools or [] %}{{ tool.function.name }};{% endfor %}
        {%- for m in messages %}[{{ m.role }}]{{ m.content }}
            {%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
        {%- endfor %}[assistant]""",
    "llama": """
        {%- for tool in tools or [] %}{{ tool.function.name }};{% endfor %}
        {%- for m in messages %}<|start_header_id|>{{ m.role }}:
            {%- if "tool_calls" in m %}{{ m.tool_calls[0].function.arguments | tojson }}
            {%- else %}{{ m.content }}{% endif %}
        {%- endfor %}<|start_header_id|>assistant:""",
}
WEATHER = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Oslo", "Zürich"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]
OSLO, TIME = ("weather", {"city": "Oslo"}), ("time", {})
VALID = [OSLO, TIME, ("weather", {"city": "Zürich"})]
HERMES_OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
LLAMA_OSLO = '{"name": "weather", "parameters": {"city": "Oslo"}}'
SAME = object()
CASES = {
    "hermes": [
        (HERMES_OSLO, "", [OSLO]),
        (f'Let me look.\n\n{HERMES_OSLO}\n{OPEN}{{"name": "time"}}{CLOSE}\n', "Let me look.", [OSLO, TIME]),
        (HERMES_OSLO.removesuffix(CLOSE), "", [OSLO]),
        (HERMES_OSLO.replace("Oslo", CLOSE), "", [("weather", {"city": CLOSE})]),
        (f'{OPEN}{{"name": "time", "arguments": "{{}}"}}{CLOSE}', "", [TIME]),
        (f"Use {OPEN} so: {HERMES_OSLO}", f"Use {OPEN} so:", [OSLO]),
        (HERMES_OSLO[:40], SAME, []),
        (HERMES_OSLO.replace('"Oslo"', "NaN"), SAME, []),
        (HERMES_OSLO.replace("Oslo", "\\ud800"), SAME, []),
        (f"{OPEN}[1]{CLOSE}", SAME, []),
        (" a < b <tool ", SAME, []),
    ],
    "llama": [
        (LLAMA_OSLO, "", [OSLO]),
        (f'<|python_tag|>{LLAMA_OSLO}; {{"type": "function", "name": "time", "parameters": {{}}}}\n', "", [OSLO, TIME]),
        ('{"name": "Ada", "age": 36}', SAME, []),
        (LLAMA_OSLO[:-1], SAME, []),
        (f"Write {LLAMA_OSLO}", SAME, []),
        ("<b> ", SAME, []),
        ("", SAME, []),
    ],
}
STYLES = {"hermes": HERMES, "llama": LLAMA}


def parse(style, pieces):
    parser = style.parser(["weather", "time"])
    parts = [parser.add(piece, last=number == len(pieces)) for number, piece in enumerate(pieces, 1)]
    calls = [(call.name, json.loads(call.arguments)) for _, found in parts for call in found]
    return "".join(text for text, _ in parts), calls


FRAGMENTS = [OPEN, CLOSE, "<tool", " ", "\n", "a", ";", "{", '"', "<|python_tag|>", LLAMA_OSLO, HERMES_OSLO]


@pytest.mark.parametrize("style", STYLES)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join), st.integers(1, 30))
def test_it_does_not_matter_where_a_text_is_cut(style, text, size):
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    assert parse(STYLES[style], [*pieces, ""]) == parse(STYLES[style], [text])


def test_text_and_finished_calls_are_released_at_once():
    assert LLAMA.parser([]).add("Hi", last=False) == ("Hi", [])
    text, calls = HERMES.parser([]).add(f"Hi {HERMES_OSLO}", last=False)
    assert (text, len(calls)) == ("Hi", 1)


def test_the_style_comes_from_the_template_or_the_option():
    assert {name: find_style("auto", template) for name, template in TEMPLATES.items()} == STYLES
    assert find_style("auto", "<tool_call><function=f>") is find_style("auto", "{{ messages }}") is None
    assert find_style("hermes", TEMPLATES["llama"]) is HERMES


@pytest.fixture(scope="module", params=["hermes", "hermes-tokens", "hermes-special", "llama"])
def model(request, tmp_path_factory):
    """Hermes' tags are plain text, ordinary tokens as in Qwen, or special tokens."""
    style, _, tags = request.param.partition("-")
    folder = write_byte_tokenizer(write_model(tmp_path_factory.mktemp(style), max_position_embeddings=1024))
    (folder / "chat_template.jinja").write_text(TEMPLATES[style])
    if tags:
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_tokens([tokenizers.AddedToken(tag, special=tags == "special") for tag in (OPEN, CLOSE)])
        tokenizer.save(str(folder / "tokenizer.json"))
    return style, folder


def ask(server, **body):
    """The content, calls and finish reason, which must be the same streamed and not."""
    body = {"messages": HI, "tools": TOOLS, **body}
    (choice,) = server.post(CHAT, **body)["choices"]
    message, calls = choice["message"], choice["message"].get("tool_calls", [])
    streamed = [chunk["choices"][0] for chunk in server.stream(CHAT, **body)]
    streamed_calls = [call for part in streamed for call in part["delta"].get("tool_calls", [])]
    assert "".join(part["delta"].get("content", "") for part in streamed) == (message["content"] or "")
    assert [(call["index"], call["function"]) for call in streamed_calls] == list(
        enumerate(c["function"] for c in calls)
    )
    assert streamed[-1]["finish_reason"] == choice["finish_reason"]
    assert len({call["id"] for call in calls + streamed_calls}) == 2 * len(calls)
    read = [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]
    return message["content"], read, choice["finish_reason"]


def test_calls_are_found_in_a_reply(model):
    style, folder = model
    llm = ScriptedLLM(folder)
    with server_thread(llm) as server:
        for text, content, calls in CASES[style]:
            llm.will_write(text)
            assert ask(server) == ((content or None, calls, "tool_calls") if calls else (text, [], "stop"))
        llm.will_write(CASES[style][1][0])
        assert ask(server, parallel_tool_calls=False)[1] == [OSLO]
        assert ask(server, tool_choice="none")[1:] == ([], "stop")


def test_calls_and_results_in_the_history_reach_the_template(model):
    style, folder = model
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None},
        {"role": "tool", "tool_call_id": "call_1", "content": "Rain"},
        {"role": "assistant", "content": "Wet", "tool_calls": []},
    ]
    expected = {
        "hermes": "[assistant]" + HERMES_OSLO.replace("\n", "") + "[tool]Rain[assistant]Wet[assistant]",
        "llama": '#assistant:{"city": "Oslo"}#tool:Rain#assistant:Wet#assistant:'.replace("#", "<|start_header_id|>"),
    }
    llm = ScriptedLLM(folder)
    with server_thread(llm) as server:
        for choice, shown in (("auto", "weather;time;"), ("none", "")):
            answer = server.post(CHAT, messages=messages, tools=TOOLS, tool_choice=choice, return_token_ids=True)
            assert llm.get_tokenizer().decode(answer["choices"][0]["prompt_token_ids"]) == shown + expected[style]


def test_a_forced_call_follows_its_schema(model, device):
    pytest.importorskip("llguidance")
    llm = AsyncLLM(model[1], device=device, kv_cache_tokens=2048, max_num_seqs=4, enable_prefix_caching=False)
    with server_thread(llm) as server:
        for name in ("weather", "time"):
            content, (call,), reason = ask(server, tool_choice={"type": "function", "function": {"name": name}}, seed=1)
            assert (content, call[0], call in VALID, reason) == (None, name, True, "tool_calls")

        content, calls, reason = ask(server, tool_choice="required", seed=2, logit_bias={1: 100})
        assert (content, len(calls), calls[0] in VALID, reason) == (None, 1, True, "tool_calls")
        _, calls, reason = ask(server, tool_choice="required", seed=2, logit_bias={1: -100}, max_tokens=170)
        assert reason == "length"
        assert model[0] == "llama" or len(calls) > 1

        number = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [7]}}}
        seven = llm.get_tokenizer().encode("7")[-1]
        assert ask(server, response_format=number, logit_bias={seven: 100}) == ("7", [], "stop")
        assert ask(server, response_format=number, logit_bias={seven: -100, 1: 100}, seed=3)[2] == "tool_calls"
