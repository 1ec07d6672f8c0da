"""Computes the key under which a kernel's machine code is cached.

Numba watches only the kernel's own file. The machine code also contains helpers and constants from other
modules, and tables built from libraries, so the key covers everything that the kernel's module imports.
"""

import os
import re
import sys
from functools import cache
from pathlib import Path

import xxhash

_PACKAGE_NAME = __name__.partition(".")[0]
_IMPORT_ROOT = Path(__file__).parents[2]
_COMPILER_LIBRARIES = ("llvmlite", "numba", "numpy")
# Parsing with `ast` would add tens of milliseconds to every start.
_IMPORT = re.compile(r"\n *(?:lazy )?(?:import ([\w.]+)|from ([\w.]+) import (\([^)]*|.*))")


@cache
def compute_cache_key(source_path: Path) -> bytes:
    """Hash `source_path`, the modules of this package that it imports at any depth, and library versions."""
    paths, libraries = [source_path], {*_COMPILER_LIBRARIES}
    digest = xxhash.xxh3_128(sys.version.encode())  # Python supplies the Unicode and HTML entity tables.
    for path in paths:  # The list grows during the loop.
        file_digest, imported_paths, imported_libraries = _scan_module(path)
        digest.update(file_digest)
        paths += [imported_path for imported_path in imported_paths if imported_path not in paths]
        libraries |= imported_libraries
    versions = _list_library_versions()
    digest.update(" ".join(versions[name] for name in sorted(libraries & versions.keys())).encode())
    return digest.digest()


@cache
def _scan_module(path: Path) -> tuple[bytes, list[Path], set[str]]:
    """Return the digest of the file at `path`, our modules that it imports, and its other imports."""
    source = path.read_text(encoding="utf-8")
    candidates: dict[str, None] = {}
    libraries = set()
    for plain_name, from_name, members in _IMPORT.findall("\n" + source):
        module_name = plain_name or from_name
        if (top_level_name := module_name.partition(".")[0]) != _PACKAGE_NAME:
            libraries.add(top_level_name.lower())
            continue
        stem = f"{_IMPORT_ROOT}/{module_name.replace('.', '/')}"
        names = ["__init__", *re.findall(r"\w+", members)] if os.path.isdir(stem) else []
        candidates |= dict.fromkeys([f"{stem}.py", *(f"{stem}/{name}.py" for name in names)])
    imported_paths = [Path(candidate) for candidate in candidates if os.path.exists(candidate)]
    return xxhash.xxh3_128_digest(source.encode()), imported_paths, libraries


@cache
def _list_library_versions() -> dict[str, str]:
    """Map each installed distribution to its NAME-VERSION.dist-info. `importlib.metadata` is slow."""
    directories = [entry or "." for entry in reversed(sys.path) if os.access(entry or ".", os.R_OK)]
    return {
        name.partition("-")[0].lower(): name
        for directory in filter(os.path.isdir, directories)
        for name in os.listdir(directory)
        if name.endswith(".dist-info")
    }
