import gc
import time

import pytest
import torch
from torch import nn

from halfweight.torch import pack_linears
from torch_layers import Case, sparse

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("inference")]


@pytest.fixture
def case():
    """Each output has partial sums from several SMs, which pass through scratch memory."""
    return Case(sparse(4096, 1000, "cuda"))


def capture(function, stream=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = function()
    return graph, result


def free_bytes():
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


@pytest.mark.parametrize("tokens", [1, 16, 100, 2500])
def test_a_graph_needs_no_warm_up_and_outlives_what_it_was_captured_with(case, tokens):
    x = case.input(tokens)
    graph, out = capture(lambda: case.layer(x), torch.cuda.Stream())
    larger = Case(sparse(512, 9000, "cuda"))
    larger.check(larger.input(3000))
    case.layer = larger = None
    for _ in range(2):
        x.normal_()
        graph.replay()
        case.check(x, out)


def test_a_layer_can_be_dropped_during_a_capture(case):
    doomed = [Case(sparse(256, 256, "cuda"))]
    doomed[0].check(doomed[0].input(2))
    x = case.input(2)
    graph, out = capture(lambda: (doomed.clear(), case.layer(x))[1])
    graph.replay()
    case.check(x, out)


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("tokens", [1, 200])
def test_two_streams_do_not_share_scratch(case, tokens, graphs):
    inputs = [case.input(tokens) for _ in range(2)]
    calls = [lambda x=x: [case.layer(x) for _ in range(30)] for x in inputs]
    if graphs:  # Both are captured on one stream.
        calls = [lambda graph=graph, outs=outs: graph.replay() or outs for graph, outs in map(capture, calls)]
    streams = [torch.cuda.Stream() for _ in calls]
    for _ in range(2):  # The first round may allocate, and so wait.
        torch.cuda._sleep(20_000_000)  # Holds both streams back until their work is queued.
        results = []
        for stream, call in zip(streams, calls, strict=True):
            stream.wait_stream(torch.cuda.default_stream())
            with torch.cuda.stream(stream):
                results.append(call())
        torch.cuda.synchronize()
    for x, outs in zip(inputs, results, strict=True):
        case.check(x, outs[0])
        assert all(torch.equal(out, outs[0]) for out in outs)


def test_the_branches_of_a_graph_do_not_share_scratch(case):
    x, side = case.input(2, 4), torch.cuda.Stream()

    def fork():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            outs = [case.layer(x[0]) for _ in range(20)]
        outs += [case.layer(x[1]) for _ in range(20)]
        torch.cuda.current_stream().wait_stream(side)
        return torch.stack(outs)

    graph, out = capture(fork)
    graph.replay()
    case.check(x.repeat_interleave(20, 0), out)


def test_dependent_launch_keeps_the_order_of_pytorchs_kernels():
    layer, dense = Case(sparse(1024, 1024, "cuda")).layer, sparse(1024, 1024, "cuda")
    start = torch.randn(8, 1024, device="cuda", dtype=torch.bfloat16)

    def layers_in_a_row(wait=lambda x: x):
        x = start
        for _ in range(20):  # Each result takes the memory of an earlier one.
            for step in [layer, layer, dense, layer, torch.clone, layer, torch.sign]:
                x = wait(step(x))
        return x

    expected = layers_in_a_row(lambda x: torch.cuda.synchronize() or x)
    graph, out = capture(layers_in_a_row)
    graph.replay()
    assert torch.equal(out, expected)
    assert torch.equal(layers_in_a_row(), expected)


def test_inductor_records_graphs_and_never_replays_an_earlier_layers():
    compiled = torch.compile(lambda layer, x: layer(x), fullgraph=True, dynamic=True, mode="reduce-overhead")
    for _ in range(2):
        case = Case(sparse(512, 100, "cuda"))
        for tokens in [4, 4, 4, 33, 33, 33, 4]:
            x = case.input(tokens)
            case.check(x, compiled(case.layer, x))
        del case
        gc.collect()
    torch.compiler.reset()


def test_memory_is_released_by_packing_and_with_the_last_graph():
    model = nn.Sequential(*(sparse(8192, 8192, "cuda") for _ in range(6)))
    x = torch.randn(1, 8192, device="cuda", dtype=torch.bfloat16)
    gc.collect()
    dense = free_bytes()
    report = pack_linears(model)
    assert free_bytes() - dense > 0.6 * (report.dense_bytes - report.packed_bytes)

    graph, _ = capture(lambda model=model: model(x))
    held = free_bytes()
    del model, graph
    deadline = time.monotonic() + 5  # CUDA reports the end of a graph from another thread.
    while free_bytes() - held < 0.7 * report.packed_bytes:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_layers_run_on_their_own_gpus_whichever_is_current(case):
    second = Case(sparse(4096, 1000, "cuda:1"))
    for tokens in (3, 3000):
        second.check(second.input(tokens))
    assert torch.cuda.current_device() == 0
    with torch.cuda.device(1):
        case.check(case.input(3))
        assert torch.cuda.current_device() == 1
