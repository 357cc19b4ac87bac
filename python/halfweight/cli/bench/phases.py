"""The table that `--profile` prints."""

from collections.abc import Sequence

from halfweight import _native
from halfweight.cli.bench.common import figure
from halfweight.cli.display import print_table


def print_phases(title: str, phases: Sequence[_native.PhaseTime]) -> None:
    print(f"\nThe phases {title}, in microseconds")
    rows = [*(_line(phase.name, [phase]) for phase in phases), _line("total", phases)]
    print_table(["phase", "a layer", "floor", "gap", "a step", "floor", "gap", "TFLOP/s"], rows)


def teraflops(operations: float, microseconds: float) -> str:
    return figure(operations / microseconds / 1e6 if operations and microseconds > 0 else None)


def _line(name: str, phases: Sequence[_native.PhaseTime]) -> list[str]:
    return [
        name,
        *_beside_floor([p.layer_microseconds for p in phases], [p.layer_floor_microseconds for p in phases]),
        *_beside_floor([p.microseconds for p in phases], [p.floor_microseconds for p in phases]),
        teraflops(sum(p.operations for p in phases), sum(p.microseconds for p in phases)),
    ]


def _beside_floor(times: Sequence[float | None], floors: Sequence[float | None]) -> list[str]:
    if all(time is None for time in times):
        return ["-"] * 3
    time, floor = sum(filter(None, times)), sum(filter(None, floors))
    return [figure(time), figure(floor), figure(time - floor)]
