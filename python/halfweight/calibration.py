"""Cuts a text file into the windows of tokens that pruning calibrates on."""

from pathlib import Path

from halfweight.errors import Error, InvalidArgument
from halfweight.files import read_text
from halfweight.tokenizer import Tokenizer

# Far above any tokenizer's rate on real text, so that an excerpt of this length fills its window.
_CHARACTERS_PER_TOKEN = 16


def calibration_windows(
    path: Path, tokenizer: Tokenizer, samples: int, window: int, least_window: int | None = None
) -> list[list[int]]:
    """Up to `samples` windows that do not overlap, spread evenly over the file. Each begins as a prompt does.

    A file that fills none is one shorter window, if that has `least_window` tokens.
    """
    start = tokenizer.encode("")
    body = window - len(start)
    if body < 1:
        raise InvalidArgument(f"window is {window}, which leaves no room for text: raise --window")

    text = read_text(path)
    excerpt = window * _CHARACTERS_PER_TOKEN
    if len(text) > samples * excerpt:  # Tokenizing all of a large corpus would take minutes.
        text = "\n".join(text[offset : offset + excerpt] for offset in _spread(samples, len(text)))
    tokens = tokenizer.encode(text.strip(), add_special_tokens=False)
    count = min(samples, len(tokens) // body)
    if count == 0:
        least_window = least_window or window
        if len(start) + len(tokens) >= least_window:
            return [start + tokens]
        raise Error(
            f"{path} is too short to calibrate on: it has {len(tokens)} tokens and one window takes {least_window}; "
            "give more text, lower --window, or leave --calibration out and the model writes its own"
        )
    return [start + tokens[offset : offset + body] for offset in _spread(count, len(tokens))]


def _spread(count: int, length: int) -> list[int]:
    return [i * length // count for i in range(count)]
