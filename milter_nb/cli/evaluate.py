"""The `evaluate` command."""

import json
from pathlib import Path

import click

from milter_nb.cli import options, terminal
from milter_nb.config import MODELS, load_settings
from milter_nb.errors import MilterNbError
lazy from milter_nb.cli.train import open_observer
lazy from milter_nb.evaluation import results, wording
lazy from milter_nb.evaluation.corpus import read_corpus
lazy from milter_nb.evaluation.page import write_report
lazy from milter_nb.evaluation.results import EvaluationResults
lazy from milter_nb.training.run import TrainingRequest, build_tasks

_INDENT = " " * 16


@click.command(cls=options.MultiPathCommand)
@options.spam
@options.ham
@click.option(
    "--since", type=options.TimestampType(), help="Only mail that has arrived since then, such as 2026-03-31."
)
@click.option(
    "--model", "models", multiple=True, type=click.Choice(MODELS), help="May be repeated.  [default: all]"
)
@click.option("--folds", type=click.IntRange(2, 100), metavar="N", help="Cross-validate, and ignore dates.")
@click.option(
    "--false-positives",
    default=0.1,
    show_default=True,
    metavar="PERCENT",
    help="Find the threshold that flags at most this much of the ham.",
)
@click.option("--report", type=options.PATH, metavar="FILE.html", help="Also write a page with charts.")
@options.as_json
@options.config
def evaluate(
    spam: tuple[str, ...],
    ham: tuple[str, ...],
    since: float | None,
    models: tuple[str, ...],
    folds: int | None,
    false_positives: float,
    report: str | None,
    as_json: bool,
    config: str | None,
) -> None:
    """Measure each model's error rates on your mail.

    With no paths, it reads the same mail as the nightly training: the folders in the settings, and the users'
    mailboxes.

    The mail is replayed in time order, under your settings: each batch is scored with what was learned
    before it, and then learned. The database is neither read nor changed. If another filter has run at this
    site, its error rates are shown too.
    """
    settings = load_settings(config)
    scan = not (spam or ham)
    spam, ham = spam or settings.spam, ham or settings.ham
    if not ((spam or (scan and settings.scan_junk)) and (ham or (scan and settings.scan_inbox))):
        raise click.UsageError("give both --spam and --ham, or neither and set scan_inbox and scan_junk.")
    options.check_stdin(*spam, *ham)
    if not 0 <= false_positives < 100:
        raise click.UsageError("--false-positives is a percentage, from 0 to below 100.")
    if report is not None:
        options.check_html_path(Path(report), "--report")

    failures: list[MilterNbError] = []
    tasks = build_tasks(TrainingRequest(spam, ham, scan=scan), settings, set(), failures)
    for failure in failures:
        terminal.print_warning(f"Warning: {failure}")
    request = results.EvaluationRequest(
        [*dict.fromkeys(models or MODELS)], folds, false_positives / 100, bool(report)
    )
    with open_observer() as observer:
        corpus = read_corpus(tasks, since, settings, observer)
        for source in () if scan else corpus.disputed:  # Users may label a message differently.
            observer.warn(f"{source}: given as both spam and ham, so left out. Remove one copy.")
        evaluation = results.run_evaluation(corpus, request, settings, observer)
    if report:  # Before printing, because quitting a pager terminates the command.
        write_report(Path(report), evaluation)
    if as_json:
        click.echo(json.dumps(results.convert_to_dicts(evaluation.results)))
    else:
        _print_results(evaluation.results)


def _print_results(findings: EvaluationResults) -> None:
    terminal.print_paragraph(wording.format_introduction(findings))
    for title, rows, note in wording.format_accuracy(findings):
        terminal.print_paragraph()
        terminal.print_paragraph(title, bold=True)
        terminal.print_table(rows, indent="  ")
        terminal.print_paragraph(note)
    title, _, note = wording.format_mislabeled(findings)
    terminal.print_paragraph()
    terminal.print_paragraph(title, bold=True)
    for label, score, sender, subject, source in findings.mislabelled:
        terminal.print_path(source, f"  {label:4} {score:+7.1f}  ")
        for line in f"From: {sender}", f"Subject: {subject}":
            terminal.print_paragraph(terminal.truncate_text(line, terminal.WIDTH - len(_INDENT)), _INDENT)
    terminal.print_paragraph(note)
