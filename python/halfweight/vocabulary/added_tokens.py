"""The added and special tokens that a tokenizer's config declares, whichever files hold its vocabulary."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken

from halfweight.base.files import read_json_object
from halfweight.errors import Error

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def listed_tokens(folder: Path, config: Mapping[str, Any]) -> dict[int, AddedToken]:
    """The added tokens by id, in order. Older checkpoints list them in `added_tokens.json`, and not in the config."""
    path = folder / "tokenizer_config.json"
    try:
        listed = config.get("added_tokens_decoder")
        if not listed:
            path = folder / "added_tokens.json"
            special = {token.content for token in _special_tokens(config)}
            ids = read_json_object(path)
            listed = {ids[content]: {"content": content, "special": content in special} for content in ids}
        return {int(number): _token(listed[number]) for number in sorted(listed, key=int)}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise Error(
            f"added_tokens_decoder or another list of tokens in {path} is malformed: download it again"
        ) from None


def add_tokens(
    backend: tokenizers.Tokenizer, listed: Mapping[int, AddedToken], config: Mapping[str, Any], *, only_known: bool
) -> None:
    """Adds the declared tokens, as special if any file says so. `only_known` skips those that no file gives an id."""
    present = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    wanted = dict(present)
    for token in listed.values():
        is_special = token.special or (token.content in present and present[token.content].special)
        wanted[token.content] = _changed(token, special=is_special)
    for token in _special_tokens(config):
        if token.content not in wanted and not (only_known and backend.token_to_id(token.content) is None):
            wanted[token.content] = token
    # Early Llama 2 files normalize their special tokens, which are then found only after a space.
    tokens = [_changed(token, normalized=False) if token.special else token for token in wanted.values()]
    backend.add_tokens([token for token in tokens if repr(token) != repr(present.get(token.content))])


def add_start_and_end(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    """Puts the tokens that `add_bos_token` and `add_eos_token` ask for around every prompt."""
    named = named_tokens(config)
    ends = {end: named[key] for end in ("bos", "eos") if (key := f"{end}_token") in named and config.get(f"add_{key}")}
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=[name for name in ("bos", "$A", "eos") if name in ends or name == "$A"],
        special_tokens=[{"id": k, "ids": [backend.token_to_id(v)], "tokens": [v]} for k, v in ends.items()],
    )


def named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """The text of each named special token, such as `bos_token`."""
    return {key: text for key, value in config.items() if key.endswith("_token") and (text := token_text(value))}


def token_text(token: object) -> str | None:
    """A config gives a token as a string or as an object. None if it is neither."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _special_tokens(config: Mapping[str, Any]) -> list[AddedToken]:
    """The named special tokens, such as `bos_token`, followed by the config's list of extra ones."""
    order = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token")
    values: list[Any] = [config.get(key) for key in (*order, *config) if key.endswith("_token")]
    further = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    values += further.values() if isinstance(further, dict) else further if isinstance(further, list) else []
    return [_changed(_token(value), special=True) for value in values if token_text(value)]


def _token(token: str | Mapping[str, Any]) -> AddedToken:
    if isinstance(token, str):
        return AddedToken(token)
    return AddedToken(token["content"], **{flag: bool(token[flag]) for flag in _FLAGS if flag in token})


def _changed(token: AddedToken, **flags: bool) -> AddedToken:
    return AddedToken(token.content, **{flag: getattr(token, flag) for flag in _FLAGS} | flags)
