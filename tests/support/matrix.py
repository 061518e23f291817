"""The cases that CI has no time for, and that `FULL_MATRIX=1` adds."""

import os

import pytest

IS_FULL = bool(os.environ.get("FULL_MATRIX"))


def in_full_matrix(*values):
    left_out = pytest.mark.skipif(not IS_FULL, reason="runs with FULL_MATRIX=1")
    return pytest.param(*values, marks=[pytest.mark.slow, left_out])
