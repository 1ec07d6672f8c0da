"""The parser process. It serves requests on its standard input, a socket, and exits when idle.

Each document is parsed in a forked child with CPU and memory limits. So a crash costs no restart, and no
document can affect how a later one is read. This process has one thread, and parses no untrusted data itself.
"""

import ctypes
import encodings.cp437
import encodings.utf_16_le  # noqa: F401
import os
import resource
import signal
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from milter_nb.message.documents import limits
from milter_nb.message.documents.content import MAX_ENCODED_BYTES, ContentBuilder
from milter_nb.message.documents.office import extract_office
from milter_nb.message.documents.pdf import disable_system_fonts, extract_pdf
from milter_nb.message.documents.signatures import is_office_file, is_pdf_file

_PR_SET_DUMPABLE = 4
_CHILD_TIMEOUT_SECONDS = 5  # Wall time, for a child that blocks without using the CPU.


def serve_requests(connection: Connection, idle_seconds: float) -> None:
    """Answer each document with its encoded `Content`. An empty request starts a new message."""
    remaining_seconds = 0.0
    while connection.poll(idle_seconds):
        if data := connection.recv_bytes():
            cpu_seconds = min(remaining_seconds, limits.MAX_CPU_SECONDS)
            reply, used_seconds = _parse_in_child(data, cpu_seconds) if cpu_seconds > 0 else (b"", 0)
            remaining_seconds -= used_seconds
            del data
            connection.send_bytes(reply)
        else:
            remaining_seconds = limits.MAX_MESSAGE_CPU_SECONDS


def _parse_in_child(data: bytes, cpu_seconds: float) -> tuple[bytes, float]:
    """Return the encoded content of `data`, or no bytes if the child failed, and the child's CPU time."""
    read_descriptor, write_descriptor = os.pipe()
    if not (pid := os.fork()):
        try:
            os.closerange(0, write_descriptor)
            _restrict_process(cpu_seconds)
            with open(write_descriptor, "wb") as output:
                output.write(_parse_document(data))
            os._exit(0)
        finally:
            os._exit(1)
    os.close(write_descriptor)
    with open(read_descriptor, "rb") as pipe:
        reply = pipe.read(MAX_ENCODED_BYTES)
    _, status, usage = os.wait4(pid, 0)
    return b"" if status else reply, usage.ru_utime + usage.ru_stime


def _restrict_process(cpu_seconds: float) -> None:
    """Limit this process to `cpu_seconds` and MAX_MEMORY_BYTES more, with no new file, socket or process.

    The C library sets limits with prlimit64, which the SystemCallFilter of the systemd units allows.
    """
    mapped_bytes = int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes + limits.MAX_MEMORY_BYTES,) * 2)
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC, resource.RLIMIT_CORE):
        resource.setrlimit(limit, (0, 0))
    # The default action of both signals ends the process, even inside native code.
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    signal.alarm(_CHILD_TIMEOUT_SECONDS)


def _parse_document(data: bytes) -> bytes:
    builder = ContentBuilder()
    # A file can be valid in both formats, and the recipient's client chooses one by the name.
    if is_office_file(data):
        extract_office(data, builder)
    if is_pdf_file(data):
        extract_pdf(data, builder)
    return builder.build_content().encode()


def run_service(idle_seconds: float) -> None:
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # LMDB does not mark its descriptors close-on-exec.
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0)  # A core dump would store mail.
    warnings.simplefilter("ignore")  # zipfile warns about overlapping members, and a child has no stderr.
    disable_system_fonts()
    with suppress(EOFError, ConnectionError):
        serve_requests(Connection(0), idle_seconds)
