"""The `milter-nb` command. Subcommands import lazily, so that each loads only what it needs."""

from typing import Any

import click

from milter_nb import __version__
from milter_nb.cli import inspect, options, status
from milter_nb.cli.backup import backup, restore
from milter_nb.cli.demo import demo
from milter_nb.cli.doctor import doctor
from milter_nb.cli.evaluate import evaluate
from milter_nb.cli.lessons import lessons
from milter_nb.cli.relay import relay
from milter_nb.cli.report import report
from milter_nb.cli.setup import setup
from milter_nb.config import load_settings
lazy from milter_nb.server import supervisor


@click.group("milter-nb", context_settings=options.CONTEXT_SETTINGS)
@click.version_option(__version__)
def milter_nb() -> None:
    """A statistical spam filter for Postfix. Teach it with milter-nb-train."""


@milter_nb.command()
@click.option("--listen", metavar="SOCKET", help="unix:PATH or inet:HOST:PORT, as in smtpd_milters.")
@click.option("--workers", type=click.IntRange(1, 256), metavar="N", help="Worker processes.  [default: 2]")
@click.option("--dkim/--no-dkim", default=None, help="Verify DKIM signatures, as evidence.  [default: on]")
@options.db
@options.config
def serve(config: str | None, **overrides: Any) -> None:
    """Run the milter.

    It only adds headers: mail is never rejected, deferred or changed. SIGHUP reloads the settings,
    and SIGTERM stops it once the messages in progress are done.
    """
    load_settings(config, **overrides)  # Refuse a bad setting before the slow imports.
    supervisor.serve(lambda: load_settings(config, **overrides))


for command in (inspect.score, inspect.explain, inspect.features, status.status, evaluate, demo):
    milter_nb.add_command(command)
for command in (backup, restore, lessons, report, setup, doctor, relay):
    milter_nb.add_command(command)
