"""A real milter, and messages with attached documents."""

import pytest

from milter_nb.samples import generate_sample_mail
from tests.server.patching import build_patched_environment
from tests.support.documents import attach_parts, build_attachment, build_page, build_pdf
from tests.support.hostile import HOSTILE_DOCUMENTS
from tests.support.mta import END, begin_message, read_verdict
from tests.support.waiting import wait_until

[SPAM] = generate_sample_mail(True, 1, seed=1)
PATCH = """
from milter_nb.message.documents import client

def parse_when_released(documents, original=client.parse_documents):
    if documents[0].endswith(b"blocked"):
        open({path!r}, "w").close()
        while os.path.exists({path!r}):
            time.sleep(0.01)
    return original(documents)

patch(client, "parse_documents", parse_when_released)
"""


@pytest.fixture(scope="module")
def milter(shared_site):
    environment = build_patched_environment(shared_site, PATCH.format(path=str(shared_site.root / "blocked")))
    with shared_site.run_milter("--workers", 1, env=environment) as milter:
        yield milter


def test_other_connections_are_served_while_a_document_is_parsed(milter, shared_site):
    marker = shared_site.root / "blocked"
    with milter.connect() as connection:
        begin_message(connection, attach_parts(SPAM, build_attachment(build_pdf(b"") + b"blocked")))
        connection.sendall(END)
        wait_until(marker.exists, 10)
        assert milter.tag_message(SPAM)["X-Spam-Flag"] == "YES"
        marker.unlink()
        assert "limit" not in read_verdict(connection)["X-Spam-Status"]


def test_a_hostile_document_is_marked_and_the_next_one_is_read(milter):
    assert milter.tag_message(HOSTILE_DOCUMENTS["PDF operators"]())["X-Spam-Status"].endswith(
        "limit=attachment"
    )
    bodies = [raw.partition(b"\n\n")[2].decode() for raw in generate_sample_mail(True, 3, seed=2)]
    empty_score, spam_score = (
        float(milter.tag_message(build_attachment(build_pdf(build_page(text))))["X-Spam-Score"])
        for text in ("", "\n".join(bodies))
    )
    assert spam_score > empty_score
