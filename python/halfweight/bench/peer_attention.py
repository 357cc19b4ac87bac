"""Times PyTorch's attention kernels as `bench attention` times ours. They read a contiguous cache, not pages."""

import math
import statistics
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from halfweight import _native
from halfweight.errors import first_line

KERNELS = {"FlashAttention-2": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}

_ROTATED_BYTES = 256 << 20
_MAX_COPIES = 512
_MIN_DECODE_CALLS = 20


@dataclass
class Timing:
    name: str
    microseconds: float | None = None
    error: str | None = None


@torch.inference_mode()
def time_kernels(size: _native.AttentionCase, dtype: _native.DType, *, prefill: bool) -> list[Timing]:
    """A kernel that cannot run the case has an error in place of a time."""
    random = partial(torch.randn, device="cuda:0", dtype=getattr(torch, dtype.name))
    cache_shape = (2, size.batch, size.kv_heads, size.context, size.head_dim)
    copies = min(max(math.ceil(_ROTATED_BYTES / (2 * math.prod(cache_shape))), 2), _MAX_COPIES)
    turns = 1 if prefill else math.ceil(_MIN_DECODE_CALLS / copies)
    attend = partial(scaled_dot_product_attention, is_causal=prefill, enable_gqa=size.heads != size.kv_heads)

    def microseconds(backend: SDPBackend) -> float:
        query = random(size.batch, size.heads, size.context if prefill else 1, size.head_dim)
        calls = [partial(attend, query, *random(cache_shape)) for _ in range(copies)]
        with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):
            return time_calls(calls * turns)

    timings = []
    for name, backend in KERNELS.items():
        try:
            timings.append(Timing(name, microseconds(backend)))
        except (RuntimeError, AssertionError) as error:  # A build without CUDA asserts.
            timings.append(Timing(name, error=first_line(error)))
    return timings


def time_calls(calls: Sequence[Callable[[], object]]) -> float:
    """The median microseconds a call, over replays of one graph of them all."""
    calls[0]()  # A first call outside the graph lets the library plan its kernel, or refuse the case.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    milliseconds: list[float] = []
    for _ in range(5):
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # The timed replay is queued while this one runs, so that its launch is not counted.
        begin.record()
        graph.replay()
        end.record()
        end.synchronize()
        milliseconds.append(begin.elapsed_time(end))
    return 1e3 * statistics.median(milliseconds) / len(calls)
