"""The result type of the checks, and the remedies that several of them share."""

from typing import NamedTuple

SETUP_REMEDY = "Run `milter-nb setup --write`, and the commands that it prints."
HEADER_CONFLICT_REMEDY = (
    'Remove the other filter, or set header_prefix = "X-NB-", run `milter-nb setup --write`, '
    "and reload milter-nb and Postfix."
)


class Finding(NamedTuple):
    """One result of a check. `level` is "ok", "warning" or "FAULT", as printed."""

    level: str
    text: str
    remedy: str = ""  # Empty for "ok", or if `text` is an error message that includes its remedy.


def make_ok(text: str) -> Finding:
    return Finding("ok", text)


def make_warning(text: str, remedy: str) -> Finding:
    return Finding("warning", text, remedy)


def make_error(text: str, remedy: str = "") -> Finding:
    return Finding("FAULT", text, remedy)
