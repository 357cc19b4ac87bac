"""Times greedy decoding by a peer, which is a rival library: transformers, on the workload of `bench decode`."""

import json
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from halfweight import _native
from halfweight.base.files import read_json_object
from halfweight.base.progress import Progress
from halfweight.errors import first_line

MAX_STEPS = 32
"""The most decode steps to time. They are slow and all alike, so more would only take longer."""

_GLM_SETTINGS = {
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
    "num_layers": "num_hidden_layers",
    "multi_query_group_num": "num_key_value_heads",
    "kv_channels": "head_dim",
    "ffn_hidden_size": "intermediate_size",
    "padded_vocab_size": "vocab_size",
    "seq_length": "max_position_embeddings",
}


@dataclass
class Timing:
    """One peer at one batch size. If it could not run, it has only an error."""

    name: str
    batch: int
    steps: int | None = None
    tokens_per_second: float | None = None
    first_token_seconds: float | None = None
    error: str | None = None


def time_transformers(
    names: Sequence[str],
    source: Path | _native.SyntheticModel,
    workload: _native.DecodeWorkload,
    engine: _native.EngineInfo,
    progress: Progress,
) -> list[Timing]:
    """Times each named mode at each batch size, on the device and in the type that the engine used."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    runs = [(name, batch) for name in names for batch in workload.batches]
    timings: list[Timing] = []
    model = None
    for name, batch in runs:
        progress("Timing transformers", len(timings), len(runs))
        try:
            if model is None:
                model = load(source, engine.device.name, getattr(torch, engine.dtype.name))
            timings.append(_measure(model, name, batch, workload))
        except Exception as error:  # A peer's failure, such as running out of memory, must not lose our results.
            timings.append(Timing(name, batch, error=first_line(error)))
    return timings


def load(source: Path | _native.SyntheticModel, device: str, dtype: torch.dtype) -> Any:
    """A checkpoint's weights, or random ones that are made on the device."""
    if isinstance(source, Path):
        settings = read_json_object(source / "config.json")
    else:
        settings = json.loads(_native.synthetic_config(source.shape))
    models: Any = transformers.AutoModelForCausalLM
    if isinstance(source, Path) and settings["model_type"] != "chatglm":
        model = models.from_pretrained(source, dtype=dtype, trust_remote_code=False).to(device)
    else:
        if settings["model_type"] == "chatglm":  # transformers has its architecture only under another name.
            renamed = {new: settings[old] for old, new in _GLM_SETTINGS.items() if old in settings}
            settings = renamed | {"model_type": "glm", "pad_token_id": None, "eos_token_id": 0}
        with torch.device(device):
            model = models.from_config(transformers.AutoConfig.for_model(**settings), dtype=dtype)
    model.generation_config = transformers.GenerationConfig()  # No sampling, penalties or end of text.
    return model.eval()


@torch.inference_mode()
def _measure(model: Any, name: str, batch: int, workload: _native.DecodeWorkload) -> Timing:
    steps = min(workload.new_tokens - 1, MAX_STEPS)
    prompts = torch.randint(model.config.vocab_size, (batch, workload.prompt_tokens), device=model.device)
    options: dict[str, Any] = {}
    if name == "transformers-compiled":
        options["cache_implementation"] = "static"
        options["compile_config"] = transformers.CompileConfig(mode="reduce-overhead", dynamic=False)
        torch.compiler.reset()  # After a few batch sizes, it would stop compiling.

    def now() -> float:
        if prompts.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()

    def run() -> tuple[float, float]:
        """The seconds to the first token, and those of a step."""
        first: list[float] = []

        def note_first(_tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            if not first:
                first.append(now())
            return scores

        start = now()
        tokens = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=steps + 1,
            do_sample=False,
            logits_processor=transformers.LogitsProcessorList([note_first]),
            **options,
        )
        return first[0] - start, (now() - first[0]) / (tokens.shape[1] - workload.prompt_tokens - 1)

    for _ in range(2 if options else 1):  # Warm up. Compiled, the first run compiles and the second records the graph.
        run()
    first_token, step = (statistics.median(times) for times in zip(run(), run(), run(), strict=True))
    return Timing(name, batch, steps, batch / step, first_token)
