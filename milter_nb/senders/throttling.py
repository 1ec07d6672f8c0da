"""Limits how often the same warning is reported."""

import time
from collections.abc import Callable

_INTERVAL_SECONDS = 3600


def throttle_warnings(warn: Callable[[str], object]) -> Callable[[str], None]:
    """Return a function that passes each distinct text to `warn` at most once an hour."""
    warned_at: dict[str, float] = {}

    def warn_unless_recent(text: str) -> None:
        if time.time() - warned_at.get(text, 0) > _INTERVAL_SECONDS:
            warned_at[text] = time.time()
            warn(text)

    return warn_unless_recent
