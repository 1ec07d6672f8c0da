"""Waits for the document parser in a thread, so that a worker can serve its other connections."""

import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
lazy from concurrent.futures import ThreadPoolExecutor

lazy from milter_nb.message.documents.client import parse_documents
lazy from milter_nb.message.documents.content import UNREAD, Content

MAX_WAIT_SECONDS = 10  # A flood of costly documents must not make Postfix time out.


class DocumentQueue[Request]:
    """Parses the documents of one message at a time. Create it after forking, and call it from one thread."""

    def __init__(self) -> None:
        self._executor: ThreadPoolExecutor | None = None
        self._finished: deque[tuple[Request, list[Content]]] = deque()
        self._event_descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    def fileno(self) -> int:
        """Return a descriptor that is readable while `pop_results` has results."""
        return self._event_descriptor

    def submit_documents(self, documents: Sequence[bytes], request: Request) -> None:
        """Queue `documents`. `pop_results` later returns `request` with their contents."""
        self._executor = self._executor or ThreadPoolExecutor(1)
        deadline = time.monotonic() + MAX_WAIT_SECONDS
        try:
            self._executor.submit(self._parse_documents, documents, request, deadline)
        except RuntimeError:  # No thread can be started. The executor is dropped with the queued call.
            self._executor = None
            self._add_result(request, [UNREAD])

    def pop_results(self) -> Iterator[tuple[Request, list[Content]]]:
        os.eventfd_read(self._event_descriptor)
        while self._finished:
            yield self._finished.popleft()

    def _parse_documents(self, documents: Sequence[bytes], request: Request, deadline: float) -> None:
        contents = [UNREAD]
        try:
            if time.monotonic() < deadline:
                contents = parse_documents(documents)
        finally:
            self._add_result(request, contents)

    def _add_result(self, request: Request, contents: list[Content]) -> None:
        self._finished.append((request, contents))
        os.eventfd_write(self._event_descriptor, 1)
