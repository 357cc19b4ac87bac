"""Measures what chat models have kept of their source, and prints one line of JSON for each.

  python benchmarks/chat_quality.py SOURCE SOURCE,values=int8 pruned,label=SparseGPT --text wikitext-2-test.txt

A MODEL may be followed by engine options and by a label for quality_plot.py, with commas between them.

  bits_per_weight        of the blocks and the head, as they are loaded on this device
  block_bits_per_weight  of the blocks alone, as a GPU loads them
  chat_kl                from the source to the model, on the source's greedy replies to ordinary prompts
  top1_agreement         on the same replies
  perplexity             on --text, in the windows of `halfweight eval`
  empty_replies          of the model's own greedy replies to those prompts
  looping_replies        those among them that say the same eight words three times
  facts                  the share that it states after one example, and that of each kind
  instructions           the share that it follows, and that of each kind
"""

import argparse
import collections
import json
import statistics
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from chat_tasks import FACTS, INSTRUCTIONS, PROMPTS, states

from halfweight import LLM, RequestOutput, SamplingParams, _native, hub
from halfweight.base.native_options import fill
from halfweight.base.progress import no_progress
from halfweight.corpus import read_corpus
from halfweight.tokenizer import Tokenizer

CONTEXT = 512
FACT_TOKENS = 8
LOOP_WORDS, LOOP_REPEATS = 8, 3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL[,OPTION=VALUE...]", help="a folder or a Hub id")
    parser.add_argument("--source", metavar="MODEL", help="what they were made from (default: the first of them)")
    parser.add_argument("--text", type=Path, metavar="FILE", help="the text for perplexity")
    parser.add_argument("--max-windows", type=int, help="score only the first windows of the text")
    parser.add_argument("--max-tokens", type=int, default=192, help="the length at which a reply is cut off")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take only every Nth task, for a quick look")
    parser.add_argument("--device", choices=list(_native.Device.__members__), default="auto")
    return parser.parse_args()


def parse_model(argument: str) -> tuple[str, dict[str, Any]]:
    name, *settings = argument.split(",")
    pairs = (setting.partition("=") for setting in settings)
    return name, {key.replace("-", "_"): int(value) if value.isdigit() else value for key, _, value in pairs}


def reply(llm: LLM, prompts: Iterable[str], max_tokens: int) -> list[RequestOutput]:
    conversations = [[{"role": "user", "content": prompt}] for prompt in prompts]
    return llm.chat(conversations, SamplingParams(temperature=0, max_tokens=max_tokens))


def loops(text: str) -> bool:
    words = text.split()
    runs = collections.Counter(tuple(words[i : i + LOOP_WORDS]) for i in range(len(words) - LOOP_WORDS + 1))
    return max(runs.values(), default=0) >= LOOP_REPEATS


def shares(name: str, results: list[tuple[str, bool]]) -> dict[str, object]:
    kinds = dict.fromkeys(kind for kind, _ in results)
    by_kind = {kind: round(statistics.mean(right for k, right in results if k == kind), 3) for kind in kinds}
    return {name: round(statistics.mean(right for _, right in results), 3), f"{name}_by_kind": by_kind}


def behaviour(folder: Path, options: Mapping[str, Any], max_tokens: int, every: int) -> dict[str, object]:
    """Scores the text that the model itself writes."""
    llm = LLM(folder, **{"max_model_len": CONTEXT, **options})
    prompts, facts, instructions = PROMPTS[::every], FACTS[::every], INSTRUCTIONS[::every]
    replies = reply(llm, [*prompts, *(instruction.prompt for instruction in instructions)], max_tokens)
    texts = [result.outputs[0].text for result in replies]
    stated = llm.generate([fact.prompt for fact in facts], SamplingParams(temperature=0, max_tokens=FACT_TOKENS))
    known = [(fact.kind, states(fact, result.outputs[0].text)) for fact, result in zip(facts, stated, strict=True)]
    followed = [
        (task.kind, task.is_followed(text)) for task, text in zip(instructions, texts[len(prompts) :], strict=True)
    ]
    return {
        "device": llm.info.device_name,
        "weight_bytes": llm.info.weight_bytes,
        "bits_per_weight": round(16 * llm.info.step_weight_bytes / llm.info.dense_step_weight_bytes, 2),
        "prompts": len(prompts),
        "empty_replies": sum(not text.strip() for text in texts[: len(prompts)]),
        "looping_replies": sum(map(loops, texts[: len(prompts)])),
        **shares("facts", known),
        **shares("instructions", followed),
    }


def source_chats(source: Path, arguments: argparse.Namespace) -> list[_native.Passage]:
    llm = LLM(source, device=arguments.device, max_model_len=CONTEXT)
    return [
        _native.Passage([*chat.prompt_token_ids, *chat.outputs[0].token_ids], len(chat.prompt_token_ids), "chat")
        for chat in reply(llm, PROMPTS[:: arguments.every], arguments.max_tokens)
    ]


def main() -> None:
    arguments = parse_arguments()
    source = hub.model_folder(arguments.source or parse_model(arguments.models[0])[0])
    chats = source_chats(source, arguments)
    text = [_native.Passage(Tokenizer(source).encode(read_corpus(arguments.text)))] if arguments.text else []

    for argument in arguments.models:
        start = time.perf_counter()
        name, settings = parse_model(argument)
        line: dict[str, object] = {"label": str(settings.pop("label", argument)), "model": name, "options": settings}
        folder, options = hub.model_folder(name), {"device": arguments.device, **settings}
        engine = fill(_native.EngineOptions(), **options)

        blocks = _native.inspect(folder, engine, no_progress).blocks
        line |= {"sparsity": round(blocks.sparsity, 3), "block_bits_per_weight": round(blocks.bits_per_weight, 2)}
        comparison = _native.compare(folder, source, iter(chats), _native.CompareOptions(), engine, no_progress)
        line |= {"chat_kl": round(comparison.kl, 4), "top1_agreement": round(comparison.top1_agreement, 4)}
        line |= {"chat_tokens": comparison.tokens, "chat_scoring_seconds": round(comparison.seconds, 2)}
        if text:
            windows = fill(_native.EvalOptions(), max_windows=arguments.max_windows)
            line["perplexity"] = round(_native.evaluate(folder, iter(text), windows, engine, no_progress).perplexity, 2)
        line |= behaviour(folder, options, arguments.max_tokens, arguments.every)
        print(json.dumps(line | {"seconds": round(time.perf_counter() - start, 1)}), flush=True)


if __name__ == "__main__":
    main()
