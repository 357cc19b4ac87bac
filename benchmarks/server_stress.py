"""Sends a server heavy but legal requests, one kind at a time, and measures what they cost the other clients.

Meanwhile one client asks for `/health` and another for one token, over and over. Their longest waits are given in the
server's CPU seconds, which other programs on the machine do not inflate. All of the server's threads count, so with
several cores the figure can be longer than the wait. Each kind gets a fresh server, on a free loopback port.

A small model makes the server's own work stand out. Prints one JSON object for each kind.

Usage: python benchmarks/server_stress.py MODEL [KIND ...]
"""

import argparse
import asyncio
import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from halfweight.server import limits
from halfweight.server.settings import KEY_VARIABLES, READY

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
FULL = limits.BODY_BYTES - 1000
NODES = limits.JSON_NODES - 100
ONE_TOKEN = {"prompt": "a", "max_tokens": 1}
HI = [{"role": "user", "content": "Hi"}]
MANY = {"n": 128, "max_tokens": 150, "ignore_eos": True}
TOP = {"logprobs": True, "top_logprobs": 20}


@dataclass
class Load:
    path: str
    body: Callable[[], dict[str, Any]]
    copies: int = 1
    reads: bool = True
    """Whether the client reads its answer. If not, it leaves after `--seconds`."""


def completion(copies: int = 1, **fields: Any) -> Load:
    return Load(COMPLETIONS, lambda: ONE_TOKEN | made(fields), copies)


def chat(copies: int = 1, **fields: Any) -> Load:
    return Load(CHAT, lambda: {"messages": HI, "max_tokens": 1} | made(fields), copies)


def made(fields: dict[str, Any]) -> dict[str, Any]:
    """Builds the values that are given as functions. Large ones are, so that only the current case takes memory."""
    return {name: value() if callable(value) else value for name, value in fields.items()}


def filled(unit: str, size: int = FULL) -> Callable[[], str]:
    return lambda: unit * (size // (len(json.dumps(unit, ensure_ascii=False).encode()) - 2))


def said(text: Callable[[], str], count: int = 1) -> Callable[[], list[dict[str, str]]]:
    return lambda: [{"role": "user", "content": text()}] * count


def schema(properties: int) -> dict[str, Any]:
    return {"type": "object", "properties": {f"p{i}": {"type": "string"} for i in range(properties)}}


def tools() -> list[dict[str, Any]]:
    return [{"type": "function", "function": {"name": f"f{i}", "parameters": schema(30)}} for i in range(limits.TOOLS)]


LOADS = {
    "idle": completion(),
    # Parsing.
    "integers": completion(metadata=lambda: [1] * (limits.JSON_INTEGERS - 100)),
    "long-integers": completion(metadata=lambda: [10**499] * 16_000),
    "literals": completion(metadata=lambda: [None] * (FULL // 5)),
    "lists": completion(metadata=lambda: [[]] * NODES),
    "too-many-lists": completion(metadata=lambda: [[]] * (FULL // 3)),
    "keys": completion(metadata=lambda: dict.fromkeys(map(str, range(limits.JSON_KEYS - 100)))),
    "escapes": completion(user=filled('\\"')),
    "refused-field": completion(stop=lambda: [None] * (FULL // 5)),
    "many-large-bodies": completion(40, user=filled("a")),
    # Tokenizing.
    "long-prompt": completion(prompt=filled("1,")),
    "truncated": completion(2, prompt=filled("1,"), truncate_prompt_tokens=100),
    "truncated-word": completion(prompt=filled("a"), truncate_prompt_tokens=100),
    "truncated-spaces": completion(prompt=filled(" "), truncate_prompt_tokens=100),
    "truncated-batch": completion(prompt=lambda: ["1," * 4000] * 1024, truncate_prompt_tokens=2),
    "truncated-ids": completion(4, prompt=lambda: [1] * (FULL // 2), truncate_prompt_tokens=100),
    "many-medium-prompts": completion(300, prompt=filled("1,", 60_000)),
    "long-message": chat(messages=said(filled("plain words "))),
    "truncated-message": chat(messages=said(filled("😀 ")), truncate_prompt_tokens=100),
    "special-tokens": chat(messages=said(filled("<|im_end|>")), truncate_prompt_tokens=100),
    "many-messages": chat(messages=said(filled("a ", 800), limits.MESSAGES), truncate_prompt_tokens=100),
    "many-parts": chat(messages=lambda: [{"role": "user", "content": ["a"] * NODES}], truncate_prompt_tokens=100),
    "template-variables": chat(chat_template_kwargs=lambda: {"a": [1] * 240_000}),
    "many-tools": chat(tools=tools, tool_choice="required", truncate_prompt_tokens=100, max_tokens=20),
    "tokenize": Load("/tokenize", lambda: {"prompt": "1," * 130_000, "return_token_strs": True}, 4),
    "detokenize": Load("/detokenize", lambda: {"tokens": [300] * limits.TOKENIZED}, 4),
    # Grammars.
    "large-schema": completion(guided_json=lambda: schema(50_000)),
    "floats-in-schema": completion(guided_json=lambda: {"enum": [i / 7e300 for i in range(limits.JSON_FLOATS)]}),
    "long-regex": completion(8, guided_regex="a?" * 30_000),
    "many-choices": completion(guided_choice=lambda: [f"item {i}" for i in range(100_000)], max_tokens=20),
    "constrained-batch": completion(prompt=["a"] * 8, n=128, guided_json=schema(50), max_tokens=20),
    # Generating.
    "batch": completion(2, prompt=["a"] * 8, n=128, max_tokens=40, ignore_eos=True),
    "batch-of-long-prompts": completion(prompt=lambda: [[1 + i % 300, 1 + i // 300] + [5] * 1000 for i in range(1024)]),
    "many-long-batches": completion(16, prompt=lambda: [[300 + i] * 8000 for i in range(128)]),
    "biases": completion(prompt=["a"] * 1024, logit_bias=dict.fromkeys(range(500), 1), stop_token_ids=[7] * 1024),
    "stop-strings": completion(stop=[f"{'e' * 250}{i}" for i in range(32)], logit_bias={72: 100}, **MANY),
    "stop-strings-batch": completion(
        prompt=["a"] * 1024, stop=[f"{'e' * 250}{i}" for i in range(32)], logit_bias={72: 100}, max_tokens=300
    ),
    "many-streams": completion(500, max_tokens=100, ignore_eos=True, stream=True),
    # Replies.
    "logprobs": chat(**MANY, **TOP),
    "streamed-logprobs": chat(**MANY, **TOP, stream=True),
    "unread-logprobs": Load(
        CHAT, lambda: {"messages": HI, "stream": True, **MANY, **TOP, "max_tokens": 1400}, 2, False
    ),
    "scored-prompts": completion(prompt=[[5] * 1000] * 40, echo=True, logprobs=20, max_tokens=0),
    "prompt-logprobs": completion(prompt=[5] * 400, n=128, prompt_logprobs=20),
    "echoed-ids": completion(prompt=[[300] * 4000] * 8, n=128, echo=True, return_token_ids=True, stream=True),
}


@dataclass
class Server:
    url: str
    process: Path

    def cpu_seconds(self) -> float:
        user, system = (self.process / "stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def megabytes(self) -> int:
        return int((self.process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20


@contextlib.contextmanager
def running(model: str) -> Iterator[Server]:
    command = [sys.executable, "-m", "halfweight", "serve", "--port=0", "--", model]
    environment = {name: value for name, value in os.environ.items() if name not in KEY_VARIABLES}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            line = next((line for line in process.stderr or () if line.startswith((READY, "error: "))), "no server")
            if not line.startswith(READY):
                raise SystemExit(line)
            yield Server(line.removeprefix(READY).split()[0].removesuffix("/v1"), Path(f"/proc/{process.pid}"))
        finally:
            process.kill()


async def measure(server: Server, load: Load, seconds: float) -> dict[str, Any]:
    body = json.dumps(load.body(), separators=(",", ":"), ensure_ascii=False).encode()
    report: dict[str, Any] = {"health_wait": 0.0, "one_token_wait": 0.0, "turned_away": 0, "peak_mb": 0, "reply_mb": 0}
    outcomes: dict[str, int] = {}

    async def send(session: aiohttp.ClientSession) -> None:
        outcome = "left"
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds), session.post(load.path, data=aiohttp.BytesPayload(body)) as response:
                if not load.reads:
                    await asyncio.sleep(seconds)
                if response.status != 200:
                    report["error"] = (await response.json())["error"]["message"][:100]
                async for piece in response.content.iter_any():
                    report["reply_mb"] += len(piece) / 2**20
                outcome = str(response.status)
        outcomes[outcome] = outcomes.get(outcome, 0) + 1

    async def watch(session: aiohttp.ClientSession, name: str, path: str, small: object) -> None:
        while sum(outcomes.values()) < load.copies:
            before = server.cpu_seconds()
            async with session.request("POST" if small else "GET", path, json=small) as response:
                await response.read()
            report[name] = max(report[name], server.cpu_seconds() - before)
            report["turned_away"] += response.status != 200
            report["peak_mb"] = max(report["peak_mb"], server.megabytes() - megabytes)
            await asyncio.sleep(0.01)

    connector, headers = aiohttp.TCPConnector(limit=0), {"Content-Type": "application/json"}
    async with aiohttp.ClientSession(server.url, connector=connector, headers=headers) as session:
        await (await session.post(COMPLETIONS, json=ONE_TOKEN)).read()
        start, cpu_seconds, megabytes = time.monotonic(), server.cpu_seconds(), server.megabytes()
        await asyncio.gather(
            watch(session, "health_wait", "/health", None),
            watch(session, "one_token_wait", COMPLETIONS, ONE_TOKEN),
            *(send(session) for _ in range(load.copies)),
        )
    report |= {"seconds": time.monotonic() - start, "cpu_seconds": server.cpu_seconds() - cpu_seconds}
    return {"outcomes": outcomes} | {k: round(v, 2) if isinstance(v, float) else v for k, v in report.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a chat model with a context of at least 4,096 tokens")
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"all by default: {', '.join(LOADS)}")
    parser.add_argument("--seconds", type=float, default=20, help="after which a heavy request's client leaves")
    options = parser.parse_args()
    if unknown := set(options.kinds) - set(LOADS):
        parser.error(f"there is no kind {unknown.pop()}")
    for kind in options.kinds or LOADS:
        with running(options.model) as server:
            print(json.dumps({"kind": kind} | asyncio.run(measure(server, LOADS[kind], options.seconds))), flush=True)


if __name__ == "__main__":
    main()
