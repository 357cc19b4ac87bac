"""Far more load than the KV cache holds, from clients of whom a fifth leave."""

import asyncio
import random

import aiohttp

from checkpoints import write_byte_tokenizer, write_model
from serving import CHAT, COMPLETIONS, events, server_process, strict_json

CLIENTS, REQUESTS = 200, 2000
SHAPE = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}


def mixed_request(rng):
    text = rng.choice("abc") * rng.choice([1, 33, 70]) + "".join(rng.choices("xyz", k=rng.randrange(20)))
    body = {"max_tokens": rng.randint(1, 40), "ignore_eos": True, "n": rng.choice([1, 1, 1, 2])}
    body |= {"temperature": rng.choice([0, 1]), "frequency_penalty": rng.choice([0, 0.5])}
    if rng.random() < 0.5:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    if rng.random() < 0.5:
        return CHAT, {**body, "messages": [{"role": "user", "content": text}], "logprobs": rng.random() < 0.2}
    return COMPLETIONS, {**body, "prompt": text, **rng.choice([{}, {}, {}, {"echo": True, "logprobs": 1}])}


async def finish(session, path, body):
    async with session.post(path, json=body) as response:
        answer = await response.read()
    assert response.status == 200, answer
    usage = (events(answer)[-1] if body.get("stream") else strict_json(answer))["usage"]
    assert usage["completion_tokens"] == body["n"] * body["max_tokens"]


async def leave(session, path, body, rng):
    """Sends a request and disconnects, either after its first token or while it is still queued."""
    body |= {"max_tokens": 120, "n": 16}  # A GPU would finish less before the server learnt that the client had left.
    if rng.random() < 0.5:
        async with session.post(path, json={**body, "stream": True}) as response:
            for _ in range(1 + 2 * body["n"]):
                await response.content.readline()
            response.close()
    else:
        request = asyncio.ensure_future(finish(session, path, body))
        await asyncio.sleep(rng.uniform(0, 0.05))
        request.cancel()


async def run_round(url, seed, count):
    """Returns the number of requests that finished."""

    async def client(number):
        rng = random.Random(seed * CLIENTS + number)
        for _ in range(count):
            await (finish(session, *mixed_request(rng)) if number % 5 else leave(session, *mixed_request(rng), rng))
        return count if number % 5 else 0

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        return sum(await asyncio.gather(*map(client, range(CLIENTS))))


def test_everyone_who_stays_is_served_and_nothing_leaks(tmp_path, device):
    model = write_byte_tokenizer(write_model(tmp_path / "model", **SHAPE))
    with server_process(tmp_path / "log", model, "--device", device, "--kv-cache-tokens", 512) as server:
        finished, memory, files = 0, [], server.metric("process_open_fds")
        for seed in range(5):
            finished += asyncio.run(run_round(server.url, seed, REQUESTS // CLIENTS // 5))
            server.wait_until_idle()
            memory.append(server.metric("process_resident_memory_bytes"))
        assert finished == REQUESTS * 4 // 5
        assert 0 < memory[-1] < memory[1] + 4e6
        assert server.metric("process_open_fds") <= files + 2
        for name in ("num_preemptions_total", "prefix_cache_hits_total"):
            assert server.metric(name) > 0
        assert server.metric("request_success_total", finished_reason="abort") > 0
    assert len((tmp_path / "log").read_text().splitlines()) == 1
