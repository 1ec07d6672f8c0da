"""The format of `live/clients`, and the route that it shows. It imports neither NumPy nor Numba.

The file is a hash table with one fixed-size record per client address. `scoring.clients` writes it.
"""

import struct
from typing import NamedTuple

from milter_nb.config import Settings
from milter_nb.stats.files import read_file

CLIENTS_FILE = "clients"
MIN_DELIVERIES, MIN_NETWORKS = 20, 5  # Before the route counts as known.
MIN_FORWARDED_DOMAINS = 3
SLOT_COUNT = 1024
# Hashes of the address and its network, the last delivery's time, a Bloom filter of the From domains that it
# relayed, the number of deliveries, and whether the last had TLS and a verified name.
RECORD = struct.Struct("<IIdIH??")
_NETWORK, _TIME, _DOMAINS, _COUNT, _HAS_TLS, _HAS_NAME = range(1, 7)
_RECENT_CLIENTS = 32
_MIN_SUPPORTING_NETWORKS = 3  # Among the recent clients, with TLS or with a name.


class Route(NamedTuple):
    """What the recent clients show. Unless `is_known`, there were too few, and both flags are true."""

    is_known: bool = False
    has_tls: bool = True
    has_names: bool = True
    delivery_count: int = 0
    network_count: int = 0
    forwarded_count: int = 0  # Deliveries by clients that relay unrelated domains.
    read_error: str = ""
    # No recorded client had it. Unlike `has_tls` and `has_names`, these apply from the first delivery.
    is_tls_absent: bool = False
    are_names_absent: bool = False


def read_route(settings: Settings) -> Route:
    """Summarize the file. An unreadable one gives an unknown route with a `read_error`."""
    try:
        content = read_file(settings.live_directory / CLIENTS_FILE)[: SLOT_COUNT * RECORD.size]
    except OSError as error:
        return Route(read_error=error.strerror or type(error).__name__)
    content = content[: len(content) - len(content) % RECORD.size]
    records = [record for record in RECORD.iter_unpack(content) if record[_COUNT]]
    route = Route(
        delivery_count=sum(record[_COUNT] for record in records),
        network_count=len({record[_NETWORK] for record in records}),
        forwarded_count=sum(
            record[_COUNT] for record in records if record[_DOMAINS].bit_count() >= MIN_FORWARDED_DOMAINS
        ),
        is_tls_absent={record[_HAS_TLS] for record in records} == {False},
        are_names_absent={record[_HAS_NAME] for record in records} == {False},
    )
    if route.delivery_count < MIN_DELIVERIES or route.network_count < MIN_NETWORKS:
        return route
    recent = sorted(records, key=lambda record: record[_TIME])[-_RECENT_CLIENTS:]
    has_tls, has_names = (
        len({record[_NETWORK] for record in recent if record[flag]}) >= _MIN_SUPPORTING_NETWORKS
        for flag in (_HAS_TLS, _HAS_NAME)
    )
    return route._replace(is_known=True, has_tls=has_tls, has_names=has_names)
