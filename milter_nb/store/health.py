"""The health file: the state of training, which `doctor` can read without waiting for the lock."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from milter_nb.errors import OUT_OF_MEMORY, MilterNbError, StoreError, is_out_of_memory
from milter_nb.store.access import read_bytes
from milter_nb.store.files import PRIVATE_MODE, replace_atomically, translate_errors

HEALTH_FILE = "health.json"
NIGHTLY_RUN, OTHER_RUN = "nightly", "other"  # Kinds of run. Tracked separately, as either can fail alone.


class Health(NamedTuple):
    """The content of HEALTH_FILE. The field names are its JSON keys."""

    running: str = ""  # The kind of the run that has started but not finished.
    # By kind of run: the number of consecutive failures, and the last cause.
    failures: dict[str, tuple[int, str]] = {}  # noqa: RUF012
    nightly: float = 0  # When the last nightly run succeeded.
    doubted: tuple[tuple[str, int, int], ...] = ()  # Unreliable users: name, excluded count, total count.
    damage: str = ""
    source_errors: tuple[int, str] = (0, "")  # From the last nightly run: the count, and the first message.

    def with_failed_run(self, cause: str = "it was killed, possibly because memory ran out.") -> Health:
        """Return a copy in which the unfinished run, if any, is counted as a failure with `cause`."""
        if not self.running:
            return self
        count = self.failures.get(self.running, (0, ""))[0] + 1
        return self._replace(running="", failures=self.failures | {self.running: (count, cause)})


def read_health(directory: Path) -> Health:
    with translate_errors("read", directory), suppress(FileNotFoundError, ValueError, TypeError):
        return Health(**json.loads(read_bytes(directory / HEALTH_FILE)))
    return Health()


def update_health(directory: Path, **changes: Any) -> None:
    """Update the fields in `changes`, ignoring write errors. The caller holds the lock on `directory`."""
    with suppress(StoreError):
        previous = read_health(directory)
        if (content := json.dumps(previous._replace(**changes)._asdict())) != json.dumps(previous._asdict()):
            with replace_atomically(directory / HEALTH_FILE, PRIVATE_MODE, durable=False) as temporary_path:
                temporary_path.write_text(content)


@contextmanager
def track_run(directory: Path, kind: str) -> Iterator[None]:
    """Record the start and result of a run of `kind`. The start reveals a run that was killed."""
    failures = read_health(directory).with_failed_run().failures
    update_health(directory, running=kind, failures=failures)
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, MilterNbError) else f"{type(error).__name__}."
        health = Health(kind, failures).with_failed_run(OUT_OF_MEMORY if is_out_of_memory(error) else cause)
        update_health(directory, running="", failures=health.failures)
        raise
    except KeyboardInterrupt:
        update_health(directory, running="")
        raise
    if kind == NIGHTLY_RUN:
        update_health(directory, running="", failures={}, nightly=time.time())
    else:
        update_health(
            directory,
            running="",
            failures={run_kind: failures[run_kind] for run_kind in failures if run_kind != kind},
        )
