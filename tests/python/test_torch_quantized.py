"""`load_quantized` gives a transformers model whose packed layers hold the checkpoint's own levels."""

import copy
import os
import pickle
import shutil
from functools import partial

import pytest
import torch
import transformers
from torch import nn

from checkpoints import edit_json, edit_tensors, read_tensors, write_model
from halfweight import Error, InvalidArgument
from halfweight.torch import PackedLinear, load_quantized, pack_linears, unpack_linears
from quantized_checkpoints import use_gptq
from test_quantized_checkpoints import LIBRARY_FORMS, OTHER_FORMS, write_quantized
from the_bar import BF16, FP16

pytestmark = pytest.mark.usefixtures("inference")

FORMS = ["ct-int4-zero-points", "ct-int8-activations", "ct-mixed", "gptq-desc-act", "gptq-v2-head", "awq", "fp8-blocks"]
UP = "model.layers.0.mlp.up_proj"
IDS = torch.arange(2, 38).view(2, 18)
desc_act = partial(use_gptq, desc_act=True, sym=False, group_size=32)


def packed_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, PackedLinear)}


def assert_runs_as(model, plain):
    """The logits are at most twice as far from float32's as those of transformers in 16 bits are."""
    reference = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)
    exact = reference(IDS).logits
    rounded = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=model.dtype)(IDS).logits
    assert torch.dist(model(IDS.to(model.device)).logits.cpu().float(), exact) <= 2 * torch.dist(rounded.float(), exact)


def assert_holds(layer, weight):
    """The layer unpacks to `weight` and multiplies by it, within the rounding of its 16-bit type."""
    own = layer.weight
    eps = torch.finfo(own.dtype).eps
    torch.testing.assert_close(own.cpu().float(), weight, rtol=2 * eps, atol=1e-6)
    for tokens in (1, 20, 300):
        x = torch.randn(tokens, layer.in_features).to(own.dtype)
        exact = nn.functional.linear(x.float(), weight, None if layer.bias is None else layer.bias.cpu().float())
        assert torch.dist(layer(x.to(own.device)).cpu().float(), exact) <= eps * exact.norm()


@pytest.fixture(scope="module")
def gptq(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gptq")
    return write_quantized(folder, desc_act, family="qwen2", dtype=FP16, num_hidden_layers=1, intermediate_size=300)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_keeps_its_levels(form, device, tmp_path, caplog):
    if form in LIBRARY_FORMS:
        pytest.importorskip("compressed_tensors", minversion="0.20")
        folder, plain = write_quantized(tmp_path, LIBRARY_FORMS[form], intermediate_size=384)
    else:
        folder, plain = write_quantized(tmp_path, OTHER_FORMS[form], family="qwen2", num_hidden_layers=1)
    model = load_quantized(folder, device=device)
    weights = {name: tensor for name, tensor in read_tensors(plain).items() if tensor.dtype == torch.float32}
    layers = packed_layers(model)
    assert {f"{name}.weight" for name in layers} == weights.keys()
    for name, layer in layers.items():
        assert_holds(layer, weights[f"{name}.weight"])
    assert "not packed" not in caplog.text
    assert_runs_as(model, plain)


def test_a_family_that_the_engine_lacks(device, tmp_path):
    folder, plain = write_quantized(tmp_path, use_gptq, family="gpt_neox", num_hidden_layers=1)
    with edit_json(folder / "generation_config.json") as settings:
        settings["max_new_tokens"], settings["eos_token_id"] = 3, None
    model = load_quantized(folder, device=device)
    assert [layer.layout for layer in packed_layers(model).values()] == ["int4"] * 4
    assert len(pack_linears(model).packed) == 1
    assert_runs_as(model, plain)
    assert model.generate(IDS.to(device), pad_token_id=0).shape == (2, 21)


def test_tensors_that_transformers_renames_are_packed(tmp_path):
    folder, plain = write_quantized(tmp_path, use_gptq, num_hidden_layers=1)
    with edit_tensors(folder) as tensors:
        for name in list(tensors):
            tensors[name.removeprefix("model.")] = tensors.pop(name)
    with torch.inference_mode():
        model = load_quantized(folder)
    assert len(packed_layers(model)) == 7
    assert_runs_as(model, plain)


@pytest.mark.parametrize(
    ("quantize", "settings", "packed"),
    [
        (partial(use_gptq, dynamic={"+:.*up_proj": {"group_size": 16}}), {}, 6),
        (
            partial(use_gptq, group_size=32, dynamic={r"-:.*\.gate$": {}}),
            {"family": "mixtral", "num_local_experts": 3},
            4,
        ),
    ],
    ids=["small-groups", "experts-that-transformers-fuses"],
)
def test_what_cannot_be_packed_is_dequantized_with_a_warning(quantize, settings, packed, device, tmp_path, caplog):
    folder, plain = write_quantized(tmp_path, quantize, **settings | {"num_hidden_layers": 1})
    model = load_quantized(folder, device=device)
    assert len(packed_layers(model)) == packed
    assert "not packed, but dequantized" in caplog.text
    assert {(type(each), each.device.type) for each in model.parameters()} == {(nn.Parameter, device)}
    expected = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=BF16).to(device)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_moving_keeps_the_levels_even_after_the_folder_is_deleted(gptq, device, tmp_path):
    weight = read_tensors(gptq[1])[f"{UP}.weight"]
    model = load_quantized(folder := shutil.copytree(gptq[0], tmp_path / "copy"))
    shutil.rmtree(folder)
    assert model.dtype == FP16
    for place, dtype in [(device, BF16), (device, FP16), ("cpu", FP16)]:
        layer = model.to(place, dtype).get_submodule(UP)
        assert (layer.layout, layer.weight.device.type, layer.weight.dtype) == ("int4", place, dtype)
        assert_holds(layer, weight)
    with pytest.raises(InvalidArgument, match="unpack_linears"):
        layer.float()


def test_moving_is_refused_after_the_file_is_overwritten(tmp_path):
    """It takes FP8, since GPTQ's reader could still serve so small a model from its cache."""
    folder, plain = write_quantized(tmp_path, OTHER_FORMS["fp8-tensor"], num_hidden_layers=1)
    os.utime(folder / "model.safetensors", (0, 0))  # A coarse clock could give both writes one time.
    model = load_quantized(folder)
    file = folder / "model.safetensors"
    file.write_bytes(bytes(file.stat().st_size))
    with pytest.raises(Error, match=r"model\.safetensors.* changed"):
        model.get_submodule(UP).to(FP16)
    assert_runs_as(model, plain)


def test_the_model_compiles_copies_saves_and_unpacks(gptq, device, tmp_path):
    model, ids = load_quantized(gptq[0], device=device, dtype=BF16), IDS.to(device)
    logits = model(ids, use_cache=False).logits
    for twin in (torch.compile(model, backend="eager", fullgraph=True), copy.deepcopy(model)):
        assert torch.equal(twin(ids, use_cache=False).logits, logits)
    with pytest.raises(Error, match="cannot pickle a packed layer"):
        pickle.dumps(model.get_submodule(UP))

    model.save_pretrained(tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    unpack_linears(model)
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_runs_as(saved, gptq[1])


@pytest.mark.gpu
def test_reordered_columns_in_a_cuda_graph_and_in_a_tall_matrix(tmp_path):
    folder, plain = write_quantized(tmp_path, desc_act, num_hidden_layers=1, intermediate_size=4500)
    layer = load_quantized(folder, device="cuda").get_submodule(UP)
    assert_holds(layer, read_tensors(plain)[f"{UP}.weight"])
    x = torch.randn(4, layer.in_features, dtype=BF16, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(x)
    x.normal_()
    graph.replay()
    assert torch.equal(out, layer(x))


def test_refusals(gptq, tmp_path):
    with pytest.raises(InvalidArgument, match=r"not quantized.*pack_linears"):
        load_quantized(gptq[1])
    with pytest.raises(InvalidArgument, match=r"dtype is torch\.float32"):
        load_quantized(gptq[0], dtype=torch.float32)
    with pytest.raises(InvalidArgument, match="onto meta"):
        load_quantized(gptq[0], device="meta")
    folder = shutil.copytree(gptq[0], tmp_path / "copy")
    with edit_tensors(folder) as tensors:
        del tensors["model.norm.weight"]
    with pytest.raises(Error, match=r"lacks the tensor model\.norm\.weight"):
        load_quantized(folder)
    with edit_json(folder / "config.json") as settings:
        settings["intermediate_size"] = 320
    with pytest.raises(Error, match=r"mlp\.down_proj\.weight has shape"):
        load_quantized(folder)
    with edit_json(folder / "config.json") as settings:
        settings["quantization_config"]["quant_method"] = "bitsandbytes"
    with pytest.raises(Error, match="bitsandbytes"):
        load_quantized(folder)


def test_pack_linears_points_to_load_quantized(tmp_path):
    pytest.importorskip("compressed_tensors", minversion="0.20")
    LIBRARY_FORMS["ct-int4"](write_model(tmp_path, intermediate_size=384, num_hidden_layers=1))
    report = pack_linears(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert report.packed == ["lm_head"]
    assert "load_quantized" in report.skipped[UP]
