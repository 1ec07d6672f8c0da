"""Fuzzes the milter session. From the top of the checkout:

NUMBA_BOUNDSCHECK=1 python -m tests.fuzz.fuzz_codec 600

Only ProtocolError may escape, and where the input is split must make no difference.
"""

import re
import sys

from milter_nb.milter import codec
from milter_nb.milter.session import SessionConfig
from tests.fuzz.driver import run_fuzzer
from tests.support.mta import feed_session_or_get_error, split_packets

NAMES = ["X-Spam-Flag", "a"]
DIALECTS = [SessionConfig(NAMES, 1 << 20, over_tcp=over_tcp) for over_tcp in (False, True)]
COMMANDS = b"ODCHMRTLLLNBEAQKU"


def run_input(data):
    options, rest = data[:7].ljust(7, b"\0"), data[7:]
    dialect, is_framed = DIALECTS[options[0] & 1], options[0] & 2
    flags = dialect.flags if options[0] & 4 else int.from_bytes(options[1:4])
    stream = codec.encode_packet(codec.NEGOTIATE, codec.OPTIONS.pack(6, options[4], flags))
    cut = int.from_bytes(options[5:])
    # Random lengths seldom fit, so half of the inputs are given true ones.
    for part in re.split(rb"[\xf0-\xff]", rest) if is_framed else ():
        stream += codec.encode_packet(COMMANDS[part[0] % len(COMMANDS)], part[1:]) if part else b""
    stream += b"" if is_framed else rest
    cut %= len(stream)
    whole = feed_session_or_get_error(dialect, [stream])
    assert whole == feed_session_or_get_error(dialect, [stream[:cut], stream[cut:]])
    if not isinstance(whole, str):
        assert all(reply[:1] in b"Ocim" for reply in split_packets(whole[0]))


if __name__ == "__main__":
    run_fuzzer(run_input, float(sys.argv[1]))
