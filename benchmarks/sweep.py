"""Times decoding over shapes, sparsities, batches, contexts and sampling, and sorts cases by their gap to the floor.

Each model is loaded once. A request keeps its prompt from case to case, so the prefix cache spares all but the new part
of it; no two requests of a batch share a page. Cases go to standard error as they end, the table to standard output.

Usage: python benchmarks/sweep.py [--shapes llama-3.1-8b qwen3-8b:ffn=9728] [--sparsities 0.5] [--seconds 300]
"""

import argparse
import collections
import contextlib
import itertools
import json
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

from halfweight import Error, InvalidArgument, OutOfMemory, SyntheticModel, _native
from halfweight.base.native_options import fill
from halfweight.cli.display import print_json, print_table, say

# Few layers are enough to show how a layer of an odd size runs.
ODD_SHAPES = [
    "llama-3.2-1b:hidden=576,layers=30,heads=9,kv_heads=3,ffn=1536,vocab=49152",
    "llama-3.1-8b:hidden=3072,layers=12,heads=32,kv_heads=32,head_dim=96,ffn=8192,vocab=32064",
    "llama-2-7b:hidden=3200,layers=12,head_dim=100,ffn=8640",
    "qwen3-8b:hidden=2560,layers=12,ffn=9728",
    "qwen2.5-7b:hidden=5120,layers=12,heads=40,kv_heads=8,ffn=13824",
]
HEADER = ["shape", "sparsity", "batch", "context", "sampling", "tokens/s", "step (us)", "floor", "step / floor"]


@dataclass
class Case:
    shape: str
    sparsity: float
    batch: int
    context: int
    sampling: str
    step_microseconds: float
    floor_microseconds: float
    worst_phase: str | None

    def ratio(self) -> float:
        return self.step_microseconds / self.floor_microseconds

    def row(self) -> list[str]:
        figures = [1e6 * self.batch / self.step_microseconds, self.step_microseconds, self.floor_microseconds]
        return [
            *[self.shape, f"{self.sparsity:.0%}", str(self.batch), str(self.context), self.sampling],
            *[f"{value:,.0f}" for value in figures],
            f"{self.ratio():.2f}",
            *([self.worst_phase] if self.worst_phase else []),
        ]


class Sweep:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.deadline = time.monotonic() + options.seconds
        grid = sorted(itertools.product(options.batches, options.contexts), key=lambda size: size[0] * size[1])
        self.sizes = [(batch, context) for batch, context in grid if batch * context <= options.max_tokens]
        self.skipped = collections.Counter({"sizes of each model over --max-tokens": len(grid) - len(self.sizes)})
        self.failures: list[str] = []

    def cases(self) -> Iterator[Case]:
        too_large_up_to: dict[str, float] = {}
        for sparsity, shape in itertools.product(self.options.sparsities, self.options.shapes):
            if time.monotonic() >= self.deadline:
                self.skipped["models past --seconds"] += 1
            elif sparsity <= too_large_up_to.get(shape, -1):
                self.skipped["models that do not fit"] += 1
            else:
                try:
                    yield from self.of_model(shape, sparsity)
                except OutOfMemory:
                    too_large_up_to[shape] = sparsity
                    self.skipped["models that do not fit"] += 1
                except Error as error:
                    self.failures.append(f"{shape} at {sparsity:.0%}: {error}")

    def of_model(self, shape: str, sparsity: float) -> Iterator[Case]:
        options = self.options
        engine = fill(
            _native.EngineOptions(),
            device=options.device,
            values=options.values,
            max_num_seqs=max(options.batches),
            kv_cache_tokens=options.kv_cache_tokens,
        )
        bench = _native.DecodeBench(SyntheticModel(shape, sparsity), engine)
        workload = fill(_native.DecodeWorkload(), new_tokens=options.new_tokens, profile=options.profile)
        if not options.greedy:
            fill(workload, top_p=0.9, logprobs=5)
        for batch, context in self.sizes:
            if time.monotonic() >= self.deadline:
                self.skipped["sizes past --seconds"] += 1
                continue
            try:
                # The context includes the new tokens, and as many again for the requests that start early.
                report = bench.run(fill(workload, batches=[batch], prompt_tokens=context - 2 * options.new_tokens))
            except InvalidArgument:
                self.skipped["sizes past a model's context or cache"] += 1
                continue
            (timed,) = report.batches
            floor = 1e6 * batch / timed.floor_tokens_per_second
            for name, step in (("greedy", timed.step_microseconds), ("top-p", timed.sampled_step_microseconds)):
                if step is not None:
                    # The profile is of the top-p steps, whose sampling a greedy step does not pay for.
                    phases = [p for p in timed.phases if name == "top-p" or options.greedy or p.name != "sampling"]
                    yield Case(shape, sparsity, batch, context, name, step, floor, worst_of(phases))


def worst_of(phases: list[_native.PhaseTime]) -> str | None:
    if not phases:
        return None
    gap, name = max((phase.microseconds - phase.floor_microseconds, phase.name) for phase in phases)
    return f"{name} +{gap:,.0f} us"


def parse() -> argparse.Namespace:
    presets = sorted(
        _native.synthetic_shapes(), key=lambda name: json.loads(_native.synthetic_config(name))["hidden_size"]
    )
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", default=["odd", "presets"], help="shapes, 'presets' or 'odd'")
    parser.add_argument("--sparsities", nargs="+", type=float, default=[0.5, 0, 0.7, 0.6])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8, 16, 64, 256])
    parser.add_argument("--contexts", nargs="+", type=int, default=[128, 1024, 8192, 32768])
    parser.add_argument("--max-tokens", type=int, default=65536, help="skip a larger batch x context")
    parser.add_argument("--layers", type=int, help="cut every preset to this many layers, so that all of them fit")
    parser.add_argument("--kv-cache-tokens", type=int, default=0, help="by default, what the engine would take")
    parser.add_argument("--new-tokens", type=int, default=24)
    parser.add_argument("--greedy", action="store_true", help="leave out top-p 0.9 with 5 log-probabilities")
    parser.add_argument("--profile", action="store_true", help="name each case's phase with the largest gap")
    parser.add_argument("--seconds", type=float, default=480, help="start nothing after this long")
    parser.add_argument("--values", default="exact", choices=["exact", "int8", "int4", "fp8"])
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda"])
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.new_tokens < 2 or min(options.contexts) <= 2 * options.new_tokens or min(options.batches) < 1:
        parser.error("give batches of at least 1, at least 2 new tokens, and contexts of over twice as many")
    presets = [f"{name}:layers={options.layers}" if options.layers else name for name in presets]
    groups = {"presets": presets, "odd": ODD_SHAPES}
    options.shapes = [shape for name in options.shapes for shape in groups.get(name, [name])]
    return options


def main() -> int:
    options = parse()
    sweep = Sweep(options)
    cases: list[Case] = []
    with contextlib.suppress(KeyboardInterrupt):
        for case in sweep.cases():
            cases.append(case)
            say("  ".join(case.row()))
    cases.sort(key=Case.ratio, reverse=True)
    skipped = dict(+sweep.skipped)
    if options.json:
        print_json({"cases": cases, "skipped": skipped, "failures": sweep.failures})
    else:
        print_table(HEADER + ["largest gap"] * options.profile, map(Case.row, cases))
        for reason, count in skipped.items():
            print(f"Skipped, {reason}: {count}")
        for failure in sweep.failures:
            print(f"Failed: {failure}")
    return 1 if sweep.failures else 0


if __name__ == "__main__":
    sys.exit(main())
