"""Reads how much memory this process and its children can use."""

import re
from contextlib import suppress
from pathlib import Path


def read_available_bytes(root: Path = Path("/")) -> int:
    """Return the host's available memory, or a lower cgroup v2 limit. Return 0 if /proc is unreadable.

    `root` is the directory that holds /proc and /sys.
    """
    limits = []
    with suppress(OSError):
        meminfo = (root / "proc/meminfo").read_text()
        limits += [int(size) << 10 for size in re.findall(r"MemAvailable: *(\d+) kB", meminfo)]
        for cgroup in map(Path, re.findall(r"(?m)^0::/(.*)", (root / "proc/self/cgroup").read_text())):
            for directory in (cgroup, *cgroup.parents):
                with suppress(OSError, ValueError):  # The file holds "max" if there is no limit.
                    limits.append(int((root / "sys/fs/cgroup" / directory / "memory.max").read_text()))
    return min(limits, default=0)
