"""`tokenizer.json`, and GPT-2's `vocab.json` with `merges.txt`, on the tokenizers library."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from halfweight.errors import Error, first_line
from halfweight.files import read_json_object, read_text


class Tokenizers:
    """Anything that the tokenizers library runs."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        self.spellings: Mapping[str, int] = {token.content: number for number, token in added.items() if token.special}
        self.special_token_ids = frozenset(self.spellings.values())
        self.default_chat_template: str | None = None

    def token_count(self) -> int:
        return int(max(self._backend.get_vocab().values(), default=-1)) + 1

    def token_to_id(self, token: str) -> int | None:
        number = self._backend.token_to_id(token)
        return None if number is None else int(number)

    def id_to_token(self, token_id: int) -> str:
        return str(self._backend.id_to_token(token_id))

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        return str(self._backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens))

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, this releases the GIL and computes no offsets.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def encode_literal(self, text: str) -> list[int]:
        return self._literal.encode(text, add_special_tokens=False)

    def encode_conversation(self, text: str) -> list[int]:
        return self.encode(text, add_special_tokens=False)

    def grammar_source(self) -> str:
        return str(self._backend.to_str())

    @cached_property
    def _literal(self) -> "Tokenizers":
        backend = copy.deepcopy(self._backend)
        backend.encode_special_tokens = True
        return Tokenizers(backend)


def read_tokenizer_json(folder: Path, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    path = folder / "tokenizer.json"
    source = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # The library has no exception type of its own.
        raise Error(f"{path} is not a valid tokenizer ({error}): download it again") from None
    backend.no_truncation()
    backend.no_padding()
    # Early Llama 2 files normalize their special tokens, which are then found only after a space.
    special = [token for token in backend.get_added_tokens_decoder().values() if token.special]
    backend.add_special_tokens([token.content for token in special if token.normalized])
    # Some checkpoints, Qwen's among them, list added tokens in the config alone.
    backend.add_tokens([t for t in _listed_tokens(folder, config) if backend.token_to_id(t.content) is None])
    return backend


def _listed_tokens(folder: Path, config: Mapping[str, Any]) -> list[tokenizers.AddedToken]:
    try:
        listed = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
        return [tokenizers.AddedToken(**{**token, "content": token["content"]}) for _, token in listed]
    except (AttributeError, KeyError, TypeError, ValueError):
        path = folder / "tokenizer_config.json"
        raise Error(f"added_tokens_decoder in {path} is malformed: download the file again") from None


def _special_token(token: Any) -> tokenizers.AddedToken:
    fields = token if isinstance(token, dict) else {"content": token}
    flags = {key: fields[key] for key in ("single_word", "lstrip", "rstrip", "normalized") if key in fields}
    return tokenizers.AddedToken(fields["content"], special=True, **flags)


def read_merges(folder: Path, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """GPT-2's byte-level BPE, which OPT uses, as transformers builds it."""
    pieces, added = read_json_object(folder / "vocab.json"), read_json_object(folder / "added_tokens.json")
    lines = read_text(folder / "merges.txt").split("\n")
    merges: list[Any] = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
    listed = _listed_tokens(folder, config)
    try:
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(pieces, merges))
        prefix_space = config.get("add_prefix_space", False)
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
        backend.decoder = tokenizers.decoders.ByteLevel()
        unlisted = sorted(added, key=added.__getitem__)
        backend.add_tokens(listed or unlisted)

        named: dict[str, Any] = dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>")
        named |= {k: v for k, v in config.items() if k.endswith("_token") and isinstance(v, str | dict)}
        special = [*named.values(), *config.get("additional_special_tokens", [])]
        known = {token.content for token in listed if token.special}
        backend.add_special_tokens([token for token in map(_special_token, special) if token.content not in known])
        if config.get("add_bos_token"):
            start = _special_token(named["bos_token"]).content
            backend.post_processor = tokenizers.processors.TemplateProcessing(
                single=["start", "$A"],
                special_tokens=[{"id": "start", "ids": [backend.token_to_id(start)], "tokens": [start]}],
            )
    except Exception as error:  # The library has no exception type of its own.
        cause = first_line(error)
        raise Error(f"vocab.json and merges.txt in {folder} are no tokenizer ({cause}): download them again") from None
    return backend
