"""`pack`, `unpack`, and checkpoints that store a pruned matrix in parts."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from torch.nn.utils import prune

from checkpoints import edit_json, edit_tensors, read_tensors, write_byte_tokenizer, write_model
from family_checkpoints import use_bin_weights
from pruning import MAGNITUDE
from the_bar import run

UP = "model.layers.1.mlp.up_proj"


def bits(tensors):
    return {name: (t.dtype, t.shape, t.flatten().view(torch.uint8).numpy().tobytes()) for name, t in tensors.items()}


def is_block_matrix(name, tensor):
    return ".layers." in name and tensor.ndim == 2


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Pruned to 2:4, so that every form can hold it. Some of the weights that are kept are zeros too."""
    folder = write_model(tmp_path_factory.mktemp("plain"))
    write_byte_tokenizer(folder)
    with edit_tensors(folder) as tensors:
        for name, tensor in tensors.items():
            if is_block_matrix(name, tensor):
                groups = tensor.view(-1, 4)
                groups.scatter_(1, groups.abs().argsort(dim=1)[:, :2], 0)
                tensor[3] = 0
    return folder


@pytest.fixture
def source(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "source")


@pytest.fixture
def assert_acts_like_plain(plain, command, tmp_path):
    def check(folder):
        torch.testing.assert_close(run(folder, "cpu", new_tokens=2), run(plain, "cpu", new_tokens=2), rtol=0, atol=0)
        assert command.json("inspect", folder) == command.json("inspect", plain)
        prompt = ("--prompt", "a", "--max-tokens", 4, "--temperature", 0, "--device", "cpu")
        assert command.json("generate", folder, *prompt) == command.json("generate", plain, *prompt)

        command.output("unpack", folder, tmp_path / "unpacked")
        assert bits(load(tmp_path / "unpacked").state_dict()) == bits(read_tensors(plain))
        assert config_of(tmp_path / "unpacked") == config_of(plain)

        options = ("--sparsity", 0.7, "--samples", 2, "--window", 16, "--device", "cpu", "--no-measure")
        command.output("prune", folder, tmp_path / "pruned", *options)
        command.output("prune", plain, tmp_path / "expected", *options)
        assert bits(load(tmp_path / "pruned").state_dict()) == bits(read_tensors(tmp_path / "expected"))

    return check


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_pack_then_unpack_returns_every_bit(command, tmp_path, dtype):
    # Pruning by multiplication leaves -0.0 for each negative weight.
    model = write_model(tmp_path / "model", dtype=dtype, sparsity=0.5, shard_size="500KB")
    write_byte_tokenizer(model)
    (model / "LICENSE").write_text("terms")
    (model / "README.md").write_text("A model card.")
    assert "-0.0" in command.json("pack", model, tmp_path / "packed")["notices"][0]
    command.output("unpack", tmp_path / "packed", tmp_path / "back")
    assert bits(read_tensors(tmp_path / "back")) == bits(read_tensors(model))
    assert bits(load(tmp_path / "back").state_dict()) == bits(read_tensors(model))
    assert config_of(tmp_path / "back") == config_of(model)
    assert {path.name for path in (tmp_path / "back").iterdir()} == {path.name for path in model.iterdir()}

    report = command.json("pack", model, tmp_path / "small", "--drop-negative-zeros")
    assert report["packed_bytes"] < 0.58 * report["dense_bytes"]
    command.output("unpack", tmp_path / "small", tmp_path / "unsigned")
    torch.testing.assert_close(read_tensors(tmp_path / "unsigned"), read_tensors(model), rtol=0, atol=0)


def test_half_the_weights_take_at_most_57_percent(command, tmp_path):
    model = write_model(tmp_path / "model", hidden_size=640, num_attention_heads=10, intermediate_size=1024)
    command.output("prune", model, tmp_path / "pruned", *MAGNITUDE)
    report = command.json("pack", tmp_path / "pruned", tmp_path / "packed")
    dense = sum(t.nbytes for name, t in read_tensors(model).items() if is_block_matrix(name, t))
    parts = sum(t.nbytes for name, t in read_tensors(tmp_path / "packed").items() if not name.endswith(".weight"))
    assert (report["dense_bytes"], report["packed_bytes"]) == (dense, parts)
    assert parts <= 0.57 * dense


def test_a_packed_model_acts_like_the_plain_one(plain, command, tmp_path, assert_acts_like_plain):
    assert command.output("pack", plain, tmp_path / "packed").startswith("Packed 14 matrices to 57")
    assert_acts_like_plain(tmp_path / "packed")


def test_transformers_refuses_a_packed_model_and_says_why(plain, command, tmp_path):
    command.output("pack", plain, tmp_path / "packed")
    with pytest.raises((ImportError, ValueError)):  # Which comes first depends on the version of compressed-tensors.
        load(tmp_path / "packed")
    # Newer versions of that library pass over this section, as if it were not there.
    with edit_json(tmp_path / "packed" / "config.json") as config:
        del config["quantization_config"]
    with pytest.raises(ValueError, match="halfweight unpack"):
        load(tmp_path / "packed")


def test_a_folder_that_the_first_release_packed_still_opens(command, tmp_path):
    packed = Path(__file__).with_name("data") / "first_packed"
    command.output("unpack", packed, tmp_path / "plain")
    for name, tensor in load(tmp_path / "plain").state_dict().items():
        # The folder was packed from these values.
        expected = (torch.arange(tensor.numel()) % 7 - 3).clamp(min=0).view(tensor.shape) / 8
        assert torch.equal(tensor, expected.bfloat16()), name
    results = [run(folder, "cpu", [[2, 3, 4]], new_tokens=2) for folder in (packed, tmp_path / "plain")]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_pack_writes_what_compressed_tensors_wrote(command, tmp_path):
    theirs = Path(__file__).with_name("data") / "library_checkpoints" / "ct-bitmask"
    command.output("unpack", theirs, tmp_path / "plain")
    command.output("pack", tmp_path / "plain", tmp_path / "ours")
    assert bits(read_tensors(tmp_path / "ours")) == bits(safetensors.torch.load_file(theirs / "model.safetensors"))
    sections = [config_of(folder)["quantization_config"]["sparsity_config"] for folder in (theirs, tmp_path / "ours")]
    for key in ("format", "sparsity_structure", "targets", "ignore"):
        assert sections[0][key] == sections[1][key]


def test_the_names_and_config_of_early_compressed_tensors_load(plain, command, tmp_path, assert_acts_like_plain):
    early = tmp_path / "early"
    command.output("pack", plain, early)
    with edit_tensors(early) as tensors:
        for name in [name for name in tensors if not name.endswith(".weight")]:
            tensors[".weight.".join(name.rsplit(".", 1))] = tensors.pop(name)
    with edit_json(early / "config.json") as settings:
        settings["compression_config"] = {"sparsity_config": settings.pop("quantization_config")["sparsity_config"]}
    assert_acts_like_plain(early)


@pytest.mark.parametrize("storage", ["safetensors", "shards", "bin"])
def test_weight_orig_with_weight_mask_loads(source, assert_acts_like_plain, storage):
    model = load(source)
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            kept = module.weight != 0
            module.weight.data[~kept] = -3
            prune.custom_from_mask(module, "weight", kept)
    (source / "model.safetensors").unlink()
    # Shards this small part each mask from its weights.
    model.save_pretrained(source, max_shard_size="180KB" if storage == "shards" else "1GB")
    assert f"{UP}.weight_mask" in read_tensors(source)
    assert_acts_like_plain(use_bin_weights(source, shards=3) if storage == "bin" else source)


@pytest.mark.parametrize("kinds", [torch.nn.Linear, torch.nn.Linear | torch.nn.Embedding], ids=["head", "both"])
def test_a_tied_head_that_was_masked_loads(command, tmp_path, kinds):
    model = load(write_model(tmp_path / "dense", tie_word_embeddings=True))
    modules = {name: module for name, module in model.named_modules() if isinstance(module, kinds)}
    for module in modules.values():
        prune.random_unstructured(module, "weight", 0.5)
    model.save_pretrained(tmp_path / "masked")
    assert "lm_head.weight_orig" not in read_tensors(tmp_path / "masked")

    command.output("prune", tmp_path / "masked", tmp_path / "plain", *MAGNITUDE, "--sparsity", 0)
    loaded = load(tmp_path / "plain")
    for name in (*modules, "model.embed_tokens"):
        assert torch.equal(loaded.get_submodule(name).weight, model.get_submodule(name).weight), name


def test_a_damaged_mask_gets_one_line_and_leaves_no_output(plain, command, tmp_path):
    packed, out = tmp_path / "packed", tmp_path / "out"
    command.output("pack", plain, packed)
    with edit_tensors(packed) as tensors:
        tensors[f"{UP}.bitmask"][7, 2] ^= 1
    for arguments in (
        ("unpack", packed, out),
        ("pack", packed, out),
        ("prune", packed, out, "--method", "magnitude"),
        ("inspect", packed),
        ("generate", packed, "--prompt", "a"),
    ):
        assert f'row 7 of tensor "{UP}.bitmask"' in command.error(*arguments)
    assert list(tmp_path.iterdir()) == [packed]
