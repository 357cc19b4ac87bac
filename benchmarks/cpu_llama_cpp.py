"""Times halfweight and llama.cpp on the CPU, on the same weights, of a llama-3.2-1b shape.

The comparison `sparse` has blocks that are 50% sparse, in 16 and 8 bits. `int4` has dense ones, in 4 bits. The head is
a fifth of the weights and the engines' defaults hold it differently, so `int4` also pairs them with equal heads.

Needs PyTorch, transformers, gguf, 10 GB of scratch space, and llama.cpp's llama-bench and llama-quantize on the PATH.
Build those for the machine: conda-forge's have no AVX, and decode several times slower than llama.cpp can.
The engines take turns, so that a change in the machine's speed meets them all. Each figure is a median of the rounds.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gguf
import torch
import transformers
from generated_checkpoint import llama_1b, write_checkpoint
from safetensors.torch import load_file, save_file

from halfweight.cli.display import print_table


class Speed(NamedTuple):
    """Both rates are in tokens a second."""

    prompt: float
    decode: float


Engine = Callable[[argparse.Namespace], Speed]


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


def write_like_q4_0(source: Path, folder: Path) -> None:
    """A compressed-tensors checkpoint that holds every linear layer as Q4_0 does: 4 bits, and a scale for each 32."""
    group = 32
    tensors = {name: value for shard in source.glob("*.safetensors") for name, value in load_file(shard).items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    for name in [name for name in tensors if name.endswith(("_proj.weight", "lm_head.weight"))]:
        weight = tensors.pop(name)
        groups = weight.unflatten(1, (-1, group))
        scales = groups.abs().amax(dim=2, keepdim=True) / 7
        levels = ((groups / scales).round() + 8).to(torch.uint8).flatten(1)
        tensors[f"{name}_packed"] = (levels[:, ::2] | (levels[:, 1::2] << 4)).view(torch.int32)
        tensors[f"{name}_scale"] = scales.squeeze(2)
        tensors[f"{name}_shape"] = torch.tensor(weight.shape)
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": group}
    config = llama_1b()
    config.tie_word_embeddings = False
    config.quantization_config = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")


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


def made(path: Path, make: Callable[[Path], object]) -> Path:
    """Makes a file or folder unless an earlier run finished it."""
    if not path.exists():
        make(unfinished := path.with_name(f"unfinished-{path.name}"))
        unfinished.rename(path)
    return path


def sources(folder: Path, sparsity: float) -> tuple[Path, Path]:
    """The same bfloat16 weights as a checkpoint and as a GGUF file."""
    checkpoint = made(folder / "checkpoint", partial(write_checkpoint, config=llama_1b(), sparsity=sparsity))
    return checkpoint, made(folder / "BF16.gguf", partial(write_gguf, checkpoint, llama_1b()))


def llama_cpp(source: Path, kind: str, *options: str) -> Engine:
    """llama.cpp on what `llama-quantize` makes of the source."""
    path = source.with_stem("".join((kind, *options)))
    return partial(time_llama_cpp, made(path, lambda out: run("llama-quantize", *options, source, out, kind)))


def sparse_engines(folder: Path) -> dict[str, Engine]:
    checkpoint, bf16 = sources(folder, sparsity=0.5)
    return {
        "llama.cpp BF16": partial(time_llama_cpp, bf16),
        **{f"llama.cpp {kind}": llama_cpp(bf16, kind) for kind in ("F16", "Q8_0")},
        **{f"halfweight {values}": partial(time_halfweight, checkpoint, values) for values in ("exact", "int8")},
    }


def int4_engines(folder: Path) -> dict[str, Engine]:
    checkpoint, bf16 = sources(folder, sparsity=0)
    all_int4 = made(folder / "all-int4", partial(write_like_q4_0, checkpoint))
    return {
        "llama.cpp Q4_0, head in Q6_K": llama_cpp(bf16, "Q4_0"),
        "llama.cpp Q4_0, exact head": llama_cpp(bf16, "Q4_0", "--token-embedding-type", "bf16"),
        "halfweight int4, exact head": partial(time_halfweight, checkpoint, "int4"),
        "llama.cpp Q4_0, head in Q4_0": llama_cpp(bf16, "Q4_0", "--pure"),
        "halfweight, groups of 32, head in int4": partial(time_halfweight, all_int4, "exact"),
    }


COMPARISONS = {"sparse": sparse_engines, "int4": int4_engines}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path, help="a folder for the models, which later runs reuse")
    parser.add_argument("--comparison", choices=COMPARISONS, default="sparse")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    settings = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(settings.threads)

    folder = settings.scratch / f"halfweight-{settings.comparison}"
    folder.mkdir(parents=True, exist_ok=True)
    print(f"The models are in {folder}; delete it when you are done", flush=True)
    engines = COMPARISONS[settings.comparison](folder)
    os.sync()
    rounds = [{label: time(settings) for label, time in engines.items()} for _ in range(settings.rounds)]
    first = next(iter(engines))

    def cells(label: str, phase: str) -> list[str]:
        rates, baseline = ([getattr(speeds[key], phase) for speeds in rounds] for key in (label, first))
        median = statistics.median(rates)
        return [f"{median:.1f} ({min(rates):.1f} to {max(rates):.1f})", f"{median / statistics.median(baseline):.2f}x"]

    print_table(
        ["engine", "decode (tokens/s)", "of the first", "prompt (tokens/s)", "of the first"],
        [[label, *cells(label, "decode"), *cells(label, "prompt")] for label in engines],
    )


if __name__ == "__main__":
    main()
