"""OpenAI's Responses API, through its SDK, which here checks every object and event against its own types."""

import json
from typing import Literal

import pytest

from chat_models import HERMES_OSLO
from halfweight import AsyncLLM
from scripted import FAULT, ScriptedLLM
from translated import (
    ANSWER,
    AUTHORIZED,
    CONTEXT,
    FUNCTION,
    KEY,
    RESPONSES,
    TURNS,
    chat_loop,
    last_prompt,
    named_events,
    prompt_of_chat,
    recording_server,
    write_thinker,
)

openai = pytest.importorskip("openai")
pydantic = pytest.importorskip("pydantic")

TOOL = {"type": "function", **FUNCTION}


def connect(server, key=KEY):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, _strict_response_validation=True)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return write_thinker(tmp_path_factory.mktemp("thinker"))


@pytest.fixture(scope="module")
def server(thinker):
    with recording_server(ScriptedLLM(thinker)) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with connect(server) as client:
        yield client


def whole(client, **request):
    return client.responses.create(model="tiny", **request)


def streamed(client, **request):
    """Also checks that the events add up to the response."""
    events = list(client.responses.create(model="tiny", stream=True, **request))
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    for index, item in enumerate(response.output):
        pieces = [event for event in events if event.type.endswith(".delta") and event.output_index == index]
        text = item.content[0].text if hasattr(item, "content") else getattr(item, "arguments", None) or item.input
        assert ("".join(piece.delta for piece in pieces), {piece.item_id for piece in pieces}) == (text, {item.id})
    return response


def accumulated(client, **request):
    with client.responses.stream(model="tiny", **request) as stream:
        snapshots = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
        response = stream.get_final_response()
    assert "".join(snapshots[-1:]) == response.output_text
    return response


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # The SDK warns when it sends its parsed items back.
@pytest.mark.parametrize("ask", [whole, streamed, accumulated])
def test_a_tool_loop_has_the_prompts_of_the_same_chat(server, client, ask):
    history, results, calls, kinds = [{"role": "user", "content": "Weather?"}], iter(["cold", "warm", "colder"]), [], []
    for turn in TURNS:
        server.llm.will_write(turn)
        response = ask(client, instructions="Be brief.", input=history, tools=[TOOL])
        history += response.output
        kinds.append([item.type for item in response.output])
        for call in (item for item in response.output if item.type == "function_call"):
            calls.append(call)
            history.append({"type": "function_call_output", "call_id": call.call_id, "output": next(results)})
    assert kinds == [
        ["reasoning", "message", "function_call", "function_call"],
        ["reasoning", "function_call"],
        ["reasoning", "message"],
    ]
    assert [json.loads(call.arguments)["city"] for call in calls] == ["Oslo", "Zürich", "Oslo"]
    assert (response.status, response.output_text, response.output[0].content[0].text) == ("completed", ANSWER, "Done.")
    assert (response.instructions, response.tools[0].name, response.store) == ("Be brief.", "weather", False)

    prompt, usage = last_prompt(server), response.usage
    counted = client.responses.input_tokens.count(instructions="Be brief.", input=history[:-2], tools=[TOOL])
    assert usage.input_tokens == counted.input_tokens == len(server.prompts[-1]["prompt_token_ids"])
    assert usage.output_tokens == len(TURNS[-1].encode()) + 1 == usage.total_tokens - usage.input_tokens
    assert usage.output_tokens_details.reasoning_tokens == len("<think>Done.</think>")
    chat_tools = [{"type": "function", "function": FUNCTION}]
    assert prompt == prompt_of_chat(server, chat_loop([call.call_id for call in calls]), tools=chat_tools)


def test_a_session_as_codex_sends_it(server, client):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: A"},
    }
    space = {"type": "namespace", "name": "mcp__sky__", "description": "The sky.", "tools": [{**TOOL, "strict": False}]}
    request = {
        "instructions": "You code.",
        "tools": [patch, space],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"effort": "high", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "extra_body": {"client_metadata": {"x-codex-window-id": "1"}},
    }
    history = [
        {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}
        for role, text in (("developer", "No network."), ("user", "<cwd>/a</cwd>"), ("user", "Fix it."))
    ]
    patching = '<tool_call>{"name": "patch", "arguments": {"input": "-a\\n+b"}}</tool_call>'
    server.llm.will_write(f"<think>Hm ☃</think>{patching}{HERMES_OSLO.replace('weather', 'mcp__sky__weather')}")
    thought, edit, lookup = streamed(client, input=history, **request).output
    assert (edit.type, edit.name, edit.input) == ("custom_tool_call", "patch", "-a\n+b")
    assert (lookup.type, lookup.namespace, lookup.name) == ("function_call", "mcp__sky__", "weather")
    for shown in ("start: A", "The sky.", "user:<cwd>/a</cwd>\nFix it.</s>high"):
        assert shown in last_prompt(server)

    history += [
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "another server's"},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": thought.encrypted_content},
        edit,
        lookup,
        {"type": "custom_tool_call_output", "call_id": edit.call_id, "output": "Done"},
        {"type": "function_call_output", "call_id": lookup.call_id, "output": [{"type": "input_text", "text": "cold"}]},
    ]
    streamed(client, input=history, **request)
    assert (
        f'assistant:<think>Hm ☃</think>{patching}<tool_call>{{"name": "mcp__sky__weather", "arguments": {{"city": '
        f'"Oslo"}}}}</tool_call></s><s>tool{edit.call_id}:Done</s><s>tool{lookup.call_id}:cold</s>'
    ) in last_prompt(server)


def test_the_choice_of_tools_limits_the_calls(server, client):
    server.llm.will_write(2 * HERMES_OSLO)
    other = {"type": "function", "name": "time"}
    for request, kinds in [
        ({}, ["function_call"] * 2),
        ({"parallel_tool_calls": False}, ["function_call"]),
        ({"tool_choice": "none"}, ["message"]),
        ({"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [other]}}, ["message"]),
    ]:
        assert [item.type for item in whole(client, input="Hi", tools=[TOOL, other], **request).output] == kinds


class City(pydantic.BaseModel):
    name: Literal["Oslo", "Bern"]


def test_a_sampled_model_is_held_to_schemas_and_limits(thinker, device):
    pytest.importorskip("llguidance")
    llm = AsyncLLM(thinker, device=device, kv_cache_tokens=2 * CONTEXT, max_num_seqs=4)
    with recording_server(llm) as server, connect(server) as client:
        ask = {"input": "Name a city. " * 20, "reasoning": {"effort": "none"}}
        tools = [openai.pydantic_function_tool(City)]
        first = client.responses.parse(model="tiny", text_format=City, **ask)
        second = accumulated(client, text_format=City, **ask)
        assert {type(first.output_parsed), type(second.output_parsed)} == {City}
        assert first.usage.input_tokens == second.usage.input_tokens
        assert first.usage.input_tokens_details.cached_tokens == 0
        assert 0 < second.usage.input_tokens_details.cached_tokens < second.usage.input_tokens
        for choice in ("required", {"type": "function", "name": "City"}):
            forced = client.responses.parse(
                model="tiny", tools=tools, tool_choice=choice, parallel_tool_calls=False, **ask
            )
            assert [type(item.parsed_arguments) for item in forced.output] == [City]

        for how in (whole, streamed):
            cut = how(client, text={"format": {"type": "json_object"}}, max_output_tokens=1, **ask)
            assert (cut.status, cut.output[0].status, cut.usage.output_tokens) == ("incomplete", "incomplete", 1)
            assert cut.incomplete_details.reason == "max_output_tokens"
        unenforceable = {"type": "json_schema", "name": "a", "strict": True, "schema": {"not": {"type": "null"}}}
        with pytest.raises(openai.BadRequestError, match=r"text\.format"):
            whole(client, text={"format": unenforceable}, **ask)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"temperature": "hot"}, "temperature"),
        ({"input": []}, "input"),
        ({"input": [{"id": "msg_1"}]}, "input[0].id"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type"),
        ({"input": [{"role": "user"}]}, "input[0].content"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
        ({"input": [{"type": "reasoning", "encrypted_content": "halfweight:/w=="}]}, "input[0].encrypted_content"),
        ({"tools": [TOOL, {"type": "web_search"}]}, "tools[1].type"),
        ({"tools": [TOOL, TOOL]}, "tools[1].name"),
        ({"tools": [{"type": "namespace", "name": "a", "tools": [{"type": "mcp"}]}]}, "tools[0].tools[0].type"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
    ],
)
def test_a_refusal_names_the_field(server, body, param):
    response = server.request(RESPONSES, {"input": "Hi", "stream": True, **body}, AUTHORIZED)
    assert (response.status, response.error["param"]) == (400, param)
    assert response.error["message"].startswith(param)


def test_a_prompt_that_is_too_long_is_refused_as_clients_expect(server, client):
    with pytest.raises(openai.BadRequestError) as refusal:
        whole(client, input="a" * CONTEXT)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "input")
    last = named_events(server.request(RESPONSES, {"input": "a" * CONTEXT, "stream": True}, AUTHORIZED).body)[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
    with pytest.raises(openai.APIError, match="maximum context length"):
        accumulated(client, input="a" * CONTEXT)


def test_a_fault_in_mid_stream_is_raised(thinker):
    with recording_server(llm := ScriptedLLM(thinker)) as server, connect(server) as client:
        llm.engine.script = [66, llm.engine.fail]
        with pytest.raises(openai.APIError, match=FAULT) as failure:
            accumulated(client, input="Hi")
        assert not isinstance(failure.value, openai.APIStatusError)
        with pytest.raises(openai.InternalServerError, match=FAULT):
            whole(client, input="Hi")
