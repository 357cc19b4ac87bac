"""Models from the Hub, served by a small imitation of it on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
import transformers

from checkpoints import SHAPE, write_byte_tokenizer, write_model
from halfweight import LLM, Error, hub
from pruning import MAGNITUDE

NAME = "org/model"
MAIN, OLD = "a" * 40, "b" * 40
SHARDS = ["part-1.safetensors", "part-2.safetensors"]
TOKENIZER = [
    "config.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "tokenization_chatglm.py",
]
MODEL = ["model.safetensors.index.json", "LICENSE.txt", "README.md", "modeling_chatglm.py", *SHARDS]
UNNEEDED = ["consolidated.safetensors", "pytorch_model.bin", "original/model.safetensors", "train.py"]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub_ = self.server
        if hub_.down:
            return self.answer(503)
        path = unquote(urlsplit(self.path).path)
        kind, revision, name = [*path.partition(NAME)[2].split("/", 3)[1:], "", "", ""][:3]
        commit = hub_.refs.get(revision or "main", revision)
        if commit not in hub_.commits:
            return self.answer(404, **{"X-Error-Code": "RevisionNotFound"})
        files = hub_.commits[commit]
        if kind == "tree":
            listing = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": "0"} for n in files if n.startswith(name)
            ]
            return self.answer(200, json.dumps(listing).encode())
        if kind != "resolve":
            hub_.refs |= hub_.moves
            return self.answer(200, json.dumps({"id": NAME, "sha": commit}).encode())
        if name not in files:
            return self.answer(404, **{"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.answer(200, files[name], ETag=hashlib.sha1(files[name]).hexdigest(), **{"X-Repo-Commit": commit})

    do_HEAD = do_GET  # noqa: N815 - the base class looks for this name

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """`commits` holds each commit's files, and `moves` the branches that move once they have been looked up."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.commits, server.refs, server.moves, server.down = {}, {"main": MAIN, "v1": OLD}, {}, False
        url, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        monkeypatch.setattr(
            constants,
            "HUGGINGFACE_CO_URL_TEMPLATE",
            constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url),
        )
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # It would keep an earlier address.
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def stand_ins(names, shards=SHARDS):
    """Files that each serve as a config and as an index."""
    content = SHAPE | {"model_type": "llama", "weight_map": dict(enumerate(shards))}
    return dict.fromkeys(names, json.dumps(content).encode())


def names_in(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.parametrize(("fetch", "names"), [(hub.model_folder, TOKENIZER + MODEL), (hub.tokenizer_folder, TOKENIZER)])
def test_only_the_needed_files_are_downloaded(server, fetch, names):
    server.commits[MAIN] = stand_ins(TOKENIZER + MODEL + UNNEEDED)
    assert names_in(fetch(NAME)) == set(names)


@pytest.mark.parametrize("weights", [["pytorch_model.bin"], ["pytorch_model.bin.index.json", "1.bin", "2.bin"]])
def test_bin_weights_are_downloaded_where_there_are_no_safetensors(server, weights):
    server.commits[MAIN] = stand_ins([*TOKENIZER, *weights, "training_args.bin", "tf_model.h5"], weights[1:])
    assert names_in(hub.checkpoint_folder(NAME)) == {*TOKENIZER, *weights}


@pytest.mark.parametrize("settings", ["quantize_config.json", "quant_config.json", "hf_quant_config.json"])
def test_a_quantizers_own_config_is_downloaded(server, settings):
    server.commits[MAIN] = stand_ins([*TOKENIZER, *MODEL, settings])
    assert settings in names_in(hub.model_folder(NAME))


def test_the_file_that_autogptq_names_after_its_settings_is_downloaded(server):
    ours, other = "gptq_model-4bit-128g.safetensors", "gptq_model-4bit-32g.safetensors"
    settings = {"quantize_config.json": b'{"bits": 4, "group_size": 128}'}
    server.commits[MAIN] = stand_ins([*TOKENIZER, ours, other]) | settings
    assert names_in(hub.model_folder(NAME)) == {*TOKENIZER, *settings, ours}


def test_cached_bin_weights_serve_offline_where_the_hub_has_safetensors_too(server, monkeypatch):
    server.commits[MAIN] = stand_ins([*TOKENIZER, *MODEL, "pytorch_model.bin"])
    folder = huggingface_hub.snapshot_download(NAME, ignore_patterns=["*safetensors*"])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert str(hub.checkpoint_folder(NAME)) == folder


def test_a_revision_is_a_branch_a_tag_or_a_commit(server, command, tmp_path):
    server.commits[MAIN] = stand_ins(TOKENIZER + MODEL)
    server.commits[OLD] = server.commits[MAIN] | {"README.md": b"---\nlicense: mit\n---\n"}
    assert hub.origin(hub.model_folder(NAME)) == (NAME, MAIN, None)
    assert hub.origin(hub.model_folder(NAME, "v1")) == (NAME, OLD, "mit")
    assert hub.tokenizer_folder(NAME, OLD) == hub.model_folder(NAME, "v1")
    for name in ("prune", "pack", "unpack"):
        assert "has no revision 'v2'" in command.error(name, NAME, tmp_path / "out", "--revision", "v2")


def test_all_files_come_from_one_commit_while_the_branch_moves(server):
    server.commits = {MAIN: stand_ins(TOKENIZER + MODEL), OLD: stand_ins(TOKENIZER + MODEL)}
    server.moves = {"main": OLD}
    folder = hub.model_folder(NAME)
    assert (folder.name, names_in(folder)) == (MAIN, {*TOKENIZER, *MODEL})


@pytest.mark.parametrize("others", [[], TOKENIZER + MODEL], ids=["alone", "beside weights"])
def test_an_adapter_is_refused_before_any_weights_are_downloaded(server, tmp_path, others):
    server.commits[MAIN] = stand_ins(["adapter_config.json", "adapter_model.safetensors", *others])
    with pytest.raises(Error, match=r"adapter.*merge_and_unload"):
        hub.model_folder(NAME)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_an_unknown_architecture_is_refused_before_any_weights_are_downloaded(server, tmp_path):
    server.commits[MAIN] = stand_ins(TOKENIZER + MODEL) | {"config.json": b'{"model_type": "mamba"}'}
    with pytest.raises(Error, match=r"mamba.*halfweight distill"):
        hub.model_folder(NAME)
    assert not list(tmp_path.rglob("*.safetensors"))
    assert set(SHARDS) <= names_in(hub.checkpoint_folder(NAME))


@pytest.fixture
def cached_by_transformers(server, tmp_path, request):
    """The cache's folder of a model that has files for which transformers has no use."""
    folder = write_byte_tokenizer(write_model(tmp_path / "model", shard_size=getattr(request, "param", "1MB")))
    server.commits[MAIN] = {path.name: path.read_bytes() for path in folder.iterdir()}
    server.commits[MAIN] |= stand_ins(["LICENSE", "USE_POLICY.md", "README.md", "vocab.json", "merges.txt"])
    server.commits[MAIN] |= stand_ins(["quantize_config.json"])
    transformers.AutoModelForCausalLM.from_pretrained(NAME)
    transformers.AutoTokenizer.from_pretrained(NAME)
    return tmp_path / "hub" / "models--org--model" / "snapshots" / MAIN


@pytest.mark.parametrize("cached_by_transformers", ["1MB", "1GB"], ids=["shards", "one file"], indirect=True)
@pytest.mark.parametrize("outage", ["offline", "down"])
def test_a_cache_that_transformers_filled_serves_without_the_hub(
    server, cached_by_transformers, tmp_path, command, monkeypatch, outage
):
    with monkeypatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", outage == "offline")
        patch.setattr("time.sleep", lambda _: None)  # The client waits between its tries.
        server.down = True
        assert hub.model_folder(NAME, MAIN) == hub.tokenizer_folder(NAME) == cached_by_transformers
        assert LLM(NAME, device="cpu", kv_cache_tokens=256).get_tokenizer().encode("") == [0]
        assert "licence was" in command.run("unpack", NAME, tmp_path / "without").err

    server.down = False
    assert "licence" not in command.run("prune", NAME, tmp_path / "with", *MAGNITUDE).err
    assert {"LICENSE", "USE_POLICY.md"} <= names_in(tmp_path / "with")


@pytest.mark.parametrize("pattern", ["model-00002-*", "generation_config.json", "chat_template.jinja"])
def test_a_cache_that_lacks_what_the_model_needs_is_refused(cached_by_transformers, monkeypatch, pattern):
    next(cached_by_transformers.glob(pattern)).unlink()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(Error, match=f"the Hub cannot be reached, and the cache lacks {pattern.rstrip('*')}"):
        hub.model_folder(NAME)


def test_a_failed_download_is_one_line(monkeypatch):
    def download(*_, **__):
        raise ConnectionError("no route\nand a long story")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(Error, match=r"^org/model is not a folder.*no route$"):
        hub.model_folder("org/model")
