"""The `doctor` command."""

import sys
from typing import Any

import click

from milter_nb.cli import options, setup, terminal
lazy from milter_nb.doctor import run_checks

_LEVEL_COLORS = {"ok": "green", "warning": "yellow", "FAULT": "red"}


@click.command()
@click.option("--listen", metavar="SOCKET", help="The milter's socket, if it is not the one in the settings.")
@setup.postfix_config
@setup.dovecot_config
@options.db
@options.config
def doctor(
    postfix_config: str | None, dovecot_config: str | None, config: str | None, **overrides: Any
) -> None:
    """Check the installation, and say how to fix each fault.

    It checks the settings, permissions, training, services, Postfix and Dovecot, and passes test messages
    through the running milter. Nothing is changed or delivered. Run it as root. The exit status is 1 after
    a fault.
    """
    error_count = 0
    for level, text, remedy in run_checks(config, overrides, postfix_config, dovecot_config):
        error_count += level == "FAULT"
        terminal.print_paragraph(text, f"{level:8}", fg=_LEVEL_COLORS[level])
        if remedy:
            terminal.print_paragraph(remedy, f"{'':8}Cure: ")
    click.echo(f"\nFaults: {error_count or 'none'}.")
    sys.exit(bool(error_count))
