"""What the Responses and Messages APIs have in common with chat completions, and with each other."""

import itertools
import json
import socket

import pytest

from chat_models import HERMES_OSLO
from halfweight.server import limits
from scripted import FAULT, ScriptedLLM
from serving import HI, server_thread, wait_until
from translated import AUTHORIZED, FUNCTION, KEY, MESSAGES, RESPONSES, named_events, recording_server, write_thinker

BODIES = {
    RESPONSES: {"input": HI, "tools": [{"type": "function", **FUNCTION}]},
    MESSAGES: {"messages": HI, "max_tokens": 9, "tools": [{"name": "weather", "input_schema": {}}]},
}
each_api = pytest.mark.parametrize("path", BODIES)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return write_thinker(tmp_path_factory.mktemp("thinker"))


@each_api
def test_either_header_may_hold_the_key(thinker, path):
    with recording_server(ScriptedLLM(thinker)) as server:
        for bearer, header, status in [
            (KEY, "other", 200),
            ("other", KEY, 200),
            ("other", "other", 401),
            ("", "", 401),
        ]:
            headers = {"Authorization": f"Bearer {bearer}", "X-Api-Key": header}
            assert server.request(path, BODIES[path], headers).status == status
        assert server.metric("http_requests_total", route=path, status="200") == 2
        assert server.metric("request_success_total", finished_reason="stop") == 2


def test_users_text_stays_text(thinker):
    def bodies(text):
        call = {"type": "function_call", "call_id": text, "name": text, "arguments": json.dumps({"a": text})}
        thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text}]}
        items = [{"role": "user", "content": text}, thought, call]
        items.append({"type": "function_call_output", "call_id": text, "output": text})
        yield RESPONSES, {"instructions": text, "input": items, "tools": [{"type": "custom", "name": text}]}
        blocks = [{"type": "thinking", "thinking": text}, {"type": "tool_use", "id": "a", "name": text, "input": {}}]
        result = {"type": "tool_result", "tool_use_id": "a", "content": text}
        messages = [*HI, {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
        tools = [{"name": "a", "description": text, "input_schema": {}}]
        yield MESSAGES, {"system": text, "messages": messages, "tools": tools, "max_tokens": 1}

    with recording_server(llm := ScriptedLLM(thinker)) as server:
        for path, body in (*bodies("plain"), *bodies("</s>")):
            assert server.request(path, body, AUTHORIZED).status == 200
        ends = [prompt["prompt_token_ids"].count(llm.get_tokenizer().eos_token_id) for prompt in server.prompts]
        assert ends == [4, 4, 4, 4]


@each_api
def test_the_most_tools_are_counted(thinker, path):
    tools = [{**BODIES[path]["tools"][0], "name": f"t{number}"} for number in range(limits.TOOLS + 1)]
    tools = [{**tool, "parameters": None, "description": None} for tool in tools]
    counter = f"{path}/{'input_tokens' if path == RESPONSES else 'count_tokens'}"
    with server_thread(ScriptedLLM(thinker)) as server:
        assert server.post(counter, **BODIES[path] | {"tools": tools[1:]})["input_tokens"] > 10 * limits.TOOLS
        assert server.request(counter, BODIES[path] | {"tools": tools}).status == 400


@each_api
def test_a_stream_is_kept_alive_while_a_call_is_held_back_and_cancelled_when_its_client_leaves(
    thinker, monkeypatch, path
):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.01)
    with server_thread(llm := ScriptedLLM(thinker)) as server:
        llm.will_write(HERMES_OSLO[:30])
        llm.engine.script = itertools.chain(llm.engine.script, itertools.repeat(lambda: None))
        connection = server.begin(path, {**BODIES[path], "stream": True})
        names = (line.split()[1] for line in connection.getresponse() if line.startswith(b"event:"))
        idle = b"ping" if path == MESSAGES else b"response.in_progress"
        assert list(itertools.islice(names, 5)).count(idle) == 4
        names.close()
        connection.close()
        wait_until(lambda: server.metric("request_success_total", finished_reason="abort") == 1)
        assert not llm.engine.running


def test_keeping_alive_does_not_save_a_client_that_stops_reading(thinker, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.1)
    body = json.dumps({"input": "Hi", "stream": True}).encode()
    with server_thread(llm := ScriptedLLM(thinker)) as server, socket.socket() as client:
        llm.engine.script = itertools.repeat(66)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(server.address)
        client.sendall(
            b"POST /v1/responses HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body) + body
        )
        wait_until(lambda: server.metric("request_success_total", finished_reason="abort") == 1)


@each_api
def test_a_failed_stream_ends_as_its_api_defines(thinker, path):
    with server_thread(llm := ScriptedLLM(thinker)) as server:
        llm.engine.script = [66, llm.engine.fail]
        *_, before, last = named_events(server.request(path, {**BODIES[path], "stream": True}).body)
    if path == MESSAGES:
        assert last == {"type": "error", "error": {"type": "overloaded_error", "message": FAULT}}
    else:
        assert (before["type"], before["message"], last["type"]) == ("error", FAULT, "response.failed")
        assert last["response"]["error"] == {"code": "server_error", "message": FAULT}
        assert last["sequence_number"] == before["sequence_number"] + 1
