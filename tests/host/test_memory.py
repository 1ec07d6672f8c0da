"""The available memory is the lowest of the host's and every enclosing cgroup's."""

import pytest

from milter_nb.host.memory import read_available_bytes


@pytest.mark.parametrize(("slice_limit", "expected"), [("max", 2048), ("1000", 1000), ("9000", 2048)])
def test_the_lowest_limit_applies(tmp_path, slice_limit, expected):
    assert read_available_bytes(tmp_path) == 0
    for name, text in {
        "proc/meminfo": "MemTotal:  8 kB\nMemAvailable:   2 kB",
        "proc/self/cgroup": "0::/system.slice/milter-nb.service",
        "sys/fs/cgroup/system.slice/milter-nb.service/memory.max": "max",
        "sys/fs/cgroup/system.slice/memory.max": slice_limit,
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert read_available_bytes(tmp_path) == expected
