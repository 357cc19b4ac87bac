"""Times loading a 16 GB llama-3.1-8b checkpoint, 50% sparse, from the page cache. Needs PyTorch with CUDA to write it.

Usage: python benchmarks/load_checkpoint.py SCRATCH_FOLDER
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from generated_checkpoint import llama_8b, write_checkpoint

LOAD_AND_GENERATE = """
import sys, time
from halfweight import LLM, SamplingParams
start = time.perf_counter()
llm = LLM(sys.argv[1], device="cuda")
print(f"LLM(...) took {time.perf_counter() - start:.1f} s")
llm.generate([{"prompt_token_ids": [1, 2, 3]}], SamplingParams(max_tokens=1))
"""


def main() -> None:
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as name:
        write_checkpoint(Path(name), llama_8b(), sparsity=0.5)
        print(f"Wrote {sum(file.stat().st_size for file in Path(name).iterdir()) / 1e9:.1f} GB", flush=True)
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", LOAD_AND_GENERATE, name], check=True)
        print(f"The whole process, with one generated token, took {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
