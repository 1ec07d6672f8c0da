"""A real milter with lowered limits and injected faults."""

from contextlib import ExitStack, suppress

import pytest

from milter_nb.milter import codec
from milter_nb.milter.client import NEGOTIATION_PACKET
from milter_nb.samples import generate_sample_mail
from tests.server.patching import build_patched_environment
from tests.support.mta import END, begin_message, finish_message
from tests.support.waiting import wait_until

[SPAM] = generate_sample_mail(True, 1, seed=1)
PATCH = """
import time
from milter_nb.scoring.scorer import Scorer
from milter_nb.server import supervisor, worker

def score_with_faults(self, message, owners, original=Scorer.score_incoming):
    if b"injected fault" in message.raw:
        raise ValueError(message.raw)
    if b"injected hang" in message.raw:
        time.sleep(600)
    return original(self, message, owners)

patch(Scorer, "score_incoming", score_with_faults)
patch(supervisor, "_STUCK_SECONDS", 4)
patch(worker, "MAX_CONNECTIONS", 20)
patch(worker, "MAX_BUFFERED_BYTES", 1 << 20)
"""


@pytest.fixture(scope="module")
def milter(shared_site):
    with shared_site.run_milter("--workers", 1, env=build_patched_environment(shared_site, PATCH)) as milter:
        yield milter


def test_a_failure_while_scoring_gives_unscored_and_logs_no_mail(milter):
    assert milter.tag_message(b"Subject: injected fault\n\nbody\n") == {
        "X-Spam-Flag": "NO",
        "X-Spam-Status": "No, verdict=unscored reason=error",
    }
    assert "ValueError at" in milter.read_log()
    assert "injected" not in milter.read_log()
    assert milter.tag_message(SPAM)["X-Spam-Flag"] == "YES"


def test_over_the_buffer_limit_the_largest_message_is_truncated_and_scored(milter):
    with milter.connect() as small, milter.connect() as large:
        begin_message(small, SPAM + b"\n" * 50_000)
        begin_message(large, SPAM + b"\n" * 1_000_000)
        assert finish_message(large)["X-Spam-Status"] == "Yes, verdict=spam limit=memory"
        assert finish_message(small)["X-Spam-Status"] == "Yes, verdict=spam"


def test_a_peer_that_exceeds_the_buffer_limit_with_one_packet_is_disconnected(milter):
    with milter.connect() as good, milter.connect() as oversized:
        begin_message(good, SPAM)
        with suppress(ConnectionError):
            oversized.sendall(NEGOTIATION_PACKET + codec.encode_packet(codec.BODY, bytes(2_000_000))[:-1])
        wait_until(lambda: "holds too much memory" in milter.read_log(), 10)
        assert finish_message(good)["X-Spam-Flag"] == "YES"


def test_idle_connections_over_the_limit_evict_no_negotiated_session(milter):
    with ExitStack() as stack:
        idle = stack.enter_context(milter.connect())
        begin_message(idle, SPAM)
        finish_message(idle)
        silent = [stack.enter_context(milter.connect()) for _ in range(50)]
        assert silent[0].recv(1) == b""
        assert milter.tag_message(SPAM)["X-Spam-Flag"] == "YES"
        begin_message(idle, SPAM)
        assert finish_message(idle)["X-Spam-Flag"] == "YES"


def test_a_stuck_worker_is_replaced(milter):
    with milter.connect() as connection:
        begin_message(connection, b"Subject: injected hang\n\n")
        connection.sendall(END)
        assert connection.recv(1) == b""
    assert milter.tag_message(SPAM)["X-Spam-Flag"] == "YES"
    assert "is stuck" in milter.read_log()
