"""`distill --draft`, which trains an EAGLE-3 head."""

import itertools
import json

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama as llama

from checkpoints import read_tensors, write_byte_tokenizer
from distilling import distill_in_two_processes, small_model
from halfweight.distill import trainer
from halfweight.distill.draft import head, training

QUICK = ("--draft", "--tokens", 2560, "--window", 64, "--device", "cpu")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return small_model(tmp_path_factory.mktemp("source"), num_hidden_layers=3)


def decoded_drafts(folder, states, embeddings, position):
    """The drafts after one position, made one at a time with a KV cache, from transformers' parts and the files."""
    config, tensors = transformers.AutoConfig.from_pretrained(folder, attn_implementation="eager"), read_tensors(folder)
    attention, mlp, cache = llama.LlamaAttention(config, 0), llama.LlamaMLP(config), transformers.DynamicCache()
    for prefix, module in (("midlayer.self_attn.", attention), ("midlayer.mlp.", mlp)):
        for name, weight in module.named_parameters():
            weight.data = tensors[prefix + name].float()

    def norm(name, values):
        return torch.rms_norm(values, values.shape[-1:], tensors[f"{name}.weight"].float(), config.rms_norm_eps)

    for at in range(position + head.UNROLLED_DRAFTS):
        if at <= position:
            hidden = states[:, at, None] @ tensors["fc.weight"].float().T
        both = [norm("midlayer.input_layernorm", embeddings[:, at + 1, None]), norm("midlayer.hidden_norm", hidden)]
        angles = llama.LlamaRotaryEmbedding(config)(hidden, torch.tensor([[at]]))
        hidden = hidden + attention(torch.cat(both, -1), angles, None, cache)[0]
        hidden = hidden + mlp(norm("midlayer.post_attention_layernorm", hidden))
        if at >= position:
            yield (norm("norm", hidden) @ tensors["lm_head.weight"].float().T)[:, 0]


@torch.no_grad()
def test_training_makes_the_drafts_that_decoding_from_the_files_makes(source, tmp_path):
    torch.manual_seed(0)
    ours = head.Head(head.HeadShape.for_model(transformers.AutoModelForCausalLM.from_pretrained(source)))
    for weight in ours.parameters():
        weight.copy_((weight * (1 + torch.rand_like(weight))).bfloat16())
    training.head_files.save(tmp_path / "head", ours.shape, ours.state_dict(), torch.arange(ours.shape.vocab_size))
    states, embeddings = torch.randn(2, 20, 3 * 64), torch.randn(2, 20, 64)
    drafts = torch.stack(list(ours.drafts(states, embeddings, head.UNROLLED_DRAFTS)))
    for position in (0, 3, 14):
        expected = torch.stack(list(decoded_drafts(tmp_path / "head", states, embeddings, position)))
        torch.testing.assert_close(drafts[:, :, position], expected, atol=1e-4, rtol=1e-4)


def test_a_head_learns_the_sources_tokens(source, tmp_path, command, device, monkeypatch):
    """The source's layers add nothing, so that its next token follows from the last one, which is quick to learn."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
        layer.mlp.down_proj.weight.data.zero_()
    model.lm_head.weight.data *= 4
    model.save_pretrained(simple := tmp_path / "simple")
    monkeypatch.setattr(head, "_LARGEST_VOCABULARY", 200)
    monkeypatch.setattr(training, "TUNED_STEP_TOKENS", 64)  # Gives these small steps the full learning rate.
    out, options = tmp_path / "out", (*QUICK, "--device", device, "--tokens", 9600)
    report = command.json("distill", write_byte_tokenizer(simple), out, *options)
    assert report["held_out_tokens_a_round"]["prose"] > 1.25  # Chance gives 1.01.

    assert {path.name for path in out.iterdir()} == {"README.md", *(path.name for path in simple.iterdir())}
    config, tensors = json.loads((out / "config.json").read_text()), read_tensors(out)
    assert tensors["lm_head.weight"].shape == (config["draft_vocab_size"], 64) == (200, 64)
    assert (tensors["d2t"] + torch.arange(200)).tolist() == tensors["t2d"].nonzero().flatten().tolist()
    assert '"method": "eagle3"' in (out / "README.md").read_text()


def test_a_quantized_source_gives_the_head_of_its_plain_copy(source, tmp_path, command):
    quantized, plain = tmp_path / "quantized", tmp_path / "plain"
    command.output("quantize", source, quantized, "--values", "fp8", "--samples", 2, "--window", 64, "--no-measure")
    command.output("unpack", quantized, plain)
    reports = [command.json("distill", model, f"{model}-head", *QUICK) for model in (quantized, plain)]
    assert reports[0]["held_out_tokens_a_round"] == pytest.approx(reports[1]["held_out_tokens_a_round"], abs=0.1)
    assert {path.name for path in tmp_path.iterdir()} == {"quantized", "plain", "quantized-head", "plain-head"}


def test_a_stopped_run_resumes_with_its_weights(source, tmp_path, command, monkeypatch):
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", (0, 0))
    learn, passes, losses = training.HeadTraining.learn, itertools.count(), []

    def stopping(self, *arguments):
        if next(passes) == 36:
            raise KeyboardInterrupt
        losses.append(learn(self, *arguments))
        return losses[-1]

    monkeypatch.setattr(training.HeadTraining, "learn", stopping)
    assert command.run("distill", source, tmp_path / "out", *QUICK).status != 0
    assert "whose --sparsity was None" in command.error("distill", source, tmp_path / "out", *QUICK[1:])
    assert "Resuming at" in command.run("distill", source, tmp_path / "out", *QUICK).err
    assert len(losses) == 40
    first, stopped, resumed = sum(losses[:4]), sum(losses[32:36]), sum(losses[36:])
    assert resumed < (first + stopped) / 2 < first


def test_two_processes_share_a_head(source, tmp_path):
    assert distill_in_two_processes(source, tmp_path / "out", *QUICK)["processes"] == 2
    assert all(tensor.isfinite().all() for tensor in read_tensors(tmp_path / "out").values())


def test_what_cannot_have_a_head_is_refused(source, tmp_path, command):
    assert "shrink the model first" in command.error("distill", source, tmp_path / "out", *QUICK, "--sparsity", 0.5)
    shallow = small_model(tmp_path / "shallow", num_hidden_layers=2)
    assert "this model has 2" in command.error("distill", shallow, tmp_path / "out", *QUICK)
    assert [path.name for path in tmp_path.iterdir()] == ["shallow"]
