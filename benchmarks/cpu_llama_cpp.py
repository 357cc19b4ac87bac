"""Times halfweight and llama.cpp on the CPU, on the same weights: a llama-3.2-1b shape with its blocks 50% sparse.

Needs PyTorch, transformers, gguf, 9 GB of scratch space, and llama.cpp's llama-bench and llama-quantize on the PATH.
Build those for the machine: conda-forge's have no AVX, and decode several times slower than llama.cpp can.
The engines take turns, so that a change in the machine's speed meets them all. Each figure is a median of the rounds.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gguf
import torch
import transformers
from generated_checkpoint import llama_1b, write_checkpoint
from safetensors.torch import load_file

from halfweight.cli.display import print_table


class Speed(NamedTuple):
    """Both rates are in tokens a second."""

    prompt: float
    decode: float


def write_gguf(folder: Path, config: transformers.LlamaConfig, path: Path) -> None:
    """Copies the checkpoint's weights bit for bit. Neither benchmark needs a tokenizer."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    half_head = config.hidden_size // config.num_attention_heads // 2
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for shard in sorted(folder.glob("*.safetensors")):
        for name, tensor in load_file(shard).items():
            gguf_name = names.get_name(name, try_suffixes=[".weight"])
            if tensor.dim() == 1:
                writer.add_tensor(gguf_name, tensor.float().numpy())
                continue
            # llama.cpp rotates neighbouring channels of a head, where transformers pairs its two halves.
            rotated = name.endswith(("q_proj.weight", "k_proj.weight"))
            rows = tensor.unflatten(0, (-1, 2, half_head)).transpose(1, 2) if rotated else tensor
            bits = rows.reshape(tensor.shape).view(torch.int16).numpy()
            writer.add_tensor(gguf_name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run(*command: object) -> str:
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{result.stderr}")
    return result.stdout


def time_halfweight(folder: Path, values: str, settings: argparse.Namespace) -> Speed:
    bench = [sys.executable, "-m", "halfweight", "bench", "decode", folder, "--device", "cpu", "--values", values]
    request = ["--batch", 1, "--prompt-tokens", settings.prompt_tokens, "--new-tokens", settings.new_tokens]
    report = json.loads(run(*bench, *request, "--json"))
    print(f"Memory reads at {report['bytes_per_second'] / 1e9:.0f} GB/s", flush=True)
    (row,) = report["batches"]
    return Speed(settings.prompt_tokens / row["first_token_seconds"], row["tokens_per_second"])


def time_llama_cpp(path: Path, settings: argparse.Namespace) -> Speed:
    def rate(*test: object) -> float:
        bench = ["llama-bench", "-m", path, "-t", settings.threads, "-ngl", 0, "-r", 1, "-o", "json"]
        (row,) = json.loads(run(*bench, *test))
        return float(row["avg_ts"])

    prompt = rate("-p", settings.prompt_tokens, "-n", 0)
    return Speed(prompt, rate("-p", 0, "-d", settings.prompt_tokens, "-n", settings.new_tokens))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path, help="a folder for the models, which are deleted afterwards")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    settings = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(settings.threads)

    with tempfile.TemporaryDirectory(dir=settings.scratch) as name:
        folder, config = Path(name), llama_1b()
        write_checkpoint(folder, config, sparsity=0.5)
        files = {kind: folder / f"{kind}.gguf" for kind in ("BF16", "F16", "Q8_0")}
        write_gguf(folder, config, files["BF16"])
        for kind in ("F16", "Q8_0"):
            run("llama-quantize", files["BF16"], files[kind], kind)
        os.sync()
        engines = {f"halfweight {values}": partial(time_halfweight, folder, values) for values in ("exact", "int8")}
        engines |= {f"llama.cpp {kind}": partial(time_llama_cpp, path) for kind, path in files.items()}
        rounds = [{label: time(settings) for label, time in engines.items()} for _ in range(settings.rounds)]

    def cells(label: str, phase: str) -> list[str]:
        rates, baseline = ([getattr(speeds[key], phase) for speeds in rounds] for key in (label, "llama.cpp BF16"))
        median = statistics.median(rates)
        return [f"{median:.1f} ({min(rates):.1f} to {max(rates):.1f})", f"{median / statistics.median(baseline):.2f}x"]

    print_table(
        ["engine", "decode (tokens/s)", "of BF16", "prompt (tokens/s)", "of BF16"],
        [[label, *cells(label, "decode"), *cells(label, "prompt")] for label in engines],
    )


if __name__ == "__main__":
    main()
