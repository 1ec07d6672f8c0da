"""Writes an evaluation as an HTML page. Charts that show a single model show the first one."""

import math
import time
from pathlib import Path

import numpy as np

from milter_nb.evaluation import metrics, wording
from milter_nb.evaluation.replay import FeatureContribution
from milter_nb.evaluation.results import Evaluation
from milter_nb.probability import logit
from milter_nb.report.html import (
    Chart,
    render_card,
    render_chart_card,
    render_table_card,
    render_tag,
    write_page,
)
from milter_nb.report.svg import Axis, Plot, make_linear_axis, make_log_axis

_FEATURES_PER_CLASS = 15
_BAR_COUNT = 56
_MAX_GROUPS, _MIN_GROUP_SIZE = 16, 50


def write_report(path: Path, evaluation: Evaluation) -> None:
    results = evaluation.results
    configured, ranking, *comparisons = wording.format_accuracy(results)
    model, replay = next(iter(evaluation.replays.items()))
    parts = [
        render_table_card(configured),
        render_table_card(ranking),
        *map(render_chart_card, build_charts(evaluation)),
        *map(render_table_card, comparisons),
        _render_contributions(
            f"Strongest towards spam under {model}",
            "spam",
            [item for item in replay.contributions[::-1] if item.weight > 0],
        ),
        _render_contributions(
            f"Strongest towards ham under {model}",
            "ham",
            [item for item in replay.contributions if item.weight < 0],
        ),
        render_table_card(wording.format_mislabeled(results), "wide quoted"),
    ]
    caution = "This page quotes private mail: take care in sharing it."
    write_page(path, "milter-nb on your mail", wording.format_introduction(results), parts, caution)


def _render_contributions(title: str, label: str, contributions: list[FeatureContribution]) -> str:
    rows = "".join(
        f"<tr>{render_tag('td', wording.truncate_text(field))}"
        f"{render_tag('td', wording.truncate_text(feature))}"
        f"<td>{weight:+.2f}</td>"
        f'<td><div class="{label}" style="width:{weight / contributions[0].weight:.0%}"></div></td></tr>'
        for field, feature, weight in contributions[:_FEATURES_PER_CLASS]
    )
    table = f"<table><tr><th>Field</th><th>Feature</th><th>Weight</th><th></th></tr>{rows}</table>"
    note = "What each adds to a score, on average. Rare features, 4-grams and structural pairs are omitted."
    return render_card(title, table, note, "pulls quoted")


def build_charts(evaluation: Evaluation) -> list[Chart]:
    return [
        draw(evaluation)
        for draw in (_plot_histogram, _plot_roc_curve, _plot_calibration, _plot_errors_over_time)
    ]


def _plot_histogram(evaluation: Evaluation) -> Chart:
    model, replay = next(iter(evaluation.replays.items()))
    threshold = logit(evaluation.results.spam_threshold)
    low, high = np.quantile(replay.scores, [0.005, 0.995])
    x_axis = make_linear_axis(
        "Score: the log odds of spam", min(low, threshold - 1), max(high, threshold + 1)
    )
    edges, scores = (
        np.linspace(x_axis.low, x_axis.high, _BAR_COUNT + 1),
        replay.scores.clip(x_axis.low, x_axis.high),
    )
    classes = {"ham": ~evaluation.is_spam, "spam": evaluation.is_spam}
    counts = {label: np.histogram(scores[members], edges)[0] for label, members in classes.items()}
    y_axis = make_log_axis("Messages", 0.6, max(1.5 * np.max([*counts.values()]), 10))
    plot = Plot(x_axis, y_axis)
    for label, heights in counts.items():
        for index in np.flatnonzero(heights):
            plot.draw_bar(label, edges[index], edges[index + 1], heights[index])
    plot.draw_line("guide", [(threshold, y_axis.low), (threshold, y_axis.high)])
    note = "Mail to the right of the dashed line is flagged. The outermost bars include all beyond them."
    return Chart(f"Scores under {model}", {label: label for label in classes}, plot, note)


def _plot_roc_curve(evaluation: Evaluation) -> Chart:
    is_spam = evaluation.is_spam
    # A log scale cannot show zero, so each axis starts at half a message.
    plot = Plot(
        make_log_axis("Ham flagged", 50 / (~is_spam).sum(), 100, "%"),
        make_log_axis("Spam missed", 50 / is_spam.sum(), 100, "%"),
    )
    for model, replay in reversed(evaluation.replays.items()):
        flagged, missed = metrics.compute_roc_curve(is_spam, replay.scores)
        plot.draw_line(model, zip(100 * flagged, 100 * missed, strict=True))
        model_metrics = evaluation.results.models[model]
        plot.draw_dot(model, 100 * model_metrics.ham_flagged.rate, 100 * model_metrics.spam_missed.rate, 5)
    note = (
        "Every possible threshold; a dot marks the present one. Lower left is better, and the edge is zero."
    )
    return Chart("ROC curve", {model: model for model in evaluation.replays}, plot, note)


def _plot_calibration(evaluation: Evaluation) -> Chart:
    plot = Plot(
        make_linear_axis("Probability given", 0, 100, "%"),
        make_linear_axis("Share that was spam", 0, 100, "%"),
    )
    plot.draw_line("guide", [(0, 0), (100, 100)])
    for model, replay in reversed(evaluation.replays.items()):
        for calibration_bin in metrics.compute_calibration_bins(evaluation.is_spam, replay.probabilities):
            radius = 2 + 1.6 * math.log10(calibration_bin.messages)
            plot.draw_dot(model, 100 * calibration_bin.probability, 100 * calibration_bin.spam_rate, radius)
    note = "True probabilities lie on the diagonal. A small dot holds few messages, and deviates by chance."
    return Chart("Calibration", {model: model for model in evaluation.replays}, plot, note)


def _plot_errors_over_time(evaluation: Evaluation) -> Chart:
    model, replay = next(iter(evaluation.replays.items()))
    is_spam, total = evaluation.is_spam, len(evaluation.is_spam)
    series = {}
    for label, members in (("ham", np.flatnonzero(~is_spam)), ("spam", np.flatnonzero(is_spam))):
        groups = np.array_split(members, min(max(len(members) // _MIN_GROUP_SIZE, 2), _MAX_GROUPS))
        series[label] = [
            (group.mean(), 100 * (replay.flagged[group] != is_spam[group]).mean()) for group in groups
        ]
    dates = {
        float(index): _format_date(evaluation.received_at[index])
        for index in (total * np.arange(1, 8, 2) // 8)
    }
    max_rate = max(1, *(rate for points in series.values() for _, rate in points))
    plot = Plot(Axis("Arrival", 0, total, dates), make_linear_axis("Share of the class", 0, max_rate, "%"))
    for label, points in series.items():
        plot.draw_line(label, points)
        for point in points:
            plot.draw_dot(label, *point)
    note = "Each point is an equal part of its class. The axis is spaced by messages, not by days."
    return Chart(f"Errors over time under {model}", {"ham": "ham flagged", "spam": "spam missed"}, plot, note)


def _format_date(received_at: int) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(received_at)) if received_at else "undated"
