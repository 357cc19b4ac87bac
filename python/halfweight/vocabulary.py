"""The ways in which checkpoints store their tokens, behind one interface."""

import copy
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import tokenizers

from halfweight.errors import Error
from halfweight.files import read_json_object, read_text

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
# A byte-level vocabulary spells the visible bytes of Latin-1 as themselves, and the others in order from U+0100.
_BYTE_LEVEL = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], 0x100))


class Vocabulary(Protocol):
    special_token_ids: frozenset[int]
    spellings: Mapping[str, int]
    """The special tokens that a text can name."""
    default_chat_template: str | None

    def token_count(self) -> int: ...
    def token_to_id(self, token: str) -> int | None: ...
    def id_to_token(self, token_id: int) -> str: ...
    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str: ...
    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]: ...

    def encode_literal(self, text: str) -> list[int]:
        """Without any special token, whatever the text spells."""

    def encode_conversation(self, text: str) -> list[int]:
        """What a chat template wrote, as a whole prompt."""

    def grammar_source(self) -> Any:
        """What `llguidance.LLTokenizer` takes."""


def spelled_bytes(token: str) -> bytes:
    """The bytes of SentencePiece's token for one byte, or of a token of a byte-level vocabulary."""
    if byte := re.fullmatch("<0x([0-9A-F]{2})>", token):
        return bytes.fromhex(byte[1])
    return token.translate(_BYTE_LEVEL).encode("latin-1", errors="replace")


def read_tokenizer_config(folder: Path) -> dict[str, Any]:
    settings = read_json_object(folder / "tokenizer_config.json")
    return read_json_object(folder / "special_tokens_map.json") | {k: v for k, v in settings.items() if v is not None}


def find_vocabulary(folder: Path) -> Vocabulary | None:
    """The other files do not say how text is split, so they count only for the families known to use them."""
    if (folder / "tokenizer.json").exists():
        return _Tokenizers(_read_tokenizer_json(folder, read_tokenizer_config(folder)))
    has_merges = (folder / "vocab.json").exists() and (folder / "merges.txt").exists()
    has_pieces = (folder / "tokenizer.model").exists()
    if not (has_merges or has_pieces):
        return None
    config = read_tokenizer_config(folder)
    kind = config.get("tokenizer_class") or read_json_object(folder / "config.json").get("model_type")
    if has_merges and kind in ("GPT2Tokenizer", "GPT2TokenizerFast", "opt", None):
        return _Tokenizers(_read_merges(folder, config))
    if has_pieces and kind in ("ChatGLMTokenizer", "chatglm"):
        return _ChatGlm(folder, config)
    return None


class _Tokenizers:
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
    def _literal(self) -> "_Tokenizers":
        backend = copy.deepcopy(self._backend)
        backend.encode_special_tokens = True
        return _Tokenizers(backend)


def _read_tokenizer_json(folder: Path, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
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


def _read_merges(folder: Path, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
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
        cause = str(error).partition("\n")[0]
        raise Error(f"vocab.json and merges.txt in {folder} are no tokenizer ({cause}): download them again") from None
    return backend


class _ChatGlm:
    """ChatGLM2's SentencePiece model, with five tokens after its last piece. No text names a special token."""

    _ADDED = ("[MASK]", "[gMASK]", "[sMASK]", "sop", "eop")
    _START = ("[gMASK]", "sop")
    # The model has no system role, so such a message stands by itself.
    _TEMPLATE = (
        "{% set count = namespace(rounds=0) %}{% for message in messages %}"
        "{% if message.role == 'user' %}{% set count.rounds = count.rounds + 1 %}"
        "[Round {{ count.rounds }}]\n\n问\uff1a{{ message.content }}\n\n"
        "{% elif message.role == 'assistant' %}答\uff1a{{ message.content | trim }}\n\n"
        "{% elif message.role == 'system' %}{{ message.content }}\n\n"
        "{% else %}{{ raise_exception('ChatGLM2 has no role ' ~ message.role) }}{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}答\uff1a{% endif %}"
    )

    def __init__(self, folder: Path, config: Mapping[str, Any]) -> None:
        path = folder / "tokenizer.model"
        if "<|user|>" in json.dumps(config) or "chatglm3" in str(config.get("name_or_path")).lower():
            raise Error(f"{path} belongs to a later ChatGLM, whose tokens halfweight does not know: use ChatGLM2")
        try:
            import sentencepiece
        except ImportError:
            raise Error(
                f"reading {path} takes sentencepiece, which is not installed: pip install sentencepiece"
            ) from None
        self._model = sentencepiece.SentencePieceProcessor()
        try:
            self._model.LoadFromSerializedProto(path.read_bytes())
        except (OSError, RuntimeError, ValueError):
            raise Error(f"{path} cannot be read as a SentencePiece model: download it again") from None

        self._pieces = int(self._model.GetPieceSize())
        controls = (self._model.unk_id(), self._model.bos_id(), self._model.eos_id())
        self._names = {number: str(self._model.IdToPiece(number)) for number in controls if number >= 0}
        self._names |= enumerate(self._ADDED, self._pieces)
        self._start = [self._pieces + self._ADDED.index(token) for token in self._START]
        self._anchor = self.encode_literal("a")
        self.spellings: Mapping[str, int] = {}
        self.special_token_ids = frozenset(self._names)
        self.default_chat_template: str | None = self._TEMPLATE

    def token_count(self) -> int:
        return self._pieces + len(self._ADDED)

    def token_to_id(self, token: str) -> int | None:
        return next((number for number, name in self._names.items() if name == token), None)

    def id_to_token(self, token_id: int) -> str:
        return self._names.get(token_id) or str(self._model.IdToPiece(token_id))

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        skipped = self.special_token_ids if skip_special_tokens else ()
        known = (number for number in token_ids if 0 <= number < self.token_count() and number not in skipped)
        parts: list[str] = []
        for special, run in itertools.groupby(known, self._names.__contains__):
            if special:
                parts += map(self._names.__getitem__, run)
            elif parts:  # Only the start of a text loses its space.
                parts.append(self._model.DecodeIds([*self._anchor, *run]).removeprefix("a"))
            else:
                parts.append(self._model.DecodeIds(list(run)))
        return "".join(parts)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return (self._start if add_special_tokens else []) + self.encode_literal(text)

    def encode_literal(self, text: str) -> list[int]:
        return list(self._model.EncodeAsIds(text))

    def encode_conversation(self, text: str) -> list[int]:
        return self.encode(text.removeprefix("".join(self._START)), add_special_tokens=True)

    def grammar_source(self) -> Any:
        import llguidance

        def spelling(number: int) -> bytes:
            piece = self.id_to_token(number)
            is_byte = number < self._pieces and self._model.IsByte(number)
            return spelled_bytes(piece) if is_byte else piece.replace("\u2581", " ").encode()

        def encode(text: str) -> list[int]:
            """After a character that joins no piece, so that SentencePiece adds no space to the text."""
            return self.encode_literal("\x02" + text)[len(self.encode_literal("\x02")) :]

        class Source:
            eos_token_id, bos_token_id = self._model.eos_id(), None
            tokens = tuple(map(spelling, range(self.token_count())))
            special_token_ids = tuple(self._names)
            __call__ = staticmethod(encode)

        return llguidance.TokenizerWrapper(Source())
