"""A checkpoint's tokenizer and chat templates."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from halfweight import _native, hub
from halfweight.base.files import read_json_object, read_text
from halfweight.errors import Error, InvalidArgument
from halfweight.tokenizer.transformers_api import TransformersApi
from halfweight.vocabulary import FILES, find_vocabulary
from halfweight.vocabulary.interface import REPLACEMENT, Vocabulary, spelled_bytes
from halfweight.vocabulary.long_text import LengthLimit, checked_unicode, encode_within

if TYPE_CHECKING:
    from halfweight.chat.template import Template

Message = Mapping[str, Any]

_KEPT_TEMPLATES = 8


class Tokenizer(TransformersApi):
    """Runs the tokenizer of a folder."""

    def __init__(self, folder: Path, vocabulary: Vocabulary | None = None) -> None:
        """Pass `vocabulary` if the folder's has been read already."""
        vocabulary = vocabulary or find_vocabulary(folder)
        if vocabulary is None:
            raise Error(f"{folder} has no {FILES}: name the folder or Hub id of the model's tokenizer")
        self._folder = folder
        super().__init__(vocabulary, str(folder))
        self.special_token_ids = vocabulary.special_token_ids
        self._anchor = self.encode("a", add_special_tokens=False)
        self._anchor_length = len(self.decode(self._anchor))
        self._pieces: dict[int, str] = {}
        self._compiled: dict[tuple[str, ...], Template] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A pickle leaves out the compiled templates, whose escape marks are random and differ in each process."""
        return vars(self) | {"_compiled": {}}

    @property
    def token_count(self) -> int:
        return self.vocabulary.token_count

    def encode_prompt(
        self, text: str, limit: LengthLimit, *, add_special_tokens: bool = True
    ) -> tuple[str | None, list[int]]:
        """Returns the text (None if it was truncated) and its tokens. Raises `PromptTooLong`.

        A truncated prompt keeps the tokens that `add_special_tokens` adds, unless they would be all that is left.
        """
        encode = functools.partial(self.vocabulary.encode, add_special_tokens=add_special_tokens)
        token_ids, is_whole = encode_within(checked_unicode(text), encode, limit)
        if is_whole:
            return text, token_ids
        if add_special_tokens and len(token_ids) > len(self.start_ids) + len(self.end_ids):
            token_ids[: len(self.start_ids)] = self.start_ids
        return None, token_ids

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
        if REPLACEMENT in piece and REPLACEMENT not in (token := self.vocabulary.id_to_token(token_id)):
            return spelled_bytes(token)
        return piece.encode()

    @functools.cached_property
    def chat_template(self) -> str | dict[str, str] | None:
        """The source of the model's template, or of each by its name if there are several."""
        paths = {path.stem: path for path in sorted((self._folder / "additional_chat_templates").glob("*.jinja"))}
        if (default := self._folder / "chat_template.jinja").exists():
            paths["default"] = default
        stored = self.vocabulary.config.get("chat_template")
        if stored is None and not paths:
            stored = read_json_object(self._folder / "chat_template.json").get("chat_template")
        if isinstance(stored, list):
            stored = {entry.get("name"): entry.get("template") for entry in stored if isinstance(entry, dict)}
        elif not isinstance(stored, dict):
            stored = {"default": stored or self.vocabulary.default_chat_template}
        named: dict[str, str] = {}
        if "default" not in paths:  # The files are the newer form, and replace all that the config has.
            named |= {name: text for name, text in stored.items() if isinstance(text, str)}
        named |= {name: read_text(path) for name, path in paths.items()}
        return named["default"] if named.keys() == {"default"} else named or None

    def get_chat_template(self, chat_template: str | None = None, tools: object = None) -> str:
        """The Jinja source to use. `chat_template` is such a source, or the name of one of the model's templates."""
        own = self.chat_template
        named = own if isinstance(own, dict) else {"default": own} if own else {}
        if chat_template:
            return named.get(chat_template, chat_template)
        name = "tool_use" if tools and "tool_use" in named else "default"
        if name not in named:
            missing = "no default among its chat templates" if named else "no chat template"
            raise InvalidArgument(f"{self._folder} has {missing}: use generate, or an instruction-tuned model")
        return named[name]

    def compiled_template(self, source: str) -> "Template":
        from halfweight.chat.template import Template  # Only a chat needs Jinja.

        special_tokens = self.special_tokens_map
        key = (source, *special_tokens, *special_tokens.values())
        if (template := self._compiled.get(key)) is None:
            if len(self._compiled) >= _KEPT_TEMPLATES:
                self._compiled.clear()
            declared = self.vocabulary.config.get("chat_control_tokens")
            control_tokens = declared if isinstance(declared, list) else []
            template = self._compiled[key] = Template(source, self.vocabulary, special_tokens, control_tokens)
        return template

    def render_chat(self, messages: Sequence[Message], *, chat_template: str | None = None, **variables: object) -> str:
        """The conversation as the template writes it. `variables` reach the template."""
        template, rendered = self._render(messages, chat_template, variables)
        return template.text(rendered)

    def encode_chat(
        self, messages: Sequence[Message], *, chat_template: str | None = None, **variables: object
    ) -> tuple[str, list[int]]:
        """The text of `render_chat`, and its tokens. Only the template and the assistant can write control tokens.

        The template gets the conversation unchanged. `halfweight.chat.Chat` also rewrites what a template would drop.
        """
        template, rendered = self._render(messages, chat_template, variables)
        return template.text(rendered), template.encode(rendered)[0]

    def _render(
        self, messages: Sequence[Message], source: str | None, variables: dict[str, object]
    ) -> tuple["Template", str]:
        tools = variables.pop("tools", None)
        template = self.compiled_template(self.get_chat_template(source, tools))
        return template, template.render(*template.read(messages, tools, variables))


def find_tokenizer(model_folder: Path | None, override: hub.Location | None) -> Tokenizer | None:
    """The tokenizer that the user named, or else the checkpoint's if it has one."""
    if override is not None:
        return Tokenizer(hub.tokenizer_folder(override))
    if model_folder is not None and (vocabulary := find_vocabulary(model_folder)):
        return Tokenizer(model_folder, vocabulary)
    return None


def end_token_ids(tokenizer: Tokenizer | None, info: _native.EngineInfo) -> list[int]:
    """The tokens that end a text: the tokenizer's, which a model's config may omit, and then the config's."""
    tokens = dict.fromkeys((tokenizer.eos_token_id if tokenizer else None, *info.eos_token_ids))
    return [token for token in tokens if token is not None and token < info.vocab_size]


def require(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise InvalidArgument(
            f"text needs a tokenizer, and the model has no {FILES}: "
            "name the folder or Hub id of one with the tokenizer option"
        )
    return tokenizer
