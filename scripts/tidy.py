"""Runs clang-tidy on every C++ and CUDA source, with the flags of a configured CMake build.

Most of its time goes to the headers of the standard library and GoogleTest. So the sources of a folder are checked as
one text, and one by one only if that fails, which gives each finding its true place.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("examples", "src", "tests")
FLAGS = ["-std=c++20", *(f"-I{ROOT / folder}" for folder in ("include", "src", "tests/cpp", "tests"))]
# Precompiled headers and sanitizers.
COMPILER_ONLY = re.compile(r" (-Xclang )?-include(-pch)? (-Xclang )?\S+/cmake_pch\S+| -f(no-)?sanitize\S+")
INCLUDE = re.compile(r"^#include \S+", re.MULTILINE)


@dataclass(frozen=True)
class Setting:
    """How a source is checked. Sources with the same setting can be joined."""

    scope: Path  # The folder, or the source if it stays apart.
    flags: tuple[str, ...]


class Build:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        # For each source, its first command, and the macros of the generated file that includes it, if one does.
        self.compiled: dict[Path, tuple[list[str], list[str]]] = {}
        for entry in json.loads((folder / "compile_commands.json").read_text()):
            path, command = Path(entry["file"]).resolve(), shlex.split(COMPILER_ONLY.sub("", entry["command"]))
            text = path.read_text() if path.is_relative_to(self.folder) else f'#include "{path}"'
            macros = [f"-D{name}={value}" for name, value in re.findall(r"#define (\w+) ?(.*)", text)]
            for name in re.findall(r'#include "(.+)"', text):
                self.compiled.setdefault((ROOT / "src" / name).resolve(), (command, macros))

        commands = [command for command, _ in self.compiled.values()]
        self.toolkit = next((Path(nvcc).resolve().parents[1] for nvcc, *_ in commands if nvcc.endswith("/nvcc")), None)
        libraries = sorted(set(re.findall(r"-isystem[ =](\S+)", " ".join(map(" ".join, commands)))))
        self.libraries = [f"-isystem{path}" for path in libraries]

    def setting(self, source: Path) -> Setting:
        command, macros = self.compiled.get(source, ([], []))
        scope = source
        if source.suffix == ".cu":  # Of nvcc's flags, clang understands only the include paths.
            cuda = ["-xcuda", "--cuda-host-only", f"--cuda-path={self.toolkit}", "-Wno-unknown-cuda-version"]
            flags = [*FLAGS, *cuda, f"-isystem{self.toolkit}/include/cccl", *self.libraries]
        elif command:
            flags = command[1 : command.index("-o")]
            if can_join(source.read_text()) and not macros:
                scope = source.parent
        else:
            flags = [*FLAGS, *self.libraries]
        return Setting(scope, (*flags, *macros))


def can_join(text: str) -> bool:
    """Whether joining is safe: no preprocessor directive leaks on, and no unused `using` is hidden by later use."""
    names = re.findall(r"^ *(?:using [\w:]*::|namespace (?=\w+ =))(\w+)", text, re.MULTILINE)
    code = re.sub(r'//.*|^ *(using|namespace) .*|"(\\.|[^"\\\n])*"', "", text, flags=re.MULTILINE)
    has_directive = re.search(r"^#(?!include)", text, re.MULTILINE)
    return not has_directive and all(re.search(rf"(?<![\w:.]){name}\b", code) for name in names)


def joined(sources: list[Path]) -> str:
    """Concatenates the sources. `#include` would not do, since some checks look only at the main file."""
    whole = ""
    for source in sources:
        text = source.read_text()
        for line in set(INCLUDE.findall(whole)):
            text = text.replace(line, "", 1)
        whole += text
    return whole


def findings(source: Path, setting: Setting, *options: str) -> str | None:
    command = ["clang-tidy", "--quiet", *options, str(source), "--", *setting.flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return result.stdout + result.stderr if result.returncode != 0 else None


def findings_of_joined(sources: list[Path], setting: Setting) -> str | None:
    with TemporaryDirectory() as folder:
        path, overlay = Path(folder, "joined.cpp"), Path(folder, "overlay.json")
        path.write_text(joined(sources))
        # The text seems to lie beside its sources, so that clang-tidy finds the same configuration.
        place = setting.scope / path.name
        entry = {"type": "file", "name": str(place), "external-contents": str(path)}
        overlay.write_text(json.dumps({"version": 0, "use-external-names": False, "roots": [entry]}))
        return findings(place, setting, f"--vfsoverlay={overlay}")


def count_failures(setting: Setting, sources: list[Path]) -> int:
    together: str | None = None
    if len(sources) > 1 and (together := findings_of_joined(sources, setting)) is None:
        return 0
    reports = [report for source in sources if (report := findings(source, setting)) is not None]
    if reports:
        print(*reports, sep="\n", flush=True)
    elif together:
        print(f"checked one by one, which is slower: {setting.scope}: {together.splitlines()[0]}", flush=True)
    return len(reports)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("sources", type=Path, nargs="*", help="all by default")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    everything = (path for top in FOLDERS for kind in ("*.cpp", "*.cu") for path in (ROOT / top).rglob(kind))

    build = Build(arguments.build)
    groups: dict[Setting, list[Path]] = {}
    for source in [path.resolve() for path in arguments.sources] or sorted(everything):
        if build.toolkit is None and source not in build.compiled and "gpu" in source.relative_to(ROOT).parts:
            print(f"skipped, since this build has no CUDA: {source.relative_to(ROOT)}")
        else:
            groups.setdefault(build.setting(source), []).append(source)

    largest_first = sorted(groups, key=lambda setting: -len(groups[setting]))
    with ThreadPoolExecutor(arguments.jobs) as pool:
        failures = sum(pool.map(lambda setting: count_failures(setting, groups[setting]), largest_first))
    total = sum(map(len, groups.values()))
    print(f"clang-tidy: {total - failures} of {total} files pass")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
