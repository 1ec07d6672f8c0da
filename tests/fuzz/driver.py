"""A small coverage-guided fuzzer on `sys.monitoring`. Atheris supports no Python after 3.13."""

import sys
import time
from pathlib import Path
from random import Random

_MAX_INPUT_BYTES = 4096


def mutate_input(random, data, other):
    """Replace a random span of `data` with random bytes, a span of `other`, a repetition, or nothing."""
    start = random.randint(0, len(data))
    end = min(start + int(random.expovariate(0.3)), len(data))
    offset = random.randint(0, len(other))
    replacements = (
        random.randbytes(random.randint(1, 4)),
        other[offset : offset + random.randint(1, 64)],
        data[start:end] * random.randint(2, 20),
        b"",
    )
    return (data[:start] + random.choice(replacements) + data[end:])[:_MAX_INPUT_BYTES]


def run_fuzzer(target, seconds, seed=None):
    """Call `target` with mutated inputs for `seconds`, keeping those that take a new branch in Python code.

    An input that raises is written to the file `crash` in the working directory.
    """
    monitoring, branch_count = sys.monitoring, 0

    def count_branch(code, *_):
        nonlocal branch_count
        branch_count += "milter_nb" in code.co_filename
        return monitoring.DISABLE  # Each branch is reported once.

    monitoring.use_tool_id(monitoring.COVERAGE_ID, "fuzzer")
    for event in monitoring.events.BRANCH_LEFT, monitoring.events.BRANCH_RIGHT:
        monitoring.register_callback(monitoring.COVERAGE_ID, event, count_branch)
    monitoring.set_events(
        monitoring.COVERAGE_ID, monitoring.events.BRANCH_LEFT | monitoring.events.BRANCH_RIGHT
    )

    random, run_count, deadline = Random(seed), 0, time.monotonic() + seconds
    corpus = [random.randbytes(1 << exponent) for exponent in range(10)]
    while time.monotonic() < deadline:
        data, previous_count = random.choice(corpus), branch_count
        for _ in range(random.randint(1, 16)):
            data = mutate_input(random, data, random.choice(corpus))
        try:
            target(data)
        except Exception:
            Path("crash").write_bytes(data)
            raise
        run_count += 1
        if branch_count > previous_count:
            corpus.append(data)
    print(f"{run_count} inputs, {branch_count} branches, no failure")
