"""Pruned PyTorch layers, and the check of a packed one."""

import torch
from torch import nn

from halfweight.torch import pack_linears


def prune(model):
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                layer.weight.masked_fill_(torch.rand_like(layer.weight) < 0.5, 0)
    return model


def sparse(columns, rows, device="cpu", dtype=torch.bfloat16, bias=True):
    return prune(nn.Linear(columns, rows, bias, device, dtype))


class Case:
    """A packed layer beside its weights in float64."""

    def __init__(self, layer, **options):
        self.layer, self.dtype, self.device = layer, layer.weight.dtype, layer.weight.device
        self.weight = layer.weight.detach().double()
        self.bias = None if layer.bias is None else layer.bias.detach().double()
        pack_linears(layer, **options)

    def input(self, *leading):
        return torch.randn(*leading, self.layer.in_features, dtype=self.dtype, device=self.device)

    def check(self, x, out=None):
        """Checks each output against float64, allowing for its own rounding and that of an fp32 sum."""
        out = self.layer(x) if out is None else out
        assert out.dtype == self.dtype
        assert out.is_contiguous()
        exact = nn.functional.linear(x.double(), self.weight, self.bias)
        torch.testing.assert_close(out.double(), exact, rtol=torch.finfo(self.dtype).eps / 2, atol=3e-5)
