"""Tries changes to distill's recipe in turn, on short runs over the same text, and prints one line of JSON for each.

  python benchmarks/distill_recipe.py MODEL FOLDER --text valid.txt rate=2e-3 pruning_ends=0.5,mask_freezes=0.7
  python benchmarks/distill_recipe.py MODEL FOLDER --text valid.txt --values int4 quantizing_rate=6e-4 clipping=0

A change sets fields of `Recipe`. The first run has none, and a change that measures better stays for those after it.
The measure is the rise in the logarithm of the perplexity on --text, plus the held-out KL on chats.

These runs are the reasons for the recipe. Each trained SmolLM2-135M-Instruct to 50% in 320 steps of 4096 tokens, which
is about as few tokens for each weight as a 1.7B model gets in 12 minutes. The first made four passes over its text, at
a peak rate of 2e-4, with state_weight=0, pruning_ends=0.8 and cooling_starts=0.65. The figures are KL divergences from
the source, and differences of about 1% may be chance.

  Change from the first run                                   WikiText-2 (validation)   Held-out prose   Held-out chats
  None                                                        0.294                     0.330            0.379
  Gains, which the recipe follows:
    state_weight=2 (with 8: 0.327, 0.330, 0.393)              0.292                     0.320            0.374
    state_weight=1, earlier pruning and cooling, 1.5 x rate   0.283                     0.318            0.361
    New text for every step                                   0.286                     0.320            0.367
    New text, state_weight=1, 2 x rate                        0.276                     0.306            0.347
  No gain:
    importance_power=1                                        0.353                     0.357            0.411
    pruned_decay=40                                           0.299                     0.331            0.376
    8% of the tokens replaced at random                       0.303                     0.336            0.412
    Noise added to both models' embeddings                    0.298                     0.331            0.384
    A pull of the kept weights towards the source's           0.298                     0.339            0.391
    Orthogonalized updates (Muon, Jordan et al.), in blocks   0.296                     0.332            0.382

On whole matrices Muon gains about 4%, but the cost of its GEMMs grows with the width of the model.
"""

import argparse
import dataclasses
import json
import math
import shutil
import sys
import time
from pathlib import Path

from halfweight import _native, hub
from halfweight.base.progress import no_progress
from halfweight.corpus import read_corpus
from halfweight.distill import run, text
from halfweight.distill.ranks import joined
from halfweight.distill.resources import plan_run
from halfweight.distill.settings import Recipe, Settings
from halfweight.distill.workspace import Workspace
from halfweight.tokenizer import Tokenizer


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="for the text, which later calls use again")
    parser.add_argument("changes", nargs="*", metavar="FIELD=VALUE[,...]")
    parser.add_argument("--text", type=Path, required=True, metavar="FILE", help="not the text that you report on")
    parser.add_argument("--tokens", type=int, default=4_100_000, help="of each run")
    parser.add_argument("--values", choices=["exact", "int4"], default="exact")
    parser.add_argument("--sparsity", type=float, help="0.5 by default, and none with --values int4")
    parser.add_argument("--start-with", default="", metavar="FIELD=VALUE[,...]", help="changes that all runs have")
    return parser.parse_intermixed_args()


def changed(recipe: Recipe, change: str) -> Recipe:
    pairs = (field.split("=") for field in change.split(",") if field)
    return dataclasses.replace(recipe, **{name: json.loads(value) for name, value in pairs})


def tell(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def write_text(settings: Settings) -> Workspace:
    """Returns the workspace of a run that has its text, and has not begun to train."""
    workspace = Workspace(settings, time.monotonic())
    with joined(settings.device) as ranks:
        workspace.folder.mkdir(parents=True, exist_ok=True)
        workspace.load()
        plan = plan_run(settings, workspace, ranks)
        text.prepare(settings, workspace, plan, Tokenizer(settings.source), ranks, no_progress, tell)
    return workspace


def start_from_text(written: Workspace, trial: Settings) -> None:
    """Gives a run a copy of the text, whatever the settings of the run that wrote it."""
    workspace = Workspace(trial, time.monotonic())
    shutil.copytree(written.folder, workspace.folder)
    workspace.state = written.state
    workspace.save()


def main() -> None:
    arguments = parse_arguments()
    source, best, best_loss = hub.model_folder(arguments.model), changed(Recipe(), arguments.start_with), math.inf
    passage = _native.Passage(Tokenizer(source).encode(read_corpus(arguments.text)))

    def perplexity(folder: Path) -> float:
        options = _native.EvalOptions(), _native.EngineOptions()
        return _native.evaluate(folder, iter([passage]), *options, no_progress).perplexity

    settings = Settings(source=source, out=arguments.folder / "text", tokens=arguments.tokens, recipe=best)
    written, dense = write_text(settings), perplexity(source)
    if arguments.values == "int4" or arguments.sparsity:
        settings = dataclasses.replace(settings, quantizes=arguments.values == "int4", sparsity=arguments.sparsity)
    for change in ("", *arguments.changes):
        recipe, out = changed(best, change), arguments.folder / f"run-{time.time_ns()}"
        trial = dataclasses.replace(settings, out=out, recipe=recipe)
        start_from_text(written, trial)
        report = run.distill(trial, time.monotonic(), no_progress, tell)
        assert report is not None
        assert report.held_out_kl is not None
        ours = perplexity(out)
        shutil.rmtree(out)
        loss = math.log(ours / dense) + report.held_out_kl.get("chat", 0)
        figures = {"perplexity": ours, "dense_perplexity": dense, **report.held_out_kl, "loss": loss}
        line = {"change": change, **{name: round(value, 4) for name, value in figures.items()}}
        print(json.dumps(line | {"kept": loss < best_loss, "tokens/s": round(report.tokens_per_second)}), flush=True)
        if loss < best_loss:
            best, best_loss = recipe, loss


if __name__ == "__main__":
    main()
