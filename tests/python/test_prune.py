"""Pruning through the command, against the papers' rules stated in PyTorch."""

import shutil
import signal
import subprocess
import sys

import pytest
import torch
import transformers

from checkpoints import edit_json, read_tensors, write_byte_tokenizer, write_model, write_sentencepiece_tokenizer
from halfweight import writing
from halfweight.tokenizer import Tokenizer
from pruning import (
    MAGNITUDE,
    QUICK,
    SMALL,
    TEXT,
    calibrated_masks,
    file_windows,
    keep_best,
    pruned_matrices,
    ria,
    wanda,
)


@pytest.mark.parametrize(("family", "sparsity"), [("llama", 0.5), ("qwen3", 0.75)])
def test_wanda_follows_its_rule(tmp_path, text_file, command, device, family, sparsity):
    source = write_byte_tokenizer(write_model(tmp_path / "source", family, num_hidden_layers=3, shard_size="1MB"))
    output = tmp_path / "output"
    options = ["--method", "wanda", "--sparsity", sparsity, "--calibration", text_file, "--device", device, *QUICK]
    report = command.json("prune", source, output, *options)
    assert (report["matrices"], report["calibration_tokens"], report["device"]) == (21, 8 * 64, device)

    windows = file_windows(text_file, Tokenizer(source), 8, 64)
    masks = calibrated_masks(source, windows, sparsity, read_tensors(output))
    for name, (_, pruned) in pruned_matrices(source, output).items():
        assert ((pruned != 0) == masks[name]).float().mean() >= 0.998, name
        assert ((pruned == 0).sum(dim=1) == int(pruned.shape[1] * sparsity)).all(), name


@pytest.mark.parametrize(("rule", "sparsity"), [(ria, 0.5), (ria, 0.75), (ria, "2:4"), (wanda, "2:4"), (wanda, "3:8")])
def test_ria_and_patterns_follow_their_rules(tiny_model, tmp_path, text_file, command, device, rule, sparsity):
    output = tmp_path / "output"
    options = ["--method", rule.__name__, "--sparsity", sparsity, "--calibration", text_file, "--device", device]
    command.output("prune", tiny_model, output, *options, *QUICK)
    windows = file_windows(text_file, Tokenizer(tiny_model), 8, 64)
    masks = calibrated_masks(tiny_model, windows, sparsity, read_tensors(output), rule)
    for name, (_, pruned) in pruned_matrices(tiny_model, output).items():
        assert ((pruned != 0) == masks[name]).float().mean() >= 0.998, name
        group = pruned.numel() if isinstance(sparsity, float) else int(sparsity.split(":")[1])
        assert torch.equal((pruned != 0).view(-1, group).sum(dim=1), masks[name].view(-1, group).sum(dim=1)), name


@pytest.mark.parametrize("pattern", ["2:4", "1:4", "5:7"])  # No row ends with a whole group of 7.
def test_magnitude_follows_a_pattern(tiny_model, tmp_path, command, pattern):
    command.output("prune", tiny_model, tmp_path / "output", *MAGNITUDE, "--sparsity", pattern)
    for name, (original, pruned) in pruned_matrices(tiny_model, tmp_path / "output").items():
        assert torch.equal(pruned, original * keep_best(original.abs(), pattern)), name


@pytest.mark.parametrize("sparsity", ["4:2", "0:4", "2:0", "2:128", "2:", "half", "50", "nan"])
def test_a_bad_sparsity_is_named(tiny_model, tmp_path, command, sparsity):
    message = command.error("prune", tiny_model, tmp_path / "output", "--sparsity", sparsity)
    assert sparsity in message.partition("sparsity")[2]


def test_magnitude_follows_its_rule(tiny_model, tmp_path, command):
    result = command.run("prune", tiny_model, tmp_path / "output", *MAGNITUDE, "--values", "int8")
    assert "--values int8 has no effect" in result.err
    for name, (original, pruned) in pruned_matrices(tiny_model, tmp_path / "output").items():
        # Stated on the sorted magnitudes, since ties may fall either way.
        expected = original.abs().flatten().sort().values
        expected[: len(expected) // 2] = 0
        assert torch.equal(pruned.abs().flatten().sort().values, expected), name


def test_the_model_can_write_its_own_calibration(tiny_model, tmp_path, command, device):
    first, second = tmp_path / "first", tmp_path / "second"
    for output in (first, second):
        assert "50.0% zeros" in command.output("prune", tiny_model, output, "--device", device, *QUICK)
    torch.testing.assert_close(read_tensors(first), read_tensors(second), rtol=0, atol=0)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        assert (first / name).read_bytes() == (tiny_model / name).read_bytes()


def test_magnitude_says_that_it_does_not_use_a_calibration_file(tiny_model, tmp_path, text_file, command):
    result = command.run("prune", tiny_model, tmp_path / "output", "--calibration", text_file, *MAGNITUDE, *SMALL)
    assert "magnitude pruning does not use the calibration text" in result.err


def test_a_chat_model_is_calibrated_on_its_own_chats_and_prose(tiny_model, tmp_path, command):
    output = tmp_path / "output"
    command.output("prune", tiny_model, output, "--method", "wanda", "--device", "cpu", "--seed", 3, *QUICK)
    written = writing.calibration_text(
        tiny_model, Tokenizer(tiny_model), {"device": "cpu"}, samples=8, window=64, seed=3
    )
    assert {document.kind for document in written} == {"chat", "prose"}
    masks = calibrated_masks(tiny_model, [document.token_ids for document in written], 0.5, read_tensors(output))
    for name, (_, pruned) in pruned_matrices(tiny_model, output).items():
        assert ((pruned != 0) == masks[name]).float().mean() >= 0.998, name


def test_no_text_is_written_for_a_run_that_would_be_refused(tiny_model, tmp_path, command, monkeypatch):
    monkeypatch.delattr(writing, "calibration_text")
    assert "exists" in command.error("prune", tiny_model, tmp_path)
    assert "sparsity" in command.error("prune", tiny_model, tmp_path / "output", "--sparsity", 2)


def test_the_output_has_the_tokenizer_that_was_named_and_no_other(tiny_model, tmp_path, command):
    other, output = write_sentencepiece_tokenizer(tmp_path / "other"), tmp_path / "output"
    (other / "chat_template.jinja").unlink()
    shutil.copy(other / "tokenizer_config.json", other / "generation_config.json")
    command.output("prune", tiny_model, output, *MAGNITUDE, "--tokenizer", other / "tokenizer.json")
    for name, source in {"tokenizer": other, "tokenizer_config": other, "generation_config": tiny_model}.items():
        assert (output / f"{name}.json").read_bytes() == (source / f"{name}.json").read_bytes()
    assert not (output / "chat_template.jinja").exists()


def test_transformers_loads_the_output_of_a_model_with_custom_code(tmp_path, command, monkeypatch):
    source, output = write_model(tmp_path / "source"), tmp_path / "output"
    (source / "configuration_own.py").write_text(
        "import transformers\nclass OwnConfig(transformers.LlamaConfig): pass\n"
    )
    for name in ("modeling_own.py", "tokenization_own.py", "quantization.py", "train.py"):
        (source / name).touch()
    with edit_json(source / "config.json") as config:
        config["auto_map"] = {"AutoConfig": "configuration_own.OwnConfig"}
    command.output("prune", source, output, *MAGNITUDE)
    assert {path.name for path in source.iterdir()} - {path.name for path in output.iterdir()} == {"train.py"}
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    assert type(transformers.AutoConfig.from_pretrained(output, trust_remote_code=True)).__name__ == "OwnConfig"


def test_a_file_that_fills_the_cpus_window_is_taken_on_every_device(tmp_path, text_file, command, device):
    source = write_byte_tokenizer(write_model(tmp_path / "source", max_position_embeddings=4096))
    text_file.write_text("x" * 300)
    options = ["--calibration", text_file, "--device", device, "--no-measure"]
    report = command.json("prune", source, tmp_path / "output", *options)
    assert report["calibration_tokens"] == {"cpu": 256, "cuda": 301}[device]
    assert report["method"] == "admm"
    assert [len(window) for window in file_windows(text_file, Tokenizer(source), 128, 2048, 256)] == [301]


def test_a_byte_order_mark_and_crlf_change_nothing(tiny_model, text_file):
    clean = file_windows(text_file, Tokenizer(tiny_model), 8, 64)
    text_file.write_text(TEXT + "\n\n", encoding="utf-8-sig", newline="\r\n")
    assert file_windows(text_file, Tokenizer(tiny_model), 8, 64) == clean


def test_windows_are_spread_over_a_large_file(tiny_model, text_file):
    text_file.write_text("".join(letter * 20_000 for letter in "abcd"))
    tokenizer = Tokenizer(tiny_model)
    windows = file_windows(text_file, tokenizer, 4, 16)
    assert [len(window) for window in windows] == [16] * 4
    assert [(window[0], tokenizer.decode(window[-1:])) for window in windows] == [(0, letter) for letter in "abcd"]


def test_a_short_file_gives_fewer_windows_and_says_so(tiny_model, tmp_path, text_file, command):
    text_file.write_text("x" * 200)
    result = command.run("prune", tiny_model, tmp_path / "output", "--calibration", text_file, *QUICK)
    assert result.status == 0
    assert "only 3 of 8 windows" in result.err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "too short"),
        (b"Just a line.", "lower --window"),
        (bytes(range(256)) * 20, "not UTF-8 text"),
        (TEXT.encode("utf-16"), "not UTF-8 text"),
        (b"a\0" * 1000, "not UTF-8 text"),
        (None, "No such file"),
    ],
    ids=["empty", "short", "binary", "utf-16", "utf-16-unmarked", "missing"],
)
def test_a_bad_calibration_file_is_refused(tiny_model, tmp_path, command, content, message):
    path = tmp_path / "file"
    if content is not None:
        path.write_bytes(content)
    assert message in command.error("prune", tiny_model, tmp_path / "output", "--calibration", path)
    assert not (tmp_path / "output").exists()


# Runs a command, and does `action` once its first block is pruned.
INTERRUPTED = """
import contextlib, os, resource, signal, sys
from halfweight import cli
def progress(stage, done, total):
    if stage == "Pruning blocks" and done == 1:
        {action}
cli.prune.progress_bars = lambda: contextlib.nullcontext(progress)
sys.exit(cli.run(sys.argv[1:]))
"""


def prune_interrupted(source, output, action):
    before = {path.name: path.read_bytes() for path in source.iterdir()}
    arguments = ["-c", INTERRUPTED.format(action=action), "prune", source, output, "--method", "magnitude"]
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert {path.name: path.read_bytes() for path in source.iterdir()} == before
    return result


def test_a_kill_leaves_nothing_that_loads(tiny_model, tmp_path, command):
    result = prune_interrupted(tiny_model, tmp_path / "output", "os.kill(os.getpid(), signal.SIGKILL)")
    assert result.returncode == -signal.SIGKILL
    (partial,) = tmp_path.iterdir()
    assert partial.name.startswith("output.partial-")
    assert "config.json" in command.error("inspect", partial)
    command.output("prune", tiny_model, tmp_path / "output", *MAGNITUDE)


def test_a_disk_that_fills_up_gets_one_line_and_leaves_nothing(tiny_model, tmp_path):
    result = prune_interrupted(tiny_model, tmp_path / "output", "resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))")
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "cannot write" in line
    assert list(tmp_path.iterdir()) == []


def test_a_checkpoint_without_a_tokenizer_is_pruned(tmp_path, text_file, command):
    source, output = write_model(tmp_path / "source"), tmp_path / "output"
    assert "needs a tokenizer" in command.error("prune", source, output, "--calibration", text_file)
    assert "50.0% zeros" in command.output("prune", source, output, *SMALL)


def test_an_existing_output_is_left_alone(tiny_model, tmp_path, command):
    (tmp_path / "notes.txt").write_text("mine")
    assert "exists" in command.error("prune", tiny_model, tmp_path, *SMALL)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("name", ["", "new/.."])
def test_the_source_as_output_is_refused_with_no_advice_to_remove_it(tiny_model, tmp_path, command, name):
    source = shutil.copytree(tiny_model, tmp_path / "source")
    assert command.error("prune", source, source / name, *MAGNITUDE).endswith("never overwritten; name a new folder")
