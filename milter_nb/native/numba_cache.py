"""Replaces Numba's disk cache, which needs write access and misses changes to other modules.

It uses Numba's private names, so it is imported only for a Numba release that it was tested with.
"""

import os
import pickle
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import xxhash
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

from milter_nb.native import cache_files
from milter_nb.native.cache_key import compute_cache_key


class KernelCache(NullCache):  # type: ignore[misc]
    """The cache of the kernel `dispatcher`: one file for each signature and CPU model."""

    # False in a compiler process, and after one has failed.
    may_start_compiler = True
    # Set in a compiler process. It is then the only directory that is read or written.
    output_directory: Path | None = None

    def __init__(self, dispatcher: Any) -> None:
        self._function = dispatcher.py_func
        self._context = dispatcher.targetctx
        # Computed at import, because an upgrade may replace the source while this process runs.
        self._source_key = compute_cache_key(Path(self._function.__code__.co_filename))

    def get_file_name(self, signature: Any) -> str:
        variant = (tuple(signature), self._context.codegen().magic_tuple(), bool(numba.config.BOUNDSCHECK))
        digest = xxhash.xxh3_64_hexdigest(repr(variant).encode())
        return f"{self._function.__module__}.{self._function.__name__}.{digest}"

    def read_code(self, signature: Any, directory: Path) -> bytes | None:
        """Return the serialized code for `signature`, or None if `directory` has no usable copy."""
        name = self.get_file_name(signature)
        return cache_files.read_file(directory / name, self._source_key + name.encode())

    def write_code(self, signature: Any, compiled: Any, directory: Path) -> None:
        """Save `compiled`, the code for `signature`, in `directory`. Raises OSError."""
        if compiled.library.has_dynamic_globals:
            raise TypeError(f"{self._function.__name__} embeds an address, such as an array of over 1 MB")
        name = self.get_file_name(signature)
        cache_files.write_file(directory / name, self._source_key + name.encode(), dumps(compiled._reduce()))

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Load the code for `signature`, compiling it on a miss. On None, Numba compiles in this process."""
        loaded = self._try_load(signature)
        is_importable = self._function.__module__.startswith("milter_nb.")
        if loaded is None and is_importable and KernelCache.may_start_compiler:
            self._run_compiler(signature)
            loaded = self._try_load(signature)
            KernelCache.may_start_compiler = loaded is not None
        return loaded

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if self.output_directory:
            self.write_code(signature, compiled, self.output_directory)
        elif directory := cache_files.find_writable_directory():
            with suppress(OSError):  # A full disk must not stop the milter.
                self.write_code(signature, compiled, directory)

    def _try_load(self, signature: Any) -> Any:
        for directory in [self.output_directory] if self.output_directory else cache_files.list_directories():
            if code := self.read_code(signature, directory):
                return CompileResult._rebuild(self._context, *pickle.loads(code))
        return None

    def _run_compiler(self, signature: Any) -> None:
        """Compile every missing kernel in a new interpreter: the compiler never frees its memory."""
        request = (os.getpid(), self._function.__module__, self._function.__name__, signature)
        with suppress(OSError):
            subprocess.run(
                [sys.executable, "-P", "-m", "milter_nb.compilation"],
                input=pickle.dumps(request),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )


def enable_cache(dispatcher: Any) -> None:
    dispatcher._cache = KernelCache(dispatcher)


def get_cache(dispatcher: Any) -> KernelCache:
    cache: KernelCache = dispatcher._cache
    return cache
