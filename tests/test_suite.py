"""The tests themselves stay in order."""

import ast
import os

import pytest

from tests.support import forks, processes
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


def test_a_fork_finds_lehr_imported_and_reports_as_a_new_interpreter_does():
    """The fork server is silent about a failed import, and all forks would only be slower."""
    if not forks.can_stand_in(forks.session_environment):
        pytest.skip("no forks here")
    code = "import sys; print('lehr.training' in sys.modules, sys.argv); sys.exit('failed')"
    fork = forks.ForkedPython(code, ["word"], dict(os.environ))
    cold = processes.start_python(code, ["word"], dict(os.environ), cold=True)
    assert fork.communicate() == ("True ['-c', 'word']\n", "failed\n")
    assert cold.communicate() == ("False ['-c', 'word']\n", "failed\n")
    assert fork.returncode == cold.returncode == 1
    assert forks.can_stand_in(os.environ)
    assert not forks.can_stand_in(os.environ | {"CXX": "another"})
