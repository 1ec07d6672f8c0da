"""The options and input handling that several commands share."""

import os
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from milter_nb.cli import terminal
from milter_nb.config import DEFAULT_FILE, Settings
from milter_nb.errors import MilterNbError, SourceError
lazy from milter_nb.sources import Mail, NotMail, read_mail

CONTEXT_SETTINGS = {"help_option_names": ["-h", "--help"]}
PATH = click.Path(allow_dash=True, readable=False)  # For completion. Our own errors say more than click's.

config = click.option(
    "--config", type=PATH, metavar="FILE", help=f"The settings file.  [default: {DEFAULT_FILE}]"
)
db = click.option("--db", type=PATH, metavar="DIR", help=f"The database.  [default: {Settings.db}]")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
spam = click.option("--spam", multiple=True, type=PATH, help="Mail that is spam. May be repeated.")
ham = click.option("--ham", multiple=True, type=PATH, help="Legitimate mail (ham). May be repeated.")
user = click.option("--user", metavar="ADDRESS", default="", help="Score the mail for this recipient.")


class MultiPathCommand(click.Command):
    """Parses `--spam A B` as `--spam A --spam B`, so that shell globs can be used."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        path_options = [
            parameter
            for parameter in self.params
            if parameter.multiple and isinstance(parameter.type, click.Path)
        ]
        expanded: list[str] = []
        option = ""
        for argument in args:
            if argument.startswith("-") and argument != "-":
                option = argument.partition("=")[0]
            elif any(option in parameter.opts for parameter in path_options) and expanded[-1] != option:
                expanded.append(option)
            expanded.append(argument)
        return super().parse_args(ctx, expanded)


class TimestampType(click.ParamType):  # type: ignore[type-arg]
    """Converts an ISO 8601 date or time to a Unix timestamp. The default time zone is the local one."""

    name = "date"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return datetime.fromisoformat(str(value).strip().upper()).timestamp()
        except ValueError, OverflowError:
            self.fail(f"{value!r} is no ISO 8601 date. Write 2026-03-31, or 2026-03-31T14:30.", param, ctx)


def check_stdin(*paths: str) -> None:
    if paths.count("-") > 1:
        raise click.UsageError("standard input (-) can be read only once.")


def check_html_path(path: Path, option: str) -> None:
    """Check that the HTML output `path`, given with `option`, is writable and safe to replace.

    This runs before any slow work, and keeps a mistyped path from overwriting a mailbox.
    """
    if not os.access(f"{path.parent}/", os.W_OK):
        raise MilterNbError(f"cannot write {path}: {path.parent} is missing or not yours. Name another file.")
    is_unused = not os.path.lexists(path) or (os.path.isfile(path) and not os.path.getsize(path))
    if path.suffix.lower() not in (".html", ".htm") and (not is_unused or path.is_symlink()):
        raise click.UsageError(f"{path} exists. {option} replaces only a file whose name ends in .html.")


def iter_mail(paths: Iterable[str], settings: Settings, *, ham: bool = False) -> Iterator[Mail]:
    """Yield the messages in `paths`, and warn of other files.

    Raise SourceError for a path that holds only other files.
    """
    for path in paths:
        skipped_count = message_count = 0
        for item in read_mail([path], settings, ham=ham):
            if isinstance(item, NotMail):
                terminal.print_warning(f"{item.source}: skipped: {item.reason}")
                skipped_count += 1
            else:
                message_count += 1
                yield item
        if skipped_count and not message_count:
            raise SourceError(
                f"{path} holds no mail. Name a message, a folder of them, a Maildir or an mbox."
            )
