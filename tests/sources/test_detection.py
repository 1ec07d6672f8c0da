"""Decoding, content detection and mbox splitting."""

import bz2
import gzip
import io
import lzma
import mailbox
import random
import tracemalloc
from itertools import chain, repeat

import pytest
import zstandard
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from milter_nb.sources import MAX_MESSAGE_BYTES, Mail, NotMail, mbox
from milter_nb.sources.decoding import CorruptFileError
from milter_nb.sources.detection import read_file_messages

MESSAGE = "Subject: café\n\nbody\n".encode()
FROM_LINE = b"From ann@example.org Mon Jan  1 00:00:00 2024\n"
COMPRESSORS = [gzip.compress, bz2.compress, lzma.compress, zstandard.compress]


def parse_bytes(data, **options):
    return list(read_file_messages(io.BytesIO(data).read, "file", **options))


def parse_raw_messages(data):
    return [mail.raw for mail in parse_bytes(data)]


def build_mbox(*messages, from_line=FROM_LINE):
    return b"".join(from_line + message + b"\n" for message in messages)


@pytest.mark.parametrize(
    "data",
    [
        MESSAGE,
        MESSAGE.replace(b"\n", b"\r\n"),
        b"the quick brown fox",
        b"\nthe quick brown fox\n",
        b"From here to there\nis far\n",
        b"From : ann@example.org\nSubject: old syntax\n\nbody\n",
        b"Subject: a\0b\n\n\0\0\xff\xfe\1\2",
        "こんにちは".encode("iso-2022-jp"),
        "привет".encode("koi8-r"),
        MESSAGE + b"\n" + FROM_LINE + MESSAGE,
    ],
)
def test_a_plain_message_is_returned_unchanged(data):
    assert parse_raw_messages(data) == [data]


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbf" + MESSAGE,
        MESSAGE.replace(b"\n", b"\r"),
        b"\xff\xfe" + MESSAGE.decode().encode("utf-16-le"),
        b"\xfe\xff" + MESSAGE.decode().encode("utf-16-be"),
        FROM_LINE + MESSAGE,
        b"From ann@example.org\n" + MESSAGE,
        *(compress(MESSAGE[:5]) + compress(MESSAGE[5:]) for compress in COMPRESSORS),
    ],
)
def test_storage_encodings_are_decoded(data):
    assert parse_bytes(data, is_named=True) == [Mail("file", MESSAGE, True)]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "it is empty"),
        (b" \r\n", "it is empty"),
        (b"\x7fELF\2\1\1\0", "it is binary"),
        (b"%PDF-1.7\n1 0 obj\n", "it is binary"),
        (random.Random(1).randbytes(2000).replace(b"\0", b""), "it is binary"),
        (gzip.compress(bytes(100)), "it is binary"),
    ],
)
def test_empty_or_binary_content_is_reported_with_a_reason(data, reason):
    assert parse_bytes(data) == [NotMail("file", reason)]


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_a_truncated_compressed_file_is_reported(compress):
    compressed = compress(MESSAGE + random.Random(1).randbytes(300_000).hex().encode())
    [result] = parse_bytes(compressed[: len(compressed) * 3 // 4])
    assert "damaged" in result.reason


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_a_decompression_bomb_is_truncated_at_the_limit(compress):
    [mail] = parse_bytes(compress(MESSAGE) + compress(b"a" * 2**20) * 2000)
    assert len(mail.raw) == MAX_MESSAGE_BYTES + 1


@pytest.mark.parametrize("encode", [bytes, *COMPRESSORS])
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_an_mbox_is_split_and_unquoted(encode, line_end):
    quoted = b"Subject: q\n\n>From a\n>>From b\n> From c\n"
    assert parse_bytes(encode(build_mbox(MESSAGE, quoted).replace(b"\n", line_end)), is_named=True) == [
        Mail("file:1", MESSAGE.replace(b"\n", line_end), False),
        Mail("file:2", b"Subject: q\n\nFrom a\n>From b\n> From c\n".replace(b"\n", line_end), False),
    ]


@pytest.mark.parametrize(
    "from_line",
    [
        b"From - Tue Oct 10 09:01:02 2023\n",
        b"From 1790@xxx Tue Oct 10 09:01:02 +0000 2023\n",
        b'From "a b"@example.org  Tue Oct  3 09:01 PDT 2023\n',
        b"From MAILER-DAEMON Tue, 10 Oct 2023 09:01:02 GMT\n",
        b"From ann@example.org\n",
        b"From \n",
    ],
)
def test_each_from_line_variant_separates_messages(from_line):
    assert parse_raw_messages(build_mbox(MESSAGE, MESSAGE, from_line=from_line)) == [MESSAGE] * 2


@pytest.mark.parametrize(
    "body", [b"From now on, no.\n", b"From Bob\nNote: hi\n", FROM_LINE + b"is what it said\n", b"From \n\n"]
)
def test_an_unquoted_from_in_a_body_does_not_split(body):
    message = MESSAGE + b"\n" + body + b"end\n"
    assert parse_raw_messages(build_mbox(message, MESSAGE)) == [message, MESSAGE]


@pytest.mark.parametrize("messages", [[MESSAGE, b"\nonly a body\n", MESSAGE], [b"one\n", b"two\n"]])
def test_an_mbox_written_by_the_standard_library_round_trips(messages, tmp_path):
    stdlib_mbox = mailbox.mbox(tmp_path / "box")
    for message in messages:
        stdlib_mbox.add(message)
    stdlib_mbox.close()
    assert parse_raw_messages((tmp_path / "box").read_bytes()) == messages


def test_deleted_messages_and_folder_metadata_are_skipped():
    skipped = [
        b"Subject: DON'T DELETE THIS MESSAGE -- FOLDER INTERNAL DATA\nX-IMAP: 1 2\n\ntext\n",
        b"X-Status: AD\n" + MESSAGE,
        b"X-Mozilla-Status: 0009\n" + MESSAGE,
        b"X-Mozilla-Status2: 00200000\n" + MESSAGE,
    ]
    kept = b"X-Status: A\nX-Mozilla-Status: 8001\nX-Mozilla-Status2: 10000000\n\nX-Status: D\n"
    assert parse_bytes(build_mbox(*skipped, kept)) == [Mail("file:5", kept, False)]
    assert parse_bytes(build_mbox(skipped[1]), is_named=True) == [Mail("file", skipped[1], True)]


def test_an_oversized_mbox_message_is_truncated_and_the_next_is_read():
    chunks = chain(repeat(b"a" * 2**16, 1000), [b"\n\n" + FROM_LINE + MESSAGE])
    sizes = [
        len(raw) for raw, _ in mbox.split_messages(mbox.match_first_from_line(FROM_LINE + MESSAGE), chunks)
    ]
    assert sizes == [MAX_MESSAGE_BYTES + 1, len(MESSAGE)]


def test_an_unterminated_message_aborts_the_mbox(monkeypatch):
    monkeypatch.setattr(mbox, "MAX_SKIPPED_BYTES", 2**20)
    with pytest.raises(CorruptFileError, match="rest was not read"):
        list(mbox.split_messages(mbox.match_first_from_line(FROM_LINE + MESSAGE), repeat(b"a" * 2**16)))


def test_an_mbox_is_streamed():
    file = io.BytesIO(build_mbox(MESSAGE + b"line\n" * 2000) * 1000)
    tracemalloc.start()
    message_count = sum(1 for _ in read_file_messages(file.read, "file"))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert message_count == 1000
    assert peak_bytes < 2**20


MBOX_FRAGMENTS = [
    FROM_LINE,
    FROM_LINE,
    MESSAGE,
    b"\n",
    b"\r\n",
    b"From ",
    b">",
    b"From x\n",
    b"a" * 500,
    b"\0",
    b"A: b\n",
]


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.lists(st.sampled_from(MBOX_FRAGMENTS), max_size=60).map(b"".join), st.integers(1, 700))
def test_splitting_is_independent_of_chunk_boundaries(data, chunk_size):
    first_from_line = mbox.match_first_from_line(FROM_LINE + MESSAGE)
    chunks = (data[offset : offset + chunk_size] for offset in range(0, len(data), chunk_size))
    assert list(mbox.split_messages(first_from_line, chunks)) == list(
        mbox.split_messages(first_from_line, iter([data]))
    )


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(
    st.sampled_from([b"", b"\xff\xfe", FROM_LINE, *(compress(MESSAGE)[:12] for compress in COMPRESSORS)]),
    st.binary(),
)
def test_arbitrary_bytes_yield_exactly_one_result(prefix, suffix):
    assume(not suffix.startswith(b"Dovecot-LZ4"))  # That format is refused by name.
    assert len(parse_bytes(prefix + suffix)) == 1
