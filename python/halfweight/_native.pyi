"""The C++ library. include/halfweight documents each name."""

import enum
import os
import pathlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

__version__: str

_Path: TypeAlias = str | os.PathLike[str]
_Source: TypeAlias = pathlib.Path | SyntheticModel
_Progress: TypeAlias = Callable[[str, int, int], object]

class Device(enum.Enum):
    auto = 0
    cpu = 1
    cuda = 2

class Format(enum.Enum):
    auto = 0
    bitmap = 1
    dense = 2
    three_layer = 3

class Values(enum.Enum):
    exact = 0
    int8 = 1
    int4 = 2
    fp8 = 3

class DType(enum.Enum):
    auto = 0
    bfloat16 = 1
    float16 = 2

class Activations(enum.Enum):
    auto = 0
    exact = 1
    fp8 = 2

class KvCacheDType(enum.Enum):
    auto = 0
    fp8 = 1

class PackOptions:
    drop_negative_zeros: bool
    def __init__(self) -> None: ...

class PackReport:
    matrices: int
    dense_bytes: int
    packed_bytes: int
    bytes: int
    seconds: float
    notices: list[str]

def copy_companions(model: _Path, tokenizer: _Path, to: _Path, /) -> None: ...
def pack(model: _Path, output: _Path, options: PackOptions, progress: _Progress, /) -> PackReport: ...
def unpack(model: _Path, output: _Path, progress: _Progress, /) -> PackReport: ...

class SyntheticModel:
    shape: str
    sparsity: float
    mask: str
    def __init__(self, shape: str, sparsity: float = 0.5, mask: str = "wanda") -> None: ...

def synthetic_shapes() -> list[str]: ...
def synthetic_config(shape: str, /) -> str: ...

class Techniques:
    unified_softmax: bool
    flat_gemm: bool
    dispatch: bool
    persistent: bool
    def __init__(self) -> None: ...

class EngineOptions:
    device: Device
    format: Format
    values: Values
    dtype: DType
    activations: Activations
    kv_cache_dtype: KvCacheDType
    max_model_len: int
    kv_cache_tokens: int
    gpu_memory_utilization: float
    max_num_seqs: int
    max_num_batched_tokens: int
    max_mixed_tokens: int
    num_speculative_tokens: int
    enable_prefix_caching: bool

def cuda_available() -> bool: ...
def available_host_memory() -> int: ...
def context_length(source: _Source, /) -> int: ...
def device_notices(device: Device, /) -> list[str]: ...

class SamplingParams:
    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: list[tuple[int, float]]
    constrained: bool
    min_tokens: int
    seed: int | None
    stop_token_ids: list[int]
    ignore_eos: bool
    logprobs: int | None
    prompt_logprobs: int | None

class Request:
    cache_salt: str
    def __init__(self, prompt: Sequence[int], params: SamplingParams, n: int, /) -> None: ...

class PositionLogprobs:
    def entries(self) -> list[tuple[int, float, int]]:
        """Token, log-probability and rank: of the chosen token, then of the likeliest."""

class FinishReason(enum.Enum):
    none = 0
    stop = 1
    length = 2
    error = 3

class Output:
    request: int
    tokens: list[int]
    logprobs: list[PositionLogprobs]
    prompt_logprobs: list[PositionLogprobs]
    cached_tokens: int
    finish_reason: FinishReason
    error: str

class EngineInfo:
    device: Device
    device_name: str
    dtype: DType
    vocab_size: int
    token_count: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_tokens: int
    kv_bytes_per_token: int
    weight_bytes: int
    step_weight_bytes: int
    dense_step_weight_bytes: int
    eos_token_ids: list[int]
    notices: list[str]

class EngineStats:
    attention_heads: int
    softmax_fallbacks: int
    persistent_steps: int

class EngineMetrics:
    """Each of a prompt's `n` completions counts as a request. The fields from `prompt_tokens` on only grow."""

    waiting: int
    running: int
    total_pages: int
    used_pages: int
    cached_pages: int
    prompt_tokens: int
    cached_prompt_tokens: int
    generated_tokens: int
    preemptions: int
    steps: int
    drafted_tokens: int
    accepted_tokens: int

def check_request(request: Request, info: EngineInfo, /) -> None: ...

class Engine:
    info: EngineInfo
    def __init__(self, source: _Source, options: EngineOptions, token_count: int, progress: _Progress, /) -> None: ...
    def stats(self) -> EngineStats: ...
    def metrics(self) -> EngineMetrics: ...
    def add(self, requests: Sequence[Request], /) -> int: ...
    def abort(self, request: int, /) -> None: ...
    def allow(self, request: int, mask: bytes, /) -> None: ...
    def step(self) -> list[Output]: ...

class EngineLoop:
    info: EngineInfo
    def __init__(self, source: _Source, options: EngineOptions, token_count: int, progress: _Progress, /) -> None: ...
    def metrics(self) -> EngineMetrics: ...
    def failure(self) -> str | None: ...
    def add(self, requests: Sequence[Request], /) -> int: ...
    def abort(self, request: int, /) -> None: ...
    def allow(self, request: int, mask: bytes, /) -> None: ...
    def fileno(self) -> int: ...
    def take(self, limit: int = ...) -> list[Output]: ...
    def close(self) -> None: ...

class PruneMethod(enum.Enum):
    auto = 0
    wanda = 1
    magnitude = 2
    ria = 3
    sparsegpt = 4
    admm = 5

class Pattern:
    kept: int
    group: int

class PruneOptions:
    method: PruneMethod
    sparsity: float
    pattern: Pattern | None
    device: Device
    dtype: DType
    tokenizer: _Path
    calibration: list[list[int]]
    held_out: list[list[int]]
    samples: int
    window: int
    seed: int
    token_count: int
    prompt_start: list[int]

class CalibrationOptions:
    device: Device
    dtype: DType
    windows: list[list[int]]
    samples: int
    window: int
    seed: int
    token_count: int
    prompt_start: list[int]

class CompressionReport:
    device: Device
    matrices: int
    weights: int
    zeros: int
    calibration_windows: int
    calibration_tokens: int
    calibrated_experts: int
    seldom_reached_experts: int
    unreached_experts: int
    bytes: int
    seconds: float
    notices: list[str]

class PruneReport(CompressionReport):
    method: PruneMethod

class QuantizeOptions:
    values: Values
    group_size: int
    calibration: CalibrationOptions
    tokenizer: _Path

class QuantizeReport(CompressionReport):
    values: Values
    group_size: int

def quantize(
    model: _Path,
    output: _Path,
    options: QuantizeOptions,
    progress: _Progress,
    write_calibration: Callable[[int, int], list[list[int]]] | None = None,
) -> QuantizeReport: ...
def int4_group_size(asked: int, widths: list[int], /) -> int: ...
def write_int4_copy(
    model: _Path,
    output: _Path,
    group_size: int,
    matrices: list[str],
    plain_modules: list[str],
    levels_of: Callable[[str], tuple[object, object]],
    /,
) -> None: ...

class PruneQuality:
    perplexity_before: float | None
    perplexity_after: float | None
    held_out_tokens: int
    badly_hurt: bool
    comparison: Comparison | None
    not_measured: str | None

def measure_pruning(model: _Path, output: _Path, options: PruneOptions, progress: _Progress, /) -> PruneQuality: ...

EVAL_WINDOW: int

class Passage:
    def __init__(self, tokens: list[int], first_scored: int | None = None, kind: str = "prose") -> None: ...
    tokens: list[int]
    first_scored: int | None
    kind: str

class EvalOptions:
    window: int
    max_windows: int

class EvalReport:
    device: Device
    perplexity: float
    tokens: int
    windows: int
    window: int
    seconds: float
    notices: list[str]

def evaluate(
    source: _Path | SyntheticModel,
    passages: Iterator[Passage],
    options: EvalOptions,
    engine: EngineOptions,
    progress: _Progress,
    /,
) -> EvalReport: ...

class CompareOptions:
    window: int
    max_windows: int
    source_dtype: DType
    turn_bytes: int

class Divergence:
    tokens: int
    kl: float
    top1_agreement: float
    perplexity: float
    source_perplexity: float

class Verdict(enum.Enum):
    intact = 0
    close = 1
    degraded = 2
    hurt = 3
    badly_hurt = 4

def verdict_of(kl: float, /) -> Verdict: ...

class Comparison(EvalReport):
    kl: float
    top1_agreement: float
    source_perplexity: float
    kinds: dict[str, Divergence]
    verdict: Verdict
    weight_bytes: int
    source_weight_bytes: int

def compare(
    model: _Source,
    source: _Source,
    passages: Iterator[Passage],
    options: CompareOptions,
    engine: EngineOptions,
    progress: _Progress,
    /,
) -> Comparison: ...

class HeldOutSize:
    samples: int
    window: int

class CalibrationSize:
    samples: int
    window: int
    least_window: int
    held_out: HeldOutSize

def calibration_size(model: _Path, options: CalibrationOptions, /) -> CalibrationSize: ...
def prune(
    model: _Path,
    output: _Path,
    options: PruneOptions,
    progress: _Progress,
    write_calibration: Callable[[int, int], list[list[int]]] | None = None,
) -> PruneReport: ...

class LayerShares:
    in_place: float
    slot_filled: float
    residual: float
    dummies: float

class WeightSummary:
    three_layer: LayerShares
    weights: int
    nonzeros: int
    residuals: int
    bytes: int
    sparsity: float
    bits_per_weight: float
    residual_share: float

class MatrixReport:
    name: str
    rows: int
    columns: int
    format: str
    summary: WeightSummary

class ModelReport:
    family: str
    dtype: DType
    layers: int
    max_model_len: int
    matrices: list[MatrixReport]
    blocks: WeightSummary
    total: WeightSummary
    dense_bytes: int
    cpu_bytes: int
    kv_bytes_per_token: int
    kv_cache_bytes: int
    notices: list[str]

def inspect(source: _Source, options: EngineOptions, progress: _Progress, /) -> ModelReport: ...

class DecodeWorkload:
    batches: list[int]
    prompt_tokens: int
    new_tokens: int
    top_p: float | None
    logprobs: int | None
    profile: bool

class PhaseTime:
    name: str
    microseconds: float
    floor_microseconds: float
    layer_microseconds: float | None
    layer_floor_microseconds: float | None
    operations: float

class DecodeBatch:
    batch: int
    steps: int
    step_microseconds: float
    tokens_per_second: float
    floor_tokens_per_second: float
    baseline_tokens_per_second: float
    first_token_seconds: float
    sampled_step_microseconds: float | None
    phases: list[PhaseTime]

class DecodeReport:
    engine: EngineInfo
    stats: EngineStats
    load_seconds: float
    peak_gpu_bytes: int | None
    bytes_per_second: float
    baseline: str
    batches: list[DecodeBatch]

class DecodeBench:
    def __init__(self, source: _Source, options: EngineOptions, /) -> None: ...
    def run(self, workload: DecodeWorkload, /) -> DecodeReport: ...

def bench_decode(
    source: _Source, workload: DecodeWorkload, options: EngineOptions, progress: _Progress, techniques: Techniques, /
) -> DecodeReport: ...

class StepPart:
    requests: int
    tokens: int
    cached: int

class StepWorkload:
    steps: list[list[StepPart]]
    seconds: float
    profile: bool

class StepTiming:
    tokens: int
    repeats: int
    microseconds: float
    floor_microseconds: float
    operations: float
    phases: list[PhaseTime]

class StepReport:
    engine: EngineInfo
    bytes_per_second: float
    steps: list[StepTiming]

class StepBench:
    def __init__(
        self,
        source: _Source,
        options: EngineOptions,
        workload: StepWorkload,
        progress: _Progress,
        techniques: Techniques,
        /,
    ) -> None: ...
    def run(self, progress: _Progress, /) -> StepReport: ...

class MatrixShape:
    rows: int
    columns: int
    sparsity: float
    mask: str

class PathTime:
    path: str
    microseconds: float

class LinearBatch:
    batch: int
    microseconds: float
    baseline_microseconds: float
    floor_microseconds: float
    error: float
    path: str
    paths: list[PathTime]

class LinearReport:
    name: str
    rows: int
    columns: int
    device_name: str
    baseline: str
    format: str
    bits_per_weight: float
    residual_share: float
    bytes_per_second: float
    batches: list[LinearBatch]

def bench_matrix(
    matrix: MatrixShape, batches: Sequence[int], options: EngineOptions, each_path: bool, /
) -> LinearReport: ...
def bench_block(
    source: _Source, batches: Sequence[int], options: EngineOptions, progress: _Progress, each_path: bool, /
) -> list[LinearReport]: ...

class AttentionWorkload:
    heads: int | None
    kv_heads: int | None
    head_dim: int | None
    batches: list[int]
    contexts: list[int]
    prefill: bool

class AttentionCase:
    heads: int
    kv_heads: int
    head_dim: int
    batch: int
    context: int

class AttentionTiming:
    size: AttentionCase
    microseconds: float
    synchronized_microseconds: float | None
    floor_microseconds: float
    operations: float

class AttentionReport:
    device_name: str
    dtype: DType
    bytes_per_second: float
    cases: list[AttentionTiming]

def bench_attention(
    source: _Source | None, workload: AttentionWorkload, options: EngineOptions, progress: _Progress, /
) -> AttentionReport: ...

class TunedChoice:
    subject: str
    setting: str
    built_in: int
    tuned: int
    built_in_loss: float
    tuned_loss: float

class TuneReport:
    device_name: str
    table: pathlib.Path
    seconds: float
    choices: list[TunedChoice]

def tune(source: _Source, options: EngineOptions, progress: _Progress, /) -> TuneReport: ...
def check_config(folder: _Path, /) -> None: ...

class PackedLinear:
    alignment: int
    max_features: int
    layout: str
    bytes: int
    def __init__(
        self,
        weights: int,
        rows: int,
        columns: int,
        bias: Sequence[float],
        device: Device,
        gpu: int,
        dtype: DType,
        format: Format,
        values: Values,
        stream: int,
        /,
    ) -> None: ...
    @staticmethod
    def pitch(values: int, /) -> int: ...
    def multiply(self, x: int, tokens: int, out: int, stream: int, /) -> None: ...
    def unpack(self, out: int, stream: int, /) -> None: ...

class StoredTensor:
    name: str
    type: str
    shape: list[int]
    is_quantized: bool
    is_packable: bool
    is_transposed: bool

class Checkpoint:
    quantization_keys: list[str]
    def __init__(self, folder: _Path, /) -> None: ...
    def tensors(self) -> list[StoredTensor]: ...
    def read(self, name: str, out: int, /) -> None: ...
    def load_layer(
        self, name: str, bias: Sequence[float], device: Device, gpu: int, dtype: DType, stream: int, /
    ) -> PackedLinear: ...

class SafetensorsWriter:
    def __init__(self, path: _Path, tensors: Sequence[tuple[str, str, Sequence[int]]], /) -> None: ...
    def write(self, name: str, byte_array: object, /) -> None: ...
    def finish(self) -> int: ...
