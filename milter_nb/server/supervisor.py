"""The parent process: forks the workers, replaces dead and stuck ones, reloads, and talks to systemd."""

import gc
import mmap
import os
import resource
import signal
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module

from milter_nb.auth.dkim import preload_dkim
from milter_nb.auth.domains import load_public_suffixes
from milter_nb.config import Settings
from milter_nb.errors import MilterNbError, ServerError
from milter_nb.milter.client import NEGOTIATION_PACKET
from milter_nb.milter.codec import END_OF_HEADERS, encode_packet
from milter_nb.milter.session import Session, SessionConfig
from milter_nb.processes import fork_child, release_garbage
from milter_nb.scoring.model_scorer import warm_up_kernels
from milter_nb.server.address import open_listener
from milter_nb.server.log import describe_error, log
from milter_nb.server.resolver import parse_nameserver
from milter_nb.server.shared_counters import MAX_ROWS, SharedCounters
from milter_nb.server.tagger import Tagger
from milter_nb.server.worker import DRAIN_SIGNAL, MAX_CONNECTIONS, STOP_TIMEOUT_SECONDS, Worker
from milter_nb.stats.last_error import record_last_error
lazy from milter_nb.server.metrics import serve_metrics

_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD, DRAIN_SIGNAL}
_STUCK_SECONDS = 30
_START_TIMEOUT_SECONDS = 10  # Well below Postfix's milter_connect_timeout of 30.
# The milter exits if this many workers fail within the interval. An SMTP greeting waits for a socket
# that nothing serves, but not for one that is closed.
_MAX_FAILURES, _FAILURE_INTERVAL_SECONDS = 3, 60
_CAUSE_BYTES = 512
_FIXED_UNTIL_RESTART = ("listen", "socket_group", "metrics_listen")


def serve(load_settings: Callable[[], Settings]) -> None:
    """Run until SIGTERM. `load_settings` is called again at each SIGHUP."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
    settings = load_settings()
    supervisor = _Supervisor(load_settings, settings)
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * MAX_CONNECTIONS, hard_limit), hard_limit))
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    supervisor.run()


def _prepare_tagger(settings: Settings) -> Tagger:
    """Load all that workers need before the fork, so that they share the memory and no message waits."""
    for nameserver in settings.nameservers:
        parse_nameserver(nameserver)
    tagger = Tagger(settings)  # It opens the model file on first use, which is after the fork.
    warm_up_kernels()
    Session(SessionConfig((), 0, over_tcp=False)).feed(NEGOTIATION_PACKET + encode_packet(END_OF_HEADERS))
    if settings.trusted_authserv_ids:
        load_public_suffixes()
    elif settings.dkim:
        preload_dkim()
        import_module("dns.asyncresolver")
        import_module("asyncio")
        import_module("milter_nb.auth.spf")
    return tagger


class _Supervisor:
    def __init__(self, load_settings: Callable[[], Settings], settings: Settings) -> None:
        self._load_settings = load_settings
        self._apply_settings(settings)
        release_garbage()  # Only at start-up: it would dominate the time of a reload.
        self._counters = SharedCounters(self._settings)
        self._row_indices: dict[int, int] = {}  # Of every live worker, by process id.
        self._serving_pids: set[int] = set()  # The workers that still accept connections.
        self._failure_times: list[float] = []
        self._failure_cause = mmap.mmap(-1, _CAUSE_BYTES)  # A failing worker writes it, for the final error.
        self._exporter_pid = 0
        self._exporter_start_time = 0.0  # The earliest, on the monotonic clock.
        self._metrics_listener: socket.socket | None = None

    def _apply_settings(self, settings: Settings) -> None:
        self._tagger, self._settings = _prepare_tagger(settings), settings

    def run(self) -> None:
        settings = self._settings
        with ExitStack() as cleanup:
            cleanup.callback(self._stop_children)  # After the sockets are closed.
            if settings.metrics_listen:
                self._metrics_listener = cleanup.enter_context(
                    open_listener(f"inet:{settings.metrics_listen}", None)
                )
            self._listener = cleanup.enter_context(open_listener(settings.listen, settings.socket_group))
            self._supervise_workers()

    def _supervise_workers(self) -> None:
        """Return at SIGTERM or SIGINT. Raises ServerError if workers keep failing."""
        is_ready = False
        while True:
            self._spawn_workers()
            if is_ready:
                _notify_systemd("WATCHDOG=1")
            elif is_ready := self._are_workers_ready():
                log(f"listening on {self._settings.listen} with {self._settings.workers} workers")
                _notify_systemd("READY=1")
            received = signal.sigtimedwait(_SIGNALS, 1 if is_ready else 0.01)
            if received and received.si_signo in (signal.SIGTERM, signal.SIGINT):
                return
            if received and received.si_signo == signal.SIGHUP:
                self._reload_settings()
            self._reap_children()
            self._kill_stuck_workers()
            if len(self._failure_times) >= (_MAX_FAILURES if is_ready else 1):
                raise ServerError(
                    f"the workers cannot serve: {self._get_failure_cause()}. The socket is closed, so "
                    "Postfix applies its default_action. Check the free memory, the process limit and the "
                    "Python version, or install milter-nb again."
                )

    def _are_workers_ready(self) -> bool:
        return bool(self._serving_pids) and all(
            self._counters.get_row(self._row_indices[pid]).is_ready for pid in self._serving_pids
        )

    def _spawn_workers(self) -> None:
        try:
            while len(self._serving_pids) < self._settings.workers and len(self._row_indices) < MAX_ROWS:
                index = min(set(range(MAX_ROWS)) - set(self._row_indices.values()))
                self._counters.get_row(index).record_heartbeat(is_ready=False)
                pid = _fork_frozen(partial(self._run_worker, index))
                self._row_indices[pid] = index
                self._serving_pids.add(pid)
            if (
                self._metrics_listener
                and not self._exporter_pid
                and time.monotonic() >= self._exporter_start_time
            ):
                self._exporter_pid = _fork_frozen(partial(self._run_exporter, self._metrics_listener))
        except OSError as error:
            cause = f"cannot start a process: {error.strerror}"
            log(f"warning: {cause}")
            if not self._serving_pids:
                self._set_failure_cause(cause)
                self._count_failure()

    def _run_worker(self, index: int) -> None:
        row = self._counters.get_row(index)
        try:
            if self._metrics_listener:
                self._metrics_listener.close()
            row.enable_daily_counts(self._settings)
            Worker(self._listener, self._settings, self._tagger, row).run()
        except Exception as error:
            # Once the worker has served a connection, the exception's text may quote mail.
            self._set_failure_cause(
                describe_error(error) if row.is_ready else f"{describe_error(error)} ({error})"
            )
            raise

    def _run_exporter(self, listener: socket.socket) -> None:
        try:
            self._listener.close()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
            serve_metrics(listener, self._counters, self._settings)
        except Exception as error:
            self._report_error(f"the metrics exporter failed: {describe_error(error)} ({error})")
            raise

    def _reap_children(self) -> None:
        """Collect the children that have exited, and report those that should be running."""
        if self._exporter_pid and (status := _poll_exit_status(self._exporter_pid)) is not None:
            log(f"warning: process {self._exporter_pid} ended with status {status}")
            self._exporter_pid = 0
            if status > 0:
                self._exporter_start_time = time.monotonic() + _FAILURE_INTERVAL_SECONDS
        for pid in [*self._row_indices]:
            if (status := _poll_exit_status(pid)) is None:
                continue
            row = self._counters.get_row(self._row_indices.pop(pid))
            was_serving = pid in self._serving_pids
            self._serving_pids.discard(pid)
            if not (was_serving and status):  # Status 0 follows a SIGTERM to this worker alone.
                continue
            if status < 0:
                self._set_failure_cause(f"signal {-status}, {signal.strsignal(-status)}")
            self._report_error(f"process {pid} ended with status {status}: {self._get_failure_cause()}")
            # One message or the OOM killer can kill a worker that was serving, and its replacement serves.
            if status > 0 or not row.is_ready:
                self._count_failure()

    def _count_failure(self) -> None:
        now = time.monotonic()
        recent = (each for each in self._failure_times if each > now - _FAILURE_INTERVAL_SECONDS)
        self._failure_times = [*recent, now]

    def _set_failure_cause(self, cause: str) -> None:
        self._failure_cause[:] = cause.encode(errors="replace")[:_CAUSE_BYTES].ljust(_CAUSE_BYTES)

    def _get_failure_cause(self) -> str:
        return self._failure_cause[:].decode(errors="replace").rstrip()

    def _report_error(self, description: str) -> None:
        log(f"warning: {description}")
        record_last_error(self._settings, description)

    def _kill_stuck_workers(self) -> None:
        for pid, index in self._row_indices.items():
            row = self._counters.get_row(index)
            if row.get_heartbeat_age() > (_STUCK_SECONDS if row.is_ready else _START_TIMEOUT_SECONDS):
                log(f"warning: process {pid} is stuck")
                os.kill(pid, signal.SIGKILL)

    def _reload_settings(self) -> None:
        try:
            settings = self._load_settings()
            fixed = {name: getattr(self._settings, name) for name in _FIXED_UNTIL_RESTART}
            self._apply_settings(replace(settings, **fixed))
        except MilterNbError as error:
            log(f"warning: the old settings stay in use: {error}")
            return
        # Postfix does not reconnect within a session, so the old workers finish their sessions.
        for pid in self._serving_pids:
            os.kill(pid, DRAIN_SIGNAL)
        self._serving_pids.clear()
        self._stop_exporter()  # The next one reads the new `db`.
        stale = [name for name, value in fixed.items() if getattr(settings, name) != value]
        log(f"reloaded; {', '.join(stale)} will change at the next restart" if stale else "reloaded")

    def _stop_exporter(self) -> None:
        if self._exporter_pid:
            os.kill(self._exporter_pid, signal.SIGKILL)
            os.waitpid(self._exporter_pid, 0)
            self._exporter_pid = 0

    def _stop_children(self) -> None:
        _notify_systemd("STOPPING=1")
        self._serving_pids.clear()
        self._stop_exporter()
        for pid, index in self._row_indices.items():
            os.kill(pid, signal.SIGTERM if self._counters.get_row(index).is_ready else signal.SIGKILL)
        deadline = time.monotonic() + STOP_TIMEOUT_SECONDS + 2
        while self._row_indices and time.monotonic() < deadline:
            signal.sigtimedwait({signal.SIGCHLD}, 0.5)
            self._reap_children()
        for pid in self._row_indices:
            os.kill(pid, signal.SIGKILL)


def _fork_frozen(job: Callable[[], None]) -> int:
    gc.freeze()  # Otherwise the collector touches, and so copies, every shared page.
    return fork_child(job, signal.SIGTERM)


def _poll_exit_status(pid: int) -> int | None:
    """Return the child's exit status, negative for a signal, or None while it is running."""
    exited_pid, wait_status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(wait_status) if exited_pid else None


def _notify_systemd(state: str) -> None:
    """Send `state` to systemd, as sd_notify(3) does."""
    if path := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
            connection.sendto(
                state.encode(), socket.MSG_DONTWAIT, "\0" + path[1:] if path[0] == "@" else path
            )
