"""`eval --against`, held to transformers."""

import json
import shutil

import pytest
import torch

from checkpoints import edit_tensors, write_byte_tokenizer, write_model, write_sentencepiece_tokenizer
from halfweight import _native, hub, writing
from halfweight.base.native_options import fill
from halfweight.base.progress import no_progress
from halfweight.quality.scoring import ScoredText
from halfweight.tokenizer import Tokenizer
from pruning import MAGNITUDE, TEXT, reference_comparison

TURNS = [
    {"role": role, "content": TEXT[start : start + 40]}
    for start, role in zip(range(0, 160, 40), ["user", "assistant"] * 2, strict=True)
]


@pytest.fixture(scope="module")
def changed(tiny_model, tmp_path_factory):
    """An altered copy of the tiny model. Its predictions are flatter too, so that the KL is far from symmetric."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("changed") / "model")
    with edit_tensors(folder) as tensors:
        tensors["lm_head.weight"] *= 0.5
        for name in (name for name in tensors if "_proj" in name):
            tensors[name] *= tensors[name].abs() > torch.quantile(tensors[name].float().abs(), 0.3)
    return folder


def figures(report):
    return {name: report[name] for name in ("tokens", "kl", "top1_agreement", "perplexity", "source_perplexity")}


@pytest.mark.parametrize("window", [256, 66, 2], ids=["whole context", "a step of one token", "two tokens"])
def test_a_text_agrees_with_transformers(changed, tiny_model, text_file, command, device, window):
    tokens, count = Tokenizer(tiny_model).encode(TEXT), {256: 3, 66: 8, 2: 150}[window]
    windows = [(tokens[i * window : (i + 1) * window], 1) for i in range(count)]
    options = ["--text", text_file, "--window", window, "--max-windows", count, "--device", device]
    report = command.json("eval", changed, "--against", tiny_model, *options)
    assert figures(report) == reference_comparison(changed, tiny_model, windows)
    assert report["kinds"] == {"prose": figures(report)}
    assert (report["windows"], report["window"], report["device"]) == (count, window, device)


def test_without_a_text_the_source_writes_prose_and_chats(changed, tiny_model, command, device):
    options = ["--max-windows", 12, "--window", 200, "--device", device]
    report = command.json("eval", changed, "--against", tiny_model, *options)
    written = writing.held_out_text(tiny_model, Tokenizer(tiny_model), {"device": device}, documents=12, length=200)

    def reference(*kinds):
        passages = [(document.token_ids, document.first_scored) for document in written if document.kind in kinds]
        return reference_comparison(changed, tiny_model, passages)

    assert report["kinds"] == {"chat": reference("chat"), "prose": reference("prose")}
    assert figures(report) == reference("chat", "prose")


def test_of_a_files_chats_only_the_replies_are_scored(changed, tiny_model, tmp_path, command, device):
    path, tokenizer = tmp_path / "chats.jsonl", Tokenizer(tiny_model)
    path.write_text(json.dumps({"messages": TURNS}) + "\n" + json.dumps({"text": "Some prose."}))
    replies = []
    for end in (2, 4):
        tokens = tokenizer.encode_chat(TURNS[:end], add_generation_prompt=False)[1]
        reply = tokenizer.encode(f" {TURNS[end - 1]['content']}", add_special_tokens=False)
        replies.append((tokens, len(tokens) - len(reply) - 1))  # The end of the turn is the reply's too.
    report = command.json("eval", changed, "--against", tiny_model, "--text", path, "--device", device)
    expected = reference_comparison(changed, tiny_model, replies)
    assert report["kinds"]["chat"] == expected
    assert report["kinds"]["prose"]["tokens"] == len(tokenizer.encode("Some prose.")) - 1

    path.write_text(json.dumps({"messages": TURNS}))
    alone = command.json("eval", changed, "--text", path, "--device", device)
    assert (alone["tokens"], alone["perplexity"]) == (expected["tokens"], expected["perplexity"])
    assert "scored only that far" in command.run("eval", changed, "--text", path, "--window", 128).err
    assert "no reply starts within the window" in command.error("eval", changed, "--text", path, "--window", 16)


def test_the_tools_of_a_chat_are_context_too(tiny_model, tmp_path):
    path, tokenizer = tmp_path / "chats.jsonl", Tokenizer(tiny_model)
    tools = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]
    path.write_text(json.dumps({"messages": TURNS[:2], "tools": tools}))
    (reply,) = ScoredText(no_progress).from_file(path, tokenizer)
    assert "tide" in tokenizer.decode(reply.tokens[: reply.first_scored])
    assert tokenizer.decode(reply.tokens[reply.first_scored : -1]) == f" {TURNS[1]['content']}"


def test_engine_options_apply_to_the_model_alone(tiny_model, text_file, command, device):
    same = ["eval", tiny_model, "--against", tiny_model, "--text", text_file, "--max-windows", 2, "--device", device]
    exact, rounded = command.json(*same), command.json(*same, "--values", "int8")
    assert (exact["kl"], exact["top1_agreement"], exact["verdict"]) == (0, 1, "intact")
    assert 1e-5 < rounded["kl"] < 0.02
    assert rounded["source_perplexity"] == exact["perplexity"] != rounded["perplexity"]
    assert rounded["weight_bytes"] < rounded["source_weight_bytes"] == exact["weight_bytes"]


def test_models_that_take_turns_give_the_same_figures(changed, tiny_model, device):
    tokens = Tokenizer(tiny_model).encode(TEXT)
    passages = [_native.Passage(tokens[:500]), _native.Passage(tokens[:90], 70, "chat")]

    def compare(turn_bytes):
        options = fill(_native.CompareOptions(), window=100, turn_bytes=turn_bytes)
        engine = fill(_native.EngineOptions(), device=device, max_num_batched_tokens=32)
        return _native.compare(changed, tiny_model, iter(passages), options, engine, no_progress)

    together, in_turns = compare(0), compare(200_000)  # With that limit, the models alternate every two windows.
    for name in ("tokens", "windows", "kl", "top1_agreement", "perplexity", "source_perplexity", "weight_bytes"):
        assert getattr(in_turns, name) == getattr(together, name), name
    assert together.tokens == 5 * 99 + 20
    assert any("took turns" in notice for notice in in_turns.notices)
    assert not any("took turns" in notice for notice in together.notices)


def test_other_vocabularies_are_refused_by_name(tiny_model, tmp_path, command):
    larger = write_byte_tokenizer(write_model(tmp_path / "larger", vocab_size=400))
    assert f"{larger} has 400 tokens and {tiny_model} has 333" in command.error("eval", larger, "--against", tiny_model)
    other = write_sentencepiece_tokenizer(write_model(tmp_path / "other"))
    message = command.error("eval", other, "--against", tiny_model)
    assert all(part in message for part in ("the vocabularies differ: token", str(other), str(tiny_model)))


def test_each_model_is_fetched_at_its_own_revision(tiny_model, tmp_path, command, monkeypatch):
    fetched = []
    monkeypatch.setattr(hub, "model_folder", lambda *asked: fetched.append(asked) or tiny_model)
    short = ["--revision", "v2", "--max-windows", 1, "--window", 8]
    command.output("eval", "acme/small", "--against", "acme/large", "--source-revision", "v1", *short)
    command.output("eval", "acme/small", "--against", "acme/small", *short)
    command.output("prune", "acme/large", tmp_path / "output", "--revision", "v3", *MAGNITUDE)
    assert fetched == [("acme/small", "v2"), ("acme/large", "v1"), ("acme/small", "v2"), ("acme/large", "v3")]
