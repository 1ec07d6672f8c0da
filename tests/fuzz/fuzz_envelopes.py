"""Fuzzes the S/MIME, OpenPGP, file name and zip parsing. From the top of the checkout:

python -m tests.fuzz.fuzz_envelopes 600
"""

import base64
import sys

from milter_nb.config import Settings
from milter_nb.message import openpgp, smime
from milter_nb.message.limits import Budget
from milter_nb.senders.blocked_extensions import BlockedExtensions
from tests.fuzz.driver import run_fuzzer
from tests.fuzz.fuzz_scanners import READER, run_input

BLOCKED = BlockedExtensions(Settings().blocked_extensions)
SIGNED_DATA = bytes.fromhex("3080 0609 2a864886f70d010702 a080 3080 0609 2a864886f70d010701")
SYNTAX = (
    b"; filename|; name|*0|*1*|*=|=|utf-16''|iso-2022-jp'x'|%00|\\|\"|.exe|.zip|=?utf-8?b?|?=|\n |\n\n|PK\x01\x02|"
    b"-----BEGIN PGP MESSAGE-----\n|-----END PGP MESSAGE-----|Comment: |<br>|\n|\x04\x02|\x24\x80|\xa3\x01|\xcb\xe0|\xff|"
    + b"owGb"
    * 16
)


def parse_everything(data):
    smime.extract_signed_entity(SIGNED_DATA + data, Budget())
    openpgp.remove_armor(b"-----BEGIN PGP MESSAGE-----\n" + base64.encodebytes(data.ljust(57)), Budget())
    for prefix in b"Content-Type: application/zip", b"Content-Disposition: attachment":
        BLOCKED.find_filename(READER.read_stored(prefix + data))


if __name__ == "__main__":
    pieces = SYNTAX.split(b"|")
    table = [bytes([byte]) for byte in range(0x80)] + [pieces[index % len(pieces)] for index in range(0x80)]
    run_fuzzer(lambda data: run_input(parse_everything, table, data), float(sys.argv[1]))
