"""Times pruning a llama-3.1-8b shape with generated weights and random tokens, and watches the GPU's memory.

Needs PyTorch with CUDA, and twice the checkpoint's size in SCRATCH: 8 GB for 4 blocks, 33 GB for all 32.
"""

import argparse
import json
import os
import random
import shutil
import tempfile
import threading
import time
from pathlib import Path

import torch
from generated_checkpoint import llama_8b, write_checkpoint

from halfweight import _native
from halfweight.base.native_options import fill

ALL_BLOCKS = 32


class PeakMemory(threading.Thread):
    """Tracks the whole GPU's peak memory use, CUDA's context and libraries included, by sampling every 20 ms."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.bytes = 0
        self.ended = threading.Event()

    def run(self) -> None:
        while not self.ended.wait(0.02):
            free, total = torch.cuda.mem_get_info()
            self.bytes = max(self.bytes, total - free)


def measure(source: Path, blocks: int, options: _native.PruneOptions) -> dict[str, float]:
    ends: list[float] = []  # When the first block began, and when each one ended.

    def progress(stage: str, done: int, total: int) -> None:
        if stage == "Pruning blocks" and done * blocks >= len(ends) * total:
            ends.append(time.perf_counter())

    output, peak = source.with_name("output"), PeakMemory()
    peak.start()
    start = time.perf_counter()
    _native.prune(source, output, options, progress)
    end = time.perf_counter()
    peak.ended.set()
    peak.join()
    shutil.rmtree(output)

    # The first block loads libraries, and the last has no second pass. Any wait for the disk is charged to the blocks.
    block = (ends[-2] - ends[1]) / (blocks - 2)
    return {
        "seconds": end - start,
        "before_blocks_seconds": ends[0] - start,
        "first_block_seconds": ends[1] - ends[0],
        "block_seconds": block,
        "after_blocks_seconds": end - ends[-1],
        "all_blocks_seconds": end - start + (ALL_BLOCKS - blocks) * (block + (end - ends[-1]) / blocks),
        "peak_gpu_gb": peak.bytes / 1e9,
    }


def main() -> None:
    methods = [name for name in _native.PruneMethod.__members__ if name != "auto"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--blocks", type=int, default=4, choices=range(3, ALL_BLOCKS + 1), metavar="3..32")
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--window", type=int, default=2048)
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()

    config, generator = llama_8b(arguments.blocks), random.Random(0)
    windows = [generator.choices(range(config.vocab_size), k=arguments.window) for _ in range(arguments.samples)]
    setting = {
        "gpu": torch.cuda.get_device_name(),
        "blocks": arguments.blocks,
        "extrapolated": arguments.blocks < ALL_BLOCKS,
        "samples": arguments.samples,
        "window": arguments.window,
    }
    print(f"{setting['gpu']}: 50% of {arguments.blocks} blocks, {arguments.samples} x {arguments.window} tokens")
    if setting["extrapolated"]:
        print(f"The time for all {ALL_BLOCKS} blocks is extrapolated; --blocks {ALL_BLOCKS} measures it")

    results = {}
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        source = Path(scratch) / "source"
        write_checkpoint(source, config, sparsity=0)
        os.sync()  # Or the first method would wait for the source to reach the disk.
        for method in arguments.methods:
            options = fill(_native.PruneOptions(), method=method, device="cuda", calibration=windows)
            results[method] = measure(source, arguments.blocks, options)
            print(f"{method:10}", *(f"{key} {value:.2f}" for key, value in results[method].items()), flush=True)
            if arguments.json:
                arguments.json.write_text(json.dumps(setting | {"methods": results}, indent=1))


if __name__ == "__main__":
    main()
