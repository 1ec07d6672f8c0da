"""Checks the health of training. It changes nothing, and never waits for the trainer's lock."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from milter_nb.config import Settings
from milter_nb.errors import StoreError
from milter_nb.store.examples import DAMAGED_FILE, STORE_FILE, peek_metadata
from milter_nb.store.files import try_lock_directory
from milter_nb.store.health import NIGHTLY_RUN, read_health
from milter_nb.store.model_file import read_summary

_MAX_NIGHTLY_INTERVAL_HOURS = 27  # A day, and the timer's random delay.
_JOURNAL = "`journalctl -u milter-nb-train -u milter-nb-corrections`"


def check_training_health(settings: Settings) -> Iterator[tuple[str, str]]:
    """Yield a (description, remedy) pair for each problem."""
    directory = Path(settings.db)
    with try_lock_directory(directory) as is_idle:
        health = read_health(directory).with_failed_run() if is_idle else read_health(directory)
        store_problems = [*_check_example_store(settings)] if is_idle else []
    for kind, (count, cause) in health.failures.items():
        run = "nightly training run" if kind == NIGHTLY_RUN else "training run"
        runs = f"The last {run}" if count == 1 else f"The last {count} {run}s"
        yield f"{runs} did not finish: {cause}", f"See {_JOURNAL}, then run `milter-nb-train`."
    error_count, first_error = health.source_errors
    if error_count:
        errors = "an error" if error_count == 1 else f"{error_count} errors. The first"
        yield (
            f"The last nightly training run had {errors}: {first_error}",
            f"Correct each error in {_JOURNAL}, then run `milter-nb-train`.",
        )
    yield from store_problems
    hours = (time.time() - health.nightly) / 3600
    has_sources = settings.spam or settings.ham or settings.scan_inbox or settings.scan_junk
    if (
        has_sources
        and health.nightly
        and hours > _MAX_NIGHTLY_INTERVAL_HOURS
        and NIGHTLY_RUN not in health.failures
    ):
        yield (
            f"No nightly training run has finished in {hours:.0f} hours.",
            f"`systemctl enable --now milter-nb-train.timer`, and see {_JOURNAL}.",
        )
    for user, excluded_count, total_count in health.doubted:
        yield (
            f"The shared model leaves out {excluded_count} of the {total_count} lessons from {user}.",
            f"See `milter-nb lessons --user {user}`. If they are wrong, take them back with --undo.",
        )
    if health.damage and (directory / DAMAGED_FILE).exists():
        yield health.damage, f"To accept the loss, remove {directory / DAMAGED_FILE}."


def _check_example_store(settings: Settings) -> Iterator[tuple[str, str]]:
    path = Path(settings.db, STORE_FILE)
    if not path.exists():
        return
    if (metadata := peek_metadata(path)) is None:
        yield (
            f"{path} has not been checked: it is damaged, from an older release, or its trainer was killed.",
            "Run `milter-nb-train`, which checks every lesson.",
        )
        return
    revision, modified_at = metadata.examples_revision, path.stat().st_mtime
    is_relay_due = not settings.redis_url or time.time() - modified_at > 10 * settings.redis_publish_seconds
    if not revision or settings.is_member or not is_relay_due:
        return
    with suppress(StoreError):  # `check_training` reports a corrupt model file.
        if not (summary := read_summary(path.parent)) or revision not in summary.fingerprint:
            since = time.strftime("%Y-%m-%d %H:%M", time.localtime(modified_at))
            yield f"The table is behind the lessons of {since}.", "Run `milter-nb-train`."
