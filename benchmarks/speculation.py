"""Measures speculative decoding against plain decoding.

Generated weights say nothing about how often drafts are right, so with --shape it times steps: with drafts that a bias
makes always right, and with random text that has none. With a chat MODEL it reports acceptance and speed-up.

Usage: python benchmarks/speculation.py (MODEL | --shape llama-3.1-8b [--cases 1x1024,4x1024]) [--device cuda]
"""

import argparse
import dataclasses
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from halfweight import LLM, SamplingParams, SyntheticModel

REPEATS = 3
CODE = '''def read_scores(path):
    """Returns the scores in a file, by name."""
    scores = {}
    with open(path) as file:
        for line in file:
            name, value = line.split(",")
            if name not in scores:
                scores[name] = []
            scores[name].append(float(value))
    return scores


def best_average(scores):
    """Returns the name with the highest average score."""
    averages = {name: sum(values) / len(values) for name, values in scores.items()}
    return max(averages, key=averages.get)
'''
QUESTIONS = {
    "copy-heavy": f"Repeat this code, with the function read_scores renamed to load_scores.\n\n```python\n{CODE}```",
    "free": "Write a short story about a lighthouse keeper who finds a map.",
}

Case = tuple[str, list[dict[str, Any]], SamplingParams]


@dataclass
class Run:
    """Times and counts, taken from the moment when every request has its first token."""

    seconds: float
    steps: int
    tokens: int
    drafted: int
    accepted: int
    output: list[list[int]]


def measure(llm: LLM, prompts: list[dict[str, Any]], params: SamplingParams) -> Run:
    with llm.stream(prompts, params) as stream:
        while not all(result.outputs[0].token_ids for result in stream.results):
            next(stream)
        before, start = llm.metrics(), time.perf_counter()
        for _ in stream:
            pass
        seconds, after = time.perf_counter() - start, llm.metrics()
    return Run(
        seconds=seconds,
        steps=after.steps - before.steps,
        tokens=after.generated_tokens - before.generated_tokens,
        drafted=after.drafted_tokens - before.drafted_tokens,
        accepted=after.accepted_tokens - before.accepted_tokens,
        output=[result.outputs[0].token_ids for result in stream.results],
    )


def step_cases(llm: LLM, sizes: list[tuple[int, int]], new_tokens: int) -> Iterator[Case]:
    params = SamplingParams(max_tokens=new_tokens, temperature=100, seed=1, ignore_eos=True)
    repeating = dataclasses.replace(params, temperature=0, logit_bias={1: 100})
    for batch, context in sizes:
        texts = [random.Random(i).choices(range(llm.info.vocab_size), k=context - 16) + [1] * 16 for i in range(batch)]
        prompts = [{"prompt_token_ids": text} for text in texts]
        yield f"{batch} x {context}, all right", prompts, repeating
        yield f"{batch} x {context}, no drafts", prompts, params


def chat_cases(llm: LLM, new_tokens: int) -> Iterator[Case]:
    for name, question in QUESTIONS.items():
        prompts = [llm.chat_prompt([{"role": "user", "content": question}])]
        for temperature in (0, 0.7):
            yield (
                f"{name}, T={temperature}",
                prompts,
                SamplingParams(max_tokens=new_tokens, temperature=temperature, seed=1),
            )


def run_all(options: argparse.Namespace, draft_tokens: int) -> dict[str, Run]:
    """The fastest of a few runs of each case. The first records the graphs and fills the prefix cache."""
    llm = LLM(
        options.model or SyntheticModel(options.shape), device=options.device, num_speculative_tokens=draft_tokens
    )
    sizes = [(int(batch), int(context)) for batch, context in (case.split("x") for case in options.cases.split(","))]
    cases = chat_cases(llm, options.new_tokens) if options.model else step_cases(llm, sizes, options.new_tokens)
    return {
        name: min([measure(llm, prompts, params) for _ in range(REPEATS)][1:], key=lambda run: run.seconds)
        for name, prompts, params in cases
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("model", nargs="?")
    source.add_argument("--shape")
    parser.add_argument("--cases", default="1x1024,1x8192,1x32768,4x1024,16x1024", help="batch x context")
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--num-speculative-tokens", type=int, default=7)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()

    plain, speculative = run_all(options, 0), run_all(options, options.num_speculative_tokens)
    print("| Case | Tokens | Steps | Drafted | Accepted | Plain step, ms | Step, ms | Speed-up | Same tokens |")
    print("|---" * 9 + "|")
    for name, run in speculative.items():
        base = plain[name]
        print(
            f"| {name} | {run.tokens} | {run.steps} | {run.drafted} | {run.accepted} "
            f"| {1e3 * base.seconds / base.steps:.3f} | {1e3 * run.seconds / run.steps:.3f} "
            f"| {run.tokens / run.seconds / (base.tokens / base.seconds):.2f} | {run.output == base.output} |"
        )


if __name__ == "__main__":
    main()
