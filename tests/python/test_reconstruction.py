"""The methods that update weights, through the command, against the papers' algorithms stated in PyTorch."""

import random
import string

import pytest
import torch
import transformers

from checkpoints import edit_tensors, read_tensors, write_byte_tokenizer, write_model
from family_checkpoints import OPT_350M, unfused, write_chatglm, write_opt
from halfweight.tokenizer import Tokenizer
from pruning import calibrated_layers, file_windows, keep_best

SAMPLES, WINDOW = 16, 128
TEXT = "".join(random.Random(0).choices(string.ascii_letters + string.digits + " .", k=SAMPLES * WINDOW))


def sparsegpt(weight, inputs, sparsity):
    """Frantar and Alistarh, arXiv 2301.00774, algorithm 1, in float64 and with every update made at once."""
    hessian = inputs.double().T @ inputs.double()
    weight = weight.double() * (hessian.diag() > 0)
    hessian += 0.01 * hessian.diag().mean() * torch.eye(len(hessian))
    factor = torch.linalg.cholesky(torch.linalg.inv(hessian), upper=True)
    columns = weight.T.contiguous()
    width = 128 if isinstance(sparsity, float) else int(sparsity.split(":")[1])
    for first in range(0, weight.shape[1], width):
        scores = (columns[first : first + width].T / factor.diag()[first : first + width]) ** 2
        kept = keep_best(scores.reshape(1, -1) if isinstance(sparsity, float) else scores, sparsity).view_as(scores)
        for column, keep in enumerate(kept.T, first):
            columns[column:].addr_(factor[column, column:], columns[column] * ~keep / factor[column, column], alpha=-1)
            columns[column] *= keep
    return columns.T


def admm(weight, inputs, sparsity):
    """Boža, arXiv 2401.02938, algorithm 1, in float64 and with our damping and schedule."""
    norms = inputs.double().norm(dim=0) + 1e-12
    identity = torch.eye(len(norms))
    hessian = (inputs / norms).T @ (inputs / norms) + 0.2 * identity
    inverse = torch.linalg.inv(hessian + identity)
    dense = weight * norms
    target, dual = dense @ hessian, torch.zeros_like(dense)
    for step in range(1, 11):
        scores, part = (dense + dual).abs(), 1 - (1 - step / 10) ** 3
        share = part * sparsity if isinstance(sparsity, float) else part
        kept = scores > scores.flatten().kthvalue(int(scores.numel() * share)).values
        if isinstance(sparsity, str):
            kept |= keep_best(scores, sparsity)
        sparse = (dense + dual) * kept
        dual += dense - sparse
        dense = (target + sparse - dual) @ inverse
    return (dense + dual) * kept / norms


@pytest.fixture(params=[admm, sparsegpt])
def rule(request):
    return request.param


def assert_follows(rule, reference, windows, sparsity, pruned, tolerance=0.02):
    # ADMM chooses its mask ten times, so a near tie that falls the other way moves more weights.
    agreement = 0.98 if rule is admm else 0.99
    names = []
    for name, weight, inputs in calibrated_layers(reference, windows, pruned):
        ours, theirs = pruned[name], rule(weight, inputs, sparsity)
        assert ((ours != 0) == (theirs != 0)).float().mean() >= agreement, name
        errors = [(inputs @ (weight - each.to(ours.dtype).float()).T).square().sum() for each in (ours, theirs)]
        assert errors[0] / errors[1] == pytest.approx(1, abs=tolerance), name
        assert (ours != 0).sum() == pytest.approx((theirs != 0).sum(), abs=2), name
        names.append(name)
    assert len(names) >= 12


@pytest.fixture
def prune(tmp_path, command, device, rule):
    """Returns the output's folder and the calibration's windows."""

    def run(source, sparsity, samples=SAMPLES, window=WINDOW, name="output"):
        text, output = tmp_path / "text", tmp_path / name
        text.write_text(TEXT)
        options = ["--sparsity", sparsity, "--samples", samples, "--window", window, "--device", device, "--no-measure"]
        report = command.json("prune", source, output, "--method", rule.__name__, "--calibration", text, *options)
        matrices = [tensor for name, tensor in read_tensors(output).items() if ".layers." in name and tensor.ndim == 2]
        assert report["zeros"] == sum(int((matrix == 0).sum()) for matrix in matrices)
        assert all(matrix.isfinite().all() for matrix in matrices)
        assert not any("damping" in notice for notice in report["notices"])
        return output, file_windows(text, Tokenizer(source), samples, window)

    return run


MODELS = {
    "llama": write_model,
    "odd widths": lambda folder: write_model(folder, "qwen2", dtype=torch.float16, intermediate_size=277),
    "qwen3": lambda folder: write_model(folder, "qwen3", dtype=torch.float16),
    "mistral": lambda folder: write_model(folder, "mistral", dtype=torch.float16, sliding_window=48),
    "opt": write_opt,
    "opt-350m": lambda folder: write_opt(folder, **OPT_350M),
}


@pytest.mark.parametrize(
    ("model", "sparsity"),
    [("llama", 0.5), ("odd widths", "5:7"), ("qwen3", 0.75), ("mistral", "2:4"), ("opt", 0.5), ("opt-350m", 0.25)],
)
def test_it_follows_its_rule(tmp_path, prune, rule, model, sparsity):
    source = write_byte_tokenizer(MODELS[model](tmp_path / "source"))
    output, windows = prune(source, sparsity)
    assert_follows(rule, source, windows, sparsity, read_tensors(output))


def test_it_follows_its_rule_on_fused_tensors(tmp_path, prune, rule):
    source, reference = write_chatglm(tmp_path)
    output, windows = prune(write_byte_tokenizer(source), "4:8")
    assert_follows(rule, reference, windows, "4:8", unfused(output, reference))


def test_fewer_tokens_than_columns_and_dead_channels_are_damped_and_finished(tmp_path, prune, rule, device):
    source = write_byte_tokenizer(write_model(tmp_path / "source", dtype=torch.float16))
    with edit_tensors(source) as tensors:
        tensors["model.layers.0.input_layernorm.weight"][::9] = 0
    output, windows = prune(source, 0.5, samples=1, window=40)
    pruned = read_tensors(output)
    assert not pruned["model.layers.0.self_attn.q_proj.weight"][:, ::9].any()
    # On so few tokens, the error of the GPU's ADMM, which multiplies in TF32, is 2.6% above the reference's on an H100.
    assert_follows(rule, source, windows, 0.5, pruned, 0.05 if (rule, device) == (admm, "cuda") else 0.02)


def test_a_matrix_whose_input_is_all_zeros_is_pruned_by_magnitude(tmp_path, prune, rule):
    source, name = write_byte_tokenizer(write_model(tmp_path / "source")), "model.layers.1.mlp.down_proj.weight"
    with edit_tensors(source) as tensors:
        tensors["model.layers.1.post_attention_layernorm.weight"].zero_()
    output, _ = prune(source, "2:4", samples=2)
    # Stated on the sorted magnitudes, since ties may fall either way.
    before, after = (each[name].abs().view(-1, 4).sort().values for each in (tensors, read_tensors(output)))
    # ADMM's damping lets a dropped weight take the place of one that is up to a fifth larger.
    expected = before * torch.tensor([0, 0, 1, 1])
    torch.testing.assert_close(after, expected, rtol=0.2 if rule is admm else 0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_zeros_stay_zero_and_nothing_else_changes_unless_more_must_go(tmp_path, prune, dtype):
    source = write_byte_tokenizer(write_model(tmp_path / "source", dtype=dtype, sparsity=0.5))
    before = read_tensors(source)
    torch.testing.assert_close(read_tensors(prune(source, 0.3, samples=2, name="less")[0]), before, rtol=0, atol=0)
    for name, tensor in read_tensors(prune(source, 0.7, samples=2, name="more")[0]).items():
        if ".layers." in name and tensor.ndim == 2:
            assert (tensor == 0).sum() == int(tensor.numel() * 0.7), name
            assert not tensor[before[name] == 0].any(), name
        else:
            assert torch.equal(tensor, before[name]), name


def test_it_repeats_and_transformers_loads_its_output(tiny_model, prune):
    first, second = (prune(tiny_model, 0.5, samples=4, name=name)[0] for name in ("first", "second"))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(first).state_dict()
    torch.testing.assert_close(loaded, read_tensors(second), rtol=0, atol=0)
