"""Large requests and small ones, and clients with different keys, share a server."""

import asyncio
import contextlib
import functools
import itertools
import json
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from halfweight import AsyncLLM
from halfweight.server import json_pieces, limits, response_writer, sharing
from halfweight.server.body import parse_json
from halfweight.server.errors import ApiError
from halfweight.server.sharing import Budget, LoopIterations, Readers, TimeSlice
from scripted import ScriptedLLM
from serving import CHAT, COMPLETIONS, HI, PATIENCE, server_thread, strict_json, wait_until

TEXT = st.text('a"\\[{:,é\n', max_size=5)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=12,
)


@pytest.fixture(scope="module")
def server(tiny_model):
    with server_thread(AsyncLLM(tiny_model, device="cpu")) as server:
        yield server


def is_admitted(held, budget, amount, client=None, **kind):
    try:
        held.enter_context(budget.share(client, **kind))(amount)
    except ApiError as error:
        assert error.status == 429  # noqa: PT017
        return False
    return True


def test_large_requests_leave_a_reserve_for_small_ones():
    budget = Budget(160, "places", small=2)
    with contextlib.ExitStack() as held:
        assert [is_admitted(held, budget, amount) for amount in (100, 51, 50, 3)] == [True, False, True, False]
        assert not is_admitted(held, budget, 1, large=True)
        assert [is_admitted(held, budget, 2) for _ in range(6)] == [True] * 5 + [False]
    with contextlib.ExitStack() as held:
        assert is_admitted(held, budget, 160)


def test_the_small_requests_of_one_key_leave_a_reserve_for_other_keys():
    budget = Budget(160, "places", small=2)
    with contextlib.ExitStack() as held:
        assert sum(is_admitted(held, budget, 1, client=0) for _ in range(200)) == 150
        assert sum(is_admitted(held, budget, 1, client=1) for _ in range(200)) == 10


def test_a_request_waits_only_for_readers_of_its_own_size():
    release, begun = threading.Event(), []

    def slow():
        begun.append(True)
        release.wait(PATIENCE)

    async def run():
        readers = Readers()
        waiting = [asyncio.create_task(readers.run(slow, size)) for size in (60_000, 8_000_000) for _ in range(10)]
        await asyncio.sleep(0)
        assert await readers.run(lambda: "small", 100) == "small"
        readers.close()
        release.set()
        return await asyncio.gather(*waiting, return_exceptions=True)

    refused = [outcome.status for outcome in asyncio.run(run()) if outcome]
    assert len(begun) <= 3
    assert refused == [503] * (20 - len(begun))


def test_the_requests_of_different_keys_are_read_in_turns():
    read = []

    async def run():
        readers = Readers()
        await asyncio.gather(*(readers.run(functools.partial(read.append, key), 10**6, key) for key in [0] * 20 + [1]))

    asyncio.run(run())
    assert read == [0, 0, 1] + [0] * 18


def test_one_busy_task_gets_a_time_slice_in_each_iteration_of_the_loop(monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(sharing, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    monkeypatch.setattr(sharing, "_SLICE_SECONDS", 3)
    log = []

    async def busy(name, turn):
        for _ in range(50):
            log.append(name)
            if turn.is_over():
                await turn.wait_for_next()

    async def run():
        rounds = LoopIterations()
        tasks = [asyncio.create_task(busy(name, TimeSlice(rounds))) for name in "abcdefgh"]
        while not all(task.done() for task in tasks):
            await asyncio.sleep(0)
            log.append("|")

    asyncio.run(run())
    _first, *rounds = filter(None, "".join(log).split("|"))
    assert rounds == [name * 5 for name in "abcdefgh"] * 9


@given(JSON, st.integers(1, 3))
def test_pieces_add_up_to_the_json(value, batch):
    def lazy(item, depth=0):
        if isinstance(item, dict):
            return {key: lazy(inner, depth) for key, inner in item.items()}
        if isinstance(item, list):
            return json_pieces.array(item, len(item), batch) if depth else [lazy(inner, 1) for inner in item]
        return item

    assert "".join(json_pieces.pieces(lazy([value]))) == json.dumps([value], separators=(",", ":"))


def test_a_long_array_is_made_only_as_far_as_it_is_taken():
    items = itertools.count()
    start = "".join(itertools.islice(json_pieces.pieces({"a": json_pieces.array(items, 10**9)}), 5))
    assert start.startswith('{"a":[0,1,2,')
    assert next(items) < 100


@given(JSON, st.integers(1, 12), st.integers(0, 1))
def test_the_limits_of_a_body_count_its_values_and_not_what_strings_hold(value, most_nodes, most_keys):
    def count(item):
        inside = [*item, *item.values()] if isinstance(item, dict) else item if isinstance(item, list) else []
        counts = [(isinstance(item, str | list | dict), len(item) if isinstance(item, dict) else 0)]
        return tuple(map(sum, zip(*counts, *map(count, inside), strict=True)))

    nodes, keys = count(value)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "JSON_NODES", most_nodes)
        patch.setattr(limits, "JSON_KEYS", most_keys)
        if nodes > most_nodes or keys > most_keys:
            with pytest.raises(ApiError, match="send less"):
                parse_json(json.dumps(value).encode())
        else:
            assert parse_json(json.dumps(value).encode()) == value


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"guided_json": {"enum": [1] * 11}}, "over 10 integers besides its token ids"),
        ({"tools": [[0.5] * 3] * 2}, "over 5 floating-point numbers"),
        ({"prompt": [0.5] * 6}, "over 5 floating-point numbers"),
        ({"guided_json": {"const": 10**500}}, "over 500 digits"),
        ({"prompt": [[1] * 50] * 2, "tokens": [1] * 50, "guided_json": {"enum": [1] * 9 + [10**499, 0.5]}}, None),
    ],
)
def test_numbers_that_are_slow_to_write_out_again_are_limited(monkeypatch, body, message):
    monkeypatch.setattr(limits, "JSON_INTEGERS", 10)
    monkeypatch.setattr(limits, "JSON_FLOATS", 5)
    with pytest.raises(ApiError, match=message) if message else contextlib.nullcontext():
        assert parse_json(json.dumps(body).encode()) == body


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": ["a" * 40, "é" * 30], "echo": True, "logprobs": 3, "prompt_logprobs": 1}),
        (CHAT, {"messages": HI, "logprobs": True, "top_logprobs": 3, "prompt_logprobs": 1}),
    ],
)
def test_an_answer_sent_in_pieces_is_the_same(server, monkeypatch, path, body):
    body = {**body, "n": 2, "seed": 1, "max_tokens": 40, "ignore_eos": True, "return_token_ids": True}
    monkeypatch.setattr(json_pieces.array, "__defaults__", (10**6,))
    at_once = server.request(path, body)
    monkeypatch.setattr(json_pieces.array, "__defaults__", (3,))
    monkeypatch.setattr(json_pieces, "_NUMBERS", 5)
    monkeypatch.setattr(response_writer, "_WRITE_BYTES", 100)
    in_pieces = server.request(path, body)
    assert (int(at_once.headers["Content-Length"]), in_pieces.headers["Content-Length"]) == (len(at_once.body), None)
    assert strict_json(in_pieces.body)["choices"] == strict_json(at_once.body)["choices"]


def test_the_copies_of_prompts_are_limited(server, monkeypatch):
    monkeypatch.setattr(limits, "PROMPT_TOKENS", 100)
    body = {"prompt": [[5] * 10] * 2, "max_tokens": 1}
    assert len(server.post(COMPLETIONS, n=5, **body)["choices"]) == 10
    assert "split the batch" in server.request(COMPLETIONS, {"n": 6, **body}).error["message"]


def test_output_that_outgrows_the_shared_limit_ends_its_request(tiny_model, monkeypatch):
    monkeypatch.setattr(limits, "ALL_TOKENS", 200)
    monkeypatch.setattr(limits, "COUNT_SECONDS", 0.001)
    llm = ScriptedLLM(tiny_model)
    llm.engine.script = itertools.repeat(66)
    with server_thread(llm) as server:
        assert server.request(COMPLETIONS, {"prompt": "a", "logprobs": 0}).status == 429
        assert server.stream(COMPLETIONS, prompt="a")[-1]["error"]["code"] == "server_full"
        assert not llm.engine.running
        llm.will_write("ab")
        assert server.post(COMPLETIONS, prompt="a" * 150)["choices"][0]["text"] == "ab"


def test_the_queued_requests_of_one_key_do_not_hold_up_another_key(tiny_model):
    llm = ScriptedLLM(tiny_model, max_num_seqs=2)
    llm.engine.script = itertools.repeat(lambda: None)
    with server_thread(llm, api_key=["one", "two"]) as server, contextlib.ExitStack() as connections:

        def begin(key):
            connection = server.begin(COMPLETIONS, {"prompt": "a"}, {"Authorization": f"Bearer {key}"})
            return connections.enter_context(contextlib.closing(connection))

        flood = [begin("one") for _ in range(5)]
        wait_until(lambda: server.metric("num_requests_waiting") == 3)
        begin("two")
        wait_until(lambda: len(llm.engine.running) == 3)
        for connection in flood[:4]:
            connection.close()
        wait_until(lambda: (server.metric("num_requests_waiting"), len(llm.engine.running)) == (0, 2))


def test_the_prefix_cache_is_kept_apart_by_key_and_by_salt(tiny_model):
    with server_thread(AsyncLLM(tiny_model, device="cpu"), api_key=["one", "two"]) as server:

        def cached(key, path=COMPLETIONS, **salt):
            prompt = {"prompt": [5] * 40} if path == COMPLETIONS else {"messages": [{**HI[0], "content": "a" * 20}]}
            answer = server.request(path, {**prompt, "max_tokens": 1, **salt}, {"Authorization": f"Bearer {key}"})
            return strict_json(answer.body)["usage"]["prompt_tokens_details"]["cached_tokens"]

        for path in (COMPLETIONS, CHAT):
            askers = [(key, salt) for key in ("one", "two") for salt in ({}, {"cache_salt": "a"}, {"cache_salt": "b"})]
            assert [cached(key, path, **salt) for key, salt in askers] == [0] * 6
            assert [cached(key, path, **salt) for key, salt in askers] == [32] * 6
        assert server.request("/v1/models", headers={"Authorization": "Bearer one two"}).status == 401


def test_a_schema_given_as_text_has_the_limits_of_the_body(tiny_model, monkeypatch):
    monkeypatch.setattr(limits, "JSON_FLOATS", 5)
    with server_thread(AsyncLLM(tiny_model, device="cpu")) as server:
        for schema, message in ((str([0.5] * 6), "over 5 floating-point"), ("{", "guided_json is not valid JSON")):
            refusal = server.request(COMPLETIONS, {"prompt": "a", "guided_json": schema})
            assert refusal.status == 400
            assert message in refusal.error["message"]
