"""Calibration and evaluation text, as people save it and as data sets ship it."""

import bz2
import gzip
import itertools
import json
import lzma
import os
import sys
import threading
import tracemalloc

import hypothesis
import pyarrow.parquet
import pytest
import torch
from hypothesis import strategies

from checkpoints import read_tensors, write_sentencepiece_tokenizer
from family_checkpoints import CORPUS, write_chatglm_tokenizer, write_opt_tokenizer, write_pieces
from halfweight import Error
from halfweight.corpus import documents, read_corpus, token_stream
from halfweight.corpus.calibration import sample_windows
from halfweight.tokenizer import Tokenizer
from pruning import QUICK, TEXT

DOCUMENTS = ["Café,\nnorth of the river.", "A line\u2028separator and a \x85 are text.", TEXT]
LINES = [json.dumps({"id": i, "text": text}, ensure_ascii=False) for i, text in enumerate(DOCUMENTS)]
CHATS = [
    [{"role": "user", "content": f"Question {i:02}?"}, {"role": "assistant", "content": "Yes."}] for i in range(40)
]


def write_records(path, records):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    else:
        path.write_text(
            json.dumps(records, indent=1) if path.suffix == ".json" else "\n".join(map(json.dumps, records))
        )
    return path


@pytest.mark.parametrize("name", ["a.jsonl", "a.NDJSON", "c4-train.json"])
@pytest.mark.parametrize(
    "content",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n".join(LINES) + "\r\n",
        "\n" + "\n \t\n\n".join([*LINES, '{"text": ""}']) + "\n\n",
        "\n".join(map(json.dumps, DOCUMENTS)),
    ],
    ids=["clean", "bom and crlf", "empty lines", "strings"],
)
def test_every_form_gives_the_documents(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_corpus(tmp_path / name) == "\n\n".join(DOCUMENTS)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut sho', "is not valid JSON"),
        ("[" * 100_000, "is not valid JSON"),
        ('{"content": "a"}', 'has no "text" string or "messages" list, but is {\'content\''),
        ('{"text": null}', 'has no "text" string'),
        ("[1, 2]", 'has no "text" string'),
        (r'{"text": "cut inside an emoji \ud83d"}', "has half of a character"),
    ],
    ids=["truncated", "nested", "other key", "null", "array", "surrogate"],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    path = tmp_path / "a.jsonl"
    path.write_text(f'{{"text": "a"}}\n\n{line}\n')
    with pytest.raises(Error, match=f"line 3 of .*a.jsonl {message}"):
        read_corpus(path)


def test_pruning_gives_what_the_same_plain_text_does(tiny_model, tmp_path, command):
    for name, content in {"a.jsonl": "\n".join(LINES), "a.txt": "\n\n".join(DOCUMENTS)}.items():
        (tmp_path / name).write_bytes(content.encode())
        command.output("prune", tiny_model, tmp_path / f"{name}.out", "--calibration", tmp_path / name, *QUICK)
    torch.testing.assert_close(*map(read_tensors, tmp_path.glob("*.out")), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.parquet"])
def test_every_container_gives_the_documents(tmp_path, name):
    path = write_records(tmp_path / name, [{"meta": {"n": [1.5]}, "text": text} for text in ["", *DOCUMENTS]])
    assert read_corpus(path) == "\n\n".join(DOCUMENTS)


@pytest.mark.parametrize(("suffix", "library"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
@pytest.mark.parametrize(
    ("name", "content"),
    [("a.txt", "\n\n".join(DOCUMENTS)), ("c4.json", "\n".join(LINES)), ("a.json", f"\ufeff\n[{','.join(LINES)}]")],
    ids=["text", "lines", "array"],
)
def test_a_compressed_file_reads_as_the_plain_one(tmp_path, suffix, library, name, content):
    path, compressed = tmp_path / f"{name}.{suffix}", library.compress(content.encode())
    path.write_bytes(compressed)
    assert read_corpus(path) == "\n\n".join(DOCUMENTS)
    for damaged in (compressed[:-30], content.encode()):
        path.write_bytes(damaged)
        with pytest.raises(Error, match=path.name):
            read_corpus(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[{"text": "a"}, {"text": "cut sho', "not a valid JSON array at item 2"),
        ("a.json", b'[{"text": "a"}, 5]', 'item 2 of .* has no "text"'),
        ("a.json", b'{\n "data": []\n}', r"line 1 .* \(Expecting property name.*one JSON array of them$"),
        ("a.jsonl", b'[\n {"text": "a"}\n]', r"one JSON array of them, named \*\.json"),
        ("a.json", b"[" * 100_000, "nested over 64 deep"),
        ("a.json", '[{"text": "a"}]'.encode("utf-16"), "is not UTF-8"),
        ("a.json", '[{"text": "é"}]'.encode("latin-1"), "invalid bytes in UTF8"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1", "cannot be read as Parquet"),
        ("a.txt", gzip.compress(b"text"), "is not UTF-8"),
    ],
    ids=["truncated", "number", "object", "array", "nested", "utf-16", "latin-1", "pointer", "unnamed gzip"],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Error, match=message):
        read_corpus(tmp_path / name)


def test_parquet_names_its_columns_and_its_library(tmp_path, monkeypatch):
    path = write_records(tmp_path / "a.parquet", [{"system": "a", "body": "b"}])
    with pytest.raises(Error, match="has the columns system, body"):
        read_corpus(path)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(Error, match="pip install pyarrow"):
        read_corpus(path)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.parquet"])
@pytest.mark.parametrize("style", ["messages", "sharegpt"])
def test_windows_of_conversations_open_as_the_template_does(tiny_model, tmp_path, name, style):
    speakers = {"user": "human", "assistant": "gpt"}
    records = [
        {"messages": chat}
        if style == "messages"
        else {"conversations": [{"from": speakers[turn["role"]], "value": turn["content"]} for turn in chat]}
        for chat in CHATS
    ]
    tokenizer = Tokenizer(tiny_model)
    windows = sample_windows(write_records(tmp_path / name, records), tokenizer, 4, 44)
    expected = [f"<s>user: Question {i:02}?</s>assistant: Yes.</s><s>user: Q" for i in range(0, 40, 10)]
    assert [tokenizer.decode(window) for window in windows] == expected


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_table_may_hold_messages_as_json_text_and_the_system_message_apart(tmp_path, name):
    tools = [{"type": "function", "function": {"name": "time"}}]
    record = {"system": "Be brief.", "messages": json.dumps(CHATS[0]), "tools": json.dumps(tools)}
    (conversation,) = documents(write_records(tmp_path / name, [record]))
    assert conversation.messages == [{"role": "system", "content": "Be brief."}, *CHATS[0]]
    assert conversation.tools == tools


def test_a_conversation_that_the_model_cannot_take_is_named(tiny_model, tmp_path):
    picture = [{"role": "user", "content": [{"type": "image"}]}]
    path = write_records(tmp_path / "a.jsonl", [{"messages": CHATS[0]}, {"messages": picture}])
    with pytest.raises(Error, match=r"line 2 of .*a\.jsonl is a conversation that the model cannot take"):
        sample_windows(path, Tokenizer(tiny_model), 1, 16)


@pytest.mark.parametrize("name", ["a.txt", "a.json", "a.jsonl", "a.parquet", "chats.jsonl"])
def test_a_large_file_is_sampled_evenly_in_little_memory(tiny_model, tmp_path, name):
    texts = [f"{letter} " * 500 for letter in "abcd" for _ in range(2000)]
    path, tokenizer = tmp_path / name, Tokenizer(tiny_model)
    if name == "a.txt":
        path.write_text("".join(texts))
    else:
        chats = "chats" in name
        write_records(path, [{"messages": [{"role": "user", "content": t}]} if chats else {"text": t} for t in texts])
    sample_windows(path, tokenizer, 1, 16)  # A first call, so that its imports are not measured.
    tracemalloc.start()
    try:
        windows = sample_windows(path, tokenizer, 4, 16)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [tokenizer.decode(window).split()[-1] for window in windows] == list("abcd")
    assert peak < sum(map(len, texts)) / 2


def test_a_pipe_is_sampled_as_a_file_is(tiny_model, tmp_path, text_file):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[TEXT, "utf-8"], daemon=True).start()
    tokenizer = Tokenizer(tiny_model)
    assert sample_windows(pipe, tokenizer, 8, 64) == sample_windows(text_file, tokenizer, 8, 64)


@pytest.mark.parametrize(
    "write",
    [
        write_opt_tokenizer,
        write_sentencepiece_tokenizer,
        write_chatglm_tokenizer,
        lambda folder: write_pieces(
            folder, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "add_eos_token": True}
        ),
    ],
    ids=["merges", "prepend", "chatglm", "llama"],
)
def test_a_text_in_pieces_has_the_ids_of_the_whole(tmp_path, monkeypatch, write):
    tokenizer = Tokenizer(write(tmp_path))
    monkeypatch.setattr(token_stream, "_BLOCK_CHARACTERS", 200)
    monkeypatch.setattr(token_stream, "_CONTEXT_CHARACTERS", 32)
    monkeypatch.setattr(token_stream, "_CUTS_TRIED", 16)
    word = strategies.sampled_from([*CORPUS, *"ab 1\n你🙂", "</s>", "\n\n ", "in"])

    @hypothesis.settings(max_examples=40)
    @hypothesis.given(strategies.lists(strategies.tuples(word, strategies.sampled_from([1, 2, 7, 131])), max_size=20))
    def check(runs):
        pieces = [text * count for text, count in runs]
        ids = itertools.chain.from_iterable(token_stream.encode_pieces(tokenizer, pieces))
        assert list(ids) == tokenizer.encode("".join(pieces))

    check()


def test_the_start_of_an_endless_text_can_be_tokenized(tiny_model):
    tokenizer = Tokenizer(tiny_model)
    ids = itertools.chain.from_iterable(token_stream.encode_pieces(tokenizer, itertools.repeat("a" * 1000)))
    assert list(itertools.islice(ids, 100_001)) == tokenizer.encode("a" * 100_000)
