"""`quantize`, through the command: against GPTQ stated in PyTorch, and as transformers loads its output."""

import json
import random
import string

import pytest
import torch
import transformers
from huggingface_hub import ModelCard

import the_bar
from checkpoints import edit_tensors, read_tensors, write_byte_tokenizer, write_model
from family_checkpoints import OPT_350M, write_opt
from halfweight.tokenizer import Tokenizer
from pruning import calibrated_layers, file_windows
from quantized_outputs import dequantized

SAMPLES, WINDOW = 8, 128
TEXT = "".join(random.Random(0).choices(string.ascii_letters + string.digits + " .", k=SAMPLES * WINDOW))


def model_in(folder, family="llama", **settings):
    return write_byte_tokenizer(write_model(folder, family, **({"intermediate_size": 384} | settings)))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return model_in(tmp_path_factory.mktemp("source"))


@pytest.fixture
def quantize(tmp_path, command):
    """Returns the output's folder and the report."""
    (tmp_path / "text").write_text(TEXT)

    def run(source, values, *options, name="output"):
        calibration = ["--calibration", tmp_path / "text", "--samples", SAMPLES, "--window", WINDOW, "--no-measure"]
        return tmp_path / name, command.json(
            "quantize", source, tmp_path / name, "--values", values, *calibration, *options
        )

    return run


def rounding_of(stored, name):
    """A function that rounds some columns of a matrix to the grids that the checkpoint has for them."""
    scales = stored[f"{name}_scale"].double()
    if name in stored:
        return lambda values, _columns: (values / scales).clamp(-448, 448).to(torch.float8_e4m3fn).double() * scales
    _, width = stored[f"{name}_shape"]

    def round_to_int4(values, columns):
        scale = scales[:, columns * scales.shape[1] // width]
        return (values / scale).round().clamp(-8, 7) * scale

    return round_to_int4


def damped_hessian(inputs, share):
    hessian = inputs.double().T @ inputs.double()
    diagonal = hessian.diag()
    return hessian + torch.diag(share * min(diagonal.mean(), 8 * diagonal.median()) + 1e-4 * diagonal)


@torch.no_grad()
def drift_correction(source, windows, quantized, name):
    """A down matrix's inputs once all before it is quantized, and the ridge regression of its block's drift on them."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    block, seen = model.get_submodule(name.removesuffix(".mlp.down_proj.weight")), []
    block.mlp.down_proj.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0].flatten(0, 1).double()))
    block.register_forward_hook(lambda _, _arguments, output: seen.append(output.flatten(0, 1).double()))
    model(torch.tensor(windows))
    model.load_state_dict({key: value for key, value in quantized.items() if key != name}, strict=False)
    model(torch.tensor(windows))
    _, wanted, inputs, actual = seen
    hessian = damped_hessian(inputs, 0.05 + 2 * inputs.shape[1] / len(inputs))
    return inputs.float(), torch.linalg.solve(hessian, inputs.T @ (wanted - actual)).T.float()


def gptq(weight, inputs, rounding, correction):
    """Frantar et al., arXiv 2210.17323, in float64, in activation order and with our damping. Zeros stay zero."""
    hessian = damped_hessian(inputs, 0.1)
    order = hessian.diag().argsort(descending=True, stable=True)
    factor = torch.linalg.cholesky(torch.linalg.inv(hessian[order][:, order]), upper=True)
    columns = (weight + correction).double().T[order]
    for i, column in enumerate(order):
        rounded = rounding(columns[i, :, None], column[None])[:, 0] * (weight[:, column] != 0)
        columns[i:].addr_(factor[i, i:], (columns[i] - rounded) / factor[i, i], alpha=-1)
    return columns[order.argsort()].T


@pytest.mark.parametrize(
    ("values", "settings"),
    [
        ("int4", {}),
        ("int4", {"family": "qwen2", "dtype": torch.float16, "intermediate_size": 288, "sparsity": 0.5}),
        # FP8 drifts so little that the roundings of bfloat16 would show in the correction.
        ("fp8", {"intermediate_size": 277, "dtype": torch.float16}),
    ],
)
def test_it_follows_gptq_and_beats_rounding(tmp_path, quantize, device, values, settings):
    source = model_in(tmp_path / "source", **settings)
    output, report = quantize(source, values, "--device", device)
    stored, ours = read_tensors(output), dequantized(output)
    windows = file_windows(tmp_path / "text", Tokenizer(source), SAMPLES, WINDOW)
    gains, zeros = [], 0
    for name, weight, unchanged_inputs in calibrated_layers(source, windows, ours):
        is_down = name.endswith("down_proj.weight")
        inputs, correction = drift_correction(source, windows, ours, name) if is_down else (unchanged_inputs, 0)
        rounding = rounding_of(stored, name)
        plain = rounding(weight.double(), torch.arange(weight.shape[1]))
        results = ours[name], gptq(weight, inputs, rounding, correction), plain
        error, papers, nearest = ((inputs @ (weight + correction - each.float()).T).square().sum() for each in results)
        assert error / papers == pytest.approx(1, abs=0.04), name
        assert not ours[name][weight == 0].any(), name
        gains.append(error / nearest)
        zeros += int((ours[name] == 0).sum())
    assert (report["matrices"], report["zeros"]) == (len(gains), zeros)
    assert torch.stack(gains).mean() < 0.8


def test_a_massive_activation_does_not_end_the_compensation_of_other_channels(tmp_path, quantize, device):
    source, name = model_in(tmp_path / "source"), "model.layers.0.self_attn.v_proj.weight"
    with edit_tensors(source) as tensors:
        tensors["model.layers.0.input_layernorm.weight"][7] = 3000
        for part in "qkv":
            tensors[f"model.layers.0.self_attn.{part}_proj.weight"][:, 7] = 0
    output, report = quantize(source, "int4", "--device", device)
    ours, windows = dequantized(output), file_windows(tmp_path / "text", Tokenizer(source), SAMPLES, WINDOW)
    weight, inputs = next(layer[1:] for layer in calibrated_layers(source, windows, ours) if layer[0] == name)
    nearest = rounding_of(read_tensors(output), name)(weight.double(), torch.arange(weight.shape[1])).float()
    assert (inputs @ (weight - ours[name]).T).norm() < 0.6 * (inputs @ (weight - nearest).T).norm()
    assert not any("damping" in notice for notice in report["notices"])


MODELS = {
    "tied": lambda folder: model_in(folder, "qwen3", tie_word_embeddings=True),
    "float32 in shards": lambda folder: model_in(folder, dtype=torch.float32, shard_size="1MB"),
    "opt-350m": lambda folder: write_byte_tokenizer(write_opt(folder, **OPT_350M, ffn_dim=192)),
}


@pytest.mark.parametrize("values", ["int4", "fp8"])
@pytest.mark.parametrize("model", MODELS)
def test_transformers_and_the_engine_run_the_same_model(tmp_path, quantize, model, values):
    pytest.importorskip("compressed_tensors", minversion="0.20")
    source = MODELS[model](tmp_path / "source")
    output, _ = quantize(source, values, "--samples", 2)
    before, after = read_tensors(source), read_tensors(output)
    for name, tensor in before.items():
        assert (".layers." in name and tensor.ndim == 2) or torch.equal(after[name], tensor), name
    dtype = torch.float16 if next(iter(before.values())).dtype == torch.float16 else torch.bfloat16
    the_bar.assert_meets_the_bar(output, dtype, the_bar.run(output, "cpu", new_tokens=4))


def test_the_tensors_and_the_config_are_those_that_vllm_loads(source, quantize):
    """vLLM's schemes `CompressedTensorsWNA16` and `CompressedTensorsW8A16Fp8` make parameters of these shapes."""

    def written(values, *options):
        output, _ = quantize(source, values, "--samples", 1, *options, name=values)
        config = json.loads((output / "config.json").read_text())
        described = config.pop("quantization_config")
        assert config == json.loads((source / "config.json").read_text())
        (group,) = described["config_groups"].values()
        assert (group["targets"], described["ignore"], group.get("input_activations")) == (
            ["Linear"],
            ["lm_head"],
            None,
        )
        parts = {n.split(".")[-1]: (t.dtype, *t.shape) for n, t in read_tensors(output).items() if "0.mlp.up" in n}
        return described["format"], group["weights"]["symmetric"], group["weights"]["strategy"], parts

    assert written("int4", "--group-size", 64) == (
        *("pack-quantized", True, "group"),
        {
            "weight_packed": (torch.int32, 384, 32),
            "weight_scale": (torch.bfloat16, 384, 4),
            "weight_shape": (torch.int64, 2),
        },
    )
    assert written("fp8") == (
        *("float-quantized", True, "channel"),
        {"weight": (torch.float8_e4m3fn, 384, 256), "weight_scale": (torch.bfloat16, 384, 1)},
    )


def test_dead_channels_empty_rows_and_few_tokens_are_finished(tmp_path, quantize, device):
    source, name = model_in(tmp_path / "source", dtype=torch.float16), "model.layers.0.self_attn.q_proj.weight"
    with edit_tensors(source) as tensors:
        tensors["model.layers.0.input_layernorm.weight"][::9] = 0
        tensors["model.layers.1.post_attention_layernorm.weight"].zero_()
        tensors[name][5] = 0
    ours = dequantized(quantize(source, "int4", "--samples", 1, "--window", 40, "--device", device)[0])
    assert not ours[name][5].any()
    for each, tensor in tensors.items():
        assert (ours[each] - tensor).norm() <= 0.15 * tensor.float().norm(), each


def test_it_repeats_and_reports_as_prune_does(source, tmp_path, command):
    options = ("--values", "int4", "--samples", 2, "--window", 32, "--device", "cpu")
    printed = command.output("quantize", source, tmp_path / "first", *options, "--no-measure")
    assert "Quantized 14 matrices to int4 in groups of 128" in printed
    report = command.json("quantize", source, output := tmp_path / "second", *options)
    assert (output / "model.safetensors").read_bytes() == (tmp_path / "first" / "model.safetensors").read_bytes()
    assert (report["values"], report["group_size"], report["calibration_tokens"]) == ("int4", 128, 64)
    assert report["kl"] == command.json("eval", output, "--against", source, "--device", "cpu")["kl"] > 0
    card = ModelCard.load(output / "README.md")
    assert card.data.tags == ["halfweight", "quantized"]
    for fact in ("| Values | int4 in groups of 128 |", "64 tokens in 2 windows", f"{report['kl']:.4f}"):
        assert fact in card.text


def test_a_packed_model_is_quantized_like_its_plain_copy(tmp_path, quantize, command):
    plain = model_in(tmp_path / "plain", sparsity=0.5)
    command.output("pack", plain, tmp_path / "packed", "--drop-negative-zeros")
    outputs = [
        quantize(tmp_path / name, "int4", "--samples", 1, name=f"from-{name}")[0] for name in ("plain", "packed")
    ]
    torch.testing.assert_close(*map(dequantized, outputs), rtol=0, atol=0)


def test_bad_input_leaves_nothing(source, tiny_model, tmp_path, quantize, command):
    def error(model, *options):
        message = command.error("quantize", model, tmp_path / "new", *options)
        assert not list(tmp_path.glob("new*"))
        return message

    assert "--values" in error(source)
    assert "give 128, 64 or 32" in error(source, "--values", "int4", "--group-size", 100)
    assert "--values fp8" in error(tiny_model, "--values", "int4")
    assert "never overwritten" in command.error("quantize", source, source, "--values", "fp8")
    quantized, _ = quantize(source, "fp8", "--samples", 1)
    assert "quantized" in error(quantized, "--values", "int4")
    assert "quantized" in command.error("prune", quantized, tmp_path / "new")
