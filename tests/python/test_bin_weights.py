"""`.bin` checkpoints, and the converted copies that stand in for them."""

import json
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from checkpoints import edit_json, read_tensors
from family_checkpoints import use_bin_weights, write_opt
from halfweight import Error, _native, hub
from halfweight.hub import bin_weights
from the_bar import run


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_opt(tmp_path_factory.mktemp("opt"))


@pytest.fixture
def source(original, tmp_path):
    return shutil.copytree(original, tmp_path / "source")


def cached_weights(cache):
    return list(cache.rglob("*.safetensors"))


def assert_same_tensors(folder, expected):
    torch.testing.assert_close(read_tensors(folder), expected, rtol=0, atol=0)


@pytest.mark.parametrize("shards", [1, 3])
def test_the_logits_are_those_of_safetensors(original, source, shards):
    before = sorted(use_bin_weights(source, shards=shards).iterdir())
    torch.testing.assert_close(run(source, "cpu", new_tokens=2), run(original, "cpu", new_tokens=2), rtol=0, atol=0)
    assert sorted(source.iterdir()) == before


@pytest.mark.parametrize("shards", [1, 3])
def test_a_copy_that_lost_a_file_is_made_again(original, source, shards):
    next(hub.model_folder(use_bin_weights(source, shards=shards)).glob("*.safetensors")).unlink()
    assert_same_tensors(hub.model_folder(source), read_tensors(original))


def test_an_index_without_its_safetensors_does_not_hide_the_bin_weights(original, source):
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (use_bin_weights(source) / "model.safetensors.index.json").write_text(json.dumps(index))
    torch.testing.assert_close(run(source, "cpu", new_tokens=2), run(original, "cpu", new_tokens=2), rtol=0, atol=0)


def test_shared_storage_views_and_parameters_keep_their_values(source):
    base = torch.arange(24.0).reshape(4, 6).bfloat16()
    tensors = {"a": base, "tied": base, "turned": base.T, "column": base[:, 1], "one": base[2:3, 4], "none": base[:0]}
    tensors |= {"parameter": torch.nn.Parameter(base.float()), "count": torch.tensor(7)}
    torch.save(tensors, use_bin_weights(source) / "pytorch_model.bin")
    assert_same_tensors(hub.model_folder(source), tensors)


def test_safetensors_win(source, cache):
    (source / "pytorch_model.bin").write_text("not read")
    assert hub.model_folder(source) == source
    assert not cached_weights(cache)


def test_the_copy_is_reused_without_torch_and_follows_the_other_files(source, monkeypatch):
    copy = hub.model_folder(use_bin_weights(source))
    monkeypatch.setitem(sys.modules, "torch", None)
    with edit_json(source / "config.json") as config:
        config["eos_token_id"] = 5
    (source / "generation_config.json").rename(source / "tokenizer_config.json")
    assert hub.model_folder(source) == copy
    assert json.loads((copy / "config.json").read_text())["eos_token_id"] == 5
    assert {path.name for path in copy.iterdir()} == {"config.json", "tokenizer_config.json", "model.safetensors"}


def test_changed_weights_replace_the_copy_even_at_the_same_size_and_time(source, cache):
    path = use_bin_weights(source) / "pytorch_model.bin"
    hub.model_folder(source)
    before = path.stat()
    changed = {name: -tensor for name, tensor in torch.load(path).items()}
    torch.save(changed, path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert_same_tensors(hub.model_folder(source), changed)
    assert len(cached_weights(cache)) == 1


def test_weights_that_change_during_the_conversion_are_not_kept(source, cache, monkeypatch):
    load = torch.load

    def load_and_change(path, **options):
        content = load(path, **options)
        os.utime(path, (0, 0))
        return content

    monkeypatch.setattr(torch, "load", load_and_change)
    with pytest.raises(Error, match="changed while"):
        hub.model_folder(use_bin_weights(source))
    assert not cached_weights(cache)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_file_that_is_cut_short_during_the_conversion_is_named(source, cache, monkeypatch, transposed):
    weights = torch.ones(512, 512)
    torch.save({"a": weights.T if transposed else weights}, use_bin_weights(source) / "pytorch_model.bin")
    start_file = _native.SafetensorsWriter

    def cut_and_start(*arguments):
        os.truncate(source / "pytorch_model.bin", 100)
        return start_file(*arguments)

    monkeypatch.setattr(_native, "SafetensorsWriter", cut_and_start)
    with pytest.raises(Error, match=f"{source} were cut short"):
        hub.model_folder(source)
    assert not cached_weights(cache)


def test_sigterm_during_the_conversion_leaves_nothing(source, cache, monkeypatch):
    convert = bin_weights.convert_file

    def convert_and_terminate(*arguments):
        convert(*arguments)
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(bin_weights, "convert_file", convert_and_terminate)
    previous = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit, match="143"):
            hub.model_folder(use_bin_weights(source))
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert not cached_weights(cache)


def test_using_a_whole_copy_writes_nothing(source, cache):
    copy = hub.model_folder(use_bin_weights(source))
    (copy.parent / "lock").unlink()
    # As when a container image is unpacked: the same bytes and modification time, in another inode.
    shutil.copy2(source / "pytorch_model.bin", source / "new").replace(source / "pytorch_model.bin")

    def state():
        return {path: path.lstat().st_mtime_ns for path in cache.rglob("*")}

    before = state()
    assert hub.model_folder(source) == copy
    assert state() == before


def test_what_a_killed_conversion_leaves_is_not_used(original, source, cache):
    copy = hub.model_folder(use_bin_weights(source))
    os.truncate(copy.rename(copy.with_name("partial")) / "model.safetensors", 100)
    assert_same_tensors(hub.model_folder(source), read_tensors(original))
    assert len(cached_weights(cache)) == 1


def test_callers_at_the_same_time_share_one_copy(original, source):
    with ThreadPoolExecutor(3) as pool:
        (copy,) = set(pool.map(hub.model_folder, [use_bin_weights(source, shards=2)] * 3))
    assert_same_tensors(copy, read_tensors(original))


def test_the_copy_of_a_source_that_is_gone_is_removed(source, cache):
    hub.model_folder(use_bin_weights(source))
    copy = hub.model_folder(source.rename(source.with_name("moved")))
    assert cached_weights(cache) == [copy / "model.safetensors"]


def test_code_in_the_file_is_never_run(source, tmp_path, command):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"weight": Touch()}, use_bin_weights(source) / "pytorch_model.bin")
    assert "never runs" in command.error("inspect", source)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: os.truncate(path, path.stat().st_size // 2), "download it again"),
        (lambda path: path.write_text(""), "download it again"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda path: torch.save({}, path, _use_new_zipfile_serialization=False), "before PyTorch 1.6"),
        (lambda path: path.unlink(), "No such file"),
        (lambda path: torch.save([torch.ones(1)], path), "state_dict"),
        (lambda path: torch.save({"model": {"a": torch.ones(1)}}, path), "'model'"),
        (lambda path: torch.save({"a": torch.eye(2).to_sparse()}, path), "not a dense"),
        (lambda path: torch.save({"a": torch.ones(1).expand(1 << 40)}, path), "larger than its data"),
    ],
    ids=["truncated", "empty", "pointer", "legacy", "missing", "list", "nested", "sparse", "repeated"],
)
def test_a_bad_shard_is_named_and_leaves_no_copy(source, cache, command, damage, message):
    shard = use_bin_weights(source, shards=2) / "pytorch_model-00002-of-00002.bin"
    damage(shard)
    line = command.error("inspect", source)
    assert shard.name in line
    assert message in line
    assert not cached_weights(cache)


def test_an_index_cannot_point_outside_its_folder(source, command):
    with edit_json(use_bin_weights(source, shards=2) / bin_weights.BIN_INDEX) as index:
        index["weight_map"]["extra"] = "../other.bin"
    assert "its own folder" in command.error("inspect", source)


def test_a_model_that_cannot_run_is_refused_before_it_is_converted(source, cache, command):
    with edit_json(use_bin_weights(source) / "config.json") as config:
        config["model_type"] = "gpt2"
    assert "gpt2" in command.error("inspect", source)
    assert hub.checkpoint_folder(source) == source  # transformers can still be given it.
    assert not cached_weights(cache)


def test_a_missing_or_unsafe_torch_is_named(source, command, monkeypatch):
    use_bin_weights(source)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1"))
    assert "2.9.1 cannot read" in command.error("inspect", source)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "not installed: pip install 'torch" in command.error("inspect", source)


def test_a_cache_that_cannot_be_written_is_named(source, command, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(source / "config.json"))
    assert "XDG_CACHE_HOME" in command.error("inspect", use_bin_weights(source))
