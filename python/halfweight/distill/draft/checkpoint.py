"""A head on disk, in the layout of EAGLE-3's authors."""

import dataclasses
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from halfweight.distill.draft.head import NORM_EPSILON, ROPE_THETA, HeadShape
from halfweight.distill.loading import writing

_WEIGHTS = "model.safetensors"


def save(folder: Path, shape: HeadShape, weights: dict[str, Tensor], vocabulary: Tensor) -> None:
    """`vocabulary` has the source's id of each token that the head scores. An engine lends the source's embedding."""
    ids = vocabulary.cpu()
    tensors = {name: weight.to("cpu", torch.bfloat16) for name, weight in weights.items()}
    tensors["d2t"] = ids - torch.arange(len(ids))
    tensors["t2d"] = torch.zeros(shape.vocab_size, dtype=torch.bool).index_fill(0, ids, value=True)
    config = dataclasses.asdict(shape) | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_act": "silu",
        "rms_norm_eps": NORM_EPSILON,
        "rope_theta": ROPE_THETA,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        # SGLang looks for the layers here.
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": shape.eagle_aux_hidden_state_layer_ids},
    }
    with writing(folder):
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        save_file(tensors, folder / _WEIGHTS, {"format": "pt"})


def load_weights(folder: Path) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in load_file(folder / _WEIGHTS).items() if tensor.is_floating_point()}
