"""Prunes a real model by each method to each sparsity, and prints the perplexity and the pruning time of each.

Rows are calibrated on the file's text. Those of --own-text are also calibrated on text that the model writes, as
`prune` does by default, and on as much of the file.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from halfweight import _native, hub, writing
from halfweight.base.native_options import fill
from halfweight.base.progress import no_progress
from halfweight.cli.prune import parse_sparsity
from halfweight.corpus import read_corpus
from halfweight.corpus.calibration import sample_windows
from halfweight.tokenizer import Tokenizer


class Case(NamedTuple):
    method: str
    sparsity: str
    calibration: str
    window: int


def parse_arguments() -> argparse.Namespace:
    methods = [name for name in _native.PruneMethod.__members__ if name != "auto"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a Hub id")
    parser.add_argument("--calibration", type=Path, required=True, metavar="FILE")
    parser.add_argument("--text", type=Path, required=True, metavar="FILE", help="the text to score")
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--sparsities", nargs="*", default=["0.5", "0.6", "0.7", "2:4"])
    parser.add_argument("--own-text", nargs="*", default=["0.5"], metavar="SPARSITY")
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--window", type=int, default=2048)
    parser.add_argument("--own-window", type=int, default=512)
    parser.add_argument("--eval-window", type=int)
    parser.add_argument("--max-windows", type=int, help="score only the first windows")
    parser.add_argument("--device", choices=list(_native.Device.__members__), default="auto")
    parser.add_argument("--json", type=Path, metavar="FILE", help="rewritten after each row")
    return parser.parse_args()


def cases(arguments: argparse.Namespace) -> Iterator[Case]:
    for sparsity in arguments.sparsities:
        for method in arguments.methods:
            yield Case(method, sparsity, "none" if method == "magnitude" else "file", arguments.window)
    for sparsity in arguments.own_text:
        for method in arguments.methods:
            if method != "magnitude":
                yield from (Case(method, sparsity, source, arguments.own_window) for source in ("file", "own"))


def main() -> None:
    arguments = parse_arguments()
    model = hub.model_folder(arguments.model)
    tokenizer = Tokenizer(model)
    text = _native.Passage(tokenizer.encode(read_corpus(arguments.text)))
    rows = []

    @cache
    def windows(calibration: str, window: int) -> list[list[int]]:
        if calibration == "file":
            return list(map(list, sample_windows(arguments.calibration, tokenizer, arguments.samples, window)))
        engine = {"device": arguments.device}
        written = writing.calibration_text(model, tokenizer, engine, samples=arguments.samples, window=window, seed=0)
        return [document.token_ids for document in written]

    def add_row(folder: Path, case: Case, report: _native.PruneReport | None = None) -> None:
        options = fill(_native.EvalOptions(), window=arguments.eval_window, max_windows=arguments.max_windows)
        engine = fill(_native.EngineOptions(), device=arguments.device)
        score = _native.evaluate(folder, iter([text]), options, engine, no_progress)
        tokens, seconds, notices = (report.calibration_tokens, report.seconds, report.notices) if report else (0, 0, [])
        cells = (*case[:3], f"{tokens:,}", f"{score.perplexity:,.2f}", f"{seconds:.1f}")
        print("|", " | ".join(cells), "|", *notices, flush=True)
        rows.append(
            case._asdict()
            | {"calibration_tokens": tokens, "prune_seconds": seconds, "notices": notices, "device": score.device.name}
            | {"perplexity": score.perplexity, "scored_tokens": score.tokens, "eval_seconds": score.seconds}
        )
        if arguments.json:
            arguments.json.write_text(json.dumps({"model": arguments.model, "rows": rows}, indent=1))

    print("| Method | Sparsity | Calibration | Its tokens | Perplexity | Pruning, s |\n|---|---|---|---|---|---|")
    add_row(model, Case("dense", "0", "none", 0))
    for case in dict.fromkeys(cases(arguments)):
        options = fill(
            _native.PruneOptions(),
            method=case.method,
            device=arguments.device,
            calibration=None if case.calibration == "none" else windows(case.calibration, case.window),
            **parse_sparsity(case.sparsity),
        )
        with tempfile.TemporaryDirectory() as scratch:
            output = Path(scratch) / "pruned"
            add_row(output, case, _native.prune(model, output, options, no_progress))


if __name__ == "__main__":
    main()
