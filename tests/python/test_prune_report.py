"""What `prune` and `inspect --plot` say about a pruned model."""

import shutil

import pytest

from checkpoints import edit_tensors, read_tensors, write_hollow_model, write_model
from halfweight import _native
from halfweight.calibration import cut_windows
from halfweight.tokenizer import Tokenizer
from pruning import SMALL, TEXT, reference_perplexity


def test_perplexity_is_measured_on_text_held_out_from_the_file(tiny_model, tmp_path, command, device):
    path, output = tmp_path / "text.txt", tmp_path / "output"
    path.write_text(TEXT * 8, encoding="utf-8")
    report = command.json("prune", tiny_model, output, "--calibration", path, "--device", device, *SMALL)
    samples, window = {"cpu": (8, 128), "cuda": (16, 256)}[device]
    windows = cut_windows(path, Tokenizer(tiny_model), 8, 64, held_out=(samples, window)).held_out
    assert report["held_out_tokens"] == samples * (window - 1)
    # On random weights and so few different tokens, bfloat16 rounding alone comes to 0.5%.
    assert report["perplexity_before"] == pytest.approx(reference_perplexity(tiny_model, windows), rel=0.01)
    assert report["perplexity_after"] == pytest.approx(reference_perplexity(output, windows), rel=0.01)


@pytest.mark.parametrize(("length", "held"), [(40, 0), (48, 0), (56, 4), (90, 4)])
def test_held_out_text_is_never_calibration_text(tiny_model, tmp_path, length, held):
    path, tokenizer = tmp_path / "text.txt", Tokenizer(tiny_model)
    path.write_text(bytes(range(33, 33 + length)).decode())  # No token repeats.
    windows = cut_windows(path, tokenizer, 4, 11, held_out=(4, 5))
    assert windows.calibration == cut_windows(path, tokenizer, 4, 11).calibration
    assert [len(window) for window in windows.held_out] == [5] * held
    tokens = [token for window in windows.calibration + windows.held_out for token in window[1:]]
    assert len(set(tokens)) == len(tokens)


def test_a_small_calibration_from_a_large_file_leaves_text_to_hold_out(tiny_model, tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(TEXT * 50, encoding="utf-8")
    assert len(cut_windows(path, Tokenizer(tiny_model), 2, 16, held_out=(8, 128)).held_out) == 8


@pytest.mark.parametrize(("sparsity", "hurt"), [(0.05, False), (0.9, True)])
def test_a_badly_hurt_model_gets_a_warning(tiny_model, tmp_path, command, device, sparsity, hurt):
    result = command.run("prune", tiny_model, tmp_path / "output", "--sparsity", sparsity, "--device", device, *SMALL)
    assert result.status == 0
    assert "tokens that the source model wrote" in result.out
    assert ("warning: the model is badly hurt" in result.err) == hurt


def test_measuring_can_be_skipped(tiny_model, tmp_path, command):
    assert "Perplexity" not in command.output("prune", tiny_model, tmp_path / "output", "--no-measure", *SMALL)


def test_a_model_too_large_to_load_is_not_measured(tmp_path, device):
    write_hollow_model(tmp_path, hidden_size=2**17, intermediate_size=2**18, num_hidden_layers=5)
    options = _native.PruneOptions()
    options.device = _native.Device[device]
    quality = _native.measure_pruning(tmp_path, tmp_path, options, lambda *_: None)
    assert quality.perplexity_before is None
    assert ("memory" if device == "cpu" else "at most 16384") in quality.not_measured


def test_pruning_succeeds_where_measuring_fails(tmp_path, command):
    source, output = write_model(tmp_path / "source"), tmp_path / "output"
    with edit_tensors(source) as tensors:
        tensors["lm_head.weight"].fill_(3e38)  # The logits overflow.
    result = command.run("prune", source, output, "--method", "magnitude")
    assert result.status == 0
    assert "its perplexity was not measured" in result.err
    assert "Perplexity" not in result.out
    assert read_tensors(output).keys() == tensors.keys()


def test_inspect_plots_each_matrix_of_a_block(tiny_model, tmp_path, command):
    folder, path = shutil.copytree(tiny_model, tmp_path / r"$\frac$"), tmp_path / "chart.svg"
    report = command.json("inspect", folder, "--plot", path)
    bits = f"all blocks: {report['blocks']['bits_per_weight']:.2f}"
    assert all(label in path.read_text() for label in ("qkv", "attention_out", "gate_up", "down", bits, folder.name))
    assert "ends in .png" in command.error("inspect", tiny_model, "--plot", "chart.txt")
