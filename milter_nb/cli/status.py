"""The `status` command."""

import json
import time
from pathlib import Path

import click

from milter_nb.cli import options, terminal
from milter_nb.config import DEFAULT_MODEL, load_settings
from milter_nb.probability import logit
lazy from milter_nb.doctor.readiness import assess_readiness
lazy from milter_nb.store.model_file import read_summary

_SUFFICIENT_SPAM_COUNT = 1000


@click.command()
@options.as_json
@options.db
@options.config
def status(as_json: bool, config: str | None, db: str | None) -> None:
    """Show what is learned."""
    settings = load_settings(config, db=db)
    summary = read_summary(Path(settings.db))
    spam, ham = (summary.spam, summary.ham) if summary else (0, 0)
    model = summary.model if summary else settings.model or DEFAULT_MODEL
    spam_needed, ham_needed = settings.count_missing_examples(model, spam, ham)
    user_count = summary.users if summary else 0
    trained_at = time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(summary.published)) if summary else None
    score_quantiles = summary.parameters.get("outlook", {}) if summary else {}
    flagged = {
        name: _compute_flagged_rate(scores, settings.spam_threshold)
        for name, scores in score_quantiles.items()
    }
    excluded_count = summary.parameters.get("left_out", 0) if summary else 0
    readiness = assess_readiness(settings, summary)
    if as_json:
        counts = {"spam": spam, "ham": ham, "spam_needed": spam_needed, "ham_needed": ham_needed}
        expected = {f"expected_{name}_flagged": flagged.get(name) for name in ("spam", "ham")}
        rest = {"left_out": excluded_count, "model": model, "users": user_count, "trained": trained_at}
        evidence = {
            "flagging": readiness.flagging,
            "deliveries": readiness.route.delivery_count,
            "uses_tls": readiness.uses_tls,
            "uses_client_names": readiness.uses_client_names,
            "gateway": readiness.has_gateway,
        }
        click.echo(json.dumps(counts | rest | expected | evidence))
        return
    terminal.print_paragraph(settings.db, "Database: ")
    terminal.print_paragraph(model, "Model:    ")
    terminal.print_paragraph(f"{spam} spam, {ham} ham, from {user_count} users", "Lessons:  ")
    if excluded_count:
        terminal.print_paragraph(
            f"{excluded_count} of them look wrong. `milter-nb lessons` shows which.", "Left out: "
        )
    terminal.print_paragraph(trained_at or "never", "Trained:  ")
    if readiness.description:
        terminal.print_paragraph(readiness.description)
    elif len(flagged) == 2:
        terminal.print_paragraph(
            _format_expected_accuracy(flagged["spam"], flagged["ham"], spam), "Expect:   "
        )
    for finding in readiness.findings:
        terminal.print_paragraph(f"{finding.text} {finding.remedy}".strip(), "Evidence: ")


def _compute_flagged_rate(scores: list[float], probability: float) -> float:
    """Return the fraction of the log-odds `scores` that reach the threshold `probability`."""
    return sum(score >= logit(probability) for score in scores) / len(scores)


def _format_expected_accuracy(detection_rate: float, false_positive_rate: float, spam_count: int) -> str:
    false_positives = f"about {round(1000 * false_positive_rate)} in 1,000" if false_positive_rate else "none"
    advice = " More spam lessons will catch more." if spam_count < _SUFFICIENT_SPAM_COUNT else ""
    return (
        f"It should catch about {min(round(100 * detection_rate), 99)} of 100 spams from new senders. "
        f"Of your legitimate mail, tested as if its senders were new, it flagged {false_positives}. "
        f"It does better with senders that it knows.{advice}"
    )
