"""Interrupts, dropped objects and forks leave nothing behind."""

import asyncio
import gc
import itertools
import subprocess
import sys
import traceback
import weakref

import pytest

from halfweight import LLM, AsyncLLM, SamplingParams, StructuredOutputsParams

SHORT = SamplingParams(n=2, max_tokens=2, temperature=0, ignore_eos=True)


def interrupted_at(moment, call):
    """Runs `call`, and raises KeyboardInterrupt at the `moment`th point where a function starts or C code returns.

    Returns the exception, whose traceback keeps the call's objects alive as an interactive session does, or None if the
    call ended first.
    """
    places = itertools.count()

    def profile(frame, event, _argument):
        is_ours = frame.f_globals["__name__"].startswith("halfweight")
        if is_ours and event in ("call", "c_return") and next(places) == moment:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        call()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.setprofile(None)
    return None if next(places) <= moment else KeyboardInterrupt()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # An interrupt within a generator's end.
@pytest.mark.parametrize("way", ["generate", "grammar", "stream"])
def test_ctrl_c_at_any_moment_leaves_no_request_behind(tiny_model, way):
    llm = LLM(tiny_model, device="cpu", kv_cache_tokens=256)
    params = SHORT
    if way == "grammar":
        pytest.importorskip("llguidance")
        params = SamplingParams(max_tokens=2, temperature=0, structured_outputs=StructuredOutputsParams(regex="a+b"))
    expected = llm.generate("Hi", params)[0].outputs

    def call():
        return llm.stream("Hi", params).cancel() if way == "stream" else llm.generate("Hi", params)

    for moment in itertools.count():
        if (interrupt := interrupted_at(moment, call)) is None:
            break
        if way == "stream" and "cancel" in [entry.name for entry in traceback.extract_tb(interrupt.__traceback__)]:
            interrupt.__traceback__ = None  # The caller had its stream by then, and now drops it.
        now = llm.metrics()
        assert (now.waiting, now.running, now.used_pages) == (0, 0, 0), moment
        assert llm.generate("Hi", params)[0].outputs == expected, moment
    assert moment > 50


def test_a_dropped_async_llm_is_freed_but_not_before_its_streams(tiny_model):
    async def scenario():
        llm = AsyncLLM(tiny_model, device="cpu", kv_cache_tokens=256)
        alive, bridge = weakref.ref(llm), weakref.ref(llm._bridge)
        stream = await llm.submit("Hi", SHORT)
        del llm
        assert len((await stream.collect())[0].outputs[0].token_ids) == 2
        del stream
        assert alive() is None
        await asyncio.sleep(0)
        gc.collect()
        assert bridge() is None

    asyncio.run(scenario())


def test_a_forked_child_is_refused_by_an_async_llm_and_exits_without_harm_to_its_parent(tiny_model):
    program = """
import asyncio, os, sys
from halfweight import AsyncLLM, EngineDeadError
llm = AsyncLLM(sys.argv[1], device="cpu", kv_cache_tokens=256)
loop = asyncio.new_event_loop()
async def ask():
    return await (await llm.submit("Hi")).collect()
loop.run_until_complete(ask())
if not (child := os.fork()):
    try:
        asyncio.run(ask())
    except EngineDeadError as error:
        llm.shutdown()
        sys.exit("fork" not in str(error))
    sys.exit(1)
assert os.waitpid(child, 0)[1] == 0
assert loop.run_until_complete(ask())[0].finished
"""
    result = subprocess.run([sys.executable, "-c", program, tiny_model], capture_output=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, b"")
