"""Serves the counters as Prometheus metrics, in a separate process."""

import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from http.server import ThreadingHTTPServer
from itertools import accumulate
from pathlib import Path

from prometheus_client import CollectorRegistry, Metric, MetricsHandler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from milter_nb.config import Settings
from milter_nb.errors import StoreError
from milter_nb.server.shared_counters import LATENCY_BOUNDS, SharedCounters
from milter_nb.stats.bursts import read_hijacked_logins
from milter_nb.stats.daily import UNSCORED, VERDICTS, read_totals
from milter_nb.store.model_file import read_summary


class _CounterCollector(Collector):
    def __init__(self, counters: SharedCounters, settings: Settings) -> None:
        self._counters, self._settings = counters, settings

    def collect(self) -> Iterator[Metric]:
        outcomes, buckets, seconds = self._counters.compute_totals()
        verdicts = CounterMetricFamily("milter_nb_messages", "Messages, by verdict.", labels=["verdict"])
        unscored = CounterMetricFamily(
            "milter_nb_unscored", "Unscored messages, by reason.", labels=["reason"]
        )
        for name in VERDICTS:
            verdicts.add_metric([name], outcomes[name])
        for name in UNSCORED:
            unscored.add_metric([name], outcomes[name])
        verdicts.add_metric(["unscored"], sum(outcomes[name] for name in UNSCORED))
        yield from (verdicts, unscored)
        moves = read_totals(self._settings)
        for name, help_text, count in (
            ("rescued", "Flagged messages that users moved out of Junk.", moves["rescued"]),
            ("junked", "Unflagged messages that users moved into Junk.", moves["junked"]),
            ("outgoing", "Messages from logged-in users.", outcomes["sent_ham"] + outcomes["sent_spam"]),
            ("outgoing_spam", "Messages from logged-in users that scored as spam.", outcomes["sent_spam"]),
        ):
            yield CounterMetricFamily(f"milter_nb_{name}", help_text, count)
        with suppress(OSError):
            login_count = sum(1 for _ in read_hijacked_logins(self._settings, time.time()))
            yield GaugeMetricFamily(
                "milter_nb_hijacked_logins", "Logins that send spam in bulk.", login_count
            )
        yield HistogramMetricFamily(
            "milter_nb_latency_seconds",
            "From the end of a message to its verdict.",
            [*zip([*map(str, LATENCY_BOUNDS), "+Inf"], accumulate(buckets), strict=True)],
            seconds,
        )
        with suppress(StoreError):
            if summary := read_summary(Path(self._settings.db)):
                example_counts = GaugeMetricFamily(
                    "milter_nb_lessons", "Lessons in the table.", labels=["label"]
                )
                example_counts.add_metric(["spam"], summary.spam)
                example_counts.add_metric(["ham"], summary.ham)
                yield example_counts
                age = time.time() - summary.published
                yield GaugeMetricFamily("milter_nb_table_age_seconds", "Since the table was fitted.", age)


class _Server(ThreadingHTTPServer):
    def handle_error(self, *_: object) -> None:
        """Log no traceback when a client disconnects."""


def serve_metrics(listener: socket.socket, counters: SharedCounters, settings: Settings) -> None:
    registry = CollectorRegistry()
    registry.register(_CounterCollector(counters, settings))
    handler = MetricsHandler.factory(registry)
    handler.timeout = 10  # type: ignore[attr-defined]
    server = _Server(("", 0), handler, bind_and_activate=False)
    server.socket = listener
    server.serve_forever()
