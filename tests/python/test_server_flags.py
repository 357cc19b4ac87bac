"""Command lines that were written for `vllm serve`."""

import pytest

from halfweight.cli.vllm_flags import translate


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "a_b --dtype half --max_model_len=32k -tp 1 --max_num_seqs=4",
            "a_b --dtype float16 --max-model-len 32000 --max-num-seqs=4",
        ),
        ("--model m --max-model-len auto --max-num-batched-tokens 2K", "m --max-num-batched-tokens 2048"),
        ("m --served-model-name a b -dp 2", "m --served-model-name a --served-model-name b --replicas 2"),
        ("m --api-key a b_c --port 1", "m --api-key a --api-key b_c --port 1"),
        ("--model=m --api_key=a b", "m --api-key a --api-key b"),
        ('m --speculative-config {"method":"ngram","num_speculative_tokens":3}', "m --num-speculative-tokens 3"),
        (
            "m --trust-remote-code --swap-space 0 --load-format auto --data-parallel-size 1",
            "m",
        ),
        ("m --no-enable-chunked-prefill --no-enable-log-requests", "m"),
        ("m -q fp8", "m --values fp8 --activations fp8"),
        ("m --activations exact -q fp8", "m --activations exact --values fp8"),
        ("m --kv-cache-dtype fp8_e4m3 --calculate-kv-scales", "m --kv-cache-dtype fp8"),
        ("m -q gptq --values=int8", "m --values int8"),
        ("--served-model-name a m", None),
        ("--api-key --a_b --tokenizer=a_b -- --seed", None),
    ],
)
def test_a_command_line_is_translated(theirs, ours):
    assert translate(theirs.split())[0] == (ours or theirs).split()


@pytest.mark.parametrize("options", ["-q fp8 --values int8", "--values=int8 --quantization=fp8"])
def test_two_ways_to_round_the_weights_are_refused(command, options):
    assert "quantization is fp8, but values is int8" in command.error("serve", "./missing", *options.split())


def test_options_without_effect_are_named(command):
    result = command.run("serve", "./missing", "--port", 0, "--enforce-eager", "--swap-space", 4, "--dtype", "half")
    note, error = result.err.splitlines()
    assert note.endswith("no effect here: --enforce-eager, --swap-space")
    assert "no folder" in error


@pytest.mark.parametrize("option", ["--tensor-parallel-size=2", "--kv-cache-dtype=fp8_e5m2", "--quantization=gguf"])
def test_an_option_that_cannot_be_honoured_is_refused(command, option):
    assert option.partition("=")[0] in command.error("serve", "./missing", "--port", 0, option)
