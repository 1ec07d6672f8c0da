"""Runs a kernel under a Numba release that reports an untested version. Argument: the constant's value."""

import sys

import numba
import numpy as np

numba.__version__ = "0.999.0"
# ruff: noqa: E402

from milter_nb.native.jit import constant, helper, inlined, kernel
from milter_nb.native.libc import find_byte


@constant
def get_weights():
    return np.full(8, int(sys.argv[1]), np.int32)


@inlined
def get_weight(index):
    return get_weights()[index]


@helper
def find_colon(text):
    return find_byte(text, ord(":"), 0, len(text))


@kernel
def weigh_colon_index(text):
    index = find_colon(text)
    return index * get_weight(index)


print(weigh_colon_index(b"abc:d"), len(weigh_colon_index.nopython_signatures))
assert "milter_nb.native.numba_compiler" not in sys.modules
