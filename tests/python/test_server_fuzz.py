"""No request is the server's fault: whatever is done to a valid one, the answer is a 200 or a refusal.

HALFWEIGHT_FUZZ_EXAMPLES sets the number of requests of each test, for a longer run than the suite's.
"""

import copy
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoints import VOCAB_SIZE, write_model
from halfweight import AsyncLLM
from serving import CHAT, COMPLETIONS, HI, events, server_thread, strict_json
from translated import MESSAGES, RESPONSES, named_events

many = settings(max_examples=int(os.environ.get("HALFWEIGHT_FUZZ_EXAMPLES", 300)))

CONTEXT = 512
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}{% for message in messages %}"
    "<s>{{ message.role }}: {{ message.content }}{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% if enable_thinking %}<think>{% endif %}{% endif %}{# </think> #}"
)
SCHEMA = {"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"enum": [1, "b"]}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
HISTORY = [
    {"role": "user", "content": [{"type": "text", "text": "a"}], "name": "b"},
    {"role": "assistant", "content": "", "reasoning": "c", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "d"},
]
SAMPLING = {"n": 2, "seed": 1, "temperature": 1, "top_p": 0.5, "top_k": 5, "min_p": 0, "min_tokens": 1}
SAMPLING |= {"stop": ["a"], "stop_token_ids": [5], "logit_bias": {"5": 1}, "repetition_penalty": 1, "cache_salt": "a"}
STREAM = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
VALID = [
    (COMPLETIONS, {"model": "tiny", "prompt": "a", **SAMPLING}),
    (COMPLETIONS, {"prompt": [[5, 6], [7]], "echo": True, "logprobs": 1, "prompt_logprobs": 1, "max_tokens": 0}),
    (COMPLETIONS, {"prompt": ["aé", "b"], "truncate_prompt_tokens": 2, "echo": True, "logprobs": 0, **STREAM}),
    (COMPLETIONS, {"prompt": "a", "structured_outputs": {"choice": ["a", "b"]}, "return_token_ids": True}),
    (COMPLETIONS, {"prompt": "a", "guided_regex": "a|b"}),
    (COMPLETIONS, {"prompt": "a", "guided_grammar": 'root ::= "a"'}),
    (CHAT, {"messages": HI, "logprobs": True, "top_logprobs": 1, "truncate_prompt_tokens": -1, **STREAM}),
    (CHAT, {"messages": HI, "continue_final_message": True, "documents": [{"text": "a"}], "prompt_logprobs": 0}),
    (CHAT, {"messages": HI, "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}),
    (CHAT, {"messages": HISTORY, "tools": TOOLS, "tool_choice": "required", "reasoning_effort": "low"}),
    (CHAT, {"messages": HI, "tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}}),
    ("/tokenize", {"prompt": "a", "add_special_tokens": True, "return_token_strs": True}),
    ("/tokenize", {"messages": HISTORY, "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": True}}),
    ("/detokenize", {"tokens": [5, 6]}),
]
VALID = [(path, {"max_tokens": 2, **body} if path.startswith("/v1") else body) for path, body in VALID]

ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "b"}], "encrypted_content": "halfweight:Yg=="},
    {"type": "function_call", "call_id": "1", "namespace": "n", "name": "f", "arguments": "{}"},
    {"type": "custom_tool_call", "call_id": "2", "name": "g", "input": "c"},
    {"type": "function_call_output", "call_id": "1", "output": "d"},
]
NAMESPACE = {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}]}
CUSTOM = {"type": "custom", "name": "g", "format": {"type": "grammar", "syntax": "regex", "definition": "a"}}
ALLOWED = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "g"}]}
FORMAT = {"format": {"type": "json_schema", "schema": SCHEMA}}
USE = [
    {"type": "thinking", "thinking": "", "signature": "b"},
    {"type": "tool_use", "id": "1", "name": "f", "input": {}},
]
DOCUMENT = {"type": "document", "title": "c", "source": {"type": "text", "data": "d"}}
TURNS = [
    {"role": "system", "content": "a", "clear_at": "never", "output_config": {"effort": "low"}},
    {"role": "assistant", "content": USE},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [DOCUMENT], "is_error": True}]},
]
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 1, "display": "omitted"}, "chat_template_kwargs": {}}
THINKING["context_management"] = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
FORCED = {"tools": [{"name": "f", "input_schema": SCHEMA}], "tool_choice": {"type": "tool", "name": "f"}}
VALID += [
    (RESPONSES, {"input": ITEMS, "tools": [NAMESPACE], "max_output_tokens": 2, "include": [], "stream": True}),
    (RESPONSES, {"input": "a", "tools": [CUSTOM], "tool_choice": ALLOWED, "max_output_tokens": 2}),
    (RESPONSES, {"instructions": "a", "text": FORMAT, "reasoning": {"effort": "low"}, "max_output_tokens": 2}),
    (MESSAGES, {"messages": TURNS, "max_tokens": 2, "stop_sequences": ["a"], "stream": True, **THINKING}),
    (MESSAGES, {"messages": HI, "system": [{"type": "text", "text": "a"}], "max_tokens": 2, "output_config": FORMAT}),
    (f"{MESSAGES}/count_tokens", {"messages": HI, **FORCED}),
]


def places(value):
    """Each container within a value, with each of its keys or indices."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


PARTS = [(key, holder[key]) for _, body in VALID for holder, key in places(body)]
NAMES = st.sampled_from(sorted({key for key, _ in PARTS if isinstance(key, str)}))
EDGES = [None, True, False, -1, 0, 1, CONTEXT, VOCAB_SIZE - 1, VOCAB_SIZE, 2**31, 2**64, 0.5, 1e-45, 1e-320, 1e39]
EDGES += ["", " ", "\0", "</s>", "<think>", "{", "[]", "#", "(", "\\", "%json", "assistant", "auto", "none", [], {}]
VALUES = st.recursive(
    st.sampled_from(EDGES) | st.sampled_from([value for _, value in PARTS]) | st.text(max_size=3) | NAMES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    roomy_model = write_model(tmp_path_factory.mktemp("roomy"), max_position_embeddings=CONTEXT)
    pytest.importorskip("llguidance")
    with server_thread(AsyncLLM(roomy_model, tokenizer=tiny_model, device="cpu", chat_template=TEMPLATE)) as server:
        yield server
        assert server.request("/health").status == 200


def assert_answered(response):
    assert response.status in (200, 400, 404), response.body
    if response.headers["Content-Type"] == "text/event-stream":
        objects = named_events(response.body) if response.body.startswith(b"event:") else events(response.body)
        assert all(event.get("code") == "context_length_exceeded" for event in objects if "error" in event), objects
    else:
        assert bool(strict_json(response.body).get("error")) == (response.status != 200)


def test_the_requests_are_valid_to_begin_with(server):
    assert [server.request(path, body).status for path, body in VALID] == [200] * len(VALID)


@many
@given(st.sampled_from(VALID), st.data())
def test_changed_values(server, request_, data):
    path, body = request_[0], json.loads(json.dumps(request_[1]))
    for _ in range(data.draw(st.integers(1, 3))):
        holder, key = data.draw(st.sampled_from(list(places(body))))
        value = copy.deepcopy(data.draw(VALUES))
        if isinstance(holder, dict) and data.draw(st.booleans()):
            key = data.draw(NAMES)
        holder[key] = value
    assert_answered(server.request(path, body))


@many
@given(st.sampled_from(VALID), st.data())
def test_changed_bytes(server, request_, data):
    path, body = request_[0], bytearray(json.dumps(request_[1]).encode())
    start = data.draw(st.integers(0, len(body)))
    patch = st.binary(max_size=2) | st.sampled_from([b'"', b"\\", b"\\ud800", b"-", b"9" * 12, b"e9", b"[", b"}"])
    body[start : start + data.draw(st.integers(0, 3))] = data.draw(patch)
    assert_answered(server.request(path, bytes(body)))
