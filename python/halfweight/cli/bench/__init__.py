"""The `bench` commands."""

from halfweight.cli.bench.attention import attention
from halfweight.cli.bench.decode import decode
from halfweight.cli.bench.linear import linear

__all__ = ["attention", "decode", "linear"]
