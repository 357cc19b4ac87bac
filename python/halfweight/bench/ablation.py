"""Switches off single optimizations of the GPU back end, to measure what each one gains."""

from halfweight import _native
from halfweight.base.native_options import fill

TECHNIQUES = ["unified-softmax", "flat-gemm", "dispatch", "persistent"]


def techniques_without(names: list[str]) -> _native.Techniques:
    techniques = _native.Techniques()
    fill(techniques, **{name.replace("-", "_"): False for name in names})
    return techniques
