"""Cuts a file into the windows of tokens that pruning calibrates on, and those that it is judged on."""

from pathlib import Path
from typing import NamedTuple

from halfweight.corpus import read_corpus
from halfweight.errors import Error, InvalidArgument
from halfweight.tokenizer import Tokenizer

# Far above any tokenizer's rate on real text, so that an excerpt of this length fills its window.
_CHARACTERS_PER_TOKEN = 16
# The excerpts of even a small calibration have this many in all, which leaves text to hold out.
_LEAST_CHARACTERS = 1 << 16


class Windows(NamedTuple):
    calibration: list[list[int]]
    held_out: list[list[int]]


def cut_windows(
    path: Path,
    tokenizer: Tokenizer,
    samples: int,
    window: int,
    least_window: int | None = None,
    *,
    held_out: tuple[int, int] | None = None,
) -> Windows:
    """Up to `samples` windows that do not overlap, spread evenly over the file. Each begins as a prompt does.

    A file that fills none is one shorter window, if that has `least_window` tokens. `held_out` is the number and
    the length of the windows to take from the text between those; if there is too little of it, none is taken.
    """
    start = tokenizer.encode("")
    body = window - len(start)
    if body < 1:
        raise InvalidArgument(f"window is {window}, which leaves no room for text: raise --window")

    text = read_corpus(path)
    excerpt = max(window * _CHARACTERS_PER_TOKEN, _LEAST_CHARACTERS // samples)
    if len(text) > samples * excerpt:  # Tokenizing all of a large corpus would take minutes.
        text = "\n".join(text[offset : offset + excerpt] for offset in _spread(samples, len(text)))
    tokens = tokenizer.encode(text.strip(), add_special_tokens=False)
    count = min(samples, len(tokens) // body)
    if count == 0:
        least_window = least_window or window
        if len(start) + len(tokens) >= least_window:
            return Windows([start + tokens], [])
        raise Error(
            f"{path} is too short to calibrate on: it has {len(tokens)} tokens and one window takes {least_window}; "
            "give more text, lower --window, or leave --calibration out and the model writes its own"
        )
    offsets = _spread(count, len(tokens))
    gaps = [tokens[offset + body : end] for offset, end in zip(offsets, [*offsets[1:], len(tokens)], strict=True)]
    return Windows(
        [start + tokens[offset : offset + body] for offset in offsets],
        _held_out(gaps, start, *held_out) if held_out else [],
    )


def _held_out(gaps: list[list[int]], start: list[int], samples: int, window: int) -> list[list[int]]:
    body = max(window - len(start), 1)
    pieces = [gap[offset : offset + body] for gap in gaps for offset in range(0, len(gap) - body + 1, body)]
    return [start + pieces[i] for i in _spread(samples, len(pieces))] if len(pieces) >= samples else []


def _spread(count: int, length: int) -> list[int]:
    return [i * length // count for i in range(count)]
