"""Anthropic's Messages API, through its SDK, which here checks every object and event against its own types."""

from typing import Literal

import pytest

from chat_models import HERMES_OSLO
from halfweight import AsyncLLM
from scripted import FAULT, ScriptedLLM
from serving import HI, strict_json
from translated import (
    ANSWER,
    AUTHORIZED,
    CONTEXT,
    FUNCTION,
    KEY,
    MESSAGES,
    TURNS,
    chat_loop,
    last_prompt,
    prompt_of_chat,
    recording_server,
    write_thinker,
)

anthropic = pytest.importorskip("anthropic")
pydantic = pytest.importorskip("pydantic")

TOOL = {"name": "weather", "description": FUNCTION["description"], "input_schema": FUNCTION["parameters"]}
ASK = {"model": "tiny", "max_tokens": 500}
THINK = {"type": "adaptive"}


def connect(server, key=KEY):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, _strict_response_validation=True)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return write_thinker(tmp_path_factory.mktemp("thinker"), ("<think>", "</think>"))


@pytest.fixture(scope="module")
def server(thinker):
    with recording_server(ScriptedLLM(thinker)) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with connect(server) as client:
        yield client


def whole(api, **request):
    return api.messages.create(**ASK | request)


def streamed(api, **request):
    with api.messages.stream(**ASK | request) as stream:
        edges = [event.type for event in stream if event.type.endswith(("_start", "_stop", "message_delta"))]
        message = stream.get_final_message()
    blocks = ["content_block_start", "content_block_stop"] * len(message.content)
    assert edges == ["message_start", *blocks, "message_delta", "message_stop"]
    return message


@pytest.mark.parametrize("display", ["summarized", "omitted"])
@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_tool_loop_has_the_prompts_of_the_same_chat(server, client, ask, display):
    request = {"system": "Be brief.", "tools": [TOOL], "thinking": {**THINK, "display": display}}
    history, results, calls, turns = [{"role": "user", "content": "Weather?"}], iter(["cold", "warm", "colder"]), [], []
    for turn in TURNS:
        server.llm.will_write(turn)
        message = ask(client, messages=history, **request)
        turns.append([*(block.type for block in message.content), message.stop_reason])
        calls += (uses := [block for block in message.content if block.type == "tool_use"])
        answers = [{"type": "tool_result", "tool_use_id": use.id, "content": next(results)} for use in uses]
        history += [{"role": "assistant", "content": message.content}, {"role": "user", "content": answers}]
    assert turns == [
        ["thinking", "text", "tool_use", "tool_use", "tool_use"],
        ["thinking", "tool_use", "tool_use"],
        ["thinking", "text", "end_turn"],
    ]
    assert [call.input["city"] for call in calls] == ["Oslo", "Zürich", "Oslo"]
    assert (message.content[0].thinking, message.content[1].text) == ("" if display == "omitted" else "Done.", ANSWER)

    prompt, usage = last_prompt(server), message.usage
    counted = client.messages.count_tokens(model="tiny", messages=history[:-2], **request)
    assert usage.input_tokens == counted.input_tokens == len(server.prompts[-1]["prompt_token_ids"])
    assert usage.output_tokens_details.thinking_tokens == len("Done.") + 2
    assert usage.output_tokens == len("Done.") + 2 + len(ANSWER.encode()) + 1
    chat_tools = [{"type": "function", "function": FUNCTION}]
    assert prompt == prompt_of_chat(server, chat_loop([call.id for call in calls]), tools=chat_tools)


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdks_tool_runner(server, client, stream):
    asked, turns = [], iter(TURNS)

    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Looks outside."""
        asked.append(city)
        if city != "Zürich":
            server.llm.will_write(next(turns))
        return "cold"

    server.llm.will_write(next(turns))
    runner = client.beta.messages.tool_runner(messages=HI, tools=[weather], thinking=THINK, stream=stream, **ASK)
    assert runner.until_done().content[-1].text == ANSWER
    assert asked == ["Oslo", "Zürich", "Oslo"]


def test_a_session_as_claude_code_sends_it(server, client):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral", "ttl": "1h"}}

    def prompt(checksum, messages):
        streamed(
            client.beta,
            betas=["claude-code-20250219", "context-management-2025-06-27"],
            max_tokens=32_000,
            system=[
                text(f"x-anthropic-billing-header: cc_version=2; cch={checksum};"),
                text("You code."),
                text("Well."),
            ],
            messages=messages,
            tools=[
                {**TOOL, "eager_input_streaming": True, "defer_loading": True, "input_examples": [{"city": "Bern"}]}
            ],
            metadata={"user_id": "someone"},
            thinking={"type": "enabled", "budget_tokens": 31_999},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            extra_body={"safeguards": [{"type": "dangerous_tool_use"}], "temperature": 1},
        )
        return last_prompt(server)

    server.llm.will_write("Hi")
    history = [{"role": "user", "content": [text("A"), text("B")]}, {"role": "system", "content": "9 tokens left"}]
    start = prompt("11111", history).removesuffix("high31999<s>assistant:")
    assert start.endswith("<s>system:You code.\nWell.</s><s>user:A\nB</s><s>system:9 tokens left</s>")
    assert "Bern" in start

    call = {"type": "tool_use", "id": "t", "name": "weather", "input": {}}
    failed = {"type": "tool_result", "tool_use_id": "t", "is_error": True, "content": [text("no city")]}
    notes = {"type": "document", "title": "Notes", "source": {"type": "text", "media_type": "text/plain", "data": "C"}}
    history += [
        {"role": "system", "content": "Only for that turn", "clear_at": "next_user_message"},
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, call]},
        {"role": "user", "content": [failed, notes]},
        {"role": "system", "output_config": {"effort": "low"}},
    ]
    assert prompt("22222", history) == (
        f'{start}<s>assistant:<tool_call>{{"name": "weather", "arguments": {{}}}}</tool_call></s>'
        "<s>toolt:Error: no city</s><s>user:Notes\nC</s>low31999<s>assistant:"
    )


@pytest.mark.parametrize("ask", [whole, streamed])
def test_stop_sequences_prefills_and_no_thinking(server, client, ask):
    server.llm.will_write("one two three")
    message = ask(client, messages=[*HI, {"role": "assistant", "content": "Count:"}], stop_sequences=[" thr"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("one two", "stop_sequence", " thr")
    assert last_prompt(server).endswith("<s>assistant:Count:")

    ask(client, messages=HI)
    assert last_prompt(server).endswith("<think></think>")
    server.llm.will_write("<think>Anyway.</think>Hello")
    always_thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    assert [block.text for block in ask(client, messages=HI, extra_body=always_thinking).content] == ["Hello"]


def test_the_choice_of_tools_limits_the_calls(server, client):
    server.llm.will_write(2 * HERMES_OSLO)
    for choice, kinds in [
        ({"type": "auto"}, ["tool_use"] * 2),
        ({"type": "auto", "disable_parallel_tool_use": True}, ["tool_use"]),
        ({"type": "none"}, ["text"]),
    ]:
        assert [block.type for block in whole(client, messages=HI, tools=[TOOL], tool_choice=choice).content] == kinds


class City(pydantic.BaseModel):
    is_large: bool
    name: Literal["Oslo", "Bern"]


def test_a_sampled_model_is_held_to_schemas_and_limits(thinker, device):
    pytest.importorskip("llguidance")
    llm = AsyncLLM(thinker, device=device, kv_cache_tokens=2 * CONTEXT, max_num_seqs=4)
    with recording_server(llm) as server, connect(server) as client:
        long = [{"role": "user", "content": "Name a city. " * 20}]
        warming = whole(client, messages=long, max_tokens=0)
        assert (warming.content, warming.stop_reason, warming.usage.output_tokens) == ([], "max_tokens", 0)
        start = next(iter(events := whole(client, messages=long, max_tokens=1, stream=True))).message.usage
        events.close()
        parsed = client.messages.parse(messages=long, output_format=City, **ASK)
        accumulated = streamed(client, messages=long, output_format=City)
        assert {type(parsed.parsed_output), type(accumulated.parsed_output)} == {City}
        for usage in (start, parsed.usage, accumulated.usage):
            assert 0 < usage.cache_read_input_tokens == warming.usage.input_tokens - usage.input_tokens

        for choice in ({"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "weather"}):
            forced = whole(client, messages=HI, tools=[TOOL], tool_choice=choice)
            assert (forced.stop_reason, forced.content[0].input["city"] in ("Oslo", "Zürich")) == ("tool_use", True)

        endless = {"messages": [{"role": "user", "content": "a" * (CONTEXT - 40)}], "extra_body": {"ignore_eos": True}}
        for ask in (whole, streamed):
            assert ask(client, max_tokens=3, **endless).stop_reason == "max_tokens"
            assert ask(client, **endless).stop_reason == "model_context_window_exceeded"


def user(*blocks):
    return {"messages": [{"role": "user", "content": blocks}]}


IMAGE = {"type": "image", "source": {"type": "url", "url": "file:///a.png"}}


@pytest.mark.parametrize(
    ("body", "start"),
    [
        ({"max_tokens": None}, "max_tokens is missing"),
        ({"messages": []}, "messages is []"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content is missing"),
        (user(IMAGE), 'messages[0].content[0].type is "image"'),
        (
            user({"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}),
            "messages[0].content[0].content[0].type",
        ),
        (user({"type": "document", "source": {"type": "base64"}}), "messages[0].content[0].source.type"),
        (user({"type": "tool_use"}), "messages[0].content[0].type"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, 'tools[0].type is "web_search_20250305"'),
        ({"tools": [{"name": "a"}]}, "tools[0].input_schema"),
        ({"tools": [{**TOOL, "allowed_callers": ["code_execution_20260120"]}]}, "tools[0].allowed_callers"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management.edits[0].type"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"container": "a"}, "container"),
        ({"thinking": {}}, "thinking.type"),
        ({"stop_sequences": [1]}, "stop_sequences"),
        (user({"type": "text", "text": "a" * 3000}), "prompt is too long: 30"),
    ],
)
def test_a_refusal_names_the_field(server, body, start):
    response = server.request(MESSAGES, {**ASK, "messages": HI, "stream": True, **body}, AUTHORIZED)
    answer = strict_json(response.body)
    assert (response.status, answer["type"], answer["error"]["type"]) == (400, "error", "invalid_request_error")
    assert answer["error"]["message"].startswith(start)


def test_other_errors_have_anthropics_form(server, client):
    with connect(server, "wrong") as stranger, pytest.raises(anthropic.AuthenticationError) as refusal:
        stranger.messages.count_tokens(model="tiny", messages=HI)
    assert refusal.value.body["error"]["type"] == "authentication_error"
    for lacking in (lambda: whole(client, model="other", messages=HI), client.messages.batches.list):
        with pytest.raises(anthropic.NotFoundError) as refusal:
            lacking()
        assert refusal.value.body["error"]["type"] == "not_found_error"


def test_a_fault_in_mid_stream_is_raised(thinker):
    with recording_server(llm := ScriptedLLM(thinker)) as server, connect(server) as client:
        llm.engine.script = [66, llm.engine.fail]
        for status in (200, 503):
            with pytest.raises(anthropic.APIStatusError) as failure:
                streamed(client, messages=HI)
            assert (failure.value.status_code, failure.value.body["error"]["message"]) == (status, FAULT)
