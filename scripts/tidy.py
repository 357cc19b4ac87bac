"""Runs clang-tidy on every C++ and CUDA source, with the flags of a configured CMake build."""

import argparse
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FLAGS = ["-std=c++20", *(f"-I{ROOT / folder}" for folder in ("include", "src", "tests/cpp"))]


def instance_macros(source: Path, generated: list[Path]) -> list[str]:
    """The build compiles some sources several times, through files that define macros. Returns those of the first."""
    for path in generated:
        text = path.read_text()
        if f'{source.parent.name}/{source.name}"' in text:
            return [f"-D{name}={value}" for name, value in re.findall(r"#define (\w+) (\w+)", text)]
    return []


def commands(build: Path, sources: list[Path]) -> list[list[str]]:
    database = json.loads((build / "compile_commands.json").read_text())
    compiled = {Path(entry["file"]).resolve(): entry["command"] for entry in database}
    nvcc: list[str] = next((command.split() for path, command in compiled.items() if path.suffix == ".cu"), [])
    toolkit = next((Path(word).resolve().parents[1] for word in nvcc if word.endswith("/nvcc")), None)
    # clang-tidy comes without omp.h, so it borrows the compiler's.
    compiler = re.findall(r"^CMAKE_CXX_COMPILER:\w+=(.+)", (build / "CMakeCache.txt").read_text(), re.MULTILINE)[0]
    headers = subprocess.check_output([compiler, "-print-file-name=include"], text=True)

    result = []
    for source in sources:
        tidy = ["clang-tidy", "--quiet", f"--extra-arg=-idirafter{headers.strip()}", str(source)]
        if source.suffix == ".cpp" and source in compiled:
            result.append([*tidy, "-p", str(build)])
        elif toolkit is None and "gpu" in source.relative_to(ROOT).parts:
            print(f"skipped, since this build has no CUDA: {source.relative_to(ROOT)}")
        elif source.suffix == ".cpp":
            result.append([*tidy, "--", *FLAGS])
        else:  # Of nvcc's flags, clang understands only the include paths.
            includes = [f"-isystem{path}" for path in re.findall(r"-isystem[ =](\S+)", " ".join(nvcc))]
            macros = instance_macros(source, [path for path in compiled if path.is_relative_to(build.resolve())])
            cuda = ["-xcuda", "--cuda-host-only", f"--cuda-path={toolkit}", "-Wno-unknown-cuda-version"]
            result.append([*tidy, "--", *FLAGS, *cuda, f"-isystem{toolkit}/include/cccl", *includes, *macros])
    return result


def passes(command: list[str]) -> bool:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
    return result.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("sources", type=Path, nargs="*", help="all by default")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    everything = (path for top in ("src", "tests") for kind in ("*.cpp", "*.cu") for path in (ROOT / top).rglob(kind))
    sources = [path.resolve() for path in arguments.sources] or sorted(everything)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = list(pool.map(passes, commands(arguments.build, sources)))
    print(f"clang-tidy: {sum(results)} of {len(results)} files pass")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
