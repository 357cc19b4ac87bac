"""Times loading a 16 GB llama-3.1-8b checkpoint, 50% sparse, from the page cache. Needs PyTorch with CUDA to write it.

Usage: python benchmarks/load_checkpoint.py SCRATCH_FOLDER
"""

import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

SHARDS = 8
CONFIG = transformers.LlamaConfig(
    hidden_size=4096, num_hidden_layers=32, num_key_value_heads=8, intermediate_size=14336, vocab_size=128256
)
LOAD_AND_GENERATE = """
import sys, time
from halfweight import LLM, SamplingParams
start = time.perf_counter()
llm = LLM(sys.argv[1], device="cuda")
print(f"LLM(...) took {time.perf_counter() - start:.1f} s")
llm.generate([{"prompt_token_ids": [1, 2, 3]}], SamplingParams(max_tokens=1))
"""


def random_tensor(name: str, shape: torch.Size) -> torch.Tensor:
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    weights = 0.02 * torch.randn(shape, device="cuda")
    if ".layers." in name:
        weights *= torch.rand_like(weights) < 0.5
    return weights.to(torch.bfloat16).cpu()


def write_checkpoint(folder: Path) -> None:
    with torch.device("meta"):
        shapes = {name: value.shape for name, value in transformers.LlamaForCausalLM(CONFIG).state_dict().items()}
    shard_of = {name: f"model-{i % SHARDS}.safetensors" for i, name in enumerate(shapes)}

    def write_shard(shard: str) -> None:
        save_file(
            {name: random_tensor(name, shapes[name]) for name in shapes if shard_of[name] == shard}, folder / shard
        )

    with ThreadPoolExecutor(SHARDS) as pool:
        list(pool.map(write_shard, set(shard_of.values())))
    torch.cuda.empty_cache()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    CONFIG.save_pretrained(folder)


def main() -> None:
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as name:
        write_checkpoint(Path(name))
        print(f"Wrote {sum(file.stat().st_size for file in Path(name).iterdir()) / 1e9:.1f} GB", flush=True)
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", LOAD_AND_GENERATE, name], check=True)
        print(f"The whole process, with one generated token, took {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
