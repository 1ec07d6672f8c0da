"""Measures commands and a running milter from outside. Linux only."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from milter_nb.milter.client import build_commands
from milter_nb.server.address import request_headers

# A child's peak memory starts from its parent's, so commands are started by this small process.
_LAUNCHER = """
import os, sys, time
started = time.perf_counter()
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
_, status, used = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet), 0)
print(used.ru_utime + used.ru_stime, time.perf_counter() - started, used.ru_maxrss * 1024)
sys.exit(os.waitstatus_to_exitcode(status))
"""
_WARM_UP = 50


class Cost(NamedTuple):
    cpu: float  # Seconds of user and system time, children included.
    wall: float
    memory: float  # Bytes: a command's largest process at its peak, or the milter's whole PSS.
    waits: Sequence[float] = ()  # Sorted.


def measure_process(
    command: Sequence[object], stdin: Path | str = os.devnull, accepted_statuses: Sequence[int] = (0,)
) -> Cost:
    with open(stdin, "rb") as source:
        launch = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
        result = subprocess.run(launch, stdin=source, capture_output=True, text=True)
    if result.returncode not in accepted_statuses:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stderr}")
    return Cost(*map(float, result.stdout.split()))


def measure_milter_cost(address: str, pid: int, messages: Sequence[bytes], connections: int = 1) -> Cost:
    """Each message has a connection of its own, and waits from connecting until it has its headers."""

    def measure_latency(commands: list[tuple[int, bytes]]) -> float:
        started = time.perf_counter()
        if "X-Spam-Score" not in (headers := request_headers(address, commands)):
            sys.exit(f"the milter did not score a message: {headers}. Give at least 150 spam and 150 ham.")
        return time.perf_counter() - started

    conversations = [build_commands(raw) for raw in messages]
    with ThreadPoolExecutor(connections) as pool:
        list(pool.map(measure_latency, conversations[: max(_WARM_UP, connections)]))
        processes = [pid, *map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]
        cpu, started = sum(map(_read_cpu_seconds, processes)), time.perf_counter()
        waits = sorted(pool.map(measure_latency, conversations))
        wall = time.perf_counter() - started
        return Cost(
            sum(map(_read_cpu_seconds, processes)) - cpu, wall, sum(map(_read_pss_bytes, processes)), waits
        )


def print_row(name: str, cost: Cost, messages: int = 0) -> None:
    each = [f"{messages:,}", f"{1e6 * cost.cpu / messages:,.0f}"] if messages else ["", ""]
    waits = [f"{1e3 * cost.waits[int(at * len(cost.waits))]:.2f}" if cost.waits else "" for at in (0.5, 0.99)]
    _print_line(name, f"{cost.cpu:.3f}", f"{cost.wall:.3f}", *each, *waits, f"{cost.memory / 1e6:.0f}")


def print_headings() -> None:
    _print_line("", "CPU s", "wall s", "messages", "CPU µs each", "p50 ms", "p99 ms", "memory MB")
    _print_line("-" * 46, *["---:"] * 7)


def _print_line(name: str, *cells: str) -> None:
    print(
        f"| {name:46} | {' | '.join(map(str.rjust, cells, (7, 7, 8, 11, 7, 7, 9), strict=False))} |",
        flush=True,
    )


def _read_cpu_seconds(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # As clock_getcpuclockid gives it. /proc counts whole ticks.


def _read_pss_bytes(pid: int) -> int:
    return 1024 * int(Path(f"/proc/{pid}/smaps_rollup").read_text().partition("\nPss:")[2].split()[0])
