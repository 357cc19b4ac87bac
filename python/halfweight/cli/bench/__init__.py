"""The flags and the printed reports of the `bench` commands. `halfweight.bench` and the C++ library measure."""

from halfweight.cli.bench.attention import attention
from halfweight.cli.bench.decode import decode
from halfweight.cli.bench.linear import linear
from halfweight.cli.bench.serve import serve

__all__ = ["attention", "decode", "linear", "serve"]
