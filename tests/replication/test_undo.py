"""An undo is replicated, whichever host runs it."""

import json
import time
from datetime import datetime

import pytest

from milter_nb.replication.protocol import CHANGES_KEY, EPOCH_KEY
from tests.support.redis import needs_redis
from tests.support.relay import SPAM, train_slice
from tests.support.waiting import wait_until

pytestmark = needs_redis


@pytest.mark.parametrize("undoing_host", ["member", "member, unsent", "trainer"])
def test_an_undo_restores_replaced_labels_and_survives_a_resend(server, create_host, undoing_host):
    trainer, member = create_host("trainer").start_relay(), create_host("member")
    train_slice(member, slice(0, 3), "--user", "kim")
    expected_examples = member.read_examples()
    next_second = int(time.time()) + 1  # --since has a resolution of one second.
    if undoing_host != "member, unsent":
        member.start_relay().wait_for_model(3, 3)
    wait_until(lambda: time.time() >= next_second)
    since = datetime.now().isoformat(timespec="seconds")
    member.train("--user", "kim", "--ham", member.write_file(SPAM[0]), "--spam", member.write_file(SPAM[9]))
    if undoing_host != "member, unsent":
        member.wait_for_model(3, 4)
        assert {
            json.loads(line)["owner"] for line in trainer.run("lessons", "--json").stdout.splitlines()
        } == {"kim"}
    (trainer if undoing_host == "trainer" else member).train("--undo", "--user", "kim", "--since", since)
    if undoing_host == "member, unsent":
        member.start_relay()
    member.wait_for_model(3, 3)
    batch_count = member.read_log().count("sent")
    server.client.delete(EPOCH_KEY)
    wait_until(lambda: member.read_log().count("sent") > batch_count and server.client.xlen(CHANGES_KEY) == 0)
    assert trainer.read_examples() == expected_examples
