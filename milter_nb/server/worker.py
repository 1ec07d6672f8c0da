"""One worker: an epoll loop over many connections. asyncio's transports would cost more than the scoring."""

import math
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from typing import cast

from milter_nb.auth.lookups import PendingLookups
from milter_nb.config import Settings
from milter_nb.errors import ProtocolError
from milter_nb.message.limits import MAX_MESSAGE_BYTES
from milter_nb.milter.session import Session, SessionConfig
from milter_nb.processes import release_memory
from milter_nb.server.document_queue import DocumentQueue
from milter_nb.server.log import log
from milter_nb.server.resolver import DEADLINE_SECONDS, Resolver
from milter_nb.server.shared_counters import WorkerCounters
from milter_nb.server.tagger import PendingDocuments, PendingMessage, Tagger
from milter_nb.sockets import accept_descriptor

DRAIN_SIGNAL = signal.SIGUSR1  # Stop accepting connections, and exit when the open ones have closed.
MAX_CONNECTIONS = 4000
MAX_BUFFERED_BYTES = 256 << 20
IDLE_TIMEOUT_SECONDS = 7200  # Postfix is silent for as long as a slow client takes over DATA.
STOP_TIMEOUT_SECONDS = 20
_IDLE_STOP_SECONDS = 1  # Postfix buffers the envelope, so a connection that looks idle may be about to send.
# From <sys/epoll.h>: wake one worker per connection. Python omits it if built against old kernel headers.
_EPOLLEXCLUSIVE = 1 << 28
_READ_BYTES = 100_000  # Below the size at which malloc turns to mmap.


class _Connection:
    __slots__ = ("buffered_bytes", "descriptor", "events", "last_active", "session", "unsent")

    def __init__(self, descriptor: int, session: Session, now: float) -> None:
        self.descriptor, self.session, self.last_active = descriptor, session, now
        self.events = select.EPOLLIN
        self.unsent = b""
        self.buffered_bytes = 0


class Worker:
    """Serves connections from `listener` with `tagger`, and records heartbeats and counts in `counters`."""

    def __init__(
        self, listener: socket.socket, settings: Settings, tagger: Tagger, counters: WorkerCounters
    ) -> None:
        self._listener, self._tagger, self._counters = listener, tagger, counters
        self._session_config = SessionConfig(
            settings.header_names, MAX_MESSAGE_BYTES, over_tcp=listener.family != socket.AF_UNIX
        )
        self._resolver = Resolver(settings.nameservers)
        self._document_queue = DocumentQueue[tuple[_Connection, PendingMessage]]()
        self._connections: dict[int, _Connection] = {}
        self._buffered_bytes = 0
        self._now = time.monotonic()
        self._stopped_at = math.inf
        self._is_retiring = False
        self._poller = select.epoll()

    def run(self) -> None:
        signal_reader, signal_writer = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(signal_writer)
        for signal_number in (signal.SIGTERM, DRAIN_SIGNAL):
            signal.signal(signal_number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGTERM, DRAIN_SIGNAL))
        handlers: dict[int, Callable[[], object]] = {
            self._listener.fileno(): self._accept_connection,
            self._resolver.fileno(): self._resume_messages,
            self._document_queue.fileno(): self._resume_messages_with_documents,
            signal_reader: lambda: self._begin_shutdown(os.read(signal_reader, 64)),
        }
        for descriptor in handlers:
            self._poller.register(descriptor, select.EPOLLIN | _EPOLLEXCLUSIVE)
        self._tagger.refresh()
        connections, poll, last_maintenance, was_busy = self._connections, self._poller.poll, 0.0, False
        timeout = 0.0  # The first iteration reports readiness, so it must not block.
        while connections or not self._is_retiring:
            events, timeout = poll(timeout, 64), 0.5
            self._now = time.monotonic()
            for descriptor, _ in events:
                if connection := connections.get(descriptor):
                    self._serve_connection(connection)
                elif handler := handlers.get(descriptor):
                    handler()
            if was_busy and not events:
                release_memory()  # A large message may have grown the heap.
            was_busy = bool(events)
            if self._now - last_maintenance >= 0.5:
                last_maintenance = self._now
                self._run_maintenance()

    def _accept_connection(self) -> bool:
        """Accept one pending connection, and return whether there was one."""
        if self._is_retiring:  # The listener was closed after this event was reported.
            return False
        try:
            descriptor = accept_descriptor(self._listener)
        except BlockingIOError, ConnectionError, InterruptedError:
            return False
        except OSError:  # Out of descriptors.
            self._evict_idle_connection()
            return False
        if len(self._connections) >= MAX_CONNECTIONS:
            self._evict_idle_connection()
        self._connections[descriptor] = connection = _Connection(
            descriptor, Session(self._session_config), self._now
        )
        self._poller.register(descriptor, select.EPOLLIN)
        self._serve_connection(connection)
        return True

    def _serve_connection(self, connection: _Connection) -> None:
        """Answer one message at most, so that a peer who sends many at once cannot hold up the others."""
        session, replies = connection.session, b""
        try:
            if not connection.unsent:
                if not session.ready_message:
                    data = os.read(connection.descriptor, _READ_BYTES)
                    replies = session.feed(data)
                    if not data or (session.is_closed and not replies):
                        self._close_connection(connection)
                        return
                    connection.last_active = self._now
                if session.ready_message and connection.events:
                    pending = self._tagger.begin_message(
                        session.ready_message, self._resolver.get_cached_answer
                    )
                    replies += self._answer_message(connection, pending)
            self._send_replies(connection, replies)
        except BlockingIOError:
            pass
        except Exception as error:
            self._handle_error(connection, error)

    def _answer_message(self, connection: _Connection, pending: PendingMessage) -> bytes:
        """Return the reply to `pending`, or no bytes if it waits for DNS lookups or for its documents."""
        try:
            changes = self._tagger.finish_message(pending, self._counters)
        except PendingLookups as missing:
            deadline = pending.started_at + DEADLINE_SECONDS
            self._resolver.start_lookup(missing.queries, (connection, pending), deadline)
            self._set_events(connection, 0)
            return b""
        except PendingDocuments as unparsed:
            self._document_queue.submit_documents(unparsed.documents, (connection, unparsed.pending))
            self._set_events(connection, 0)
            return b""
        if not connection.events:
            self._set_events(connection, select.EPOLLIN)
        return connection.session.accept_message(*changes)

    def _resume_messages(self) -> None:
        for request, answers in self._resolver.pop_results():
            connection, pending = cast(tuple[_Connection, PendingMessage], request)
            if pending.authenticator and self._connections.get(connection.descriptor) is connection:
                pending.authenticator.lookups.answers.update(answers)
                pending.authenticator.lookups.has_expired = not answers
                self._resume_message(connection, pending)

    def _resume_messages_with_documents(self) -> None:
        for (connection, pending), contents in self._document_queue.pop_results():
            if self._connections.get(connection.descriptor) is connection:
                self._tagger.add_documents(pending, contents)
                self._resume_message(connection, pending)

    def _resume_message(self, connection: _Connection, pending: PendingMessage) -> None:
        try:
            self._send_replies(connection, self._answer_message(connection, pending))
        except Exception as error:
            self._handle_error(connection, error)

    def _handle_error(self, connection: _Connection, error: Exception) -> None:
        """Close `connection`. No peer may crash the worker, which serves other connections too."""
        is_expected = isinstance(error, OSError | ProtocolError)
        if not is_expected:
            self._tagger.report_error(error)
        self._close_connection(connection, error if is_expected else None)

    def _send_replies(self, connection: _Connection, replies: bytes) -> None:
        """Write `replies` without blocking. Reading from `connection` pauses until all are written."""
        session = connection.session
        if unsent := connection.unsent + replies:
            try:  # noqa: SIM105  A context manager would cost as much as the write.
                unsent = unsent[os.write(connection.descriptor, unsent) :]
            except BlockingIOError:
                pass
            connection.unsent = unsent
            events = select.EPOLLOUT if unsent or session.ready_message else select.EPOLLIN
            if connection.events not in (0, events):
                self._set_events(connection, events)
        if session.is_closed and not unsent:
            self._close_connection(connection)
        elif connection.buffered_bytes or unsent or session.get_buffered_bytes():
            self._update_buffered_bytes(connection)
            while self._buffered_bytes > MAX_BUFFERED_BYTES:
                self._truncate_largest_message()

    def _set_events(self, connection: _Connection, events: int) -> None:
        if events != connection.events:
            if connection.events:
                self._poller.unregister(connection.descriptor)
            if events:
                self._poller.register(connection.descriptor, events)
            connection.events = events

    def _update_buffered_bytes(self, connection: _Connection) -> None:
        size = connection.session.get_buffered_bytes() + len(connection.unsent)
        self._buffered_bytes += size - connection.buffered_bytes
        connection.buffered_bytes = size

    def _truncate_largest_message(self) -> None:
        largest = max(self._connections.values(), key=lambda connection: connection.buffered_bytes)
        previous_bytes = largest.buffered_bytes
        largest.session.truncate_message()
        self._update_buffered_bytes(largest)
        if largest.buffered_bytes == previous_bytes:
            self._close_connection(largest, "it holds too much memory")

    def _evict_idle_connection(self) -> None:
        if self._connections:
            idlest = min(
                self._connections.values(),
                key=lambda connection: (
                    connection.session.has_negotiated,
                    connection.session.in_message,
                    connection.last_active,
                ),
            )
            self._close_connection(idlest, "there are too many")

    def _close_connection(self, connection: _Connection, reason: object = None) -> None:
        if reason and not isinstance(reason, ConnectionError):
            log(f"warning: closed a connection: {reason}")
        del self._connections[connection.descriptor]
        self._buffered_bytes -= connection.buffered_bytes
        os.close(connection.descriptor)

    def _begin_shutdown(self, signals: bytes) -> None:
        if signal.SIGTERM in signals:
            self._stopped_at = min(self._stopped_at, self._now)
        if not self._is_retiring:
            self._poller.unregister(self._listener)
            while self._accept_connection():  # No other worker may have been woken for these.
                pass
            self._is_retiring = True
            self._listener.close()

    def _run_maintenance(self) -> None:
        self._counters.record_heartbeat()
        self._tagger.refresh()  # An idle worker must also map the newest valid model and unmap older ones.
        seconds_since_stop = self._now - self._stopped_at
        for connection in [*self._connections.values()]:
            is_busy = connection.session.in_message or connection.unsent
            grace_seconds = STOP_TIMEOUT_SECONDS if is_busy else _IDLE_STOP_SECONDS
            if (
                seconds_since_stop > grace_seconds
                or self._now - connection.last_active > IDLE_TIMEOUT_SECONDS
            ):
                self._close_connection(connection)
