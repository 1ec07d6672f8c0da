"""The `report` command."""

import json
from datetime import date
from pathlib import Path

import click

from milter_nb.cli import options, terminal
from milter_nb.config import load_settings
lazy from milter_nb.report import wording
lazy from milter_nb.report.figures import Report, make_report
lazy from milter_nb.report.page import write_report


@click.command()
@click.option(
    "--days", default=14, type=click.IntRange(1, 3660), metavar="N", show_default=True, help="Up to today."
)
@click.option("--html", type=options.PATH, metavar="FILE", help="Write a page with charts instead.")
@options.as_json
@options.db
@options.config
def report(days: int, html: str | None, as_json: bool, config: str | None, db: str | None) -> None:
    """Show how the filter has done on delivered mail.

    It counts this host's verdicts and its users' corrections by day, and names any login that has
    suddenly sent spam.
    """
    settings = load_settings(config, db=db)
    if html is not None:
        options.check_html_path(Path(html), "--html")
    if not Path(settings.db).exists():
        terminal.print_warning(f"There is no database in {settings.db}. Name another with --db.")
    result = make_report(settings, days, date.today())
    if html:
        write_report(Path(html), result)
    if as_json:
        document = {
            "days": [{"day": day} | counts._asdict() for day, counts in result.days.items()],
            "total": result.total._asdict(),
            "suspect_logins": [suspect._asdict() for suspect in result.suspect_logins],
        }
        print(json.dumps(document, default=str))
    elif html:
        terminal.print_paragraph(f"Wrote {html}")
    else:
        _print_report(result)


def _print_report(result: Report) -> None:
    if any(result.total):
        rows = [wording.format_row(*item) for item in (*result.days.items(), ("Total", result.total))]
        terminal.print_table([wording.HEADINGS, *rows], "<>>>>>>>>")
        terminal.print_paragraph()
        terminal.print_paragraph(wording.LEGEND)
        terminal.print_paragraph()
    terminal.print_paragraph(wording.format_summary(result))
    if result.suspect_logins:
        terminal.print_paragraph()
        for suspect in result.suspect_logins:
            terminal.print_paragraph(wording.format_alert(suspect), "Warning: ", fg="red")
        terminal.print_paragraph(wording.REMEDY, "Cure:    ")
