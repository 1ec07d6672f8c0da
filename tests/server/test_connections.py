"""One worker's handling of connections, including slow and malformed ones."""

import re
import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from milter_nb.message import limits
from milter_nb.milter import codec
from milter_nb.milter.client import NEGOTIATION_PACKET, build_commands
from milter_nb.milter.codec import encode_packet
from milter_nb.samples import generate_sample_mail
from tests.support.mta import (
    END,
    begin_message,
    encode_commands,
    encode_macros,
    encode_unfinished_message,
    finish_message,
    read_verdict,
)
from tests.support.waiting import wait_until

[SPAM], [HAM] = generate_sample_mail(True, 1, seed=1), generate_sample_mail(False, 1, seed=1)


@pytest.fixture(scope="module")
def milter(shared_site):
    with shared_site.run_milter("--workers", 1) as milter:
        worker_pids = milter.list_children()
        yield milter
        assert milter.list_children() == worker_pids


def wait_until_closed(connection):
    with suppress(ConnectionResetError):
        while connection.recv(1 << 16):
            pass
    return True


def test_a_scored_message_gets_four_headers(milter):
    spam, ham = milter.tag_message(SPAM), milter.tag_message(HAM)
    assert list(spam) == ["X-Spam-Probability", "X-Spam-Score", "X-Spam-Flag", "X-Spam-Status"]
    assert re.fullmatch(r"(0\.99\d\d|1\.0000) \d+\.\d{3} YES Yes, verdict=spam", " ".join(spam.values()))
    assert re.fullmatch(r"0\.\d{4} -\d+\.\d{3} NO No, verdict=ham", " ".join(ham.values()))


@pytest.mark.skipif(not shutil.which("miltertest"), reason="needs miltertest")
def test_a_miltertest_conversation_passes(milter):
    script = Path(__file__).with_name("conversation.lua")
    command = ["miltertest", "-D", f"address={milter.address}", "-s", script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (0, "passed\n"), result.stderr
    assert "LUA1: verdict=spam reason=gtube" in milter.read_log()


def test_a_queue_id_cannot_forge_a_log_line(milter):
    with milter.connect() as connection:
        begin_message(connection, HAM)
        connection.sendall(encode_macros(b"E", b"i", b"A\nB\x1b[2J"))
        finish_message(connection)
    assert milter.read_log().splitlines()[-1].startswith(r"A\nB\x1b[2J: verdict=ham")


@pytest.mark.parametrize(
    ("limit", "build_raw"),
    [
        ("size", lambda: SPAM + (b"x" * 75 + b"\n") * (limits.MAX_MESSAGE_BYTES // 75)),
        ("headers", lambda: b"A: b\n" * 10_000 + SPAM),
        ("parts", lambda: b"Content-Type: multipart/mixed; boundary=b\n\n" + b"--b\n\na\n" * 5000),
        ("depth", lambda: b"Content-Type: message/rfc822\n\n" * 200 + SPAM),
    ],
)
def test_a_message_over_a_limit_is_scored_and_its_status_names_the_limit(milter, limit, build_raw):
    headers = milter.tag_message(build_raw())
    assert headers["X-Spam-Status"].endswith(f" limit={limit}")
    assert "X-Spam-Score" in headers


@pytest.mark.parametrize(
    "garbage",
    [
        b"EHLO there\r\n",
        NEGOTIATION_PACKET + b"\xff\xff\xff\xffB",
        NEGOTIATION_PACKET + bytes(5),
        encode_unfinished_message(HAM) + encode_packet(ord("?")),
    ],
    ids=["text", "oversized length", "no length", "unknown command"],
)
def test_a_malformed_packet_closes_only_its_own_connection(milter, garbage):
    with milter.connect() as good, milter.connect() as bad:
        begin_message(good, SPAM)
        bad.sendall(garbage)
        assert wait_until_closed(bad)
        assert finish_message(good) == milter.tag_message(SPAM)


def test_idle_slow_and_half_closed_peers_block_no_other_connection(milter):
    stream = encode_unfinished_message(HAM) + END
    with milter.connect(), milter.connect() as slow, milter.connect() as half_closed:
        slow.sendall(stream[:100])
        half_closed.sendall(stream[:100])
        half_closed.shutdown(socket.SHUT_WR)
        expected = milter.tag_message(HAM)
        assert wait_until_closed(half_closed)
        for byte in stream[100:]:
            slow.sendall(bytes([byte]))
        assert read_verdict(slow) == expected


def test_a_peer_that_does_not_read_blocks_no_other_and_loses_no_reply(milter):
    with milter.connect() as stalled:
        stalled.sendall(NEGOTIATION_PACKET + END * 5000)
        assert milter.tag_message(SPAM)["X-Spam-Flag"] == "YES"
        assert milter.read_log().count(" size=0\n") < 5000
        for _ in range(5000):
            assert read_verdict(stalled)["X-Spam-Flag"] == "NO"


def test_a_peer_that_disconnects_before_its_verdict_leaks_no_descriptor(milter):
    descriptors = Path(f"/proc/{milter.list_children()[0]}/fd")
    milter.tag_message(HAM)
    descriptor_count = len(list(descriptors.iterdir()))
    for ending in [b"", END, END * 3, END[:2]] * 10:
        with milter.connect() as connection:
            connection.sendall(encode_unfinished_message(SPAM) + ending)
    assert milter.tag_message(HAM)["X-Spam-Flag"] == "NO"
    wait_until(lambda: len(list(descriptors.iterdir())) <= descriptor_count, 10)


def test_five_hundred_connections_at_once_each_get_their_own_verdict(milter):
    expected = [milter.tag_message(raw) for raw in (SPAM, HAM)] * 250
    with ExitStack() as stack:
        connections = [stack.enter_context(milter.connect()) for _ in expected]
        for connection, raw in zip(connections, [SPAM, HAM] * 250, strict=True):
            begin_message(connection, raw)
        assert [finish_message(connection) for connection in connections] == expected


def test_pipelined_messages_are_answered_in_order(milter):
    with milter.connect() as connection:
        connection.sendall(
            NEGOTIATION_PACKET
            + encode_commands(build_commands(SPAM) + build_commands(HAM)) * 2
            + encode_packet(codec.QUIT)
        )
        assert [read_verdict(connection)["X-Spam-Flag"] for _ in range(4)] == ["YES", "NO"] * 2
        assert wait_until_closed(connection)
