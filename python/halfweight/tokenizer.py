"""A checkpoint's tokenizer and chat template."""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from halfweight import hub
from halfweight.errors import Error, InvalidArgument
from halfweight.files import read_text
from halfweight.vocabulary import find_vocabulary, read_tokenizer_config
from halfweight.vocabulary.interface import REPLACEMENT, Vocabulary, spelled_bytes

Message = Mapping[str, Any]

_FILES = "tokenizer.json, nor OPT's vocab.json and merges.txt, nor ChatGLM2's tokenizer.model"


class Tokenizer:
    """Runs the tokenizer of a folder."""

    def __init__(self, folder: Path, vocabulary: Vocabulary | None = None) -> None:
        """`vocabulary` is the folder's, if that has been read."""
        vocabulary = vocabulary or find_vocabulary(folder)
        if vocabulary is None:
            raise Error(f"{folder} has no {_FILES}: name the folder or Hub id of the model's tokenizer")
        self._folder = folder
        self._vocabulary = vocabulary
        self._config = read_tokenizer_config(folder)
        self.special_token_ids = vocabulary.special_token_ids
        self._anchor = self.encode("a", add_special_tokens=False)
        self._anchor_length = len(self.decode(self._anchor))
        self._pieces: dict[int, str] = {}

    @cached_property
    def token_count(self) -> int:
        """One more than the highest id."""
        return self._vocabulary.token_count()

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """`bos_token` and its like, which a config gives as strings or as objects."""
        named = {key: value for key, value in self._config.items() if key.endswith("_token")}
        contents = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
        return {key: value for key, value in contents.items() if isinstance(value, str)}

    @property
    def eos_token_id(self) -> int | None:
        token = self.special_tokens.get("eos_token")
        return None if token is None else self._vocabulary.token_to_id(token)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self._vocabulary.encode(_checked(text), add_special_tokens=add_special_tokens)

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return self._vocabulary.decode(token_ids, skip_special_tokens=skip_special_tokens)

    def decode_continuation(self, token_ids: Sequence[int]) -> str:
        """What the tokens add to a text. SentencePiece drops a leading space, so they are decoded after a letter."""
        return self.decode([*self._anchor, *token_ids])[self._anchor_length :]

    def piece(self, token_id: int) -> str:
        """One token's text."""
        if token_id not in self._pieces:
            self._pieces[token_id] = self.decode_continuation([token_id])
        return self._pieces[token_id]

    def piece_bytes(self, token_id: int) -> bytes:
        """One token's bytes, which need not be whole characters."""
        piece = self.piece(token_id)
        if REPLACEMENT in piece and REPLACEMENT not in (token := self._vocabulary.id_to_token(token_id)):
            return spelled_bytes(token)
        return piece.encode()

    def grammar_source(self) -> Any:
        """The vocabulary as `llguidance.LLTokenizer` takes it."""
        return self._vocabulary.grammar_source()

    def chat_template(self, *, with_tools: bool = False) -> str:
        path = self._folder / "chat_template.jinja"
        template = read_text(path) if path.exists() else self._config.get("chat_template")
        if template is None:
            template = self._vocabulary.default_chat_template
        if isinstance(template, list):
            named = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
            template = named.get("tool_use" if with_tools and "tool_use" in named else "default")
        if not isinstance(template, str):
            raise InvalidArgument(f"{self._folder} has no chat template: use generate, or an instruction-tuned model")
        return template

    def encode_chat(
        self,
        messages: Sequence[Message],
        *,
        chat_template: str | None = None,
        check_text: Callable[[str], None] | None = None,
        **variables: object,
    ) -> tuple[str, list[int]]:
        """The conversation as the model's prompt, in text and in tokens. `variables` reach the template.

        Only the template and the assistant's content can write special tokens. Elsewhere their spelling is plain text.
        `check_text` may refuse the text before it is tokenized.
        """
        from halfweight.chat_template import edit_users_text, plain_messages, render

        special_ids = self._vocabulary.spellings
        spellings = "|".join(map(re.escape, sorted(special_ids, key=len, reverse=True))) or "(?!)"
        # Put inside a spelling, it hides it until the template's own have been found. Digits outlast a change of case.
        mark = f"{secrets.randbits(64):020}"
        conversation = plain_messages(messages)
        conversation, variables = edit_users_text(
            conversation, variables, lambda text: re.sub(f"(?s)(?={spellings}).", rf"\g<0>{mark}", text)
        )
        source = chat_template or self.chat_template(with_tools=bool(variables.get("tools")))
        text = _checked(render(source, {**self.special_tokens, **variables, "messages": conversation}))
        plain = text.replace(mark, "")
        if check_text:
            check_text(plain)
        if mark not in text:
            return text, self._vocabulary.encode_conversation(text)

        token_ids = []
        for number, part in enumerate(re.split(f"({spellings})", text)):
            if number % 2:
                token_ids.append(special_ids[part])
            else:
                token_ids += self._vocabulary.encode_literal(part.replace(mark, ""))
        return plain, token_ids


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"character {error.start} of the text is not valid Unicode: use UTF-8") from None
    return text


def find_tokenizer(model_folder: Path | None, override: hub.Location | None) -> Tokenizer | None:
    """The tokenizer that the user named, or else the checkpoint's if it has one."""
    if override is not None:
        return Tokenizer(hub.tokenizer_folder(override))
    if model_folder is not None and (vocabulary := find_vocabulary(model_folder)):
        return Tokenizer(model_folder, vocabulary)
    return None


def require(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise InvalidArgument(
            f"text needs a tokenizer, and the model has no {_FILES}: "
            "name the folder or Hub id of one with the tokenizer option"
        )
    return tokenizer
