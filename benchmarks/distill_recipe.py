"""Tries changes to distill's recipe in turn, on short runs over the same text, and prints one line of JSON for each.

  python benchmarks/distill_recipe.py MODEL FOLDER --text valid.txt rate=2e-3 pruning_ends=0.5,mask_freezes=0.7
  python benchmarks/distill_recipe.py MODEL FOLDER --text valid.txt --values int4 quantizing_rate=6e-4 clipping=0

A change sets fields of `Recipe`. The first run has none, and a change that measures better stays for those after it.
The measure is the rise in the logarithm of the perplexity on --text, plus the held-out KL on chats.

These runs are the reasons for the recipe. Each trained SmolLM2-135M-Instruct to 50% on 4 million tokens, in 2.5 passes
over its text. The figures are KL divergences from the source. Differences of about 1% may be chance.

  Setting                                          WikiText-2's validation split   Held-out prose   Held-out chats
  rate=2e-4                                        0.267                           0.285            0.326
  rate=4e-4, the recipe                            0.259                           0.276            0.313
  rate=8e-4                                        0.284                           0.286            0.319
  rate=1.6e-3                                      0.370                           0.346            0.375
  Orthogonalized updates (Muon, Jordan et al.)     0.250                           0.266            0.299

Muon gains a little, but is not in the recipe, since its extra GEMMs grow with the model's width. The KL on the training
text ends near 0.17, far below the held-out KL, so more text may help more than any of these.

The other settings were chosen with an optimizer that lost its smallest steps, and are worth trying again. With it,
clipping outliers gained much. A loss on hidden states (SquareHead, arXiv 2310.06927), random tokens in the text, and
training the embedding gained nothing.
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
