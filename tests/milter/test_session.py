"""The milter protocol's state machine, without sockets."""

from io import BytesIO
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from milter_nb.errors import ProtocolError
from milter_nb.milter import codec
from milter_nb.milter.client import NEGOTIATION_PACKET, build_commands, run_session
from milter_nb.milter.codec import encode_packet
from milter_nb.milter.session import MAX_RECIPIENTS, Session, SessionConfig
from tests.support.mta import (
    END,
    encode_commands,
    encode_macros,
    encode_unfinished_message,
    feed_session,
    feed_session_or_get_error,
    split_packets,
)

NAMES = ["X-Spam-Flag", "X-Spam-Status"]
UNIX, TCP = (SessionConfig(NAMES, 300_000, over_tcp=over_tcp) for over_tcp in (False, True))
TRACE = b"Return-Path: <>\r\nReceived: from localhost (localhost [127.0.0.1]) by localhost (Postfix) with ESMTP\r\n"
PLAIN = b"Subject: one\n\nbody\n"
FORGED = b"x-spam-flag: YES\nSubject: one\n\ttwo\nX-SPAM-FLAG:YES\nX-Spam-Flagged: no\n\nX-Spam-Status: a\n"
INSERT_FLAG_REPLY = b"i\0\0\0\0X-Spam-Flag\0 NO\0"
LOGIN_MACROS = encode_macros(b"M", b"{auth_authen}", b"kim", b"i", b"FIRST")


def encode_negotiation(version, actions, flags):
    return encode_packet(codec.NEGOTIATE, codec.OPTIONS.pack(version, actions, flags))


def split_stream(stream, offsets):
    return [stream[start:end] for start, end in pairwise([0, *sorted(offsets), None])]


def test_the_message_is_rebuilt_exactly_after_the_trace_headers():
    _, [message] = feed_session(
        UNIX, [encode_unfinished_message(b"A: one\n two\nB:tight\nC:\n\n\xff\0\n") + END]
    )
    assert message.raw == TRACE + b"A: one\n two\r\nB:tight\r\nC:\r\n\r\n\xff\0\r\n"
    assert message.limit is None


@pytest.mark.parametrize("start", [b"", encode_packet(codec.END_OF_HEADERS), encode_packet(codec.BODY)])
def test_the_last_packet_may_carry_the_body(start):
    stream = (
        NEGOTIATION_PACKET
        + encode_packet(codec.HEADER, b"A\0 b\0")
        + start
        + encode_packet(codec.END_OF_MESSAGE, b"end")
    )
    assert feed_session(UNIX, [stream])[1][0].raw == b"A: b\r\n\r\nend"


def test_forged_headers_are_deleted_in_reverse_order_before_insertion():
    replies, _ = feed_session(UNIX, [encode_unfinished_message(FORGED) + END])
    assert split_packets(replies)[1:] == [
        b"m\0\0\0\2X-Spam-Flag\0\0",
        b"m\0\0\0\1X-Spam-Flag\0\0",
        INSERT_FLAG_REPLY,
        b"c",
    ]


def test_only_over_tcp_is_data_answered():
    assert split_packets(feed_session(UNIX, [encode_unfinished_message(PLAIN)])[0])[1:] == []
    assert split_packets(feed_session(TCP, [encode_unfinished_message(PLAIN)])[0])[1:] == [b"c"]


@given(st.integers(2, 7), st.integers(0, 0x1FF), st.just(0) | st.integers(0, 0x1FFFFF))
def test_only_options_that_the_mta_offers_are_requested_or_used(version, actions, flags):
    session = Session(TCP)
    reply = session.feed(encode_negotiation(version, actions, flags))
    negotiated = codec.OPTIONS.unpack(reply[5:17])
    assert negotiated == (min(version, 6), actions & 0x131, flags & TCP.flags)
    assert reply[17:] == b"\0\0\0\1{tls_version}\0" * bool(actions & 0x100)
    space = b" " if flags & codec.SMFIP_HDR_LEADSPC else b""
    for command, data in build_commands(b"X-Spam-Flag:%sYES\n\nbody\n" % space)[:-1]:
        needs_reply = not negotiated[2] & codec.NO_REPLY[command]
        assert (
            session.feed(encode_macros(bytes([command])) + encode_packet(command, data))
            == codec.CONTINUE * needs_reply
        )
    session.feed(END)
    assert session.ready_message.raw == TRACE + b"X-Spam-Flag: YES\r\n\r\nbody\r\n"
    expected = [b"m\0\0\0\1X-Spam-Flag\0\0"] * bool(actions & codec.SMFIF_CHGHDRS)
    expected += [b"i\0\0\0\0X-Spam-Flag\0%sNO\0" % space] * bool(actions & codec.SMFIF_ADDHDRS)
    assert split_packets(session.accept_message([(b"X-Spam-Flag", b"NO")])) == [*expected, b"c"]


@pytest.mark.parametrize(
    "ending",
    [
        END,
        encode_packet(codec.ABORT),
        encode_packet(codec.QUIT_AND_RECONNECT),
        b"",
        encode_macros(b"M", b"{mail_addr}", b""),
    ],
    ids=["ended", "aborted", "reconnected", "abandoned", "abandoned, with macros"],
)
def test_no_state_leaks_into_the_next_message(ending):
    first = (
        NEGOTIATION_PACKET
        + LOGIN_MACROS
        + encode_commands(build_commands(FORGED + b"x" * 400_000, b"first@example.org")[:-1])
    )
    replies, messages = feed_session(UNIX, [first + ending + encode_commands(build_commands(PLAIN))])
    assert messages[-1] == feed_session(UNIX, [encode_unfinished_message(PLAIN) + END])[1][0]
    assert split_packets(replies)[5 if ending == END else 1 :] == [INSERT_FLAG_REPLY, b"c"]


def test_macros_belong_to_the_message_that_they_precede():
    stream = encode_unfinished_message(PLAIN) + LOGIN_MACROS + encode_commands(build_commands(PLAIN)[2:])
    [message] = feed_session(UNIX, [stream])[1]
    assert (message.login, message.queue_id) == (b"kim", b"FIRST")


def test_an_empty_login_name_is_no_login():
    stream = (
        NEGOTIATION_PACKET
        + encode_macros(b"M", b"{auth_authen}", b"")
        + encode_commands(build_commands(PLAIN))
    )
    assert not feed_session(UNIX, [stream])[1][0].login


@pytest.mark.parametrize("count", [0, 1, 2, MAX_RECIPIENTS + 1])
def test_the_recipients_are_kept_up_to_a_limit(count):
    stream = (
        NEGOTIATION_PACKET
        + encode_packet(codec.MAIL, b"<>\0")
        + encode_packet(codec.RCPT, b"<a@b>\0NOTIFY=NEVER\0") * count
        + END
    )
    assert feed_session(UNIX, [stream])[1][0].recipients == [b"a@b"] * min(count, MAX_RECIPIENTS)


def test_the_envelope_cannot_add_a_header():
    hostile = b"a\r\nX-Evil: 1\0"
    envelope = [(codec.CONNECT, hostile + b"4\0\1" + hostile), (codec.HELO, hostile), (codec.MAIL, hostile)]
    [message] = feed_session(UNIX, [NEGOTIATION_PACKET + encode_commands(envelope) + END])[1]
    assert [line.partition(b":")[0] for line in message.raw.splitlines()] == [b"Return-Path", b"Received"]


def test_a_packet_larger_than_the_scratch_buffer_is_accepted():
    stream = NEGOTIATION_PACKET + encode_packet(codec.BODY, b"x" * 250_000) + END
    assert feed_session(UNIX, [stream])[1][0].raw == b"\r\n" + b"x" * 250_000


def test_an_oversized_message_is_truncated_and_reports_the_limit():
    session = Session(UNIX)
    for command in [(codec.NEGOTIATE, NEGOTIATION_PACKET[5:]), *build_commands(PLAIN + b"x" * 2_000_000)]:
        session.feed(encode_packet(*command))
        assert session.get_buffered_bytes() < 400_000
    assert session.ready_message.limit == "size"


def test_truncation_keeps_the_start_and_still_removes_forged_headers():
    session = Session(UNIX)
    session.feed(encode_unfinished_message(FORGED + b"x" * 200_000))
    session.truncate_message()
    session.feed(encode_packet(codec.BODY, b"more") + END)
    assert (len(session.ready_message.raw), session.ready_message.limit) == (64 << 10, "memory")
    assert session.ready_message.raw.startswith(TRACE + b"x-spam-flag")
    assert len(split_packets(session.accept_message([]))) == 3


@pytest.mark.parametrize(
    ("stream", "expected_error"),
    [
        (b"GET / HTTP/1.0\r\n", "invalid packet length"),
        (NEGOTIATION_PACKET + b"\xff\xff\xff\xffB", "invalid packet length"),
        (NEGOTIATION_PACKET + bytes(5), "invalid packet length 0"),
        (END, "does not negotiate"),
        (encode_packet(codec.NEGOTIATE, b"short"), "truncated"),
        (NEGOTIATION_PACKET + encode_packet(ord("?")), "unknown command"),
        (NEGOTIATION_PACKET + encode_packet(codec.HEADER, b"no end"), "no name"),
    ],
)
def test_malformed_input_raises_protocol_error(stream, expected_error):
    with pytest.raises(ProtocolError, match=expected_error):
        Session(UNIX).feed(stream)


@pytest.mark.parametrize(
    "negotiation", [NEGOTIATION_PACKET, encode_negotiation(2, 0x3F, 0)], ids=["modern", "old"]
)
def test_input_may_be_split_at_any_byte(negotiation):
    first_packets = [
        encode_macros(bytes([name]), b"i", b"Q") + encode_packet(name, data)
        for name, data in build_commands(FORGED)
    ]
    first_packets.insert(-2, encode_macros(b"B", b"i", b"LATE", b"{auth_authen}", b"kim"))
    stream = (
        negotiation
        + b"".join(first_packets)
        + encode_packet(codec.ABORT)
        + encode_commands(build_commands(PLAIN))
        + encode_packet(codec.QUIT)
    )
    expected = feed_session(TCP, [stream])
    assert [message.login for message in expected[1]] == [b"", b""]
    assert feed_session(TCP, split_stream(stream, range(len(stream)))) == expected
    for offset in range(len(stream)):
        assert feed_session(TCP, split_stream(stream, [offset])) == expected


_data = st.lists(st.binary(max_size=12) | st.sampled_from([b"X-Spam-Flag", b"Mi", b"{auth_authen}"]))
_packets = st.builds(encode_packet, st.sampled_from(b"ODCHMRTLNBEAQKU"), _data.map(b"\0".join))


@given(st.lists(_packets, max_size=20), st.binary(max_size=12), st.lists(st.integers(0, 400)))
def test_garbage_raises_only_protocol_error_however_it_is_split(framed, tail, offsets):
    stream = NEGOTIATION_PACKET + b"".join(framed) + tail
    assert feed_session_or_get_error(TCP, split_stream(stream, offsets)) == feed_session_or_get_error(
        TCP, [stream]
    )


@pytest.mark.parametrize(
    "reply", [b"", b"220 mx.example.org ESMTP\r\n", encode_packet(codec.NEGOTIATE, b"x")]
)
def test_the_client_raises_when_its_peer_is_not_a_milter(reply):
    with pytest.raises(ProtocolError, match="not a milter"):
        run_session(build_commands(PLAIN), len, BytesIO(reply).read)
