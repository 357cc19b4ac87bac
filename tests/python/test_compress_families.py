"""`prune`, `quantize`, `inspect` and `distill` on each family of test_families.py, and on each layout of experts."""

import json
import random
import string

import pytest
import torch
import transformers

from checkpoints import edit_tensors, model_class, read_tensors, write_byte_tokenizer, write_model
from halfweight.tokenizer import Tokenizer
from pruning import file_windows, keep_best
from test_families import DENSE, FAMILIES, MIXTURES, use_mxfp4, write_multimodal
from the_bar import BF16, assert_meets_the_bar, distance_ratios, run

SAMPLES, WINDOW = 4, 128
LAYER_PRIOR, FLAT_PRIOR = 2048, 64
TEXT = "".join(random.Random(0).choices(string.ascii_letters + string.digits + " .", k=SAMPLES * WINDOW))
NARROW = {"intermediate_size": 96}
METHODS = ["admm", "sparsegpt", "wanda", "ria", "magnitude"]


def model_in(folder, family, **settings):
    return write_byte_tokenizer(write_model(folder, **FAMILIES[family] | NARROW | settings))


def fused_copy(source, folder):
    """The model as transformers holds it in memory, with one tensor for all of a layer's experts."""
    transformers.AutoModelForCausalLM.from_pretrained(source).save_pretrained(folder, save_original_format=False)
    return write_byte_tokenizer(folder)


def load(folder):
    model, info = model_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values()), info
    return model.requires_grad_(False)


def expert_matrices(experts):
    """The gate, up and down matrices of transformers' module, each as experts x outputs x inputs."""
    if experts.is_transposed:
        return experts.gate_up_proj.mT[:, 0::2], experts.gate_up_proj.mT[:, 1::2], experts.down_proj.mT
    return *experts.gate_up_proj.chunk(2, dim=1), experts.down_proj


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def block_matrices(model):
    linear = [module.weight for module in model.get_decoder().layers.modules() if isinstance(module, torch.nn.Linear)]
    linear = [weight for weight in linear if len(weight) > MIXTURES["mixtral"]["num_local_experts"]]
    return linear + [matrix for experts in experts_of(model) for stack in expert_matrices(experts) for matrix in stack]


@pytest.fixture
def compress(tmp_path, command, device):
    """Runs `prune` or `quantize`, and returns the output's folder and the report."""
    (tmp_path / "text").write_text(TEXT)

    def run_command(name, source, *options):
        output = source.with_name(f"{source.name}-{len(list(tmp_path.iterdir()))}")
        text = ["--calibration", tmp_path / "text", "--samples", SAMPLES, "--window", WINDOW]
        return output, command.json(name, source, output, *text, "--no-measure", "--device", device, *options)

    return run_command


@pytest.mark.parametrize(
    ("family", "method"),
    [(family, "admm") for family in FAMILIES] + [("gpt-oss", method) for method in METHODS[1:]],
)
def test_a_pattern_runs_along_the_inputs_and_nothing_else_changes(tmp_path, compress, command, family, method):
    source = model_in(tmp_path / "source", family)
    output, report = compress("prune", source, "--method", method, "--sparsity", "2:4")
    before, after = load(source), load(output)
    matrices = block_matrices(after)
    assert (report["matrices"], report["zeros"]) == (len(matrices), sum(m.numel() for m in matrices) // 2)
    for old, new in zip(block_matrices(before), matrices, strict=True):
        assert ((new != 0).unflatten(1, (-1, 4)).sum(-1) == 2).all()
        assert (old * new > 0).float().mean() > 0.45
        old.copy_(new)
    torch.testing.assert_close(after.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert command.json("inspect", output)["blocks"]["sparsity"] == 0.5


@pytest.mark.parametrize(("family", "method"), [("granite-moe", "ria"), *(("qwen3-moe", name) for name in METHODS)])
def test_the_layout_of_experts_does_not_change_what_is_pruned(tmp_path, compress, family, method):
    source = model_in(tmp_path / "source", family, num_hidden_layers=1)
    folders = source, fused_copy(source, tmp_path / "fused")
    outputs = [compress("prune", folder, "--method", method)[0] for folder in folders]
    torch.testing.assert_close(*(load(output).state_dict() for output in outputs), rtol=0, atol=0)
    for folder, output in zip(folders, outputs, strict=True):
        assert read_tensors(output).keys() == read_tensors(folder).keys()


def first_layers_inputs(model, source, text):
    """The first layer's experts, the inputs of all tokens, and a mask of the tokens that each expert gets."""
    experts, seen = experts_of(model)[0], []
    experts.register_forward_pre_hook(lambda _module, arguments: seen.extend(arguments))
    model(torch.tensor(file_windows(text, Tokenizer(source), SAMPLES, WINDOW)))
    return experts, seen[0], [(seen[1] == expert).any(dim=1) for expert in range(experts.num_experts)]


def expected_hessians(experts, expert, inputs, own):
    """The Hessians of one expert's gate and up, and of its down, each with its prior."""
    gate, up, _ = (stack[expert] for stack in expert_matrices(experts))
    x, layer = inputs[own], inputs.T @ inputs / len(inputs)
    if experts.is_transposed:
        activations = experts._apply_gate(x @ experts.gate_up_proj[expert] + experts.gate_up_proj_bias[expert])
    else:
        activations = torch.nn.functional.silu(x @ gate.T) * (x @ up.T)
    flat = activations.square().mean(0).quantile(0.5, interpolation="higher") * FLAT_PRIOR if len(x) else 1
    return x.T @ x + LAYER_PRIOR * layer, activations.T @ activations + flat * torch.eye(len(gate))


def starved_model(folder):
    """A gpt-oss whose router never chooses expert 3, and seldom expert 5."""
    model_in(folder, "gpt-oss", num_hidden_layers=1, dtype=torch.float16)
    with edit_tensors(folder) as tensors:
        tensors["model.layers.0.mlp.router.bias"][[3, 5]] = torch.tensor([-100, -1.5], dtype=torch.float16)
    return folder


def test_wanda_weighs_each_expert_by_its_own_inputs_and_the_prior(tmp_path, compress):
    source = starved_model(tmp_path / "source")
    output, report = compress("prune", source, "--method", "wanda")
    experts, inputs, tokens = first_layers_inputs(load(source), source, tmp_path / "text")
    pruned = expert_matrices(experts_of(load(output))[0])
    for expert, own in enumerate(tokens):
        first, second = expected_hessians(experts, expert, inputs, own)
        for old, new, hessian in zip(expert_matrices(experts), pruned, (first, first, second), strict=True):
            expected = keep_best(old[expert].abs() * hessian.diag().sqrt(), 0.5)
            assert (expected != (new[expert] != 0)).float().mean() < 0.005, expert

    seldom = report["seldom_reached_experts"]
    assert seldom == pytest.approx(sum(int(own.sum()) < FLAT_PRIOR for own in tokens), abs=1)
    assert (report["calibrated_experts"], report["unreached_experts"]) == (8, 1)
    assert any(f"{seldom} of the 8 experts" in line and "1 of those got none" in line for line in report["notices"])
    assert f"{seldom} of 8" in (output / "README.md").read_text()


@pytest.mark.parametrize("method", ["admm", "sparsegpt"])
def test_an_expert_that_no_token_reaches_is_fitted_to_its_layers_inputs(tmp_path, compress, method):
    source = starved_model(tmp_path / "source")
    output, _ = compress("prune", source, "--method", method)
    experts, inputs, tokens = first_layers_inputs(load(source), source, tmp_path / "text")
    pruned = expert_matrices(experts_of(load(output))[0])
    for expert, own in enumerate(tokens):
        first, second = expected_hessians(experts, expert, inputs, own)
        for old, new, hessian in zip(expert_matrices(experts), pruned, (first, first, second), strict=True):
            weight = old[expert]
            masked = weight * keep_best(weight.abs() * hessian.diag().sqrt(), 0.5)
            ours, wandas = (((weight - each) @ hessian * (weight - each)).sum() for each in (new[expert], masked))
            assert ours < (0.8 if hessian is first else 1.02) * wandas, expert


def assert_transformers_reads_what_we_do(output, plain):
    pytest.importorskip("compressed_tensors", minversion="0.20")
    quantized, tokens = load(output), torch.arange(40)[None]
    for weight in quantized.parameters():
        if weight.dtype == BF16:  # transformers 5.17 does not convert the routers that it renames.
            weight.data = weight.data.float()
    expected = load(plain)(tokens).logits
    # The plain copy's weights are rounded to bfloat16.
    assert (quantized(tokens).logits - expected).std(dim=-1).median() < 0.03 * expected.std()


@pytest.mark.parametrize(
    ("family", "values"),
    [(family, "int4") for family in FAMILIES if family not in {"granite-moe", "gpt-oss"}] + [("mixtral", "fp8")],
)
def test_a_quantized_model_runs_here_and_in_transformers(tmp_path, compress, command, device, family, values):
    source = model_in(tmp_path / "source", family)
    output, report = compress("quantize", source, "--values", values)
    command.output("unpack", output, plain := tmp_path / "plain")
    pairs = list(zip(block_matrices(load(source)), block_matrices(load(plain)), strict=True))
    assert report["matrices"] == len(pairs)
    assert all(0 < (old - new).norm() < 0.2 * old.norm() for old, new in pairs)
    assert_meets_the_bar(plain, BF16, run(output, device))
    assert_transformers_reads_what_we_do(output, plain)


@pytest.mark.parametrize(("family", "text"), [("gemma3", "gemma3"), ("mistral3", "ministral3")])
def test_a_multimodal_model_is_pruned_and_quantized(tmp_path, compress, command, family, text):
    source = write_byte_tokenizer(write_multimodal(tmp_path / "source", family, DENSE[text] | NARROW, True))
    pruned, _ = compress("prune", source)
    output, _ = compress("quantize", pruned, "--values", "int4")
    command.output("unpack", output, plain := tmp_path / "plain")
    assert all((matrix == 0).float().mean() >= 0.5 for matrix in block_matrices(load(plain)))
    assert_transformers_reads_what_we_do(output, plain)


@pytest.mark.parametrize("family", ["qwen3-moe", "mixtral", "granite-moe"])
def test_quantized_experts_are_written_one_by_one_from_any_layout(tmp_path, compress, family):
    source = model_in(tmp_path / "source", family, num_hidden_layers=1)
    folders = source, fused_copy(source, tmp_path / "fused")
    outputs = [compress("quantize", folder, "--values", "int4")[0] for folder in folders]
    torch.testing.assert_close(*map(read_tensors, outputs), rtol=0, atol=0)
    first, second = (json.loads((output / "config.json").read_text())["quantization_config"] for output in outputs)
    assert first == second


@pytest.mark.parametrize(("family", "values"), [("granite-moe", "int4"), ("gpt-oss", "int4"), ("gpt-oss", "fp8")])
def test_unpack_gives_transformers_the_quantized_experts_that_it_refuses(
    tmp_path, compress, command, device, family, values
):
    source = model_in(tmp_path / "source", family)
    output, report = compress("quantize", source, "--values", values)
    assert any("unpack" in notice for notice in report["notices"])
    command.output("unpack", output, plain := tmp_path / "plain")
    assert read_tensors(plain).keys() == read_tensors(source).keys()
    before, after = load(source), load(plain)
    for old, new in zip(block_matrices(before), block_matrices(after), strict=True):
        assert 0 < (old - new).norm() < 0.2 * old.norm()
        old.copy_(new)
    torch.testing.assert_close(after.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert_meets_the_bar(plain, BF16, run(output, device))
    pytest.importorskip("compressed_tensors", minversion="0.20")
    with pytest.raises(ValueError, match="stored one by one"):
        load(output)


@pytest.mark.parametrize("arguments", [["prune"], ["quantize", "--values", "int4"]], ids=" ".join)
def test_gpt_oss_as_it_is_published_gives_what_its_unpacked_copy_gives(tmp_path, compress, arguments):
    source = model_in(tmp_path / "source", "gpt-oss")
    plain = use_mxfp4(source)
    outputs = [compress(arguments[0], folder, *arguments[1:])[0] for folder in (source, plain)]
    torch.testing.assert_close(*map(read_tensors, outputs), rtol=0, atol=0)
    first, second = (json.loads((output / "config.json").read_text()) for output in outputs)
    assert first == second


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in {"phi3", "qwen3-moe-with-a-dense-layer"}])
def test_the_engine_runs_what_distill_writes(tmp_path, command, family):
    tiny = {"hidden_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
    source, output = model_in(tmp_path / "source", family, **tiny), tmp_path / "output"
    options = "--tokens", 512, "--window", 32, "--device", "cpu", "--sparsity", 0.1, "--no-measure"
    report = command.json("distill", source, output, *options)
    assert read_tensors(output).keys() == read_tensors(source).keys()
    blocks = command.json("inspect", output)["blocks"]
    assert blocks["weights"] == report["weights"]
    assert blocks["sparsity"] == pytest.approx(0.1, abs=0.01)
    assert distance_ratios(output, BF16, run(output, "cpu")).median() < 2


@pytest.mark.parametrize("family", ["mixtral", "granite-moe", "gpt-oss"])
def test_distill_quantizes_experts(tmp_path, command, family):
    tiny = {"hidden_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
    source, output, plain = model_in(tmp_path / "source", family, **tiny), tmp_path / "output", tmp_path / "plain"
    options = "--tokens", 512, "--window", 32, "--device", "cpu", "--values", "int4", "--no-measure"
    command.output("distill", source, output, *options)
    command.output("unpack", output, plain)
    for old, new in zip(block_matrices(load(source)), block_matrices(load(plain)), strict=True):
        assert 0 < (old - new).norm() < 0.2 * old.norm()
    formats = {
        matrix["format"] for matrix in command.json("inspect", output)["matrices"] if "experts" in matrix["name"]
    }
    assert formats == {"int4"}
    assert_meets_the_bar(plain, BF16, run(output, "cpu"))
    if family == "mixtral":
        assert_transformers_reads_what_we_do(output, plain)
