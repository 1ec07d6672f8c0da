"""The parser process: its limits, its lifetime and its failures."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from milter_nb.message.documents import client
from milter_nb.message.documents.content import UNREAD
from tests.support.documents import build_page, build_pdf
from tests.support.hostile import HOSTILE_DOCUMENTS
from tests.support.reading import extract_rule_names, extract_text, read_message

PDF = build_pdf(build_page("refund"))


@pytest.fixture
def process():
    process = client.ParserProcess()
    yield process
    process.stop_process()


def extract_pdf_words(process):
    return process.parse_documents([PDF])[0].text.split()


@pytest.mark.parametrize("name", HOSTILE_DOCUMENTS)
def test_a_hostile_document_is_marked_and_the_message_is_still_read(name):
    raw = HOSTILE_DOCUMENTS[name]()
    assert (read_message(raw).limit, extract_text(raw), extract_rule_names(raw)) == (
        "attachment",
        "needle",
        [],
    )


def test_a_document_over_the_limits_does_not_affect_the_next_one(process):
    bomb = build_pdf(b" " * (100 << 20))
    assert [content.text for content in process.parse_documents([bomb, PDF])] == ["", "refund\n"]


def test_the_process_exits_when_idle_and_restarts_on_demand(process, monkeypatch):
    monkeypatch.setattr(client, "IDLE_SECONDS", 1)
    assert extract_pdf_words(process) == ["refund"]
    assert os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT).si_status == 0
    assert extract_pdf_words(process) == ["refund"]


@pytest.mark.parametrize("size", [0, 4 << 20])
def test_a_stopped_process_times_out_and_is_replaced(process, monkeypatch, size):
    with monkeypatch.context() as patch:
        patch.setattr(client, "TIMEOUT_SECONDS", 1)
        patch.setattr(client, "_PROGRAM", f"import os; os.kill(os.getpid(), {signal.SIGSTOP})")
        assert process.parse_documents([PDF + bytes(size)]) == [UNREAD]
    assert extract_pdf_words(process) == ["refund"]


def test_a_process_that_cannot_start_gives_unread(process, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/nonexistent")
    assert process.parse_documents([PDF]) == [UNREAD]


def test_each_process_loads_only_its_own_libraries():
    def list_modules(code):
        command = [sys.executable, "-c", f"import sys; {code}; print(*sys.modules)"]
        return set(subprocess.check_output(command, text=True, cwd=Path(client.__file__).parents[3]).split())

    assert not {"numba", "numpy"} & list_modules("import milter_nb.message.documents.service")
    modules = list_modules(
        "from milter_nb.server import worker; from milter_nb.message.reader import Reader; Reader().warm_up()"
    )
    assert not {"pypdfium2", client.__name__} & modules
