"""Every family, format and kind of config meets the accuracy bar of the_bar.py."""

import pytest
import torch
import transformers

from checkpoints import edit_json, read_tensors, use_old_spelling, write_model
from the_bar import BF16, FP16, assert_meets_the_bar, distance_ratios, run

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
HIGH_BASE = {"rope_type": "default", "rope_theta": 1e6}

FAMILIES = {
    "llama2": {"family": "llama", "num_key_value_heads": 4},
    "llama3": {"family": "llama", "rope_parameters": LLAMA3, "head_dim": 128, "num_key_value_heads": 1},
    "mistral": {"family": "mistral", "sliding_window": 24},
    "qwen2": {"family": "qwen2", "rope_parameters": HIGH_BASE, "sliding_window": 8, "use_sliding_window": False},
    "qwen3": {"family": "qwen3", "rope_parameters": HIGH_BASE, "head_dim": 128},
}
VARIANTS = {
    "tied": {"tie_word_embeddings": True},
    "sharded": {"shard_size": "500KB"},
    "biases": {"attention_bias": True, "mlp_bias": True, "dtype": FP16},
    "linear-rope": {"rope_parameters": LINEAR},
    "yarn-rope": {"family": "qwen2", "rope_parameters": YARN},
    "head-80": {"hidden_size": 320, "head_dim": 80},
    "head-96": {"hidden_size": 288, "head_dim": 96, "num_attention_heads": 3, "num_key_value_heads": 1},
    "head-100": {"hidden_size": 400, "head_dim": 100, "num_key_value_heads": 4, "dtype": FP16},
    "group-of-7": {"family": "qwen2", "hidden_size": 448, "num_attention_heads": 7, "num_key_value_heads": 1},
    "window-in-one-layer": {"family": "qwen2", "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "very-sparse": {"sparsity": 0.95},
}


@pytest.mark.parametrize("sparsity", [0.0, 0.5], ids=["dense", "pruned"])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_family(tmp_path, device, family, dtype, sparsity):
    write_model(tmp_path, dtype=dtype, sparsity=sparsity, **FAMILIES[family])
    assert_meets_the_bar(tmp_path, dtype, run(tmp_path, device))


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant(tmp_path, device, variant):
    settings = {"dtype": BF16, "sparsity": 0.5} | VARIANTS[variant]
    write_model(tmp_path, **settings)
    assert ("lm_head.weight" not in read_tensors(tmp_path)) == (variant == "tied")
    assert (tmp_path / "model.safetensors.index.json").exists() == (variant == "sharded")
    assert_meets_the_bar(tmp_path, settings["dtype"], run(tmp_path, device))


@pytest.mark.parametrize(
    ("weight_format", "sparsity"), [("bitmap", 0.0), ("dense", 0.5), ("three-layer", 0.5), ("three-layer", 0.3)]
)
def test_forced_format(tmp_path, device, weight_format, sparsity):
    write_model(tmp_path, sparsity=sparsity)
    assert_meets_the_bar(tmp_path, BF16, run(tmp_path, device, format=weight_format))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bf16", "fp16"])
def test_two_four(tmp_path, device, command, dtype):
    pruned = tmp_path / "pruned"
    write_model(tmp_path / "dense", dtype=dtype)
    command.output("prune", tmp_path / "dense", pruned, "--method", "magnitude", "--sparsity", "2:4", "--no-measure")
    formats = {
        matrix["format"] for matrix in command.json("inspect", pruned, "--format", "three-layer")["matrices"][1:-1]
    }
    assert formats == {"two-four"}
    assert_meets_the_bar(pruned, dtype, run(pruned, device, format="three-layer"))


def test_float32_runs_in_bfloat16_and_says_so(tmp_path, device, caplog):
    write_model(tmp_path, dtype=torch.float32)
    assert_meets_the_bar(tmp_path, BF16, run(tmp_path, device))
    assert "bfloat16" in caplog.text


@pytest.mark.parametrize(
    ("rope", "type_key"), [(HIGH_BASE, "type"), (LINEAR, "type"), (LLAMA3, "rope_type"), (YARN, "type")]
)
def test_both_config_spellings_give_the_same_logits(tmp_path, rope, type_key):
    write_model(tmp_path, rope_parameters=rope)
    new = run(tmp_path, "cpu")
    use_old_spelling(tmp_path, type_key)
    torch.testing.assert_close(run(tmp_path, "cpu"), new, rtol=0, atol=0)


def test_the_bar_notices_a_window_that_is_off_by_one(tmp_path):
    write_model(tmp_path, **FAMILIES["mistral"])
    runs = run(tmp_path, "cpu")
    with edit_json(tmp_path / "config.json") as config:
        config["sliding_window"] += 1
    assert distance_ratios(tmp_path, BF16, runs).max() > 4


@pytest.mark.parametrize("pruned", [False, True], ids=["dense", "pruned"])
def test_real_model(real_model, tmp_path, device, command, pruned):
    folder = real_model
    if pruned:
        folder = tmp_path / "pruned"
        options = ["--method", "wanda", "--samples", 4, "--window", 48, "--no-measure", "--device", device]
        report = command.json("prune", real_model, folder, *options)
        assert report["zeros"] / report["weights"] == pytest.approx(0.5, abs=1e-3)
    prompt = transformers.AutoTokenizer.from_pretrained(folder).encode("The river rises in the hills north of the")
    assert_meets_the_bar(folder, BF16, run(folder, device, [prompt], new_tokens=10))
