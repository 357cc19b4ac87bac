"""Speculative decoding, through each way of switching it on."""

import asyncio
import dataclasses

import pytest

from halfweight import LLM, AsyncLLM, InvalidArgument, SamplingParams

SIZES = {"kv_cache_tokens": 512, "max_num_seqs": 4}


@pytest.fixture(scope="module")
def plain(tiny_model, device):
    return LLM(tiny_model, device=device, **SIZES)


@pytest.fixture(scope="module")
def mostly_a(plain):
    """Draws "a" or "b", so that drafts are common and often wrong."""
    a, b = plain.get_tokenizer().encode("ab")[-2:]
    # At this temperature the model's logits, and so their rounding, count for little beside the biases.
    bias = dict.fromkeys(range(plain.info.vocab_size), -100) | {a: 100, b: -50}
    return SamplingParams(max_tokens=80, temperature=100, top_k=2, seed=3, ignore_eos=True, logprobs=0, logit_bias=bias)


@pytest.mark.parametrize("changes", [{}, {"temperature": 0}, {"n": 2}, {"stop": ["aaaaaaaaa"]}])
def test_the_output_is_that_of_plain_decoding(tiny_model, device, plain, mostly_a, changes):
    llm = LLM(tiny_model, device=device, num_speculative_tokens=7, **SIZES)
    params = dataclasses.replace(mostly_a, **changes)
    (ours,), (expected,) = (each.generate("aaaa", params) for each in (llm, plain))
    for output, reference in zip(ours.outputs, expected.outputs, strict=True):
        assert (output.token_ids, output.text) == (reference.token_ids, reference.text)
        assert output.finish_reason == reference.finish_reason == ("stop" if params.stop else "length")
        assert output.cumulative_logprob == pytest.approx(reference.cumulative_logprob, rel=0.01)
    metrics = llm.metrics()
    assert metrics.drafted_tokens >= metrics.accepted_tokens > 0
    assert metrics.used_pages == plain.metrics().drafted_tokens == 0


def test_served_requests_speculate_unless_they_have_penalties(tiny_model, device, plain, mostly_a):
    async def complete(params):
        (result,) = await (await served.submit("aaaa", params)).collect()
        return result.outputs[0].text

    with AsyncLLM(tiny_model, device=device, num_speculative_tokens=3, **SIZES) as served:
        for penalty in (1.0, 0.0):
            params = dataclasses.replace(mostly_a, presence_penalty=penalty)
            assert asyncio.run(complete(params)) == plain.generate("aaaa", params)[0].outputs[0].text
            assert (served.metrics().drafted_tokens > 0) == (penalty == 0)


def test_the_command_line_takes_the_option(command, tiny_model):
    generate = ["generate", tiny_model, "--prompt", "abcabcabc", "--max-tokens", 9, "--ignore-eos"]
    assert len(command.json(*generate, "--num-speculative-tokens", 7)["token_ids"]) == 9
    assert "from 1 to 7" in command.error(*generate, "--num-speculative-tokens", 8)
    assert "speculation.py" in command.error("bench", "decode", tiny_model, "--num-speculative-tokens", 7)
    with pytest.raises(InvalidArgument, match="num_speculative_tokens is -1"):
        LLM(tiny_model, num_speculative_tokens=-1)
