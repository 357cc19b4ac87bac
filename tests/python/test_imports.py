"""The packages of halfweight import each other in one direction only."""

import ast
from pathlib import Path

import halfweight

ROOT = Path(halfweight.__file__).parent
LAYERS = [
    *("errors", "_native", "base", "outputs", "sampling_params", "hub", "vocabulary", "grammar", "chat", "tokenizer"),
    *("engine", "corpus", "writing", "quality", "torch", "distill", "server", "bench", "cli", "__main__"),
]
"""From the bottom up. A name that `halfweight` itself exports counts as part of `engine`."""


def imported_names(node):
    """Those that are imported at run time, also inside a function."""
    match node:
        case ast.If(test=ast.Name("TYPE_CHECKING")):
            return
        case ast.Import(names):
            yield from (alias.name for alias in names)
        case ast.ImportFrom(module, names):
            yield from (f"{module}.{alias.name}" for alias in names)
    for child in ast.iter_child_nodes(node):
        yield from imported_names(child)


def test_no_package_imports_one_above_it():
    upward = []
    for path in sorted(set(ROOT.rglob("*.py")) - {ROOT / "__init__.py"}):
        level = LAYERS.index(path.relative_to(ROOT).parts[0].removesuffix(".py"))
        for name in imported_names(ast.parse(path.read_text())):
            package, layer, *_ = *name.split("."), None
            if package == "halfweight" and LAYERS.index(layer if layer in LAYERS else "engine") > level:
                upward.append(f"{path.relative_to(ROOT)} imports {name}")
    assert upward == []
