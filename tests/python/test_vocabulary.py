"""Every way in which a checkpoint stores its tokens gives the ids of transformers."""

import json
import sys

import hypothesis
import pytest
import sentencepiece
import transformers
from hypothesis import strategies

from checkpoints import edit_json, write_byte_tokenizer, write_model, write_sentencepiece_tokenizer
from family_checkpoints import CORPUS, write_opt_tokenizer, write_pieces
from halfweight import LLM, Error, SamplingParams, StructuredOutputsParams
from halfweight.tokenizer import Tokenizer
from texts import TEXTS

LLAMA = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "bos_token": "<s>", "eos_token": "</s>"}
CHATS = ["<s>[INST] a b [/INST] a</s><s> b", "<|im_start|>user\n12345 it'S e\u0301<|im_end|>\n", "a<tool>b <tool> ﬁ"]
SPECIAL = {"special": True, "normalized": False, "lstrip": False, "rstrip": False, "single_word": False}


def assert_like_transformers(folder, family):
    (folder / "config.json").write_text(json.dumps({"model_type": family}))
    ours, theirs = Tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for text in [*TEXTS, *CORPUS, *CHATS]:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids, text
        for skip in (False, True):
            assert ours.decode(ids, skip_special_tokens=skip) == theirs.decode(ids, skip_special_tokens=skip), text
    assert ours.token_count == len(theirs)
    for name in ("bos_token", "eos_token", "padding_side"):
        assert getattr(ours, name) == getattr(theirs, name)


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ({}, {}),
        ({"legacy": True}, {}),
        ({"legacy": False, "add_eos_token": True}, {}),
        ({"add_prefix_space": False, "add_bos_token": False}, {}),
        ({"added_tokens_decoder": {"320": {"content": "<|im_end|>", **SPECIAL}}}, {}),
        ({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]}, {}),
        ({}, {"control_symbols": ["[INST]", "[/INST]"], "user_defined_symbols": ["<tool>"]}),
        ({}, {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True}),
    ],
    ids=["plain", "legacy", "end", "bare", "listed", "further", "symbols", "normalized"],
)
def test_tokenizer_model_alone(tmp_path, family, config, settings):
    assert_like_transformers(write_pieces(tmp_path, LLAMA | config, **settings), family)


def test_a_unigram_model_and_a_renamed_piece(tmp_path):
    renamed = {"added_tokens_decoder": {"3": {"content": "<|im_end|>", **SPECIAL}}}
    write_pieces(tmp_path, LLAMA | renamed, model_type="unigram", vocab_size=305, control_symbols=["[spare]"])
    assert Tokenizer(tmp_path).encode("<|im_end|>") == [1, 3]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(LLAMA))
    assert_like_transformers(tmp_path, "mistral")


def test_pieces_are_joined_as_sentencepiece_joins_them(tmp_path):
    ours = Tokenizer(write_pieces(tmp_path, {}))
    theirs = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))

    @hypothesis.given(strategies.lists(strategies.sampled_from([*" ".join(CORPUS).split(), " ", "\n", "🙂"])))
    def check(words):
        assert ours.encode("".join(words)) == theirs.encode("".join(words))

    check()


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
@pytest.mark.parametrize("in_config", [True, False])
def test_qwens_merges_alone(tmp_path, family, in_config):
    count = Tokenizer(write_opt_tokenizer(tmp_path)).token_count
    (tmp_path / "special_tokens_map.json").unlink()
    ids = {name: count + i for i, name in enumerate(["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<tool>"])}
    (tmp_path / "added_tokens.json").write_text(json.dumps(ids))
    config = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    config["additional_special_tokens"] = ["<|im_start|>"]
    if in_config:
        listed = {number: {"content": name, **SPECIAL, "special": "|" in name} for name, number in ids.items()}
        config["added_tokens_decoder"] = listed
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert_like_transformers(tmp_path, family)


def test_gpt2s_merges_under_a_llama(tmp_path):
    with edit_json(write_opt_tokenizer(tmp_path) / "tokenizer_config.json") as config:
        config["tokenizer_class"] = "GPT2Tokenizer"
    assert_like_transformers(tmp_path, "llama")


@pytest.mark.parametrize("family", ["llama", "mistral", "mixtral", "phi3"])
@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"legacy": False}, {"add_prefix_space": False}], ids=str)
def test_llama_2s_tokenizer_json(tmp_path, family, settings):
    with edit_json(write_sentencepiece_tokenizer(tmp_path) / "tokenizer_config.json") as config:
        config |= {"tokenizer_class": "LlamaTokenizerFast", "unk_token": "<s>", **settings}
    assert_like_transformers(tmp_path, family)


def test_code_llama_puts_spaces_as_llama_does(tmp_path):
    with edit_json(write_sentencepiece_tokenizer(tmp_path) / "tokenizer_config.json") as config:
        config |= {"tokenizer_class": "CodeLlamaTokenizer", "unk_token": "<s>", "legacy": True}
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in [" a", *CHATS]:
        assert Tokenizer(tmp_path).encode(text) == theirs.encode(text)


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("named", [{}, {"bos_token": ""}, {"bos_token": {"content": ""}}], ids=str)
def test_a_template_gets_the_start_token_that_the_config_does_not_name(tmp_path, family, named):
    write_pieces(tmp_path, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, **named})
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    tokenizer, template = Tokenizer(tmp_path), "{{ bos_token }}{{ eos_token }}"
    assert tokenizer.encode("") == [1]
    assert tokenizer.encode_chat([{"role": "user", "content": ""}], chat_template=template) == ("<s></s>", [1, 2])


@pytest.mark.parametrize("named", [{}, {"bos_token": None}], ids=str)
def test_the_class_names_the_tokens_unless_the_config_says_that_there_is_none(tmp_path, named):
    config = {"tokenizer_class": "LlamaTokenizer", **named}
    transformers.AutoTokenizer.from_pretrained(write_pieces(tmp_path, LLAMA)).save_pretrained(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert_like_transformers(tmp_path, "llama")


@pytest.mark.parametrize(("listed", "end"), [({}, "<|im_end|>"), ({"added_tokens_decoder": {}}, "</s>")])
def test_the_map_of_special_tokens_overrides_only_an_old_config(tmp_path, listed, end):
    write_pieces(tmp_path, LLAMA | listed)
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    assert Tokenizer(tmp_path).eos_token == end
    assert_like_transformers(tmp_path, "llama")


def test_a_token_that_only_the_config_calls_special(tmp_path):
    number = Tokenizer(write_byte_tokenizer(tmp_path)).token_count
    token = {"content": "<|im_end|>", **SPECIAL}
    with edit_json(tmp_path / "tokenizer.json") as file:
        file["added_tokens"].append({"id": number, **token, "special": False})
    with edit_json(tmp_path / "tokenizer_config.json") as config:
        config["added_tokens_decoder"] = {number: token}
    assert number in Tokenizer(tmp_path).special_token_ids
    assert_like_transformers(tmp_path, "llama")


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_grammar_binds_a_model_that_has_only_pieces(tmp_path, family):
    llm = LLM(write_pieces(write_model(tmp_path, family), LLAMA), device="cpu", kv_cache_tokens=256)
    params = SamplingParams(max_tokens=40, structured_outputs=StructuredOutputsParams(regex="Hello, the [0-9] river"))
    text = llm.generate("The", params)[0].outputs[0].text
    assert text[:11] + text[12:] == "Hello, the  river"


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1", b"IQ== 0\nIg== 1\n"])
def test_a_file_that_is_no_sentencepiece_model_is_refused(tmp_path, content):
    (write_pieces(tmp_path, LLAMA) / "tokenizer.model").write_bytes(content)
    with pytest.raises(Error, match=r"tokenizer\.model cannot be read as a SentencePiece model"):
        Tokenizer(tmp_path)


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    write_pieces(tmp_path, LLAMA)
    monkeypatch.setitem(sys.modules, "sentencepiece.sentencepiece_model_pb2", None)
    with pytest.raises(Error, match="pip install sentencepiece protobuf"):
        Tokenizer(tmp_path)
