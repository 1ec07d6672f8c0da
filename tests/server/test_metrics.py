"""The Prometheus endpoint."""

import os
import signal
import time
from contextlib import closing
from http.client import HTTPConnection

from prometheus_client.parser import text_string_to_metric_families

from milter_nb.milter.client import build_commands
from milter_nb.samples import generate_sample_mail
from milter_nb.server.address import request_headers
from milter_nb.stats.daily import record_moves
from tests.support.waiting import find_free_port, wait_until

[SPAM], [HAM] = generate_sample_mail(True, 1, seed=1), generate_sample_mail(False, 1, seed=1)


def scrape_metrics(port):
    with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    return {
        " ".join([sample.name.removeprefix("milter_nb_"), *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


def test_counters_survive_worker_restarts_and_follow_a_reload(trained):
    port = find_free_port()
    trained.configure(metrics_listen=f"127.0.0.1:{port}")
    with trained.run_milter() as milter:
        for raw in SPAM, SPAM, HAM:
            milter.tag_message(raw)
        for child in milter.list_children():
            os.kill(child, signal.SIGKILL)
        wait_until(lambda: milter.read_log().count("ended with status") == 3)
        milter.tag_message(SPAM)
        metrics = scrape_metrics(port)
        assert [metrics[f"messages_total {name}"] for name in ("spam", "ham", "unscored")] == [3, 1, 0]
        assert metrics["latency_seconds_count"] == metrics["latency_seconds_bucket +Inf"] == 4
        assert metrics["latency_seconds_sum"] > 0
        assert metrics["lessons spam"] == metrics["lessons ham"] == 200
        assert metrics["table_age_seconds"] > 0

        milter.reload(trained, db=trained.root / "absent")
        wait_until(lambda: "X-Spam-Score" not in milter.tag_message(HAM))
        metrics = scrape_metrics(port)
        assert metrics["messages_total unscored"] == metrics["unscored_total untrained"] == 1
        assert "lessons spam" not in metrics


def test_daily_counts_survive_a_restart_and_expose_no_login(trained):
    port, login = find_free_port(), (ord("D"), b"M{auth_authen}\0carol\0")
    trained.configure(metrics_listen=f"127.0.0.1:{port}")
    record_moves(trained.settings, [(time.time(), is_spam) for is_spam in (False, True, True)])
    for run_count in 1, 2:
        with trained.run_milter() as milter:
            milter.tag_message(SPAM)
            for raw in SPAM, HAM:
                commands = build_commands(raw)
                assert request_headers(milter.address, [*commands[:2], login, *commands[2:]]) == {}
            metrics = scrape_metrics(port)
        counts = [metrics[f"{name}_total"] for name in ("outgoing", "outgoing_spam", "rescued", "junked")]
        assert [metrics["messages_total spam"], *counts] == [run_count, 2 * run_count, run_count, 1, 2]
        assert "carol" not in str(metrics)


def test_there_is_no_exporter_by_default(site):
    with site.run_milter("--workers", 1) as milter:
        assert len(milter.list_children()) == 1
