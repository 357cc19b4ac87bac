"""Quantized checkpoints give the weights that their own libraries give, and meet the bar with those weights."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch

from checkpoints import edit_json, edit_tensors, read_tensors, write_model
from family_checkpoints import use_bin_weights
from halfweight import LLM
from quantized_checkpoints import use_awq, use_compressed_tensors, use_fp8, use_gptq
from the_bar import BF16, FP16, SMALL_ENGINE, assert_meets_the_bar, run

LIBRARY_CHECKPOINTS = sorted(
    path.parent for path in Path(__file__).parent.glob("data/library_checkpoints/*/config.json")
)
UP = "model.layers.1.mlp.up_proj"


def group(targets=("Linear",), activations=None, **weights):
    return {"targets": list(targets), "weights": weights, "input_activations": activations}


def library(*groups, **options):
    return partial(use_compressed_tensors, groups=groups, **options)


INT4 = {"num_bits": 4, "strategy": "group", "group_size": 128}
FP8 = {"num_bits": 8, "type": "float"}
MODELOPT = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
# The library's groups must divide the rows. The other forms keep an MLP of 344, whose last group is short.
LIBRARY_FORMS = {
    "ct-int4": library(group(**INT4, actorder="weight")),
    "ct-int4-zero-points": library(group(**INT4, symmetric=False)),
    "ct-int4-rows": library(group(num_bits=4, strategy="channel", symmetric=False)),
    "ct-int4-in-bytes": library(group(**INT4), form="int-quantized"),
    "ct-int8-groups": library(group(num_bits=8, strategy="group", group_size=64, symmetric=False)),
    "ct-int8-activations": library(group(activations={"num_bits": 8, "symmetric": False}, strategy="channel")),
    "ct-int8-naive": library(group(strategy="tensor", symmetric=False), form="naive-quantized"),
    "ct-fp8-tensor": library(group(activations=FP8, **FP8, strategy="tensor")),
    "ct-fp8-rows": library(group(**FP8, strategy="channel")),
    "ct-fp8-blocks": library(group(**FP8, strategy="block", block_structure=[128, 128])),
    "ct-mixed": library(
        group(["re:.*[qk]_proj$", "re:.*gate_proj$"], **INT4),
        group(["re:.*v_proj$"], num_bits=8, strategy="channel", symmetric=False),
        group(["re:.*up_proj$", "lm_head"], **INT4 | {"group_size": 32}),
        group(["re:.*down_proj$"], **FP8, strategy="channel"),
        ignore=[r"re:model\.layers\.0\.mlp"],
    ),
}
OTHER_FORMS = {
    "gptq": use_gptq,
    "gptq-desc-act": partial(use_gptq, desc_act=True, sym=False, group_size=32),
    "gptq-v2-head": partial(use_gptq, checkpoint_format="gptq_v2", sym=False, lm_head=True),
    "gptq-8-bit-rows": partial(use_gptq, bits=8, group_size=-1, own_config=True),
    "gptq-overrides": partial(use_gptq, dynamic={"+:.*v_proj": {"bits": 8, "group_size": 64}, "-:.*down_proj": {}}),
    "awq": use_awq,
    "fp8-tensor": partial(use_fp8, config={"quant_method": "fp8", "activation_scheme": "static"}, scales_for="tensor"),
    "fp8-blocks": partial(use_fp8, config={"quant_method": "fp8", "weight_block_size": [128, 128]}, scales_for="block"),
    "fbgemm": partial(use_fp8, config={"quant_method": "fbgemm_fp8"}, scales_for="row"),
    "modelopt": partial(use_fp8, config=MODELOPT, scales_for="tensor", own_config="hf_quant_config.json"),
}


def write_quantized(tmp_path, quantize, **settings):
    """Returns a quantized model, and a plain one with its dequantized weights in float32."""
    folder = write_model(tmp_path / "quantized", **settings)
    plain = shutil.copytree(folder, tmp_path / "plain")
    with edit_tensors(plain) as tensors:
        tensors |= {name: weight.contiguous() for name, weight in quantize(folder).items()}
    return folder, plain


@pytest.fixture(scope="module", params=[*LIBRARY_FORMS, *OTHER_FORMS])
def model(request, tmp_path_factory):
    """Each form's folder, its dequantized twin, and its 16-bit type."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param in LIBRARY_FORMS:
        pytest.importorskip("compressed_tensors", minversion="0.20")
        return *write_quantized(folder, LIBRARY_FORMS[request.param], intermediate_size=384), BF16
    dtype = FP16 if request.param in ("gptq", "gptq-desc-act", "awq", "fbgemm") else BF16
    return *write_quantized(folder, OTHER_FORMS[request.param], family="qwen2", dtype=dtype), dtype


def test_a_model_meets_the_bar(model, device, caplog):
    folder, plain, dtype = model
    assert_meets_the_bar(plain, dtype, run(folder, device, new_tokens=8))
    assert "dequantized" not in caplog.text


def test_unpack_rounds_each_dequantized_weight_once(model, command, tmp_path):
    folder, plain, dtype = model
    assert "dequantized" in command.json("unpack", folder, tmp_path / "out")["notices"][0]
    expected = {name: tensor.to(dtype) for name, tensor in read_tensors(plain).items()}
    torch.testing.assert_close(read_tensors(tmp_path / "out"), expected, rtol=0, atol=0)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {path.name for path in plain.iterdir()}
    assert "quantization_config" not in (tmp_path / "out" / "config.json").read_text()


@pytest.mark.parametrize("folder", LIBRARY_CHECKPOINTS, ids=lambda folder: folder.name)
def test_what_a_library_wrote_reads_as_that_library_reads_it(folder, command, tmp_path):
    command.output("unpack", folder, tmp_path / "out")
    ours = safetensors.torch.load_file(tmp_path / "out" / "model.safetensors")
    torch.testing.assert_close(ours, safetensors.torch.load_file(folder / "expected.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("quantize", "reason"),
    [
        (partial(use_gptq, group_size=16), "group size is not a multiple of 32"),
        (partial(use_gptq, dynamic={"-:.*k_proj": {}}), "only some of the matrices that share its input"),
        (partial(use_gptq, dynamic={"+:.*up_proj": {"desc_act": True}}), "order their columns differently"),
    ],
)
def test_a_matrix_that_kernels_cannot_run_is_dequantized_with_a_notice(tmp_path, device, caplog, quantize, reason):
    folder, plain = write_quantized(tmp_path, quantize)
    assert_meets_the_bar(plain, BF16, run(folder, device, new_tokens=2))
    assert reason in caplog.text


@pytest.mark.parametrize(("dtype", "name"), [(BF16, "bfloat16"), (FP16, "float16")])
def test_the_automatic_type_is_that_of_the_plain_tensors_not_of_the_scales(tmp_path, dtype, name):
    use_gptq(write_model(tmp_path, dtype=dtype))
    assert LLM(tmp_path, device="cpu", **SMALL_ENGINE).info.dtype.name == name


def test_an_old_gptq_folder_with_bin_weights_and_biases_of_zero_loads(tmp_path, command):
    use_gptq(write_model(tmp_path, dtype=FP16), own_config=True)
    expected = run(tmp_path, "cpu", new_tokens=2)
    with edit_tensors(tmp_path) as tensors:
        tensors[f"{UP}.bias"] = torch.ones(344, dtype=FP16)
    assert f"{UP}.bias" in command.error("inspect", tmp_path)
    with edit_tensors(tmp_path) as tensors:
        tensors[f"{UP}.bias"].zero_()
    torch.testing.assert_close(run(use_bin_weights(tmp_path), "cpu", new_tokens=2), expected, rtol=0, atol=0)


def test_a_quantized_embedding_can_be_the_head(tmp_path, device, caplog):
    pytest.importorskip("compressed_tensors", minversion="0.20")
    folder, plain = write_quantized(tmp_path, library(group(["Embedding"], **INT4)), tie_word_embeddings=True)
    with edit_tensors(folder) as tensors:
        del tensors["lm_head.weight"]
    assert_meets_the_bar(plain, BF16, run(folder, device, new_tokens=2))
    assert "embedding is dequantized" in caplog.text


def test_pack_refuses_a_quantized_model_and_leaves_no_output(tmp_path, command):
    use_awq(write_model(tmp_path / "model"))
    assert "is quantized, and pack needs plain weights" in command.error("pack", tmp_path / "model", tmp_path / "out")
    assert list(tmp_path.iterdir()) == [tmp_path / "model"]


def test_a_gptq_config_that_names_two_formats_is_refused(tmp_path, command):
    use_gptq(write_model(tmp_path), format="gptq", checkpoint_format="gptq_v2")
    assert "checkpoint_format" in command.error("inspect", tmp_path)


def test_a_config_that_belongs_to_other_weights_is_refused_by_tensor_name(tmp_path, command):
    use_gptq(write_model(tmp_path))
    with edit_json(tmp_path / "config.json") as config:
        config["quantization_config"]["group_size"] = 64
    assert '.scales" has shape' in command.error("generate", tmp_path, "--prompt", "a")
