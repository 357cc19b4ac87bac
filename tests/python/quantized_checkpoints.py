"""Turns a tiny plain checkpoint into a quantized one. Each function returns the dequantized weights, in float32."""

import json
import re

import safetensors.torch
import torch
import transformers

from checkpoints import edit_json, edit_tensors


def use_compressed_tensors(folder, groups, ignore=("lm_head",), form=None):
    """The library quantizes, stores and dequantizes the model. `groups` are its config groups."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    named = {f"group_{number}": group for number, group in enumerate(groups)}
    apply_quantization_config(model, QuantizationConfig(config_groups=named, ignore=list(ignore)), show_progress=False)
    modules = {name: module for name, module in model.named_modules() if hasattr(module, "weight_scale")}
    for module in modules.values():
        arguments, shape = module.quantization_scheme.weights, module.weight_scale.shape
        blocks = _blocks(module.weight.data, *_block_size(arguments, module.weight.shape))
        scale, zero_point = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments)
        module.weight_scale.data, module.weight_zero_point.data = scale.view(shape), zero_point.view(shape)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=form)
    compressor.compress_model(model)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    compressor.update_config(str(folder))

    for module in modules.values():  # The library dequantizes in the type of the scales.
        module.weight_scale.data = module.weight_scale.data.float()
    compressor.decompress_model(model)
    return {f"{name}.weight": module.weight.data for name, module in modules.items()}


def use_gptq(folder, *, own_config=False, **settings):
    config = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False} | settings

    def store(module, weight):
        rules = [(key, rule) for key, rule in config.get("dynamic", {}).items() if re.match(key[2:], module)]
        if any(key.startswith("-:") for key, _ in rules):
            return None
        own = config | (rules[0][1] if rules else {})
        bits, columns = own["bits"], weight.shape[1]
        order = torch.arange(columns)
        if own["desc_act"]:  # Matrices that share an input share its order.
            order = torch.randperm(columns, generator=torch.Generator().manual_seed(columns))
        groups = order // (columns if own["group_size"] == -1 else own["group_size"])
        levels, scales, zeros, weight = _round(weight, groups, bits, own["sym"])
        return weight, {
            "qweight": _pack(levels, bits).T,
            "qzeros": _pack(zeros.T - int(config.get("checkpoint_format") != "gptq_v2"), bits),
            "scales": scales.T,
            "g_idx": groups.int(),
        }

    return _replace_matrices(
        folder, store, config, "quantize_config.json" if own_config else None, with_head=config.get("lm_head")
    )


def use_awq(folder):
    def pack(levels):
        return _pack(levels.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def store(_, weight):
        levels, scales, zeros, weight = _round(weight, torch.arange(weight.shape[1]) // 64, 4, symmetric=False)
        return weight, {"qweight": pack(levels), "qzeros": pack(zeros), "scales": scales.T}

    config = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}
    return _replace_matrices(folder, store, config)


def use_fp8(folder, config, scales_for, own_config=None):
    """`scales_for` is "tensor", "row" or "block". Modules also get scales for their input and for the KV cache."""

    def store(module, weight):
        rows, columns = weight.shape
        height, width = {"tensor": (rows, columns), "row": (1, columns), "block": (128, 128)}[scales_for]
        scales = _blocks(weight.float().abs(), height, width).amax((1, 3)) / 448
        spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :columns]
        levels = (weight / spread).to(torch.float8_e4m3fn)
        parts = {"weight": levels, "input_scale": torch.tensor(0.1)}
        if module.endswith("k_proj"):
            parts["k_scale"] = torch.tensor(0.1)
        parts["weight_scale_inv" if scales_for == "block" else "weight_scale"] = (
            scales.squeeze() if scales_for == "tensor" else scales
        )
        return levels.float() * spread, parts

    return _replace_matrices(folder, store, config, own_config)


def _block_size(arguments, shape):
    if arguments.strategy == "tensor":
        return shape
    return arguments.block_structure or (1, arguments.group_size or shape[1])


def _blocks(matrix, height, width):
    """[block row, row, block column, column], padded with zeros."""
    padded = torch.nn.functional.pad(matrix, (0, -matrix.shape[1] % width, 0, -matrix.shape[0] % height))
    return padded.view(-1, height, padded.shape[1] // width, width)


def _round(weight, groups, bits, symmetric):
    """Returns levels, float16 scales, zero points, and the weights that they stand for."""
    top = 2**bits - 1
    members = [weight[:, groups == group].float() for group in range(groups.max() + 1)]
    high = torch.stack([values.abs().amax(1) if symmetric else values.amax(1) for values in members], 1)
    low = -high if symmetric else torch.stack([values.amin(1) for values in members], 1)
    scales = ((high - low) / top).half()
    zeros = torch.full_like(high, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(1, top)
    levels = (weight.float() / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return levels.long(), scales, zeros.long(), (levels - zeros[:, groups]) * scales[:, groups]


def _pack(levels, bits):
    padded = torch.nn.functional.pad(levels, (0, -levels.shape[1] % (32 // bits)))
    return (padded.unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(2).int()


def _replace_matrices(folder, store, config, own_config=None, *, with_head=False):
    """`store` returns a module's dequantized weight and its parts, or None to leave it plain."""
    weights = {}
    with edit_tensors(folder) as tensors:
        for name, tensor in list(tensors.items()):
            module = name.removesuffix(".weight")
            is_chosen = ".layers." in name or (with_head and module == "lm_head")
            if is_chosen and tensor.ndim == 2 and (stored := store(module, tensor)):
                del tensors[name]
                weights[name], parts = stored
                tensors |= {f"{module}.{key}": part.contiguous() for key, part in parts.items()}
    if own_config:
        (folder / own_config).write_text(json.dumps(config))
    else:
        with edit_json(folder / "config.json") as settings:
            settings["quantization_config"] = config
    return weights
