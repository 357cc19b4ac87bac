"""The texts that are written for calibrating, for training and for measuring."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from halfweight import _native
from halfweight.base.progress import Progress, no_progress
from halfweight.errors import InvalidArgument
from halfweight.tokenizer import Tokenizer
from halfweight.writing.author import Author
from halfweight.writing.documents import Document, pack
from halfweight.writing.prompts import HELD_OUT_QUESTIONS
from halfweight.writing.sampler import EngineSampler, Sampler, Script, run_scripts

_MOST_AT_ONCE = 256


def varied_documents(sampler: Sampler, tokenizer: Tokenizer, *, length: int, seed: object) -> Iterator[Document]:
    """An endless stream of documents: prose and chats in turn, or prose alone if the model has no chat template."""
    author = Author(tokenizer, sampler, length)
    kinds = itertools.cycle((author.chat, author.prose) if author.can_chat else (author.prose,))
    scripts = (kind(f"training {seed} {number}") for number, kind in enumerate(kinds))
    return (document for _, document in run_scripts(sampler, scripts))


def held_out_documents(
    sampler: Sampler, tokenizer: Tokenizer, *, documents: int, length: int, progress: Progress = no_progress
) -> list[Document]:
    """Documents to measure on. Their questions and seeds are the same in every run, and are never used to train."""
    author = Author(tokenizer, sampler, length)

    def script(number: int) -> Script:
        if author.can_chat and number % 2:
            return author.chat(f"held out {number}", HELD_OUT_QUESTIONS[number // 2 % len(HELD_OUT_QUESTIONS)])
        return author.prose(f"held out {number}")

    written: dict[int, Document] = {}
    for number, document in run_scripts(sampler, map(script, range(documents))):
        written[number] = document
        progress("Writing held-out text", len(written), documents)
    return [written[number] for number in range(documents)]


def held_out_text(
    folder: Path,
    tokenizer: Tokenizer,
    engine_options: Mapping[str, Any],
    *,
    documents: int,
    length: int,
    progress: Progress = no_progress,
) -> list[Document]:
    """Loads the model in `folder`, and has it write `held_out_documents`."""
    width = min(documents, _MOST_AT_ONCE)
    sampler = EngineSampler(folder, tokenizer, engine_options, width=width, context=length, progress=progress)
    return held_out_documents(sampler, tokenizer, documents=documents, length=length, progress=progress)


def calibration_text(
    folder: Path,
    tokenizer: Tokenizer,
    engine_options: Mapping[str, Any],
    *,
    samples: int,
    window: int,
    seed: int,
    progress: Progress = no_progress,
) -> list[Document]:
    """Loads the model in `folder`, and has it write `samples` windows of exactly `window` tokens."""
    if not 2 <= window <= (context := _native.context_length(folder)):
        raise InvalidArgument(f"window is {window}: give from 2 to the model's context of {context} tokens")
    # What is still being written when the last window is full is lost, so not all windows are written at once.
    width = min((samples + 1) // 2, _MOST_AT_ONCE)
    sampler = EngineSampler(folder, tokenizer, engine_options, width=width, context=window, progress=progress)
    windows: list[Document] = []
    progress("Writing calibration text", 0, samples)
    for row in itertools.islice(pack(varied_documents(sampler, tokenizer, length=window, seed=seed), window), samples):
        windows.append(row)
        progress("Writing calibration text", len(windows), samples)
    return windows
