"""Times a packed layer called from PyTorch, beside `bench linear` and PyTorch's dense layer. Needs a GPU.

Under a graph, the method is `bench linear`'s: a series of calls rotates through copies that outgrow the L2 cache, and
the median of five replays counts. The target is within 10% of `bench linear`. "Eager" is the host's time for a call.

Usage: python benchmarks/torch_linear.py
"""

import copy
import math
import statistics
import time
from functools import partial

import torch
from torch import Tensor, nn

from halfweight import _native
from halfweight.base.native_options import fill
from halfweight.bench.peer_attention import time_calls
from halfweight.cli.display import print_table
from halfweight.torch import pack_linears

SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]  # A block of llama-3.1-8b.
BATCHES = [1, 16]
ROTATED_BYTES = 256 << 20
LEAST_CALLS = 20
EAGER_CALLS = 200  # Too few to fill the launch queue, so the host never waits.


def pruned_layer(rows: int, columns: int) -> nn.Module:
    """Wanda's rule on the distributions of `bench linear`: logistic weights, and log-normal input channels."""
    weight = 0.011 * torch.rand(rows, columns, device="cuda").logit(eps=2**-17)
    score = weight.abs() * torch.randn(columns, device="cuda").mul(0.5).exp()
    weight.masked_fill_(score <= score.median(dim=1, keepdim=True).values, 0)
    layer = nn.Linear(columns, rows, bias=False, device="meta")
    layer.weight = nn.Parameter(weight.bfloat16())
    return layer


def copies(layer: nn.Module, packed: bool) -> list[nn.Module]:
    layers: list[nn.Module] = []
    size = 0
    while size < ROTATED_BYTES or len(layers) < 2:
        layers.append(copy.deepcopy(layer))
        size += pack_linears(layers[-1]).packed_bytes if packed else next(layer.parameters()).nbytes
    return layers


def graph_microseconds(layers: list[nn.Module], x: Tensor) -> float:
    return time_calls([partial(layer, x) for layer in layers] * math.ceil(LEAST_CALLS / len(layers)))


def eager_microseconds(layer: nn.Module, x: Tensor) -> float:
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(EAGER_CALLS):
            layer(x)
        seconds.append(time.perf_counter() - start)
        torch.cuda.synchronize()
    return 1e6 * statistics.median(seconds) / EAGER_CALLS


def measure(rows: int, columns: int) -> list[list[str]]:
    shape = fill(_native.MatrixShape(), rows=rows, columns=columns, sparsity=0.5)
    native = _native.bench_matrix(shape, BATCHES, fill(_native.EngineOptions(), device="cuda"), False)
    layer = pruned_layer(rows, columns)
    bits = 8 * pack_linears(copy.deepcopy(layer)).packed_bytes / (rows * columns)
    print(f"{rows}x{columns}: {bits:.2f} bits a weight here, {native.bits_per_weight:.2f} in bench linear")
    packed, dense = copies(layer, packed=True), copies(layer, packed=False)
    table = []
    for each in native.batches:
        x = torch.randn(each.batch, columns, device="cuda", dtype=torch.bfloat16)
        ours = graph_microseconds(packed, x)
        others = [graph_microseconds(dense, x), eager_microseconds(packed[0], x), eager_microseconds(dense[0], x)]
        comparison = [f"{ours:.1f}", f"{each.microseconds:.1f}", f"{ours / each.microseconds - 1:+.1%}"]
        table.append([f"{rows}x{columns}", str(each.batch), *comparison, *(f"{value:.1f}" for value in others)])
    return table


@torch.inference_mode()
def main() -> None:
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; times in microseconds")
    header = ["matrix", "batch", "packed", "bench linear", "over it", "dense", "eager packed", "eager dense"]
    print_table(header, [row for shape in SHAPES for row in measure(*shape)])


if __name__ == "__main__":
    main()
