"""Times distill's training on generated weights of llama-3.1-8b's shape, and prints one line of JSON.

  python benchmarks/distill_speed.py FOLDER --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct

It takes the steps of a run with the default budget, while the mask still moves, which is when they are slowest.
Random weights write only noise, so little text is generated, and no model is saved.
"""

import argparse
import dataclasses
import json
import tempfile
import time
from pathlib import Path

import torch
from generated_checkpoint import llama_8b, write_checkpoint

from halfweight import hub
from halfweight.base.progress import no_progress
from halfweight.distill import text
from halfweight.distill.ranks import joined
from halfweight.distill.resources import plan_run
from halfweight.distill.settings import Settings
from halfweight.distill.trainer import Trainer
from halfweight.distill.workspace import Workspace
from halfweight.tokenizer import Tokenizer

WARM_UP_STEPS = 3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="with room for 50 GB")
    parser.add_argument("--tokenizer", required=True, help="any with at most 128,256 tokens")
    parser.add_argument("--model", type=Path, help="a checkpoint to time in place of the generated one")
    parser.add_argument("--values", choices=["exact", "int4"], default="exact", help="int4 also rounds the weights")
    parser.add_argument("--blocks", type=int, default=32)
    parser.add_argument("--steps", type=int, default=4)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    tokenizer = Tokenizer(hub.tokenizer_folder(arguments.tokenizer))
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch, joined("auto") as ranks:
        if (source := arguments.model) is None:
            config = llama_8b(arguments.blocks)
            config.dtype = torch.bfloat16
            write_checkpoint(source := Path(scratch, "source"), config, sparsity=0)
        settings = Settings(source=source, out=Path(scratch, "out"), quantizes=arguments.values == "int4")
        workspace = Workspace(settings, time.monotonic())
        workspace.folder.mkdir()
        plan = plan_run(settings, workspace, ranks)
        short = dataclasses.replace(settings, tokens=1)
        text.prepare(short, workspace, plan, tokenizer, ranks, no_progress, print)

        trainer = Trainer(settings, workspace, plan, text.TrainingData(workspace, 0), ranks, no_progress, print)
        trainer.begin()
        for _ in range(WARM_UP_STEPS):
            trainer.step()
        tokens, start = trainer.state.tokens, time.perf_counter()
        for _ in range(arguments.steps):
            trainer.step()
        tokens, seconds = trainer.state.tokens - tokens, time.perf_counter() - start
    figures = {"tokens_per_second": round(tokens / seconds), "tokens_a_step": tokens // arguments.steps}
    figures["peak_gpu_bytes"] = torch.cuda.max_memory_reserved()
    print(json.dumps(figures | dataclasses.asdict(plan)))


if __name__ == "__main__":
    main()
