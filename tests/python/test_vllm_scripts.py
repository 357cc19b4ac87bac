"""What scripts that were written for vLLM pass, and expect."""

import asyncio
import json
import shutil

import numpy as np
import pytest
import torch

from halfweight import LLM, AsyncLLM, InvalidArgument, SamplingParams, StructuredOutputsParams, TokensPrompt
from halfweight.engine.options import Options
from halfweight.engine.text_stream import TextRules, TextStream
from halfweight.tokenizer import Tokenizer

HOT = {"max_tokens": 12, "temperature": 3, "ignore_eos": True}


def load(model, **options):
    return LLM(model, device="cpu", kv_cache_tokens=512, **options)


@pytest.fixture(scope="module")
def llm(tiny_model):
    return load(tiny_model, trust_remote_code=True, tensor_parallel_size=1, enforce_eager=True, max_model_len=-1)


def tokens(llm, params=None, prompt="Hi"):
    return llm.generate(prompt, params)[0].outputs[0].token_ids


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"dtype": "half", "quantization": None, "swap_space": 4, "served_model_name": "m"}, {"dtype": "float16"}),
        ({"dtype": torch.bfloat16, "cpu_offload_gb": 0, "enable_lora": False}, {"dtype": "bfloat16"}),
        ({"quantization": "fp8"}, {"values": "fp8", "activations": "fp8"}),
        ({"activations": "exact", "quantization": "fp8"}, {"values": "fp8", "activations": "exact"}),
        ({"kv_cache_dtype": "fp8_e4m3"}, {"kv_cache_dtype": "fp8"}),
        ({"quantization": "AWQ"}, {}),
        ({"quantization": "modelopt"}, {}),
        ({"quantization": "awq_marlin", "values": "int8"}, {"values": "int8"}),
        ({"max_model_len": "2K", "gpu_memory_utilization": None}, {"max_model_len": 2048}),
        ({"max_lora_rank": 16, "tokenizer_revision": None, "hf_overrides": {}, "limit_mm_per_prompt": {}}, {}),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}, {"num_speculative_tokens": 3}),
    ],
)
def test_vllms_spellings_are_translated(theirs, ours):
    assert Options.of(**theirs) == Options(**ours)


def test_the_batch_is_left_to_the_device_unless_it_is_given():
    assert [Options.of(max_num_seqs=given).native().max_num_seqs for given in (None, 7)] == [0, 7]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 2}, "tensor_parallel_size is 2, but a model runs on one GPU"),
        ({"hf_token": "secret"}, "hf_token is given, but the variable HF_TOKEN"),
        ({"quantization": "bitsandbytes"}, "quantization is bitsandbytes.*choose one of fp8, awq"),
        ({"quantization": "fp8", "values": "int4"}, "quantization is fp8, but values is int4"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype is 'fp8_e5m2': choose one of auto, fp8"),
        ({"speculative_config": {"model": "draft"}}, "ngram"),
        ({"max_model_length": 5}, "did you mean max_model_len"),
        ({"generation_config": "folder"}, "auto, vllm"),
        ({"reasoning_parser": "mine"}, "reasoning_parser is 'mine'.*qwen3"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_before_the_model_is_looked_for(options, message):
    with pytest.raises(InvalidArgument, match=message):
        LLM("./missing", **options)


@pytest.mark.parametrize(
    ("options", "location"),
    [
        ({"tokenizer": "org/model", "revision": "a"}, None),
        ({"revision": "a", "tokenizer_revision": "a"}, None),
        ({"revision": "a", "tokenizer_revision": "b"}, "org/model"),
        ({"tokenizer": "org/other"}, "org/other"),
    ],
)
def test_a_tokenizer_is_fetched_apart_only_if_it_is_not_the_models(options, location):
    assert Options.of(**options).tokenizer_of("org/model") == location


def test_token_ids_are_a_prompt(llm):
    assert [result.prompt_token_ids for result in llm.generate([5, 6])] == [[5, 6]]
    results = llm.generate([[5, 6], TokensPrompt(prompt_token_ids=[7])])
    assert [result.prompt_token_ids for result in results] == [[5, 6], [7]]


def test_numpys_values_are_taken(llm):
    params = SamplingParams(n=np.int64(2), seed=np.int64(1), max_tokens=np.int64(3), stop_token_ids=np.array([7, 8]))
    results = llm.generate(np.array([[5, 6], [7, 8]]), params, lora_request=None)
    assert results[1].prompt_token_ids == [7, 8]
    plain = SamplingParams(n=2, seed=1, max_tokens=3, stop_token_ids=[7, 8], spaces_between_special_tokens=False)
    assert results[0].outputs == llm.generate([5, 6], plain.clone())[0].outputs


def test_only_allowed_tokens_are_drawn(llm, tiny_model):
    params = SamplingParams(allowed_token_ids=[40, 70], seed=1, **HOT | {"max_tokens": 40})
    assert set(drawn := tokens(llm, params)) == {40, 70}

    async def served():
        with AsyncLLM(tiny_model, device="cpu", kv_cache_tokens=512) as engine:
            return await (await engine.submit("Hi", params)).collect()

    assert asyncio.run(served())[0].outputs[0].token_ids == drawn


def test_bad_words_are_never_written(llm):
    favoured = dict.fromkeys((llm.get_tokenizer().encode(letter)[-1] for letter in "qxz"), 100)
    settings = {**HOT, "max_tokens": 100, "seed": 1, "logit_bias": favoured}
    free, filtered = (
        llm.generate("Hi", SamplingParams(bad_words=words, **settings))[0].outputs[0].text
        for words in ([], ["z", "qxx"])
    )
    assert [word in free for word in ("z", "qxx", "qxq")] == [True, True, True]
    assert [word in filtered for word in ("z", "qxx", "qxq")] == [False, False, True]


def test_a_prompt_is_truncated_from_its_start(llm):
    keep = SamplingParams(truncate_prompt_tokens=3, max_tokens=1)
    ids, text = llm.generate([[5, 6, 7, 8], "qxzqxz"], keep)
    assert ids.prompt_token_ids == [6, 7, 8]
    assert (len(text.prompt_token_ids), text.prompt_token_ids[-2:]) == (3, llm.get_tokenizer().encode("xz")[-2:])
    (fitted,) = llm.generate([5] * 9999, SamplingParams(truncate_prompt_tokens=-1, max_tokens=2))
    assert len(fitted.prompt_token_ids) == llm.info.max_model_len - 2


@pytest.mark.parametrize(
    ("prompt", "params", "keywords", "message"),
    [
        ({"prompt": "a", "multi_modal_data": {"image": 1}}, {}, {}, "multi_modal_data"),
        (b"ab", {}, {}, "not a prompt"),
        ("a", {}, {"lora_request": object()}, "merge the adapter"),
        ("a", {"allowed_token_ids": [10**6]}, {}, "allowed_token_ids holds 1000000"),
        ("a", {"allowed_token_ids": []}, {}, "leave no token"),
        ("a", {"bad_words": "word"}, {}, "bad_words"),
        ("a", {"bad_words": ["a"], "structured_outputs": StructuredOutputsParams(regex="b")}, {}, "keep one"),
        ("a", {"stop_token_ids": 3}, {}, "stop_token_ids is 3"),
        ("a", {"stop": 3}, {}, "stop is 3"),
        ("a", {"truncate_prompt_tokens": 0}, {}, "truncate_prompt_tokens is 0"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(llm, prompt, params, keywords, message):
    with pytest.raises(InvalidArgument, match=message):
        llm.generate(prompt, SamplingParams(**params), **keywords)


def test_a_seed_of_minus_one_is_random_and_a_top_p_of_zero_is_greedy(llm):
    assert tokens(llm, SamplingParams(seed=-1, **HOT)) != tokens(llm, SamplingParams(seed=-1, **HOT))
    assert tokens(llm, SamplingParams(top_p=0, **HOT)) == tokens(llm, SamplingParams(**HOT | {"temperature": 0}))


def test_the_models_seed_repeats_a_script_whose_requests_differ_from_each_other(tiny_model):
    def script():
        return [r.outputs[0].token_ids for r in load(tiny_model, seed=3).generate(["Hi"] * 2, SamplingParams(**HOT))]

    first, second = script()
    assert first != second
    assert script() == [first, second]


def test_a_call_without_parameters_has_the_checkpoints(llm, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    config = {"top_k": 1, "max_new_tokens": 5, "presence_penalty": 0.5, "do_sample": True, "top_p": None}
    (folder / "generation_config.json").write_text(json.dumps(config))
    expected = SamplingParams(top_k=1, max_tokens=5, presence_penalty=0.5)
    configured = load(folder)
    assert configured.get_default_sampling_params() == expected
    assert tokens(configured) == tokens(llm, expected)
    assert load(folder, generation_config="vllm").get_default_sampling_params() == SamplingParams()


def test_chat_prepares_conversations_as_the_server_does(tiny_model, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(
        "{% for m in messages %}[{{ m.content }}{% if 'tool_calls' in m %}"
        "{{ m.tool_calls[0].function.name }}{{ m.tool_calls[0].function.arguments | tojson }}{% endif %}]{% endfor %}"
    )
    llm = load(tiny_model, chat_template=str(template))
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "2", "tool_call_id": "1"},
        {"role": "assistant", "content": "It is", "tool_calls": []},
    ]
    assert llm.chat(messages, continue_final_message=True)[0].prompt == '[Hi][f{"a": 1}][2][It is'


def test_a_chats_grammar_binds_only_the_answer_of_a_reasoning_model(tiny_model):
    pytest.importorskip("llguidance")
    llm = load(tiny_model, reasoning_parser="deepseek_r1")
    params = SamplingParams(temperature=0, structured_outputs=StructuredOutputsParams(choice=["y"]))
    messages = [{"role": "user", "content": "Hi"}]
    assert llm.generate("Hi", params)[0].outputs[0].text == "y"
    (thinking,) = llm.chat(messages, params)[0].outputs
    assert thinking.finish_reason == "length"
    assert "".join(delta.text for delta in llm.stream(llm.chat_prompt(messages), params)) == thinking.text


def test_only_prompts_with_the_same_salt_share_the_cache(llm):
    salts = [{"cache_salt": "a"}, {"cache_salt": "b"}, {}, {"cache_salt": "a"}]
    assert [llm.generate({"prompt": "y" * 40, **salt})[0].num_cached_tokens for salt in salts] == [0, 0, 0, 32]
    with pytest.raises(InvalidArgument, match="cache_salt"):
        llm.generate({"prompt": "y", "cache_salt": 5})


@pytest.mark.parametrize(
    ("stop", "more", "text", "found"),
    [
        ("<s>", {}, "a", True),
        ("<s>", {"include_stop_str_in_output": True}, "a<s>", True),
        ("<s>c", {}, "ab", True),
        ("<s>x", {}, "abc", False),
        ("s>", {}, "abc", False),
        ("ab", {}, "", True),
        ("<s>c", {"skip_special_tokens": False}, "a<s>b", True),
        ("x", {"kept_special_token_ids": [0]}, "a<s>b<s>c", False),
    ],
)
def test_a_stop_string_may_spell_a_special_token_that_the_text_skips(tiny_model, stop, more, text, found):
    tokenizer = Tokenizer(tiny_model)
    stream = TextStream(TextRules(tokenizer, SamplingParams(stop=stop, **more)))
    pieces = [stream.add(token, may_stop=True) for token in tokenizer.encode("a<s>b<s>c", add_special_tokens=False)]
    assert ("".join(pieces) + stream.flush(), stream.stop) == (text, stop if found else None)
