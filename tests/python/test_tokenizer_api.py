"""The tokenizer as vLLM's scripts use transformers', and on texts far longer than a context."""

import pickle

import numpy as np
import pytest
import torch
import transformers

from checkpoints import write_byte_tokenizer, write_sentencepiece_tokenizer
from halfweight import InvalidArgument
from halfweight.tokenizer import Tokenizer
from halfweight.vocabulary.long_text import LengthLimit, PromptTooLong, encode_within

TEXTS = ["ab b a", "c"]
CHATS = [[{"role": "user", "content": text}] for text in TEXTS]


@pytest.fixture(scope="module", params=[write_byte_tokenizer, write_sentencepiece_tokenizer], ids=["bytes", "pieces"])
def folder(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp("tokenizer"))


def padded(tokenizer, side):
    tokenizer.pad_token, tokenizer.padding_side, tokenizer.truncation_side = tokenizer.eos_token, side, side
    return tokenizer


def with_template(tokenizer):
    tokenizer.chat_template = "{{ messages[0].content }}{{ eos_token }}{{ mood }}"
    return tokenizer


USES = {
    "sizes": lambda t: (len(t), t.vocab_size, t.get_vocab(), t.get_added_vocab(), t.model_max_length),
    "special tokens": lambda t: (t.bos_token, t.eos_token, t.eos_token_id, t.pad_token, t.pad_token_id),
    "all special tokens": lambda t: (sorted(t.all_special_ids), sorted(t.all_special_tokens), t.special_tokens_map),
    "tokens": lambda t: (t.tokenize("ab b"), t.convert_ids_to_tokens([0, 70]), t.convert_ids_to_tokens(70)),
    "ids": lambda t: (t.convert_tokens_to_ids("</s>"), t.convert_tokens_to_ids(["a", "<|missing|>"])),
    "string": lambda t: t.convert_tokens_to_string(t.tokenize("ab b")),
    "encode": lambda t: (t.encode("ab b a", truncation=True, max_length=3), t.encode("a", add_special_tokens=False)),
    "decode": lambda t: (t.decode(70), t.decode(np.array([0, 70])), t.decode((0, 70), skip_special_tokens=True)),
    "decode rows": lambda t: (t.decode([[0, 70], [71]]), t.decode(np.array([[70, 71]])), t.decode([np.array([70])])),
    "decode scalars": lambda t: (t.decode(list(np.array([70, 71]))), t.decode(list(torch.tensor([70, 71])))),
    "no clean-up": lambda t: t.decode(t.encode("a , b"), clean_up_tokenization_spaces=True),
    "whole": lambda t: dict(t(TEXTS, truncation="do_not_truncate", max_length=2, return_token_type_ids=False)),
    "chat from pandas": lambda t: t.apply_chat_template(np.array(CHATS[0]), tokenize=False),
    "batch_decode": lambda t: t.batch_decode(t(TEXTS).input_ids, skip_special_tokens=True),
    "call": lambda t: (dict(t(TEXTS[0])), dict(t(TEXTS, add_special_tokens=False))),
    "pad left": lambda t: dict(padded(t, "left")(TEXTS, padding=True, truncation=True, max_length=3)),
    "pad right": lambda t: dict(padded(t, "right")(TEXTS, padding="max_length", max_length=9)),
    "tensors": lambda t: [t("ab", return_tensors=kind).input_ids.tolist() for kind in ("np", "pt")],
    "encode to a tensor": lambda t: t.encode("ab", return_tensors="pt").tolist(),
    "copy": lambda t: pickle.loads(pickle.dumps(t)).encode("ab"),
    "chat text": lambda t: t.apply_chat_template(CHATS[0], tokenize=False, add_generation_prompt=True),
    "chat texts": lambda t: t.apply_chat_template(CHATS, tokenize=False),
    "chat ids": lambda t: (dict(t.apply_chat_template(CHATS[0])), t.apply_chat_template(CHATS, return_dict=False)),
    "own template": lambda t: (t.chat_template, with_template(t).apply_chat_template(CHATS[0], tokenize=False, mood=1)),
}


@pytest.mark.parametrize("use", USES)
def test_a_script_gets_what_transformers_would_give(folder, use):
    assert USES[use](Tokenizer(folder)) == USES[use](transformers.AutoTokenizer.from_pretrained(folder))


def test_padding_without_a_token_for_it_says_what_to_do(folder):
    with pytest.raises(InvalidArgument, match=r"tokenizer\.pad_token = "):
        Tokenizer(folder)(TEXTS, padding=True)


@pytest.mark.parametrize("repeats", [2, 30_000])
@pytest.mark.parametrize("add_special_tokens", [True, False])
def test_a_prompt_is_cut_as_transformers_cuts_it(folder, repeats, add_special_tokens):
    text = "ab b c" * repeats
    theirs = transformers.AutoTokenizer.from_pretrained(folder, truncation_side="left")
    expected = theirs.encode(text, truncation=True, max_length=5, add_special_tokens=add_special_tokens)
    ours = Tokenizer(folder).encode_prompt(text, LengthLimit(9, keep=5), add_special_tokens=add_special_tokens)
    assert ours == (None, expected)


def test_a_prompt_is_whole_up_to_the_limit_and_refused_past_it(folder):
    tokenizer = Tokenizer(folder)
    token_ids = tokenizer.encode("ab c")
    count = len(token_ids)
    for limit in (LengthLimit(count), LengthLimit(count, keep=count), LengthLimit(count, keep=count + 1)):
        assert tokenizer.encode_prompt("ab c", limit) == ("ab c", token_ids)
    with pytest.raises(PromptTooLong, match=f"has {count} tokens"):
        tokenizer.encode_prompt("ab c", LengthLimit(count - 1))


def test_the_work_follows_the_limit_and_not_the_text():
    lengths = []

    def encode(text):
        lengths.append(len(text))
        return list(text.replace(" ", "").encode())

    assert encode_within("a" * 8_000_000 + "b" + " " * 100_000, encode, LengthLimit(9, keep=2)) == ([97, 98], False)
    with pytest.raises(PromptTooLong, match="has over"):
        encode_within("a" * 8_000_000, encode, LengthLimit(1000))
    assert sum(lengths) < 300_000
