"""Cuts a file into the windows of tokens that pruning and training calibrate on."""

import bisect
import contextlib
import itertools
import shutil
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

from halfweight.base.files import reading
from halfweight.base.progress import Progress, no_progress
from halfweight.corpus import Entry, RecordedChat, documents
from halfweight.corpus.token_stream import encode_pieces
from halfweight.errors import Error, InvalidArgument
from halfweight.tokenizer import Tokenizer

# Only excerpts of a large file are tokenized, sized by a generous guess of the characters in a token. Past a million
# tokens the guess is tighter, since the average is steadier by then and tokenizing takes minutes.
_CHARACTERS_PER_TOKEN = 16
_MANY_TOKENS = 1 << 20
_CHARACTERS_PER_FURTHER_TOKEN = 6
_LEAST_CHARACTERS = 1 << 16
_MOST_EXCERPTS = 1024


def sample_windows(
    path: Path,
    tokenizer: Tokenizer,
    samples: int,
    window: int,
    least_window: int | None = None,
    progress: Progress = no_progress,
) -> "list[array[int]]":
    """Up to `samples` windows that do not overlap, spread evenly over the file. Each begins as a prompt does.

    A file that is too short for one window gives a shorter window, if it has `least_window` tokens. Memory use depends
    on the size of the sample, and not on that of the file.
    """
    start = array("i", tokenizer.encode(""))
    body = window - len(start)
    if body < 1:
        raise InvalidArgument(f"window is {window}, which leaves no room for text: raise --window")
    with _rereadable(path) as file:
        tokens, openings = _tokenize(_excerpts(file, samples, window, progress), tokenizer)

    count = min(samples, len(tokens) // (window if openings else body))
    if count == 0:
        whole = tokens if openings[:1] == [0] else start + tokens
        least_window = least_window or window
        if len(whole) >= least_window:
            return [whole[:window]]
        raise Error(
            f"{path} is too short to calibrate on: it has {len(tokens)} tokens and one window takes {least_window}; "
            "give more text, lower --window, or leave --calibration out and the model writes its own"
        )
    windows = []
    for begin, end in itertools.pairwise([*_spread(count, len(tokens)), len(tokens)]):
        # Wherever there is room, a window opens with a conversation, whose template has written the start token.
        following = bisect.bisect_left(openings, begin)
        if following < len(openings) and openings[following] + window <= end:
            windows.append(tokens[openings[following] : openings[following] + window])
        else:
            windows.append(start + tokens[begin : begin + body])
    return windows


def encode_conversation(tokenizer: Tokenizer, conversation: RecordedChat, *, opens_reply: bool = False) -> list[int]:
    """The tokens that the model would see if it had had this conversation through `LLM.chat` or the server.

    With `opens_reply`, they end with the prompt for the assistant's next turn.
    """
    from halfweight.chat import Chat  # It brings Jinja, which plain text does not need.

    try:
        prompt = Chat(tokenizer).prepare(
            conversation.messages, tools=conversation.tools, add_generation_prompt=opens_reply
        )
    except InvalidArgument as error:
        raise InvalidArgument(f"{conversation.place} is a conversation that the model cannot take: {error}") from None
    return prompt.token_ids


@contextlib.contextmanager
def _rereadable(path: Path) -> Iterator[Path]:
    """The path, or if it is a pipe, a temporary copy of what it carries."""
    if not path.is_fifo():
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="halfweight-") as folder:
        copy = Path(folder, path.name)
        with reading(path), path.open("rb") as source, copy.open("wb") as target:
            shutil.copyfileobj(source, target)
        yield copy


def _characters(document: Entry) -> int:
    return len(document) if isinstance(document, str) else document.characters


def _excerpts(path: Path, samples: int, window: int, progress: Progress) -> Iterator[Entry]:
    """Evenly spaced parts of the file that are enough for the windows, or all of a small file."""
    tokens = samples * window
    wanted = min(tokens, _MANY_TOKENS) * _CHARACTERS_PER_TOKEN
    wanted += max(tokens - _MANY_TOKENS, 0) * _CHARACTERS_PER_FURTHER_TOKEN
    count = min(samples, _MOST_EXCERPTS)
    length = max(wanted, _LEAST_CHARACTERS) // count
    total = sum(map(_characters, documents(path, progress)))
    if total <= count * length:
        yield from documents(path, progress)
        return

    spans = [(begin, begin + length) for begin in reversed(_spread(count, total))]
    position = 0
    for document in documents(path, progress):
        after = position + _characters(document)
        if isinstance(document, RecordedChat) and spans[-1][0] < after:
            yield document  # A conversation is never cut, since its template needs all of it.
        while spans and spans[-1][0] < after:
            begin, end = spans[-1]
            if isinstance(document, str):
                yield document[max(begin - position, 0) : end - position] + "\n" * (end <= after)
            if end > after:
                break
            spans.pop()
        if not spans:
            return
        position = after


def _tokenize(parts: Iterable[Entry], tokenizer: Tokenizer) -> "tuple[array[int], list[int]]":
    """The tokens of all parts, and the offset at which each conversation opens."""
    tokens, openings = array("i"), []
    for is_text, run in itertools.groupby(parts, lambda part: isinstance(part, str)):
        if is_text:
            for ids in encode_pieces(tokenizer, _stripped(map(str, run)), add_special_tokens=False):
                tokens.extend(ids)
            continue
        for conversation in run:
            assert isinstance(conversation, RecordedChat)
            openings.append(len(tokens))
            tokens.extend(encode_conversation(tokenizer, conversation))
    return tokens, openings


def _stripped(pieces: Iterable[str]) -> Iterator[str]:
    """The pieces of a text, without the white space at its two ends."""
    held: list[str] = []
    for number, piece in enumerate(itertools.dropwhile(lambda piece: not piece.strip(), pieces)):
        if visible := piece.rstrip():
            yield from held
            yield visible if number else visible.lstrip()
            held = []
        held.append(piece[len(visible) :])


def _spread(count: int, length: int) -> list[int]:
    return [i * length // count for i in range(count)]
