"""Reads the text that models are calibrated and scored on."""

import json
import reprlib
from pathlib import Path

from halfweight.errors import Error
from halfweight.files import read_text

# C4, on which the papers calibrate, names its JSON Lines files .json.
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_FORM = 'each line must be one JSON object such as {"text": "A document."}'


def read_corpus(path: Path) -> str:
    """A text file as it is, or the documents of a JSON Lines file with an empty line between them."""
    text = read_text(path)
    if path.suffix.lower() not in _JSON_LINES:
        return text
    lines = enumerate(text.split("\n"), 1)  # splitlines would also cut at separators that a JSON string may hold.
    documents = (_document(line, f"line {number} of {path}") for number, line in lines if line.strip())
    return "\n\n".join(filter(None, documents))


def _document(line: str, place: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        raise Error(f"{place} is not valid JSON: {_FORM}") from None
    document = record.get("text") if isinstance(record, dict) else record
    if not isinstance(document, str):
        raise Error(f'{place} has no "text" string, but is {reprlib.repr(record)}: {_FORM}')
    try:
        document.encode()
    except UnicodeEncodeError as error:
        raise Error(f"{place} has half of a character, {document[error.start]!a}: remove it or the line") from None
    return document
