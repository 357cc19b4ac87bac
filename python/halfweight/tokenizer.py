"""A checkpoint's tokenizer and chat template."""

import copy
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from halfweight import hub
from halfweight.errors import Error, InvalidArgument
from halfweight.files import read_json_object, read_text

Message = Mapping[str, Any]


class Tokenizer:
    """Runs the `tokenizer.json` of a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        path = folder / "tokenizer.json"
        source = read_text(path)
        try:
            self._backend = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # The library has no exception type of its own.
            raise Error(f"{path} is not a valid tokenizer ({error}): download it again") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        # Early Llama 2 files normalize their special tokens, which are then found only after a space.
        special = [token for token in self._backend.get_added_tokens_decoder().values() if token.special]
        self._backend.add_special_tokens([token.content for token in special if token.normalized])

        self._config = read_json_object(folder / "special_tokens_map.json")
        self._config |= {
            key: value for key, value in read_json_object(folder / "tokenizer_config.json").items() if value is not None
        }
        self._add_tokens_of_config()
        added = self._backend.get_added_tokens_decoder()
        self._special_ids = {token.content: token_id for token_id, token in added.items() if token.special}
        self.special_token_ids = frozenset(self._special_ids.values())
        self._anchor = self.encode("a", add_special_tokens=False)
        self._anchor_length = len(self.decode(self._anchor))
        self._pieces: dict[int, str] = {}

    def _add_tokens_of_config(self) -> None:
        """Some checkpoints, Qwen's among them, list added tokens in `tokenizer_config.json` alone."""
        try:
            listed = sorted(self._config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
            missing = [token for _, token in listed if self._backend.token_to_id(token["content"]) is None]
            self._backend.add_tokens([tokenizers.AddedToken(**token) for token in missing])
        except (AttributeError, KeyError, TypeError, ValueError):
            path = self._folder / "tokenizer_config.json"
            raise Error(f"added_tokens_decoder in {path} is malformed: download the file again") from None

    @cached_property
    def token_count(self) -> int:
        """One more than the highest id."""
        return int(max(self._backend.get_vocab().values(), default=-1)) + 1

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """`bos_token` and its like, which a config gives as strings or as objects."""
        named = {key: value for key, value in self._config.items() if key.endswith("_token")}
        contents = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
        return {key: value for key, value in contents.items() if isinstance(value, str)}

    @property
    def eos_token_id(self) -> int | None:
        token = self.special_tokens.get("eos_token")
        return None if token is None else self._backend.token_to_id(token)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return _encode(self._backend, text, add_special_tokens=add_special_tokens)

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return str(self._backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens))

    def decode_continuation(self, token_ids: Sequence[int]) -> str:
        """What the tokens add to a text. SentencePiece drops a leading space, so they are decoded after a letter."""
        return self.decode([*self._anchor, *token_ids])[self._anchor_length :]

    def piece(self, token_id: int) -> str:
        """One token's text."""
        if token_id not in self._pieces:
            self._pieces[token_id] = self.decode_continuation([token_id])
        return self._pieces[token_id]

    def chat_template(self, *, with_tools: bool = False) -> str:
        path = self._folder / "chat_template.jinja"
        template = read_text(path) if path.exists() else self._config.get("chat_template")
        if isinstance(template, list):
            named = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
            template = named.get("tool_use" if with_tools and "tool_use" in named else "default")
        if not isinstance(template, str):
            raise InvalidArgument(f"{self._folder} has no chat template: use generate, or an instruction-tuned model")
        return template

    def encode_chat(
        self, messages: Sequence[Message], *, chat_template: str | None = None, **variables: object
    ) -> tuple[str, list[int]]:
        """The conversation as the model's prompt, in text and in tokens. `variables` reach the template.

        Only the template and the assistant's content can write special tokens. Elsewhere their spelling is plain text.
        """
        from halfweight.chat_template import edit_users_text, plain_messages, render

        spellings = "|".join(map(re.escape, sorted(self._special_ids, key=len, reverse=True))) or "(?!)"
        # Put inside a spelling, it hides it until the template's own have been found. Digits outlast a change of case.
        mark = f"{secrets.randbits(64):020}"
        conversation = plain_messages(messages)
        conversation, variables = edit_users_text(
            conversation, variables, lambda text: re.sub(f"(?s)(?={spellings}).", rf"\g<0>{mark}", text)
        )
        source = chat_template or self.chat_template(with_tools=bool(variables.get("tools")))
        text = render(source, {**self.special_tokens, **variables, "messages": conversation})
        if mark not in text:
            return text, self.encode(text, add_special_tokens=False)

        token_ids = []
        for number, part in enumerate(re.split(f"({spellings})", text)):
            if number % 2:
                token_ids.append(self._special_ids[part])
            else:
                token_ids += _encode(self._literal_backend, part.replace(mark, ""), add_special_tokens=False)
        return text.replace(mark, ""), token_ids

    @cached_property
    def _literal_backend(self) -> tokenizers.Tokenizer:
        backend = copy.deepcopy(self._backend)
        backend.encode_special_tokens = True
        return backend


def _encode(backend: tokenizers.Tokenizer, text: str, *, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"character {error.start} of the text is not valid Unicode: use UTF-8") from None
    # Unlike `encode`, this releases the GIL and computes no offsets.
    (encoding,) = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    return list(encoding.ids)


def find_tokenizer(model_folder: Path | None, override: hub.Location | None) -> Tokenizer | None:
    """The tokenizer that the user named, or else the checkpoint's if it has one."""
    if override is not None:
        return Tokenizer(hub.tokenizer_folder(override))
    if model_folder is not None and (model_folder / "tokenizer.json").exists():
        return Tokenizer(model_folder)
    return None


def require(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise InvalidArgument(
            "text needs a tokenizer, and the model has no tokenizer.json: "
            "name the folder or Hub id of one with the tokenizer option"
        )
    return tokenizer
