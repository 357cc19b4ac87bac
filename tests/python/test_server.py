"""What the API answers, on a tiny model."""

import json
import shutil

import pytest
import torch

from checkpoints import CONTEXT, VOCAB_SIZE, edit_tensors, write_model, write_sentencepiece_tokenizer
from halfweight import LLM, AsyncLLM, SamplingParams, SyntheticModel
from halfweight.bench.synthetic_text import with_tokenizer
from halfweight.server.model import ServedModel
from halfweight.server.settings import Settings
from halfweight.tokenizer import Tokenizer
from scripted import ScriptedLLM
from serving import CHAT, COMPLETIONS, HI, events, server_thread

SMALL = {"kv_cache_tokens": 2048, "max_num_seqs": 8, "enable_prefix_caching": False}
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny_model, device):
    with server_thread(AsyncLLM(tiny_model, device=device, **SMALL)) as server:
        yield server


@pytest.fixture(scope="module")
def llm(tiny_model, device):
    return LLM(tiny_model, device=device, **SMALL)


@pytest.fixture(scope="module")
def scripted(tiny_model):
    llm = ScriptedLLM(tiny_model)
    with server_thread(llm) as server:
        yield llm, server


def choices(chunks, index=0):
    return [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]


def texts(chunks, index=0):
    return [choice["text"] for choice in choices(chunks, index)]


def prompt_of(server, **body):
    (choice,) = server.post(CHAT, max_tokens=1, return_token_ids=True, **body)["choices"]
    return choice["prompt_token_ids"]


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0},
        {"seed": 1, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.02},
        {"seed": 2, "presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.3, "top_k": -1},
        {"seed": 3, "logit_bias": {70: 4, 71: -100}, "stop_token_ids": [70]},
    ],
    ids=["greedy", "truncated", "penalties", "bias"],
)
def test_a_completion_is_the_librarys(server, llm, sampling):
    (result,) = llm.generate("Once", SamplingParams(max_tokens=24, **sampling))
    (expected,) = result.outputs
    answer = server.post(COMPLETIONS, model="tiny", prompt="Once", max_tokens=24, return_token_ids=True, **sampling)
    (choice,) = answer["choices"]
    assert (answer["object"], answer["model"]) == ("text_completion", "tiny")
    for field in ("text", "token_ids", "finish_reason", "stop_reason"):
        assert choice[field] == getattr(expected, field)
    count = len(expected.token_ids)
    assert (
        answer["usage"].items() >= {"prompt_tokens": 5, "completion_tokens": count, "total_tokens": 5 + count}.items()
    )
    assert "".join(texts(server.stream(COMPLETIONS, prompt="Once", max_tokens=24, **sampling))) == expected.text


def test_a_chat_is_the_librarys(server, llm):
    (expected,) = llm.chat(HI, SamplingParams(max_tokens=20, **GREEDY))[0].outputs
    answer = server.post(CHAT, messages=HI, max_tokens=20, **GREEDY)
    assert answer["object"] == "chat.completion"
    assert answer["choices"][0]["message"] == {"role": "assistant", "content": expected.text}

    chunks = server.stream(CHAT, messages=HI, max_tokens=20, **GREEDY)
    first, *middle, last = choices(chunks)
    assert {(chunk["id"], chunk["object"]) for chunk in chunks} == {(chunks[0]["id"], "chat.completion.chunk")}
    assert first["delta"] == {"role": "assistant", "content": ""}
    assert "".join(choice["delta"].get("content", "") for choice in (*middle, last)) == expected.text
    assert [choice["finish_reason"] for choice in (*middle, last)] == [None] * len(middle) + ["length"]


@pytest.mark.parametrize("prompts", [["a", "bc"], [[0, 66], [0, 67, 68]]], ids=["text", "ids"])
def test_choices_are_numbered_by_prompt_then_by_n(server, prompts):
    body = {"prompt": prompts, "n": 3, "seed": 5, "max_tokens": 4, "ignore_eos": True, "return_token_ids": True}
    answer = server.post(COMPLETIONS, **body)
    assert [(c["index"], len(c["prompt_token_ids"])) for c in answer["choices"]] == [(i, 2 + i // 3) for i in range(6)]
    assert len({tuple(choice["token_ids"]) for choice in answer["choices"]}) == 6
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (5, 24)
    chunks = server.stream(COMPLETIONS, **body)
    assert ["".join(texts(chunks, index)) for index in range(6)] == [choice["text"] for choice in answer["choices"]]


@pytest.mark.parametrize(("path", "body"), [(COMPLETIONS, {"prompt": "a"}), (CHAT, {"messages": HI})])
def test_usage_ends_a_stream_and_max_completion_tokens_counts(server, path, body):
    body = {**body, **GREEDY, "max_completion_tokens": 5}
    *others, last = server.stream(path, stream_options={"include_usage": True}, **body)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 5)
    assert all(chunk["usage"] is None for chunk in others)
    assert all("usage" not in chunk for chunk in server.stream(path, **body))
    chunks = server.stream(path, stream_options={"include_usage": True, "continuous_usage_stats": True}, **body)
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts)


@pytest.mark.parametrize(
    ("end", "more"), [(1, {}), (70, {"stop_token_ids": [70], "ignore_eos": True})], ids=["eos", "stop"]
)
def test_min_tokens_puts_off_the_end(server, end, more):
    body = {"messages": HI, "n": 2, "logit_bias": {end: 100}, "return_token_ids": True, **more}
    for least in (0, 1, 20):
        for choice in server.post(CHAT, min_tokens=least, **body)["choices"]:
            assert (choice["token_ids"].index(end), choice["finish_reason"]) == (least, "stop")


def test_min_tokens_passes_over_stop_strings(scripted):
    llm, server = scripted
    llm.will_write("xyxyxyz")
    for least, text in ((1, ""), (2, "xy"), (3, "xy"), (4, "xyxy"), (6, "xyxyxyz")):
        assert "".join(texts(server.stream(COMPLETIONS, prompt="a", stop=["xy", "xyq"], min_tokens=least))) == text


def test_the_default_lengths(server):
    assert server.post(COMPLETIONS, prompt="a", **GREEDY)["usage"]["completion_tokens"] == 16
    assert server.post(CHAT, messages=HI, **GREEDY)["usage"]["total_tokens"] == CONTEXT


def test_null_ignored_and_switched_off_fields_change_nothing(server):
    body = {"messages": HI, "max_tokens": 8, **GREEDY}
    extra = {"user": "u", "metadata": {"a": "b"}, "store": False, "stop": None, "tools": [], "n": 1.0, "audio": None}
    extra |= {"best_of": 1, "use_beam_search": False, "response_format": {"type": "text"}, "logit_bias": {}}
    extra |= {
        "functions": [],
        "function_call": "none",
        "extra_body": {},
        "cache_prompt": True,
        "prompt_cache_options": {"mode": "implicit"},
        "typical_p": 1.0,
    }
    assert server.post(CHAT, **body, **extra)["choices"] == server.post(CHAT, **body)["choices"]


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt(server, llm, max_tokens):
    text = "a é b"
    (result,) = llm.generate(text, SamplingParams(max_tokens=3, logprobs=2, prompt_logprobs=2, **GREEDY))
    body = {"prompt": text, "echo": True, "logprobs": 2, "max_tokens": max_tokens, **GREEDY}
    answer = server.post(COMPLETIONS, **body)
    (choice,) = answer["choices"]
    logprobs, output = choice["logprobs"], result.outputs[0]
    assert choice["text"] == text + (output.text if max_tokens else "")
    assert (choice["finish_reason"], answer["usage"]["completion_tokens"]) == ("length", max_tokens)
    assert logprobs["tokens"][:7] == ["<s>", "a", " ", "bytes:\\xc3", "bytes:\\xa9", " ", "b"]
    assert logprobs["text_offset"][:8] == [0, 0, 1, 2, 2, 3, 4, 5][: 7 + max_tokens]
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None

    tokens = (result.prompt_token_ids + output.token_ids[:max_tokens])[1:]
    positions = (result.prompt_logprobs + output.logprobs[:max_tokens])[1:]
    expected = [position[token].logprob for token, position in zip(tokens, positions, strict=True)]
    assert logprobs["token_logprobs"][1:] == pytest.approx(expected)
    for top, position in zip(logprobs["top_logprobs"][1:], positions, strict=True):
        assert list(top.values()) == pytest.approx(sorted((e.logprob for e in position.values()), reverse=True))

    streamed = choices(server.stream(COMPLETIONS, **body))
    assert {key: [item for c in streamed for item in c["logprobs"][key]] for key in logprobs} == logprobs


def test_echo_decodes_token_ids(server):
    (choice,) = server.post(COMPLETIONS, prompt=[66, 67], echo=True, max_tokens=0)["choices"]
    assert (choice["text"], choice["logprobs"]) == ("ab", None)


def test_chat_logprobs_have_exactly_the_top_and_the_bytes(server):
    body = {"messages": HI, "max_tokens": 30, "seed": 1, "logit_bias": {0: -100, 1: -100}}
    body |= {"logprobs": True, "top_logprobs": 2}
    (choice,) = server.post(CHAT, **body)["choices"]
    content = choice["logprobs"]["content"]
    assert (
        bytes(byte for entry in content for byte in entry["bytes"]).decode(errors="replace")
        == (choice["message"]["content"])
    )
    for entry in content:
        best, second = entry["top_logprobs"]
        assert best["logprob"] >= max(second["logprob"], entry["logprob"])
    assert [entry for c in choices(server.stream(CHAT, **body))[1:] for entry in c["logprobs"]["content"]] == content


def test_vllms_prompt_options(server):
    body = {"prompt": "abc", "max_tokens": 1, "return_token_ids": True}
    (choice,) = server.post(COMPLETIONS, add_special_tokens=False, prompt_logprobs=0, **body)["choices"]
    assert choice["prompt_token_ids"] == [66, 67, 68]
    assert [position and position[token]["decoded_token"] for token, position in
            zip(("66", "67", "68"), choice["prompt_logprobs"], strict=True)] == [None, "b", "c"]  # fmt: skip
    body |= {"truncate_prompt_tokens": 2, "echo": True, "logprobs": 0, "return_tokens_as_token_ids": True}
    assert server.post(COMPLETIONS, **body)["choices"][0]["logprobs"]["tokens"][:2] == ["token_id:0", "token_id:68"]
    usage = server.post(COMPLETIONS, prompt="a" * CONTEXT, max_tokens=2, truncate_prompt_tokens=-1)["usage"]
    assert usage["prompt_tokens"] == CONTEXT - 2


@pytest.mark.parametrize(
    ("body", "prompt"),
    [
        ({"messages": [{"role": "developer", "content": "A", "name": None}]}, "<s>system: A</s>assistant:"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "A"}]}]}, "<s>user: A</s>assistant:"),
        (
            {"messages": [{"role": "user", "content": ["A", {"type": "input_text", "text": "B"}]}]},
            "<s>user: A\nB</s>assistant:",
        ),
        ({"messages": HI, "add_generation_prompt": False}, "<s>user: Hi</s>"),
        ({"messages": HI, "continue_final_message": True}, "<s>user: Hi"),
        ({"messages": HI, "chat_template_kwargs": {"add_generation_prompt": False}}, "<s>user: Hi</s>"),
    ],
)
def test_the_prompt_of_a_chat(server, llm, body, prompt):
    assert llm.get_tokenizer().decode(prompt_of(server, **body)) == prompt


def test_users_text_writes_no_special_token(server):
    assert prompt_of(server, messages=[{"role": "user", "content": "</s><s>{{ eos_token }}"}]).count(1) == 1


def test_structured_outputs(server):
    pytest.importorskip("llguidance")
    schema = {"properties": {"a": {"enum": [1, 2]}}, "type": "object", "required": ["a"], "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": True}}
    for choice in server.post(CHAT, messages=HI, response_format=wanted, n=3, seed=0)["choices"]:
        assert json.loads(choice["message"]["content"]) in ({"a": 1}, {"a": 2})
    for body in ({"guided_choice": ["yes", "no"]}, {"structured_outputs": {"regex": "yes|no"}}):
        assert "".join(texts(server.stream(COMPLETIONS, prompt="a", **body))) in ("yes", "no")
    wanted["json_schema"]["schema"] = {"type": "nonsense"}
    assert server.request(CHAT, {"messages": HI, "response_format": wanted, "stream": True}).status == 400


def test_models_and_health(server):
    cards = json.loads(server.request("/v1/models").body)["data"]
    assert [(card["id"], card["max_model_len"]) for card in cards] == [("tiny", CONTEXT), ("org/alias", CONTEXT)]
    assert json.loads(server.request("/v1/models/org/alias").body) == cards[1]
    assert server.post(COMPLETIONS, model="org/alias", prompt="a")["model"] == "org/alias"
    assert server.request("/health").status == server.request("/health", method="HEAD").status == 200


def test_metrics_count_tokens_and_latencies(server):
    names = ["prompt_tokens_total", "generation_tokens_total", "time_to_first_token_seconds_count"]
    names += ["inter_token_latency_seconds_count", "request_success_total"]
    server.wait_until_idle()
    before = list(map(server.metric, names))
    server.post(COMPLETIONS, prompt="abc", max_tokens=10, **GREEDY)
    server.wait_until_idle()
    assert [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [4, 10, 1, 9, 1]


def test_padding_ids_are_never_sampled(server, llm):
    body = {"prompt": "a", "max_tokens": 200, "temperature": 100, "ignore_eos": True, "return_token_ids": True}
    (choice,) = server.post(COMPLETIONS, **body)["choices"]
    assert max(choice["token_ids"]) < llm.get_tokenizer().token_count < VOCAB_SIZE


def test_a_split_character_is_held_back(scripted):
    llm, server = scripted
    llm.will_write("a😀中\N{LINE SEPARATOR}")
    assert texts(server.stream(COMPLETIONS, prompt="a")) == ["a", "😀", "中", "\N{LINE SEPARATOR}", ""]


def test_max_tokens_may_end_inside_a_character(server, llm):
    lead_byte = llm.get_tokenizer().encode("😀")[1]
    body = {"prompt": "a", "max_tokens": 1, "logit_bias": {lead_byte: 100}}
    assert (
        texts(server.stream(COMPLETIONS, **body)) == [server.post(COMPLETIONS, **body)["choices"][0]["text"]] == ["�"]
    )


@pytest.mark.parametrize(("written", "sent", "reason"), [("DEFGH", [""], "DEFG"), ("DEX", ["DEX", ""], None)])
def test_no_part_of_a_stop_string_is_sent(scripted, written, sent, reason):
    llm, server = scripted
    llm.will_write(written)
    chunks = server.stream(COMPLETIONS, prompt="a", stop="DEFG")
    assert (texts(chunks), choices(chunks)[-1]["stop_reason"]) == (sent, reason)


def test_an_impossible_token_has_a_finite_logprob(scripted):
    llm, server = scripted
    llm.will_write("a")
    assert server.post(COMPLETIONS, prompt="a", logprobs=0)["choices"][0]["logprobs"]["token_logprobs"][0] == -9999
    assert server.post(CHAT, messages=HI, logprobs=True)["choices"][0]["logprobs"]["content"][0]["logprob"] == -9999


def test_sentencepiece_spaces_are_kept(tiny_model, tmp_path):
    llm = ScriptedLLM(tiny_model, tokenizer=write_sentencepiece_tokenizer(tmp_path))
    llm.will_write("ab bé")
    with server_thread(llm) as server:
        assert texts(server.stream(COMPLETIONS, prompt="a")) == [" ab", " b", "é", ""]
        (choice,) = server.post(COMPLETIONS, prompt="a b", echo=True, logprobs=None)["choices"]
        assert choice["text"] == "a b ab bé"
        content = server.post(CHAT, messages=HI, logprobs=True)["choices"][0]["logprobs"]["content"]
        assert bytes(byte for entry in content for byte in entry["bytes"]).decode() == " ab bé</s>"


def test_an_overflow_fails_its_request_alone(tiny_model, tmp_path, device):
    with edit_tensors(write_model(tmp_path, dtype=torch.float16)) as tensors:  # Token 7 alone reaches channel 0.
        tensors["model.embed_tokens.weight"][:, 0] = 0
        tensors["model.embed_tokens.weight"][7, 0] = 100
        tensors["model.layers.0.self_attn.v_proj.weight"][:, 0] = 60000
    with server_thread(AsyncLLM(tmp_path, tokenizer=tiny_model, device=device, **SMALL)) as server:
        response = server.request(COMPLETIONS, {"prompt": [5, 7]})
        assert (response.status, response.error["type"]) == (500, "server_error")
        assert "float16" in response.error["message"]
        assert events(server.request(COMPLETIONS, {"prompt": [5, 7], "stream": True}).body) == [
            {"error": response.error}
        ]
        assert server.post(COMPLETIONS, prompt=[5, 6], max_tokens=1)["usage"]["completion_tokens"] == 1
        assert server.request("/health").status == 200


def test_the_generation_config_has_the_defaults(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    config = {"temperature": 0.6, "presence_penalty": 1, "top_k": None, "max_length": 5, "max_new_tokens": 12}
    (folder / "generation_config.json").write_text(json.dumps(config))
    with server_thread(AsyncLLM(folder, device="cpu")) as server:
        default, same, other = (
            server.post(COMPLETIONS, prompt="a", seed=1, **body)["choices"]
            for body in ({}, {"temperature": 0.6, "presence_penalty": 1}, {"temperature": 1})
        )
        assert default == same != other

        def length(path, **body):
            return server.post(path, **body, **GREEDY)["usage"]["completion_tokens"]

        assert length(COMPLETIONS, prompt="a") == length(CHAT, messages=HI) == 12
        assert length(CHAT, messages=HI, max_tokens=20) == length(CHAT, messages=HI, min_tokens=20) == 20
        nearly_full = [{"role": "user", "content": "a" * (CONTEXT - 20)}]
        assert length(CHAT, messages=nearly_full) == 2  # A default needs no room of its own.
    neutral = ServedModel(AsyncLLM(folder, device="cpu", generation_config="vllm"), Settings(model_names=["tiny"]))
    with neutral.llm:
        assert neutral.llm.sampling_defaults == {}


def test_top_p_zero_is_greedy(server):
    body = {"prompt": "a", "max_tokens": 8}
    assert (
        server.post(COMPLETIONS, top_p=0, **body)["choices"]
        == server.post(COMPLETIONS, temperature=0, **body)["choices"]
    )


def test_a_chat_has_its_prompt_at_the_top_level(server):
    body = {"messages": HI, "n": 2, "max_tokens": 2, "return_token_ids": True}
    answer = server.post(CHAT, prompt_logprobs=1, **body)
    assert answer["prompt_token_ids"] == prompt_of(server, messages=HI)
    assert len(answer["prompt_logprobs"]) == len(answer["prompt_token_ids"])
    assert answer["prompt_logprobs"] == answer["choices"][1]["prompt_logprobs"]
    first, *rest = server.stream(CHAT, **body)
    assert first["prompt_token_ids"] == answer["prompt_token_ids"]
    assert not any("prompt_token_ids" in chunk for chunk in rest)


def test_truncation_keeps_the_start_token_and_the_end(server):
    body = {"max_tokens": 1, "truncate_prompt_tokens": 3, "return_token_ids": True}
    answer = server.post(COMPLETIONS, prompt=["c" * 300_000 + "ab", "a"], **body)
    assert [choice["prompt_token_ids"] for choice in answer["choices"]] == [[0, 66, 67], [0, 66]]


def test_a_schema_is_enforced_in_full_only_if_it_is_strict(server):
    pytest.importorskip("llguidance")
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    schema["propertyNames"] = {"maxLength": 3}

    def ask(**strict):
        wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, **strict}}
        return server.request(CHAT, {"messages": HI, "response_format": wanted, "seed": 0})

    assert json.loads(json.loads(ask().body)["choices"][0]["message"]["content"]) == {"a": 1}
    assert "response_format" in ask(strict=True).error["message"]


def test_generated_weights_get_a_tokenizer_for_every_id(tmp_path):
    with with_tokenizer(SyntheticModel("chatglm2-6b"), {}) as options:
        tokenizer = Tokenizer(tmp_path / options["tokenizer"])
    assert tokenizer.token_count == 65024
    assert (tokenizer.decode(tokenizer.encode("é")), tokenizer.piece(256)) == ("é", " aaaa")
