"""What a grammar may cost, and that its cost falls on no other request."""

import asyncio
import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from halfweight import LLM, AsyncLLM, EngineDeadError, InvalidArgument, SamplingParams, StructuredOutputsParams
from halfweight.base.fair_semaphore import FairSemaphore
from halfweight.grammar.limits import SOURCE_BYTES, Limits

pytest.importorskip("llguidance")

HEAVY = "a?" * 30_000
"""Compiling this pattern takes seconds and gigabytes."""
PATIENT = {"compile_seconds": 600, "mask_seconds": 600, "worker_bytes": 4 << 30}


def constrained(n=1, max_tokens=8, **form):
    return SamplingParams(n=n, max_tokens=max_tokens, seed=1, structured_outputs=StructuredOutputsParams(**form))


def chain(length):
    links = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return {"$defs": links | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "null"}


def children(parent):
    found = set()
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(path.read_text().rpartition(")")[2].split()[1]) == parent:
                found.add(int(path.parent.name))
    return found


class Served:
    """An `AsyncLLM` with the given grammar limits, and access to its worker processes."""

    def __init__(self, model, **limits):
        self.llm = AsyncLLM(model, device="cpu", kv_cache_tokens=4096)
        self.llm._bridge._grammars.limits = dataclasses.replace(Limits(), **limits)
        self._others = children(os.getpid())

    def run(self, scenario):
        with self.llm:
            asyncio.run(asyncio.wait_for(scenario, 300))
        assert not self.spawners()

    def spawners(self):
        return children(os.getpid()) - self._others

    def workers(self):
        return {worker for spawner in self.spawners() for worker in children(spawner)}

    async def until_workers(self, count):
        while len(self.workers()) != count:
            await asyncio.sleep(0.01)

    async def text(self, params, client=None):
        return (await (await self.llm.submit("Hi", params, client=client)).collect())[0].outputs[0].text


@pytest.mark.parametrize(
    ("limits", "form", "message"),
    [
        ({}, {"json": chain(20_000)}, "too long a chain"),
        ({}, {"json": nested(200)}, "nested too deeply"),
        ({}, {"regex": "a" * SOURCE_BYTES}, f"at most {SOURCE_BYTES:,}"),
        ({**PATIENT, "worker_bytes": 32 << 20}, {"regex": HEAVY}, "over 32 MiB"),
        ({"quick_seconds": 0.05, "compile_seconds": 0.1}, {"regex": HEAVY}, r"over 0\.1 s to compile"),
    ],
    ids=["references", "nesting", "size", "memory", "time"],
)
def test_a_grammar_past_a_limit_is_refused_beside_one_that_goes_on(tiny_model, limits, form, message):
    served = Served(tiny_model, **limits)

    async def scenario():
        other = await served.llm.submit("Hi", constrained(max_tokens=200, regex="[ab]{150}"))
        with pytest.raises(InvalidArgument, match=f"^structured_outputs .*{message}"):
            await served.llm.submit("Hi", constrained(**form))
        assert len((await other.collect())[0].outputs[0].text) == 150

    served.run(scenario())


def test_the_stated_depths_work_and_so_does_a_grammar_that_is_slow_to_compile(tiny_model):
    served = Served(tiny_model, quick_seconds=0.001)

    async def scenario():
        for schema in (chain(1000), nested(100)):
            assert (await served.text(constrained(json=schema))).startswith("[")

    served.run(scenario())


def test_a_slow_mask_fails_only_its_own_request(tiny_model):
    served = Served(tiny_model, mask_seconds=0.05)

    async def scenario():
        params = constrained(max_tokens=400, grammar="start: e\ne: e e e e | e e | /[a-z]/")
        ambiguous = await served.llm.submit("Hi", dataclasses.replace(params, min_tokens=400))
        assert await served.text(constrained(choice=["yes"])) == "yes"
        last = [delta async for delta in ambiguous][-1]
        assert (last.finish_reason, last.is_invalid_argument) == ("error", True)
        assert "over 0.05 s for a token" in last.error

    served.run(scenario())


def test_compiling_holds_up_no_other_request_and_ends_with_its_caller_or_the_engine(tiny_model):
    served = Served(tiny_model, **PATIENT, quick_seconds=0.02, cache_workers=0)

    async def scenario():
        slow = [asyncio.create_task(served.text(constrained(regex=HEAVY + "b" * i))) for i in range(8)]
        await served.text(SamplingParams())
        assert await served.text(constrained(choice=["yes"])) == "yes"
        assert not any(task.done() for task in slow)
        for task in slow:
            task.cancel()
        await served.until_workers(0)

        last = asyncio.create_task(served.text(constrained(regex=HEAVY)))
        await served.until_workers(1)
        served.llm.shutdown()
        with pytest.raises(EngineDeadError):
            await last

    served.run(scenario())


def test_clients_take_turns_and_a_newcomer_passes_its_own_clients_flood():
    served = []

    async def wait(turns, client, name):
        async with turns.slot(client):
            served.append(name)

    async def scenario():
        turns = FairSemaphore(1)
        async with turns.slot("flood"):
            waiters = [*(("flood", number) for number in range(6)), ("other", "x"), ("gone", "y"), ("other", "z")]
            tasks = [asyncio.create_task(wait(turns, *waiter)) for waiter in waiters]
            await asyncio.sleep(0)
            tasks[7].cancel()
            await asyncio.sleep(0)
        tasks[5].cancel()  # It has just been given the slot, and must pass it on.
        await asyncio.gather(*tasks, return_exceptions=True)

    asyncio.run(asyncio.wait_for(scenario(), 300))
    assert served == ["z", 0, "x", 4, 1, 3, 2]


def test_slow_masks_take_turns_that_quick_ones_do_not_wait_for(tiny_model):
    served = Served(tiny_model, quick_mask_seconds=0, mask_grace_seconds=0, slow_maskers=1)

    async def scenario():
        params = [constrained(n=6, max_tokens=None, regex=f"{letter}{{30}}") for letter in "ab"]
        results = await (await served.llm.submit(["Hi", "Ho"], params)).collect()
        assert [{output.text for output in result.outputs} for result in results] == [{"a" * 30}, {"b" * 30}]

        workers = served.workers()
        for worker in workers:
            os.kill(worker, signal.SIGSTOP)
        async with await served.llm.submit("Hi", params[0]) as stuck:
            await anext(stuck)
            assert await served.text(constrained(choice=["y"])) == "y"

    served.run(scenario())


def test_clients_share_no_worker(tiny_model):
    served = Served(tiny_model)

    async def scenario():
        for client, count in [(0, 1), (0, 1), (1, 2)]:
            assert await served.text(constrained(choice=["yes"]), client) == "yes"
            assert len(served.workers()) == count

    served.run(scenario())


def test_a_grammar_too_large_for_the_cache_does_not_empty_it(tiny_model):
    served = Served(tiny_model, cache_bytes=12 << 20)

    async def scenario():
        await served.text(constrained(choice=["yes"]))
        cached = served.workers()
        await served.text(constrained(max_tokens=1, choice=[f"item number {i}" for i in range(30_000)]))
        await served.until_workers(1)
        assert served.workers() == cached

    served.run(scenario())


def test_a_worker_that_hangs_ends_with_its_request_and_one_that_is_killed_is_replaced(tiny_model):
    served = Served(tiny_model)
    params = constrained(max_tokens=None, regex="a{100}")

    async def scenario():
        await served.text(params)
        (worker,) = served.workers()
        os.kill(worker, signal.SIGSTOP)
        async with await served.llm.submit("Hi", params) as stream:
            await anext(stream)
            await served.text(SamplingParams())
        await served.until_workers(0)

        await served.text(params)
        os.kill(*served.workers(), signal.SIGKILL)
        await served.until_workers(0)
        assert await served.text(params) == "a" * 100
        (spawner,) = served.spawners()
        os.kill(spawner, signal.SIGKILL)
        os.waitid(os.P_PID, spawner, os.WEXITED | os.WNOWAIT)
        assert await served.text(constrained(choice=["yes"])) == "yes"

    served.run(scenario())


def test_the_cache_is_bounded_in_bytes_and_many_completions_share_few_workers(tiny_model):
    served = Served(tiny_model, cache_bytes=1, completions_per_worker=4)

    async def scenario():
        stream = await served.llm.submit(["Hi", "Ho"], constrained(n=5, max_tokens=None, regex="a{60}"))
        assert {output.text for result in await stream.collect() for output in result.outputs} == {"a" * 60}
        await served.until_workers(0)

    served.run(scenario())


def test_the_largest_grammar_makes_way_when_all_together_are_too_large(tiny_model):
    served = Served(tiny_model, all_bytes=16 << 20)

    async def scenario():
        small = await served.llm.submit("Hi", constrained(max_tokens=200, regex="[ab]{150}"))
        with pytest.raises(RuntimeError, match="largest of more grammars"):
            await served.text(constrained(choice=[f"item number {i}" for i in range(30_000)]))
        assert len((await small.collect())[0].outputs[0].text) == 150

    served.run(scenario())


def test_a_dropped_llm_ends_its_processes(tiny_model):
    before = children(os.getpid())
    llm = LLM(tiny_model, device="cpu", kv_cache_tokens=256)
    llm.generate("Hi", constrained(json_object=True))
    assert children(os.getpid()) > before
    del llm
    assert children(os.getpid()) == before


def test_a_forked_child_has_workers_of_its_own_and_leaves_its_parents_alone(tiny_model):
    program = """
import os, sys
from halfweight import LLM, SamplingParams, StructuredOutputsParams
llm = LLM(sys.argv[1], device="cpu", kv_cache_tokens=256)
params = SamplingParams(structured_outputs=StructuredOutputsParams(regex="abcdef"))
stream = llm.stream("Hi", params)
begun = next(stream).text + next(stream).text
if not (child := os.fork()):
    sys.exit(llm.generate("Hi", params)[0].outputs[0].text != "abcdef")
assert os.waitpid(child, 0)[1] == 0
assert begun + "".join(delta.text for delta in stream) == "abcdef"
"""
    result = subprocess.run([sys.executable, "-c", program, tiny_model], capture_output=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, b"")
