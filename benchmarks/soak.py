"""Passes mail through a private Postfix while the trainer runs and the milter's workers are killed.

As root, from the top of the checkout:  python -m benchmarks.soak [MESSAGES]

It fails unless every message arrives exactly once, and memory is flat. Postfix has the shipped
snippet, so the rest of an SMTP session whose worker was killed arrives untagged.
"""

import os
import re
import signal
import socketserver
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from random import Random
from statistics import median

from milter_nb.samples import generate_sample_mail
from tests.support.postfix import run_postfix
from tests.support.site import Site
from tests.support.waiting import wait_until

SENDERS = 8
MESSAGES_PER_SESSION = 10
PAUSE_SECONDS = 3  # Between one round of training and killing, and the next.
MAX_GROWTH_MB = 10


class LmtpSinkHandler(socketserver.StreamRequestHandler):
    """Just enough LMTP to note each message's number, and how many flags it has."""

    disable_nagle_algorithm = True

    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            if line.startswith(b"DATA"):
                self.wfile.write(b"354 go on\r\n")
                raw = b"".join(iter(self.rfile.readline, b".\r\n"))
                number = int(re.search(rb"X-Soak: (\d+)", raw)[1])
                self.server.arrived.append((number, raw.count(b"\nX-Spam-Flag:")))
            self.wfile.write(b"250 ok\r\n")


@contextmanager
def run_lmtp_sink():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), LmtpSinkHandler) as server:
        server.arrived, server.daemon_threads = [], True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def send_session(postfix, mail, numbers):
    with postfix.open_session() as smtp:
        for number in numbers:
            raw = b"X-Soak: %d\r\n" % number + mail[number % len(mail)]
            smtp.sendmail("sender@example.net", "kim@example.org", raw)


def read_resident_mb(pid):
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def train_and_kill_workers(site, milter, sessions):
    """Train and kill until all is sent. Return the memory, each round, of the parent and a spared worker."""
    spared, memory = milter.list_children()[0], []
    while wait(sessions, PAUSE_SECONDS).not_done:
        seed = len(memory) + 2
        memory.append((read_resident_mb(milter.process.pid), read_resident_mb(spared)))
        site.train(
            "--spam" if seed % 2 else "--ham",
            site.write_folder(generate_sample_mail(seed % 2 == 1, 10, seed)),
        )
        with suppress(ProcessLookupError):
            os.kill(
                Random(seed).choice([pid for pid in milter.list_children() if pid != spared]), signal.SIGKILL
            )
    return memory


def main(total):
    mail = [
        raw.replace(b"\n", b"\r\n") for label in (True, False) for raw in generate_sample_mail(label, 500, 1)
    ]
    with tempfile.TemporaryDirectory() as root, run_lmtp_sink() as sink:
        site = Site(root, workers=2, dkim=True)  # The mail is unsigned, so nothing is looked up.
        site.train_samples()
        with (
            run_postfix(f"lmtp:inet:127.0.0.1:{sink.server_address[1]}") as postfix,
            site.run_milter(listen=f"unix:{postfix.milter_socket}") as milter,
            ThreadPoolExecutor(SENDERS) as pool,
        ):
            started = time.monotonic()
            sessions = [
                pool.submit(send_session, postfix, mail, range(total)[start : start + MESSAGES_PER_SESSION])
                for start in range(0, total, MESSAGES_PER_SESSION)
            ]
            memory = train_and_kill_workers(site, milter, sessions)
            for session in sessions:
                session.result()
            wait_until(lambda: len(sink.arrived) >= total, 600)
            postfix.wait_for_log(": removed", total)
            seconds, log = time.monotonic() - started, milter.read_log()

    flags = Counter(flags for _, flags in sink.arrived)
    print(f"{len(sink.arrived)} of {total} arrived in {seconds:.0f} s: {flags[1]} tagged, {flags[0]} not")
    print(f"{len(memory)} trainings, {log.count('ended with status -9')} workers killed and replaced")
    assert sorted(number for number, _ in sink.arrived) == list(range(total)), "lost or repeated mail"
    assert set(flags) <= {0, 1}, "repeated headers"
    assert "unscored" not in log
    assert len(memory) >= 4, "too few messages to judge memory"
    for name, sizes in zip(("parent", "spared worker"), zip(*memory, strict=True), strict=True):
        quarter = len(sizes) // 4
        early, late = median(sizes[quarter : 2 * quarter]), median(sizes[-quarter:])
        print(f"{name}: {early:.1f} MB resident in the second quarter, {late:.1f} MB in the last")
        assert late - early < MAX_GROWTH_MB


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 50_000)
