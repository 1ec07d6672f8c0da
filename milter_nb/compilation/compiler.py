"""Finds the kernels that the cache lacks, and compiles them in a pool of processes."""

import fcntl
import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path

from milter_nb.compilation.signatures import SPECIALIZATIONS, Specialization
from milter_nb.errors import CompilationError
from milter_nb.host.memory import read_available_bytes
from milter_nb.native import cache_files
from milter_nb.native.jit import IS_CACHE_ENABLED
from milter_nb.processes import count_usable_cores, set_parent_death_signal
lazy from milter_nb.native import numba_cache, numba_compiler

_BYTES_PER_PROCESS = 250 << 20
_jobs: Sequence[Specialization] = ()  # In a pool process. Unpickling a kernel would drop its cache.


def list_missing_kernels(
    directories: Sequence[Path], specializations: Sequence[Specialization] = SPECIALIZATIONS
) -> list[Specialization]:
    """Return the `specializations` that none of `directories` holds for this source and this CPU."""
    return [
        Specialization(kernel, signature)
        for kernel, signature in (specializations if IS_CACHE_ENABLED else ())
        if not any(numba_cache.get_cache(kernel).read_code(signature, path) for path in directories)
    ]


def fill_shared_cache() -> None:
    """Compile the kernels that the shared directory lacks. Raises CompilationError."""
    directory = cache_files.get_shared_directory()
    if not list_missing_kernels([directory]):
        return
    if not cache_files.prepare_directory(directory):
        raise CompilationError(
            f"cannot save the compiled kernels in {directory}. "
            "It must be writable by the owner of the installation, and by no other user."
        )
    compile_kernels(SPECIALIZATIONS, directory, [directory])


def fill_writable_cache(specializations: Sequence[Specialization] = SPECIALIZATIONS) -> None:
    """Compile the `specializations` that this user cannot load, if any cache directory is writable.

    After a failure each kernel is compiled by the process that calls it, which reports any error.
    """
    directories = cache_files.list_directories()
    if list_missing_kernels(directories, specializations) and (
        output_directory := cache_files.find_writable_directory()
    ):
        try:
            compile_kernels(specializations, output_directory, directories)
        except CompilationError as error:
            _print_progress(f"Warning: {error}\n")
            numba_cache.KernelCache.may_start_compiler = False


def compile_kernels(
    specializations: Sequence[Specialization], output_directory: Path, search_directories: Sequence[Path]
) -> None:
    """Compile the `specializations` that `search_directories` lack into `output_directory`.

    It forks, so the caller must have no other thread. Raises CompilationError.
    """
    try:
        # Mode 0600, or any user could hold the lock.
        with open(os.open(output_directory / "lock", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if jobs := list_missing_kernels(search_directories, specializations):
                _run_pool(jobs, output_directory)
    except OSError as error:
        raise CompilationError(
            f"cannot compile the kernels into {output_directory}: {error.strerror}. "
            "Check the free disk space, the permissions and the process limit."
        ) from error
    except BrokenExecutor as error:
        raise CompilationError("a compiler process was killed. Check the free memory.") from error


def count_processes(job_count: int) -> int:
    return max(1, min(job_count, count_usable_cores(), read_available_bytes() // _BYTES_PER_PROCESS))


def _run_pool(jobs: Sequence[Specialization], output_directory: Path) -> None:
    process_count = count_processes(len(jobs))
    _print_progress(f"Compiling kernels: {len(jobs)} to do, {process_count} at a time.\n")
    # A process takes many jobs, so that it compiles the helpers that they share only once.
    pool = ProcessPoolExecutor(
        process_count,
        multiprocessing.get_context("fork"),
        _initialize_process,
        (os.getpid(), jobs, output_directory),
    )
    try:
        futures = [pool.submit(_compile_job, index) for index in range(len(jobs))]
        for done_count, future in enumerate(as_completed(futures), 1):
            future.result()
            if done_count == len(jobs):
                _print_progress(f"Compiled {done_count} of {len(jobs)}.\n")
            elif os.isatty(2):
                _print_progress(f"Compiled {done_count} of {len(jobs)}.\r")
    except BaseException:
        pool.kill_workers()
        raise
    pool.shutdown()


def _print_progress(text: str) -> None:
    with suppress(OSError):  # A closed standard error must not stop the compilation.
        print(text, end="", file=sys.stderr, flush=True)


def _initialize_process(parent_pid: int, jobs: Sequence[Specialization], output_directory: Path) -> None:
    global _jobs
    _jobs = jobs
    set_parent_death_signal(parent_pid, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent kills the pool.
    gc.freeze()  # Otherwise the collector touches, and so copies, every shared page.
    gc.set_threshold(200_000)
    numba_cache.KernelCache.may_start_compiler = False
    numba_cache.KernelCache.output_directory = output_directory
    numba_compiler.patch_numba()


def _compile_job(index: int) -> None:
    kernel, signature = _jobs[index]
    kernel.overloads.clear()  # Code that the parent process has loaded would not be saved.
    kernel.compile(signature)
