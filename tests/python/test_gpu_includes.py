"""The folders of the GPU back end include each other in one direction only."""

import re
from pathlib import Path

GPU = Path(__file__).parents[2] / "src/backend/gpu"
# A file may include from its own folder, and from those of earlier tiers. "" has the back end's entry points.
TIERS = [[""], ["runtime"], ["kernels/common"], ["kernels/sync"], ["kernels/gemm"]]
TIERS += [["kernels/attention", "kernels/norm", "kernels/sampling"], ["kernels/fp8_gemm"]]
TIERS += [["kernels/elementwise", "kernels/experts", "kernels/persistent"]]
TIERS += [["kernels"], ["tuning"], ["exec"], ["layer", "measure", "pruning"]]
TIER_OF = {folder: tier for tier, folders in enumerate(TIERS) for folder in folders}


def folder_of(path):
    return "/".join(Path(path).parent.parts[: 2 if path.startswith("kernels/") else 1])


def test_includes_point_one_way():
    sources = [*GPU.rglob("*.h"), *GPU.rglob("*.cu*"), *GPU.rglob("*.cpp")]
    assert sources
    for source in sources:
        own = folder_of(str(source.relative_to(GPU)))
        for included in re.findall(r'#include "backend/gpu/(.+)"', source.read_text()):
            other = folder_of(included)
            assert other == own or TIER_OF[other] < TIER_OF[own], f"{source} includes {included}"
