"""Checks that the services can start without compiling."""

from collections.abc import Iterator

from milter_nb.compilation.compiler import list_missing_kernels
from milter_nb.compilation.signatures import SPECIALIZATIONS
from milter_nb.doctor.findings import Finding, make_ok, make_warning
from milter_nb.native.cache_files import get_shared_directory
from milter_nb.native.jit import IS_CACHE_ENABLED


def check_kernel_cache() -> Iterator[Finding]:
    directory = get_shared_directory()
    if not IS_CACHE_ENABLED:
        yield make_warning(
            "The kernel cache is off, so every start is slow.",
            "Unset NUMBA_DISABLE_JIT, or install milter-nb again to get the Numba release that it requires.",
        )
    elif missing := list_missing_kernels([directory]):
        yield make_warning(
            f"{directory} lacks {len(missing)} of {len(SPECIALIZATIONS)} kernels for this release and this "
            "CPU, so each service must compile its own copy before it starts.",
            "Run `milter-nb setup --write`.",
        )
    else:
        yield make_ok("The kernels are compiled for this release and this CPU.")
