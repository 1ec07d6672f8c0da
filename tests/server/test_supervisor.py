"""Starting, reloading and stopping."""

import os
import signal
import socket
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from milter_nb.errors import ServerError
from milter_nb.milter.client import build_commands
from milter_nb.samples import generate_sample_mail
from milter_nb.server.address import open_listener, request_headers
from tests.support.mta import begin_message, encode_unfinished_message, finish_message
from tests.support.waiting import find_free_port, wait_until

[SPAM] = generate_sample_mail(True, 1, seed=1)


def test_a_dead_worker_is_replaced(trained):
    with trained.run_milter("--workers", 3) as milter:
        first = milter.list_children()
        for worker in first:
            os.kill(worker, signal.SIGKILL)
        wait_until(lambda: len(set(milter.list_children()) - set(first)) == 3)
        assert milter.tag_message(SPAM)["X-Spam-Flag"] == "YES"


def test_sigterm_finishes_the_message_in_progress(trained):
    with trained.run_milter("--workers", 1) as milter, milter.connect() as busy, milter.connect() as idle:
        begin_message(busy, SPAM)
        milter.process.terminate()
        assert idle.recv(1) == b""
        assert not (trained.root / "milter.sock").exists()
        assert finish_message(busy)["X-Spam-Flag"] == "YES"
        assert milter.process.wait(10) == 0


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGUSR1], ids=["stopping", "retiring"])
def test_a_worker_that_shuts_down_serves_the_pending_connections(trained, signal_number):
    with trained.run_milter("--workers", 1) as milter, milter.connect() as early:
        begin_message(early, SPAM)
        [worker] = milter.list_children()
        os.kill(worker, signal.SIGSTOP)
        wait_until(lambda: "(stopped)" in Path(f"/proc/{worker}/status").read_text())
        os.kill(worker, signal_number)
        with milter.connect() as one, milter.connect() as two:
            for connection in one, two:
                connection.sendall(encode_unfinished_message(SPAM))
            os.kill(worker, signal.SIGCONT)
            assert [finish_message(connection)["X-Spam-Flag"] for connection in (one, two, early)] == [
                "YES"
            ] * 3


def test_a_stale_socket_is_replaced_and_a_live_one_is_not(trained):
    with trained.run_milter() as milter:
        second = trained.run("serve", "--listen", milter.address, status=1)
        assert "Stop the program that listens there" in second.stderr
        with milter.connect() as connection:
            begin_message(connection, SPAM)
            assert finish_message(connection)["X-Spam-Flag"] == "YES"
            milter.process.kill()
            assert connection.recv(1) == b""  # No worker outlives its parent.
    assert stat.S_IMODE((trained.root / "milter.sock").stat().st_mode) == 0o660
    with trained.run_milter() as milter:
        assert milter.tag_message(SPAM)["X-Spam-Flag"] == "YES"


def test_sighup_reloads_and_open_sessions_survive(trained):
    with trained.run_milter() as milter, milter.connect() as old:
        begin_message(old, SPAM)
        first = set(milter.list_children())
        for invalid_settings in (
            {"workers": 0},
            {"workers": 1, "nameservers": ["x"]},
            {"nameservers": [], "owner_map": "/"},
        ):
            assert milter.reload(trained, **invalid_settings).startswith(
                "warning: the old settings stay in use"
            )
        assert set(milter.list_children()) == first

        trained.configure(owner_map="/dev/null", header_prefix="X-NB-", socket_group="other")
        assert milter.reload(trained) == "reloaded; socket_group will change at the next restart"
        wait_until(lambda: milter.tag_message(SPAM).get("X-NB-Flag") == "YES")
        assert finish_message(old)["X-Spam-Flag"] == "YES"
        old.close()
        wait_until(lambda: len(milter.list_children()) == 1 and not first & set(milter.list_children()))
        assert "ended with" not in milter.read_log()


def test_no_message_is_dropped_by_reloads(trained):
    with trained.run_milter() as milter, ThreadPoolExecutor(4) as pool:
        reloading = pool.submit(lambda: [milter.reload(trained) for _ in range(10)])
        while not reloading.done():
            assert all(
                headers["X-Spam-Flag"] == "YES" for headers in pool.map(milter.tag_message, [SPAM] * 30)
            )
        assert reloading.result() == ["reloaded"] * 10
        assert "warning" not in milter.read_log()


@pytest.mark.parametrize("is_abstract", [False, True])
def test_systemd_is_notified_of_readiness_watchdog_and_stopping(site, is_abstract):
    name = f"{'@' * is_abstract}{site.root}/notify"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(name.replace("@", "\0"))
        systemd.settimeout(30)
        with site.run_milter(env=os.environ | {"NOTIFY_SOCKET": name}):
            assert [systemd.recv(99), systemd.recv(99)] == [b"READY=1", b"WATCHDOG=1"]
        assert set(iter(lambda: systemd.recv(99), b"STOPPING=1")) <= {b"WATCHDOG=1"}


def test_a_full_log_pipe_blocks_no_mail(trained):
    command = trained.build_command("milter-nb", "serve", "--listen", f"unix:{trained.root}/milter.sock")
    with subprocess.Popen(command, stderr=subprocess.PIPE, pipesize=4096) as process:
        try:
            assert process.stderr.readline().startswith(b"listening on")
            for _ in range(200):
                assert request_headers(command[3], build_commands(SPAM))["X-Spam-Flag"] == "YES"
        finally:
            process.terminate()


@pytest.mark.parametrize(
    ("address", "group", "expected_error"),
    [
        ("unix:{}/missing/socket", None, "Create its directory"),
        ("unix:{}/" + "x" * 200, None, "too long"),
        ("unix:{}/file", None, "choose another address"),
        ("unix:{}/socket", "no-such-group", "Check socket_group"),
        ("inet:127.0.0.1:70000", None, "No such port"),
        ("inet:..:1", None, "Check the address"),
    ],
)
def test_an_invalid_address_is_reported_and_no_file_is_modified(tmp_path, address, group, expected_error):
    (tmp_path / "file").write_text("kept")
    with pytest.raises(ServerError, match=expected_error), open_listener(address.format(tmp_path), group):
        pass
    assert [file.read_text() for file in tmp_path.iterdir()] == ["kept"]


def test_a_port_in_use_is_not_shared():
    address = f"inet:127.0.0.1:{find_free_port()}"
    with (
        open_listener(address, None),
        pytest.raises(ServerError, match="in use"),
        open_listener(address, None),
    ):
        pass


def test_connecting_to_a_stopped_milter_reports_the_remedy(tmp_path):
    with pytest.raises(ServerError, match="Start `milter-nb serve`"):
        request_headers(f"unix:{tmp_path}/socket", [])
