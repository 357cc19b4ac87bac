import re
from typing import Annotated

from typer import Option

from halfweight import InvalidArgument, _native
from halfweight.base.native_options import fields_of, fill
from halfweight.base.progress import progress_bars
from halfweight.cli.bench.common import Profile, Without, device_line, figure, techniques_without
from halfweight.cli.bench.phases import print_phases, teraflops
from halfweight.cli.display import print_json, print_table, say_all
from halfweight.cli.options import EngineFlags, Json, SourceFlags

_STANDARD_STEPS = "64x1@512,64x1@512+256,1024"
_PART = re.compile(r"(?:([0-9]{1,9})x)?([0-9]{1,9})(?:@([0-9]{1,9}))?")


def step(
    *,
    source: SourceFlags,
    step: Annotated[
        list[str] | None,
        Option(
            metavar="STEP,...",
            help="Parts joined by +, each [REQUESTSx]TOKENS[@CACHED]. So 64x1@512+256 is 64 requests that decode after "
            f"512 tokens, beside a prompt of 256.  [default: {_STANDARD_STEPS}]",
        ),
    ] = None,
    seconds: Annotated[float, Option(help="How long each step is repeated.")] = _native.StepWorkload().seconds,
    profile: Profile = False,
    without: Without = None,
    engine: EngineFlags,
    json: Json = False,
) -> None:
    """Time steps that mix decoding and prompts."""
    names = [name.strip() for name in ",".join(step or [_STANDARD_STEPS]).split(",")]
    workload = fill(_native.StepWorkload(), steps=list(map(parse_step, names)), seconds=seconds, profile=profile)
    techniques = techniques_without(without)
    weights = source.resolve()
    with progress_bars() as progress:
        report = _native.StepBench(weights, engine.native(), workload, progress, techniques).run(progress)
    say_all(report.engine.notices)
    timings = list(zip(names, report.steps, strict=True))
    if json:
        print_json(fields_of(report) | {"steps": [{"step": name} | fields_of(timing) for name, timing in timings]})
        return
    print(f"{device_line(report.engine.device_name, report.bytes_per_second)}\n")
    rows = [
        [
            name,
            str(timing.tokens),
            f"{timing.microseconds / 1e3:.3f}",
            f"{timing.floor_microseconds / 1e3:.3f}",
            figure(1e6 * timing.tokens / timing.microseconds),
            teraflops(timing.operations, timing.microseconds),
        ]
        for name, timing in timings
    ]
    print_table(["step", "tokens", "time (ms)", "memory floor", "tokens/s", "TFLOP/s"], rows)
    for name, timing in timings if profile else ():
        print_phases(f"of {name}", timing.phases)


def parse_step(name: str) -> list[_native.StepPart]:
    parts = []
    for part in name.split("+"):
        if not (match := _PART.fullmatch(part.strip())):
            raise InvalidArgument(f"--step has the part {part!r}: write [REQUESTSx]TOKENS[@CACHED], such as 64x1@512")
        requests, tokens, cached = match.groups()
        parts.append(fill(_native.StepPart(), requests=int(requests or 1), tokens=int(tokens), cached=int(cached or 0)))
    return parts
