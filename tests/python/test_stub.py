import ast
import enum
from pathlib import Path

import halfweight
from halfweight import _native


def public(names):
    return {name for name in names if not name.startswith("_")}


def declared(node):
    """The public names that a module or a class of the stub declares."""
    names = []
    for statement in node.body:
        match statement:
            case ast.ClassDef(name) | ast.FunctionDef(name) | ast.AnnAssign(ast.Name(name)):
                names.append(name)
            case ast.Assign([ast.Name(name)]):
                names.append(name)
    return public(names)


def test_the_stub_declares_exactly_what_the_module_has():
    stub = ast.parse(Path(halfweight.__file__).with_name("_native.pyi").read_text())
    assert declared(stub) == public(vars(_native))
    for node in stub.body:
        if isinstance(node, ast.ClassDef):
            actual = getattr(_native, node.name)
            assert declared(node) == public(actual.__members__ if issubclass(actual, enum.Enum) else vars(actual))
