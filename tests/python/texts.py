"""Texts that tokenizers get wrong, and checks on them."""

import transformers

from halfweight.engine.text_stream import Detokenizer
from halfweight.tokenizer import Tokenizer

TEXTS = ["", "Hello, world!", " two  spaces\r\n\tand a tab ", "naïve 日本語 🙂👍🏽", "In 2024 it cost $3.50", "a</s>b"]


def stream(tokenizer, token_ids, **options):
    detokenizer = Detokenizer(tokenizer, **options)
    return [*map(detokenizer.add, token_ids), detokenizer.flush()]


def assert_same_ids_as_transformers(folder):
    ours, theirs = Tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    assert [ours.encode(text) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]
    assert (ours.token_count, ours.eos_token_id) == (len(theirs), theirs.eos_token_id)
