"""Tool calls and reasoning through the server, with scripted and with forced replies."""

import json
from pathlib import Path
from typing import Annotated, Literal

import pytest

from chat_models import HERMES_OSLO, LLAMA_OSLO, MISTRAL_OSLO, OSLO, TIME, TOOLS, XML_OSLO, write_chat_tokenizer
from checkpoints import write_model
from halfweight import AsyncLLM
from scripted import ScriptedLLM
from serving import CHAT, HI, server_thread

VALID = [OSLO, TIME, ("weather", {"city": "Zürich"})]
HERMES_TAGS, THINK_TAGS = ("<tool_call>", "</tool_call>"), ("<think>", "</think>")
MODELS = {
    "hermes": ("hermes", (), False),
    "hermes-tokens": ("hermes", HERMES_TAGS, False),
    "hermes-special": ("hermes", HERMES_TAGS, True),
    "llama": ("llama", (), False),
    "mistral": ("mistral", ("[TOOL_CALLS]",), True),
    "gemma": ("gemma", (), False),
    "qwen3.5": ("qwen3.5", HERMES_TAGS, False),
}
"""The family, the tags that are tokens, and whether those are special."""
TWO_CALLS_AND_TEXT = {
    "hermes": f"Wait.\n{HERMES_OSLO}\n{HERMES_OSLO}",
    "gemma": f"Wait.\n{HERMES_OSLO}\n{HERMES_OSLO}",
    "qwen3.5": f"Wait.\n\n{XML_OSLO}\n{XML_OSLO}",
    "llama": f"{LLAMA_OSLO}; {LLAMA_OSLO}\nWait.",
    "mistral": f"Wait.{MISTRAL_OSLO}{MISTRAL_OSLO}",
}


def write_chat_model(folder, family, tags, special):
    return write_chat_tokenizer(write_model(folder, max_position_embeddings=2048), family, tags, special=special)


def sampled(folder, device):
    pytest.importorskip("llguidance")
    return AsyncLLM(folder, device=device, kv_cache_tokens=4096, max_num_seqs=4, enable_prefix_caching=False)


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    family, *rest = MODELS[request.param]
    return family, write_chat_model(tmp_path_factory.mktemp(family), family, *rest)


def ask(server, **body):
    """The message and the finish reason, which must be the same streamed and not."""
    body = {"messages": HI, "tools": TOOLS, **body}
    (choice,) = server.post(CHAT, **body)["choices"]
    message, calls = choice["message"], choice["message"].get("tool_calls", [])
    streamed = [chunk["choices"][0] for chunk in server.stream(CHAT, **body)]
    streamed_calls = [call for part in streamed for call in part["delta"].get("tool_calls", [])]
    for key in ("content", "reasoning"):
        assert "".join(part["delta"].get(key, "") for part in streamed) == (message.get(key) or "")
    assert [(call["index"], call["function"]) for call in streamed_calls] == list(
        enumerate(c["function"] for c in calls)
    )
    assert streamed[-1]["finish_reason"] == choice["finish_reason"]
    assert len({call["id"] for call in calls + streamed_calls}) == 2 * len(calls)
    return message, choice["finish_reason"]


def outcome(server, **body):
    """The content, the calls and the finish reason."""
    message, reason = ask(server, **body)
    functions = [call["function"] for call in message.get("tool_calls", [])]
    return message["content"], [(f["name"], json.loads(f["arguments"])) for f in functions], reason


def allowed(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def test_calls_are_found_in_a_reply(model):
    family, folder = model
    llm = ScriptedLLM(folder)
    with server_thread(llm) as server:
        llm.will_write("<s>" + TWO_CALLS_AND_TEXT[family])
        assert outcome(server) == ("Wait.", [OSLO, OSLO], "tool_calls")
        assert outcome(server, parallel_tool_calls=False)[1] == [OSLO]
        for choice in ("none", allowed("auto", TOOLS[1])):
            assert outcome(server, tool_choice=choice)[1:] == ([], "stop")


def test_the_server_takes_back_its_own_replies(model):
    family, folder = model
    llm = ScriptedLLM(folder)
    with server_thread(llm) as server:
        llm.will_write(TWO_CALLS_AND_TEXT[family])
        reply, _ = ask(server)
        results = [{"role": "tool", "tool_call_id": call["id"], "content": "Rain"} for call in reply["tool_calls"]]
        llm.will_write("")
        empty, _ = ask(server, messages=[*HI, reply, *results])
        for choice in ("auto", "none"):
            body = {"messages": [*HI, reply, *results, empty, *HI], "tools": TOOLS, "tool_choice": choice}
            answer = server.post(CHAT, **body, return_token_ids=True)
            prompt = llm.get_tokenizer().decode(answer["choices"][0]["prompt_token_ids"])
            arguments = "<parameter=city>Oslo" if family == "qwen3.5" else '{"city": "Oslo"}'
            assert [prompt.count(text) for text in ("Hi", "Wait.", arguments, "Rain")] == [2, 1, 2, 2]
            assert ("time" in prompt) == (choice == "auto")


def test_a_forced_call_follows_its_schema(model, device):
    llm = sampled(model[1], device)
    with server_thread(llm) as server:
        for tool in TOOLS:
            content, (call,), reason = outcome(server, tool_choice=tool, seed=1)
            assert (content, call[0], call in VALID, reason) == (None, tool["function"]["name"], True, "stop")
        one = {"parallel_tool_calls": False, "seed": 2}
        assert outcome(server, tool_choice=allowed("required", TOOLS[1]), **one) == (None, [TIME], "tool_calls")

        comma = llm.get_tokenizer().encode(",")[-1]
        _, calls, reason = outcome(
            server, tool_choice="required", seed=2, logit_bias={1: -100, comma: 9}, max_tokens=170
        )
        assert reason == "length"
        assert model[0] == "mistral" or len(calls) > 1  # Its list of calls is unfinished.

        number = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [7]}}}
        seven = llm.get_tokenizer().encode("7")[-1]
        assert outcome(server, response_format=number, logit_bias={seven: 100}) == ("7", [], "stop")
        assert outcome(server, response_format=number, logit_bias={seven: -100}, **one)[2] == "tool_calls"

        name = 'a</s><tool_call>"[TOOL_CALLS]'
        tool = {"type": "function", "function": {"name": name}}
        assert outcome(server, tools=[tool], tool_choice=tool, seed=1)[1] == [(name, {})]


def test_only_a_strict_tool_must_be_enforced_in_full(tmp_path, device):
    pydantic = pytest.importorskip("pydantic")

    class Cat(pydantic.BaseModel):
        kind: Literal["cat"] = "cat"

    class Dog(pydantic.BaseModel):
        kind: Literal["dog"] = "dog"

    class Arguments(pydantic.BaseModel):
        tags: set[str]
        path: Path
        key: pydantic.UUID4
        counts: dict[Literal["a", "b"], int]
        pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]

    function = {"name": "keep", "parameters": Arguments.model_json_schema()}
    body = {"messages": HI, "tool_choice": "required", "max_tokens": 50}
    with server_thread(sampled(write_chat_model(tmp_path, *MODELS["llama"]), device)) as server:
        (choice,) = server.post(CHAT, **body, tools=[{"function": function}])["choices"]
        assert choice["message"]["content"].startswith('{"name": "keep", "parameters": {"tags": [')
        refusal = server.request(CHAT, {**body, "tools": [{"function": {**function, "strict": True}}]})
        assert refusal.status == 400
        assert "the parameters of the tool 'keep'" in refusal.error["message"]


@pytest.mark.parametrize("special", [False, True], ids=["tokens", "special"])
def test_reasoning_is_returned_apart(tmp_path, special):
    llm = ScriptedLLM(write_chat_model(tmp_path, "qwen3", THINK_TAGS, special))
    with server_thread(llm) as server:
        llm.will_write(f"<think>{HERMES_OSLO}?</think>\n\nNo.")
        assert ask(server) == ({"role": "assistant", "content": "No.", "reasoning": f"{HERMES_OSLO}?"}, "stop")
        assert ask(server, include_reasoning=False)[0] == {"role": "assistant", "content": "No.", "reasoning": None}
        llm.will_write("<think>Hm")
        assert ask(server, tools=None)[0] == {"role": "assistant", "content": None, "reasoning": "Hm"}
        for effort, end in (("none", "<think></think>"), ("low", "[assistant]")):
            answer = server.post(CHAT, messages=HI, reasoning_effort=effort, return_token_ids=True)
            assert llm.get_tokenizer().decode(answer["choices"][0]["prompt_token_ids"]).endswith(end)


@pytest.mark.parametrize("family", ["qwen3", "r1"])
def test_a_grammar_binds_the_answer_and_not_the_thought(tmp_path, device, family):
    llm = sampled(write_chat_model(tmp_path, family, THINK_TAGS, False), device)
    opening, closing, letter = llm.get_tokenizer().convert_tokens_to_ids([*THINK_TAGS, "z"])
    # Each token's bias falls once it has been drawn, so the model opens a thought, writes z, and closes it.
    steps = {"temperature": 0, "frequency_penalty": 2, "logit_bias": {opening: 100, letter: 90, closing: 80}}
    with server_thread(llm) as server:
        message, _ = ask(server, tools=None, structured_outputs={"choice": ["yes"]}, **steps)
        assert ("z" in message["reasoning"], message["content"]) == (True, "yes")
        message, _ = ask(server, tool_choice=TOOLS[1], **steps)
        assert ("z" in message["reasoning"], message["tool_calls"][0]["function"]["name"]) == (True, "time")
        if family == "qwen3":
            message, _ = ask(
                server, tools=None, structured_outputs={"choice": ["yes"]}, reasoning_effort="none", **steps
            )
            assert (message["reasoning"], message["content"]) == (None, "yes")
