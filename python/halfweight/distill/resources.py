"""Sizes a run to its device, and says before any work if the memory or the disk is too small for it."""

import math
import shutil
import statistics
from dataclasses import dataclass
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from halfweight import _native
from halfweight.base.units import size_text
from halfweight.distill import loading
from halfweight.distill.anatomy import blocks_of, embedding_shape, matrices_of, text_config, weight_count
from halfweight.distill.draft.head import UNROLLED_DRAFTS, Head, HeadShape
from halfweight.distill.quantized_checkpoint import group_size_for
from halfweight.distill.ranks import Ranks
from halfweight.distill.settings import Settings
from halfweight.distill.workspace import Workspace
from halfweight.errors import Error, InvalidArgument, OutOfMemory

_GPU_WINDOW, _CPU_WINDOW = 2048, 256
_CPU_PASS_TOKENS = 1024
# The work wanted in one forward and backward pass, as tokens x weights. With less, the GPU is not kept busy.
_GPU_PASS_WORK = 1.4e13
_GPU_PASS_TOKENS = range(4096, 32768)
# A budget in tokens is cut into at least this many steps, if its rows allow it.
_STEPS_OF_A_SMALL_BUDGET = 250
# Compiling takes about half a minute, and makes a step less than half as long.
_SECONDS_WORTH_COMPILING = 100
_WORK_WORTH_COMPILING = 5e14
# Bytes kept free for the libraries, and for what the optimizer holds while it updates one stack of matrices.
_GPU_RESERVE = 3 << 30


@dataclass(frozen=True)
class RunPlan:
    window: int
    """The tokens in a row of text."""
    rows: int
    """The micro-batch size: the rows in one forward and backward pass of one process."""
    recomputes: bool
    """Whether to use activation checkpointing, since there is no room to keep the blocks' activations."""
    compiles: bool
    hidden_size: int
    vocab_size: int
    trained_matrices: int
    trained_weights: int
    first_sparsity: float
    """The sparsity of the model that training starts from."""
    group_size: int | None
    """The weights in an int4 group, or None if the run does not quantize."""


class _Memory(NamedTuple):
    """The bytes that training takes in each process."""

    fixed: int
    for_a_token: dict[bool, float]
    """Without activation checkpointing (False), and with it (True) where that is possible."""


def plan_run(settings: Settings, workspace: Workspace, ranks: Ranks) -> RunPlan:
    if not settings.draft:
        loading.require_plain(settings.source)
    model = loading.skeleton(settings.source)
    if settings.start is not None:
        _check_same_shapes(model, loading.skeleton(settings.start), settings)
    on_gpu, config, weights = ranks.device.type == "cuda", text_config(model), weight_count(model)
    context = getattr(config, "max_position_embeddings", None) or math.inf
    window = workspace.state.window or settings.window or int(min(_GPU_WINDOW if on_gpu else _CPU_WINDOW, context))
    if not 16 <= window <= context:
        raise InvalidArgument(f"--window is {window}: give from 16 to the model's context of {context} tokens")
    _check_divisible(model, ranks.count)
    group_size = group_size_for(model, settings.group_size) if settings.quantizes else None
    with torch.device("meta"):
        head = Head(HeadShape.for_model(model)) if settings.draft else None
    trained = [matrix.weight for matrix in matrices_of(model)] if head is None else head.matrices()
    if ranks.is_first:
        _check_disk(settings, weights, head, workspace)

    is_long = (
        settings.seconds - workspace.seconds >= _SECONDS_WORTH_COMPILING
        if settings.seconds is not None
        else (settings.tokens or 0) * weights >= _WORK_WORTH_COMPILING * ranks.count
    )
    compiles = on_gpu and is_long
    wanted = min(max(_GPU_PASS_WORK / weights, _GPU_PASS_TOKENS.start), _GPU_PASS_TOKENS.stop)
    wanted = min(
        wanted if on_gpu else _CPU_PASS_TOKENS, (settings.tokens or math.inf) / _STEPS_OF_A_SMALL_BUDGET / ranks.count
    )
    memory = _student_memory(model, compiles, group_size, ranks) if head is None else _head_memory(model, head, ranks)
    fitting, recomputes = _fit(memory, weights, settings, window, ranks)
    return RunPlan(
        window=window,
        rows=max(1, min(round(wanted / window), fitting)),
        recomputes=recomputes,
        compiles=compiles,
        hidden_size=embedding_shape(model)[1],
        vocab_size=embedding_shape(model)[0],
        trained_matrices=len(trained),
        trained_weights=sum(weight.numel() for weight in trained),
        first_sparsity=0 if settings.draft else _first_sparsity(settings),
        group_size=group_size,
    )


def _student_memory(model: PreTrainedModel, compiles: bool, group_size: int | None, ranks: Ranks) -> _Memory:
    weights, matrices, blocks = weight_count(model), matrices_of(model), len(blocks_of(model))
    trained = sum(matrix.weight.numel() for matrix in matrices)
    # The teacher and the student, and the optimizer's two tensors. FSDP also gathers some weights whole.
    gathered = 3 * (weights - trained) + 4 * trained // blocks if ranks.count > 1 else 0
    fixed = ((2 * weights + 2 * trained) // ranks.count + gathered) * ranks.dtype.itemsize
    if group_size is not None:
        fixed += 4 * trained // group_size // ranks.count  # A float32 scale for each group.

    # For its backward pass, a block keeps about the input and the output of each matrix. Uncompiled code keeps more.
    experts = getattr(text_config(model), "num_experts_per_tok", None) or 2
    kept = sum(sum(m.weight.shape[-2:]) * (experts if m.weight.ndim == 3 else 1) for m in matrices)
    activations = kept * ranks.dtype.itemsize * (0.9 if compiles else 1.8)
    # Both models' logits and a gradient, and uncompiled also about five float32 steps on the way to the loss.
    logits = embedding_shape(model)[0] * (4 * ranks.dtype.itemsize if compiles else 28)
    # The teacher's hidden states, and what the loss keeps of those that it compares.
    states = blocks * embedding_shape(model)[1] * (ranks.dtype.itemsize + 2)
    # Recomputing keeps each block's input, about a tenth of its activations, and all those of two blocks.
    shares = {False: 1.0, True: 0.1 + 2 / blocks}
    return _Memory(fixed, {recomputes: activations * share + states + logits for recomputes, share in shares.items()})


def _head_memory(model: PreTrainedModel, head: Head, ranks: Ranks) -> _Memory:
    shape, size, blocks = head.shape, ranks.dtype.itemsize, blocks_of(model)
    weights, in_blocks = weight_count(model), weight_count(blocks)
    gathered = weights - in_blocks + 2 * in_blocks // len(blocks) if ranks.count > 1 else 0
    # The source and a copy of its embedding. The head has float32 weights, gradients and up to two moments.
    fixed = (weights // ranks.count + gathered + shape.vocab_size * shape.hidden_size) * size + 18 * weight_count(head)
    # The source's hidden states and logits. Each draft keeps the layer's activations, and its logits in two types.
    source = (len(blocks) * shape.hidden_size + 2 * shape.vocab_size) * size + 12 * shape.draft_vocab_size
    draft = (32 * shape.hidden_size + 4 * shape.intermediate_size) * size + 12 * shape.draft_vocab_size
    return _Memory(fixed, {False: source + UNROLLED_DRAFTS * draft})


def _fit(memory: _Memory, weights: int, settings: Settings, window: int, ranks: Ranks) -> tuple[int, bool]:
    """How many rows a pass has room for, and whether that takes recomputing. All processes get the same answer."""
    fixed = memory.fixed
    checkpoint = weights * loading.stored_dtype(settings.source).itemsize
    host = _native.available_host_memory()
    if ranks.device.type == "cuda":
        # The files are only mapped, unless their type must be converted: then each process copies two models.
        converted = loading.stored_dtype(settings.source) != ranks.dtype
        needed = max(checkpoint, converted * 2 * weights * ranks.dtype.itemsize * ranks.on_this_machine)
        if host < needed:
            raise OutOfMemory(
                f"this model takes {size_text(needed)} of the host's memory, but {size_text(host)} is free: free some"
            )
        free, fixed = torch.cuda.mem_get_info()[0], fixed + _GPU_RESERVE
    else:
        free, fixed = host // ranks.on_this_machine, fixed + checkpoint
    free = int(ranks.gather(torch.tensor(free, device=ranks.device)).min())
    if free < (whole := weights * ranks.dtype.itemsize) and fixed < free:
        raise OutOfMemory(
            f"each process writes text with the whole source, which takes {size_text(whole)}, "
            f"but {size_text(free)} is free: use larger devices"
        )
    for recomputes, token_bytes in memory.for_a_token.items():
        row_bytes = int(token_bytes * window)
        if fixed + row_bytes <= free:
            return (free - fixed) // row_bytes, recomputes
    place = "GPU memory" if ranks.device.type == "cuda" else "memory"
    remedy = "lower --window" if fixed < free else "share the model among more GPUs or machines with torchrun"
    raise OutOfMemory(
        f"distilling this model takes {size_text(fixed + row_bytes)} of {place} in each process, "
        f"but {size_text(free)} is free: {remedy}"
    )


def _check_disk(settings: Settings, weights: int, head: Head | None, workspace: Workspace) -> None:
    """Requires room for two checkpoints, since one is removed only once the next is complete, and a tenth for text."""
    model_bytes = weights * loading.stored_dtype(settings.source).itemsize
    checkpoint_bytes = model_bytes if head is None else 2 * weight_count(head)
    needed = int(checkpoint_bytes * (1.1 if workspace.checkpoint else 2.1))
    if not loading.is_plain(settings.source) and not workspace.plain_source.exists():
        needed += model_bytes
    if (free := shutil.disk_usage(workspace.folder).free) < needed:
        raise Error(
            f"distilling this model takes {size_text(needed)} of disk, but that of {workspace.folder.parent} has "
            f"{size_text(free)} free: make room or choose another place"
        )


def _check_divisible(model: PreTrainedModel, processes: int) -> None:
    """FSDP can shard unevenly only along a tensor's first dimension. Any other must divide exactly."""
    for matrix in matrices_of(model):
        outputs = matrix.weight.shape[matrix.output_dimension]
        if outputs < processes or (matrix.output_dimension > 0 and outputs % processes):
            raise InvalidArgument(
                f"{processes} processes cannot share a matrix of {outputs} outputs: start a number that divides that"
            )


def _check_same_shapes(source: PreTrainedModel, start: PreTrainedModel, settings: Settings) -> None:
    ours, theirs = ({name: tuple(w.shape) for name, w in model.named_parameters()} for model in (source, start))
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name):
            raise InvalidArgument(
                f"{settings.start} is not a copy of {settings.source}: its {name} is {theirs.get(name, 'missing')}, "
                f"not {ours.get(name, 'absent')}; give --start a pruned copy of the same model"
            )


def _first_sparsity(settings: Settings) -> float:
    """Estimates the starting model's sparsity from some rows, and refuses it if it conflicts with the target."""
    folder = settings.start or settings.source
    weights = [matrix.weight for matrix in matrices_of(loading.load(folder))]
    shares = [(weight[..., :: max(1, weight.shape[-2] // 64), :] == 0).float().mean().item() for weight in weights]
    present = statistics.fmean(shares, [weight.numel() for weight in weights])
    wanted, margin = settings.share_of_zeros, 0.005  # Dense checkpoints have a few zeros by chance.
    if wanted is None and settings.start is not None and present < margin:
        raise InvalidArgument(f"{settings.start} is not pruned: give --sparsity, or leave --start out")
    if wanted is not None and settings.start is None and present > max(wanted - margin, margin):
        raise InvalidArgument(
            f"{settings.source} already has {present:.0%} zeros: to win back what pruning cost it, "
            "give the dense model as MODEL and this one as --start"
        )
    if wanted is not None and present > wanted + margin:
        raise InvalidArgument(f"{settings.start} already has {present:.0%} zeros: leave --sparsity out, or raise it")
    return present
