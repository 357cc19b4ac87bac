"""ChatGLM2's `tokenizer.model`, on SentencePiece."""

import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from halfweight.errors import Error
from halfweight.vocabulary.interface import spelled_bytes


class ChatGlm:
    """ChatGLM2's SentencePiece model, plus five tokens after its last piece. Text never encodes to a special token."""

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
        self._anchor = self._encode_text("a")
        self.config = config
        self.token_count = self._pieces + len(self._ADDED)
        self.backend: tokenizers.Tokenizer | None = None
        self.special_token_ids = frozenset(self._names)
        self.default_chat_template: str | None = self._TEMPLATE

    def token_to_id(self, token: str) -> int | None:
        if token in self._ADDED:
            return self._pieces + self._ADDED.index(token)
        number = int(self._model.PieceToId(token))  # An unknown token gives the id of <unk>.
        return number if self.id_to_token(number) == token else None

    def id_to_token(self, token_id: int) -> str:
        return self._names.get(token_id) or str(self._model.IdToPiece(token_id))

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        skipped = self.special_token_ids if skip_special_tokens else ()
        known = (number for number in token_ids if 0 <= number < self.token_count and number not in skipped)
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
        return (self._start if add_special_tokens else []) + self._encode_text(text)

    def _encode_text(self, text: str) -> list[int]:
        return list(self._model.EncodeAsIds(text))

    def encode_conversation(self, text: str) -> list[int]:
        return self.encode(text.removeprefix("".join(self._START)), add_special_tokens=True)

    def grammar_source(self) -> Any:
        def spelling(number: int) -> bytes:
            piece = self.id_to_token(number)
            is_byte = number < self._pieces and self._model.IsByte(number)
            return spelled_bytes(piece) if is_byte else piece.replace("\u2581", " ").encode()

        return _GrammarSource(self._model, list(map(spelling, range(self.token_count))), list(self._names))


class _GrammarSource:
    """What `llguidance.TokenizerWrapper` wraps. It is pickled on its way to the grammars' process."""

    def __init__(self, model: Any, tokens: list[bytes], special_token_ids: list[int]) -> None:
        self._model, self.tokens, self.special_token_ids = model, tokens, special_token_ids
        self.eos_token_id, self.bos_token_id = model.eos_id(), None

    def __call__(self, text: bytes) -> list[int]:
        """Encodes after a character that joins no piece, so that SentencePiece adds no space to the text."""
        encode = self._model.EncodeAsIds
        return list(encode("\x02" + text.decode()))[len(encode("\x02")) :]
