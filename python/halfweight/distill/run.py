"""One run from start to end: checks, text, training and the output."""

import contextlib
import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from halfweight import _native
from halfweight.base.progress import Progress, no_progress
from halfweight.distill import loading, quantized_checkpoint, text
from halfweight.distill.ranks import Ranks, joined
from halfweight.distill.resources import RunPlan, plan_run
from halfweight.distill.settings import Settings
from halfweight.distill.trainer import Outcome, Trainer
from halfweight.distill.workspace import Workspace
from halfweight.errors import Error, InvalidArgument, OutOfMemory
from halfweight.tokenizer import find_tokenizer, require

_COMPILER_SETTINGS = {
    "suppress_errors": True,  # Without a C compiler, or for an unusual model, the same code runs uncompiled.
    "recompile_limit": 64,  # A model may have several kinds of block.
    "specialize_int": True,  # The sizes of an N:M pattern and of an int4 group are constants of the optimizer's kernel.
}


@dataclass(frozen=True)
class Report:
    device: str
    device_name: str
    processes: int
    matrices: int
    weights: int
    zeros: int
    group_size: int | None
    steps: int
    trained_tokens: int
    written_tokens: int
    calibration_tokens: int
    window: int
    tokens_per_second: float
    back_offs: int
    held_out_kl: dict[str, float] | None
    """For each kind of text. A draft head has `held_out_tokens_a_round` instead."""
    held_out_tokens_a_round: dict[str, float] | None
    bytes: int
    seconds: float


def distill(
    settings: Settings,
    started: float,
    progress: Progress,
    tell: Callable[[str], None],
    describe: Callable[[Report, Path], None] = lambda _report, _folder: None,
) -> Report | None:
    """Writes `settings.out`. `started` is when the budget began, by `time.monotonic`, and `tell` prints status lines.

    `describe` may add files to the folder before it becomes the output.
    Under torchrun, only the first process shows anything and returns a report.
    """
    with joined(settings.device) as ranks, torch._dynamo.config.patch(_COMPILER_SETTINGS):
        workspace = Workspace(settings, started)
        if not ranks.is_first:
            progress, tell = no_progress, lambda _line: None
        with workspace.claimed() if ranks.is_first else contextlib.nullcontext():
            try:
                report = _run(settings, workspace, ranks, progress, tell)
                ranks.wait_for_all()
                if ranks.is_first and workspace.checkpoint:
                    describe(report, workspace.result)
                    workspace.publish()
            except (KeyboardInterrupt, SystemExit):
                tell(f"stopped: repeat the command to resume, or delete {workspace.folder}")
                raise
            except torch.OutOfMemoryError:
                raise OutOfMemory(
                    f"the GPU ran out of memory: free it of other programs and repeat the command, which resumes; "
                    f"or delete {workspace.folder} and lower --window"
                ) from None
    gc.collect()  # The caller may load the output next, to measure it.
    torch.cuda.empty_cache()
    return report if ranks.is_first else None


def _run(
    settings: Settings, workspace: Workspace, ranks: Ranks, progress: Progress, tell: Callable[[str], None]
) -> Report:
    ranks.wait_for_all()
    if not workspace.folder.is_dir():
        raise Error(f"this machine does not see {workspace.folder}: put OUT on a file system that all machines share")
    workspace.load()
    plan = plan_run(settings, workspace, ranks)
    tokenizer = require(find_tokenizer(settings.source, settings.tokenizer))
    if tokenizer.token_count > plan.vocab_size:
        raise InvalidArgument(
            f"the tokenizer has {tokenizer.token_count} tokens and the model {plan.vocab_size}: give the model's own"
        )
    device = torch.cuda.get_device_name() if ranks.device.type == "cuda" else "CPU"
    place = f"the {device}" + f", in {ranks.count} processes" * (ranks.count > 1)
    tell(f"Resuming at {workspace.state.progress:.0%} on {place}" if workspace.resumed else f"Distilling on {place}")

    text.prepare(settings, workspace, plan, tokenizer, ranks, progress, tell)
    rows = text.TrainingData(workspace, settings.seed)
    own = f", and {settings.calibration} gave {rows.users_tokens:,}" if settings.calibration else ""
    tell(f"The model wrote {rows.written_tokens:,} tokens to train on{own}")
    if settings.draft and not loading.is_plain(settings.source):
        if ranks.is_first and not workspace.plain_source.exists():
            _native.unpack(settings.source, workspace.plain_source, progress)
        ranks.wait_for_all()
    figures, zeros = _train(
        lambda each: Trainer(settings, workspace, each, rows, ranks, progress, tell).train(), plan, ranks, tell
    )
    state, checkpoint = workspace.state, workspace.checkpoint
    assert checkpoint is not None
    if plan.group_size is not None:
        if ranks.is_first:
            gc.collect()  # Frees the GPU of the models.
            quantized_checkpoint.write_output(checkpoint, workspace.result, plan.group_size, ranks.device)
        ranks.wait_for_all()
    if not settings.draft and _native.verdict_of(worst := max(figures.values())) is _native.Verdict.badly_hurt:
        raise Error(
            f"the model is badly hurt, with a held-out KL of {worst:.2f}, so it stays in {workspace.result} and is "
            f"not the output: delete {workspace.folder}, and {settings.remedy}"
        )
    return Report(
        device=ranks.device.type,
        device_name=device,
        processes=ranks.count,
        matrices=plan.trained_matrices,
        weights=plan.trained_weights,
        zeros=zeros,
        group_size=plan.group_size,
        steps=state.steps,
        trained_tokens=state.tokens,
        written_tokens=rows.written_tokens,
        calibration_tokens=rows.users_tokens,
        window=plan.window,
        tokens_per_second=state.tokens / state.training_seconds,
        back_offs=state.back_offs,
        held_out_kl=None if settings.draft else figures,
        held_out_tokens_a_round=figures if settings.draft else None,
        bytes=sum(path.stat().st_size for path in workspace.result.glob("*.safetensors")),
        seconds=workspace.seconds,
    )


def _train(train: Callable[[RunPlan], Outcome], plan: RunPlan, ranks: Ranks, tell: Callable[[str], None]) -> Outcome:
    """Trains, and retries with less memory if the plan's estimate was too low, as when a model cannot be compiled."""
    try:
        return train(plan)
    except torch.OutOfMemoryError:
        if plan.recomputes or ranks.count > 1:  # The other processes could not follow.
            raise
    tell("the activations do not fit the GPU, so training goes on from the last checkpoint and keeps fewer of them")
    gc.collect()
    return train(replace(plan, recomputes=True, rows=max(1, plan.rows // 4)))
