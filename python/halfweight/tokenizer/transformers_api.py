"""The methods and attributes of transformers' tokenizers, which scripts written for vLLM use on `get_tokenizer()`."""

import abc
import importlib
from collections.abc import Iterable, Sequence
from typing import Any, overload

from halfweight.errors import InvalidArgument
from halfweight.vocabulary.added_tokens import named_tokens
from halfweight.vocabulary.interface import Vocabulary
from halfweight.vocabulary.long_text import checked_unicode

_NO_LIMIT = int(1e30)  # transformers' `model_max_length` for a tokenizer that states none.


class BatchEncoding(dict[str, Any]):
    """`input_ids` and `attention_mask`, as keys and as attributes."""

    @property
    def input_ids(self) -> Any:
        return self["input_ids"]

    @property
    def attention_mask(self) -> Any:
        return self["attention_mask"]


class TransformersApi(abc.ABC):
    def __init__(self, vocabulary: Vocabulary, name_or_path: str) -> None:
        self.vocabulary = vocabulary
        self.name_or_path = name_or_path
        config = vocabulary.config
        self._named_tokens = named_tokens(config)
        # These are plain attributes, since scripts assign to them.
        self.bos_token: str | None = self._named_tokens.get("bos_token")
        self.eos_token: str | None = self._named_tokens.get("eos_token")
        self.unk_token: str | None = self._named_tokens.get("unk_token")
        self.pad_token: str | None = self._named_tokens.get("pad_token")
        self.padding_side: str = config.get("padding_side", "right")
        self.truncation_side: str = config.get("truncation_side", "right")
        self.model_max_length: int = config.get("model_max_length", _NO_LIMIT)

        # The tokens that `add_special_tokens` puts before and after a text.
        plain, framed = (vocabulary.encode("a", add_special_tokens=add) for add in (False, True))
        start = next((i for i in range(len(framed)) if framed[i : i + len(plain)] == plain), 0)
        self.start_ids, self.end_ids = framed[:start], framed[start + len(plain) :]

    @abc.abstractmethod
    def render_chat(self, messages: Sequence[Any], *, chat_template: str | None = None, **variables: object) -> str: ...

    @abc.abstractmethod
    def encode_chat(
        self, messages: Sequence[Any], *, chat_template: str | None = None, **variables: object
    ) -> tuple[str, list[int]]: ...

    @property
    def special_tokens_map(self) -> dict[str, str]:
        """The named special tokens, such as `bos_token`."""
        usual = {name: getattr(self, name) for name in ("bos_token", "eos_token", "unk_token", "pad_token")}
        return {name: token for name, token in (self._named_tokens | usual).items() if token is not None}

    @property
    def bos_token_id(self) -> int | None:
        return self.token_to_id(self.bos_token)

    @property
    def eos_token_id(self) -> int | None:
        return self.token_to_id(self.eos_token)

    @property
    def unk_token_id(self) -> int | None:
        return self.token_to_id(self.unk_token)

    @property
    def pad_token_id(self) -> int | None:
        return self.token_to_id(self.pad_token)

    @pad_token_id.setter
    def pad_token_id(self, token_id: int | None) -> None:
        self.pad_token = None if token_id is None else self.vocabulary.id_to_token(token_id)

    @property
    def all_special_ids(self) -> list[int]:
        return sorted(self.vocabulary.special_token_ids)

    @property
    def all_special_tokens(self) -> list[str]:
        return list(map(self.vocabulary.id_to_token, self.all_special_ids))

    @property
    def vocab_size(self) -> int:
        """The size of the base vocabulary, without the added tokens."""
        backend = self.vocabulary.backend
        return int(backend.get_vocab_size(with_added_tokens=False)) if backend else len(self)

    def __len__(self) -> int:
        backend = self.vocabulary.backend
        return int(backend.get_vocab_size()) if backend else self.vocabulary.token_count

    def __bool__(self) -> bool:
        return True  # Otherwise Python would call `__len__`, which is slow.

    def get_vocab(self) -> dict[str, int]:
        if backend := self.vocabulary.backend:
            return dict(backend.get_vocab())
        return {self.vocabulary.id_to_token(number): number for number in range(len(self))}

    def get_added_vocab(self) -> dict[str, int]:
        added = self.vocabulary.backend.get_added_tokens_decoder() if self.vocabulary.backend else {}
        return {token.content: number for number, token in added.items()}

    def token_to_id(self, token: str | None) -> int | None:
        return None if token is None else self.vocabulary.token_to_id(token)

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """A token that the vocabulary lacks gives `unk_token_id`."""
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        number = self.token_to_id(tokens)
        return self.unk_token_id if number is None else number

    def convert_ids_to_tokens(self, ids: Any, skip_special_tokens: bool = False) -> Any:
        """The vocabulary's own spellings, such as "Ġthe": one for an id, or a list for a list."""
        if isinstance(ids := _plain(ids), int):
            return self.vocabulary.id_to_token(ids)
        skipped = self.vocabulary.special_token_ids if skip_special_tokens else ()
        return [self.vocabulary.id_to_token(number) for number in ids if number not in skipped]

    def convert_tokens_to_string(self, tokens: Iterable[str]) -> str:
        return self.decode(list[int](self.convert_tokens_to_ids(tokens)))

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[str]:
        return list(map(self.vocabulary.id_to_token, self.encode(text, add_special_tokens=add_special_tokens)))

    @overload
    def encode(
        self,
        text: str,
        *,
        add_special_tokens: bool = True,
        truncation: bool | str | None = None,
        max_length: int | None = None,
    ) -> list[int]: ...
    @overload
    def encode(self, text: str, *, return_tensors: str, add_special_tokens: bool = True) -> Any: ...
    def encode(
        self,
        text: str,
        *,
        add_special_tokens: bool = True,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        return_tensors: str | None = None,
    ) -> Any:
        if not isinstance(text, str):
            raise InvalidArgument(f"the text is {text!r:.60}: give a string")
        token_ids = self.vocabulary.encode(checked_unicode(text), add_special_tokens=add_special_tokens)
        if truncation is None:
            truncation = max_length is not None
        if truncation and truncation != "do_not_truncate":
            token_ids = self._truncated(token_ids, max_length, framed=add_special_tokens)
        if return_tensors is None:
            return token_ids
        return self._batch([token_ids], False, None, return_tensors, single=True).input_ids

    @overload
    def decode(self, token_ids: int | Sequence[int], skip_special_tokens: bool = False) -> str: ...
    @overload
    def decode(self, token_ids: Sequence[Sequence[int]], skip_special_tokens: bool = False) -> list[str]: ...
    def decode(
        self, token_ids: Any, skip_special_tokens: bool = False, clean_up_tokenization_spaces: bool | None = None
    ) -> str | list[str]:
        """Takes an id, or a list, array or tensor of them. Several rows of ids give a text for each.

        `clean_up_tokenization_spaces` has no effect, as in transformers for the vocabularies of these models.
        """
        del clean_up_tokenization_spaces
        if type(token_ids) is not list and isinstance(token_ids := _plain(token_ids), int):
            token_ids = [token_ids]
        if token_ids and hasattr(token_ids[0], "__len__") and not isinstance(_plain(token_ids[0]), int):
            return self.batch_decode(token_ids, skip_special_tokens)
        return self.vocabulary.decode(token_ids, skip_special_tokens=skip_special_tokens)

    def batch_decode(
        self, sequences: Any, skip_special_tokens: bool = False, clean_up_tokenization_spaces: bool | None = None
    ) -> list[str]:
        del clean_up_tokenization_spaces
        return [self.decode(ids, skip_special_tokens) for ids in sequences]

    def __call__(
        self,
        text: str | Sequence[str],
        *,
        add_special_tokens: bool = True,
        padding: bool | str = False,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        return_tensors: str | None = None,
        return_attention_mask: bool = True,
        return_token_type_ids: bool | None = None,
    ) -> BatchEncoding:
        if return_token_type_ids:
            raise InvalidArgument("return_token_type_ids is True, but these models have no token types: leave it out")
        if truncation is None and padding:  # `max_length` is then the length to pad to.
            truncation = False
        rows = [
            self.encode(row, add_special_tokens=add_special_tokens, truncation=truncation, max_length=max_length)
            for row in ([text] if isinstance(text, str) else text)
        ]
        batch = self._batch(rows, padding, max_length, return_tensors, single=isinstance(text, str))
        if not return_attention_mask:
            del batch["attention_mask"]
        return batch

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        tools: Sequence[Any] | None = None,
        documents: Sequence[Any] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        *,
        padding: bool | str = False,
        truncation: bool = False,
        max_length: int | None = None,
        return_tensors: str | None = None,
        return_dict: bool = True,
        **variables: Any,
    ) -> Any:
        """A conversation, or each of a list of them, as text, as token ids, or as a `BatchEncoding`."""
        is_batch = (
            isinstance(conversation, Sequence) and len(conversation) and isinstance(conversation[0], list | tuple)
        )
        conversations = conversation if is_batch else [conversation]
        variables |= {
            "chat_template": chat_template,
            "tools": tools,
            "documents": documents,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }
        if not tokenize:
            texts = [self.render_chat(messages, **variables) for messages in conversations]
            return texts if is_batch else texts[0]
        rows = [self.encode_chat(messages, **variables)[1] for messages in conversations]
        if truncation:
            rows = [self._truncated(row, max_length, framed=False) for row in rows]
        batch = self._batch(rows, padding, max_length, return_tensors, single=not is_batch)
        return batch if return_dict else batch.input_ids

    def _truncated(self, token_ids: list[int], max_length: int | None, *, framed: bool) -> list[int]:
        """Truncates to `max_length`. `framed` says that the ids have start and end tokens, which are kept."""
        excess = len(token_ids) - (self.model_max_length if max_length is None else max_length)
        if excess <= 0:
            return token_ids
        before, after = (self.start_ids, self.end_ids) if framed else ([], [])
        inner = token_ids[len(before) : len(token_ids) - len(after)]
        return before + (inner[excess:] if self.truncation_side == "left" else inner[:-excess]) + after

    def _batch(
        self, rows: list[list[int]], padding: bool | str, max_length: int | None, tensors: str | None, *, single: bool
    ) -> BatchEncoding:
        masks = [[1] * len(row) for row in rows]
        if padding and padding != "do_not_pad":
            if (pad := self.pad_token_id) is None:
                raise InvalidArgument("padding needs a pad_token: set `tokenizer.pad_token = tokenizer.eos_token`")
            width = max_length if padding == "max_length" and max_length else max(map(len, rows), default=0)
            for row, mask in zip(rows, masks, strict=True):
                place, count = 0 if self.padding_side == "left" else len(row), width - len(row)
                row[place:place], mask[place:place] = [pad] * count, [0] * count
        if tensors is None:
            return BatchEncoding(input_ids=rows[0] if single else rows, attention_mask=masks[0] if single else masks)
        if tensors not in ("np", "pt"):
            raise InvalidArgument(f"return_tensors is {tensors!r}: choose np or pt")
        if len(set(map(len, rows))) > 1:
            raise InvalidArgument("return_tensors needs rows of one length: add padding=True")
        library = importlib.import_module("numpy" if tensors == "np" else "torch")
        return BatchEncoding(input_ids=library.asarray(rows), attention_mask=library.asarray(masks))


def _plain(ids: Any) -> Any:
    """An integer or a list, from an array, a tensor or any iterable."""
    if hasattr(ids, "tolist"):
        return ids.tolist()
    return ids if isinstance(ids, int) else list(ids)
