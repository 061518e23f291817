"""The tests themselves stay in order."""

import ast

from tests.support.files import REPOSITORY


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module or ""
            if node.level or node.module.startswith("tests"):
                yield from (alias.name for alias in node.names)


def test_no_module_imports_a_test_module():
    found = [
        (path.name, name)
        for path in REPOSITORY.glob("tests/**/*.py")
        for name in imported_names(path)
        if name.rpartition(".")[2].startswith("test_")
    ]
    assert found == []
