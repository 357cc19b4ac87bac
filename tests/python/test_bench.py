"""`tune`, `bench attention`, and the comparisons of `bench linear` and `bench decode`."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from halfweight import LLM, SamplingParams, SyntheticModel
from halfweight.bench.peer_decode import load

SHORT_DECODE = ["--batch", "1,2", "--prompt-tokens", 16, "--new-tokens", 8, "--kv-cache-tokens", 256]


def is_portable(device_name):
    return device_name.endswith(" (portable kernels)") or torch.version.hip is not None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tune"], "nothing to tune on the CPU"),
        (["bench", "attention"], "only the GPU's kernels"),
        (["bench", "attention", "--kv-heads", 3], "a divisor of the 4 heads"),
        (["bench", "attention", "--context", "1k"], "--context is '1k'"),
        (["bench", "step", "--step", "4x@9"], "--step has the part '4x@9'"),
        (["bench", "step", "--step", "0x1"], "the number of requests is 0"),
        (["bench", "step", "--step", "2@511"], "a request's length is 513"),
        (["bench", "linear", "--paths"], "the CPU has no paths"),
        (["bench", "decode", "--without", "dispatch"], "the CPU has no techniques"),
        (["bench", "decode", "--without", "persistent"], "the CPU has no techniques"),
        (["bench", "decode", *SHORT_DECODE, "--top-p", 2], "top_p is 2"),
        (["bench", "decode", "--without", "softmax"], "choose among unified-softmax"),
        (["bench", "decode", "--against", "transformers"], "choose among transformers-eager"),
        (["bench", "decode", "--against", "transformers-compiled"], "needs a GPU"),
        (["bench", "decode", "--plot", "chart.txt"], "ends in .png"),
        (["bench", "decode", "--plot", "no-such-folder/chart.png"], "there is no folder"),
    ],
)
def test_what_cannot_be_done_is_refused(tiny_model, command, cache, arguments, message):
    assert message in command.error(*arguments, tiny_model, "--device", "cpu")
    assert not (cache / "halfweight").exists()


def test_bench_step_times_and_profiles_mixed_steps(tiny_model, command, device):
    arguments = [
        "bench",
        "step",
        tiny_model,
        "--step",
        "3x1@40+20@7,9",
        "--seconds",
        0,
        "--device",
        device,
        "--profile",
    ]
    mixed, prompt = command.json(*arguments)["steps"]
    assert [(step["step"], step["tokens"], step["repeats"]) for step in (mixed, prompt)] == [
        ("3x1@40+20@7", 23, 2),
        ("9", 9, 2),
    ]
    attention = [next(p for p in step["phases"] if p["name"] == "attention") for step in (mixed, prompt)]
    pairs = 3 * 41 + sum(range(8, 28)), sum(range(1, 10))
    assert attention[0]["operations"] / attention[1]["operations"] == pytest.approx(pairs[0] / pairs[1])
    assert attention[0]["floor_microseconds"] / attention[1]["floor_microseconds"] == pytest.approx((3 * 41 + 27) / 9)
    assert sum(phase["operations"] for phase in mixed["phases"]) == pytest.approx(mixed["operations"])
    assert "The phases of 3x1@40+20@7" in command.output(*arguments)


def test_a_missing_package_is_named(tiny_model, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in command.error("bench", "decode", tiny_model, "--plot", "chart.png")


def test_bench_decode_compares_with_transformers_and_plots(tiny_model, command, device, tmp_path):
    arguments = ["bench", "decode", tiny_model, *SHORT_DECODE, "--device", device, "--against", "transformers-eager"]
    peers = command.json(*arguments)["peers"]
    assert [(peer["batch"], peer["steps"], peer["error"]) for peer in peers] == [(1, 7, None), (2, 7, None)]
    assert all(peer["tokens_per_second"] > 0 and peer["first_token_seconds"] > 0 for peer in peers)
    assert command.output(*arguments, "--plot", tmp_path / "chart.svg").count("transformers-eager") == 2
    chart = (tmp_path / "chart.svg").read_text()
    assert all(label in chart for label in ("transformers-eager", "Batch 2", "memory floor"))


def test_bench_decode_profiles_a_step_and_times_sampling(tiny_model, command, device):
    arguments = ["bench", "decode", tiny_model, *SHORT_DECODE, "--device", device, "--profile", "--top-p", 0.9]
    for row in command.json(*arguments, "--logprobs", 2)["batches"]:
        assert row["sampled_step_microseconds"] > 0
        assert [phase["name"] for phase in row["phases"] if phase["layer_microseconds"] is None] == ["head", "sampling"]
        assert [phase["name"] for phase in row["phases"] if phase["floor_microseconds"] == 0] == ["norm", "sampling"]
    output = command.output(*arguments)
    assert [output.count(label) for label in ("top-p 0.9", "gate and up", "total")] == [2, 2, 2]


@pytest.mark.parametrize("shape", ["qwen3-8b:depth=2", "qwen3-8b:ffn=0", "qwen3-8b:ffn=1k", "opt-6.7b:kv_heads=8"])
def test_a_bad_size_of_a_shape_is_refused(command, shape):
    assert shape.split(":")[1] in command.error("inspect", "--shape", shape)


def test_the_sweep_sorts_what_fits_by_its_gap(device, monkeypatch, capfd):
    shape = "llama-2-7b:hidden=128,layers=2,heads=2,kv_heads=1,head_dim=64,ffn=256,vocab=512"
    arguments = f"--shapes {shape} --sparsities 0.5 --batches 1 3 --contexts 40 8192 --max-tokens 8192 --new-tokens 4"
    monkeypatch.setattr(sys, "argv", ["sweep", *arguments.split(), "--device", device, "--profile", "--json"])
    assert runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "sweep.py"))["main"]() == 0
    report = json.loads(capfd.readouterr().out)
    cases = sorted((case["batch"], case["context"], case["sampling"]) for case in report["cases"])
    assert cases == [(1, 40, "greedy"), (1, 40, "top-p"), (3, 40, "greedy"), (3, 40, "top-p")]
    ratios = [case["step_microseconds"] / case["floor_microseconds"] for case in report["cases"]]
    assert ratios == sorted(ratios, reverse=True)
    assert list(report["skipped"].values()) == [1, 1]


def test_a_peer_that_fails_leaves_our_results(tiny_model, command, monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError("out of memory\nand advice")

    monkeypatch.setattr("halfweight.bench.peer_decode.load", too_large)
    result = command.run("bench", "decode", tiny_model, *SHORT_DECODE, "--device=cpu", "--against=transformers-eager")
    assert (result.status, "tokens/s" in result.out) == (0, True)
    assert "transformers-eager could not run a batch of 2: out of memory\n" in result.err


@pytest.mark.parametrize(
    ("shape", "parameters"),
    [
        ("llama-3.1-8b", 8_030_261_248),
        ("llama-3.2-1b", 1_235_814_400),
        ("qwen2.5-7b", 7_615_616_512),
        ("opt-6.7b", 6_658_473_984),
        ("chatglm2-6b", 6_243_584_000),
    ],
)
def test_transformers_gets_a_preset_at_its_published_size(shape, parameters):
    assert load(SyntheticModel(shape), "meta", torch.bfloat16).num_parameters() == parameters


@pytest.mark.gpu
def test_tune_writes_a_table_that_later_runs_follow(command, cache):
    report = command.json("tune", "--shape", "llama-3.2-1b")
    path = Path(report["table"])
    table = json.loads(path.read_text())
    assert path.parent == cache / "halfweight" / "tuning"
    assert (len(table["matrices"]), len(table["attention"])) == (5, 1)
    entries = table["matrices"] | table["attention"]
    for choice in report["choices"]:
        setting = "attention_splits" if choice["setting"] == "wave_items" else choice["setting"]  # The table's name.
        assert entries[choice["subject"]][setting] == choice["tuned"]

    matrix = {"rows": 4096, "columns": 4096, "format": "bitmap16", "dtype": "float16"}
    has_gemv = any(choice["setting"] == "gemv_tokens" for choice in report["choices"])
    table["matrices"]["another"] = matrix | {"gemv_tokens": 2 * has_gemv, "flat_tokens": 4}
    path.write_text(json.dumps(table))
    arguments = ["--shape", "4096x4096", "--format", "bitmap", "--dtype", "float16", "--batch", "2,3,5", "--paths"]
    (timed,) = command.json("bench", "linear", *arguments)["matrices"]
    rows = [(row["path"], len(row["paths"]), row["error"] < 0.01) for row in timed["batches"]]
    few = [("gemv", 3, True), ("flat", 3, True)] if has_gemv else [("flat", 2, True)] * 2
    assert rows == [*few, ("expand", 2, True)]


@pytest.mark.gpu
@pytest.mark.parametrize("prefill", [False, True])
def test_bench_attention_times_each_case_beside_its_peers(command, prefill):
    arguments = ["bench", "attention", "--batch", "1,3", "--context", 1000, "--peers", *["--prefill"] * prefill]
    report = command.json(*arguments)
    cases, unified = report["cases"], not (prefill or is_portable(report["device_name"]))
    assert [(case["size"]["batch"], case["size"]["context"]) for case in cases] == [(1, 1000), (3, 1000)]
    assert cases[0]["operations"] == 4 * 32 * 128 * (500_500 if prefill else 1000)
    for case in cases:
        assert case["microseconds"] > 0
        assert (case["synchronized_microseconds"] is not None) == unified
        assert [peer["name"] for peer in case["peers"]] == ["FlashAttention-2", "cuDNN"]


@pytest.mark.gpu
def test_bench_decode_runs_without_the_techniques(tiny_model, command):
    without = ["--without", "unified-softmax,flat-gemm", "--without", "dispatch,persistent"]
    report = command.json("bench", "decode", tiny_model, *SHORT_DECODE, *without)
    assert report["without"] == ["unified-softmax", "flat-gemm", "dispatch", "persistent"]
    assert report["stats"]["attention_heads"] > report["stats"]["softmax_fallbacks"] == 0


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_real_model_rarely_falls_back(real_model, dtype, capsys):
    llm = LLM(real_model, device="cuda", dtype=dtype, max_model_len=2048, kv_cache_tokens=2048)
    prompt = llm.get_tokenizer().encode((Path(__file__).parents[2] / "LICENSE").read_text())[:1000]
    llm.generate({"prompt_token_ids": prompt}, SamplingParams(max_tokens=301, seed=1, ignore_eos=True))
    stats = llm.stats()
    with capsys.disabled():
        print(f"\n{dtype}: {stats.softmax_fallbacks} fallbacks in {stats.attention_heads} heads")
    config = json.loads((real_model / "config.json").read_text())
    assert len(prompt) == 1000
    assert stats.attention_heads == 300 * config["num_attention_heads"] * config["num_hidden_layers"]
    assert stats.softmax_fallbacks < 0.001 * stats.attention_heads


@pytest.mark.gpu
def test_the_kernels_can_be_chosen_by_name(tiny_model):
    def run(name):
        arguments = [sys.executable, "-m", "halfweight", "bench", "decode", tiny_model, *SHORT_DECODE, "--json"]
        environment = os.environ | {"HALFWEIGHT_GPU_KERNELS": name}
        return subprocess.run(list(map(str, arguments)), env=environment, capture_output=True, text=True, check=False)

    assert is_portable(json.loads(run("portable").stdout)["engine"]["device_name"])
    refused = run("volta")
    assert refused.returncode != 0
    assert "HALFWEIGHT_GPU_KERNELS is 'volta'" in refused.stderr
