"""Decorators that compile functions with Numba.

Kernels must not allocate: the caller passes scratch space. Numba cannot compile `:=` inside a loop.
They must not use nested functions, comprehensions or `literal_unroll`, whose compiler passes are omitted.

With a Numba release outside TESTED_NUMBA_RELEASES, kernels are compiled by plain `njit` at every start.
Numba's own cache is not used, because it would miss changes to helpers and constants in other modules.

Under NUMBA_DISABLE_JIT=1 kernels run as Python. Then, and under NUMBA_BOUNDSCHECK=1, indices are checked.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, cast

import numba
from numba.extending import intrinsic, overload, register_jitable

TESTED_NUMBA_RELEASES = ("0.68",)
IS_NUMBA_TESTED = ".".join(numba.__version__.split(".")[:2]) in TESTED_NUMBA_RELEASES
IS_JIT_DISABLED = bool(numba.config.DISABLE_JIT)
IS_CACHE_ENABLED = IS_NUMBA_TESTED and not IS_JIT_DISABLED
IS_BOUNDS_CHECKED = IS_JIT_DISABLED or bool(numba.config.BOUNDSCHECK)

_kernel_options: dict[str, Any] = {"error_model": "numpy", "nogil": True}
_helper_options: dict[str, Any] = {"error_model": "numpy"}
if IS_NUMBA_TESTED:
    from milter_nb.native import numba_cache, numba_compiler

    _kernel_options |= numba_compiler.KERNEL_OPTIONS
    _helper_options |= numba_compiler.HELPER_OPTIONS


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a `function` that Python calls. It runs without the GIL and is cached on disk.

    List its signatures in `compilation/signatures.py`.
    """
    dispatcher = numba.njit(**_kernel_options)(function)
    if IS_CACHE_ENABLED:
        numba_cache.enable_cache(dispatcher)
    return cast(Function, dispatcher)


def helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Let kernels call `function`. Python can still call it, uncompiled."""
    return cast(Function, register_jitable(forceinline=False, **_helper_options)(function))


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `helper`, but always inline `function`: for a few lines in an inner loop."""
    return cast(Function, register_jitable(forceinline=True, **_helper_options)(function))


def constant[Table](build: Callable[[], Table]) -> Callable[[], Table]:
    """Embed the array (under 1 MB) that `build` returns in its callers, so a cached start never builds it."""
    get_array = cache(build)
    if IS_NUMBA_TESTED:
        return compiled_as(numba_compiler.define_constant(get_array))(get_array)

    def get_constant() -> Table:
        return get_array()

    @overload(get_constant)
    def implement_constant():  # type: ignore[no-untyped-def]  # Numba compares the two signatures.
        array = get_array()
        return lambda: array

    return get_constant


def compiled_as[Function: Callable[..., Any]](
    definition: Callable[..., Any],
) -> Callable[[Function], Function]:
    """Replace a function with the intrinsic `definition`, which only kernels can call.

    The decorated body is used instead under NUMBA_DISABLE_JIT=1.
    """
    compiled: Any = intrinsic(prefer_literal=True)(definition)
    return lambda body: body if IS_JIT_DISABLED else compiled
