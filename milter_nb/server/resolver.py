"""Makes DNS lookups on a helper thread, so that a slow name server delays no other message."""

import os
import re
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Sequence
from functools import cached_property
from ipaddress import ip_address
from typing import Any
lazy import asyncio

lazy from dns.asyncresolver import Resolver as DnsClient
lazy from dns.exception import DNSException
lazy from dns.name import Name
lazy from dns.nameserver import Do53Nameserver
lazy from dns.resolver import NXDOMAIN

from milter_nb.auth.keys import parse_key
from milter_nb.auth.lookups import FAILED, Answer, Query, Records, RecordType
from milter_nb.errors import ConfigError
from milter_nb.server.log import log

DEADLINE_SECONDS = 2.0  # For one lookup, and for all lookups of one message.
MAX_IN_FLIGHT = 128  # Each holds a socket.
MAX_CACHED = 4096
MAX_RECORD_BYTES = 4096  # All records of one answer.
MAX_TTL_SECONDS = 3600
FAILED_TTL_SECONDS = 15
RESOLV_CONF = "/etc/resolv.conf"

_POLICY_RECORD = re.compile(rb"v\s*+=\s*+(?:spf1|dmarc1)", re.IGNORECASE)

Answers = dict[Query, Answer]


def parse_nameserver(text: str) -> tuple[str, int]:
    """Return the address and the port, or raise ConfigError."""
    with_port = re.fullmatch(r"(\[.*\]|[^:]*):([0-9]{1,5})", text)
    address, port = (with_port[1], int(with_port[2])) if with_port else (text, 53)
    try:
        if 0 < port < 65536:
            return str(ip_address(address.removeprefix("[").removesuffix("]"))), port
    except ValueError:
        pass
    raise ConfigError(
        f"nameservers: {text!r} is not an IP address with an optional port. "
        'Write it as "127.0.0.1", "127.0.0.1:5353" or "[::1]:5353".'
    )


def create_dns_client(nameservers: tuple[str, ...]) -> DnsClient:
    """Use `nameservers`, or if it is empty those in resolv.conf. Raises ConfigError if there is none."""
    try:
        client = DnsClient(RESOLV_CONF, configure=not nameservers)
    except (DNSException, ValueError) as error:
        raise ConfigError(
            f"{RESOLV_CONF} gives no usable name server ({error}), so no sender is authenticated. "
            'Add a nameserver line to it, or set nameservers = ["ADDRESS"].'
        ) from error
    if nameservers:
        client.nameservers = [Do53Nameserver(*parse_nameserver(text)) for text in nameservers]
    # Within the deadline each server is queried once, and a single server twice.
    client.timeout = DEADLINE_SECONDS / max(len(client.nameservers), 2)
    client.use_edns(payload=1232)  # Without it, a long key costs a second query over TCP.
    return client


def probe_nameservers(nameservers: tuple[str, ...]) -> bool:
    """Return whether a query for the root zone is answered in time. Raises ConfigError."""
    query = create_dns_client(nameservers).resolve(
        ".", "NS", raise_on_no_answer=False, lifetime=DEADLINE_SECONDS
    )
    try:
        asyncio.run(query)
    except DNSException as error:
        return isinstance(error, NXDOMAIN)
    return True


class Resolver:
    """A caching resolver that queries `nameservers`.

    Create it after forking, and call it from one thread. Only the helper thread changes the cache.
    """

    def __init__(self, nameservers: tuple[str, ...]) -> None:
        self._nameservers = nameservers
        self._client: DnsClient | None = None
        self._has_logged_error = False
        self._cache: OrderedDict[Query, Answer] = OrderedDict()
        self._in_flight: dict[Query, asyncio.Task[Answer]] = {}
        self._finished: deque[tuple[object, Answers]] = deque()
        self._event_descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    def fileno(self) -> int:
        """Return a descriptor that is readable while `pop_results` has results."""
        return self._event_descriptor

    def get_cached_answer(self, query: Query) -> Answer | None:
        answer = self._cache.get(query)
        return answer if answer and answer.expires_at > time.monotonic() else None

    def start_lookup(self, queries: Sequence[Query], request: object, deadline: float) -> None:
        """Send `queries`. As soon as any is answered, `pop_results` returns `request` and the answers so far.

        At the monotonic time `deadline` it returns no answers. The other lookups continue, to fill the cache.
        """
        try:
            self._client = self._client or create_dns_client(self._nameservers)
            loop = self._loop
        except (ConfigError, OSError, RuntimeError) as error:
            # No name server, descriptor or thread. The next call tries again.
            if not self._has_logged_error:
                log(f"warning: cannot make DNS lookups: {error}")
            self._has_logged_error = True
            self._publish_result(request, dict.fromkeys(queries, FAILED))
        else:
            self._has_logged_error = False
            asyncio.run_coroutine_threadsafe(self._collect_answers(queries, request, deadline), loop)

    def pop_results(self) -> list[tuple[object, Answers]]:
        try:
            count = os.eventfd_read(self._event_descriptor)
        except BlockingIOError:
            return []
        return [self._finished.popleft() for _ in range(count)]

    def _publish_result(self, request: object, answers: Answers) -> None:
        self._finished.append((request, answers))
        os.eventfd_write(self._event_descriptor, 1)

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, name="resolver", daemon=True).start()
        return loop

    async def _collect_answers(self, queries: Sequence[Query], request: object, deadline: float) -> None:
        answers: Answers = {}
        try:
            tasks = {}
            for query in queries:
                if answer := self.get_cached_answer(query):
                    answers[query] = answer
                elif query in self._in_flight:
                    tasks[query] = self._in_flight[query]
                elif len(self._in_flight) < MAX_IN_FLIGHT:
                    tasks[query] = self._in_flight[query] = asyncio.create_task(self._look_up_answer(query))
                else:
                    answers[query] = FAILED
            if tasks and not answers:
                timeout = deadline - time.monotonic()
                await asyncio.wait(tasks.values(), timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
                answers = {query: task.result() for query, task in tasks.items() if task.done()}
        finally:
            self._publish_result(request, answers)

    async def _look_up_answer(self, query: Query) -> Answer:
        try:
            async with asyncio.timeout(DEADLINE_SECONDS):
                records, ttl = await self._query_records(query)
        except Exception:  # A timeout, a refusal, no socket: the result is unknown.
            records, ttl = None, FAILED_TTL_SECONDS
        del self._in_flight[query]
        self._cache[query] = answer = Answer(records, time.monotonic() + min(ttl, MAX_TTL_SECONDS))
        self._cache.move_to_end(query)
        if len(self._cache) > MAX_CACHED:
            self._cache.popitem(last=False)
        return answer

    async def _query_records(self, query: Query) -> tuple[Records, int]:
        assert self._client
        name, record_type = Name([*query[0].encode().split(b"."), b""]), query[1]
        try:
            dns_type = "TXT" if record_type == "DKIM" else record_type
            response = (await self._client.resolve(name, dns_type, raise_on_no_answer=False)).response
        except NXDOMAIN as error:
            [response] = error.kwargs["responses"].values()
        chain = response.resolve_chaining()  # Without an answer, its TTL is the negative TTL of RFC 2308.
        records = _extract_records([*(chain.answer or ())], record_type)
        return tuple(records) if sum(map(len, records)) <= MAX_RECORD_BYTES else None, chain.minimum_ttl


def _extract_records(answer: list[Any], record_type: RecordType) -> list[bytes]:
    match record_type:
        case "A" | "AAAA":
            return [str(ip_address(record.address)).encode() for record in answer]
        case "MX":
            answer.sort(key=lambda record: record.preference)
            return [b".".join(record.exchange.labels[:-1]) for record in answer]
        case "PTR":
            return [b".".join(record.target.labels[:-1]) for record in answer]
    texts = [b"".join(record.strings) for record in answer]  # Other TXT records may share the name.
    if record_type == "DKIM":
        return sorted(texts, key=_is_usable_key)[-1:]
    return [*filter(_POLICY_RECORD.match, texts)]


def _is_usable_key(record: bytes) -> bool:
    return len(record) <= MAX_RECORD_BYTES and parse_key(record) is not None
