"""The texts that `eval` and the reports score: passages of tokens that the library reads one at a time."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from halfweight import _native, writing
from halfweight._native import Passage
from halfweight.base.progress import Progress
from halfweight.corpus import Entry, RecordedChat, documents
from halfweight.corpus.calibration import encode_conversation
from halfweight.corpus.token_stream import encode_pieces
from halfweight.errors import InvalidArgument
from halfweight.tokenizer import Tokenizer

# The number and the length of the documents that the source writes, when there is no text to score.
_CPU_HELD_OUT = (16, 128)
_GPU_HELD_OUT = (64, 512)
_SCORING_STAGE = "Scoring text"
_TOKENS_COMPARED_AT_ONCE = 1024


class ScoredText:
    """Produces the passages to score, and estimates from them how far the scoring has got."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._tokens_read = 0
        self._share_read = 1.0

    def progress(self, stage: str, done: int, total: int) -> None:
        """The progress callback for the C++ library. It supplies the total, which the library usually lacks."""
        if stage == _SCORING_STAGE:
            estimate = max(done, round(self._tokens_read / self._share_read))
            total = min(total, estimate) if total else estimate
        self._progress(stage, done, total)

    def from_file(self, path: Path, tokenizer: Tokenizer, window: int | None = None) -> Iterator[Passage]:
        """A file's running text, and the assistant's replies in its conversations."""

        def note_share(_stage: str, done: int, total: int) -> None:
            if done and total:
                self._share_read = done / total

        for passage in _passages(documents(path, note_share), tokenizer, window or _native.EVAL_WINDOW):
            self._tokens_read += len(passage.tokens) - (passage.first_scored or 0)
            yield passage

    def written_by(
        self,
        source: Path,
        tokenizer: Tokenizer,
        engine_options: Mapping[str, Any],
        count: int | None = None,
        length: int | None = None,
    ) -> Iterator[Passage]:
        """Prose and chats whose prompts and seeds are the same in every run. `source` is loaded at the first read."""
        on_gpu = engine_options.get("device") != "cpu" and _native.cuda_available()
        usual_count, usual_length = _GPU_HELD_OUT if on_gpu else _CPU_HELD_OUT
        written = writing.held_out_text(
            source,
            tokenizer,
            engine_options,
            documents=count or usual_count,
            length=min(length or usual_length, engine_options.get("max_model_len") or length or usual_length),
            progress=self._progress,
        )
        self._tokens_read = sum(len(document.token_ids) - document.first_scored for document in written)
        for document in written:
            yield Passage(document.token_ids, document.first_scored, document.kind)


def _passages(parts: Iterable[Entry], tokenizer: Tokenizer, window: int) -> Iterator[Passage]:
    is_first_text = True
    for is_text, run in itertools.groupby(parts, lambda part: isinstance(part, str)):
        if is_text:
            yield from map(Passage, encode_pieces(tokenizer, map(str, run), add_special_tokens=is_first_text))
            is_first_text = False
            continue
        for conversation in run:
            assert isinstance(conversation, RecordedChat)
            yield from _replies(conversation, tokenizer, window)


def _replies(conversation: RecordedChat, tokenizer: Tokenizer, window: int) -> Iterator[Passage]:
    """Each reply is a passage of its own, since a template may write it differently once later turns follow it."""
    messages = conversation.messages
    for turn, message in enumerate(messages):
        if turn == 0 or message["role"] != "assistant":
            continue
        tokens = encode_conversation(tokenizer, conversation._replace(messages=messages[: turn + 1]))
        prompt = encode_conversation(tokenizer, conversation._replace(messages=messages[:turn]), opens_reply=True)
        shared = itertools.takewhile(bool, map(operator.eq, prompt, tokens))
        yield Passage(tokens, sum(shared), "chat")
        if len(tokens) > window:
            return


def check_same_vocabulary(tokenizer: Tokenizer, source_tokenizer: Tokenizer, model: str, source: str) -> None:
    """Refuses two tokenizers that spell an id differently. One may have further ids, such as a pad token."""
    shared = range(min(tokenizer.token_count, source_tokenizer.token_count))
    for start in shared[::_TOKENS_COMPARED_AT_ONCE]:
        ids = list(shared[start : start + _TOKENS_COMPARED_AT_ONCE])
        if tokenizer.decode(ids) == source_tokenizer.decode(ids):
            continue
        for token in ids:
            if (ours := tokenizer.piece(token)) != (theirs := source_tokenizer.piece(token)):
                raise InvalidArgument(
                    f"the vocabularies differ: token {token} is {ours!r} in {model} and {theirs!r} in {source}; "
                    "compare a model with the one that it was made from, or name one --tokenizer for both"
                )
