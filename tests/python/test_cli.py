import os
import pty
import re
import signal
import subprocess
import sys

import pytest

import halfweight
from checkpoints import write_model

SMALL_ENGINE = ["--kv-cache-tokens", 256]
PROGRAM = [sys.executable, "-m", "halfweight"]


def test_generate_streams_what_json_reports(tiny_model, command, device):
    arguments = ["generate", tiny_model, "--prompt", "[bold]Hi", "--seed", 1, "--max-tokens", 40, "--ignore-eos"]
    arguments += ["--device", device, *SMALL_ENGINE]
    report = command.json(*arguments)
    assert list(report) == ["text", "token_ids", "prompt_token_ids", "finish_reason"]
    assert (len(report["prompt_token_ids"]), len(report["token_ids"]), report["finish_reason"]) == (9, 40, "length")
    result = command.run(*arguments)
    assert (result.status, result.out, result.err) == (0, report["text"] + "\n", "")


def test_chat_keeps_the_conversation_until_it_is_cleared(tiny_model, command):
    llm = halfweight.LLM(tiny_model, device="cpu")

    def reply(*contents):
        roles = ["system", "user", "assistant", "user"]
        messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]
        return llm.chat(messages, halfweight.SamplingParams(temperature=0, max_tokens=8))[0].outputs[0].text

    first = reply("Be brief.", "Hi")
    options = ["--system", "Be brief.", "--temperature", 0, "--max-tokens", 8, "--device", "cpu"]
    output = command.output("chat", tiny_model, *options, stdin="Hi\n\nMore\n/clear\nHi\n/exit\nUnread\n")
    assert output == f"{first}\n{reply('Be brief.', 'Hi', first, 'More')}\n{first}\n"


def test_inspect_reports_each_matrix(tmp_path, command):
    write_model(tmp_path, sparsity=0.5)
    report = command.json("inspect", tmp_path)
    down = next(matrix for matrix in report["matrices"] if matrix["name"] == "layers.1.down")
    assert (down["rows"], down["columns"], down["format"], report["dtype"]) == (256, 344, "bitmap12", "bfloat16")
    assert report["blocks"]["sparsity"] == pytest.approx(0.5, abs=0.01)
    assert 7 < report["blocks"]["bits_per_weight"] < 8
    assert re.search(r"layers\.1\.down +256x344 +bitmap12 +(49|50)\.\d%", command.output("inspect", tmp_path))
    assert command.json("inspect", tmp_path, "--format", "dense")["blocks"]["bits_per_weight"] > 12


def test_inspect_shows_the_three_layers(tmp_path, command):
    arguments = ["inspect", write_model(tmp_path, sparsity=0.5), "--format", "three-layer"]
    report = command.json(*arguments)
    assert [matrix["format"] for matrix in report["matrices"][-2:]] == ["three-layer", "dense12"]
    shares = report["blocks"]["three_layer"]
    assert shares["in_place"] + shares["slot_filled"] + shares["residual"] == pytest.approx(1)
    assert shares["slot_filled"] == pytest.approx(0.18, abs=0.01)
    assert re.search(
        rf"all blocks .* {shares['slot_filled']:.2%} +{shares['residual']:.2%}", command.output(*arguments)
    )


@pytest.mark.parametrize(
    ("device", "mask", "codec", "bits"),
    [
        ("cpu", "independent", "three-layer", 9.95),
        pytest.param("cuda", "independent", "three-layer", 9.95, marks=pytest.mark.gpu),
        pytest.param("cuda", "2:4", "two-four", 9.05, marks=pytest.mark.gpu),
    ],
)
def test_bench_linear_generates_a_mask(command, device, mask, codec, bits):
    arguments = ["--shape", "512x1024", "--mask", mask, "--format", "three-layer", "--batch", 3, "--device", device]
    (matrix,) = command.json("bench", "linear", *arguments)["matrices"]
    assert (matrix["format"], matrix["bits_per_weight"]) == (codec, pytest.approx(bits, abs=0.1))
    assert (matrix["residual_share"] > 0) == (mask != "2:4")
    assert matrix["batches"][0]["error"] < 0.01


def test_bench_linear_takes_a_size_or_a_model(tiny_model, command):
    size = ["bench", "linear", "--shape", "512x1024", "--sparsity", 0.7, "--device", "cpu"]
    (matrix,) = command.json(*size, "--batch", "1,3", "--batch", 8)["matrices"]
    assert (matrix["rows"], matrix["columns"]) == (512, 1024)
    assert [row["batch"] for row in matrix["batches"]] == [1, 3, 8]
    assert all(row["microseconds"] > 0 and row["error"] < 0.01 for row in matrix["batches"])
    assert command.output("bench", "linear", tiny_model, "--batch", 1, "--device", "cpu").count("speed-up") == 4


def test_bench_decode_runs_each_batch(tiny_model, command, device):
    arguments = ["bench", "decode", tiny_model, "--batch", "1,2", "--prompt-tokens", 16, "--new-tokens", 8]
    arguments += ["--device", device, *SMALL_ENGINE]
    report = command.json(*arguments)
    assert report["engine"]["device"] == device
    assert [(row["batch"], row["tokens_per_second"] > 0) for row in report["batches"]] == [(1, True), (2, True)]
    assert "tokens/s" in command.output(*arguments)


def test_bench_decode_has_no_notice_about_the_cache_that_it_sizes(tiny_model, command):
    workload = ["--batch", 1, "--prompt-tokens", 16, "--new-tokens", 8]
    result = command.run("bench", "decode", tiny_model, *workload, "--device", "cpu")
    assert (result.status, result.err) == (0, "")


@pytest.mark.parametrize(
    "name",
    [
        *("generate", "chat", "serve", "prune", "eval", "inspect", "tune"),
        *("bench linear", "bench attention", "bench decode", "bench step", "bench serve"),
    ],
)
def test_every_command_has_help_and_the_engine_options(command, name):
    text = command.output(*name.split(), "--help")
    for option in (
        "device",
        "format",
        "values",
        "dtype",
        "tokenizer",
        "max-model-len",
        "kv-cache-tokens",
        "gpu-memory",
    ):
        assert f"--{option}" in text


def test_version(command):
    assert command.output("--version") == f"halfweight {halfweight.__version__}\n"


def test_running_imports_no_heavy_package(tiny_model):
    program = (
        "import sys; from halfweight import cli; status = cli.run(sys.argv[1:]);"
        "sys.exit(status or str({'torch', 'numpy', 'transformers', 'huggingface_hub', 'jinja2'} & set(sys.modules)))"
    )
    arguments = ["generate", tiny_model, "--prompt", "Hi", "--device", "cpu"]
    assert subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True).stderr == b"set()\n"


def test_the_process_reports_an_error_in_one_line(tmp_path):
    result = subprocess.run([*PROGRAM, "generate", tmp_path, "--prompt", "Hi"], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
def test_a_terminal_shows_progress_and_a_signal_leaves_no_output(tiny_model, tmp_path, number):
    ours, theirs = pty.openpty()
    arguments = ["prune", tiny_model, tmp_path / "output", "--samples", "4000", "--window", "250", "--device", "cpu"]
    # In a shell's background job, SIGINT is ignored, and a child inherits that.
    process = subprocess.Popen(["env", "--default-signal=INT", "TERM=xterm", *PROGRAM, *arguments], stderr=theirs)
    os.close(theirs)
    try:
        shown = b""
        while b"%" not in shown:
            shown += os.read(ours, 4096)
        process.send_signal(number)
        assert process.wait(timeout=120) == 128 + number
    finally:
        process.kill()
        os.close(ours)
    assert list(tmp_path.iterdir()) == []
