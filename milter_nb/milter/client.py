"""The MTA's side of the protocol, for `demo`, `doctor` and the benchmark."""

from collections.abc import Callable

from milter_nb.errors import ProtocolError
from milter_nb.message.header_fields import split_fields
from milter_nb.milter import codec

_CHUNK_BYTES = 65_535
_ALL_ACTIONS, _ALL_FLAGS = 0x1FF, 0x1FFFFF
_SKIP_FLAGS = {codec.DATA: codec.SMFIP_NODATA, codec.END_OF_HEADERS: codec.SMFIP_NOEOH}

NEGOTIATION_PACKET = codec.encode_packet(
    codec.NEGOTIATE, codec.OPTIONS.pack(codec.VERSION, _ALL_ACTIONS, _ALL_FLAGS)
)


def build_commands(raw: bytes, recipient: bytes = b"postmaster@localhost") -> list[tuple[int, bytes]]:
    """Return the commands that Postfix would send for `raw`, received by SMTP from localhost."""
    raw, position = raw.replace(b"\r\n", b"\n"), 0
    commands = [
        (codec.CONNECT, b"localhost\x004\xc0\x00127.0.0.1\0"),
        (codec.HELO, b"localhost\0"),
        (codec.MAIL, b"<>\0"),
        (codec.RCPT, b"<%s>\0" % recipient),
        (codec.DATA, b""),
    ]
    for field in split_fields(raw):
        commands.append((codec.HEADER, b"%s\0%s\0" % (field.name, field.value)))
        position = field.end
    body = raw[position:].removeprefix(b"\n").replace(b"\n", b"\r\n")
    chunks = [(codec.BODY, body[start : start + _CHUNK_BYTES]) for start in range(0, len(body), _CHUNK_BYTES)]
    return [*commands, (codec.END_OF_HEADERS, b""), *chunks, (codec.END_OF_MESSAGE, b"")]


def run_session(
    commands: list[tuple[int, bytes]], send: Callable[[bytes], object], read: Callable[[int], bytes]
) -> dict[str, str]:
    """Negotiate, send `commands` and quit. Return the headers that the milter added, top first."""
    send(NEGOTIATION_PACKET)
    flags = int.from_bytes(_read_reply(read)[9:13])
    added_headers: list[tuple[str, str]] = []
    pending = []
    for command, data in commands:
        if flags & _SKIP_FLAGS.get(command, 0):
            continue
        pending.append(codec.encode_packet(command, data))
        if command != codec.MACROS and not flags & codec.NO_REPLY.get(command, 0):
            send(b"".join(pending))
            pending.clear()
            while (reply := _read_reply(read))[:1] in b"imq":
                if reply.startswith(b"i"):
                    name, _, value = reply[5:].decode(errors="replace").partition("\0")
                    added_headers.append((name, value.strip("\0 ")))
    send(codec.encode_packet(codec.QUIT))
    return dict(reversed(added_headers))


def _read_reply(read: Callable[[int], bytes]) -> bytes:
    length = int.from_bytes(read(4))
    if not 0 < length <= codec.MAX_PACKET_BYTES or len(reply := read(length)) < length:
        raise ProtocolError("the other end closed the connection, or is not a milter")
    return reply
