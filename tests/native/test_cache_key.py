"""The kernel cache key changes with everything that a kernel compiles in, and with nothing else."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import milter_nb

PRINT_KEY_SCRIPT = """
from pathlib import Path
from milter_nb.native.cache_key import compute_cache_key
print(compute_cache_key(Path.cwd() / "milter_nb/features/hashing.py").hex())
"""


@pytest.fixture
def checkout(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__", "__kernels__")
    shutil.copytree(Path(milter_nb.__file__).parent, tmp_path / "milter_nb", ignore=ignore)
    return tmp_path


def compute_key(checkout):
    return subprocess.check_output([sys.executable, "-c", PRINT_KEY_SCRIPT], cwd=checkout)


@pytest.mark.parametrize(
    ("path", "is_dependency"),
    [
        ("features/hashing.py", True),
        ("features/spans.py", True),
        ("message/excerpt.py", True),
        ("models/views.py", True),
        ("native/keywords.py", True),
        ("cli/status.py", False),
    ],
)
def test_an_edit_changes_the_key_only_of_dependent_kernels(checkout, path, is_dependency):
    original_key = compute_key(checkout)
    with (checkout / "milter_nb" / path).open("a") as file:
        file.write("# edited\n")
    assert (compute_key(checkout) != original_key) == is_dependency


@pytest.mark.parametrize(
    ("library", "is_dependency"), [("publicsuffixlist", True), ("llvmlite", True), ("rich", False)]
)
def test_a_library_upgrade_changes_the_key_only_of_dependent_kernels(checkout, library, is_dependency):
    original_key = compute_key(checkout)
    (checkout / f"{library}-999.dist-info").mkdir()  # The working directory comes first in sys.path.
    assert (compute_key(checkout) != original_key) == is_dependency
