"""Defines the replication protocol: the Redis connection, key names, and the format of stream entries.

Data from Redis is validated here before it is used.
"""

import struct
from contextlib import suppress
from enum import IntEnum
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

import redis
import zstandard

from milter_nb.errors import ConfigError, RelayError
from milter_nb.message.excerpt import Excerpt
from milter_nb.store.keys import DIGEST_BYTES, SHARED_ID, ExampleKey, build_key, compute_owner_id
from milter_nb.store.records import LabelPriority, LabelSource
from milter_nb.tls import create_tls_context

CHANGES_KEY = "milter-nb:lessons"
CORRESPONDENTS_KEY = "milter-nb:correspondents"  # A stream.
SNAPSHOTS_KEY = "milter-nb:table"  # A hash: the model file and the sender reputation file, each with an id.
EPOCH_KEY = "milter-nb:epoch"  # Set by the trainer. A new value means that Redis lost its data.
EPOCH_BYTES = 16
POLL_SECONDS = 1
CA_SETTING = "ssl_ca_certs in redis_url"
# redis-py lets a URL override any constructor argument, even those that change the types of replies.
_INTERVAL_OPTIONS = ("socket_timeout", "socket_connect_timeout", "health_check_interval")
_URL_OPTIONS = (
    *_INTERVAL_OPTIONS,
    "client_name",
    "db",
    "username",
    "password",
    "ssl_ca_certs",
    "ssl_ca_path",
    "ssl_certfile",
    "ssl_keyfile",
    "ssl_password",
    "ssl_cert_reqs",
    "ssl_check_hostname",
)
MAX_EXCERPT_BYTES = 1 << 20
CHANGE_FORMAT = struct.Struct(f">B{DIGEST_BYTES}s8sBBqddd8s64p")


def create_client(url: str) -> Any:
    """Return a Redis client for `url`, without connecting. Raise ConfigError, which never quotes `url`."""
    try:
        parts = urlsplit(url)
        # With an unescaped / ? or #, the start of a password would be parsed as the host, and logged.
        if url.count("@") > parts.netloc.count("@"):
            raise ValueError
        options = dict(parse_qsl(parts.query))
        # The option is not quoted, because it may be the end of a password that contains &.
        if options.keys() - _URL_OPTIONS:
            raise ConfigError(
                "redis_url has an option that the relay does not support. It sets the protocol and "
                f"decoding itself. Remove every option except {', '.join(_URL_OPTIONS)}."
            )
        if not all(0 < float(options.get(name, 1)) < 86_400 for name in _INTERVAL_OPTIONS):
            raise ValueError
        keepalive = {} if parts.scheme == "unix" else {"socket_keepalive": True}
        client: Any = redis.Redis.from_url(url, protocol=2, socket_timeout=60, **keepalive)
        client.connection_pool.make_connection()  # Checks the URL's options, without connecting.
    except ValueError, TypeError, redis.RedisError:
        raise ConfigError(
            "redis_url is malformed. Write rediss://USER:PASSWORD@HOST:PORT/0, "
            "with any / ? # or @ in the password percent-encoded, "
            "valid option values, and ssl_ options only with rediss://."
        ) from None
    if parts.scheme == "rediss":
        _check_tls_files(options)
    return client


def _check_tls_files(options: dict[str, str]) -> None:
    """Load the TLS files in `options`. redis-py does so only on connecting, and does not name the option."""
    context = create_tls_context(options.get("ssl_ca_certs"), CA_SETTING, ConfigError)
    if options.keys() & {"ssl_certfile", "ssl_keyfile"}:
        try:
            context.load_cert_chain(
                options.get("ssl_certfile", ""), options.get("ssl_keyfile"), options.get("ssl_password", "")
            )
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"cannot load the client certificate: {error}. In redis_url, ssl_certfile and ssl_keyfile "
                "must name matching PEM files, and ssl_password must decrypt the key."
            ) from error


def read_epoch(client: Any) -> bytes:
    """Return the epoch that the trainer has set. Raise RelayError if there is none."""
    epoch: bytes = client.get(EPOCH_KEY) or b""
    if len(epoch) != EPOCH_BYTES:
        raise RelayError('no trainer has reached this Redis. Run a relay with redis_role = "trainer"')
    return epoch


class ChangeKind(IntEnum):
    """The type of a change. Changes are sent in this order, so removals precede later examples."""

    ERASE = 0
    UNDO = 1
    FORGET = 2
    WITHDRAW = 3
    HAM = 4
    SPAM = 5


class Change(NamedTuple):
    """One change to the example store, with the fields of a training example.

    An UNDO covers the examples that were stored between `stored_at` and `labeled_at`.
    """

    kind: int
    digest: bytes
    owner: bytes
    priority: int = 0
    label_source: int = 0
    received_at: int = 0
    stored_at: float = 0
    labeled_at: float = 0
    restored_at: float = 0  # Time of the undo that restored this example, or 0.
    mailbox: bytes = SHARED_ID
    fingerprint: bytes = b""

    @property
    def key(self) -> ExampleKey:
        return build_key(self.digest, self.owner)


class StreamEntry(NamedTuple):
    """One entry of the change stream."""

    change: Change
    data: bytes = b""  # An example's excerpt, or the digests of the shared examples that an erasure removes.
    name: str = ""  # The owner's address.

    def encode_fields(self) -> dict[str, bytes]:
        name = self.name.encode(errors="surrogateescape")
        return {"change": CHANGE_FORMAT.pack(*self.change), "data": self.data, "name": name}


def parse_entry(fields: dict[bytes, bytes]) -> StreamEntry | None:
    """Return the entry in the Redis `fields`, or None if it is malformed."""
    with suppress(KeyError, ValueError, struct.error):
        change, data = Change._make(CHANGE_FORMAT.unpack(fields[b"change"])), fields[b"data"]
        name = fields[b"name"].decode(errors="surrogateescape")
        kind, _, _ = ChangeKind(change.kind), LabelPriority(change.priority), LabelSource(change.label_source)
        is_valid = all(
            0 <= timestamp < 1e11 for timestamp in (change.stored_at, change.labeled_at, change.restored_at)
        )
        if kind >= ChangeKind.HAM:
            # Training concatenates excerpts, so a wrong section count would misalign all later ones.
            excerpt = decompress_frame(data, MAX_EXCERPT_BYTES)
            is_valid &= excerpt.count(0) == len(Excerpt._fields) and not excerpt[-1]
        elif kind <= ChangeKind.UNDO:
            is_valid &= change.owner != SHARED_ID and not len(data) % DIGEST_BYTES
        if is_valid and (not name or compute_owner_id(name) == change.owner):
            return StreamEntry(change, data, name)
    return None


def decompress_frame(compressed: bytes, max_bytes: int) -> bytes:
    """Decompress one zstd frame that declares a size of at most `max_bytes`, or raise ValueError."""
    with suppress(zstandard.ZstdError):
        if 0 < zstandard.frame_content_size(compressed) <= max_bytes:
            return zstandard.ZstdDecompressor().decompress(compressed, allow_extra_data=False)
    raise ValueError
