"""A DNS server on loopback that serves records, or drops queries."""

import socketserver
import threading
from contextlib import contextmanager

import dns.message
import dns.rcode
import dns.rrset
from dns.rdtypes.ANY.TXT import TXT


class DnsServer(socketserver.UDPServer):
    """`records` maps a name to TXT data, as bytes or a list of them, and (name, type) to zone file texts.

    Any attribute may be changed while it runs.
    """

    def __init__(self, records, ttl, dead):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.records = dict(records)
        self.ttl = ttl
        self.dead = dead
        self.ignored = set()  # Names that get no answer.
        self.failing = set()  # Names that get SERVFAIL.
        self.queries = []
        self.drop_count = 0  # How many of the next queries are lost.
        self.negative_ttl = None  # If set, a response without an answer has an SOA record with this minimum.


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        server, (packet, sock) = self.server, self.request
        query = dns.message.from_wire(packet)
        owner = query.question[0].name
        name = owner.to_text(omit_final_dot=True)
        server.queries.append(name)
        if server.dead or name in server.ignored:
            return
        if server.drop_count:
            server.drop_count -= 1
            return
        response = dns.message.make_response(query)
        record_type = query.question[0].rdtype.name
        records = server.records.get(name if record_type == "TXT" else (name, record_type))
        if name in server.failing:
            response.set_rcode(dns.rcode.SERVFAIL)
        elif records is None:
            response.set_rcode(dns.rcode.NXDOMAIN)
        elif records and record_type != "TXT":
            response.answer.append(dns.rrset.from_text(owner, server.ttl, "IN", record_type, *records))
        elif records:
            texts = map(_build_txt_record, [records] if isinstance(records, bytes) else records)
            response.answer.append(dns.rrset.from_rdata(owner, server.ttl, *texts))
        if not response.answer and server.negative_ttl is not None:
            soa = f"ns. root. 1 1 1 1 {server.negative_ttl}"
            response.authority.append(dns.rrset.from_text(owner.parent(), 86_400, "IN", "SOA", soa))
        sock.sendto(response.to_wire(max_size=65535), self.client_address)


def _build_txt_record(record):
    return TXT("IN", "TXT", [record[start : start + 255] for start in range(0, len(record), 255)])


@contextmanager
def run_dns_server(records=(), *, ttl=300, dead=False):
    with DnsServer(records, ttl, dead) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
