"""Gemma, Phi, Granite, OLMo 2, SmolLM3, Mistral 3 and the mixtures meet the bar of the_bar.py, in each way that they
are published."""

import copy
import json
import re
import shutil

import pytest
import torch
import transformers

import halfweight
from checkpoints import (
    SHAPE,
    edit_json,
    edit_tensors,
    random_model,
    read_tensors,
    use_old_spelling,
    write_byte_tokenizer,
    write_model,
)
from halfweight import LLM, _native
from halfweight.base.native_options import fill
from halfweight.base.progress import no_progress
from the_bar import BF16, FP16, PROMPTS, SMALL_ENGINE, assert_meets_the_bar, compare, distance_ratios, forward, run


def longrope(pairs):
    short, long = ([1 + step * pair for pair in range(pairs)] for step in (0.05, 0.5))
    return {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": short, "long_factor": long}


GEMMA3_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
}
MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16,
    "max_position_embeddings": 256,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.5,
}
GEMMA = {"query_pre_attn_scalar": 40, "sliding_window": 24, "tie_word_embeddings": True}
GRANITE = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
    "rms_norm_eps": 0.3,
}
PHI = {"family": "phi3", "pad_token_id": None}
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 96}

DENSE = {
    "gemma2": {"family": "gemma2", "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0, **GEMMA},
    "gemma3": {
        "family": "gemma3_text",
        "head_dim": 256,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": GEMMA3_ROPES,
        **GEMMA,
    },
    "phi3": {"hidden_size": 384, "head_dim": 96, "num_key_value_heads": 4, "sliding_window": 24, **PHI},
    "phi4-mini": {
        "partial_rotary_factor": 0.75,
        "rope_parameters": longrope(24),
        "original_max_position_embeddings": 128,
        **PHI,
    },
    "granite": {"family": "granite", "attention_bias": True, **GRANITE},
    "olmo2": {"family": "olmo2"},
    "smollm3": {"family": "smollm3", "no_rope_layer_interval": 2, "pad_token_id": None},
    "ministral": {"family": "ministral", "sliding_window": 24, "layer_types": ["full_attention", "sliding_attention"]},
    "ministral3": {"family": "ministral3", "rope_parameters": MINISTRAL3_ROPE},
}
MIXTURES = {
    "qwen3-moe": {"family": "qwen3_moe", "moe_intermediate_size": 64, "norm_topk_prob": True, **EXPERTS},
    "qwen3-moe-with-a-dense-layer": {"family": "qwen3_moe", "mlp_only_layers": [0], **EXPERTS},
    "mixtral": {"family": "mixtral", **EXPERTS},
    "granite-moe": {"family": "granitemoe", **GRANITE, **EXPERTS},
    "gpt-oss": {"family": "gpt_oss", "sliding_window": 24, **EXPERTS},
}
FAMILIES = DENSE | MIXTURES
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}


def assert_same_logits(folder, expected, **options):
    torch.testing.assert_close(run(folder, "cpu", **options), expected, rtol=0, atol=0)


def rename(folder, change):
    with edit_tensors(folder) as tensors:
        renamed = {change(name): tensors.pop(name) for name in list(tensors)}
        tensors |= renamed


@pytest.mark.parametrize(("dtype", "sparsity"), [(BF16, 0.5), (FP16, 0.0)], ids=["bf16-pruned", "fp16-dense"])
@pytest.mark.parametrize("family", FAMILIES)
def test_family(tmp_path, device, family, dtype, sparsity):
    write_model(tmp_path, dtype=dtype, sparsity=sparsity, **FAMILIES[family])
    assert_meets_the_bar(tmp_path, dtype, run(tmp_path, device))


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gemma2", {"attn_logit_softcapping": None}),
        ("granite", {"rms_norm_eps": 0.3 * 0.22**2}),
        ("ministral3", {"rope_parameters": MINISTRAL3_ROPE | {"llama_4_scaling_beta": 0}}),
        ("qwen3-moe", {"norm_topk_prob": False}),
        ("gpt-oss", {"swiglu_limit": 100.0}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_bar_notices_a_setting_that_is_not_applied(tmp_path, family, change):
    runs = run(write_model(tmp_path, **FAMILIES[family]), "cpu")
    with edit_json(tmp_path / "config.json") as config:
        config |= change
    assert distance_ratios(tmp_path, BF16, runs).median() > 2


@torch.no_grad()
def test_the_bar_follows_another_expert_only_at_a_near_tie(tmp_path):
    write_model(tmp_path, **MIXTURES["qwen3-moe"])
    model, tokens = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), PROMPTS[1]
    logits, experts = forward(model, tokens, {})[1].logits[0][:-1].topk(3)
    gaps = logits[:, 1] - logits[:, 2]

    def with_third_expert(token):
        forced = {(0, int(token)): experts[token, [0, 2]].tolist()}
        return forced, compare(tmp_path, BF16, [(tokens, forward(model, tokens, forced)[0])])[0]

    forced, close = with_third_expert(gaps.argmin())
    assert close.rerouted == forced
    assert close.ratios.max() < 0.01
    assert with_third_expert(gaps.argmax())[1].ratios.max() > 2


def test_gemma3_as_transformers_4_spelled_it(tmp_path):
    expected = run(write_model(tmp_path, **DENSE["gemma3"]), "cpu")
    with edit_json(tmp_path / "config.json") as config:
        # The releases leave out what has its default value.
        for key in ("rope_parameters", "layer_types", "head_dim", "rms_norm_eps", "tie_word_embeddings"):
            del config[key]
        config["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
        config |= {"rope_local_base_freq": 500, "sliding_window_pattern": 2}
    assert_same_logits(tmp_path, expected)


@pytest.mark.parametrize("family", ["gemma2", "smollm3", "mixtral", "gpt-oss"])
def test_the_old_spelling_gives_the_same_logits(tmp_path, family):
    expected = run(write_model(tmp_path, **FAMILIES[family]), "cpu")
    use_old_spelling(tmp_path, "rope_type")
    assert_same_logits(tmp_path, expected)


@pytest.mark.parametrize("kind", ["longrope", "su", "yarn"])
def test_each_name_of_longrope(tmp_path, kind):
    expected = run(write_model(tmp_path, **DENSE["phi4-mini"]), "cpu")
    with edit_json(tmp_path / "config.json") as config:
        rope = config.pop("rope_parameters")
        config["rope_scaling"] = {"type": kind} | {key: rope[key] for key in ("short_factor", "long_factor")}
        config["partial_rotary_factor"] = 0.75
    assert_same_logits(tmp_path, expected)


@pytest.mark.parametrize(
    ("settings", "original", "longest"),
    [
        (DENSE["phi4-mini"] | {"original_max_position_embeddings": 32}, 32, 256),
        ({"max_position_embeddings": 32, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, 32, 128),
    ],
    ids=["longrope", "dynamic"],
)
def test_a_rope_that_depends_on_the_length(tmp_path, device, caplog, settings, original, longest):
    short, long = PROMPTS
    write_model(tmp_path, **settings)
    assert LLM(tmp_path, device=device, **SMALL_ENGINE).info.max_model_len == original
    assert f"--max-model-len gives up to {longest}" in caplog.text
    assert_meets_the_bar(tmp_path, BF16, run(tmp_path, device, [short]))
    assert_meets_the_bar(tmp_path, BF16, run(tmp_path, device, [long], max_model_len=len(long) + 20))
    with pytest.raises(ValueError, match=str(longest)):
        LLM(tmp_path, device=device, max_model_len=longest + 1)

    engine = fill(_native.EngineOptions(), device=device, max_model_len=len(long))
    text = iter([_native.Passage(long)])
    assert (
        _native.compare(tmp_path, tmp_path, text, _native.CompareOptions(), engine, no_progress).tokens == len(long) - 1
    )


def write_multimodal(folder, family, text, tied):
    text = copy.deepcopy(SHAPE | text | {"tie_word_embeddings": tied})
    text["model_type"] = text.pop("family")
    vision = VISION | {"image_size": 32, "patch_size": 8}
    vision["model_type"] = "pixtral" if family == "mistral3" else "siglip_vision_model"
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=vision, tie_word_embeddings=tied, image_token_index=10**6
    )
    random_model(config, 0.5).to(BF16).save_pretrained(folder, save_original_format=False)
    return folder


@pytest.mark.parametrize(
    ("family", "text", "tied"),
    [
        ("gemma3", DENSE["gemma3"], True),
        ("mistral3", {"family": "mistral"}, False),
        ("mistral3", DENSE["ministral3"], True),
    ],
    ids=["gemma3", "mistral-small", "ministral3"],
)
def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, device, command, caplog, family, text, tied):
    folder = write_multimodal(tmp_path / "model", family, text, tied)
    assert_meets_the_bar(folder, BF16, run(folder, device))
    assert "outside the language model are not used" in caplog.text
    expected = run(folder, "cpu")

    # The releases have these names, and do not say at the top of their config whether the head is tied.
    rename(
        folder,
        lambda name: (
            name.removeprefix("model.")
            .replace("language_model.", "language_model.model.")
            .replace("lm_head", "language_model.lm_head")
        ),
    )
    with edit_json(folder / "config.json") as config:
        del config["tie_word_embeddings"]
    assert_same_logits(folder, expected)
    assert "ties the head" not in caplog.text

    (folder / "preprocessor_config.json").write_text("{}")
    command.output("pack", folder, tmp_path / "packed", "--drop-negative-zeros")
    assert_same_logits(tmp_path / "packed", expected)
    assert (tmp_path / "packed" / "preprocessor_config.json").exists()
    config = json.loads((tmp_path / "packed" / "config.json").read_text())
    assert any(name.startswith("vision_tower") for name in config["quantization_config"]["sparsity_config"]["ignore"])


@pytest.mark.parametrize("family", ["qwen3-moe", "mixtral", "granite-moe", "gpt-oss"])
def test_experts_give_the_same_logits_in_every_layout_packed_or_not(tmp_path, command, family):
    published = write_model(tmp_path / "published", sparsity=0.5, **MIXTURES[family])
    expected = run(published, "cpu")
    model = transformers.AutoModelForCausalLM.from_pretrained(published)
    model.save_pretrained(fused := tmp_path / "fused", save_original_format=False)
    assert (read_tensors(fused).keys() == read_tensors(published).keys()) == (family == "gpt-oss")
    assert_same_logits(fused, expected)
    for folder in (published, fused):
        command.output("pack", folder, packed := folder.with_suffix(".packed"), "--drop-negative-zeros")
        assert not any(tensor.ndim == 3 and tensor.is_floating_point() for tensor in read_tensors(packed).values())
        assert_same_logits(packed, expected)


def quantize_experts(folder, config, store):
    """Replaces each tensor of experts by the parts that `store` gives, and returns a copy of the folder that has their
    weights. `store` takes the name and the tensor, and returns the weights and the parts."""
    plain = shutil.copytree(folder, folder.with_suffix(".plain"))
    with edit_tensors(folder) as tensors, edit_tensors(plain) as weights:
        for name in [name for name in tensors if ".experts." in name and not name.endswith("bias")]:
            weight, parts = store(name, tensors.pop(name))
            weights[name] = weight.to(BF16).contiguous()
            tensors |= parts
    with edit_json(folder / "config.json") as settings:
        settings["quantization_config"] = config
    return plain


def use_mxfp4(folder):
    """Gives a gpt-oss random experts in MXFP4, and returns its plain copy."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def store(name, tensor):
        experts, columns, rows = tensor.shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
        return convert_moe_packed_tensors(blocks, scales), {f"{name}_blocks": blocks, f"{name}_scales": scales}

    return quantize_experts(folder, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, store)


def test_mxfp4_experts(tmp_path, device, command):
    folder = write_model(tmp_path / "model", **MIXTURES["gpt-oss"])
    plain = use_mxfp4(folder)
    assert_meets_the_bar(plain, BF16, run(folder, device))
    sizes = [LLM(each, device=device, **SMALL_ENGINE).info.weight_bytes for each in (folder, plain)]
    assert sizes[0] < sizes[1]
    command.output("unpack", folder, tmp_path / "unpacked")
    torch.testing.assert_close(read_tensors(tmp_path / "unpacked"), read_tensors(plain), rtol=0, atol=0)

    with edit_tensors(folder) as tensors:
        tensors["model.layers.1.mlp.experts.down_proj_scales"][3, 5, 1] = 255
    with pytest.raises(halfweight.Error, match=r"layers\.1\.mlp\.experts\.down_proj_scales"):
        LLM(folder, device=device, **SMALL_ENGINE)


@pytest.mark.parametrize("fused", [False, True], ids=["one-by-one", "fused"])
def test_fp8_experts(tmp_path, device, caplog, fused):
    def store(name, tensor):
        scales = (1 + torch.rand(*tensor.shape[:-2], tensor.shape[-2] // 32, tensor.shape[-1] // 64)) / 512
        spread = scales.repeat_interleave(32, -2).repeat_interleave(64, -1)
        levels = (tensor / spread).to(torch.float8_e4m3fn)
        return levels.float() * spread, {name: levels, f"{name}_scale_inv": scales}

    folder = write_model(tmp_path / "model", **MIXTURES["qwen3-moe"])
    if fused:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        model.save_pretrained(folder := tmp_path / "fused", save_original_format=False)
    plain = quantize_experts(folder, {"quant_method": "fp8", "weight_block_size": [32, 64]}, store)
    assert_meets_the_bar(plain, BF16, run(folder, device))
    assert "dequantized" not in caplog.text


def test_quantize_declares_that_an_image_encoder_stays_plain(tmp_path, command):
    folder = write_byte_tokenizer(write_multimodal(tmp_path / "model", "gemma3", DENSE["gemma3"], True))
    command.output(
        "quantize", folder, tmp_path / "fp8", "--values", "fp8", "--samples", 2, "--window", 32, "--no-measure"
    )
    ignore = json.loads((tmp_path / "fp8" / "config.json").read_text())["quantization_config"]["ignore"]
    quantized = read_tensors(tmp_path / "fp8")
    for name, module in transformers.AutoModelForImageTextToText.from_pretrained(folder).named_modules():
        if isinstance(module, torch.nn.Linear):
            ignored = any(re.match(pattern.removeprefix("re:"), name) for pattern in ignore)
            assert ignored == (f"{name}.weight_scale" not in quantized), name


def test_an_unknown_architecture_is_refused_with_the_way_round(tmp_path):
    write_model(tmp_path, "starcoder2")
    with pytest.raises(halfweight.Error, match=r"starcoder2.*halfweight distill.*halfweight\.torch"):
        LLM(tmp_path, device="cpu")
