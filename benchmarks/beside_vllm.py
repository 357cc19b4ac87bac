"""Times halfweight and vLLM on the same requests, one after the other, and prints their figures side by side.

  python benchmarks/beside_vllm.py --shape llama-3.1-8b --values int4 --vllm-python ~/vllm/bin/python
  python benchmarks/beside_vllm.py --shape llama-3.1-8b --values fp8 --activations fp8 --kv-cache-dtype fp8
  python benchmarks/beside_vllm.py --model FOLDER --vllm '{"linear_backend": "marlin"}'

Both run greedily through `LLM.generate`, with the same limits and the same size of KV cache. Prompts are random token
ids, so that no prefix is cached. With --shape, each engine makes up its own weights, in the same number of bits.

  decode       tokens/s of a batch at a context of 1024, from the difference between a longer and a shorter run
  first token  milliseconds for one prompt
  chat         output tokens/s for many requests of mixed lengths, about 300 tokens in and 230 out
  documents    all tokens/s for requests of 4096 tokens in and 64 out

`halfweight bench decode` gives the memory floor of the same shape, and `halfweight bench serve --url` times either
engine's server.
Each engine runs in a process of its own, which needs only that engine, so vLLM may be in another environment.
"""

import argparse
import importlib
import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

MOST_SEQUENCES = 256
TOKEN_IDS = range(5, 500)
REPEATS = 2
ARCHITECTURES = {
    "chatglm": "ChatGLMModel",
    "gemma3_text": "Gemma3ForCausalLM",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "opt": "OPTForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
# compressed-tensors' description of the weights that each setting of --values gives.
SCHEMES: dict[str, tuple[str, dict[str, Any]]] = {
    "int4": ("pack-quantized", {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}),
    "int8": ("pack-quantized", {"type": "int", "num_bits": 8, "strategy": "channel"}),
}


Lengths = Sequence[int]
"""A request's prompt tokens and new tokens."""


class Workloads:
    """Times one loaded engine. vLLM and halfweight share the API that this uses."""

    def __init__(self, engine: Any, llm: Any) -> None:
        self._engine, self._llm, self._random = engine, llm, random.Random(0)

    def figures(self, job: dict[str, Any]) -> Iterator[tuple[str, float]]:
        context, steps = 1024, 128
        self._seconds([(context, 8)] * 4)  # Warms the engine up.
        for batch in job["batches"]:
            short, long = (self._best([(context, steps // 2 + extra)] * batch) for extra in (1, 1 + steps))
            yield f"decode, batch {batch}", batch * steps / (long - short)
        for tokens in job["prompts"]:
            yield f"first token of {tokens}, ms", 1e3 * self._best([(tokens, 1)])
        yield "chat", sum(new for _, new in job["chats"]) / self._seconds(job["chats"])
        documents = [(4096, 64)] * 32
        yield "documents", sum(map(sum, documents)) / self._seconds(documents)

    def _best(self, requests: Sequence[Lengths]) -> float:
        return min(self._seconds(requests) for _ in range(REPEATS))

    def _seconds(self, requests: Sequence[Lengths]) -> float:
        prompts = [{"prompt_token_ids": self._random.choices(TOKEN_IDS, k=length)} for length, _ in requests]
        settings = {"temperature": 0, "ignore_eos": True, "detokenize": False}
        params = [self._engine.SamplingParams(max_tokens=new, **settings) for _, new in requests]
        start = time.perf_counter()
        results = self._llm.generate(prompts, params, use_tqdm=False)
        seconds = time.perf_counter() - start
        if [len(result.outputs[0].token_ids) for result in results] != [new for _, new in requests]:
            sys.exit(f"{self._engine.__name__} did not write all the tokens that it was asked for")
        return seconds


def work(job_file: Path) -> None:
    """Runs in the engine's own process. Replaces the job's description with its figures."""
    job = json.loads(job_file.read_text())
    engine = importlib.import_module(job["engine"])
    model = engine.SyntheticModel(**job["model"]) if isinstance(job["model"], dict) else job["model"]
    llm = engine.LLM(model, **job["options"])
    figures: dict[str, Any] = dict(Workloads(engine, llm).figures(job))
    if job["engine"] == "halfweight":
        figures |= {"kv_bytes_per_token": llm.info.kv_bytes_per_token, "dtype": llm.info.dtype.name}
    job_file.write_text(json.dumps(figures))


def run(python: str, job: dict[str, Any], scratch: Path) -> dict[str, Any]:
    job_file = scratch / "job.json"
    job_file.write_text(json.dumps(job))
    if subprocess.run([python, __file__, "--job", job_file], stdout=sys.stderr, check=False).returncode != 0:
        sys.exit(f"{job['engine']} failed in {python}")
    return dict(json.loads(job_file.read_text()))


def dummy_checkpoint(arguments: argparse.Namespace, folder: Path) -> dict[str, Any]:
    """Writes a config for vLLM to fill with random weights, and returns the options that it takes to do so."""
    from halfweight import _native

    config = json.loads(_native.synthetic_config(arguments.shape))
    config["architectures"] = [ARCHITECTURES[config["model_type"]]]
    if arguments.values in SCHEMES:
        form, weights = SCHEMES[arguments.values]
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "format": form,
            "ignore": ["lm_head"],
            "config_groups": {"blocks": {"targets": ["Linear"], "weights": weights | {"symmetric": True}}},
        }
    (folder / "config.json").write_text(json.dumps(config))
    return {"load_format": "dummy"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", metavar="MODEL", help="a folder or a Hub id, which both engines load")
    source.add_argument("--shape", help="generated weights, as in `halfweight bench`")
    source.add_argument("--job", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--sparsity", type=float, default=0, help="of generated weights")
    parser.add_argument("--values", choices=["exact", "fp8", *SCHEMES], default="exact")
    parser.add_argument("--activations", choices=["auto", "fp8"], default="auto", help="vLLM's follow --values")
    parser.add_argument("--kv-cache-dtype", choices=["auto", "fp8"], default="auto")
    parser.add_argument("--prompts", type=int, nargs="+", default=[1024, 7936], help="lengths for the first token")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 64])
    parser.add_argument("--kv-cache-tokens", type=int, default=147_456)
    parser.add_argument("--vllm-python", default=sys.executable, metavar="PATH", help="a Python that has vLLM")
    parser.add_argument("--vllm", type=json.loads, default={}, metavar="JSON", help="more options of its LLM")
    parser.add_argument("--halfweight", type=json.loads, default={}, metavar="JSON", help="more options of ours")
    arguments = parser.parse_args()
    if arguments.model and arguments.values in SCHEMES:
        parser.error(f"vLLM does not round to {arguments.values} at load: give a quantized --model, or --shape")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if arguments.job:
        work(arguments.job)
        return
    from halfweight.bench.traffic import chat_lengths

    chats = list(itertools.islice(chat_lengths(), 3 * MOST_SEQUENCES))
    job = {"batches": arguments.batches, "prompts": arguments.prompts, "chats": chats}
    limits = {"max_model_len": max(8192, max(arguments.prompts) + 1), "max_num_seqs": MOST_SEQUENCES}
    limits |= {"kv_cache_dtype": arguments.kv_cache_dtype}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        model = arguments.model or {"shape": arguments.shape, "sparsity": arguments.sparsity}
        options = limits | {"values": arguments.values, "kv_cache_tokens": arguments.kv_cache_tokens}
        options |= {"activations": arguments.activations}
        job |= {"engine": "halfweight", "model": model, "options": options | arguments.halfweight}
        ours = run(sys.executable, job, scratch)

        options = limits | {"kv_cache_memory_bytes": arguments.kv_cache_tokens * ours["kv_bytes_per_token"]}
        # Given the cache's size, vLLM uses this share only to refuse a GPU of which less is free.
        options |= {"gpu_memory_utilization": 0.01}
        options |= {"skip_tokenizer_init": True, "dtype": ours["dtype"]}
        options |= {"quantization": "fp8"} if arguments.values == "fp8" else {}
        options |= dummy_checkpoint(arguments, scratch) if arguments.shape else {}
        job |= {"engine": "vllm", "model": arguments.model or name, "options": options | arguments.vllm}
        theirs = run(arguments.vllm_python, job, scratch)

    print("| Tokens/s, or as stated | halfweight | vLLM | Our speed-up |\n|---|---|---|---|")
    for measure, value in theirs.items():
        ratio = value / ours[measure] if measure.endswith("ms") else ours[measure] / value
        print(f"| {measure} | {ours[measure]:,.1f} | {value:,.1f} | {ratio:.2f}x |")


if __name__ == "__main__":
    main()
