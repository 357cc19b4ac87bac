"""A run's data, which the source model writes: training rows of one length, and held-out documents to measure on."""

import dataclasses
import gc
import json
import math
import time
from array import array
from collections.abc import Callable

import torch

from halfweight import _native
from halfweight.base.progress import Progress
from halfweight.corpus.calibration import sample_windows
from halfweight.distill.fallback_sampler import TransformersSampler
from halfweight.distill.ranks import Ranks
from halfweight.distill.resources import RunPlan
from halfweight.distill.settings import Settings
from halfweight.distill.workspace import Workspace, flush
from halfweight.errors import Error
from halfweight.tokenizer import Tokenizer
from halfweight.writing import Document
from halfweight.writing.documents import pack
from halfweight.writing.sampler import EngineSampler, Sampler
from halfweight.writing.texts import held_out_documents, varied_documents

_HELD_OUT = "held-out.json"
_USERS_ROWS = "calibration.rows"
_TOKEN_BYTES = 4
# How many documents are written concurrently: by the engine on a GPU, by transformers on a GPU, and on the CPU.
_ENGINE_WIDTH, _FALLBACK_WIDTH, _CPU_WIDTH = 2048, 128, 32
# Documents still in progress when there is enough text are wasted. So a small text is written with less concurrency:
# one document for every this many tokens of it.
_TOKENS_FOR_EACH_AT_ONCE = 2048
# transformers pads a batch to its longest text, so one long document would slow all the others.
_FALLBACK_CONTEXT = 512
# The number and the length of the held-out documents.
_GPU_HELD_OUT, _CPU_HELD_OUT = (48, 384), (8, 128)
_LEAST_ROWS = 8
_SAVE_SECONDS = 30
# With a budget in minutes, this many tokens of the user's file are read for each second of it, at most.
_USERS_TOKENS_A_SECOND = {"cuda": 30_000, "cpu": 500}
# The user's rows are at most half of those drawn. Where they are fewer, each is repeated up to this many times.
_MOST_REPEATS = 4


def prepare(
    settings: Settings,
    workspace: Workspace,
    plan: RunPlan,
    tokenizer: Tokenizer,
    ranks: Ranks,
    progress: Progress,
    tell: Callable[[str], None],
) -> None:
    """Fills the workspace with text, or goes on from where an earlier attempt stopped. Each process writes a part."""
    if workspace.state.text_is_whole:
        return
    users_rows = _users_rows(settings, plan, tokenizer, ranks, progress) if ranks.is_first else b""
    workspace.state.window = plan.window
    if ranks.is_first:
        workspace.save()
        (workspace.folder / _USERS_ROWS).write_bytes(users_rows)
    ranks.wait_for_all()

    sampler = _sampler(settings, plan, tokenizer, ranks, progress, tell)
    if ranks.is_first:
        count, length = _GPU_HELD_OUT if ranks.device.type == "cuda" else _CPU_HELD_OUT
        documents = held_out_documents(sampler, tokenizer, documents=count, length=length, progress=progress)
        (workspace.folder / _HELD_OUT).write_text(json.dumps(list(map(dataclasses.asdict, documents))))
    _write_rows(sampler, settings, workspace, tokenizer, ranks, progress)
    del sampler  # Frees its memory for training.
    gc.collect()
    torch.cuda.empty_cache()

    ranks.wait_for_all()
    workspace.state.text_is_whole = True
    if ranks.is_first:
        for name in (_HELD_OUT, _USERS_ROWS):
            flush(workspace.folder / name)
        workspace.save()


def _users_rows(settings: Settings, plan: RunPlan, tokenizer: Tokenizer, ranks: Ranks, progress: Progress) -> bytes:
    if settings.calibration is None:
        return b""
    if settings.seconds is None:
        tokens = (settings.tokens or 0) / 2
    else:
        tokens = settings.seconds * _USERS_TOKENS_A_SECOND[ranks.device.type] * ranks.count
    rows = sample_windows(settings.calibration, tokenizer, math.ceil(tokens / plan.window), plan.window, None, progress)
    return b"".join(row.tobytes() for row in rows)


def _sampler(
    settings: Settings,
    plan: RunPlan,
    tokenizer: Tokenizer,
    ranks: Ranks,
    progress: Progress,
    tell: Callable[[str], None],
) -> Sampler:
    on_gpu = ranks.device.type == "cuda"
    most = max(
        _CPU_WIDTH, (settings.tokens or 1 << 40) // settings.recipe.epochs // _TOKENS_FOR_EACH_AT_ONCE // ranks.count
    )
    try:
        if on_gpu and not _native.cuda_available():
            raise Error("this build of it cannot use the GPU")
        width = min(_ENGINE_WIDTH if on_gpu else _CPU_WIDTH, most)
        options = {"device": ranks.device.type, "max_num_batched_tokens": 2 * _ENGINE_WIDTH if on_gpu else None}
        return EngineSampler(settings.source, tokenizer, options, width=width, context=plan.window, progress=progress)
    except Error as error:
        tell(f"transformers writes the training text, which is slower, as the engine cannot: {error}")
    width = min(_FALLBACK_WIDTH if on_gpu else _CPU_WIDTH, most)
    context = min(plan.window, _FALLBACK_CONTEXT)
    return TransformersSampler(settings.source, tokenizer, ranks, width=width, context=context)


def _write_rows(
    sampler: Sampler, settings: Settings, workspace: Workspace, tokenizer: Tokenizer, ranks: Ranks, progress: Progress
) -> None:
    path, window, recipe = workspace.folder / f"written-{ranks.rank}.rows", workspace.state.window, settings.recipe
    began = workspace.state.writing_began = workspace.state.writing_began or workspace.seconds
    saved = time.monotonic()
    with path.open("ab") as file:
        count = file.tell() // (window * _TOKEN_BYTES)
        file.truncate(count * window * _TOKEN_BYTES)  # An attempt that was killed may have left a part of a row.

        def share_written() -> float:
            if settings.seconds is None:
                share = count * window * recipe.epochs * ranks.count / (settings.tokens or 1)
            else:
                # Loading takes a while, which must not leave a short run without text.
                seconds = recipe.writing_share * settings.seconds
                share = (workspace.seconds - began) / max(seconds - began, seconds / 2)
            return min(share, count / _LEAST_ROWS, 1)

        # The count is in the seed, so that a resumed run does not write the same documents again.
        documents = varied_documents(sampler, tokenizer, length=window, seed=(settings.seed, ranks.rank, count))
        rows = pack(documents, window)
        while (share := share_written()) < 1:
            progress("Writing training text", int(1000 * share), 1000)
            file.write(array("i", next(rows).token_ids))
            count += 1
            if ranks.is_first and time.monotonic() > saved + _SAVE_SECONDS:
                workspace.save()
                saved = time.monotonic()
    flush(path)


class TrainingData:
    """The text in a workspace. Its rows are memory-mapped, and read only when they are drawn."""

    def __init__(self, workspace: Workspace, seed: int) -> None:
        window = workspace.state.window
        paths = [workspace.folder / _USERS_ROWS, *sorted(workspace.folder.glob("written-*.rows"))]
        sizes = [path.stat().st_size // (window * _TOKEN_BYTES) for path in paths]
        self._files = [
            torch.from_file(str(path), size=rows * window, dtype=torch.int32).view(rows, window)
            for path, rows in zip(paths, sizes, strict=True)
        ]
        self._seed = seed
        own = sum(sizes[1:])
        used = min(sizes[0], own)
        self.users_tokens, self.written_tokens = used * window, own * window
        repeats = min(own // max(used, 1), _MOST_REPEATS)
        self._places = [(0, row * sizes[0] // used) for row in range(used)] * repeats
        self._places += [(file, row) for file in range(1, len(sizes)) for row in range(sizes[file])]
        self._epoch, self._order = -1, list[int]()
        self.held_out = [Document(**fields) for fields in json.loads((workspace.folder / _HELD_OUT).read_text())]

    def token_counts(self, vocab_size: int) -> torch.Tensor:
        """How often each token occurs in the text."""
        return torch.stack([torch.bincount(rows.flatten(), minlength=vocab_size) for rows in self._files]).sum(0)

    def rows(self, first: int, count: int) -> torch.Tensor:
        """`count` rows from position `first` of the endless training sequence, in which each epoch is a new shuffle."""
        rows = []
        for number in range(first, first + count):
            epoch, place = divmod(number, len(self._places))
            if epoch != self._epoch:
                generator = torch.Generator().manual_seed(hash((self._seed, epoch)) % 2**63)
                self._epoch, self._order = epoch, torch.randperm(len(self._places), generator=generator).tolist()
            file, row = self._places[self._order[place]]
            rows.append(self._files[file][row])
        return torch.stack(rows).long()
