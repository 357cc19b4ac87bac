import concurrent.futures
import dataclasses
import math
import shutil
import subprocess
import sys

import pytest
import torch

from checkpoints import CONTEXT, VOCAB_SIZE, edit_json, edit_tensors, write_model, write_sentencepiece_tokenizer
from halfweight import LLM, GenerationError, InvalidArgument, SamplingParams, SyntheticModel
from halfweight.engine.start_order import Job, start_order

GREEDY = SamplingParams(max_tokens=24, temperature=0, ignore_eos=True)
SAMPLED = SamplingParams(max_tokens=48, temperature=2, seed=5, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny_model, device):
    return LLM(tiny_model, device=device, kv_cache_tokens=1024, max_num_seqs=8)


def complete(llm, params, prompt="Once upon", **changes):
    return llm.generate(prompt, dataclasses.replace(params, **changes))[0].outputs[0]


def test_results_have_vllms_shapes(llm):
    params = dataclasses.replace(GREEDY, logprobs=2, prompt_logprobs=1)
    first, second = llm.generate(["Once upon", {"prompt_token_ids": [5, 6, 7]}], params)
    tokenizer = llm.get_tokenizer()
    assert (first.prompt, first.prompt_token_ids) == ("Once upon", tokenizer.encode("Once upon"))
    assert (second.prompt, second.prompt_token_ids, second.finished) == (None, [5, 6, 7], True)
    assert first.request_id != second.request_id

    assert second.prompt_logprobs[0] is None
    for token, position in zip([6, 7], second.prompt_logprobs[1:], strict=True):
        assert position[token].logprob < 0
        assert {entry.rank for entry in position.values()} == {1, position[token].rank}

    (output,) = first.outputs
    assert (output.index, output.finish_reason, output.stop_reason, len(output.token_ids)) == (0, "length", None, 24)
    assert output.text == tokenizer.decode(output.token_ids, skip_special_tokens=True)
    chosen = [position[token] for token, position in zip(output.token_ids, output.logprobs, strict=True)]
    assert output.cumulative_logprob == pytest.approx(sum(entry.logprob for entry in chosen))
    assert [entry.decoded_token for entry in chosen] == [tokenizer.decode([token]) for token in output.token_ids]


def test_the_whole_vocabulary_sums_to_one(llm):
    (position,) = complete(llm, GREEDY, max_tokens=1, logprobs=-1).logprobs
    assert sorted(position) == list(range(VOCAB_SIZE))
    assert sum(math.exp(entry.logprob) for entry in position.values()) == pytest.approx(1, abs=1e-4)


def test_a_seed_repeats_and_each_of_n_differs(llm):
    params = dataclasses.replace(SAMPLED, n=3, prompt_logprobs=0)
    (result,) = llm.generate("Hi", params)
    assert [output.index for output in result.outputs] == [0, 1, 2]
    assert len({tuple(output.token_ids) for output in result.outputs}) == 3
    assert len(result.prompt_logprobs) == len(result.prompt_token_ids)
    assert llm.generate("Hi", params)[0].outputs == result.outputs


def test_each_prompt_can_have_its_own_parameters(llm):
    results = llm.generate(["a", "b"], [dataclasses.replace(GREEDY, max_tokens=count) for count in (7, 2)])
    assert [len(result.outputs[0].token_ids) for result in results] == [7, 2]
    with pytest.raises(InvalidArgument, match="2 prompts and 1 sampling_params"):
        llm.generate(["a", "b"], [GREEDY])
    assert llm.generate([]) == []


def test_a_late_long_output_starts_early_and_results_keep_their_order(llm):
    prompts = [{"prompt_token_ids": [10 + number] * 3} for number in range(41)]
    params = [dataclasses.replace(SAMPLED, max_tokens=count, n=2) for count in [4] * 40 + [60]]
    before = llm.metrics().steps
    results = llm.generate(prompts, params)
    # In the order given, it would take 100 steps. A GPU frees each slot a step later than the CPU does.
    assert 60 <= llm.metrics().steps - before < 70
    for result, prompt, own in zip(results, prompts, params, strict=True):
        assert result.prompt_token_ids == prompt["prompt_token_ids"]
        assert [len(output.token_ids) for output in result.outputs] == [own.max_tokens] * 2


def test_the_start_order_moves_only_what_would_end_late_and_keeps_shared_prefixes_together():
    def questions(document, *limits):
        return [Job([1] * 500 + [document] * 50 + [number], limit) for number, limit in enumerate(limits)]

    jobs = [job for document in range(10, 20) for job in questions(document, 10, 20)] + questions(20, 10, 100)
    order = start_order(jobs, slots=1, cache_tokens=10_000)
    assert order == [*range(18), 20, 21, 18, 19]
    assert start_order([job._replace(max_tokens=5) for job in jobs], 1, 10_000) == list(range(22))


def test_a_refused_mask_fails_only_its_own_request(llm):
    failure = InvalidArgument("the grammar failed")
    errors = llm._processor.allow([(-1, b"\1"), (-2, b"\0"), (-3, failure), (-4, b"\1"), (-5, b"")])
    assert [request for request, _ in errors] == [-3, -2, -5]


@pytest.mark.parametrize("filters", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}])
def test_the_narrowest_filters_are_greedy(llm, filters):
    assert complete(llm, SAMPLED, **filters).token_ids == complete(llm, SAMPLED, temperature=0).token_ids


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_penalties_reduce_repetition(llm, penalty):
    plain, penalized = (complete(llm, GREEDY, max_tokens=100, **changes) for changes in ({}, {penalty: 2.0}))
    assert len(set(penalized.token_ids)) > len(set(plain.token_ids))


def test_ids_past_the_tokenizer_are_never_sampled(llm):
    output = complete(llm, SAMPLED, temperature=50, max_tokens=200)
    assert max(output.token_ids) < llm.get_tokenizer().token_count < VOCAB_SIZE


def test_without_max_tokens_the_context_fills(llm):
    output = complete(llm, GREEDY, {"prompt_token_ids": [5] * (CONTEXT - 30)}, max_tokens=None)
    assert (len(output.token_ids), output.finish_reason) == (30, "length")


def test_a_stop_token_is_in_the_ids_but_not_the_text(llm):
    tokens = complete(llm, SAMPLED).token_ids
    end = tokens.index(tokens[10])
    output = complete(llm, SAMPLED, stop_token_ids=[tokens[end]])
    assert (output.token_ids, output.finish_reason, output.stop_reason) == (tokens[: end + 1], "stop", tokens[end])
    assert output.text == llm.get_tokenizer().decode(tokens[:end], skip_special_tokens=True)


@pytest.mark.parametrize("include", [False, True])
def test_a_stop_string_cuts_the_text_and_the_stream(llm, include):
    whole = complete(llm, SAMPLED)
    stop = whole.text[12:15]
    pieces = []
    params = dataclasses.replace(SAMPLED, stop=["absent", stop], include_stop_str_in_output=include)
    output = llm.generate("Once upon", params, on_text=lambda _, __, text: pieces.append(text))[0].outputs[0]
    assert output.text == "".join(pieces) == whole.text.partition(stop)[0] + stop * include
    assert (output.finish_reason, output.stop_reason) == ("stop", stop)
    assert len(output.token_ids) < len(whole.token_ids)


def test_an_interrupted_call_leaves_nothing_behind(llm):
    def interrupt(*_):
        raise KeyboardInterrupt

    expected = complete(llm, GREEDY)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a"] * 20, SAMPLED, on_text=interrupt)
    assert complete(llm, GREEDY) == expected


def test_a_call_from_on_text_is_refused(llm):
    with pytest.raises(InvalidArgument, match="from its own on_text"):
        llm.generate("a", SAMPLED, on_text=lambda *_: llm.generate("b"))
    assert complete(llm, GREEDY).finish_reason == "length"


def test_a_forked_child_generates_after_its_parent(tiny_model):
    program = """
import multiprocessing, os, sys
os.environ["OMP_NUM_THREADS"] = "2"
from halfweight import LLM, SamplingParams
llm = LLM(sys.argv[1], device="cpu")
def tokens():
    return llm.generate("Once upon", SamplingParams(temperature=0))[0].outputs[0].token_ids
before = tokens()
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(tokens).get(timeout=120) == before == tokens()
"""
    subprocess.run([sys.executable, "-c", program, tiny_model], check=True)


def test_threads_take_turns(llm):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda _: complete(llm, GREEDY), range(8)))
    assert outputs == [complete(llm, GREEDY)] * 8


@pytest.mark.parametrize(
    ("prompt", "changes", "message"),
    [
        ({"prompt_token_ids": [-1]}, {}, "-1"),
        ({"prompt_token_ids": [VOCAB_SIZE]}, {}, str(VOCAB_SIZE)),
        ({"prompt_token_ids": [2**40]}, {}, str(2**40)),
        ({"prompt_token_ids": [1.5]}, {}, "integers"),
        ({"prompt_token_ids": []}, {}, "empty"),
        ({"tokens": [1]}, {}, "not a prompt"),
        ("a\udc80", {}, "not valid Unicode"),
        ("a" * CONTEXT, {}, "context"),
        ("a", {"stop_token_ids": [VOCAB_SIZE]}, "stop_token_ids"),
        ("a", {"max_tokens": 0}, "max_tokens"),
        ("a", {"max_tokens": 2**40}, "max_tokens"),
        ("a", {"temperature": math.nan}, "temperature"),
        ("a", {"temperature": "hot"}, "temperature"),
        ("a", {"n": 0}, "n is 0"),
        ("a", {"stop": [""]}, "stop"),
    ],
    ids=lambda value: ascii(value)[:32],
)
def test_a_bad_request_is_refused_and_the_model_goes_on(llm, prompt, changes, message):
    with pytest.raises(InvalidArgument, match=message):
        llm.generate(["good", prompt], [GREEDY, dataclasses.replace(GREEDY, **changes)])
    assert complete(llm, GREEDY).finish_reason == "length"


@pytest.mark.parametrize("bad", [{"tokens": [1]}, {"prompt_token_ids": [VOCAB_SIZE]}])
def test_a_bad_prompt_in_a_batch_is_named(llm, bad):
    with pytest.raises(InvalidArgument, match=r"^prompt 1: "):
        llm.generate(["a", bad, "b"])
    with pytest.raises(InvalidArgument, match=r"^prompt 1: "):
        llm.chat([[{"role": "user", "content": "a"}], [bad]])
    with pytest.raises(InvalidArgument, match=r"^(?!prompt 0)"):
        llm.generate(bad)


def test_a_dictionary_in_the_wrong_place_is_refused(llm):
    with pytest.raises(InvalidArgument, match="give a list"):
        llm.chat({"role": "user", "content": "Hi"})
    for params in ({"max_tokens": 1}, [{"max_tokens": 1}]):
        with pytest.raises(InvalidArgument, match="give SamplingParams"):
            llm.generate("a", params)


def test_chat_takes_one_conversation_or_many(llm):
    conversations = [[{"role": "user", "content": content}] for content in ("Hi", [{"type": "text", "text": "Yo"}])]
    assert llm.chat(conversations[0], GREEDY)[0].prompt == "<s>user: Hi</s>assistant:"
    second = llm.chat(conversations, GREEDY)[1]
    assert second.prompt == "<s>user: Yo</s>assistant:"
    assert second.prompt_token_ids.count(0) == 1


def test_an_overflow_fails_its_request_alone(tmp_path, device):
    write_model(tmp_path, dtype=torch.float16)
    with edit_tensors(tmp_path) as tensors:  # Only token 7 has anything in channel 0, which these weights blow up.
        tensors["model.embed_tokens.weight"][:, 0] = 0
        tensors["model.embed_tokens.weight"][7, 0] = 100
        tensors["model.layers.0.self_attn.v_proj.weight"][:, 0] = 60000
    llm = LLM(tmp_path, device=device, kv_cache_tokens=256, max_num_seqs=2)
    with pytest.raises(GenerationError, match=r"prompt 1: .*float16") as failure:
        llm.generate([{"prompt_token_ids": [5, 6]}, {"prompt_token_ids": [5, 7]}], SamplingParams(max_tokens=1))
    good, bad = (result.outputs[0] for result in failure.value.outputs)
    assert (len(good.token_ids), bad.token_ids, bad.finish_reason) == (1, [], "error")


def test_a_checkpoint_without_a_tokenizer_takes_ids_or_another_tokenizer(tmp_path):
    model = write_model(tmp_path / "model")
    llm = LLM(model, device="cpu")
    output = complete(llm, GREEDY, {"prompt_token_ids": [1, 2, 3]}, logprobs=0)
    assert (output.text, len(output.token_ids)) == ("", 24)
    with pytest.raises(InvalidArgument, match="tokenizer"):
        llm.generate("text")
    assert complete(LLM(model, device="cpu", tokenizer=write_sentencepiece_tokenizer(tmp_path)), GREEDY).text


def test_the_tokenizers_end_of_text_stops_even_if_the_config_omits_it(tiny_model, tmp_path):
    tokenizer = LLM(tiny_model, device="cpu").get_tokenizer()
    tokens = complete(LLM(tiny_model, device="cpu"), SAMPLED).token_ids
    end = next(i for i, token in enumerate(tokens) if tokenizer.decode([token]).isalnum())
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    with edit_json(folder / "tokenizer_config.json") as config:
        config["eos_token"] = tokenizer.decode([tokens[end]])
    output = complete(LLM(folder, device="cpu"), SAMPLED, ignore_eos=False)
    assert (output.token_ids, output.finish_reason, output.stop_reason) == (tokens[: end + 1], "stop", None)


def test_bad_options_name_the_choices(tiny_model):
    with pytest.raises(InvalidArgument, match="auto, cpu, cuda"):
        LLM(tiny_model, device="tpu")
    with pytest.raises(InvalidArgument, match=r"llama-3\.1-8b"):
        LLM(SyntheticModel("llama-9"))


def test_a_synthetic_shape_runs(device):
    llm = LLM(SyntheticModel("llama-3.2-1b", sparsity=0.9), device=device, kv_cache_tokens=64, max_num_seqs=1)
    assert llm.info.step_weight_bytes < llm.info.dense_step_weight_bytes / 2
    assert len(complete(llm, GREEDY, {"prompt_token_ids": [1, 128_255]}, max_tokens=2).token_ids) == 2


def test_the_real_model_answers(real_model, device):
    llm = LLM(real_model, device=device, kv_cache_tokens=256, max_num_seqs=1)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    (output,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=128))[0].outputs
    assert "Paris" in output.text
    assert output.finish_reason == "stop"
    assert "<|im_end|>" not in output.text
