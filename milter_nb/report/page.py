"""Writes a report as an HTML page."""

import math
from collections.abc import Callable, Mapping, Sequence
from datetime import date, timedelta
from itertools import groupby
from pathlib import Path

from milter_nb.report import wording
from milter_nb.report.figures import Counts, Report, sum_counts
from milter_nb.report.html import (
    Chart,
    Section,
    render_card,
    render_chart_card,
    render_table_card,
    render_tag,
    write_page,
)
from milter_nb.report.svg import Axis, Plot, make_linear_axis

_WIDTH = 1040
_MIN_BAR_SLOTS = 7  # Otherwise a single day's bar would fill the chart.
_MAX_LABELS = 10
_MAX_UNGROUPED_DAYS = 62  # Longer periods are grouped by week in charts, and by month in the table.
_VERDICTS = {"ham": "ham", "unsure": "unsure", "spam": "flagged", "unscored": "unscored"}
_MOVES = {"rescued": "rescued from Junk", "junked": "junked by users"}


def write_report(path: Path, report: Report) -> None:
    introduction, parts, caution = wording.EMPTY_REPORT.replace("`", ""), [], ""
    if any(report.total):
        introduction = f"From {min(report.days)} to {max(report.days)}, on this host."
        charts = [render_chart_card(chart, "wide days") for chart in _build_charts(report.days)]
        parts = [_render_totals(report.total), *charts, _render_table(report)]
    if report.suspect_logins:
        alerts = "".join(
            render_tag("div", wording.format_alert(suspect)) for suspect in report.suspect_logins
        )
        parts.insert(0, render_card("Spam from your own users", alerts, wording.REMEDY, "wide alert"))
        caution = "This page names users: take care in sharing it."
    write_page(path, "How milter-nb is doing", introduction, parts, caution)


def _render_totals(total: Counts) -> str:
    cards = (
        render_card(title, render_tag("b", f"{count:,}"), note)
        for title, count, note in (
            ("Scored", total.scored, f"{total.unscored:,} more went unscored"),
            (
                "Flagged",
                total.flagged,
                f"{wording.format_percent(total.flagged, total.scored)} of scored mail",
            ),
            ("Unsure", total.unsure, f"{wording.format_percent(total.unsure, total.scored)} of scored mail"),
            ("Rescued from Junk", total.rescued, wording.format_false_positive_rate(total)),
            ("Junked by users", total.junked, wording.format_false_negative_rate(total)),
        )
    )
    return f'<div class="wide figures">{"".join(cards)}</div>'


def _build_charts(days: Mapping[date, Counts]) -> list[Chart]:
    unit = "Day"
    if len(days) > _MAX_UNGROUPED_DAYS:
        unit, days = "Week from", _group_days(days, lambda day: day - timedelta(day.weekday()))
    verdicts = {
        day: (counts.scored - counts.flagged - counts.unsure, counts.unsure, counts.flagged, counts.unscored)
        for day, counts in days.items()
    }
    moves = {day: (counts.rescued, counts.junked) for day, counts in days.items()}
    return [
        _plot_stacked_bars("Incoming mail", _VERDICTS, unit, verdicts, "Only flagged mail goes to Junk."),
        _plot_stacked_bars(
            "Errors that users corrected", _MOVES, unit, moves, "Counted when the message was moved."
        ),
    ]


def _plot_stacked_bars(
    title: str, legend: Mapping[str, str], unit: str, bars: Mapping[date, Sequence[int]], note: str
) -> Chart:
    slot_count = max(len(bars), _MIN_BAR_SLOTS)
    step = math.ceil(slot_count / _MAX_LABELS)
    labels = {index + 0.5: f"{day.day} {day:%b}" for index, day in enumerate(bars) if index % step == 0}
    max_total = max(6, *map(sum, bars.values()))  # So that every tick is a whole number.
    plot = Plot(Axis(unit, 0, slot_count, labels), make_linear_axis("Messages", 0, max_total), _WIDTH)
    for index, (day, counts) in enumerate(bars.items()):
        base = 0
        for (style, name), count in zip(legend.items(), counts, strict=True):
            if count:
                plot.draw_bar(
                    style, index + 0.12, index + 0.88, base + count, base, f"{day}: {count:,} {name}"
                )
                base += count
    return Chart(title, legend, plot, note)


def _render_table(report: Report) -> str:
    unit, date_format, days = "day", "%Y-%m-%d", report.days
    if len(days) > _MAX_UNGROUPED_DAYS:
        unit, date_format, days = "month", "%Y-%m", _group_days(days, lambda day: day.replace(day=1))
    rows = [[unit.title(), *wording.HEADINGS[1:]], wording.format_row("Total", report.total)]
    rows += [wording.format_row(day.strftime(date_format), counts) for day, counts in reversed(days.items())]
    return render_table_card(Section(f"By {unit}", rows, wording.LEGEND), "wide counts")


def _group_days(days: Mapping[date, Counts], get_period_start: Callable[[date], date]) -> dict[date, Counts]:
    return {
        start: sum_counts(map(days.__getitem__, group)) for start, group in groupby(days, get_period_start)
    }
