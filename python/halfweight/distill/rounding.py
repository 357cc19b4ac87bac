"""Rounding that survives compilation.

`torch.compile` drops a conversion to a 16-bit type and back, so code that needs the rounding error must round the bits.
"""

import torch
from torch import Tensor


def rounded_to(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest numbers that `dtype` holds, which is float32 or bfloat16. The values and the result are float32."""
    if dtype == torch.float32:
        return values
    bits = values.view(torch.int32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).view(torch.float32)  # Ties go to even.
