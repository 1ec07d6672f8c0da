"""The process that `native/numba_cache.py` starts on a cache miss. The request is on standard input."""

import os
import pickle
import signal
import sys
from importlib import import_module

from milter_nb.processes import set_parent_death_signal
lazy from milter_nb.compilation.compiler import fill_writable_cache
lazy from milter_nb.compilation.signatures import SPECIALIZATIONS, Specialization


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The parent reports the interrupt.
    parent_pid, module_name, kernel_name, signature = pickle.load(sys.stdin.buffer)
    set_parent_death_signal(parent_pid, signal.SIGKILL)
    requested = Specialization(getattr(import_module(module_name), kernel_name), tuple(signature))
    fill_writable_cache([*dict.fromkeys([*SPECIALIZATIONS, requested])])
    os._exit(0)  # Finalizing Numba's objects is slow.


if __name__ == "__main__":
    main()
