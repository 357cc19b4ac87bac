"""`values="int4"` and `"fp8"` through each interface, and how `values` meets a checkpoint that is quantized already."""

import math
import shutil
from functools import partial

import pytest
import torch

from checkpoints import edit_tensors, write_model
from halfweight import LLM, InvalidArgument
from halfweight.torch import pack_linears
from quantized_checkpoints import use_fp8, use_gptq
from the_bar import BF16, FP16, PROMPTS, SMALL_ENGINE, assert_meets_the_bar, run
from torch_layers import Case, sparse

each_values = pytest.mark.parametrize("values", ["int4", "fp8"])
each_dtype = pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bf16", "fp16"])


def rounded(weight, values):
    """The weights after rounding at load, in float32. Scales have the type of the weights."""
    columns = weight.shape[1]
    width = columns if values == "fp8" else max(math.gcd(columns, 128), 32)
    groups = []
    for group in weight.detach().cpu().float().split(width, dim=1):
        highest, lowest = group.amax(dim=1, keepdim=True), group.amin(dim=1, keepdim=True)
        largest = torch.where(highest > -lowest, highest, lowest)
        scale = (largest.abs() / 448 if values == "fp8" else largest / -8).to(weight.dtype).float()
        steps = (group / scale).nan_to_num()
        levels = steps.clamp(-448, 448).to(torch.float8_e4m3fn) if values == "fp8" else steps.round().clamp(-8, 7)
        groups.append(levels.float() * scale)
    return torch.cat(groups, dim=1).to(weight.device)


def formats(command, *arguments):
    return [matrix["format"] for matrix in command.json("inspect", *arguments)["matrices"]]


def assert_inspect_predicts_the_memory(command, folder, device, values):
    report = command.json("inspect", folder, "--values", values)
    predicted = report["cpu_bytes"] if device == "cpu" else report["total"]["bytes"]
    llm = LLM(folder, device=device, values=values, **SMALL_ENGINE)
    assert llm.info.weight_bytes == pytest.approx(predicted, rel=0.03)


@each_values
@each_dtype
def test_a_model_runs_as_its_rounded_blocks_do(tmp_path, device, command, values, dtype):
    folder = write_model(tmp_path / "model", dtype=dtype, sparsity=0.5, tie_word_embeddings=dtype == BF16)
    plain = shutil.copytree(folder, tmp_path / "plain")
    with edit_tensors(plain) as tensors:
        tensors |= {name: rounded(weight, values) for name, weight in tensors.items() if name.endswith("proj.weight")}
    assert_meets_the_bar(plain, dtype, run(folder, device, new_tokens=4, values=values))
    head = "dense12" if dtype == BF16 else "dense16"
    assert formats(command, folder, "--values", values) == ["table16", *[values] * 8, head]
    assert_inspect_predicts_the_memory(command, folder, device, values)


@each_values
def test_log_probabilities_on_the_cpu_do_not_depend_on_the_batch(tiny_model, values):
    (_, together), _ = run(tiny_model, "cpu", values=values)
    ((_, alone),) = run(tiny_model, "cpu", prompts=PROMPTS[:1], values=values)
    assert torch.equal(alone, together)


@each_values
@each_dtype
def test_a_packed_layer_multiplies_its_rounded_weights(device, values, dtype):
    torch.manual_seed(0)
    layer = sparse(192, 67, device, dtype)
    weight = rounded(layer.weight, values)
    case = Case(layer, values=values)
    assert layer.layout == values
    unpacked = layer.state_dict()["weight"]
    assert not unpacked[case.weight == 0].any()
    assert torch.equal(unpacked, weight.to(dtype))
    if device == "cpu":  # The GPU's kernels round each weight to 16 bits, and have their own tests.
        case.weight = weight.double()
        for tokens in (1, 70, 200):
            case.check(case.input(tokens))


@pytest.mark.parametrize(("values", "bits", "error"), [("int4", 4.14, 0.09), ("fp8", 8.03, 0.026)])
def test_bench_linear_shows_the_size_and_the_loss(command, device, values, bits, error):
    arguments = ["--shape", "512x1024", "--values", values, "--batch", 3, "--device", device]
    (matrix,) = command.json("bench", "linear", *arguments)["matrices"]
    assert (matrix["format"], matrix["bits_per_weight"]) == (values, pytest.approx(bits, abs=0.1))
    assert error / 2 < matrix["batches"][0]["error"] < error * 2


@each_values
@pytest.mark.parametrize("format", ["bitmap", "three-layer"])
def test_a_format_without_those_values_is_refused(tiny_model, command, values, format):
    message = f"the {format} format has no {values} values; use --format auto, or --values exact"
    assert message in command.error("inspect", tiny_model, "--format", format, "--values", values)
    with pytest.raises(InvalidArgument, match=message):
        pack_linears(sparse(8, 8), format=format, values=values)


@pytest.mark.parametrize(
    ("quantize", "held", "same", "other"),
    [
        (partial(use_gptq, desc_act=True, group_size=32), "int4", "int4", "fp8"),
        (partial(use_fp8, config={"quant_method": "fbgemm_fp8"}, scales_for="row"), "fp8", "fp8", "int4"),
        (partial(use_gptq, bits=8, sym=False), "grouped-int8", "exact", "int4"),
    ],
)
def test_a_quantized_checkpoint_is_never_rounded_again(tmp_path, device, command, quantize, held, same, other):
    quantize(write_model(tmp_path))
    blocks = ["table16", *[held] * 8]
    assert formats(command, tmp_path) == formats(command, tmp_path, "--values", same) == [*blocks, "dense12"]
    assert formats(command, tmp_path, "--format", "bitmap")[:-1] == blocks
    assert_inspect_predicts_the_memory(command, tmp_path, device, same)

    report = command.json("inspect", tmp_path, "--values", "int8")
    assert [matrix["format"] for matrix in report["matrices"]] == [*blocks, "dense8"]
    assert "--values int8 rounds only a head" in report["notices"][-1]
    with pytest.raises(InvalidArgument, match=f"quantized already, and is not rounded again to {other}"):
        LLM(tmp_path, device=device, values=other)
