"""Simulates the MTA, packet by packet, for a session in this process or to a running milter."""

from milter_nb.errors import ProtocolError
from milter_nb.milter import codec
from milter_nb.milter.client import NEGOTIATION_PACKET, build_commands
from milter_nb.milter.codec import encode_packet
from milter_nb.milter.session import Session

END = encode_packet(codec.END_OF_MESSAGE)


def encode_commands(commands):
    return b"".join(encode_packet(*command) for command in commands)


def encode_unfinished_message(raw):
    """Encode the milter conversation for `raw`, without END."""
    return NEGOTIATION_PACKET + encode_commands(build_commands(raw)[:-1])


def encode_macros(stage, *fields):
    return encode_packet(codec.MACROS, stage + b"".join(field + b"\0" for field in fields))


def split_packets(data):
    """Split replies into their command bytes and data."""
    bodies = []
    while data:
        end = 4 + int.from_bytes(data[:4])
        assert 4 < end <= len(data)
        bodies.append(data[4:end])
        data = data[end:]
    return bodies


def feed_session(dialect, pieces, headers=((b"X-Spam-Flag", b"NO"),)):
    """Return all replies and all messages."""
    session, replies, messages = Session(dialect), b"", []
    for piece in pieces:
        replies += session.feed(piece)
        while session.ready_message:
            messages.append(session.ready_message)
            replies += session.accept_message(headers)
    return replies, messages


def feed_session_or_get_error(dialect, pieces):
    """Like `feed_session`, but return the text of a ProtocolError."""
    try:
        return feed_session(dialect, pieces)
    except ProtocolError as error:
        return str(error)


def read_verdict(connection):
    """Read up to the reply that ends a tagged message, and return the headers that were added."""
    added = {}
    while True:
        reply = _read_exactly(connection, int.from_bytes(_read_exactly(connection, 4)))
        if reply.startswith(b"i"):
            name, value, _ = reply[5:].decode().split("\0")
            added[name] = value.strip()
        elif reply == b"c" and added:
            return added


def begin_message(connection, raw):
    """Send all but the end of a message, and return once a worker has taken the connection."""
    connection.sendall(encode_unfinished_message(raw))
    assert _read_exactly(connection, int.from_bytes(_read_exactly(connection, 4)))[0] == codec.NEGOTIATE


def finish_message(connection):
    connection.sendall(END)
    return read_verdict(connection)


def _read_exactly(connection, size):
    data = b""
    while len(data) < size:
        more = connection.recv(size - len(data))
        assert more, "the milter closed the connection"
        data += more
    return data
