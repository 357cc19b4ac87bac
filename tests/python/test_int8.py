"""`values="int8"`, through each interface. Both devices must multiply the weights that `quantized` gives."""

import pytest
import torch
import transformers

from checkpoints import VOCAB_SIZE, write_model
from halfweight import LLM, InvalidArgument, SamplingParams
from halfweight.torch import pack_linears
from torch_layers import Case, sparse

BF16, FP16 = torch.bfloat16, torch.float16


def quantized(weight):
    """Symmetric int8 rounding with a scale for each row. It uses float32, so that ties fall as they do in C++."""
    rows = weight.detach().cpu().float()
    step = rows.abs().amax(dim=1, keepdim=True) / 127
    return (((rows / step).nan_to_num() + 128.5).floor() - 128).mul(step).to(weight.device)


@torch.no_grad()
@pytest.mark.parametrize(("dtype", "tied"), [(BF16, True), (FP16, False)], ids=["bf16-tied", "fp16"])
def test_a_model_runs_as_its_quantized_weights_do(tmp_path, device, command, dtype, tied):
    write_model(tmp_path, dtype=dtype, sparsity=0.5, tie_word_embeddings=tied)
    tokens = torch.randint(VOCAB_SIZE, (40,)).tolist()
    llm = LLM(tmp_path, device=device, values="int8", kv_cache_tokens=64, max_num_seqs=1, max_num_batched_tokens=32)
    params = SamplingParams(max_tokens=1, prompt_logprobs=-1, detokenize=False)
    (result,) = llm.generate([{"prompt_token_ids": tokens}], params)
    ours = torch.tensor([[row[token].logprob for token in range(VOCAB_SIZE)] for row in result.prompt_logprobs[1:]])

    def logits(model):
        return model(torch.tensor([tokens[:-1]])).logits[0].float()

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    unquantized = logits(model)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight = torch.nn.Parameter(quantized(layer.weight))  # A tied embedding keeps its values.
    truth = logits(model)

    def distance(values):
        return (values - truth).std(dim=1).mean()

    assert distance(ours) < 2 * distance(logits(model.to(dtype)))
    if device == "cpu" or dtype == FP16:  # The GPU's bfloat16 activations lose nearly as much as int8 does.
        assert distance(ours) < distance(unquantized) / 2

    report = command.json("inspect", tmp_path, "--values", "int8")
    assert [matrix["format"] for matrix in report["matrices"]] == ["table16", *["bitmap8"] * 8, "dense8"]
    predicted = report["cpu_bytes"] if device == "cpu" else report["total"]["bytes"]
    assert llm.info.weight_bytes == pytest.approx(predicted, rel=0.02)


@pytest.mark.parametrize(("format", "layout"), [("auto", "bitmap8"), ("dense", "dense8")])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bf16", "fp16"])
def test_a_packed_layer_multiplies_its_quantized_weights(device, dtype, format, layout):
    torch.manual_seed(0)
    layer = sparse(131, 67, device, dtype)
    weight = quantized(layer.weight)
    case = Case(layer, format=format, values="int8")
    assert layer.layout == layout
    unpacked = layer.state_dict()["weight"]
    assert not unpacked[case.weight == 0].any()
    assert torch.equal(unpacked, weight.to(dtype))
    case.weight = weight.double()
    for tokens in (1, 70, 2100):
        case.check(case.input(tokens))
    assert layer.to(FP16 if dtype == BF16 else BF16).layout == layout


def test_bench_linear_shows_the_size_and_the_loss(command, device):
    arguments = ["--shape", "512x1024", "--values", "int8", "--batch", 3, "--device", device]
    (matrix,) = command.json("bench", "linear", *arguments)["matrices"]
    assert (matrix["format"], matrix["bits_per_weight"]) == ("bitmap8", pytest.approx(5.1, abs=0.1))
    assert 0.002 < matrix["batches"][0]["error"] < 0.05


def test_the_three_layer_format_is_refused(tiny_model, command):
    for name in ("inspect", "generate --prompt Hi", "bench linear", "bench decode"):
        message = command.error(*name.split(), tiny_model, "--format", "three-layer", "--values", "int8")
        assert "the three-layer format has no int8 values; use --format auto, or --values exact" in message
    layer = sparse(8, 8)
    with pytest.raises(InvalidArgument, match="no int8 values"):
        pack_linears(layer, format="three-layer", values="int8")
    assert type(layer) is torch.nn.Linear
