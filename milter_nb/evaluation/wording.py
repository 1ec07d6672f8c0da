"""Formats evaluation results as sentences and tables, for both the terminal and the HTML page."""

import math

from milter_nb.escaping import escape_unprintable
from milter_nb.evaluation.metrics import Rate
from milter_nb.evaluation.other_filters import FilterComparison
from milter_nb.evaluation.results import EvaluationResults
from milter_nb.report.html import Section

_MAX_TEXT_LENGTH = 80
_RULE_OF_THREE = 3  # No errors in n trials puts the rate below 3/n, with 95% confidence.


def format_introduction(results: EvaluationResults) -> str:
    metrics = next(iter(results.models.values()))
    method = f"replayed in time order, in {results.rounds} batches"
    if results.folds:
        method = f"in {results.folds} folds. Folds learn from the future, so expect more errors in production"
    sentences = [
        f"{results.spam:,} spam and {results.ham:,} ham, {method}.",
        f"{metrics.spam_missed.of:,} spam and {metrics.ham_flagged.of:,} ham were scored unseen.",
    ]
    excluded = {
        "repeated": results.duplicates,
        "given as both spam and ham": len(results.disputed),
        "with the GTUBE test string": results.gtube,
        "with no date": results.undated,
    }
    if reasons := [f"{count:,} {reason}" for reason, count in excluded.items() if count]:
        sentences.append(f"Left out: {', '.join(reasons)}.")
    if results.min_lessons_lowered:
        sentences.append(
            "With so few lessons nothing would be flagged, so min_lessons was lowered to "
            f"{results.min_lessons} for {', '.join(results.lowered_for)}."
        )
    if results.unconfirmed:
        sentences.append(
            f"As in production, {results.unconfirmed:,} unread or recent messages were not learned."
        )
    if results.unconfirmed_learned:
        sentences.append(
            "Unread or recent mail was learned because there was too little other mail. "
            "The trainer would not do so."
        )
    return " ".join(sentences)


def format_accuracy(results: EvaluationResults) -> list[Section]:
    return [
        _format_error_rates(results),
        _format_ranking(results),
        _format_target_thresholds(results),
        *map(_format_comparison, results.other_filters),
    ]


def format_mislabeled(results: EvaluationResults) -> Section:
    rows = [
        [
            message.label,
            f"{message.score:+.1f}",
            truncate_text(message.sender),
            truncate_text(message.subject),
            escape_unprintable(message.source),
        ]
        for message in results.mislabelled
    ]
    note = f"Furthest from their labels under {next(iter(results.models))}. Move any that are misfiled."
    return Section(
        "Likeliest mislabelled",
        [["Filed as", "Score", "From", "Subject", "Source"], *rows] if rows else [],
        note if rows else "None: every message scored on its label's side.",
    )


def truncate_text(text: str) -> str:
    """Return untrusted `text` as one truncated line, with control characters escaped."""
    text = " ".join(text.split())
    return escape_unprintable(text if len(text) <= _MAX_TEXT_LENGTH else text[: _MAX_TEXT_LENGTH - 3] + "...")


def format_percent(fraction: float) -> str:
    return f"{100 * fraction:.{2 if fraction < 0.1 else 1}f}"


def _format_error_rates(results: EvaluationResults) -> Section:
    rows = [
        [model, *map(_format_rate, (metrics.ham_flagged, metrics.spam_missed, metrics.unsure))]
        for model, metrics in results.models.items()
    ]
    return Section(
        f"At spam_threshold = {results.spam_threshold}",
        [["Model", "Ham flagged", "Spam missed", "Unsure"], *rows],
        "Brackets hold 95% confidence intervals. Unsure spam is not flagged, so it counts as missed. "
        "Flagged ham is a false positive.",
    )


def _format_ranking(results: EvaluationResults) -> Section:
    rows = [
        [model, f"{metrics.one_minus_roca_percent:.4f}", f"{metrics.calibration_error:.4f}"]
        for model, metrics in results.models.items()
    ]
    return Section(
        "At any threshold",
        [["Model", "(1-ROCA)%", "Calibration error"], *rows],
        "(1-ROCA)% is how often a ham outscores a spam. Lower is better for both.",
    )


def _format_target_thresholds(results: EvaluationResults) -> Section:
    rows = [
        [model, str(setting or "none is high enough"), *map(_format_rate, error_rates if setting else ())]
        for model, metrics in results.models.items()
        for setting, _, error_rates in [metrics.at_wanted_rate]
    ]
    note = "Each threshold was chosen on this same mail, so later mail may do worse."
    ham = next(iter(results.models.values())).ham_flagged.of
    if results.wanted_rate and ham < (needed := math.ceil(_RULE_OF_THREE / results.wanted_rate)):
        note += f" Confirming so low a rate takes at least {needed:,} scored ham."
    return Section(
        f"To flag at most {100 * results.wanted_rate:g}% of ham",
        [["Model", "spam_threshold", "Ham flagged", "Spam missed"], *rows],
        note,
    )


def _format_comparison(comparison: FilterComparison) -> Section:
    ham, spam = (rate.of for rate in comparison.theirs)
    rows = [
        [
            name,
            *(
                f"{rate.messages:,} = {_format_rate(rate)}" if rate.of else "none to judge"
                for rate in error_rates
            ),
        ]
        for name, error_rates in ({comparison.name: comparison.theirs} | comparison.ours).items()
    ]
    note = "Where it misfiled a message and nobody moved it, the label is wrong in its favor."
    if comparison.marks_only_spam:
        note += " It marks only spam here, so unmarked mail between its first and last mark counts as passed."
    return Section(
        f"Beside {comparison.name}, on the same {spam:,} spam and {ham:,} ham",
        [["Filter", "Ham flagged", "Spam missed"], *rows],
        note,
    )


def _format_rate(rate: Rate) -> str:
    return f"{format_percent(rate.rate)}% ({format_percent(rate.low)}-{format_percent(rate.high)})"
