"""A milter that cannot serve exits, no file in the live directory can stall it, and `doctor` sees errors."""

import fcntl
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from milter_nb.doctor import live
from milter_nb.errors import ServerError, StoreError
from milter_nb.milter import codec
from milter_nb.milter.client import build_commands
from milter_nb.server.address import request_headers
from milter_nb.stats.daily import read_totals
from tests.server.patching import build_patched_environment
from tests.support.messages import KIM, build_message
from tests.support.waiting import find_free_port, wait_until

BOB = "bob@example.net"
MESSAGE_ID = "<1234.abc@example.org>"


def send_outgoing(milter, is_spam=False):
    commands = build_commands(build_message(KIM, f"Message-ID: {MESSAGE_ID}", spam=is_spam), BOB.encode())
    commands[2:3] = [
        (codec.MACROS, b"M{auth_authen}\0%s\0" % KIM.encode()),
        (codec.MAIL, b"<%s>\0" % KIM.encode()),
    ]
    assert request_headers(milter.address, commands) == {}


def get_reply_status(milter):
    return milter.tag_message(build_message(BOB, f"In-Reply-To: {MESSAGE_ID}"), KIM.encode())["X-Spam-Status"]


def get_errors(check, site):
    return [finding.text for finding in check(site.settings) if finding.level == "FAULT"]


@pytest.mark.parametrize(
    ("code", "expected_cause"),
    [
        ("patch(select, 'epoll', lambda: select.MISSING)", "has no attribute 'MISSING'"),
        ("patch(select, 'epoll', lambda: os.kill(os.getpid(), 11))", "Segmentation fault"),
        (
            "def fork(): raise OSError(12, 'No memory')\npatch(os, 'fork', fork)",
            "cannot start a process: No memory",
        ),
        (
            "from milter_nb.server import supervisor\n"
            "patch(supervisor, '_START_TIMEOUT_SECONDS', 0.1)\n"
            "patch(select, 'epoll', lambda: time.sleep(600))",
            "is stuck",
        ),
    ],
    ids=["exception", "signal", "fork", "hang"],
)
def test_workers_that_cannot_start_stop_the_milter_before_it_reports_readiness(trained, code, expected_cause):
    socket_path = trained.root / "milter.sock"
    result = subprocess.run(
        trained.build_command("milter-nb", "serve", "--listen", f"unix:{socket_path}"),
        env=build_patched_environment(trained, code),
        capture_output=True,
        text=True,
        timeout=180,
    )
    log = " ".join(result.stderr.split())
    assert result.returncode == 1
    assert "Error: the workers cannot serve" in log
    assert expected_cause in log
    assert "listening on" not in log
    assert "Traceback" not in log
    assert not socket_path.exists()


def test_patching_a_missing_name_stops_the_process(site):
    environment = build_patched_environment(site, "patch(os, 'missing', None)")
    result = subprocess.run([sys.executable, "-c", "pass"], env=environment, capture_output=True, text=True)
    assert result.returncode == 70
    assert "has no attribute 'missing'" in result.stderr


def test_workers_that_fail_on_every_connection_stop_the_milter(trained):
    code = "from milter_nb.server.worker import Worker\npatch(Worker, '_accept_connection', lambda _: 1 / 0)"
    with trained.run_milter(env=build_patched_environment(trained, code)) as milter:
        with pytest.raises(ServerError):
            milter.tag_message(b"Subject: a\n\nb\n")
        assert milter.process.wait(30) == 1
    assert "the workers cannot serve: ZeroDivisionError" in milter.read_log()


def test_a_failing_metrics_exporter_is_reported_and_mail_is_still_scored(trained):
    trained.configure(metrics_listen=f"127.0.0.1:{find_free_port()}")
    code = "import http.server\npatch(http.server.HTTPServer, 'serve_forever', lambda _: 1 / 0)"
    with trained.run_milter(env=build_patched_environment(trained, code)) as milter:
        wait_until(lambda: "ended with status 1" in milter.read_log())
        assert milter.tag_message(build_message(BOB))["X-Spam-Flag"] == "YES"
    assert milter.read_log().count("exporter failed") == 1
    assert "exporter failed" in get_errors(live.check_recent_errors, trained)[0]


@pytest.mark.parametrize("lock", [fcntl.flock, fcntl.lockf])
@pytest.mark.parametrize("mode", [fcntl.LOCK_SH, fcntl.LOCK_EX], ids=["shared", "exclusive"])
def test_no_lock_in_the_live_directory_blocks_a_message(trained, lock, mode):
    with trained.run_milter("--workers", 1) as milter:
        send_outgoing(milter)
    with ExitStack() as stack:
        paths = [*trained.settings.live_directory.iterdir()]
        assert {path.name[:5] for path in paths} == {"login", "mail-", "corre"}
        for path in paths:
            lock(stack.enter_context(path.open("r+b")), mode)
        with trained.run_milter("--workers", 1) as milter:
            send_outgoing(milter)
            assert "reason=error" not in get_reply_status(milter)
    assert "locking protocol" not in milter.read_log()  # SQLite's error after 10 seconds of retries.
    assert read_totals(trained.settings)["sent_ham"] == 2


@pytest.mark.parametrize("suffix", ["", "-wal", "-shm"])
def test_truncating_the_correspondents_file_kills_no_worker(trained, suffix):
    with trained.run_milter("--workers", 1) as milter:
        send_outgoing(milter)
        assert "reason=reply" in get_reply_status(milter)
        workers = milter.list_children()
        os.truncate(trained.settings.live_directory / f"correspondents.sqlite{suffix}", 0)
        status = get_reply_status(milter)
        assert "reason=reply" in status if suffix == "-shm" else "reason=error" not in status
        send_outgoing(milter)
        assert milter.list_children() == workers


@pytest.mark.parametrize("size", [0, 100, 5000, None], ids=["empty", "header", "truncated", "overwritten"])
def test_doctor_fails_on_a_corrupt_correspondents_file(trained, size):
    with trained.run_milter("--workers", 1) as milter:
        send_outgoing(milter)
    assert [finding.level for finding in live.check_correspondents(trained.settings)] == ["ok"]
    with (trained.settings.live_directory / "correspondents.sqlite").open("r+b") as file:
        if size is None:
            os.pwrite(file.fileno(), b"x" * 4096, 4 * 4096)
        else:
            file.truncate(size)
    with pytest.raises(StoreError, match="Remove it"):
        get_errors(live.check_correspondents, trained)


@pytest.mark.parametrize("authserv_ids", [[], ["mx.example.org/{queue_id}"]], ids=["verified", "trusted"])
def test_doctor_fails_when_only_replies_and_signed_mail_fail(trained, authserv_ids):
    address = f"unix:{trained.root}/milter.sock"
    trained.configure(
        listen=address, dkim=True, nameservers=["127.0.0.1:9"], trusted_authserv_ids=authserv_ids
    )
    with trained.run_milter() as milter:
        send_outgoing(milter)
        assert get_errors(live.check_milter, trained) == get_errors(live.check_recent_errors, trained) == []
    code = "import sqlite3\npatch(sqlite3, 'connect', None)"
    with trained.run_milter(env=build_patched_environment(trained, code)):
        errors = get_errors(live.check_milter, trained)
    assert [error.partition(":")[0] for error in errors] == ["It fails on replies", "It fails on signed mail"]

    assert "TypeError at" in get_errors(live.check_recent_errors, trained)[0]
    os.utime(trained.settings.live_directory / "last-error", (time.time() - 90_000,) * 2)
    assert get_errors(live.check_recent_errors, trained) == []


def test_a_worker_imports_none_of_our_modules_after_the_fork(trained):
    """An upgrade replaces the files under a running milter, so a late import could mix two releases."""
    code = """
import sys
def report_import(event, arguments, parent=os.getpid()):
    if event == "exec" and os.getpid() != parent:
        os.write(2, f"imported {arguments[0].co_filename}\\n".encode())
sys.addaudithook(report_import)
os.register_at_fork(after_in_child=lambda: exec(compile("", "canary", "exec")))
"""
    address = f"unix:{trained.root}/milter.sock"
    trained.configure(listen=address, dkim=True, nameservers=["127.0.0.1:9"], allow=["example.com"])
    with trained.run_milter():
        pass  # Fills the kernel cache, so that no compiler is forked below.
    with trained.run_milter("--workers", 1, env=build_patched_environment(trained, code)) as milter:
        send_outgoing(milter, is_spam=True)
        send_outgoing(milter)
        assert "reason=reply" in get_reply_status(milter)
        assert get_errors(live.check_milter, trained) == []
        milter.tag_message(build_message("=?utf-8?q?=C3=A9?= <a@straße.example>", "Content-Type: text/html"))
    assert "imported canary" in milter.read_log()
    assert re.findall(r"imported .*/milter_nb/.*", milter.read_log()) == []
