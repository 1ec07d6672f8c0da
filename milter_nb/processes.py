"""Helpers for forking, and for limiting a process's memory and CPU use."""

import ctypes
import gc
import os
import signal
from collections.abc import Callable

_PR_SET_PDEATHSIG = 1
_M_ARENA_MAX = -8
_MAX_CORES = 8


def fork_child(job: Callable[[], object], death_signal: signal.Signals = signal.SIGKILL) -> int:
    """Run `job` in a forked child, and return its process id. The caller must have no other thread.

    The child exits with status 0, or 1 if `job` raises. It receives `death_signal` when the caller dies.
    """
    parent_pid = os.getpid()
    if pid := os.fork():
        return pid
    status = 1
    try:
        set_parent_death_signal(parent_pid, death_signal)
        job()
        status = 0
    finally:
        os._exit(status)


def set_parent_death_signal(parent_pid: int, death_signal: signal.Signals) -> None:
    """Have the kernel send `death_signal` to this process when `parent_pid` exits, even by SIGKILL."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, death_signal.value)
    if os.getppid() != parent_pid:
        os.kill(os.getpid(), death_signal)


def limit_malloc_arenas() -> None:
    """Limit malloc to one arena. Otherwise each thread reserves 64 MB and retains what it frees."""
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def release_memory() -> None:
    """Return freed heap memory to the kernel. The C library would retain it for later allocations."""
    ctypes.CDLL(None).malloc_trim(0)


def release_garbage() -> None:
    """Run the garbage collector, and return the freed memory to the kernel."""
    gc.collect()
    release_memory()


def count_usable_cores() -> int:
    """Return the number of threads or processes to use for parallel work."""
    return min(len(os.sched_getaffinity(0)), _MAX_CORES)
