"""The tokenizer, the detokenizer and stop strings."""

import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from checkpoints import edit_json, write_byte_tokenizer, write_sentencepiece_tokenizer
from family_checkpoints import write_chatglm_tokenizer, write_opt_tokenizer
from halfweight.engine.text_stream import StopScanner
from halfweight.tokenizer import Tokenizer
from texts import assert_same_ids_as_transformers, stream


@pytest.fixture(scope="module", params=[write_byte_tokenizer, write_sentencepiece_tokenizer], ids=["bytes", "pieces"])
def folder(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(
    scope="module",
    params=[write_byte_tokenizer, write_sentencepiece_tokenizer, write_opt_tokenizer, write_chatglm_tokenizer],
    ids=["bytes", "pieces", "opt", "chatglm"],
)
def tokenizer(request, tmp_path_factory):
    return Tokenizer(request.param(tmp_path_factory.mktemp("tokenizer")))


def test_ids_match_transformers(folder):
    assert_same_ids_as_transformers(folder)


def test_the_real_tokenizers_ids_match_transformers(real_model):
    assert_same_ids_as_transformers(real_model)


def test_tokens_listed_only_in_the_config_are_added(tmp_path):
    count = Tokenizer(write_byte_tokenizer(tmp_path)).token_count
    with edit_json(tmp_path / "tokenizer_config.json") as config:
        config["added_tokens_decoder"] = {str(count): {"content": "world", "special": False, "normalized": False}}
    assert Tokenizer(tmp_path).encode("world") == [0, count]
    assert_same_ids_as_transformers(tmp_path)


def test_truncation_and_padding_in_the_file_are_ignored(tmp_path):
    path = str(write_byte_tokenizer(tmp_path) / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(path)
    backend.enable_truncation(8)
    backend.enable_padding(length=8)
    backend.save(path)
    assert [len(Tokenizer(tmp_path).encode("x" * length)) for length in (2, 50_000)] == [3, 50_001]


@given(st.text(st.sampled_from("ab c\n日🙂é\N{REPLACEMENT CHARACTER}")))
def test_the_stream_adds_up_to_the_text(tokenizer, text):
    token_ids = tokenizer.encode("a" + text, add_special_tokens=False)
    assert "".join(stream(tokenizer, token_ids)).removeprefix(" ") == "a" + text


def test_the_bytes_of_tokens_add_up_to_the_text(tokenizer):
    text = "a 日🙂é\N{REPLACEMENT CHARACTER}"
    token_ids = tokenizer.encode(text, add_special_tokens=False)
    assert b"".join(map(tokenizer.piece_bytes, token_ids)).removeprefix(b" ") == text.encode()
    assert tokenizer.piece_bytes(tokenizer.token_count) == b""


def test_a_split_character_is_held_back(tokenizer):
    token_ids = tokenizer.encode("日🙂")[-7:]
    assert stream(tokenizer, token_ids) == ["", "", "日", "", "", "", "🙂", ""]

    cut_short = stream(tokenizer, token_ids[:-3])
    assert cut_short == ["", "", "日", "", "\N{REPLACEMENT CHARACTER}"]
    assert json.dumps(cut_short, ensure_ascii=False).encode()


@pytest.mark.parametrize("tokens", [slice(-3, None), slice(-1, None)], ids=["spelled", "stray-bytes"])
def test_a_run_of_replacement_characters_is_not_decoded_again_and_again(tokenizer, monkeypatch, tokens):
    token_ids = tokenizer.encode("\N{REPLACEMENT CHARACTER}")[tokens] * 500 + tokenizer.encode(
        "a日", add_special_tokens=False
    )
    decode, lengths = tokenizer.decode_continuation, []
    monkeypatch.setattr(tokenizer, "decode_continuation", lambda ids: lengths.append(len(ids)) or decode(ids))
    assert "".join(stream(tokenizer, token_ids)) == decode(token_ids)
    assert max(lengths) <= 16


@given(st.lists(st.sampled_from([b"a", b"\x80", b"\xf0\x9f", "🙂".encode(), b"\xef\xbf\xbd" * 5]), max_size=40))
def test_any_bytes_stream_as_they_decode(tmp_path_factory, chunks):
    folder = tmp_path_factory.getbasetemp() / "bytes"
    tokenizer = Tokenizer(folder if folder.exists() else write_byte_tokenizer(folder))
    text = "a\N{REPLACEMENT CHARACTER}🙂\x80"
    id_of = dict(zip(text.encode(), tokenizer.encode(text, add_special_tokens=False), strict=True))
    data = b"".join(chunks)
    assert "".join(stream(tokenizer, [id_of[byte] for byte in data])) == data.decode(errors="replace")


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("", []),
        ("ab b", ["▁ab", "▁b"]),
        (" c", ["▁▁", "c"]),
        ("a  b ", ["▁a", "▁", "▁b", "▁"]),
        ("\né", ["▁", "<0x0A>", "<0xC3>", "<0xA9>"]),
    ],
)
def test_llama_2s_layout_gives_sentencepieces_ids(tmp_path, text, pieces):
    """Llama 2 adds one start token, and a space before every text, even one that begins with a space."""
    with edit_json(write_sentencepiece_tokenizer(tmp_path) / "tokenizer_config.json") as config:
        config.update(add_bos_token=True, add_eos_token=False, legacy=False)
    vocabulary = json.loads((tmp_path / "tokenizer.json").read_text())["model"]["vocab"]
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode(text) == [vocabulary[piece] for piece in ["<s>", *pieces]]
    assert "".join(stream(tokenizer, tokenizer.encode(text))) == (text and f" {text}")


def test_special_tokens_that_early_llama_2_files_normalize_are_found_without_a_space(tmp_path):
    expected = Tokenizer(write_sentencepiece_tokenizer(tmp_path)).encode("a</s><s>b")
    with edit_json(tmp_path / "tokenizer.json") as content:
        for token in content["added_tokens"]:
            token["normalized"] = True
    assert Tokenizer(tmp_path).encode("a</s><s>b") == expected


def test_sentencepiece_spaces_are_kept_from_the_first_token(tmp_path):
    tokenizer = Tokenizer(write_sentencepiece_tokenizer(tmp_path))
    token_ids = tokenizer.encode("ab b</s>a", add_special_tokens=False)
    assert stream(tokenizer, token_ids) == [" ab", " b", "", " a", ""]
    assert stream(tokenizer, token_ids, skip_special_tokens=False) == [" ab", " b", "</s>", " a", ""]


@pytest.mark.parametrize(
    ("pieces", "sent", "found"),
    [
        (["DE", "F", "G"], ["", "", "", ""], "DEFG"),
        (["DE", "X"], ["", "DEX", ""], None),
        (["aD", "E"], ["a", "", "DE"], None),
        (["DEDEF", "Gh", "i"], ["DE", "", "", ""], "DEFG"),
    ],
)
def test_a_stop_string_is_never_sent(pieces, sent, found):
    scanner = StopScanner(["DEFG"])
    assert [*map(scanner.add, pieces), scanner.flush()] == sent
    assert scanner.found == found


@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_the_cut_does_not_depend_on_how_the_text_is_split(pieces, stops):
    text = "".join(pieces)
    expected = text
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(lengths)]
            break
    scanner = StopScanner(stops)
    assert "".join(map(scanner.add, pieces)) + scanner.flush() == expected
