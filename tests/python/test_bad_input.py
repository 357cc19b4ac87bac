"""Each bad input gets one line that names its cause, and no text."""

import re
import shutil

import pytest
import torch

import halfweight
from checkpoints import CONTEXT, edit_json, edit_tensors, write_hollow_model, write_model

WEIGHT = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture(params=["generate", "inspect", "prune"])
def refusal(request, command, tmp_path):
    """What each command that opens a checkpoint says about a folder."""
    output = tmp_path / "output"
    rest = {"generate": ["--prompt", "Hi"], "inspect": [], "prune": [output, "--method", "magnitude"]}[request.param]
    yield lambda folder: command.error(request.param, folder, *rest, "--device", "cpu")
    assert not output.exists()


@pytest.mark.parametrize("size", [0, 5, 100, -1])
def test_truncated_weights(folder, refusal, size):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:size])
    assert 'model.safetensors" is truncated' in refusal(folder)


def test_a_missing_shard(tmp_path, refusal):
    folder = write_model(tmp_path / "model", shard_size="1MB")
    shard = min(folder.glob("*.safetensors"))
    shard.unlink()
    assert shard.name in refusal(folder)


def test_a_missing_tensor(folder, refusal):
    with edit_tensors(folder) as tensors:
        del tensors[WEIGHT]
    assert f'{WEIGHT}" is missing' in refusal(folder)


def test_a_weight_that_is_not_finite(folder, refusal):
    with edit_tensors(folder) as tensors:
        tensors[WEIGHT][3, 5] = torch.inf
    assert WEIGHT in refusal(folder)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"intermediate_size": 400}, "has shape"),
        ({"num_hidden_layers": 3}, "model.layers.2"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "mamba"),
        ({"rope_parameters": {"rope_type": "proportional"}}, "proportional"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
    ],
)
def test_a_config_that_does_not_fit_or_is_not_supported(folder, refusal, settings, cause):
    with edit_json(folder / "config.json") as config:
        config.update(settings)
    assert cause in refusal(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_truncated_json_file(folder, command, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:50])
    assert name in command.error("generate", folder, "--prompt", "Hi")


def test_not_a_checkpoint(folder, refusal):
    assert "no folder" in refusal(folder / "absent")
    assert "is a file" in refusal(folder / "config.json")
    assert "config.json" in refusal(folder.parent)


def test_a_prompt_too_long_for_the_context(tiny_model, command, device):
    arguments = ["generate", tiny_model, "--device", device, "--kv-cache-tokens", 512, "--prompt"]
    assert f"has 1001 tokens, but the context holds {CONTEXT}" in command.error(*arguments, "x" * 1000)
    assert "context holds 32" in command.error(*arguments, "x" * 40, "--max-model-len", 32)


def test_a_model_too_large_for_the_memory(tmp_path, command):
    write_hollow_model(tmp_path, hidden_size=2**17, intermediate_size=2**18, num_hidden_layers=5)
    message = command.error("bench", "decode", tmp_path, "--device", "cpu", "--format", "dense")
    assert re.search(r"memory for the model's weights: [\d.]+ GB needed", message)


def test_too_little_memory_to_write_calibration_text(tmp_path, command):
    heads = {"num_attention_heads": 64, "num_key_value_heads": 64}  # A cache of 1 MB a token.
    write_hollow_model(tmp_path, hidden_size=64, num_hidden_layers=64, max_position_embeddings=2**20, **heads)
    message = command.error(
        "prune", tmp_path, tmp_path / "output", "--samples", 1, "--window", 2**20, "--device", "cpu"
    )
    assert re.search(r"B of memory[^;]*; give --calibration FILE", message)


def test_too_little_memory_has_its_own_exception(tiny_model, device):
    with pytest.raises(halfweight.OutOfMemory):
        halfweight.LLM(tiny_model, device=device, kv_cache_tokens=10**9)


def test_a_cache_too_large_for_the_memory(tiny_model, command, device):
    message = command.error("generate", tiny_model, "--prompt", "Hi", "--device", device, "--kv-cache-tokens", 10**9)
    assert "memory" in message
    assert "--kv-cache-tokens" in message


@pytest.mark.gpu
def test_a_partly_occupied_gpu_runs_a_small_model_and_refuses_a_large_one(tiny_model, command):
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA to occupy the GPU")
    free, _ = torch.cuda.mem_get_info()
    occupied = torch.empty(free - 3 * 2**30, dtype=torch.uint8, device="cuda")
    try:
        assert "GPU memory" in command.error("bench", "decode", "--shape", "llama-3.1-8b", "--device", "cuda")
        # The second token comes from the persistent kernel, which takes this model's dense12 tiles.
        options = ["--device", "cuda", "--seed", 0, "--max-tokens", 8]
        assert len(command.json("generate", tiny_model, "--prompt", "Hi", *options)["token_ids"]) > 1
    finally:
        del occupied
        torch.cuda.empty_cache()


@pytest.mark.skipif(halfweight.cuda_available(), reason="needs a machine without a GPU")
def test_asking_for_a_gpu_that_is_not_there(tiny_model, command):
    assert "cpu" in command.error("generate", tiny_model, "--prompt", "Hi", "--device", "cuda")


def test_chat_without_a_template(folder, command):
    (folder / "chat_template.jinja").unlink()
    assert "no chat template" in command.error("chat", folder, "--device", "cpu")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("frobnicate", "frobnicate"),
        ("bench", "command"),
        ("generate MODEL", "--prompt"),
        ("generate MODEL --prompt a --colour", "--colour"),
        ("generate MODEL --prompt a --max-tokens many", "--max-tokens"),
        ("generate MODEL --prompt a --max-tokens 99999999999", "99999999999"),
        ("generate MODEL --prompt a --temperature -1", "temperature"),
        ("generate MODEL --prompt a --device tpu", "tpu"),
        ("generate MODEL --prompt a --max-model-len 100000", "--max-model-len"),
        ("generate MODEL --prompt a --gpu-memory-utilization 90", "at most 1"),
        ("prune MODEL OUT --sparsity 50", "0.5"),
        ("prune MODEL OUT --method best", "wanda"),
        ("prune MODEL OUT --window 100000", "context"),
        ("inspect MODEL --kv-cache-tokens -5", "kv_cache_tokens is -5"),
        ("inspect MODEL --max-model-len 100000", "--max-model-len"),
        ("inspect MODEL --max-model-len 200 --kv-cache-tokens 64", "only 64"),
        ("inspect MODEL --sparsity 0.5", "--shape"),
        ("inspect MODEL --mask 2:4", "--mask goes with --shape"),
        ("inspect --shape opt-30b --mask 2:4 --sparsity 0.7", "2:4 mask is 0.5"),
        ("bench decode", "--shape"),
        ("bench decode --shape llama-9", "llama-3.1-8b"),
        ("bench linear --shape 64x64 --batch 1-4", "1-4"),
        ("bench linear --shape 0x64", "0"),
    ],
)
def test_a_bad_command_line(tiny_model, tmp_path, command, line, cause):
    paths = {"MODEL": tiny_model, "OUT": tmp_path / "output"}
    assert cause in command.error(*(paths.get(word, word) for word in line.split()))
