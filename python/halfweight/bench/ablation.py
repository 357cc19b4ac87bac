"""Switches off single optimizations of the GPU back end, to measure what each one gains."""

from halfweight import _native
from halfweight.base.native_options import fill

TECHNIQUES = ["unified-softmax", "flat-gemm", "dispatch", "persistent"]


def switch_off(options: _native.EngineOptions, techniques: list[str]) -> None:
    fill(options.techniques, **{name.replace("-", "_"): False for name in techniques})
