"""The kernel cache, the fallback for untested Numba releases, and the bounds checks that fuzzers rely on."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from milter_nb.native.cache_files import SHARED_DIRECTORY_VARIABLE, get_shared_directory
from milter_nb.native.jit import IS_NUMBA_TESTED, kernel

OUT_OF_BOUNDS_SCRIPT = Path(__file__).with_name("out_of_bounds_script.py")
FALLBACK_SCRIPT = Path(__file__).with_name("fallback_script.py")


def test_the_installed_numba_is_a_tested_release():
    assert IS_NUMBA_TESTED


def test_an_untested_numba_compiles_with_plain_njit_and_caches_nothing(tmp_path):
    environment = os.environ | {
        "NUMBA_DISABLE_JIT": "0",
        "NUMBA_CACHE_DIR": str(tmp_path),
        SHARED_DIRECTORY_VARIABLE: str(tmp_path),
    }
    for weight, expected in [("2", b"6 1\n"), ("5", b"15 1\n")]:
        assert subprocess.check_output([sys.executable, FALLBACK_SCRIPT, weight], env=environment) == expected
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("variable", ["NUMBA_DISABLE_JIT", "NUMBA_BOUNDSCHECK"])
def test_an_out_of_bounds_index_raises(variable):
    environment = os.environ | {"NUMBA_DISABLE_JIT": "0", variable: "1"}
    result = subprocess.run(
        [sys.executable, OUT_OF_BOUNDS_SCRIPT], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def double_number(number):
    return 2 * number


def flip_middle_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


def test_a_thread_has_an_unlisted_signature_compiled_in_another_process(tmp_path):
    shutil.copytree(get_shared_directory(), tmp_path / "cache")
    script = """
import numpy as np
from concurrent.futures import ThreadPoolExecutor
from milter_nb.models.base_model import sum_weights
total = ThreadPoolExecutor().submit(sum_weights, np.full(3, 21, np.float32), np.array([1, 2])).result()
print(total, len(sum_weights.stats.cache_hits))
"""
    environment = os.environ | {SHARED_DIRECTORY_VARIABLE: str(tmp_path / "cache")}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"42.0 1\n"


CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeros": lambda content: bytes(len(content)),
    "garbage": lambda content: b"garbage\n" * 99,
    "one bit": flip_middle_bit,
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_corrupt_cache_file_is_a_miss_and_is_replaced(corruption, tmp_path, monkeypatch):
    def is_cache_hit():
        compiled = kernel(double_number)
        assert compiled(21) == 42
        return bool(compiled.stats.cache_hits)

    monkeypatch.setenv(SHARED_DIRECTORY_VARIABLE, str(tmp_path))
    assert (is_cache_hit(), is_cache_hit()) == (False, True)
    [file] = tmp_path.iterdir()
    file.write_bytes(CORRUPTIONS[corruption](file.read_bytes()))
    assert (is_cache_hit(), is_cache_hit()) == (False, True)
