"""Kernels check no index, so an out-of-bounds one would corrupt memory without failing any other test."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("suite", ["message", "features", "models/test_inference.py", "milter"])
def test_the_kernels_stay_inside_their_buffers(suite):
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", "-n0", f"tests/{suite}"],
        cwd=Path(__file__).parent.parent,
        env=os.environ | {"NUMBA_BOUNDSCHECK": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-3000:]
