"""Reads the text files that users and checkpoints bring."""

import json
from pathlib import Path
from typing import Any

from halfweight.errors import Error

MAX_CHARACTERS = 1_000_000_000


def read_text(path: Path) -> str:
    """UTF-8 text with or without a byte-order mark, its line ends as newlines."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8 text: save it as plain text in UTF-8") from None
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    if "\0" in text:
        raise Error(f"{path} is not UTF-8 text (it holds a zero byte): save it as plain text in UTF-8")
    if len(text) > MAX_CHARACTERS:
        raise Error(f"{path} has over {MAX_CHARACTERS:,} characters: give a part of it")
    return text


def read_json_object(path: Path) -> dict[str, Any]:
    """The object in a checkpoint's JSON file; empty if there is no such file."""
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not valid JSON ({error}): download it again") from None
    if not isinstance(content, dict):
        raise Error(f"{path} does not hold a JSON object: download it again")
    return content
