"""A server's settings, from the command line, the environment and Ray Serve's config files."""

import asyncio
import os
import shutil
from types import SimpleNamespace

import pytest

from halfweight import AsyncLLM, EngineDeadError, InvalidArgument
from halfweight.server.settings import KEY_VARIABLES, Settings
from serving import COMPLETIONS, server_thread


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    for name in KEY_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def deployed(monkeypatch):
    """Calls `build_app`, and returns what it would deploy."""
    replicas = pytest.importorskip("halfweight.server.replicas")
    names = ("model", "options", "settings", "replicas")
    monkeypatch.setattr(replicas, "deploy", lambda *given, **actor: dict(zip(names, given, strict=True)) | actor)
    return lambda **args: replicas.build_app(args)


def test_keys_come_from_the_environment_unless_they_are_given(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "old")
    assert Settings(model_names="a").api_key == ["old"]
    monkeypatch.setenv("HALFWEIGHT_API_KEY", "a,b c\r\nd\n")
    assert Settings(model_names="a").api_key == ["a,b", "c", "d"]
    assert Settings(model_names="a", api_key="given").api_key == ["given"]


@pytest.mark.parametrize("key", ["", " "])
def test_an_empty_key_does_not_open_the_server(monkeypatch, command, tiny_model, key):
    assert "key is empty" in command.error("serve", tiny_model, "--port", 0, "--api-key", "a", "--api-key", key)
    monkeypatch.setenv("HALFWEIGHT_API_KEY", key)
    assert "key is empty" in command.error("serve", tiny_model, "--port", 0)


def test_a_name_that_is_not_utf8_is_served(tiny_model):
    with server_thread(AsyncLLM(tiny_model, device="cpu"), model_names=[os.fsdecode(b"mod\xe8le")]) as server:
        assert server.post(COMPLETIONS, model="mod\ufffdle", prompt="a")["model"] == "mod\ufffdle"
        assert server.metric("prompt_tokens_total", model_name="mod\ufffdle") == 2


def test_build_app_needs_a_key_or_allow_unauthenticated(deployed, tiny_model, monkeypatch):
    for args in ({}, {"allow_unauthenticated": "false"}, {"api_key": []}):
        with pytest.raises(InvalidArgument, match="allow_unauthenticated: true"):
            deployed(model=str(tiny_model), **args)
    assert deployed(model=str(tiny_model), allow_unauthenticated=True)["settings"].api_key == []
    monkeypatch.setenv("HALFWEIGHT_API_KEY", "key")
    assert deployed(model=str(tiny_model))["settings"].api_key == ["key"]


def test_build_app_takes_one_string_for_a_list(deployed, tiny_model):
    args = {"model_names": "smol", "api_key": "key", "allowed_origins": "https://a.example", "allowed_hosts": "llm"}
    application = deployed(model=str(tiny_model), replicas="2", device="cpu", **args)
    assert {name: getattr(application["settings"], name) for name in args} == {n: [v] for n, v in args.items()}
    assert (application["replicas"], application["num_gpus"]) == (2, 0)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("model", value) for value in (None, 7)],
        *[("replicas", value) for value in (0, 1.5, "two", True)],
        *[("model_names", value) for value in ([], [1.5], {"a": 1})],
        ("num_cpus", "nan"),
        ("api_key", 1234),
        ("allow_unauthenticated", "no"),
        ("allowed_origins", "https://*.example.com"),
        ("chat_template", {"a": 1}),
        ("reasoning_parser", "qwen"),
        ("revision", 1234567),
        ("max_queue", "many"),
        ("drain_seconds", None),
        ("max_model_length", 100),
        ("max_model_len", [100]),
    ],
    ids=str,
)
def test_build_app_names_a_bad_argument(deployed, tiny_model, name, value):
    with pytest.raises(InvalidArgument, match=name):
        deployed(**{"model": str(tiny_model), "api_key": "key", name: value})


def test_build_app_pins_the_commits_that_replicas_load(deployed, tiny_model, tmp_path, monkeypatch):
    from halfweight.server import replicas

    heads, asked = {"org/model": "a" * 40, "org/tokenizer": "b" * 40}, []

    def download(repository, revision=None, **_):
        asked.append((repository, revision))
        commit = heads[repository] if revision in (None, "release") else revision
        folder = tmp_path / f"models--{repository.replace('/', '--')}" / "snapshots" / commit
        return str(shutil.copytree(tiny_model, folder, dirs_exist_ok=True))

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    application = deployed(model="org/model", revision="release", tokenizer="org/tokenizer", device="cpu", api_key="k")
    assert asked == [("org/model", "release"), ("org/tokenizer", None)]

    pinned, heads = set(heads.items()), dict.fromkeys(heads, "c" * 40)
    asked.clear()
    context = SimpleNamespace(replica_id=SimpleNamespace(unique_id="1"))
    monkeypatch.setattr(replicas.serve, "get_replica_context", lambda: context)
    monkeypatch.setattr(replicas.ray.util, "get_node_ip_address", lambda: "a-node")
    monkeypatch.setattr(replicas, "favour_event_loop", lambda: None)
    replica = replicas.Replica(*(application[name] for name in ("model", "options", "settings")))
    assert set(asked) == pinned

    asyncio.run(replica.check_health())
    replica._model.llm.shutdown()  # It then has a failure, as it has after a step that is stuck.
    with pytest.raises(EngineDeadError):
        asyncio.run(replica.check_health())


def test_build_app_leaves_a_path_to_the_replicas(deployed):
    assert deployed(model="/only/on/the/nodes", api_key="key")["options"]["revision"] is None
