"""Reads what `quantize` and `distill --values` write, with transformers and compressed-tensors."""

import pytest
import torch
import transformers


def dequantized(folder):
    """The model's tensors in float32, which holds the product of a level and its scale exactly."""
    pytest.importorskip("compressed_tensors", minversion="0.20")
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values()), info
    with torch.no_grad():
        model(torch.tensor([[0]]))  # The first pass decompresses it.
    return model.state_dict()
