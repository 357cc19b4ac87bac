"""Reads the text files that users and checkpoints bring."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from halfweight.errors import Error

MAX_CHARACTERS = 1_000_000_000
_BLOCK_CHARACTERS = 1 << 16


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a failure to read or decode the file into an `Error` that names it."""
    try:
        yield
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8 text: save it as plain text in UTF-8") from None
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from None


def without_zero_bytes(text: str, path: Path) -> str:
    """UTF-16 and many binary files pass for UTF-8, and their zero bytes give them away."""
    if "\0" in text:
        raise Error(f"{path} is not UTF-8 text (it holds a zero byte): save it as plain text in UTF-8")
    return text


def text_blocks(file: TextIO, path: Path) -> Iterator[str]:
    while block := file.read(_BLOCK_CHARACTERS):
        yield without_zero_bytes(block, path)


def read_text(path: Path) -> str:
    """UTF-8 text with or without a byte-order mark, its line ends as newlines."""
    with reading(path), path.open(encoding="utf-8-sig") as file:
        # One read of the limit would set that much memory aside, however short the file.
        blocks = itertools.islice(text_blocks(file, path), MAX_CHARACTERS // _BLOCK_CHARACTERS + 1)
        text = "".join(blocks)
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
