"""The model computes with values, and leaves files, sockets and the environment to others."""

import ast
from pathlib import Path

import pytest

from tokenbook import model

FILES = sorted(Path(model.__file__).parent.glob("*.py"))
PURE_MODULES = {
    "bisect", "calendar", "collections", "contextlib", "datetime", "decimal", "difflib",
    "functools", "hashlib", "itertools", "math", "msgspec", "re", "time", "tokenbook", "typing",
    "enum", "operator", "xxhash",
}  # fmt: skip


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_the_model_imports_nothing_that_does_io(file):
    imported = set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            imported.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module)
    assert {name.partition(".")[0] for name in imported} <= PURE_MODULES
